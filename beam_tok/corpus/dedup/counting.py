"""Dedup's last rounds: storing the verdicts, and counting the copies of each kept document."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.corpus.dedup.links import BATCH_BYTES, EXACT, LEADER
from beam_tok.corpus.dedup.ranking import Ranges
from beam_tok.corpus.dedup.sorting import column
from beam_tok.corpus.exchange import in_batches
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.step import Corpus, Operations, joined
from beam_tok.output.manifest import Copies

SIZE = "group_size"  # in the verdict on a kept document. That on a dropped one has `EXACT` in its place

Totals = Counter[tuple[str, ...]]


@dataclass(frozen=True)
class Counting:
    corpus: Corpus
    stores_sizes: bool  # whether each kept document that has copies gets a verdict with their number
    ranges: Ranges | None  # if the documents were sorted, and so come with their places in those ranges

    @property
    def _holds_drops(self) -> bool:
        return self.stores_sizes or self.ranges is not None

    def operations(self) -> Operations:
        """Return the operations that take the dropped documents, each with its link to a kept one."""
        corpus = self.corpus
        count = Shuffle("CountCopies", "leader_block", corpus.blocks, self._count)
        sum_up = Reduce("SumUp", lambda parts: corpus.save("copies", _report(_added(parts))), _added)
        if not self._holds_drops:
            return [corpus.store_verdicts(then=_copies_by_leader), count, sum_up]
        return [Shuffle("HoldDrops", "block", corpus.blocks, self._hold), count, corpus.store_verdicts(), sum_up]

    def _hold(self, receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Set the drops aside until the sizes are known. Only their numbers go to the kept documents' receivers."""
        drops = joined(tables)
        if self.ranges:
            drops = joined(self.ranges.restored(drops, "block", "row") if len(drops) else ())
        self.corpus.scratch.write_table(f"drops/{receiver}", drops)
        if len(drops):
            # A range's drops come from many blocks. One block of each source stands for all, so that they add up.
            blocks, which = np.unique(column(drops, "block"), return_inverse=True)
            firsts: dict[str, int] = {}
            standing = [firsts.setdefault(self.corpus.plan.key_of(block).source, block) for block in blocks.tolist()]
            yield from _copies_by_leader(
                drops.select(LEADER).append_column("block", pa.array(np.take(standing, which)))
            )

    def _count(self, receiver: int, tables: Iterable[pa.Table]) -> Iterator[Totals | pa.Table]:
        """Count the copies by their source and that of the kept document, and the groups by their size."""
        totals: Totals = Counter()
        key_of = self.corpus.plan.key_of
        groups: list[pa.Table] = []
        for batch in in_batches(tables, BATCH_BYTES):
            if self.ranges:
                batch = joined(self.ranges.restored(batch, *LEADER))
            pairs = _summed(batch, ["block", "leader_block"])
            for block, leader, copies in zip(*(each.to_pylist() for each in pairs.columns), strict=True):
                totals["copies", key_of(block).source, key_of(leader).source] += copies
            groups = [_summed(pa.concat_tables([*groups, batch.select([*LEADER, "copies"])]), LEADER)]
        for group in groups:
            sizes, numbers = np.unique(column(group, "copies") + 1, return_counts=True)
            totals.update({("groups", str(size)): n for size, n in zip(sizes.tolist(), numbers.tolist(), strict=True)})
        yield totals
        if self.stores_sizes:
            yield from (self._as_verdicts(_sizes(group)) for group in groups)
        if self._holds_drops and len(drops := self.corpus.scratch.require(f"drops/{receiver}").table):
            yield self._as_verdicts(drops)

    def _as_verdicts(self, rows: pa.Table) -> pa.Table:
        """Give drops and sizes the same columns, which a shuffle needs."""
        types = {"block": pa.int64(), "row": pa.uint32(), EXACT: pa.bool_(), SIZE: pa.int64()}
        types |= {"id": pa.large_string()} if self.corpus.config.save_dropped else {}
        columns = [rows[name] if name in rows.column_names else pa.nulls(len(rows)) for name in types]
        return pa.table(columns, pa.schema(types))


def _copies_by_leader(verdicts: pa.Table) -> Iterator[pa.Table]:
    counts = verdicts.group_by(["block", *LEADER], use_threads=False).aggregate([([], "count_all")])
    yield counts.rename_columns({"count_all": "copies"})


def _summed(table: pa.Table, keys: list[str]) -> pa.Table:
    sums = table.group_by(keys, use_threads=False).aggregate([("copies", "sum")])
    return sums.select([*keys, "copies_sum"]).rename_columns([*keys, "copies"])


def _sizes(groups: pa.Table) -> pa.Table:
    return pa.table({"block": groups["leader_block"], "row": groups["leader_row"], SIZE: pc.add(groups["copies"], 1)})


def _added(parts: Iterable[Totals]) -> Totals:
    total: Totals = Counter()
    for part in parts:
        total.update(part)
    return total


def _totals_of(copies: Copies) -> Totals:
    """Return totals that give these figures again, apart from the largest group."""
    totals: Totals = Counter({("groups", str(size)): number for size, number in copies.groups.items()})
    for source, by_keeper in copies.by_source.items():
        totals.update({("copies", source, keeper): number for keeper, number in by_keeper.items()})
    return totals


def _report(totals: Totals, earlier: Iterable[Copies] = ()) -> Copies:
    by_source: dict[str, dict[str, int]] = {}
    groups: Counter[int] = Counter()
    sizes = {int(key[1]): number for key, number in totals.items() if key[0] == "groups"}
    for size, number in sorted(sizes.items()):
        groups[1 << (size.bit_length() - 1)] += number
    for key, number in sorted(totals.items()):
        if key[0] == "copies":
            by_source.setdefault(key[1], {})[key[2]] = number
    largest = max([0, *sizes, *(copies.largest_group for copies in earlier)])
    return Copies(by_source=by_source, groups=groups, largest_group=largest)


def summed(reports: list[Copies]) -> Copies:
    """Return the sum of what several dedup steps found."""
    return _report(_added(map(_totals_of, reports)), reports)
