"""Moving tokenized documents into buckets of even size. Receivers sort, so the order of arrival never matters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from beam_tok.blocks import (
    COPIES,
    PLACE,
    ROW,
    SIZE,
    VALIDATION,
    Block,
    BlockKey,
    Ids,
    Ints,
    Tokens,
    document_columns,
    from_ipc,
    starts_of,
    to_ipc,
)
from beam_tok.corpus.decision import Group
from beam_tok.corpus.dedup import grouped
from beam_tok.draws import RANKS, draw

SHUFFLED = "shuffled"  # names the shards that hold all sources
_ORDER, _ORIGIN = "_order", "_origin"


def plan_groups(
    sizes: Mapping[tuple[BlockKey, bool], Sequence[int]], block_sizes: Mapping[str, int], shuffle: bool
) -> list[Group]:
    """`sizes` has the text and the columns' weight that each block gives to train (False) and to validation (True).

    They are in corpus order.
    """
    members: dict[tuple[bool, str], dict[BlockKey, int]] = {}
    filled_by_columns: dict[tuple[bool, str], float] = defaultdict(float)
    for (key, validation), (size, weight) in sizes.items():
        group = (validation, SHUFFLED if shuffle else key.source)
        members.setdefault(group, {})[key] = size
        filled_by_columns[group] += weight / block_sizes[key.source]
    groups: list[Group] = []
    for (validation, name), blocks in sorted(members.items(), key=lambda item: item[0][0]):
        starts = starts_of(list(blocks.values())).tolist()
        filled_by_text = sum(size / block_sizes[key.source] for key, size in blocks.items())
        groups.append(
            Group(
                name=name,
                validation=validation,
                first=sum(group.buckets for group in groups),
                buckets=max(1, math.ceil(filled_by_text), math.ceil(filled_by_columns[validation, name])),
                size=starts[-1],
                starts={} if shuffle else {key.name: start for key, start in zip(blocks, starts, strict=False)},
            )
        )
    return groups


def scatter(block: Block, origin: int, groups: list[Group], seed: int, vocab_size: int) -> Iterator[tuple[int, bytes]]:
    """Yield each bucket's part of the block, in the order of the buckets. Repeats are made here."""
    tokens, id_type = block.tokens(), np.uint16 if vocab_size <= 2**16 else np.int32
    documents = tokens.split()
    labels = [name for name in document_columns(block.table).column_names if name != "input_ids"]
    table = block.table.select([*labels, ROW, SIZE, VALIDATION])  # the same order for every kind of source
    table = table.append_column(_ORIGIN, pa.array(np.full(len(block), origin, np.uint64)))
    for group in groups:
        keeps_order = bool(group.starts)
        if keeps_order and group.name != block.key.source:
            continue
        wanted = np.where(block.values(VALIDATION) == group.validation, block.values(COPIES), 0)
        rows = np.repeat(np.arange(len(block)), wanted)
        order = (np.arange(len(rows)) - starts_of(wanted)[rows]).astype(np.uint64)  # which copy it is
        if keeps_order:
            along = _along_source(block, rows, group)
        else:
            order = draw(draw(block.values(PLACE)[rows], seed, "copy") + order, seed, "shuffle")
            turn = int(draw(np.array([origin]), seed, "turn")[0]) / RANKS
            along = _dealt(tokens.lengths[rows], draw(order, seed, "deal"), turn)
        for bucket, members in grouped(np.minimum((along * group.buckets).astype(np.int64), group.buckets - 1)):
            part = table.take(rows[members]).append_column(_ORDER, pa.array(order[members]))
            yield group.first + bucket, to_ipc(_with_ids(part, documents, rows[members], id_type))


def _with_ids(table: pa.Table, documents: list[Ids], rows: Ints, id_type: type) -> pa.Table:
    """Arrow's `take` would handle these lists id by id."""
    return table.append_column("input_ids", Tokens.join([documents[row] for row in rows.tolist()], id_type).to_arrow())


def _along_source(block: Block, rows: Ints, group: Group) -> np.ndarray:
    """How far through its source's text each document lies, from 0 to 1."""
    sizes = block.values(SIZE)[rows]
    return (group.starts.get(block.key.name, 0) + starts_of(sizes)[:-1] + sizes / 2) / max(group.size, 1)


def _dealt(lengths: Ints, order: Ints, turn: float) -> np.ndarray:
    """Lay the documents around a circle in random order, so that each block gives every bucket equally many tokens."""
    shuffled = np.argsort(order, kind="stable")
    along = np.empty(len(lengths))
    along[shuffled] = (starts_of(lengths[shuffled])[:-1] + lengths[shuffled] / 2) / max(lengths.sum(), 1)
    return (along + turn) % 1


def gather(parts: Iterable[bytes]) -> pa.Table | None:
    """A bucket's documents in their final order. None if it got no part."""
    tables = [from_ipc(part) for part in parts if part]
    if not tables:
        return None
    table = pa.concat_tables(tables)
    documents = [ids for chunk in table["input_ids"].chunks for ids in Tokens.from_arrow(chunk).split()]
    rows = np.lexsort([table[column].to_numpy() for column in (ROW, _ORIGIN, _ORDER)])
    return _with_ids(table.drop_columns(["input_ids", _ORDER, _ORIGIN]).take(rows), documents, rows, np.int32)
