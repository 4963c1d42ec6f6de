"""Removing the lines and documents that mostly repeat earlier text, by the rule of DCLM's Bloom filter, BFF.

BFF reads the corpus in order, and asks its filter whether each n-gram has been seen. Here an n-gram has been seen if
its first place in the corpus is in an earlier line, which needs no serial pass:

1. Each block hashes its n-grams in batches. It counts the repeats within a batch itself, and sends each distinct hash
   once. So even a passage that every document holds reaches its receiver only once for each batch.
2. Each receiver finds the first place of its hashes, and tells the other lines that hold them.
3. Each block's counts are added up, and the lines and documents that are over the threshold become its verdict.

There is about one hash for each word, so a row of the shuffle holds a list of them, and the other columns cost little.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from beam_tok.arrays import Ints, from_ipc, grouped, starts_of, to_ipc
from beam_tok.block import ROW, Block
from beam_tok.config.values import Share, Whole
from beam_tok.corpus.exchange import spread
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.repeated_lines import joined_lines
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, Scratch, Volume, by_document, joined
from beam_tok.curation.columns import as_mask, from_utf8, utf8_of
from beam_tok.curation.step import Outcome
from beam_tok.errors import share
from beam_tok.seeded import Ranks

_REASON = "repeated_passages"
_BATCH_BITS = 20  # a batch has up to 2 ** 20 n-grams
_RECEIVER_BITS = 64 - 2 * _BATCH_BITS
_RECEIVERS_FOR_A_BLOCK = 4  # so that a receiver gets about as many n-grams as a batch has
_NGRAM_BYTES, _ROW_BYTES = 16, 40  # in both shuffles. An n-gram takes 12, and 4 more if it has been seen
_WHOLE_DOCUMENT = -1  # in the place of a line's start, in a verdict

_NGRAMS = pa.schema(
    {
        "receiver": pa.uint32(),
        "block": pa.int64(),
        "batch": pa.uint32(),
        "times": pa.uint32(),  # how often each of the row's n-grams occurs in its line
        "hashes": pa.list_(pa.uint64()),
        "holders": pa.list_(pa.uint32()),  # for each hash, the number of its line in `lines`
        "lines": pa.large_binary(),  # in one row of each block, the table of its lines. The first receiver passes it on
    }
)


class RepeatedPassages(CorpusStep):
    """Removes lines and drops documents that mostly repeat earlier text, keeping the first copy.

    This is BFF's mode `old-both`. Unlike in BFF, the n-grams of a removed line still count as seen. That lets the step
    run in parallel, and removes a few more lines.
    """

    name = "repeated_passages"
    activity = "Finding repeated passages"
    rewrites = True
    libraries = ("numba",)
    stores_sketches = False  # the hashes are larger than the text, and as quick to make again as to read
    allows_append = True
    sample_caveat = "compares only the sample here. A run compares all documents, and removes more."

    words: Annotated[Whole, Field(ge=5, le=100)] = 13
    """The length of the n-grams. A line with fewer words is never removed.

    Words are the pieces between Unicode's word boundaries. Each punctuation mark is a word, and so is each Chinese
    character, hiragana or Thai letter. Case counts.
    """
    threshold: Annotated[Share, Field(lt=1)] = 0.8
    """A line or document is removed if more than this share of its n-grams occurred earlier."""

    @property
    def meanings(self) -> dict[str, str]:
        return {_REASON: "mostly repeats earlier text"}

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        """Return the texts themselves, so that their hashes never have to be in memory all at once."""
        return block.table.select([ROW, "text"])

    def decide(self, corpus: Corpus) -> Operations:
        receivers = min(_RECEIVERS_FOR_A_BLOCK * corpus.blocks, 1 << _RECEIVER_BITS)
        return [
            EachSketch("HashNgrams", partial(_send_ngrams, self.words, receivers)),
            Shuffle("FindSeen", "receiver", receivers, _find_seen, by_number=True),
            Shuffle("JudgeLines", "block", corpus.blocks, partial(_judge_blocks, self.threshold)),
            corpus.store_verdicts(),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        if (verdict := corpus.verdict(block.key)) is None:
            return Outcome()
        is_whole = pc.equal(verdict["start"], _WHOLE_DOCUMENT)
        shares, lines = by_document(block, verdict.filter(is_whole))["share"], verdict.filter(pc.invert(is_whole))
        is_dropped = as_mask(shares.is_valid())
        details = [
            None if seen is None else f"{share(seen, 1)} of its {self.words}-grams are in earlier lines"
            for seen in shares.to_pylist()
        ]
        starts, ends = lines["start"].to_numpy(), lines["end"].to_numpy()
        texts, documents = block.array("text"), _documents_of(block, lines["row"].to_numpy())

        def removed() -> pa.Array:
            cut = _pieces(texts, documents, starts, ends)[1::2]
            return joined_lines(pc.utf8_ltrim(cut, "\n"), documents, len(block))

        return Outcome(
            drops={_REASON: is_dropped},
            text=_without(texts, documents, starts, ends),
            counts={
                "lines_removed": len(lines),
                "bytes_removed": int((ends - starts).sum()),
                "bytes_dropped": int(block.text_sizes[is_dropped].sum()),
            },
            details=pa.array(details, pa.string()),
            removed=removed if len(lines) else None,
        )

    def compile_kernels(self) -> None:
        list(_send_ngrams(self.words, 1, 0, pa.table({ROW: [0], "text": ["word " * self.words]})))

    def count_items(self, block: Block) -> int:
        from beam_tok.curation.kernels.passages import Ngrams

        return sum(len(hashes) for hashes, _ in Ngrams(block.array("text"), self.words).batches(1 << _BATCH_BITS))

    def scratch(self, volume: Volume) -> Scratch:
        # A batch has a row for each receiver, and there are about as many receivers as batches.
        rows = min((volume.items >> _BATCH_BITS) ** 2, volume.items)
        return Scratch(shuffled=_NGRAM_BYTES * volume.items + _ROW_BYTES * rows)


def _send_ngrams(words: int, receivers: int, block: int, sketch: pa.Table) -> Iterator[pa.Table]:
    """Yield the distinct n-grams of each batch, and then the block's lines with the repeats found within batches."""
    from beam_tok.curation.kernels.passages import Ngrams, first_places

    ngrams, seen = Ngrams(sketch["text"].combine_chunks(), words), []
    for batch, (hashes, holders) in enumerate(ngrams.batches(1 << _BATCH_BITS)):
        firsts = first_places(hashes)
        is_seen = holders[firsts] != holders
        seen.append((holders[0], np.bincount(holders[is_seen] - holders[0])))
        times = np.bincount(firsts[~is_seen], minlength=len(hashes))
        yield _addressed(block, batch, hashes, holders, times, receivers)
    if not len(lines := ngrams.lines):
        return
    counts = np.zeros(len(lines), np.int64)
    for first, own in seen:
        counts[first:][: len(own)] += own
    columns = {name: lines[name] for name in ("start", "end", "ngrams")}
    table = pa.table({"row": sketch[ROW].take(lines["text"]), **columns, "seen": counts})
    receiver = int(spread(np.array([block]), receivers)[0])
    row = {"receiver": receiver, "block": block, "batch": 0, "times": 0, "hashes": [], "holders": []}
    yield pa.Table.from_pylist([{**row, "lines": to_ipc(table)}], _NGRAMS)


