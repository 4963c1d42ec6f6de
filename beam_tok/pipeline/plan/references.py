"""Settling the sources that dedup only compares with, where their path is a finished output."""

import logging
from collections.abc import Iterator
from typing import Any

from beam_tok.config import Config, SourceConfig
from beam_tok.config.credentials import Access
from beam_tok.config.dedup import DedupConfig
from beam_tok.corpus.step import CorpusStep
from beam_tok.errors import ConfigError
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.stored_tokens import check_subset, is_documents_folder, outputs_of, saved_documents
from beam_tok.pipeline.steps import curation_steps, model_for, named_steps
from beam_tok.sources.stored_tokens import Outputs
from beam_tok.tokens.encoder import stored_reference

logger = logging.getLogger(__name__)

_PROBE = " Two  spaces,\ta TAB (and more).\r\n\nÇa coûte 3½ € … 中文 ไทย 🦜 \n"
_NOT_COMPOSED = "e\u0301"  # near dedup sees no difference in this, so it may be lost


def settle_references(config: Config, access: Access) -> tuple[Config, dict[str, Outputs]]:
    """Return the config with each reference spelled out, and the outputs of those that are read from shards."""
    settled, stored = {}, {}
    for reference in config.references:
        name = reference.name
        if outputs := outputs_of(reference, config, access):
            check_subset(reference, outputs)
            _warn_of_later_rewrites(reference, config)
            reference = _without_steps_done(reference, outputs, config)
            if all(output.manifest.config.get("save_documents") for output in outputs) and not reference.split:
                reference = _reading_documents(reference, outputs)
            else:
                _check_shards(reference, outputs, config)
                stored[name] = outputs
        settled[name] = _with_columns_for_user_code(reference, config)
    return config.with_references(settled), stored


def _reading_documents(reference: SourceConfig, outputs: Outputs) -> SourceConfig:
    if not (found := saved_documents(reference, outputs)):
        raise ConfigError(f'{reference.path[0]} holds no document for "{reference.name}" in against. Remove it there.')
    return found[0]


def _without_steps_done(reference: SourceConfig, outputs: Outputs, config: Config) -> SourceConfig:
    """Leave out the steps that the outputs' documents have passed already. A second time might change them again."""
    if reference.curate is not None:
        return reference
    lists = [own for output in outputs for own in _lists_of(output, reference.subset)]
    needed = [step for step in curation_steps(config, reference).values() if not isinstance(step, CorpusStep)]
    entries = config.curate_for(model_for(reference, config))
    entries = tuple(entry for entry in entries if any(step in needed for step in named_steps((entry,))))
    left = tuple(entry for entry in entries if not all(entry in own for own in lists))
    return reference if left == entries else reference.model_copy(update={"curate": left})


def _lists_of(output: Output, subset: str | None) -> Iterator[list[Any]]:
    """Yield the `curate` of each of an output's sources. The first release had none."""
    config = output.manifest.config
    for source in (source for source in config["sources"] if subset in (None, source["name"])):
        yield config.get("curate", []) if source.get("curate") is None else source["curate"]


def _warn_of_later_rewrites(reference: SourceConfig, config: Config) -> None:
    """Warn if texts are compared before a step changes them, since an output holds them as they were after it."""
    is_compared = False
    for step in curation_steps(config, model_for(reference, config)).values():
        if isinstance(step, DedupConfig) and not step.by and step.compares_with(reference.name):
            is_compared = True
        elif is_compared and step.rewrites:
            logger.warning(
                f'dedup compares with the finished documents of "{reference.name}" before {step.title} has changed '
                f"the new ones, so it may miss copies. If that output was made with {step.title}, move dedup after it."
            )
            return


def _with_columns_for_user_code(reference: SourceConfig, config: Config) -> SourceConfig:
    """Read the columns that the other documents keep, if a user's step is run, since that may use any of them."""
    runs_user_code = any(step.runs_user_code for step in curation_steps(config, reference).values())
    if not runs_user_code or "keep_columns" in reference.model_fields_set:
        return reference
    model = model_for(reference, config)
    return reference.model_copy(update={"keep_columns": model.keep_columns, "column_types": model.column_types})


def _check_shards(reference: SourceConfig, outputs: Outputs, config: Config) -> None:
    """Raise an error unless the outputs' shards give all that dedup compares."""
    steps = curation_steps(config, reference).values()
    is_exact = any(isinstance(step, DedupConfig) and step.method == "exact" and not step.by for step in steps)
    for output in outputs:
        if not output.manifest.tokenizer:
            raise ConfigError(f"{output.url} has no shards, and so no splits. Remove split from {reference.name}.")
        if any(map(is_documents_folder, reference.path)):
            raise ConfigError(f"{output.url} has no {DOCUMENTS} to read. Give the output's own folder as the path.")
        if any(step.needs_text for step in steps) and (why := _why_not_decodable(output, reference, is_exact=is_exact)):
            raise ConfigError(
                f'"{reference.name}" in against names {output.url}, whose shards don\'t give its texts back: {why}. '
                "Give the input of that run as the path, or an output that was made with save_documents."
            )


def _why_not_decodable(output: Output, reference: SourceConfig, *, is_exact: bool) -> str | None:
    parts = [part for name, part in output.manifest.sources.items() if reference.subset in (None, name)]
    tokenizer = stored_reference(output.folder, output.tokenizer)
    probe = _PROBE + _NOT_COMPOSED * is_exact
    reasons = {
        "they hold conversations or prompts": any(part.masks_loss for part in parts),
        "fim has rearranged them": output.tokenizer.fim_markers,
        "max_tokens has cut some": any(part.documents_truncated or part.has_windows for part in parts),
        "tail: drop has cut some": output.manifest.may_hold_cut_documents,
        "its tokenizer changes or loses characters": any(part.losses for part in parts)
        or tokenizer.decode(tokenizer.encode([probe])[0].tolist()) != probe,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
