"""Dedup as a corpus step: what it takes from each block, and what it does with the verdicts.

`ranking` sorts the documents if `keep` asks for that, `rounds` finds the copies, and `counting` stores the verdicts.
The sources in `against` are *references*. Their documents come before all others, and are never dropped.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.block import DUPLICATE, NEAR_DUPLICATE, ROW, Block, Counts
from beam_tok.config.dedup import DedupConfig
from beam_tok.config.values import AnyCase
from beam_tok.corpus.dedup.compared import fingerprints
from beam_tok.corpus.dedup.counting import SIZE, Counting, summed
from beam_tok.corpus.dedup.links import EXACT, IS_REFERENCE
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands, warm_minhash
from beam_tok.corpus.dedup.ranking import ORDER, ORDER_BYTES, Kind, Ranges, Ranks, by_length, by_value
from beam_tok.corpus.dedup.rounds import KEY_BYTES, Rounds, report_keys
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.ranges import sort_into_ranges, sorted_by
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, Scratch, Volume, by_document
from beam_tok.curation.columns import as_mask, is_blank
from beam_tok.curation.step import Outcome, field_values
from beam_tok.errors import InputError
from beam_tok.output.manifest import Copies, Manifest, Reference, Stored
from beam_tok.seeded import string_hashes

_FORMS = "Write numbers, or dates such as 2024-05-31, 2024-05-31T12:00:00Z or Fri, 31 May 2024 12:00:00 GMT"
_NOTES = b"notes"  # a sketch's metadata under this key holds numbers about its block, as JSON
_UNREADABLE = "unreadable_values"

Notes = Counter[tuple[str, str]]  # by source and name


class _References(Stored):
    by_name: dict[str, Reference]


class Dedup(CorpusStep, DedupConfig):
    """Drops exact or near duplicates."""

    name = "dedup"
    activity = "Finding duplicates"
    drops_copies = True
    sample_caveat = "finds duplicates only within the sample here. A run may find far more."

    method: Annotated[Literal["exact", "near"], AnyCase] = "near"
    """`exact` or `near`. With `by`, the default is `exact`."""

    @property
    def variant(self) -> str:
        return f"dedup: {self.method}"

    @property
    def needs_text(self) -> bool:  # type: ignore[override]
        return self.method == "near" and not self.by

    @property
    def libraries(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("numba",) if self.method == "near" else ()

    @property
    def allows_append(self) -> bool:  # type: ignore[override]
        return self.keep == "first" and not self.count_into

    @property
    def fields(self) -> list[tuple[str, str]]:
        return [(name, "string") for name in (self.by, self.per, self.highest) if name]

    @property
    def adds(self) -> dict[str, str]:
        return {self.count_into: "int"} if self.count_into else {}

    @property
    def meanings(self) -> dict[str, str]:
        if not self.by:
            return {}
        return {
            DUPLICATE: f"same {self.by} as another document",
            NEAR_DUPLICATE: f"nearly the same {self.by} as another document",
        }

    @property
    def bands(self) -> Bands | None:
        return Bands.for_threshold(self.similarity) if self.method == "near" else None

    def compile_kernels(self) -> None:
        warm_minhash()

    def _compared(self, block: Block) -> Block:
        """Return the documents that can be copies. With `by`, those are the ones that have a value."""
        if not self.by:
            return block
        has_value = ~is_blank(field_values(block.table, self.by))
        return block if has_value.all() else block.with_table(block.table.filter(has_value))

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        block, is_reference = self._compared(block), self.compares_with(block.key.source)
        contents = block.with_table(pa.table({"text": field_values(block.table, self.by)})) if self.by else block
        hashes, signatures, keys = fingerprints(contents, self.bands, self._salts(block))
        columns = {"row": block.values(ROW).astype(np.uint32), "key": hashes[:, 0], "rest": hashes[:, 1]}
        if corpus.config.save_dropped:  # a saved copy names the document that was kept
            columns["id"] = block.array("id")
        if signatures is not None:
            columns |= {"signature": signatures} | {f"band {band}": own for band, own in enumerate(keys)}
        if self.against:
            columns[IS_REFERENCE] = np.full(len(block), is_reference)
        notes = {name: block.counts[block.key.source, name] for name in ("documents_read", "bad_records")}
        notes = {**notes, "documents_compared": len(block)} if is_reference else {}
        if self.keep == "first":
            return _with_notes(pa.table(columns), notes)
        ranks, notes[_UNREADABLE] = self._ranks(block, corpus)
        notes |= {kind.name: int((ranks.kinds == kind).sum()) for kind in (Kind.NUMBER, Kind.DATE)}
        return _with_notes(sorted_by(pa.table(columns | ranks.columns()), [*ORDER, "row"]), notes)

    def _salts(self, block: Block) -> np.ndarray:
        """Return a number for each document that is equal for those which may be compared."""
        salt = xxhash.xxh3_64_intdigest(block.key.source.encode()) if self.within == "source" else 0
        salts = np.full(len(block), salt, np.uint64)
        return salts + string_hashes(field_values(block.table, self.per).fill_null("")) if self.per else salts

    def _ranks(self, block: Block, corpus: Corpus) -> tuple[Ranks, int]:
        """Return what `keep` ranks the documents by, and how many have a value that is no number or date."""
        if self.compares_with(block.key.source):
            return Ranks.alike(Kind.REFERENCE, len(block)), 0
        if not self.highest:
            return by_length(block), 0
        ranks, unreadable = by_value(values := field_values(block.table, self.highest))
        if unreadable and corpus.config.on_bad_record == "fail":
            raise InputError(
                f'Document "{block.array("id")[unreadable[0]]!s:.200}" of source "{block.key.source}" holds '
                f'{values[unreadable[0]].as_py()!r:.60} in "{self.highest}", so dedup can\'t keep the highest. '
                f"{_FORMS}; or set on_bad_record: skip, to treat such a value as missing."
            )
        return ranks, len(unreadable)

    def decide(self, corpus: Corpus) -> Operations:
        def read_notes(block: int, sketch: pa.Table) -> Iterator[Notes]:
            source, notes = corpus.plan.key_of(block).source, (sketch.schema.metadata or {}).get(_NOTES, b"{}")
            yield Counter({(source, name): number for name, number in orjson.loads(notes).items()})

        def add_up(parts: Iterable[Notes]) -> None:
            notes = sum(parts, Counter())
            self._check_values(notes)
            found = {each.name: {key: notes[each.name, key] for key in Reference.model_fields} for each in self.against}
            corpus.save("references", _References.model_validate({"by_name": found}))

        noting: Operations = [EachSketch("ReadNotes", read_notes), Reduce("AddUpNotes", add_up)]
        ranges = None if self.keep == "first" else Ranges(corpus)
        if ranges:
            keys = sort_into_ranges(corpus, ORDER, corpus.blocks, lambda n, rows: report_keys(n, ranges.store(n, rows)))
        else:
            keys = [EachSketch("ReportKeys", report_keys)]
        return [
            *(noting if self.against or self.highest else []),
            *keys,
            *Rounds(corpus, self.bands, (ranges or corpus).sketch).operations(),
            *Counting(corpus, bool(self.count_into), ranges).operations(),
        ]

    def _check_values(self, notes: Notes) -> None:
        """Raise an error if the values in the column of `keep` can't be put in one order."""
        numbers, dates, others = (
            min((source for source, own in notes if own == name), default=None)
            for name in (Kind.NUMBER.name, Kind.DATE.name, _UNREADABLE)
        )
        if numbers and dates:
            raise InputError(
                f'Dedup is to keep the highest "{self.highest}", but that column holds both numbers (in source '
                f'"{numbers}") and dates (in source "{dates}"). Write all in one way; a year alone is a number.'
            )
        if others and not (numbers or dates):
            raise InputError(
                f'Dedup is to keep the highest "{self.highest}", but no value in that column of source "{others}" is '
                f"a number or a date. {_FORMS}; or name another column."
            )

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        if self.compares_with(block.key.source):  # on its way to a later dedup
            return Outcome()
        may_be_unreadable = self.highest and corpus.config.on_bad_record == "skip"
        counts = {_UNREADABLE: self._ranks(self._compared(block), corpus)[1]} if may_be_unreadable else {}
        if (stored := corpus.verdict(block.key)) is None:
            return Outcome(columns=dict.fromkeys(self.adds, pa.repeat(1, len(block))), counts=counts)
        verdict = by_document(block, stored)
        is_copy = verdict[EXACT].is_valid()
        return Outcome(
            {DUPLICATE: as_mask(verdict[EXACT]), NEAR_DUPLICATE: as_mask(is_copy)},
            columns={name: pc.if_else(is_copy, None, verdict[SIZE].fill_null(1)).chunk(0) for name in self.adds},
            counts=counts,
            details=verdict["id"].chunk(0) if "id" in verdict.column_names else None,
        )

    def scratch(self, volume: Volume) -> Scratch:
        """Of the rounds, the first is the largest, since the later ones see only documents that share a key."""
        bands = self.bands.number if self.bands else 0
        sketch, keys = 20 + (SIGNATURE_BYTES + 8 + 8 * bands if bands else 0), (KEY_BYTES + 2) * (1 + bands)
        if self.keep != "first":  # the sketches are shuffled, and stored once more in their new order
            sketch, keys = 2 * (sketch + ORDER_BYTES), keys + sketch + 2 * ORDER_BYTES
        return Scratch(volume.documents * sketch, volume.documents * keys)

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        """Where a run dedups several times, the manifest has the sum of the copies."""
        copies = summed([each for each in (manifest.copies, corpus.load("copies", Copies)) if each])
        references = corpus.load("references", _References).by_name if self.against else {}
        return manifest.model_copy(update={"copies": copies, "against": manifest.against | references})


def _with_notes(sketch: pa.Table, notes: dict[str, int]) -> pa.Table:
    return sketch.replace_schema_metadata({_NOTES: orjson.dumps(notes)}) if notes else sketch
