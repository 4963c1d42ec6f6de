"""Storing a block's curated text and its ids, so that no later pass, launch or run does the work again.

The entries lie in the `cache` folder if there is one, and otherwise in the run's scratch space.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import xxhash

from beam_tok.arrays import Ints, from_ipc, ipc_buffer
from beam_tok.block import Block, BlockKey, Tokens, Unit, smallest_id_type
from beam_tok.pipeline.plan import cache_keys
from beam_tok.pipeline.plan.cache_keys import block_name, ids_folder, ids_name, stores_ids, text_folder, unit_mark
from beam_tok.pipeline.plan.changes import store_readings
from beam_tok.pipeline.plan.model import fingerprint
from beam_tok.pipeline.worker import Worker
from beam_tok.sources.builder import Weights
from beam_tok.sources.fingerprints import Reading, confirmed, decode_readings, digest_after
from beam_tok.sources.reader import Reader
from beam_tok.storage import is_local
from beam_tok.storage.store import Store
from beam_tok.tokens.documents import Encoded
from beam_tok.tokens.segments import Failure

_SHORT_PIECE = 256  # bytes of text in a row. Columns that fill no block with rows so short fill none with longer ones


def checkpoints(worker: Worker, source: str) -> list[int]:
    return worker.once(
        ("checkpoints", source),
        lambda: cache_keys.checkpoints(worker.plan, source, has_last_pass=worker.job.has_last_pass),
    )


def _entry_name(worker: Worker, key: BlockKey, cache_name: str, position: int) -> str:
    """Name a block after so many steps. What each corpus step among them decided for the block is part of the name."""
    folder = worker.once(("text", key.source, position), lambda: text_folder(worker.plan, key.source, position))
    passed = list(worker.plan.listed(key.source).values())[:position]
    decided = (worker.chain.corpus(each.name).digest(key) for each in passed if each.name in worker.plan.deciding)
    digest = "".join(decided)
    return f"{folder}/{cache_name}{digest and '-' + xxhash.xxh3_64_hexdigest(digest.encode())}.entry"


def with_cache_names(worker: Worker, blocks: Iterable[Block], unit: Unit) -> Iterator[Block]:
    """Give each block its name in the cache. `blocks` are all of the unit's, as read."""
    if not checkpoints(worker, unit.source):
        yield from blocks
        return
    mark, reader = unit_mark(worker.plan, unit), worker.reader(unit.source)
    is_heavy = bool(worker.plan.sources[unit.source].bytes_per_token) or not _shares_light_blocks(reader)
    block_size = worker.plan.sources[unit.source].block_size_of(unit)
    for block in blocks:
        if not is_heavy:
            columns = block.table.select(["id", *(column.name for column in reader.columns)])
            is_heavy = Weights(_SHORT_PIECE).of_rows(columns, block.text_sizes).sum() >= block_size
        piece_size = (reader.piece_size or 0) if is_heavy else None
        yield replace(block, cache_name=block_name(mark, block.key.part, piece_size))


def _shares_light_blocks(reader: Reader) -> bool:
    return (reader.piece_size or _SHORT_PIECE) >= _SHORT_PIECE


def store_block(worker: Worker, block: Block) -> None:
    facts = {
        "last": block.last,
        "steps": block.steps,
        "counts": [(*key, number) for key, number in block.counts.items()],
        "files": list(block.side_files),
        "readings": block.readings.decode(),
        "read_digest": block.read_digest,
        "keeps_dropped": block.dropped is not None,
    }
    compression = "lz4" if cache_keys.compresses_text(worker.plan) else None
    tables = [memoryview(ipc_buffer(table, compression)) for table in (block.table, *(block.dropped or ()))]
    name = _entry_name(worker, block.key, block.cache_name, block.position)
    worker.cache.write(name, [*tables, *block.side_files.values()], facts)


