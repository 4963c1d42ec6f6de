"""Reading a stage in the place of doing its work again."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from beam_tok.blocks import Block, BlockKey, Tokens, Unit
from beam_tok.blocks.reasons import TEMPLATE_OMITS
from beam_tok.job.worker import Worker
from beam_tok.plan.input_checks import store_readings
from beam_tok.plan.stage_names import (
    curated_folder,
    curated_name,
    ids_folder,
    ids_name,
    stores_curated,
    stores_ids,
    unit_mark,
)
from beam_tok.plan.units import fingerprint
from beam_tok.sources.formats.base import BadRecord
from beam_tok.sources.parts import without_bad_records
from beam_tok.sources.reader import Reader
from beam_tok.sources.readings import Reading, confirmed, decode_readings, digest_after
from beam_tok.sources.weights import Weights
from beam_tok.storage import is_local
from beam_tok.tokenization.documents import Encoded
from beam_tok.tokenization.segments import Failure

_SHORT_PIECE = 256  # bytes of text in a row. Columns that fill no block with rows so short fill none with longer ones


def _curated_folder(worker: Worker, source: str) -> str | None:
    def find() -> str | None:
        is_stored = stores_curated(worker.plan, source) and (worker.job.has_main_pass or worker.config.cache)
        return curated_folder(worker.plan, source) if is_stored else None

    return worker.once(("curated folder", source), find)


def with_stage_names(worker: Worker, blocks: Iterable[Block], unit: Unit) -> Iterator[Block]:
    """`blocks` are all of the unit's, as read."""
    folder, reader = _curated_folder(worker, unit.source), worker.reader(unit.source)
    if folder is None:
        yield from blocks
        return
    mark = unit_mark(worker.plan, unit)
    is_heavy = bool(worker.plan.sources[unit.source].bytes_per_token) or not _shares_light_blocks(reader)
    for block in blocks:
        if not is_heavy:
            columns = block.table.select(["id", *(column.name for column in reader.columns)])
            is_heavy = Weights(_SHORT_PIECE).of_rows(columns, block.text_sizes).sum() >= reader.block_size
        piece_size = (reader.piece_size or 0) if is_heavy else None
        yield replace(block, stage=curated_name(folder, mark, block.key.part, piece_size))


def _shares_light_blocks(reader: Reader) -> bool:
    return (reader.piece_size or _SHORT_PIECE) >= _SHORT_PIECE


def staged_blocks(worker: Worker, unit: Unit, first: int) -> Iterator[Block]:
    """Yield the unit's curated blocks from this part on, as long as they are stored and the input is unchanged."""
    if (folder := _curated_folder(worker, unit.source)) is None:
        return
    reader, mark, made_from = worker.reader(unit.source), unit_mark(worker.plan, unit), fingerprint(unit)
    sizes = [*([None] if _shares_light_blocks(reader) else []), reader.piece_size or 0]
    paths, read_digest = [span.file.path for span in unit.spans], ""
    # A block depends on all that was read before it, so the readings of the earlier blocks are checked too.
    for part in itertools.count(0 if any(map(is_local, paths)) else first):
        key, names = BlockKey(unit.source, unit.number, part), [curated_name(folder, mark, part, n) for n in sizes]
        for block in (worker.stages.read_curated(name, key, made_from) for name in names):
            if block is not None and (readings := _confirmed_readings(block, read_digest, paths)) is not None:
                break
        else:
            return
        store_readings(worker.workspace, made_from, readings)
        read_digest = block.read_digest
        if part >= first:
            worker.meter("stages", {"curated_blocks_reused": 1})
            yield block
        if block.last:
            return


def _confirmed_readings(block: Block, earlier: str, paths: list[str]) -> list[Reading] | None:
    """Return a stored block's readings, or None if the files now hold other bytes. `earlier` is the block's before."""
    readings = decode_readings(block.readings)
    if digest_after(earlier, readings) != block.read_digest:
        return None
    now = [confirmed(reading, paths[reading.span]) for reading in readings]
    return None if None in now else list(filter(None, now))


def staged_like(worker: Worker, block: Block) -> Block | None:
    """Return the curated form of a block that was just read, if it is stored and was made from the same bytes."""
    stored = worker.stages.read_curated(block.stage, block.key, block.made_from)
    if stored is None or stored.read_digest != block.read_digest:
        return None
    worker.meter("stages", {"curated_blocks_reused": 1})
    return stored


def staged_ids(worker: Worker, block: Block) -> Encoded | None:
    """The ids of each whole text, made now unless they are stored. None if this run stores no ids."""
    source = block.key.source

    def find() -> str | None:
        return ids_folder(worker.plan, source, worker.tokenizer) if stores_ids(worker.plan, source) else None

    if not len(block) or (folder := worker.once(("ids folder", source), find)) is None:
        return None
    name = ids_name(folder, block, worker.config.source(source))
    if (stored := worker.stages.read_ids(name)) is not None:
        worker.meter("stages", {"tokenized_blocks_reused": 1})
        tokens, trimmed = stored
        return Encoded(tokens, _failures_again(worker, block, tokens), trimmed)
    encoded = whole_ids(worker, block)
    worker.stages.write_ids(name, encoded.tokens, worker.tokenizer.vocab_size, encoded.trimmed)
    return encoded


def _failures_again(worker: Worker, block: Block, tokens: Tokens) -> dict[int, Failure]:
    """A stage shows which documents failed, since they have no ids, but not why."""
    rows = np.flatnonzero(tokens.lengths == 0)
    if not (len(rows) and worker.config.source(block.key.source).has_segments):
        return {}
    failures = worker.encoders.encode(block.with_table(block.table.take(rows))).failures
    return {int(rows[row]): failure for row, failure in failures.items()}


def whole_ids(worker: Worker, block: Block) -> Encoded:
    if not block.has_text:
        return Encoded(block.tokens(), {})
    encoded = worker.encoders.encode(block)
    worker.meter("tokenize", {"documents": len(block), "tokens": len(encoded.tokens.ids)})
    return encoded


def without_failures(worker: Worker, block: Block, encoded: Encoded) -> tuple[Block, Tokens]:
    """A document that can't be tokenized is a bad record. Trimmed reasoning is counted here too."""
    tokens, failures, trimmed = encoded
    block = block.counted(reasoning_trimmed=trimmed) if trimmed else block
    if not failures:
        return block, tokens
    found = {
        row: BadRecord(why, f"can't be tokenized: {what}." + ("" if why == TEMPLATE_OMITS else " Repair it."))
        for row, (why, what) in failures.items()
    }
    with worker.noting_bad_file():
        block = without_bad_records(block, found, worker.reader(block.key.source))
    return block, tokens.take(np.delete(np.arange(len(tokens.lengths)), list(failures)))
