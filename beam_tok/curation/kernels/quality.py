"""Measuring text for the steps `gopher_repetition`, `gopher_quality` and `fineweb_quality`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import (
    DIVIDER,
    LETTER,
    NOT_SYMBOL,
    TERMINAL,
    UNMARKED_END,
    last_kind,
    load_lexicon,
)
from beam_tok.curation.kernels.lines import (
    SEEN,
    count_lfs,
    forget,
    is_repeat,
    lf_line,
    skip_spaces,
    table_bits,
    trim,
    unicode_line,
)
from beam_tok.curation.kernels.scanning import (
    Record,
    count_characters,
    entry_point,
    find,
    hash_of,
    hashes_of,
    holds,
    mix,
    new_record,
    packed,
    padded_utf8,
    signed,
)
from beam_tok.curation.kernels.segmenter import is_written_in
from beam_tok.curation.kernels.words import CAPACITY, MOST_WORDS, WordBatch, split_words


class Measuring(NamedTuple):
    """Measures of some texts that still lack their words, which `add_words` finds once for several steps."""

    measures: np.ndarray
    add: Callable[[WordBatch], None]
    enough_words: Offsets | None = None  # for each text, if not all are needed


def add_words(texts: pa.Array, splitter: str, measurings: Sequence[Measuring]) -> None:
    for batch in split_words(texts, splitter, measurings[0].enough_words if len(measurings) == 1 else None):
        for measuring in measurings:
            measuring.add(batch)


_LONGEST_TOP, _LONGEST_GRAM = 4, 10
_REPEAT_COUNTS = "characters paragraphs dup_paragraphs dup_paragraph_chars lines dup_lines dup_line_chars"
# For n up to 4, gram_chars[n] counts the characters of the most common n-gram. For larger n, it counts those of all
# repeated n-grams.
_REPEAT_MEASURES = np.dtype(
    [*((name, "i8") for name in _REPEAT_COUNTS.split()), ("gram_chars", "i8", _LONGEST_GRAM + 1)]
)

# An n-gram's place is the index of its first word. `places` lists, in order, the n-grams that may be repeated. The
# other arrays are indexed by place: `firsts` is where the same n-gram first occurs, `counts` is how often it occurs,
# and `before` is the number of characters before it.
_GRAMS = np.dtype(
    [
        ("before", "i8", CAPACITY + 1),
        ("hashes", "u8", CAPACITY),
        ("places", "u4", CAPACITY),
        ("firsts", "u4", CAPACITY),
        ("counts", "u4", CAPACITY),
        ("slots", "u4", 8 * MOST_WORDS),
    ]
)


def measure_repeats(texts: pa.Array) -> Measuring:
    """Measure the repeated paragraphs, lines and n-grams of each text, for `gopher_repetition`."""
    measures = np.zeros(len(texts), _REPEAT_MEASURES)
    _measure_lines_and_paragraphs(*padded_utf8(texts), load_lexicon(), new_record(SEEN), new_record(SEEN), measures)
    grams = new_record(_GRAMS)
    return Measuring(measures, lambda batch: _measure_grams(batch.words, batch.bounds, grams, measures[batch.texts]))


@entry_point
def _measure_lines_and_paragraphs(
    data: Bytes, offsets: Offsets, lexicon: Record, lines: Record, paragraphs: Record, measures: np.ndarray
) -> None:
    """Count lines and paragraphs, and the repeated ones. `lines` and `paragraphs` are the sets of those seen so far.

    A run of line ends is one separator, so only the first and the last line can be empty. Paragraphs are those of the
    text without the whitespace at its ends.
    """
    for n in range(len(measures)):
        at, end, found = offsets[n], offsets[n + 1], measures[n]
        most = count_lfs(data, at, end) + 1
        forget(lines, most)
        forget(paragraphs, most)
        first, last = trim(data, at, end, lexicon)
        paragraph, size = uint64(0), 0
        while at <= end:
            stop, following = lf_line(data, at, end)
            key, length = hash_of(data, at, stop), count_characters(data, at, stop)
            found.characters += length + (following <= end)
            if length or at == offsets[n] or following > end:
                found.lines += 1
                if is_repeat(lines, key):
                    found.dup_lines += 1
                    found.dup_line_chars += length
            if at < first or stop > last:
                at, stop = max(at, first), min(stop, last)
                if at < stop:
                    key, length = hash_of(data, at, stop), count_characters(data, at, stop)
            if at < stop:
                paragraph, size = mix(paragraph, key), size + length + 1
            if size and (at >= stop or stop == last):
                found.paragraphs += 1
                if is_repeat(paragraphs, paragraph):
                    found.dup_paragraphs += 1
                    found.dup_paragraph_chars += size - 1
                paragraph, size = uint64(0), 0
            at = following


@entry_point
def _measure_grams(words: Record, bounds: Offsets, grams: Record, measures: np.ndarray) -> None:
    """Count the characters in repeated n-grams, for n from 2 up.

    An n-gram can be repeated only where both of its (n-1)-grams are, so each round has fewer places to check.
    """
    for text in range(len(measures)):
        places, chars = bounds[text + 1] - bounds[text], measures[text].gram_chars
        _begin(words, bounds[text], places, grams)
        for n in range(2, min(places, _LONGEST_GRAM) + 1):
            places = _lengthen(grams, places)
            _count(grams, places)
            places = _keep_repeated(grams, places)
            chars[n] += _top_chars(grams, places, n) if n <= _LONGEST_TOP else _dup_chars(grams, places, n)


@helper
def _begin(words: Record, first: int, count: int, grams: Record) -> None:
    before = grams.before[0] = 0
    for place in range(count):
        word = uint64(first + place)
        before += words.lengths[word]
        grams.before[place + 1], grams.places[place], grams.hashes[place] = before, place, words.hashes[word]


@helper
def _lengthen(grams: Record, places: int) -> int:
    """Join neighbouring n-grams into (n+1)-grams, replacing their hashes. Return how many there are."""
    kept = 0
    for index in range(places - 1):
        place, following = grams.places[index], grams.places[index + 1]
        grams.hashes[place] = mix(mix(uint64(0), grams.hashes[place]), grams.hashes[following])
        grams.places[uint64(kept)] = place
        kept += following == place + 1
    return kept


@helper
def _count(grams: Record, places: int) -> None:
    bits = table_bits(2 * places)  # a sparse table causes fewer branch mispredictions
    for slot in range(1 << bits):
        grams.slots[slot] = CAPACITY
    for index in range(places):
        place = grams.places[index]
        key = grams.hashes[place]
        at = key >> uint64(64 - bits)
        while grams.hashes[min(grams.slots[at], place)] != key:
            at = (at + uint64(1)) & uint64((1 << bits) - 1)
        first = grams.slots[at] = grams.firsts[place] = min(grams.slots[at], place)
        grams.counts[place] = 0
        grams.counts[first] += 1


@helper
def _keep_repeated(grams: Record, places: int) -> int:
    kept = 0
    for index in range(places):
        place = grams.places[uint64(kept)] = grams.places[index]
        kept += grams.counts[grams.firsts[place]] > 1
    return kept


@helper
def _top_chars(grams: Record, places: int, n: int) -> int:
    """Count the characters of all copies of the most common n-gram, including the spaces between its words.

    The earliest n-gram wins a tie, even if none is repeated.
    """
    top, most = 0, 1
    for index in range(places):
        place = grams.places[index]
        if grams.counts[place] > most:
            top, most = place, grams.counts[place]
    return most * (grams.before[top + n] - grams.before[top] + n - 1)


@helper
def _dup_chars(grams: Record, places: int, n: int) -> int:
    """Count the characters of repeated n-grams from left to right, skipping past each one that is counted.

    A count of 0 marks the n-grams that have been seen.
    """
    characters = resume = 0
    for index in range(places):
        place = grams.places[index]
        if place >= resume:
            if not grams.counts[grams.firsts[place]]:
                resume = place + n
                characters += grams.before[resume] - grams.before[place]
            grams.counts[grams.firsts[place]] = 0
    return characters


_QUALITY_COUNTS = "words real_words real_chars alpha_words stop_words hashes ellipses lines bullet_lines ellipsis_lines"
_QUALITY_MEASURES = np.dtype([(name, "i8") for name in _QUALITY_COUNTS.split()])
_HASH, _DOTS, _ELLIPSIS, _HYPHEN, _BULLET = map(packed, ("#", "...", "…", "-", "•"))


def measure_quality(texts: pa.Array, stop_words: Sequence[str], enough_stop_words: int) -> Measuring:
    """Count the kinds of words, symbols and lines in each text, for `gopher_quality`.

    Counting of distinct stop words ends at `enough_stop_words`.
    """
    stop_keys = np.unique(hashes_of(list(stop_words)))
    measures, last_met = np.zeros(len(texts), _QUALITY_MEASURES), np.full(len(stop_keys), -1, np.int64)
    _measure_text(*padded_utf8(texts), load_lexicon(), measures)

    def add(batch: WordBatch) -> None:
        _measure_words(batch.words, batch.bounds, batch.texts.start, stop_keys, last_met, enough_stop_words, measures)

    return Measuring(measures, add)


@entry_point
def _measure_text(data: Bytes, offsets: Offsets, lexicon: Record, measures: np.ndarray) -> None:
    for n in range(len(measures)):
        at, end, found = offsets[n], offsets[n + 1], measures[n]
        found.hashes = _occurrences(data, at, end, _HASH, 1)
        found.ellipses = _occurrences(data, at, end, _DOTS, 3) + _occurrences(data, at, end, _ELLIPSIS, 3)
        _count_lines(data, at, end, lexicon, found)


@entry_point
def _measure_words(
    words: Record,
    bounds: Offsets,
    first_text: int,
    stop_keys: NDArray[uint64],
    last_met: NDArray[np.int64],  # for each stop word, the last text that had it
    enough: int,
    measures: np.ndarray,
) -> None:
    for n in range(len(bounds) - 1):
        text, found = first_text + n, measures[first_text + n]
        _count_words(words, bounds[n], bounds[n + 1], found)
        for word in range(bounds[n], bounds[n + 1]):
            if found.stop_words >= enough:
                break
            index = _index_of(stop_keys, words.hashes[word])
            if index >= 0 and last_met[index] != text:
                last_met[index] = text
                found.stop_words += 1


@helper
def _occurrences(data: Bytes, at: int, end: int, text: uint64, size: int) -> int:
    """Count the non-overlapping occurrences of a `packed` text."""
    first, last = np.uint8(text), np.uint8(text >> uint64(8 * size - 8))
    may_occur, count = False, 0
    for start in range(at, end - size + 1):  # most texts have none, and the compiler vectorizes this loop
        may_occur |= (data[uint64(start)] == first) & (data[uint64(start + size - 1)] == last)
    while may_occur and at < end:
        at = find(data, at, end, signed(text) & 0xFF)
        is_here = holds(data, at, end, text, size)
        count, at = count + is_here, at + (size if is_here else 1)
    return count


@helper
def _count_lines(data: Bytes, at: int, end: int, lexicon: Record, found: Record) -> None:
    while at < end:
        stop, following = unicode_line(data, at, end, lexicon)
        start, stop = trim(data, at, stop, lexicon)
        tail = max(start, stop - 3)
        found.lines += 1
        found.bullet_lines += holds(data, start, stop, _HYPHEN, 1) or holds(data, start, stop, _BULLET, 3)
        found.ellipsis_lines += holds(data, tail, stop, _DOTS, 3) or holds(data, tail, stop, _ELLIPSIS, 3)
        at = following


@helper
def _count_words(words: Record, first: int, end: int, found: Record) -> None:
    real_words = real_chars = alpha_words = 0
    for word in range(uint64(first), uint64(end)):
        is_real = words.kinds[word] & NOT_SYMBOL != 0
        real_words += is_real
        real_chars += is_real * words.lengths[word]
        alpha_words += words.kinds[word] & LETTER != 0
    found.words += end - first
    found.real_words += real_words
    found.real_chars += real_chars
    found.alpha_words += alpha_words


@helper
def _index_of(keys: NDArray[uint64], key: uint64) -> int:
    """Return the index of a key among sorted keys, or -1. It compiles much faster than `np.searchsorted`."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low if low < len(keys) and keys[low] == key else -1


