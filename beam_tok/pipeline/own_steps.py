"""What the transforms of a user's own pipeline add to a run: loose records, a function of documents, a loss mask."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.block import LOSS, Block, File, Tokens, Unit
from beam_tok.curation.run_step import Link, run_step
from beam_tok.curation.user_code import mapping
from beam_tok.errors import InputError, RunError, listed
from beam_tok.output.parquet import LABELS, LOSS_MASK
from beam_tok.pipeline.own_pipeline import accounted
from beam_tok.pipeline.saving import keeping_dropped
from beam_tok.pipeline.worker import Worker
from beam_tok.sources.formats.base import BadRecord
from beam_tok.sources.reader import FED
from beam_tok.sources.records import LocatedRecord
from beam_tok.tokens.max_tokens import drop_without_loss

logger = logging.getLogger(__name__)

MASKED_BY_USER = "blocks_masked_by_user"


def _as_mapping(record: Any) -> Any:
    """Return a `beam.Row` or a named tuple as a dict, and anything else as it is."""
    return record._asdict() if hasattr(record, "_asdict") else record


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "_asdict") or isinstance(value, Mapping):
        return dict(_as_mapping(value))
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
        raise TypeError(f"a {type(value).__name__} has no text form")
    return str(value)


def key_record(worker: Worker, boxed: list[Any], source: str) -> Iterator[tuple[int, bytes]]:
    """Yield a loose record with its group. Both follow from its content alone, so retries can't change the shards."""
    (record,) = boxed
    fields = {worker.config.source(source).text_field[0]: record} if isinstance(record, str | None) else record
    if not isinstance(fields := _as_mapping(fields), Mapping):
        raise InputError(f"ToBlocks got a {type(record).__name__}. Give it strings, dicts or rows.")
    try:
        options = orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        content = orjson.dumps(fields, default=_plain, option=options)
    except orjson.JSONEncodeError as error:
        if worker.config.on_bad_record == "fail":
            raise InputError(
                f"ToBlocks got a record that is not valid text or JSON ({error.__cause__ or error}): {record!a:.200}. "
                "Repair it, or set on_bad_record: skip."
            ) from None
        content = b"null"
    yield xxhash.xxh3_64_intdigest(content) % worker.plan.sources[source].units, content


def group_blocks(worker: Worker, group: tuple[int, Iterable[bytes]], source: str) -> Iterator[Block]:
    number, contents = group
    file = File(f"ToBlocks group {number}", str(number), 0, "", FED, "none")
    unusable = BadRecord("invalid_record", "is not valid text or JSON.")

    def records() -> Iterator[LocatedRecord]:
        for row, content in enumerate(sorted(filter(None, contents), key=xxhash.xxh3_128_digest)):
            yield file, row, unusable if content == b"null" else orjson.loads(content)

    for block in worker.reader(source).blocks_of(records(), Unit(source, number, (), 0)):
        yield keeping_dropped(replace(block, made_from=FED), worker.config)


def map_documents(
    worker: Worker, block: Block, function: Callable[[dict[str, Any]], Any], reason: str
) -> Iterator[Block]:
    if not block.has_text:
        raise RunError("MapDocuments needs text. Put it before Tokenize, and give it a source of text.")
    link = Link(f"MapDocuments({getattr(function, '__name__', reason)})", mapping(function, reason))
    yield run_step(block, link, worker.meter_for("curate"))


def take_mask(worker: Worker, block: Block, column: str | None) -> Iterator[Block]:
    """Make the column that a user's steps have added the block's loss mask, and check for names that clash."""
    if column is not None:
        block = accounted(worker, block)
        masks = _masks_in(block, column)
        block = drop_without_loss(block.without(column).with_column(LOSS, masks)).counted(**{MASKED_BY_USER: 1})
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
