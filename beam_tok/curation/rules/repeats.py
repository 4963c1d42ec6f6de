"""Measuring repeated paragraphs, lines and n-grams, for `gopher_repetition`."""

import numpy as np
import pyarrow as pa
from numpy import uint64

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.rules.compiling import entry, part
from beam_tok.curation.rules.lexicon import load_lexicon
from beam_tok.curation.rules.lines import SEEN, count_lfs, forget, is_repeat, lf_line, table_bits, trim
from beam_tok.curation.rules.scanning import Record, count_characters, hash_of, mix, new_record, padded_utf8
from beam_tok.curation.rules.words import CAPACITY, MOST_WORDS, split_words

_LONGEST_TOP, _LONGEST_GRAM = 4, 10
_COUNTS = "characters paragraphs dup_paragraphs dup_paragraph_chars lines dup_lines dup_line_chars"
# gram_chars[n] is the characters in the commonest n-gram up to n = 4, and in all repeated n-grams from there on.
_MEASURES = np.dtype([*((name, "i8") for name in _COUNTS.split()), ("gram_chars", "i8", _LONGEST_GRAM + 1)])

# An n-gram's place is the number of its first word. `places` lists those that may repeat, in order. By place, `firsts`
# says where the same n-gram first stands, `counts` how often it does, and `before` how many characters precede it.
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


def measure_repeats(texts: pa.Array) -> np.ndarray:
    measures = np.zeros(len(texts), _MEASURES)
    _measure_parts(*padded_utf8(texts), load_lexicon(), new_record(SEEN), measures)
    grams = new_record(_GRAMS)
    for batch in split_words(texts):
        _measure_grams(batch.words, batch.bounds, grams, measures[batch.texts])
    return measures


@entry
def _measure_parts(data: Bytes, offsets: Offsets, lexicon: Record, seen: Record, measures: np.ndarray) -> None:
    for n in range(len(measures)):
        at, end = offsets[n], offsets[n + 1]
        lines = count_lfs(data, at, end) + 1
        forget(seen, lines)
        _measure_lines(data, at, end, seen, measures[n])
        forget(seen, lines)
        first, last = trim(data, at, end, lexicon)
        _measure_paragraphs(data, first, last, seen, measures[n])


@part
def _measure_lines(data: Bytes, start: int, end: int, seen: Record, measures: Record) -> None:
    """Lines lie between runs of line ends, so only the first and the last can be empty."""
    at = start
    while at <= end:
        stop, following = lf_line(data, at, end)
        length = count_characters(data, at, stop)
        measures.characters += length + (following <= end)
        if length or at == start or following > end:
            measures.lines += 1
            if is_repeat(seen, hash_of(data, at, stop)):
                measures.dup_lines += 1
                measures.dup_line_chars += length
        at = following


@part
def _measure_paragraphs(data: Bytes, at: int, end: int, seen: Record, measures: Record) -> None:
    key, length = uint64(0), 0
    while at < end:
        stop, following = lf_line(data, at, end)
        if at < stop:
            key, length = mix(key, hash_of(data, at, stop)), length + count_characters(data, at, stop) + 1
        if length and (at == stop or following > end):
            measures.paragraphs += 1
            if is_repeat(seen, key):
                measures.dup_paragraphs += 1
                measures.dup_paragraph_chars += length - 1
            key, length = uint64(0), 0
        at = following


@entry
def _measure_grams(words: Record, bounds: Offsets, grams: Record, measures: np.ndarray) -> None:
    """An n-gram can repeat only where both of its (n-1)-grams do, so each round has fewer places to look at."""
    for text in range(len(measures)):
        places, chars = bounds[text + 1] - bounds[text], measures[text].gram_chars
        _begin(words, bounds[text], places, grams)
        for n in range(2, min(places, _LONGEST_GRAM) + 1):
            places = _lengthen(grams, places)
            _count(grams, places)
            places = _keep_repeated(grams, places)
            chars[n] += _top_chars(grams, places, n) if n <= _LONGEST_TOP else _dup_chars(grams, places, n)


@part
def _begin(words: Record, first: int, count: int, grams: Record) -> None:
    before = grams.before[0] = 0
    for place in range(count):
        word = uint64(first + place)
        before += words.lengths[word]
        grams.before[place + 1], grams.places[place], grams.hashes[place] = before, place, words.hashes[word]


@part
def _lengthen(grams: Record, places: int) -> int:
    """Join neighbours into grams of one more word, whose hashes replace theirs."""
    kept = 0
    for index in range(places - 1):
        place, following = grams.places[index], grams.places[index + 1]
        grams.hashes[place] = mix(mix(uint64(0), grams.hashes[place]), grams.hashes[following])
        grams.places[uint64(kept)] = place
        kept += following == place + 1
    return kept


@part
def _count(grams: Record, places: int) -> None:
    bits = table_bits(2 * places)  # a sparse table spares the processor wrong guesses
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


@part
def _keep_repeated(grams: Record, places: int) -> int:
    kept = 0
    for index in range(places):
        place = grams.places[uint64(kept)] = grams.places[index]
        kept += grams.counts[grams.firsts[place]] > 1
    return kept


@part
def _top_chars(grams: Record, places: int, n: int) -> int:
    """Spaces between the words count. The earliest wins a tie, even if nothing repeats."""
    top, most = 0, 1
    for index in range(places):
        place = grams.places[index]
        if grams.counts[place] > most:
            top, most = place, grams.counts[place]
    return most * (grams.before[top + n] - grams.before[top] + n - 1)


@part
def _dup_chars(grams: Record, places: int, n: int) -> int:
    """Reading on, an n-gram that was met before is counted and jumped over. A count of 0 marks those that were met."""
    characters = resume = 0
    for index in range(places):
        place = grams.places[index]
        if place >= resume:
            if not grams.counts[grams.firsts[place]]:
                resume = place + n
                characters += grams.before[resume] - grams.before[place]
            grams.counts[grams.firsts[place]] = 0
    return characters
