"""Finding a benchmark's n-grams in text, regardless of spacing and punctuation.

Text is first folded: only its letters and digits remain. An n-gram is the letters of consecutive words of a benchmark
item, joined without spaces. A document contains the n-gram if the same letters lie between two of its own word
boundaries ("edges"). The search can't know an n-gram's length from where it starts, so it looks up the n-gram's anchor:
its first 32 letters, or the first 16, 8 and so on if it has fewer.

These kernels share one file, because numba's cache doesn't notice a change in another file.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper, kernel

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.uint32]

# A symbol is a code point shifted left by 8 bits, with these flags below it. A folded letter also carries the flags of
# the characters that were removed before it.
JOINER = 1  # as in don't, well-known and U.S.
PUNCTUATION = 2
SPACE = 4  # letters of scripts without spaces have this flag themselves
RUN_TOGETHER = 8  # in a word so long that spaces may have been lost
EDGE = JOINER | PUNCTUATION | SPACE | RUN_TOGETHER
IS_LETTER = 16  # also set for digits
HALF_WORD = 32
QUARTER_WORD = 64

NO_ITEM = 2**32 - 1
_ZERO, _NINE = b"09"
_AMPLE_WORD = 8  # letters that count as one word, so that an item with few spaces can be long enough too
_LONG_WORD = 20
_LONGEST_ANCHOR = 32
_LONGEST_NGRAM = 1023
_LONGEST_FOLDING = 18  # symbols, for the 3 bytes of U+FDFA
_WINDOW = 1 << 14  # letters of a document that are held at a time
_OVERLAP = _LONGEST_NGRAM + 2 * _LONG_WORD

# A key is 22 bits of the anchor's hash, 10 bits of length, and 32 bits of the whole n-gram's hash.
_ANCHOR_SHIFT = np.uint64(42)
_HALF = np.uint64(32)
_ONE = np.uint64(1)
_BASE = np.uint64(0x9E3779B97F4A7C15)
POWERS = np.array([pow(int(_BASE), n, 2**64) for n in range(_LONGEST_NGRAM + 1)], np.uint64)


class Ngrams(NamedTuple):
    keys: Hashes
    items: Numbers
    sieves: Hashes
    anchors: Offsets


def anchor_lengths(keys: Hashes) -> Offsets:
    by_length = np.array([_anchor_length(length) for length in range(_LONGEST_NGRAM + 1)])
    return by_length[keys >> _HALF & np.uint64(_LONGEST_NGRAM)]


@helper
def _anchor_length(length: int) -> int:
    anchor = _LONGEST_ANCHOR
    while anchor > length:
        anchor //= 2
    return anchor


@helper
def _decode(data: Bytes, at: int) -> tuple[int, int]:
    """Return the non-ASCII code point that starts at `at`, and the offset of the next character."""
    size = 2 if data[at] < 0xE0 else 3 if data[at] < 0xF0 else 4
    code = np.int64(data[at]) & (0x7F >> size)
    for following in range(at + 1, min(at + size, len(data))):
        code = code << 6 | (data[following] & 0x3F)
    return min(int(code), 0x10FFFF), at + size


@helper
def _append(letters: Numbers, count: int, gap: int, symbol: int) -> tuple[int, int]:
    """Append a symbol if it is a letter, and return the new count and the flags that the next letter gets.

    To avoid a branch, other symbols are written too, and then overwritten.
    """
    letters[np.uint64(count)] = symbol | gap
    is_letter = symbol & IS_LETTER != 0
    return count + is_letter, symbol & SPACE if is_letter else gap | symbol


@helper
def _fold(
    data: Bytes, at: int, end: int, starts: Numbers, symbols: Numbers, letters: Numbers, count: int
) -> tuple[int, int]:
    """Fold text into `letters` after the first `count`, until the text ends or the array is full.

    Return the offset reached and the new count. `letters[count]` holds the flags that the next letter will get.
    """
    gap = int(np.int64(letters[count]))
    while at < end and count + _LONGEST_FOLDING < len(letters):
        byte = data[np.uint64(at)]
        if byte < 0x80:
            count, gap = _append(letters, count, gap, symbols[byte])
            at += 1
        else:
            code, at = _decode(data, at)
            for place in range(starts[code], starts[code + 1]):
                count, gap = _append(letters, count, gap, symbols[place])
    letters[count] = gap if at < end else SPACE
    return at, count


@helper
def _accumulate(letters: Numbers, count: int, sums: Hashes) -> None:
    """Set `sums[n]` to the rolling hash of the first n letters, from which `_hash` gets the hash of any range."""
    total = sums[0] = np.uint64(0)
    for n in range(count):
        total = total * _BASE + np.uint64(letters[n] >> 8)
        sums[n + 1] = total


@helper
def _hash(sums: Hashes, powers: Hashes, start: int, length: int) -> np.uint64:
    value = sums[np.uint64(start + length)] - sums[np.uint64(start)] * powers[np.uint64(length)]
    value = (value ^ value >> _HALF) * _BASE
    return (value ^ value >> _HALF) * _BASE


@helper
def _key(anchor: np.uint64, length: int, whole: np.uint64) -> np.uint64:
    return anchor >> _ANCHOR_SHIFT << _ANCHOR_SHIFT | np.uint64(length) << _HALF | whole >> _HALF


@helper
def _sieve_bits(anchor: np.uint64, size: int) -> tuple[np.uint64, np.uint64]:
    """Return the index of an anchor's word in a Bloom filter, and its four bits in that word."""
    bits = np.uint64(0)
    for shift in range(8, 32, 6):
        bits |= _ONE << (anchor >> np.uint64(shift) & np.uint64(63))
    return (anchor >> _HALF) * np.uint64(size) >> _HALF, bits


