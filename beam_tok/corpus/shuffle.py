"""Regrouping the tokenized documents into buckets of even size, for a mix, a shuffle or `repeat`.

A bucket becomes a shard. Receivers sort, so the order of arrival never matters.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from pydantic import Field

from beam_tok.arrays import Ints, document_columns, runs_of, starts_of
from beam_tok.block import (
    COPIES,
    LABEL,
    LOSS,
    PLACE,
    REPEATS,
    ROW,
    SIZE,
    VALIDATION,
    Block,
    BlockKey,
    smallest_id_type,
    take_rows,
)
from beam_tok.corpus.mix import copies_wanted
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.split import surveyed_validation
from beam_tok.corpus.step import Corpus, EachSketch, Operations, Scratch, Volume
from beam_tok.corpus.survey import COPIES_AT_ONCE, Survey, SurveyStep, each_copy, merged
from beam_tok.output.manifest import Stored
from beam_tok.seeded import RANKS, draw

SHUFFLED = "shuffled"  # names the shards that hold all sources
BUCKET = "_bucket"
_ORDER, _ORIGIN = "_order", "_origin"
_LABEL_BYTES = 100  # that travel with each document, beside its ids
_BATCH_BYTES = 32 << 20  # of copies that are made at once, unless the block itself is larger

Sizes = Mapping[tuple[BlockKey, bool], Sequence[int]]


class Group(Stored):
    """Consecutive buckets that share a split and, unless shuffled, a source."""

    name: str
    validation: bool
    first: int
    buckets: int
    size: int  # bytes of text
    starts: dict[str, int] = Field(default_factory=dict)  # where each block's text starts, when order is kept


class Buckets(Stored):
    groups: list[Group]

    @property
    def count(self) -> int:
        return sum(group.buckets for group in self.groups)

    def key_of(self, bucket: int) -> BlockKey:
        return BlockKey(next(group.name for group in self.groups if bucket < group.first + group.buckets), bucket, 0)


class Regroup(SurveyStep):
    """Plans the buckets. The last pass then moves the tokens, with `scatter` and `gather`."""

    name = "shuffle"
    activity = "Planning the shards"
    sample_caveat = "makes no copies here. The count copies_wanted says how many a run would write."

    for_repeat: bool = False  # whether it makes the copies that the step `repeat` asks for

    @property
    def title(self) -> str:
        return "repeat" if self.for_repeat else self.name

    @property
    def repeats(self) -> bool:
        return self.for_repeat

    def decide(self, corpus: Corpus) -> Operations:
        plan = corpus.plan

        def measure(block: int, sketch: pa.Table) -> Iterator[Sizes]:
            key, found = plan.key_of(block), Survey.of(sketch)
            validation = surveyed_validation(corpus, key.source, found)
            copies = copies_wanted(corpus, key.source, found.places, validation, found.traits)
            sizes = np.stack([found.sizes, found.weights]) * copies
            sides = np.unique(validation).tolist()
            yield {(key, side): sizes[:, validation == side].sum(axis=1).tolist() for side in sides}

        def plan_buckets(parts: Iterable[dict[tuple[BlockKey, bool], Sequence[int]]]) -> None:
            in_order = dict(sorted(merged(parts, max).items(), key=lambda item: plan.origin_of(item[0][0])))
            block_sizes = {name: source.block_size for name, source in plan.sources.items()}
            corpus.save("buckets", Buckets(groups=plan_groups(in_order, block_sizes, corpus.config.shuffle)))

        return [EachSketch("MeasureBlocks", measure), Reduce("PlanBuckets", plan_buckets)]

    def scratch(self, volume: Volume) -> Scratch:
        return super().scratch(volume)._replace(shuffled=volume.ids_size + volume.documents * _LABEL_BYTES)


def planned_buckets(corpus: Corpus) -> Buckets:
    return corpus.load("buckets", Buckets)


def plan_groups(sizes: Sizes, block_sizes: Mapping[str, int], shuffle: bool) -> list[Group]:
    """Choose how many buckets each split gets and, without a shuffle, each source.

    `sizes` has the bytes of text and of columns that each block gives to train (False) and to validation (True), in the
    order of the corpus.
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