_LAYOUT_COUNTS = "characters line_ends lines terminal_lines short_lines dup_line_chars words"
_LAYOUT_MEASURES = np.dtype([(name, "i8") for name in _LAYOUT_COUNTS.split()])


def measure_layout(texts: pa.Array, short_line: int, words_per_line_end: float) -> Measuring:
    """Measure the lines of each text, for `fineweb_quality`.

    Counting of words may end once a text has more than `words_per_line_end` for each line end.
    """
    measures = np.zeros(len(texts), _LAYOUT_MEASURES)
    terminals = np.where(is_written_in(texts, UNMARKED_END | DIVIDER), TERMINAL | UNMARKED_END, TERMINAL)
    _measure(*padded_utf8(texts), load_lexicon(), new_record(SEEN), short_line, terminals, measures)

    def add(batch: WordBatch) -> None:
        measures["words"][batch.texts] += np.diff(batch.bounds)

    return Measuring(measures, add, (measures["line_ends"] * words_per_line_end).astype(np.int64) + 2)


@entry_point
def _measure(
    data: Bytes,
    offsets: Offsets,
    lexicon: Record,
    seen: Record,
    short_line: int,
    terminals: Offsets,
    measures: np.ndarray,
) -> None:
    for n in range(len(measures)):
        at, end, found = offsets[n], offsets[n + 1], measures[n]
        found.line_ends = count_lfs(data, at, end)
        forget(seen, found.line_ends + 1)
        _count_layout(data, at, end, lexicon, seen, short_line, terminals[n], found)


@helper
def _count_layout(
    data: Bytes, at: int, end: int, lexicon: Record, seen: Record, short_line: int, terminal: int, found: Record
) -> None:
    """Count one text's lines by kind. A blank line adds only to the count of characters."""
    while at < end:
        stop, following = lf_line(data, at, end)
        length = count_characters(data, at, stop)
        found.characters += length
        if skip_spaces(data, at, stop, lexicon) < stop:
            found.lines += 1
            found.terminal_lines += last_kind(data, at, stop, lexicon) & terminal != 0
            found.short_lines += length <= short_line
            found.dup_line_chars += length * is_repeat(seen, hash_of(data, at, stop))
        at = following
