"""Ranking documents by a column, to keep the top share of them or to store each one's rank.

The ranks are exact, and no worker holds more than a few blocks' values. The documents are sorted into ranges by group,
value and a seeded draw. Only a range's first and last group can continue in other ranges, so their weights are all that
the ranges have to exchange.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import PLACE, ROW, Block
from beam_tok.config.values import AnyCase, Share, Text
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.ranges import sort_into_ranges, sortable, sorted_by
from beam_tok.corpus.step import Corpus, CorpusStep, Operations, Scratch, Volume, by_document, joined
from beam_tok.curation.columns import as_mask
from beam_tok.curation.step import Finding, Outcome, field_column, field_values
from beam_tok.seeded import draw, string_hashes

_ORDER = ("group", "value", "draw")
_BLOCKS_IN_RANGE = 2
_ROW_BYTES = 48


class _Ends(NamedTuple):
    """The weight of a range's first and last group within it."""

    range: int
    first: int
    last: int
    weights: dict[int, int]  # by group


class Percentile(CorpusStep):
    """Keeps the top share of the documents by a column, or stores each document's rank."""

    name = "percentile"
    activity = "Computing percentiles"
    needs_text = False
    sample_caveat = "ranks only the sample here. A run keeps the same share, but its cutoff may differ."

    column: Text
    """The numeric column to rank by. Higher is better.

    Values are compared as 64-bit floats. Ties are broken at random, by the run's seed.
    """
    keep_top: Annotated[Share, Field(gt=0)] | None = None
    """The share to keep, such as `10%`.

    It is rounded up to whole documents, so every group keeps at least one.
    """
    per: Text | None = None
    """Ranks the documents within each value of this column.

    Documents without a value form one group.
    """
    into: Text | None = None
    """A new column for the rank, from 0 to just under 1."""
    weigh_by: Annotated[Literal["documents", "bytes"], AnyCase] = "documents"
    """Measures shares in `documents` or in `bytes` of text."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep_top is None and self.into is None:
            raise ValueError("give keep_top, such as 10%, or into, the name of a column for each document's rank")
        if self.per == self.column:
            raise ValueError("per names the column of the groups, and column that of the values; give two columns")
        return self

    @property
    def reads(self) -> dict[str, str]:
        return {self.column: "float"}

    @property
    def fields(self) -> list[tuple[str, str]]:
        return [*super().fields, *([(self.per, "string")] if self.per else [])]

    @property
    def adds(self) -> dict[str, str]:
        return {self.into: "float"} if self.into else {}

    @property
    def meanings(self) -> dict[str, str]:
        top = f"the top {(self.keep_top or 1) * 100:g}%" + (f" of its {self.per}" if self.per else "")
        return {f"percentile_{self.column}": f"not in {top}", f"percentile_without_{self.column}": "has no value"}

    @property
    def intended_drops(self) -> tuple[str, ...]:
        return (f"percentile_{self.column}",)

    def _has_value(self, block: Block) -> Mask:
        return as_mask(pc.invert(pc.is_nan(block.array(field_column(self.column, "float")))))

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        """Return the documents that have a value, in the order of their ranks."""
        groups = np.zeros(len(block), np.uint64)
        if self.per:
            names = field_values(block.table, self.per)
            groups = np.where(as_mask(names.is_valid()), string_hashes(names.fill_null("")), groups)
        columns = {
            "group": groups,
            "value": sortable(block.values(field_column(self.column, "float"))),
            "draw": draw(block.values(PLACE), corpus.config.seed, "percentile"),
            "row": block.values(ROW).astype(np.uint32),
            "weight": block.text_sizes.astype(np.int64) if self.weigh_by == "bytes" else np.ones(len(block), np.int64),
        }
        return sorted_by(pa.table(columns).filter(self._has_value(block)), [*_ORDER, "row"])

    def decide(self, corpus: Corpus) -> Operations:
        ranges = -(-corpus.blocks // _BLOCKS_IN_RANGE)

        def store_range(number: int, rows: pa.Table) -> Iterator[_Ends]:
            corpus.scratch.write_table(f"range-{number}", rows.select(["group", "weight", "block", "row"]))
            groups, weights = rows["group"].to_numpy(), rows["weight"].to_numpy()
            first, last = int(groups[0]), int(groups[-1])
            yield _Ends(number, first, last, {end: int(weights[groups == end].sum()) for end in (first, last)})

        def rank(number: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            for outside in joined(tables).to_pylist():
                rows = corpus.scratch.require(f"range-{number}").table
                yield self._verdicts(rows, outside["below_first"], outside["above_last"])

        return [
            *sort_into_ranges(corpus, _ORDER, ranges, store_range),
            Reduce("JoinGroups", _weights_outside),
            Shuffle("Rank", "range", ranges, rank, by_number=True),
            corpus.store_verdicts(),
        ]

    def _verdicts(self, rows: pa.Table, below_first: int, above_last: int) -> pa.Table:
        """Rank a sorted range. Its first group has so much weight in lower ranges, and its last in higher ones."""
        weights = rows["weight"].to_numpy()
        _, firsts, which = np.unique(rows["group"].to_numpy(), return_index=True, return_inverse=True)
        before = starts_of(weights)
        bounds = before[np.append(firsts, len(rows))]
        bounds[0], bounds[-1] = bounds[0] - below_first, bounds[-1] + above_last
        below, totals = before[:-1] - bounds[which], np.diff(bounds)[which]
        is_kept = totals - below - weights < _share_of(totals, self.keep_top or 1)
        verdicts = rows.select(["block", "row"]).append_column("is_kept", pa.array(is_kept))
        verdicts = verdicts.append_column("rank", pa.array(below / np.maximum(totals, 1)))
        return verdicts if self.into else verdicts.filter(~is_kept)

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        missing = f"percentile_without_{self.column}"
        drops = {missing: ~self._has_value(block)}
        if (stored := corpus.verdict(block.key)) is None:
            return Outcome(drops, explain=lambda reason, row: Finding(f"{self.column} is missing"))
        verdict = by_document(block, stored)
        drops[f"percentile_{self.column}"] = as_mask(pc.invert(verdict["is_kept"]))
        values, ranks = block.array(field_column(self.column, "float")), verdict["rank"].chunk(0)

        def explain(reason: str, row: int) -> Finding:
            found = "missing" if reason == missing else f"{values[row].as_py():g}; {ranks[row].as_py():.1%} rank lower"
            return Finding(f"{self.column} is {found}")

        return Outcome(drops, columns={self.into: ranks} if self.into else {}, explain=explain)

    def scratch(self, volume: Volume) -> Scratch:
        return Scratch(sketches=2 * _ROW_BYTES * volume.documents, shuffled=_ROW_BYTES * volume.documents)


def _weights_outside(ranges: Iterable[_Ends]) -> Iterator[pa.Table]:
    """Tell each range how much weight its first group has in lower ranges, and its last group in higher ones."""
    ordered = sorted(ranges, key=lambda each: each.range)
    totals, seen, rows = Counter[int](), Counter[int](), []
    for each in ordered:
        totals.update(each.weights)
    for each in ordered:
        below = seen[each.first]
        seen.update(each.weights)
        rows.append({"range": each.range, "below_first": below, "above_last": totals[each.last] - seen[each.last]})
    if rows:
        yield pa.Table.from_pylist(rows)


def _share_of(totals: Ints, share: float) -> Ints:
    """Return this share of each total, rounded up. Whole numbers keep 10% of 30 at 3, where floats would give 4."""
    numerator, denominator = Fraction(share).limit_denominator(10**9).as_integer_ratio()
    wholes, rests = np.divmod(totals, denominator)
    return np.asarray(wholes * numerator - (-rests * numerator // denominator))
