"""Splitting texts into words and counting their sentences, as spaCy's tokenizers and sentencizer do.

Punctuation marks count as words, and whitespace doesn't. A chunk is a run of text without whitespace.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import uint64

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import (
    ENGLISH,
    INFIX,
    LETTER,
    MARK,
    NOT_LATIN,
    NOT_PUNCTUATION,
    NOT_SYMBOL,
    PREFIX,
    SENTENCE_END,
    SHEDS_DOT,
    SPACE,
    SPECIAL,
    SUFFIX,
    entry_for,
    entry_of,
    first_kind,
    last_kind,
    load_lexicon,
)
from beam_tok.curation.kernels.scanning import (
    LF,
    Record,
    byte_at,
    entry_point,
    hash_of,
    new_record,
    next_character,
    padded_utf8,
)
from beam_tok.curation.kernels.segmenter import with_spaces
from beam_tok.curation.kernels.word_boundaries import (
    LONGEST_CHUNK,
    MARKS,
    chunk_end,
    is_marked,
    letters_end,
    mark_chunk,
)

MOST_WORDS = 2**20  # of one text in one batch; the rest of the text comes in the next batch
_BATCH_WORDS = 2**16  # a batch ends after the text that takes it past this many words
CAPACITY = _BATCH_WORDS + MOST_WORDS + LONGEST_CHUNK + 8

_WORDS = np.dtype([("hashes", "u8", CAPACITY), ("lengths", "i4", CAPACITY), ("kinds", "i4", CAPACITY)])
# A cache of the words of recent chunks, by the chunk's hash. Numbers, dashes and contractions repeat often.
_MEMO_BITS, _MEMO_WORDS = 9, 3
_MEMO = np.dtype(
    [
        ("key", "u8"),
        ("count", "i8"),
        *((name, _WORDS[name].base, _MEMO_WORDS) for name in ("hashes", "lengths", "kinds")),
    ]
)
_PLAIN = LETTER | NOT_PUNCTUATION | NOT_SYMBOL
_MAY_SPLIT = SPACE | PREFIX | SUFFIX | INFIX | MARK
_BLANK, _COMMA, _DOT = b" ,."


class WordBatch(NamedTuple):
    texts: slice
    bounds: Offsets  # the words of its text n are those from bounds[n] to bounds[n + 1]
    words: Record  # each word's hash, length in characters, and kind; the next batch overwrites them


def split_words(texts: pa.Array, splitter: str = ENGLISH, wanted: Offsets | None = None) -> Iterator[WordBatch]:
    """Yield the texts' words in batches. With `wanted`, stop reading each text once it has given that many words."""
    lexicon = load_lexicon(splitter)
    data, offsets = padded_utf8(with_spaces(texts, splitter))
    starts, ends = offsets[:-1].copy(), offsets[1:]
    wanted = ends - starts if wanted is None else wanted.copy()
    words, marks, bounds = new_record(_WORDS), new_record(MARKS), np.zeros(len(offsets), np.int64)
    memos, first = np.zeros(2**_MEMO_BITS, _MEMO), 0
    while first < len(texts):
        taken = _fill(data, starts[first:], ends[first:], wanted[first:], lexicon, marks, memos, words, bounds)
        yield WordBatch(slice(first, first + taken), bounds[: taken + 1], words)
        last = first + taken - 1
        first = last if starts[last] < ends[last] and wanted[last] > 0 else last + 1


@entry_point
def _fill(
    data: Bytes,
    starts: Offsets,
    ends: Offsets,
    wanted: Offsets,
    lexicon: Record,
    marks: Record,
    memos: np.ndarray,
    words: Record,
    bounds: Offsets,
) -> int:
    """Fill one batch of words, and return how many texts they came from.

    `starts` and `wanted` are updated to describe what remains of those texts.
    """
    taken = count = 0
    while taken < len(starts) and count < _BATCH_WORDS:
        at, end, most = starts[taken], ends[taken], count + min(wanted[taken], MOST_WORDS)
        while True:
            at, count = _add_plain_chunks(data, at, end, lexicon, words, count, most)
            if at >= end or count >= most:
                break
            stop = chunk_end(data, at, end, lexicon)
            key = hash_of(data, at, stop)
            memo = memos[key >> uint64(64 - _MEMO_BITS)]
            if memo.key == key and memo.count:
                count = _recall(memo, words, count)
            elif at < stop:
                if stop - at <= LONGEST_CHUNK:
                    mark_chunk(data, at, stop, lexicon, marks)
                first, count = count, _add_marked(data, at, stop, lexicon, marks, words, count)
                _remember(memo, key, words, first, count)
            at = next_character(data, stop) if stop < end else end
        starts[taken], bounds[taken + 1] = at, count
        wanted[taken] -= count - bounds[taken]
        taken += 1
    return taken


