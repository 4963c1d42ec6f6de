"""Giving every block of a masked output its mask, and taking one from a user's own pipeline."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import LOSS, Block, Tokens
from beam_tok.errors import RunError, listed
from beam_tok.job.worker import Worker
from beam_tok.shards.parquet import LABELS, LOSS_MASK
from beam_tok.steps.fitting import without_lossless
from beam_tok.steps.guarding import accounted

logger = logging.getLogger(__name__)

MASKED_BY_USER = "blocks_masked_by_user"


def as_planned(worker: Worker, block: Block) -> Block:
    """All shards of an output have a mask, or none has. Beside a masked source, the others have loss everywhere."""
    if block.has_mask and not worker.plan.masks_loss(block.key.source):
        tokens = block.tokens()
        if (tokens.with_loss() < tokens.lengths).any():
            raise RunError(
                f'Block {block.key.name} has a loss mask, but source "{block.key.source}" was planned without one. '
                "Start anew with --overwrite."
            )
    if not worker.plan.has_loss_mask:
        return block.without(LOSS)
    return block if block.has_mask else block.with_column(LOSS, block.tokens().masks_to_arrow())


def take_mask(worker: Worker, block: Block, column: str | None) -> Iterator[Block]:
    """On the way into a user's Pack. `column` holds the masks that the user's steps made."""
    if column is not None:
        block = accounted(worker, block)
        masks = _masks_in(block, column)
        block = without_lossless(block.without(column).with_column(LOSS, masks)).counted(**{MASKED_BY_USER: 1})
    elif worker.plan.has_loss_mask and not block.has_mask:
        raise RunError(f"A step of yours removes the column {LOSS}, and with it the loss mask. Keep that column.")
    if block.has_mask and LABELS in block.table.column_names:
        raise RunError(f'A column of yours is named "{LABELS}", and masked rows have one of that name. Rename yours.')
    if LOSS_MASK in block.table.column_names:
        if block.has_mask:
            raise RunError(
                f'A column of yours is named "{LOSS_MASK}", as the rows\' mask is. '
                f'Rename it, or make it the mask with Pack(job, loss_mask="{LOSS_MASK}").'
            )
        if pa.types.is_nested(block.table[LOSS_MASK].type):
            worker.once("mask unused", _warn_of_unused_mask)
    yield block


def _warn_of_unused_mask() -> None:
    logger.warning(
        f'The column "{LOSS_MASK}" is copied whole into each piece, like any other, and masks no loss. '
        f'To make it the mask, use Pack(job, loss_mask="{LOSS_MASK}").'
    )


def _masks_in(block: Block, column: str) -> pa.Array:
    names = block.table.column_names
    if "input_ids" not in names:
        raise RunError("Pack's loss_mask needs tokens, which save_documents: only doesn't make. Remove one of the two.")
    tokens = Tokens.from_arrow(block.array("input_ids"))
    if not len(block):
        return tokens.masks_to_arrow()
    if column not in names:
        raise RunError(
            f'Pack is to take its loss_mask from the column "{column}", but block {block.key.name} has only '
            f"{listed(name for name in names if not name.startswith('_'))}. Add it after Tokenize, to every block."
        )
    masks, wanted = block.array(column), "Give each document a list with True or False, or 1 or 0, for each of its ids."
    if not _is_of_flags(masks):
        raise RunError(f'The column "{column}" of block {block.key.name}, of {masks.type}, is no loss mask. {wanted}')
    lengths = pc.list_value_length(masks).fill_null(0).to_numpy()
    if len(wrong := np.flatnonzero(lengths != tokens.lengths)):
        row = int(wrong[0])
        raise RunError(
            f'Document "{block.array("id")[row]!s:.200}" has {tokens.lengths[row]:,} ids, BOS and EOS included, '
            f'but {lengths[row]:,} values in the column "{column}". {wanted}'
        )
    return tokens._replace(loss=np.asarray(masks.flatten(), bool)).masks_to_arrow()


def _is_of_flags(masks: pa.Array) -> bool:
    if not isinstance(masks, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return False
    flags = masks.flatten()
    is_flag = pa.types.is_boolean(flags.type) or (pa.types.is_integer(flags.type) and np.isin(flags, (0, 1)).all())
    return bool(is_flag) and not flags.null_count
