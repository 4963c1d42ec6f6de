"""What a launch settles and checks about long documents and loss masks."""

import logging

from beam_tok.config import Config
from beam_tok.errors import ConfigError
from beam_tok.packing.cuts import foreseen_cuts
from beam_tok.plan.model import Plan
from beam_tok.shards.parquet import MASK_COLUMNS

logger = logging.getLogger(__name__)


def with_max_tokens(config: Config) -> Config:
    """Where `overflow` is to drop or split and no limit is given, a document must fit a row."""
    tokenizer = config.tokenizer
    if tokenizer.overflow == "truncate" or tokenizer.max_tokens or not config.tokenizes:
        return config
    if config.pack.strategy == "none":
        raise ConfigError(
            f"tokenizer.overflow: {tokenizer.overflow} needs a limit, and with pack.strategy: none rows have none. "
            "Set tokenizer.max_tokens."
        )
    return config.model_copy(update={"tokenizer": tokenizer.model_copy(update={"max_tokens": config.pack.seq_len})})


def with_strategy(config: Config, *, reads_masks: bool) -> Config:
    """Make best_fit the default for a masked output, since an answer in another row can't see its prompt.

    `tail: drop` works only with concat, so setting it chooses that.
    """
    is_masked = reads_masks or any(source.has_parts for source in config.sources)
    if not (is_masked and config.tokenizes) or "strategy" in config.pack.model_fields_set or config.pack.tail == "drop":
        return config
    return config.model_copy(update={"pack": config.pack.model_copy(update={"strategy": "best_fit"})})


def check_masks(plan: Plan) -> None:
    if not plan.has_loss_mask:
        return
    names = (column.name for source in plan.sources.values() for column in source.columns)
    if clash := next((name for name in names if name.lower() in MASK_COLUMNS), None):
        raise ConfigError(
            f'Masked rows have a column "{clash.lower()}" of their own, so no other can be named "{clash}". '
            "Set keep_columns to a list without it, or have its step add another."
        )
    for warning in foreseen_cuts(plan.config.pack, list(filter(plan.masks_loss, plan.sources))):
        logger.warning(warning)


def obstacles_to_appending(old: Plan, new: Plan) -> list[str]:
    """A plain source may join a masked output, but nothing that is there can gain a mask or windows."""
    obstacles = []
    for name, source in new.sources.items():
        before = old.sources.get(name)
        if new.masks_loss(name) and not (old.masks_loss(name) if before else old.has_loss_mask):
            obstacles.append(f'source "{name}" brings a loss mask')
        if before and source.holds_windows > before.holds_windows and new.config.validation.fraction:
            obstacles.append(f'source "{name}" brings windows, whose split is drawn in another way')
    return obstacles