@kernel
def add_to_sieve(sieve: Hashes, anchors: Hashes) -> None:
    for anchor in anchors:
        place, bits = _sieve_bits(anchor, len(sieve))
        sieve[place] |= bits


# Making the n-grams of a benchmark item


@helper
def _is_digit(letter: int) -> bool:
    return _ZERO <= letter >> 8 <= _NINE


@helper
def _word_starts(letters: Numbers, count: int, starts: Offsets) -> int:
    """Store each word's start, and then the end of the last. Return their number. 1,000 and 10:30 are one word each."""
    words = 0
    for n in range(count):
        is_punctuated = letters[n] & PUNCTUATION and not (n and _is_digit(letters[n - 1]) and _is_digit(letters[n]))
        if letters[n] & SPACE or is_punctuated or n - starts[words - 1] == _LONG_WORD:
            starts[words] = n
            words += 1
    starts[words] = count
    return words


@helper
def _quarters(letter: int) -> int:
    """Return how many quarters of a word a word counts for, by its first letter."""
    return 1 if letter & QUARTER_WORD else 2 if letter & HALF_WORD else 4


@helper
def _series_value(letters: Numbers, start: int, end: int) -> float:
    """Return a word's position in a series such as 1, 2, 3 or a, b, c. It is NaN for any other word."""
    value = 0.0
    for n in range(start, end):
        if not _is_digit(letters[n]):
            return float(letters[n] >> 8) if end - start == 1 and _quarters(letters[n]) == 4 else np.nan
        value = value * 10 + ((letters[n] >> 8) - _ZERO)
    return value


@helper
def _find_predictors(
    letters: Numbers, starts: Offsets, sums: Hashes, powers: Hashes, reach: int, hashes: Hashes, predictors: Offsets
) -> None:
    """Store, for each word, the index of the latest word that makes it predictable, or -1.

    That is an earlier copy of the word within `reach`, or the word itself if it continues a series.
    """
    before = last = np.nan
    for word in range(len(predictors)):
        hashes[word] = _hash(sums, powers, starts[word], starts[word + 1] - starts[word])
        predictors[word] = -1
        for earlier in range(max(word - reach, 0), word):
            if hashes[earlier] == hashes[word]:
                predictors[word] = earlier
        rank = _series_value(letters, starts[word], starts[word + 1])
        if before < last < rank or before > last > rank:
            predictors[word] = word
        before, last = last, rank


@helper
def _ngram_from(
    letters: Numbers, starts: Offsets, predictors: Offsets, first: int, words: int
) -> tuple[int, int, bool]:
    """Return the length of the n-gram at word `first`, its size in quarter words, and whether it is distinctive.

    It is distinctive if over a third of its words can't be predicted from inside it.
    """
    end, quarters, fresh = first, 0, 0
    while end < len(predictors) and quarters < 4 * words:
        quarters += _quarters(letters[starts[end]])
        fresh += predictors[end] < first
        end += 1
    return starts[end] - starts[first], quarters, 3 * fresh > end - first