def _read_block(worker: Worker, key: BlockKey, made_from: str, cache_name: str, position: int) -> Block | None:
    if (entry := worker.cache.read(_entry_name(worker, key, cache_name, position))) is None:
        return None
    facts, pieces = entry
    tables = len(pieces) - len(facts["files"])
    table, *dropped = map(from_ipc, pieces[:tables])
    return Block(
        key,
        table,
        Counter({(source, count): number for source, count, number in facts["counts"]}),
        last=facts["last"],
        made_from=made_from,
        side_files=dict(zip(facts["files"], map(bytes, pieces[tables:]), strict=True)),
        cache_name=cache_name,
        readings=facts["readings"].encode(),
        read_digest=facts["read_digest"],
        position=position,
        steps=facts["steps"],
        dropped=tuple(dropped) if facts["keeps_dropped"] else None,
    )


def cached_blocks(worker: Worker, unit: Unit, first: int, position: int) -> Iterator[Block]:
    """Yield a unit's blocks at a checkpoint, from this part on, while they are stored and the input is unchanged."""
    reader, mark, made_from = worker.reader(unit.source), unit_mark(worker.plan, unit), fingerprint(unit)
    sizes = [*([None] if _shares_light_blocks(reader) else []), reader.piece_size or 0]
    paths, read_digest = [span.file.path for span in unit.spans], ""
    # A block depends on all that was read before it, so the readings of the earlier blocks are checked too.
    for part in itertools.count(0 if any(map(is_local, paths)) else first):
        key, names = BlockKey(unit.source, unit.number, part), [block_name(mark, part, n) for n in sizes]
        for block in (_read_block(worker, key, made_from, name, position) for name in names):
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


def cached_like(worker: Worker, block: Block, position: int) -> Block | None:
    """Return a block as it is at a later checkpoint, if it is stored and was made from the same bytes."""
    stored = _read_block(worker, block.key, block.made_from, block.cache_name, position)
    if stored is None or stored.read_digest != block.read_digest:
        return None
    worker.meter("stages", {"curated_blocks_reused": 1})
    return stored


def encoded(worker: Worker, block: Block) -> Encoded:
    """Return the ids of each whole document. Where the run stores ids, they are made only if they aren't there."""
    source = block.key.source
    if not block.has_text:
        return Encoded(block.tokens(), {})
    if not (len(block) and stores_ids(worker.plan, source)):
        return _encode(worker, block)
    folder = worker.once(("ids", source), lambda: ids_folder(worker.plan, source, worker.tokenizer))
    name = ids_name(folder, block, worker.config.source(source))
    if (stored := read_ids(worker.cache, name)) is not None:
        worker.meter("stages", {"tokenized_blocks_reused": 1})
        return stored._replace(failures=_failures_again(worker, block, stored.tokens))
    made = _encode(worker, block)
    write_ids(worker.cache, name, made, worker.tokenizer.vocab_size)
    return made


def _encode(worker: Worker, block: Block) -> Encoded:
    made = worker.encoders.encode(block)
    worker.meter("tokenize", {"documents": len(block), "tokens": len(made.tokens.ids)})
    return made


def write_ids(store: Store, name: str, made: Encoded, vocab_size: int) -> None:
    tokens = made.tokens
    ids: Ints = tokens.ids.astype(smallest_id_type(vocab_size), copy=False)
    arrays = [tokens.offsets, ids, *([] if tokens.loss is None else [np.packbits(tokens.loss)])]
    store.write(name, [array.data.cast("B") if len(array) else b"" for array in arrays], [ids.dtype.str, made.trimmed])


def read_ids(store: Store, name: str) -> Encoded | None:
    if (entry := store.read(name)) is None:
        return None
    (id_type, trimmed), (offsets, stored_ids, *bits) = entry
    ids = np.frombuffer(stored_ids, id_type).astype(np.int32, copy=False)
    loss = np.unpackbits(np.frombuffer(bits[0], np.uint8), count=len(ids)).view(bool) if bits else None
    return Encoded(Tokens(ids, np.frombuffer(offsets, np.int64).copy(), loss), {}, trimmed)


def _failures_again(worker: Worker, block: Block, tokens: Tokens) -> dict[int, Failure]:
    """Encode the documents without ids again, since an entry shows which ones failed, but not why."""
    rows = np.flatnonzero(tokens.lengths == 0)
    if not (len(rows) and worker.config.source(block.key.source).has_segments):
        return {}
    failures = worker.encoders.encode(block.with_table(block.table.take(rows))).failures
    return {int(rows[row]): failure for row, failure in failures.items()}
