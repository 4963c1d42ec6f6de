"""The rounds that lead from the sketches to the dropped documents.

Each document has keys: the hash of its content and, for near dedup, one for each band of its MinHash values. The
earliest document with a key is that key's leader. A document is linked to each of its leaders that has the same
content, or whose signature is close to its own. It is dropped if one of those is kept, or if it is close to a dropped
one's heir (see `settling`). Only order and minima decide, so neither blocks nor workers change the result, and later
documents never change an earlier one's verdict.

A block reports each key once, so a million copies of a page make no more work for one receiver than there are blocks.

These are the rounds. Exact dedup needs only the first three.

1. FindLeaders groups by key, and finds each key's leader.
2. DescribeLeaders groups by the leader's block, and adds the leader's signature and id if either is needed.
3. Link groups by block, and links documents to the leaders that are close to them.
4. CheckLeaders and SettleMost drop each document whose first leader has no links, and so is kept.
5. The rounds in `components` divide the remaining documents into independent groups. Up to 16 blocks need none of them,
   and their number grows with the logarithm of the corpus.
6. SettleOpen goes through each group in order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, grouped
from beam_tok.corpus.dedup.links import BATCH_BYTES, LEADER, keys_of, links_of
from beam_tok.corpus.dedup.minhash import Bands
from beam_tok.corpus.dedup.settling import Settling
from beam_tok.corpus.dedup.sorting import column, first_of_each, starts_of_runs
from beam_tok.corpus.exchange import in_batches
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.ranges import with_block
from beam_tok.corpus.step import Corpus, Operations, joined

# Every block reports one key of this kind, so that Link also visits a block whose copies are all within it.
_VISIT = 255
KEY_BYTES = 29
KEYS_AT_ONCE = 400_000
# A receiver gets as many keys as a block has in so many bands. A block of short records has more keys in each.
_BANDS_FOR_A_RECEIVER, _BANDS_OF_SHORT_RECORDS = 12, 3
_FULL_BLOCK = 32 * 10**6  # smaller blocks have fewer keys, so a receiver can take more bands


@dataclass(frozen=True)
class Rounds:
    corpus: Corpus
    bands: Bands | None
    sketch: Callable[[int], pa.Table]  # returns a block's sketch

    def operations(self) -> Operations:
        """Return the operations that take the tables of `report_keys`, and yield the dropped documents."""
        bands, blocks, plan = self.bands, self.corpus.blocks, self.corpus.plan
        fullness = min(max(map(plan.full_block_size, plan.sources)) / _FULL_BLOCK, 1)
        bands_each = _BANDS_OF_SHORT_RECORDS if plan.has_short_records else _BANDS_FOR_A_RECEIVER
        by_key = blocks + int(blocks * fullness * ((bands.number if bands else 0) // bands_each))
        describe = Shuffle("DescribeLeaders", "leader_block", blocks, self._describe_leaders)
        return [
            Shuffle("FindLeaders", "key", by_key, _find_leaders),
            *([describe] if bands or self.corpus.config.save_dropped else []),
            Shuffle("Link", "block", blocks, self._link),
            *(Settling(self.corpus, bands).operations() if bands else []),
        ]

    def _describe_leaders(self, _: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Add each leader's signature and id. An early block may lead very many keys, so they come in batches."""
        for batch in in_batches(tables, BATCH_BYTES):
            for block, rows in grouped(column(batch, "leader_block")):
                leaders, sketch = _one_for_each_pair(batch.take(rows)), self.sketch(block)
                at = np.searchsorted(column(sketch, "row"), column(leaders, "leader_row"))
                is_visit = column(leaders, "kinds") == 0
                for name in (name for name in ("signature", "id") if name in sketch.column_names):
                    leaders = leaders.append_column(name, sketch[name].take(pa.array(at, mask=is_visit)))
                yield leaders

    def _link(self, receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Link each document to its close leaders. For exact dedup that is the verdict, since a first copy stays."""
        leaders, links = joined(tables), []
        for block, rows in grouped(column(leaders, "block")) if len(leaders) else ():
            own = leaders.take(rows[column(leaders, "kinds")[rows] != 0])
            if len(found := links_of(block, self.sketch(block), own, self.bands)):
                links.append(with_block(block, found))
        yield from Settling(self.corpus, self.bands).hold(receiver, joined(links)) if self.bands else links


def report_keys(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
    """Yield each distinct key of a block, with the first row that has it, in tables of about `KEYS_AT_ONCE` rows."""
    rows = column(sketch, "row")
    visit = np.array([block], np.uint64), np.zeros(1, np.uint64), np.zeros(1, np.uint32), np.array([_VISIT], np.uint8)
    batch: list[tuple[Ints, ...]] = [visit]
    for kind, (key, rest) in enumerate(keys_of(sketch)):
        if sum(len(each[0]) for each in batch) >= KEYS_AT_ONCE:
            yield _table_of_keys(block, batch)
            batch = []
        first = np.flatnonzero(first_of_each(key, rest) == np.arange(len(key)))
        batch.append((key[first], rest[first], rows[first], np.full(len(first), kind, np.uint8)))
    yield _table_of_keys(block, batch)


def _table_of_keys(block: int, batch: Iterable[tuple[Ints, ...]]) -> pa.Table:
    key, rest, row, kind = map(np.concatenate, zip(*batch, strict=True))
    return pa.table({"key": key, "rest": rest, "row": row, "kind": kind, "block": np.full(len(key), block, np.int64)})


def _find_leaders(_: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield a row for each key that an earlier block has too, with its leader. Each kind of key is a bit of `kinds`."""
    if not len(keys := joined(tables)):
        return
    order = np.argsort(column(keys, "key"))
    is_alone = starts_of_runs(column(keys, "key")[order])
    is_alone[:-1] &= is_alone[1:]
    shared = keys.take(order[~is_alone | (column(keys, "kind")[order] == _VISIT)])
    key, rest, kind, block, row = (column(shared, name) for name in ("key", "rest", "kind", "block", "row"))
    order = np.lexsort((block, rest, kind, key))
    is_leader = starts_of_runs(key[order], kind[order], rest[order])
    is_sent = ~is_leader | (kind[order] == _VISIT)
    leaders, members = order[np.flatnonzero(is_leader)[np.cumsum(is_leader) - 1]][is_sent], order[is_sent]
    kinds = np.where(kind[members] == _VISIT, np.uint64(0), np.uint64(1) << kind[members].astype(np.uint64))
    found = {"block": block[members], "row": row[members], "kinds": kinds}
    yield pa.table({**found, "leader_block": block[leaders], "leader_row": row[leaders]})


def _one_for_each_pair(leaders: pa.Table) -> pa.Table:
    """Merge the rows of a document and its leader: close copies share many keys, and need it described only once."""
    sums = leaders.group_by(["block", "row", *LEADER], use_threads=False).aggregate([("kinds", "sum")])
    return sums.rename_columns({"kinds_sum": "kinds"})