@helper
def _add_plain_chunks(
    data: Bytes, at: int, end: int, lexicon: Record, words: Record, count: int, most: int
) -> tuple[int, int]:
    """Add chunks by the fast path, and stop at the first chunk that needs the full rules.

    The fast path takes letters, optionally followed by a comma or a full stop. That covers most prose.
    """
    while at < end and count < most:
        stop = letters_end(data, at, end)
        length, kind = stop - at, _PLAIN
        if stop < end and byte_at(data, stop) > 127 and not lexicon.has_endings:
            stop, length, kind = _other_letters(data, at, end, lexicon)
        if stop + 1 >= end:
            break
        if stop == at:
            if not _is_gap(data, at):
                break
            at += 1
            continue
        key, has_mark = hash_of(data, at, stop), not _is_gap(data, stop)
        if entry_for(lexicon, key) & SPECIAL or (has_mark and not _is_plain_mark(data, at, stop, lexicon)):
            break
        count, at = _put(words, count, key, length, kind), stop + 1
        if has_mark:
            count, at = _put(words, count, hash_of(data, stop, at), 1, lexicon.kinds[byte_at(data, stop)]), at + 1
    return at, count


@helper
def _other_letters(data: Bytes, at: int, end: int, lexicon: Record) -> tuple[int, int, int]:
    """Read letters and vowel signs of any script. Return where they end, their number, and their kind."""
    length = kind = 0
    while at < end:
        own = first_kind(data, at, end, lexicon)
        if not own & (LETTER | NOT_LATIN) or own & _MAY_SPLIT:
            break
        at, length, kind = next_character(data, at), length + 1, kind | own
    return at, length, kind


@helper
def _is_gap(data: Bytes, at: int) -> bool:
    return (byte_at(data, at) == _BLANK) | (byte_at(data, at) == LF)


@helper
def _is_plain_mark(data: Bytes, start: int, at: int, lexicon: Record) -> bool:
    """Return whether the mark after these letters ends the chunk, and is certain to be a word of its own."""
    mark = byte_at(data, at)
    may_come_off = (mark == _COMMA) | (mark == _DOT) & (last_kind(data, start, at, lexicon) & SHEDS_DOT != 0)
    return may_come_off and _is_gap(data, at + 1) and not entry_of(data, start, at + 1, lexicon) & SPECIAL


@helper
def _add_marked(data: Bytes, start: int, end: int, lexicon: Record, marks: Record, words: Record, count: int) -> int:
    """Add the words of a chunk whose boundaries `mark_chunk` has marked. An overlong chunk is one word."""
    at, length, kind, has_marks = start, 0, 0, end - start <= LONGEST_CHUNK
    while at < end:
        length, kind = length + 1, kind | first_kind(data, at, end, lexicon)
        at = next_character(data, at)
        if at >= end or (has_marks and is_marked(marks, at)):
            count = _put(words, count, hash_of(data, start, min(at, end)), length, kind)
            start, length, kind = at, 0, 0
    return count


@helper
def _remember(memo: Record, key: uint64, words: Record, first: int, end: int) -> None:
    if end - first <= _MEMO_WORDS:
        memo.key, memo.count = key, end - first
        for n in range(_MEMO_WORDS):
            word = uint64(first + n)
            memo.hashes[n], memo.lengths[n], memo.kinds[n] = words.hashes[word], words.lengths[word], words.kinds[word]


@helper
def _recall(memo: Record, words: Record, count: int) -> int:
    for n in range(_MEMO_WORDS):  # copy all slots, used or not, to avoid a branch
        _put(words, count + n, memo.hashes[n], memo.lengths[n], memo.kinds[n])
    return count + memo.count


@helper
def _put(words: Record, count: int, key: uint64, length: int, kind: int) -> int:
    index = uint64(count)
    words.hashes[index], words.lengths[index], words.kinds[index] = key, length, kind
    return count + 1


def count_inner_sentences(texts: pa.Array) -> np.ndarray:
    """Count the sentences of each text that begin inside a line. The caller adds one for each line."""
    lines = pc.split_pattern(texts, "\n")
    counts = np.zeros(len(lines.values), np.int64)
    for batch in split_words(lines.values):
        _count(batch.words, batch.bounds, counts[batch.texts])
    return np.add.reduceat(counts, lines.offsets.to_numpy()[:-1])


@entry_point
def _count(words: Record, bounds: Offsets, counts: np.ndarray) -> None:
    """Count sentence starts: the first word that is not punctuation after a full stop or a similar mark."""
    for line in range(len(counts)):
        has_ended = False
        for word in range(bounds[line], bounds[line + 1]):
            if words.kinds[word] & SENTENCE_END and words.lengths[word] == 1:
                has_ended = True
            elif has_ended and words.kinds[word] & NOT_PUNCTUATION:
                counts[line] += 1
                has_ended = False
