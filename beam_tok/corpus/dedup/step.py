"""Dedup as a corpus step.

Each document has keys: the hash of its content and, for near dedup, one for each band of its MinHash values. The
earliest document with a key is that key's leader. A document is linked to each of its leaders that has the same
content, or whose signature is close to its own. It is dropped if one of those is kept, or if it is close to a dropped
one's heir (see `verdicts`). Only order and minima decide, so neither blocks nor workers change the result, and later
documents never change an earlier one's verdict.

A block reports each key once, so a million copies of a page make no more work for one receiver than there are blocks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.arrays import Ints, grouped
from beam_tok.block import DUPLICATE, NEAR_DUPLICATE, ROW, Block, Counts
from beam_tok.config.settings import DedupConfig
from beam_tok.config.values import AnyCase
from beam_tok.corpus.dedup.compared import fingerprints
from beam_tok.corpus.dedup.counting import SIZE, Counting, summed
from beam_tok.corpus.dedup.links import BATCH_BYTES, EXACT, LEADER, keys_of, links_of
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands, warm_minhash
from beam_tok.corpus.dedup.sorting import column, first_of_each, starts_of_runs
from beam_tok.corpus.dedup.verdicts import Settler
from beam_tok.corpus.exchange import in_batches
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, Scratch, Volume, by_document, joined
from beam_tok.curation.columns import as_mask
from beam_tok.curation.step import Outcome, field_values
from beam_tok.output.manifest import Copies, Manifest
from beam_tok.seeded import Ranks, string_hashes
from beam_tok.storage.remote import at_once

# Every block reports one key of this kind, so that Link also visits a block whose copies are all within it.
_VISIT = 255
KEY_BYTES = 29
KEYS_AT_ONCE = 400_000
_BANDS_FOR_A_RECEIVER = 3  # it gets as many keys as a block has in so many bands
_FILES_AT_ONCE = 5  # so that the serial step waits for none


class Dedup(CorpusStep, DedupConfig):
    name = "dedup"
    activity = "Surveying for copies"
    drops_copies = True
    sample_caveat = "finds only the copies within the sample here. A run may find far more."

    method: Annotated[Literal["exact", "near"], AnyCase] = "near"

    @property
    def variant(self) -> str:
        return f"dedup: {self.method}"

    @property
    def needs_text(self) -> bool:  # type: ignore[override]
        return self.method == "near"

    @property
    def libraries(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("numba",) if self.method == "near" else ()

    @property
    def allows_append(self) -> bool:  # type: ignore[override]
        return not self.count_into

    @property
    def fields(self) -> list[tuple[str, str]]:
        return [(self.per, "string")] if self.per else []

    @property
    def adds(self) -> dict[str, str]:
        return {self.count_into: "int"} if self.count_into else {}

    @property
    def bands(self) -> Bands | None:
        return Bands.for_threshold(self.similarity) if self.method == "near" else None

    def compile_kernels(self) -> None:
        warm_minhash()

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        hashes, signatures, keys = fingerprints(block, self.bands, self._salts(block))
        columns = {"row": block.values(ROW).astype(np.uint32), "key": hashes[:, 0], "rest": hashes[:, 1]}
        if corpus.config.save_dropped:  # a saved copy names the document that was kept
            columns["id"] = block.array("id")
        if signatures is not None:
            columns |= {"signature": signatures} | {f"band {band}": own for band, own in enumerate(keys)}
        return pa.table(columns)

    def _salts(self, block: Block) -> Ranks:
        """Return a number for each document that is equal for those which may be compared."""
        salt = xxhash.xxh3_64_intdigest(block.key.source.encode()) if self.within == "source" else 0
        salts = np.full(len(block), salt, np.uint64)
        return salts + string_hashes(field_values(block.table, self.per).fill_null("")) if self.per else salts

    def decide(self, corpus: Corpus) -> Operations:
        bands, blocks = self.bands, corpus.blocks
        rounds, by_key = _Rounds(corpus, bands), blocks * (1 + (bands.number if bands else 0) // _BANDS_FOR_A_RECEIVER)
        describe = Shuffle("DescribeLeaders", "leader_block", blocks, rounds.describe_leaders)
        return [
            EachSketch("ReportKeys", lambda block, sketch: in_batches(_keys(block, sketch), KEYS_AT_ONCE * KEY_BYTES)),
            Shuffle("FindLeaders", "key", by_key, _find_leaders),
            *([describe] if bands or corpus.config.save_dropped else []),
            Shuffle("Link", "block", blocks, rounds.link),
            *([Reduce("Settle", rounds.settle)] if bands else []),
            *Counting(corpus, stores_sizes=bool(self.count_into)).operations(),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        if (stored := corpus.verdict(block.key)) is None:
            return Outcome(columns=dict.fromkeys(self.adds, pa.repeat(1, len(block))))
        verdict = by_document(block, stored)
        is_copy = verdict[EXACT].is_valid()
        sizes = {name: pc.if_else(is_copy, None, verdict[SIZE].fill_null(1)).chunk(0) for name in self.adds}
        return Outcome(
            {DUPLICATE: as_mask(verdict[EXACT]), NEAR_DUPLICATE: as_mask(is_copy)},
            columns=sizes,
            details=verdict["id"].chunk(0) if "id" in verdict.column_names else None,
        )

    def scratch(self, volume: Volume) -> Scratch:
        """The first shuffle is the largest, since the later ones see only documents that share a key."""
        bands = self.bands.number if self.bands else 0
        sketch = 20 + (SIGNATURE_BYTES + 8 + 8 * bands if bands else 0)
        return Scratch(volume.documents * sketch, volume.documents * (KEY_BYTES + 2) * (1 + bands))

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        """Where a run dedups several times, the manifest has the sum."""
        found = [copies for copies in (manifest.copies, corpus.load("copies", Copies)) if copies]
        return manifest.model_copy(update={"copies": summed(found)})


@dataclass(frozen=True)
class _Rounds:
    corpus: Corpus
    bands: Bands | None

    def describe_leaders(self, _: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Add each leader's signature and id. An early block may lead very many keys, so they come in batches."""
        for batch in in_batches(tables, BATCH_BYTES):
            for block, rows in grouped(column(batch, "leader_block")):
                leaders, sketch = _one_for_each_pair(batch.take(rows)), self.corpus.sketch(block)
                at = np.searchsorted(column(sketch, "row"), column(leaders, "leader_row"))
                is_visit = column(leaders, "kinds") == 0
                for name in (name for name in ("signature", "id") if name in sketch.column_names):
                    leaders = leaders.append_column(name, sketch[name].take(pa.array(at, mask=is_visit)))
                yield leaders

    def link(self, _: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table | int]:
        """Link each document to its close leaders. For exact dedup that is the verdict, since a first copy stays.

        For near dedup, store the links and yield the numbers of the blocks that have some.
        """
        if not len(leaders := joined(tables)):
            return
        for block, rows in grouped(column(leaders, "block")):
            own = leaders.take(rows[column(leaders, "kinds")[rows] != 0])
            links = links_of(block, self.corpus.sketch(block), own, self.bands)
            if self.bands and len(links):
                self.corpus.scratch.write_table(str(block), links)
                yield block
            elif len(links):
                yield _of_block(block, links)

    def settle(self, blocks: Iterable[int]) -> Iterator[pa.Table]:
        """Go through the links in order. This one serial step holds the heirs and a bit for each document."""
        assert self.bands is not None
        settler, linked = Settler(self.bands), sorted(blocks)
        stored = at_once(lambda block: self.corpus.scratch.require(str(block)).table, linked, room=_FILES_AT_ONCE)
        for block, links in zip(linked, stored, strict=True):
            yield _of_block(block, settler.settle(block, links))


def _keys(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
    """Yield each distinct key of a block, with the first row that has it."""

    def table(kind: int, key: Ints, rest: Ints, row: Ints) -> pa.Table:
        same = {"kind": np.full(len(key), kind, np.uint8), "block": np.full(len(key), block, np.int64)}
        return pa.table({"key": key, "rest": rest, "row": row, **same})

    yield table(_VISIT, np.array([block], np.uint64), np.zeros(1, np.uint64), np.zeros(1, np.uint32))
    for kind, (key, rest) in enumerate(keys_of(sketch)):
        first = first_of_each(key, rest) == np.arange(len(key))
        yield table(kind, key[first], rest[first], column(sketch, "row")[first])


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


def _of_block(block: int, verdict: pa.Table) -> pa.Table:
    return verdict.add_column(0, "block", pa.array(np.full(len(verdict), block, np.int64)))