@kernel
def ngrams_of(
    text: Bytes, folding_starts: Numbers, symbols: Numbers, powers: Hashes, words: int, min_words: int
) -> tuple[Hashes, Hashes]:
    """Return the anchors and keys of an item's n-grams. An item of fewer than `words` words is one n-gram."""
    letters = np.empty((len(text) // 3 + 2) * _LONGEST_FOLDING, np.uint32)
    letters[0] = SPACE
    _, count = _fold(text, 0, len(text), folding_starts, symbols, letters, 0)
    sums, starts = np.empty(count + 1, np.uint64), np.empty(count + 1, np.int64)
    _accumulate(letters, count, sums)
    predictors = np.empty(_word_starts(letters, count, starts), np.int64)
    anchors, keys, found = np.empty(len(predictors), np.uint64), np.empty(len(predictors), np.uint64), 0
    _find_predictors(letters, starts, sums, powers, 2 * words, keys, predictors)  # `keys` is not in use yet
    for first in range(len(predictors)):
        length, quarters, is_distinctive = _ngram_from(letters, starts, predictors, first, words)
        is_whole_item = first == 0 and (quarters >= 4 * min_words or length >= _AMPLE_WORD * min_words)
        if is_distinctive and (quarters >= 4 * words or is_whole_item):
            anchors[found] = _hash(sums, powers, starts[first], _anchor_length(length))
            keys[found] = _key(anchors[found], length, _hash(sums, powers, starts[first], length))
            found += 1
    return anchors[:found], keys[:found]


# Searching documents


@helper
def _find_edges(letters: Numbers, edges: Offsets) -> int:
    """Store the edges, the last of which is the end of the letters, and return their number."""
    found = 0
    for n in range(len(letters)):
        edges[np.uint64(found)] = n
        found += letters[n] & EDGE != 0
    edges[found] = len(letters)
    return found + 1


@helper
def _mark_long_words(letters: Numbers, edges: Offsets) -> bool:
    """Make every letter of an overlong word an edge, and return whether there was such a word.

    A word that is already marked is marked again, since it may continue from the previous window.
    """
    has_marked = False
    for n in range(len(edges) - 1):
        if edges[n + 1] - edges[n] > _LONG_WORD or letters[edges[n]] & RUN_TOGETHER:
            has_marked = True
            for inner in range(edges[n], edges[n + 1]):
                letters[inner] |= RUN_TOGETHER
    return has_marked


@helper
def _bisect(keys: Hashes, key: np.uint64, low: int) -> int:
    """Return the first index from `low` on whose key is at least `key`. The search is fast if that index is near."""
    step = 1
    while low + step <= len(keys) and keys[low + step - 1] < key:
        low, step = low + step, step * 2
    while step > 1:
        step //= 2
        if low + step <= len(keys) and keys[low + step - 1] < key:
            low += step
    return low


@helper
def _first_at_least(keys: Hashes, key: np.uint64) -> int:
    """Return the first index whose key is at least `key`. Keys are spread evenly, which gives a good first guess."""
    low, step = int(np.int64((key >> _HALF) * np.uint64(len(keys)) >> _HALF)), 64
    while low and keys[low - 1] >= key:
        low, step = max(low - step, 0), step * 2
    return _bisect(keys, key, low)


@helper
def _item_at(letters: Numbers, sums: Hashes, powers: Hashes, start: int, anchor: np.uint64, ngrams: Ngrams) -> int:
    """Return the lowest item with an n-gram that starts here, or NO_ITEM.

    Each length that this anchor's n-grams have is tried once, however many n-grams have that length.
    """
    keys, item, nothing = ngrams.keys, NO_ITEM, np.uint64(0)
    place = _first_at_least(keys, anchor >> _ANCHOR_SHIFT << _ANCHOR_SHIFT)
    while place < len(keys) and keys[place] >> _ANCHOR_SHIFT == anchor >> _ANCHOR_SHIFT:
        length = int(np.int64(keys[place] >> _HALF)) & _LONGEST_NGRAM
        if start + length >= len(letters):
            break
        if letters[start + length] & EDGE:
            key = _key(anchor, length, _hash(sums, powers, start, length))
            place = _bisect(keys, key, place)
            if place < len(keys) and keys[place] == key:
                item = min(item, ngrams.items[place])
        place = _bisect(keys, _key(anchor, length + 1, nothing), place)
    return item


@helper
def _sift(edges: Offsets, length: int, sums: Hashes, powers: Hashes, sieve: Hashes, passed: Offsets) -> int:
    """Store the edges at which the Bloom filter allows an anchor of this length, and return their number.

    The loop doesn't branch on the filter's value, so the CPU can overlap its reads of a large filter.
    """
    found = 0
    for start in edges:
        if start + length < len(sums):
            place, bits = _sieve_bits(_hash(sums, powers, start, length), len(sieve))
            passed[np.uint64(found)] = start
            found += sieve[place] & bits == bits
    return found


@kernel
def search(
    data: Bytes, offsets: Offsets, folding_starts: Numbers, symbols: Numbers, powers: Hashes, ngrams: Ngrams
) -> Numbers:
    """Return, for each text, the lowest value in `ngrams.items` among the n-grams that it contains, or NO_ITEM."""
    found = np.empty(len(offsets) - 1, np.uint32)
    letters, sums = np.empty(_WINDOW, np.uint32), np.empty(_WINDOW, np.uint64)
    all_edges, passed = np.empty(_WINDOW + 1, np.int64), np.empty(_WINDOW, np.int64)
    for text in range(len(found)):
        at, end, count = offsets[text], offsets[text + 1], 0
        found[text], letters[0] = NO_ITEM, SPACE
        while at < end:
            at, count = _fold(data, at, end, folding_starts, symbols, letters, count)
            _accumulate(letters, count, sums)
            edges = all_edges[: _find_edges(letters[:count], all_edges)]
            if _mark_long_words(letters, edges):
                edges = all_edges[: _find_edges(letters[:count], all_edges)]
            for row in range(len(ngrams.anchors)):
                length, sieve = ngrams.anchors[row, 0], ngrams.sieves[ngrams.anchors[row, 1] : ngrams.anchors[row, 2]]
                for start in passed[: _sift(edges, length, sums[: count + 1], powers, sieve, passed)]:
                    anchor = _hash(sums, powers, start, length)
                    found[text] = min(found[text], _item_at(letters[: count + 1], sums, powers, start, anchor, ngrams))
            if at < end:
                for n in range(_OVERLAP + 1):
                    letters[n] = letters[count - _OVERLAP + n]
                count = _OVERLAP
    return found
