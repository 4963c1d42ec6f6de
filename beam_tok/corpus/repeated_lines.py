"""Removing the lines that many documents hold, such as menus, footers and cookie notices."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Block
from beam_tok.config.values import Count
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, Scratch, Volume, joined
from beam_tok.curation.step import Outcome
from beam_tok.seeded import Ranks, string_hashes


class RepeatedLines(CorpusStep):
    """Removes every copy of a line that many documents contain.

    Lines are compared without the whitespace at their ends, by a 64-bit hash. Blank lines stay.
    """

    name = "repeated_lines"
    activity = "Finding repeated lines"
    rewrites = True
    sample_caveat = "counts lines only in the sample here. A run counts them in all documents, and removes more."

    max_documents: Count = 6
    """A line is removed if more documents than this contain it."""

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        """Count, for each distinct line, the block's documents that hold it."""
        _, documents, hashes, is_blank = _lines(block.array("text"))
        hashes, documents = hashes[~is_blank], documents[~is_blank]
        order = np.argsort(hashes, kind="stable")  # so the documents that hold a line stay in order
        hashes, documents = hashes[order], documents[order]
        is_first = np.ones(len(hashes), bool)
        is_first[1:] = (hashes[1:] != hashes[:-1]) | (documents[1:] != documents[:-1])
        lines, counts = np.unique(hashes[is_first], return_counts=True)
        return pa.table({"line": lines, "documents": counts.astype(np.uint32)})

    def decide(self, corpus: Corpus) -> Operations:
        def report(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
            yield sketch.append_column("block", pa.array(np.full(len(sketch), block, np.int64)))

        def find_repeated(receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            """Tell each block which of its lines are repeated. A line has at most one row for each block."""
            if len(lines := joined(tables)):
                _, which = np.unique(lines["line"].to_numpy(), return_inverse=True)
                totals = np.bincount(which, lines["documents"].to_numpy())
                yield lines.select(["block", "line"]).filter(totals[which] > self.max_documents)

        return [
            EachSketch("ReportLines", report),
            Shuffle("FindRepeated", "line", corpus.blocks, find_repeated),
            corpus.store_verdicts(),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        if (verdict := corpus.verdict(block.key)) is None:
            return Outcome()
        lines, documents, hashes, _ = _lines(block.array("text"))
        stays = ~pc.is_in(pa.array(hashes), verdict["line"].chunk(0)).to_numpy(zero_copy_only=False)
        return Outcome(
            text=joined_lines(lines.filter(stays), documents[stays], len(block)),
            counts={"lines_removed": int((~stays).sum())},
            removed=lambda: joined_lines(lines.filter(~stays), documents[~stays], len(block)),
        )

    def count_items(self, block: Block) -> int:
        *_, is_blank = _lines(block.array("text"))
        return int((~is_blank).sum())

    def scratch(self, volume: Volume) -> Scratch:
        return Scratch(sketches=12 * volume.items, shuffled=20 * volume.items)


def joined_lines(lines: pa.Array, documents: Ints, count: int) -> pa.Array:
    """Join lines into the texts of `count` documents. `documents` has each line's document, in ascending order."""
    by_document = pa.LargeListArray.from_arrays(starts_of(np.bincount(documents, minlength=count)), lines)
    return pc.binary_join(by_document, pa.scalar("\n", pa.large_string()))


def _lines(texts: pa.Array) -> tuple[pa.Array, Ints, Ranks, Mask]:
    """Return all lines, and for each its document, the hash of its trimmed text, and whether it is blank."""
    split = pc.split_pattern(texts.cast(pa.large_string()), "\n")
    lines = split.flatten()
    trimmed = pc.utf8_trim_whitespace(lines)
    return (
        lines,
        split.value_parent_indices().to_numpy(),
        string_hashes(trimmed),
        pc.binary_length(trimmed).to_numpy() == 0,
    )