def scatter(block: Block, origin: int, groups: list[Group], seed: int, vocab_size: int) -> Iterator[pa.Table]:
    """Yield the documents with their repeats, each with its bucket in the column `BUCKET`.

    However many copies there are, a table is about as large as the block at most, and is for neighbouring buckets.
    """
    tokens = block.tokens()
    labels = [name for name in document_columns(block.table).column_names if name != "input_ids"]
    ids = tokens._replace(ids=tokens.ids.astype(smallest_id_type(vocab_size), copy=False)).to_arrow()
    table = block.table.select([*labels, ROW, SIZE, VALIDATION, *[LOSS] * block.has_mask])  # one order for all sources
    languages = block.languages
    table = table.append_column(LABEL, pa.nulls(len(block), pa.large_string()) if languages is None else languages)
    sizes = tokens.lengths * ids.type.value_type.byte_width + table.nbytes // max(len(table), 1)
    table = table.append_column("input_ids", ids)
    own_groups = (group for group in groups if not group.starts or group.name == block.key.source)
    for rows, order, buckets in (dealt for group in own_groups for dealt in _deal(block, origin, group, seed)):
        by_bucket = np.argsort(buckets, kind="stable")
        for run in runs_of(sizes[rows[by_bucket]], max(_BATCH_BYTES, int(sizes.sum()))):
            own = np.sort(by_bucket[run])  # without repeats, the table is then not copied
            batch = take_rows(table, rows[own]).append_column(_ORIGIN, pa.array(np.full(len(own), origin, np.uint64)))
            yield batch.append_column(_ORDER, pa.array(order[own])).append_column(BUCKET, pa.array(buckets[own]))


def _deal(block: Block, origin: int, group: Group, seed: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield, for the copies that go to this group, their rows, their places in a bucket's order, and their buckets."""
    wanted = np.where(block.values(VALIDATION) == group.validation, block.values(COPIES), 0)
    # Only `repeat` makes so many copies that their list is too long. Dealing them in parts changes the shuffle.
    at_once = COPIES_AT_ONCE if REPEATS in block.table.column_names else max(int(wanted.sum()), 1)
    for part, (rows, numbers) in enumerate(each_copy(wanted, at_once)):
        order = numbers.astype(np.uint64)
        if group.starts:
            along = _along_source(block, wanted, rows, numbers, group)
        else:
            order = draw(draw(block.values(PLACE)[rows], seed, "copy") + order, seed, "shuffle")
            turn = int(draw(np.array([origin]), seed + part, "turn")[0]) / RANKS
            along = _dealt(block.tokens().lengths[rows], draw(order, seed, "deal"), turn)
        yield rows, order, group.first + np.minimum((along * group.buckets).astype(np.int64), group.buckets - 1)


def _along_source(block: Block, wanted: Ints, rows: Ints, numbers: Ints, group: Group) -> np.ndarray:
    """Return how far through its source's text each copy lies, from 0 to 1. `wanted` has each document's copies."""
    sizes = block.values(SIZE)
    before = starts_of(sizes * wanted)[rows] + numbers * sizes[rows]
    return (group.starts.get(block.key.name, 0) + before + sizes[rows] / 2) / max(group.size, 1)


def _dealt(lengths: Ints, order: Ints, turn: float) -> np.ndarray:
    """Lay the documents around a circle in random order, so that each block gives every bucket equally many tokens."""
    shuffled = np.argsort(order, kind="stable")
    along = np.empty(len(lengths))
    along[shuffled] = (starts_of(lengths[shuffled])[:-1] + lengths[shuffled] / 2) / max(lengths.sum(), 1)
    return (along + turn) % 1


def gather(parts: Iterable[pa.Table]) -> pa.Table:
    """Return a bucket's documents in their final order."""
    if not (tables := list(parts)):
        return pa.table({})
    table = pa.concat_tables(tables)
    rows = np.lexsort([table[column].to_numpy() for column in (ROW, _ORIGIN, _ORDER)])
    table = take_rows(table.drop_columns([_ORDER, _ORIGIN, BUCKET]), rows)
    return table.set_column(len(table.columns) - 1, "input_ids", table["input_ids"].cast(pa.large_list(pa.int32())))
