"""Dedup as a corpus step.

Each document has keys: the hash of its text and, for near dedup, one for each band of its MinHash signature. The
earliest document with a key is that key's leader. A document is linked to each of its leaders that is the same text,
or whose signature agrees with its own. It is dropped if one of those is kept, or if it is close to a dropped one's
heir. Only order and minima decide, so neither blocks nor workers change the result, and later documents never change
an earlier one's verdict.

A block reports each key once, so a million copies of a page make no more work for one receiver than there are blocks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from beam_tok.blocks import ROW, Block, Ints, grouped
from beam_tok.blocks.reasons import DUPLICATE, NEAR_DUPLICATE
from beam_tok.config.settings import DedupConfig
from beam_tok.corpus.dedup.compared import fingerprints
from beam_tok.corpus.dedup.links import EXACT, keys_of, links_of
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands
from beam_tok.corpus.dedup.sorting import column, first_of_each, starts_of_runs
from beam_tok.corpus.dedup.verdicts import Settler
from beam_tok.corpus.exchange import Mail, in_lots, spread
from beam_tok.corpus.step import Notes, Round
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError
from beam_tok.shards.manifest import Copies
from beam_tok.storage.concurrency import at_once

_ROLL_CALL = 255  # in the place of a key's kind: it makes sure that its block gets a verdict
_KEY_BYTES = 29
_KEYS_IN_MAIL = 400_000
_BANDS_FOR_A_RECEIVER = 3  # it gets as many keys as a block has in so many bands
_LOT_BYTES = 8 << 20

_FILES_AT_ONCE = 5  # so that the serial step waits for none


@dataclass(frozen=True)
class Dedup:
    settings: DedupConfig
    blocks: int  # an estimate, which sets only how the work is shared
    names_keepers: bool  # whether a dropped copy is saved, with the id of the one that was kept
    notes: Notes

    @cached_property
    def _bands(self) -> Bands | None:
        return Bands.for_threshold(self.settings.similarity) if self.settings.method == "near" else None

    @property
    def rounds(self) -> list[Round]:
        by_key = self.blocks * (1 + (self._bands.number if self._bands else 0) // _BANDS_FOR_A_RECEIVER)
        rounds = [Round("FindLeaders", by_key, self._find_leaders)]
        if self._describes_leaders:
            rounds.append(Round("DescribeLeaders", self.blocks, self._describe_leaders))
        rounds.append(Round("Link", self.blocks, self._link))
        return [*rounds, Round("Settle", 1, self._settle)] if self._bands else rounds

    @property
    def summary_receivers(self) -> int:
        return self.blocks

    @property
    def _describes_leaders(self) -> bool:
        return bool(self._bands or self.names_keepers)

    def sketch(self, block: Block) -> pa.Table:
        salt = xxhash.xxh3_64_intdigest(block.key.source.encode()) if self.settings.within == "source" else 0
        hashes, signatures, keys = fingerprints(block, self._bands, salt)
        columns = {"row": block.values(ROW).astype(np.uint32), "key": hashes[:, 0], "rest": hashes[:, 1]}
        if self.names_keepers:
            columns["id"] = block.array("id")
        if self._bands:
            columns |= {"signature": signatures} | {f"band {band}": own for band, own in enumerate(keys)}
        return pa.table(columns)

    def announce(self, block: int, sketch: pa.Table) -> Iterator[Mail]:
        receivers = self.rounds[0].receivers
        for table in in_lots(_reported_keys(block, sketch), _KEYS_IN_MAIL * _KEY_BYTES):
            yield Mail(table, spread(column(table, "key"), receivers), block)

    def _find_leaders(self, tables: Iterable[pa.Table]) -> Iterator[Mail]:
        """Tell of each key that an earlier block has too."""
        keys = pa.concat_tables(tables)
        order = np.argsort(column(keys, "key"))
        is_alone = starts_of_runs(column(keys, "key")[order])
        is_alone[:-1] &= is_alone[1:]
        shared = keys.take(order[~is_alone | (column(keys, "kind")[order] == _ROLL_CALL)])
        key, rest, kind, block, row = (column(shared, name) for name in ("key", "rest", "kind", "block", "row"))
        order = np.lexsort((block, rest, kind, key))
        is_leader = starts_of_runs(key[order], kind[order], rest[order])
        told = ~is_leader | (kind[order] == _ROLL_CALL)
        leaders, members = order[np.flatnonzero(is_leader)[np.cumsum(is_leader) - 1]][told], order[told]
        kinds = np.where(kind[members] == _ROLL_CALL, np.uint64(0), np.uint64(1) << kind[members].astype(np.uint64))
        news = {"block": block[members], "row": row[members], "kinds": kinds}
        table = pa.table({**news, "leader_block": block[leaders], "leader_row": row[leaders]})
        yield self._to_blocks(
            table, "leader_block" if self._describes_leaders else "block", int(keys["key"][0].as_py())
        )

    def _to_blocks(self, table: pa.Table, name: str, sender: int) -> Mail:
        return Mail(table, spread(column(table, name), self.blocks), sender)

    def _describe_leaders(self, tables: Iterable[pa.Table]) -> Iterator[Mail]:
        """Add each leader's signature and id. An early block may lead very many keys, so they are taken in lots."""
        for lot in in_lots(tables, _LOT_BYTES):
            for block, rows in grouped(column(lot, "leader_block")):
                news, sketch = _one_for_each_pair(lot.take(rows)), self.notes.read("sketch", block)
                at = np.searchsorted(column(sketch, "row"), column(news, "leader_row"))
                is_told = column(news, "kinds") != 0
                for name in (name for name in ("signature", "id") if name in sketch.column_names):
                    news = news.append_column(name, sketch[name].take(pa.array(at, mask=~is_told)))
                yield self._to_blocks(news, "block", block)

    def _link(self, tables: Iterable[pa.Table]) -> Iterator[Mail]:
        news = pa.concat_tables(tables)
        for block, rows in grouped(column(news, "block")):
            own = news.take(rows[column(news, "kinds")[rows] != 0])
            links = links_of(block, self.notes.read("sketch", block), own, self._bands)
            if self._bands is None:  # a text's first copy is always kept
                yield self._pass_verdict(block, links)
                continue
            if len(links):
                self.notes.write("links", block, links)
            else:
                self.notes.write("verdict", block, links)
            yield Mail(pa.table({"block": [block], "has_links": [bool(len(links))]}), np.zeros(1, np.uint32), block)

    def _settle(self, tables: Iterable[pa.Table]) -> Iterator[Mail]:
        """The one serial step. It sees only links, and holds the heirs and a bit for each document."""
        assert self._bands is not None
        blocks, settler = pa.concat_tables(tables).sort_by("block"), Settler(self._bands)
        numbers, has_links = column(blocks, "block"), column(blocks, "has_links")
        yield self._to_blocks(_copies(numbers[~has_links], numbers[~has_links], 0, 0), "block", 0)
        linked = numbers[has_links].tolist()
        stored = at_once(lambda block: self.notes.read("links", block), linked, room=_FILES_AT_ONCE)
        verdicts = ((block, settler.settle(block, links)) for block, links in zip(linked, stored, strict=True))
        yield from at_once(lambda settled: self._pass_verdict(*settled), verdicts, room=_FILES_AT_ONCE)

    def _pass_verdict(self, block: int, verdict: pa.Table) -> Mail:
        """Store it, and tell each keeper's block how many copies this one has."""
        self.notes.write("verdict", block, verdict)
        counts = verdict.group_by(["leader_block", "leader_row"], use_threads=False).aggregate([([], "count_all")])
        copies = _copies(block, *(column(counts, name) for name in ("leader_block", "leader_row", "count_all")))
        roll_call = _copies(np.array([block]), np.array([block]), 0, 0)
        return self._to_blocks(pa.concat_tables([copies, roll_call]), "leader_block", block)

    def summarize(self, tables: Iterable[pa.Table]) -> Counter[tuple[str, ...]]:
        totals: Counter[tuple[str, ...]] = Counter()
        groups: list[pa.Table] = []
        for lot in in_lots(tables, _LOT_BYTES):
            totals["blocks",] += int((column(lot, "copies") == 0).sum())
            lot = lot.filter(column(lot, "copies") > 0)
            pairs = _summed(lot, ["block", "leader_block"])
            for block, leader, copies in zip(*(each.to_pylist() for each in pairs.columns), strict=True):
                totals["copies", self.notes.source_of(block), self.notes.source_of(leader)] += copies
            groups = [_summed(pa.concat_tables([*groups, lot.select(_GROUP)]), _GROUP[:2])]
        sizes, numbers = np.unique(column(groups[0], "copies") + 1, return_counts=True)
        return totals + Counter(
            {("groups", str(size)): n for size, n in zip(sizes.tolist(), numbers.tolist(), strict=True)}
        )

    def apply(self, block: Block, verdict: pa.Table) -> Outcome:
        at = np.searchsorted(block.values(ROW), column(verdict, "row"))
        is_exact, is_copy, which = (
            np.zeros(len(block), bool),
            np.zeros(len(block), bool),
            np.zeros(len(block), np.int64),
        )
        if not np.array_equal(block.values(ROW).take(at, mode="clip") if len(block) else [], column(verdict, "row")):
            raise RunError(
                f"Block {block.key.name} lacks documents that dedup saw in it. A step must give the same result each "
                "time; mend yours, and start anew with --overwrite."
            )
        is_copy[at], is_exact[at], which[at] = True, column(verdict, EXACT), np.arange(len(at))
        keepers = verdict["id"].combine_chunks().take(pa.array(which, mask=~is_copy)) if self.names_keepers else None
        return Outcome({DUPLICATE: is_exact, NEAR_DUPLICATE: is_copy}, details=keepers)