def _addressed(block: int, batch: int, hashes: Ranks, holders: Ints, times: Ints, receivers: int) -> pa.Table:
    """Group a batch's n-grams into a row for each receiver and number of times. Those with 0 times are left out."""
    sent = np.flatnonzero(times)
    # Receiver, times and index are packed into one number, since sorting is several times as fast as `argsort`.
    keys = (hashes[sent] >> 32) * receivers >> 32 << _BATCH_BITS
    keys |= (times[sent] - 1).view(np.uint64)
    keys <<= _BATCH_BITS
    keys |= sent.view(np.uint64)
    keys.sort()
    order = (keys & (1 << _BATCH_BITS) - 1).view(np.int64)
    keys >>= _BATCH_BITS
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    offsets, rows = np.append(starts, len(keys)), len(starts)
    lists = [pa.ListArray.from_arrays(offsets, values[order]) for values in (hashes, holders)]
    numbers = [keys[starts] >> _BATCH_BITS, np.full(rows, block), np.full(rows, batch), times[order[starts]]]
    return pa.table([*numbers, *lists, pa.nulls(rows, pa.large_binary())], schema=_NGRAMS)


def _find_seen(receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the rows with only those n-grams whose first place is in an earlier line."""
    from beam_tok.curation.kernels.passages import first_places

    if not len(rows := joined(tables)):
        return
    rows = rows.sort_by([("block", "ascending"), ("batch", "ascending")])
    hashes, holders = (pc.list_flatten(rows[name]).to_numpy() for name in ("hashes", "holders"))
    row_of = np.repeat(np.arange(len(rows), dtype=np.uint32), pc.list_value_length(rows["hashes"]).to_numpy())
    firsts, blocks = first_places(hashes), rows["block"].to_numpy()
    later = np.flatnonzero(firsts != np.arange(len(firsts), dtype=np.uint32))
    firsts = firsts[later]
    # A line that spans two batches may send a hash twice, and hasn't seen it before because of that.
    seen = later[(holders[firsts] != holders[later]) | (blocks[row_of[firsts]] != blocks[row_of[later]])]
    lengths = np.bincount(row_of[seen], minlength=len(rows))
    found = rows.select(["block", "times", "lines"])
    found = found.append_column("holders", pa.ListArray.from_arrays(starts_of(lengths), holders[seen]))
    yield found.filter((lengths > 0) | as_mask(rows["lines"].is_valid()))


def _judge_blocks(threshold: float, receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Add up the seen n-grams of each line, and yield each block's verdict."""
    if not len(rows := joined(tables)):
        return
    for block, indices in grouped(rows["block"].to_numpy()):
        own = rows.take(indices)
        lines = from_ipc(own["lines"].drop_null()[0].as_py())
        times = np.repeat(own["times"].to_numpy(), pc.list_value_length(own["holders"]).to_numpy())
        found = np.bincount(pc.list_flatten(own["holders"]).to_numpy(), times, len(lines))
        verdict = _verdict(lines, lines["seen"].to_numpy() + found, threshold)
        yield verdict.add_column(0, "block", pa.array(np.full(len(verdict), block)))


def _verdict(lines: pa.Table, seen: np.ndarray, threshold: float) -> pa.Table:
    """Return a row for each document that is dropped, and for each range of bytes that is removed from another."""
    rows, starts, ends, ngrams = (lines[name].to_numpy() for name in ("row", "start", "end", "ngrams"))
    _, firsts, documents = np.unique(rows, return_index=True, return_inverse=True)
    shares = (np.bincount(documents, seen) / np.bincount(documents, ngrams))[documents]
    is_dropped = shares > threshold
    is_listed = ~is_dropped & (seen / ngrams > threshold)
    is_listed[firsts] |= is_dropped[firsts]
    starts = np.where(is_dropped, _WHOLE_DOCUMENT, np.maximum(starts - 1, 0))  # as in BFF, with the line feed before it
    return pa.table({"row": rows, "start": starts, "end": ends, "share": shares.astype(np.float32)}).filter(is_listed)


def _documents_of(block: Block, rows: Ints) -> Ints:
    """Return the index in the block of each of these rows."""
    distinct, which = np.unique(rows, return_inverse=True)
    listed = by_document(block, pa.table({"row": distinct}))["row"]
    indices: Ints = pc.index_in(pa.array(distinct), listed.combine_chunks()).to_numpy()[which]
    return indices


def _pieces(texts: pa.Array, documents: Ints, starts: Ints, ends: Ints) -> pa.Array:
    """Cut all texts, end to end, at these ranges of bytes. Every second piece is one of the ranges."""
    data, offsets = utf8_of(texts)
    cuts = np.column_stack([starts, ends]) + offsets[documents, np.newaxis]
    return from_utf8(data, np.concatenate([offsets[:1], cuts.ravel(), offsets[-1:]]))


def _without(texts: pa.Array, documents: Ints, starts: Ints, ends: Ints) -> pa.Array | None:
    """Cut ranges of bytes, which must be in order, out of the texts with these indices."""
    if not len(documents):
        return None
    kept, _ = utf8_of(_pieces(texts, documents, starts, ends)[::2])
    removed = np.bincount(documents, ends - starts, len(texts)).astype(np.int64)
    return from_utf8(kept, starts_of(pc.binary_length(texts).to_numpy() - removed))
