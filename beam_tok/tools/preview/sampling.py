"""Drawing documents from across a source, without reading much of it."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from beam_tok.block import DROPPED, ROW, Block, BlockKey, Unit
from beam_tok.pipeline.plan.model import Draft, cut_units
from beam_tok.pipeline.reading import unit_blocks
from beam_tok.sources.formats.registry import has_lines

DOCUMENTS = 2000  # unless more or fewer are asked for; the limits below grow with more
_SAMPLE_SIZE = 8 * 10**6
_ALL_SAMPLES_SIZE = 400 * 10**6  # the samples of all sources are held at once, since a corpus step may span them
_READ_SIZE = 32 * 10**6
_RECORD_COST = 200  # bytes that take as long to read as one more record
_PLACES = 16
_FEWEST_BLOCKS = 4  # to read, even if each is huge, as a shard of tokens is
_BLOCK_SIZE = 1 << 17
_SMALLEST_UNIT = 1 << 20


@dataclass(frozen=True)
class SourceSample:
    block: Block
    records: int  # that were read, to draw from
    places: int  # at which reading began
    has_read_all: bool
    has_packed_files: bool  # compressed or columnar ones, in which reading can't begin just anywhere
    skipped: Counter[str]  # records, by reason
    bad_records: int  # among those; a format may also skip valid records that hold no document

    @property
    def is_whole_source(self) -> bool:
        return self.has_read_all and len(self.block) + self.skipped.total() >= self.records


@dataclass
class _Stretch:
    """Neighbouring units, which are read in order."""

    blocks: Generator[Block]
    size: int
    effort: int = 0
    records: int = 0


def draw_sample(draft: Draft, name: str, documents: int) -> SourceSample:
    """Read each stretch of a source in proportion to its size, and draw documents from that by the seed."""
    scale = max(documents / DOCUMENTS, 1)
    stretches, blocks = _stretches(draft, name), list[Block]()
    unfinished, left = list(stretches), _READ_SIZE * scale
    with contextlib.ExitStack() as stack:
        for stretch in stretches:
            stack.callback(stretch.blocks.close)
        while unfinished and (left > 0 or len(blocks) < _FEWEST_BLOCKS):
            stretch = min(unfinished, key=lambda each: each.effort / each.size)
            if (block := next(stretch.blocks, None)) is None:
                unfinished.remove(stretch)
                continue
            records = block.counts[name, "documents_read"]
            effort = max(int(block.text_sizes.sum()), block.table.nbytes) + _RECORD_COST * records
            stretch.effort, stretch.records, left = stretch.effort + effort, stretch.records + records, left - effort
            blocks.append(block)
    blocks.sort(key=lambda block: block.key)
    counts = sum((block.counts for block in blocks), Counter[tuple[str, str]]())
    size = min(_SAMPLE_SIZE, _ALL_SAMPLES_SIZE / len(draft.plan.sources)) * scale
    return SourceSample(
        _drawn(blocks, documents, size, draft.plan.config.seed),
        counts[name, "documents_read"],
        sum(bool(stretch.records) for stretch in stretches),
        not unfinished,
        any(file.compression != "none" or not has_lines(file) for file in draft.found[name].files),
        Counter({what.removeprefix(DROPPED): n for (_, what), n in counts.items() if what.startswith(DROPPED)}),
        counts[name, "bad_records"],
    )


def _stretches(draft: Draft, name: str) -> list[_Stretch]:
    plan, found = draft.plan, draft.found[name]
    units = [unit for unit in draft.units if unit.source == name]
    if len(units) < _PLACES and not plan.sources[name].bytes_per_token:
        size = max(plan.sources[name].size // _PLACES, _SMALLEST_UNIT)
        units = cut_units(found.files, plan.config.source(name), found.expansion, size)
    sizes = [unit.size + 1 for unit in units]
    total, groups = sum(sizes), defaultdict(list)
    for unit, end in zip(units, itertools.accumulate(sizes), strict=True):
        groups[(end - unit.size // 2 - 1) * _PLACES // total].append(unit)
    reader = replace(plan.reader(name, draft.access), block_size=_BLOCK_SIZE)

    def read(own: list[Unit]) -> Generator[Block]:
        for unit in own:
            yield from unit_blocks(plan, reader, unit)

    order = sorted(groups, key=lambda place: f"{place:08b}"[::-1])  # so that the first few lie far apart too
    return [_Stretch(read(groups[place]), sum(unit.size + 1 for unit in groups[place])) for place in order]


def _drawn(blocks: list[Block], documents: int, size: float, seed: int) -> Block:
    table = pa.concat_tables([block.table for block in blocks], promote_options="permissive")
    sizes = np.concatenate([block.text_sizes for block in blocks])
    rows = np.random.default_rng(seed).permutation(len(table))[:documents]
    rows = np.sort(rows[np.cumsum(sizes[rows]) - sizes[rows] < size])
    return Block(BlockKey(blocks[0].key.source, 0, 0), table.take(rows).combine_chunks()).with_column(
        ROW, np.arange(len(rows))
    )