_GROUP = ["leader_block", "leader_row", "copies"]


def _summed(table: pa.Table, keys: list[str]) -> pa.Table:
    sums = table.group_by(keys, use_threads=False).aggregate([("copies", "sum")])
    return sums.select([*keys, "copies_sum"]).rename_columns([*keys, "copies"])


def _copies(block: int | Ints, leader_block: Ints, leader_row: int | Ints, copies: int | Ints) -> pa.Table:
    """How many copies a block has of each kept document. None at all is a block's answer to the roll call."""
    values = np.broadcast_arrays(block, leader_block, leader_row, copies)
    return pa.table([each.astype(np.int64) for each in values], ["block", *_GROUP])


def _reported_keys(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
    def table(kind: int, key: Ints, rest: Ints, row: Ints) -> pa.Table:
        same = {"kind": np.full(len(key), kind, np.uint8), "block": np.full(len(key), block, np.int64)}
        return pa.table({"key": key, "rest": rest, "row": row, **same})

    yield table(_ROLL_CALL, np.array([block], np.uint64), np.zeros(1, np.uint64), np.zeros(1, np.uint32))
    for kind, (key, rest) in enumerate(keys_of(sketch)):
        first = first_of_each(key, rest) == np.arange(len(key))
        yield table(kind, key[first], rest[first], column(sketch, "row")[first])


def _one_for_each_pair(news: pa.Table) -> pa.Table:
    """Close copies share many keys, and need their leader described only once. Each kind of key is a bit."""
    sums = news.group_by(["block", "row", "leader_block", "leader_row"], use_threads=False).aggregate(
        [("kinds", "sum")]
    )
    return sums.rename_columns({"kinds_sum": "kinds"})


def bytes_for_a_document(settings: DedupConfig) -> tuple[int, int]:
    """In its sketch, and in the first round's mail. The later rounds see only documents that share a key."""
    bands = Bands.for_threshold(settings.similarity).number if settings.method == "near" else 0
    return 20 + (SIGNATURE_BYTES + 8 + 8 * bands if bands else 0), (_KEY_BYTES + 2) * (1 + bands)


def copies_report(totals: Counter[tuple[str, ...]]) -> Copies:
    by_source: dict[str, dict[str, int]] = {}
    groups: Counter[int] = Counter()
    sizes = {int(key[1]): number for key, number in totals.items() if key[0] == "groups"}
    for size, number in sorted(sizes.items()):
        groups[1 << (size.bit_length() - 1)] += number
    for key, number in sorted(totals.items()):
        if key[0] == "copies":
            by_source.setdefault(key[1], {})[key[2]] = number
    return Copies(by_source=by_source, groups=groups, largest_group=max(sizes, default=0))
