"""Counting kinds of words, symbols and lines, for `gopher_quality`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.rules.compiling import entry, part
from beam_tok.curation.rules.lexicon import LETTER, NOT_SYMBOL, load_lexicon
from beam_tok.curation.rules.lines import trim, unicode_line
from beam_tok.curation.rules.scanning import Record, find, hashes_of, holds, packed, padded_utf8, signed
from beam_tok.curation.rules.words import split_words

_COUNTS = "words real_words real_chars alpha_words stop_words hashes ellipses lines bullet_lines ellipsis_lines"
_MEASURES = np.dtype([(name, "i8") for name in _COUNTS.split()])
_HASH, _DOTS, _ELLIPSIS, _HYPHEN, _BULLET = map(packed, ("#", "...", "…", "-", "•"))


def stop_word_keys(stop_words: Sequence[str]) -> NDArray[uint64]:
    return np.unique(hashes_of(list(stop_words)))


def measure_quality(texts: pa.Array, stop_keys: NDArray[uint64], enough_stop_words: int) -> np.ndarray:
    """Distinct stop words are counted only until there are enough."""
    measures, last_met = np.zeros(len(texts), _MEASURES), np.full(len(stop_keys), -1, np.int64)
    _measure_text(*padded_utf8(texts), load_lexicon(), measures)
    for taken, bounds, words in split_words(texts):
        _measure_words(words, bounds, taken.start, stop_keys, last_met, enough_stop_words, measures)
    return measures


@entry
def _measure_text(data: Bytes, offsets: Offsets, lexicon: Record, measures: np.ndarray) -> None:
    for n in range(len(measures)):
        at, end, found = offsets[n], offsets[n + 1], measures[n]
        found.hashes = _occurrences(data, at, end, _HASH, 1)
        found.ellipses = _occurrences(data, at, end, _DOTS, 3) + _occurrences(data, at, end, _ELLIPSIS, 3)
        _count_lines(data, at, end, lexicon, found)


@entry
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


@part
def _occurrences(data: Bytes, at: int, end: int, text: uint64, size: int) -> int:
    """Those that don't overlap."""
    count = 0
    while at < end:
        at = find(data, at, end, signed(text) & 0xFF)
        is_here = holds(data, at, end, text, size)
        count, at = count + is_here, at + (size if is_here else 1)
    return count


@part
def _count_lines(data: Bytes, at: int, end: int, lexicon: Record, found: Record) -> None:
    while at < end:
        stop, following = unicode_line(data, at, end, lexicon)
        start, stop = trim(data, at, stop, lexicon)
        tail = max(start, stop - 3)
        found.lines += 1
        found.bullet_lines += holds(data, start, stop, _HYPHEN, 1) or holds(data, start, stop, _BULLET, 3)
        found.ellipsis_lines += holds(data, tail, stop, _DOTS, 3) or holds(data, tail, stop, _ELLIPSIS, 3)
        at = following


@part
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


@part
def _index_of(keys: NDArray[uint64], key: uint64) -> int:
    """Among sorted keys, or -1. Unlike `searchsorted`, it compiles at once."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low if low < len(keys) and keys[low] == key else -1
