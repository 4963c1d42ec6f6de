"""Sorting the rows of all sketches, so that no worker holds more than a few blocks' rows.

A sample of the rows cuts their order into ranges of about equal size, and each range is sorted on its own.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import starts_of
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.step import Corpus, EachSketch, Operations, joined
from beam_tok.seeded import draw

_SAMPLES = 16  # from each block


def sort_into_ranges(
    corpus: Corpus, order: Sequence[str], ranges: int, function: Callable[[int, pa.Table], Iterable[Any]]
) -> Operations:
    """Return operations that call `function` with the number and the sorted rows of each range that has any.

    `order` names columns of unsigned integers, by which each sketch must be sorted already, and then by its column
    `row`. The rows gain a column `block`. Those with equal values stay in the order of the corpus.
    """
    names = [*order, "block", "row"]

    def sample(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
        # Blocks that are alike would all give the same quantiles, so each starts at another place.
        step = max(len(sketch) // _SAMPLES, 1)
        first = int(draw(np.array([block]), 0, "ranges")[0]) % step
        rows = with_block(block, sketch.select([*order, "row"]).take(np.arange(first, len(sketch), step)))
        yield rows.append_column("stands_for", pa.array(np.full(len(rows), step)))

    def choose_ranges(samples: Iterable[pa.Table]) -> None:
        rows = sorted_by(joined(samples), names)
        before = starts_of(rows["stands_for"].to_numpy())
        firsts = np.unique(np.searchsorted(before, np.arange(1, ranges) * (before[-1] / ranges)))
        corpus.scratch.write_table("starts", rows.take(firsts[firsts < len(rows)]))

    starts = functools.cache(lambda: _keys(corpus.scratch.require("starts").table, names))

    def to_ranges(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
        rows = with_block(block, sketch)
        yield rows.append_column("range", pa.array(np.searchsorted(starts(), _keys(rows, names), side="right")))

    def sort_range(number: int, tables: Iterable[pa.Table]) -> Iterator[Any]:
        if len(rows := joined(tables)):
            yield from function(number, sorted_by(rows.drop_columns(["range"]), names))

    return [
        EachSketch("SampleValues", sample),
        Reduce("ChooseRanges", choose_ranges),
        EachSketch("SendToRanges", to_ranges),
        Shuffle("SortRange", "range", ranges, sort_range, by_number=True),
    ]


def with_block(block: int, rows: pa.Table) -> pa.Table:
    return rows.add_column(0, "block", pa.array(np.full(len(rows), block, np.int64)))


def sorted_by(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    return rows.sort_by([(name, "ascending") for name in names])


def sortable(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Return whole numbers that sort as these floats do."""
    bits = (values + 0.0).view(np.uint64)  # adding turns -0.0 into 0.0
    return np.where(values < 0, ~bits, bits | np.uint64(1 << 63))


def _keys(rows: pa.Table, names: Sequence[str]) -> NDArray[Any]:
    """Return bytes that sort as the rows do."""
    numbers = np.column_stack([rows[name].to_numpy().astype(np.uint64) for name in names])
    return numbers.astype(">u8").view(f"S{8 * len(names)}").ravel()
