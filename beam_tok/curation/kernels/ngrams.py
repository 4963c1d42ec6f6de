"""Finding a benchmark's n-grams in text, however either is spaced and punctuated.

Text is folded to its letters and digits, and an n-gram is the letters of an item's words, run together. A document
holds it if the same letters lie between two edges of its own words. An n-gram's length isn't known from where it
starts, so it is looked up by its anchor: its first 32 letters, or 16, 8 and so on if it has fewer.

The kernels share one file, since numba's cache misses a change in another.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import kernel

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.uint32]

# A symbol is a code point above 8 bits of flags. A folded letter also has the flags of what stood before it.
JOINER = 1  # as in don't, well-known and U.S.
PUNCTUATION = 2
SPACE = 4  # the letters of scripts that have no spaces carry it themselves
RUN_TOGETHER = 8  # in a word so long that spaces may have been lost
EDGE = JOINER | PUNCTUATION | SPACE | RUN_TOGETHER
IS_LETTER = 16  # digits too
HALF_WORD = 32
QUARTER_WORD = 64

NO_ITEM = 2**32 - 1
_AMPLE_WORD = 8  # letters; by this measure, an item with few spaces can be long enough too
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


@kernel
def _anchor_length(length: int) -> int:
    anchor = _LONGEST_ANCHOR
    while anchor > length:
        anchor //= 2
    return anchor


@kernel
def _decode(data: Bytes, at: int) -> tuple[int, int]:
    """The code point that starts here, which is beyond ASCII, and where the next one starts."""
    size = 2 if data[at] < 0xE0 else 3 if data[at] < 0xF0 else 4
    code = np.int64(data[at]) & (0x7F >> size)
    for following in range(at + 1, min(at + size, len(data))):
        code = code << 6 | (data[following] & 0x3F)
    return min(int(code), 0x10FFFF), at + size


@kernel
def _append(letters: Numbers, count: int, gap: int, symbol: int) -> tuple[int, int]:
    """Without a branch: what is no letter is written too, and then overwritten."""
    letters[np.uint64(count)] = symbol | gap
    is_letter = symbol & IS_LETTER != 0
    return count + is_letter, symbol & SPACE if is_letter else gap | symbol


@kernel
def _fold(
    data: Bytes, at: int, end: int, starts: Numbers, symbols: Numbers, letters: Numbers, count: int
) -> tuple[int, int]:
    """Add to the `count` letters until the text ends or they are full. The place after the last holds the open gap."""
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


@kernel
def _accumulate(letters: Numbers, count: int, sums: Hashes) -> None:
    """sums[n] becomes a polynomial of the first n letters, from which `_hash` gets that of any stretch."""
    total = sums[0] = np.uint64(0)
    for n in range(count):
        total = total * _BASE + np.uint64(letters[n] >> 8)
        sums[n + 1] = total


@kernel
def _hash(sums: Hashes, powers: Hashes, start: int, length: int) -> np.uint64:
    value = sums[np.uint64(start + length)] - sums[np.uint64(start)] * powers[np.uint64(length)]
    value = (value ^ value >> _HALF) * _BASE
    return (value ^ value >> _HALF) * _BASE


@kernel
def _key(anchor: np.uint64, length: int, whole: np.uint64) -> np.uint64:
    return anchor >> _ANCHOR_SHIFT << _ANCHOR_SHIFT | np.uint64(length) << _HALF | whole >> _HALF


@kernel
def _sieve_bits(anchor: np.uint64, size: int) -> tuple[np.uint64, np.uint64]:
    """An anchor's place in the sieve, and its four bits there."""
    bits = np.uint64(0)
    for shift in range(8, 32, 6):
        bits |= _ONE << (anchor >> np.uint64(shift) & np.uint64(63))
    return (anchor >> _HALF) * np.uint64(size) >> _HALF, bits


@kernel
def add_to_sieve(sieve: Hashes, anchors: Hashes) -> None:
    for anchor in anchors:
        place, bits = _sieve_bits(anchor, len(sieve))
        sieve[place] |= bits


# Items


@kernel
def _is_digit(letter: int) -> bool:
    return ord("0") <= letter >> 8 <= ord("9")


@kernel
def _word_starts(letters: Numbers, count: int) -> Offsets:
    """With the end of the last word. 1,000 and 10:30 are one word each."""
    starts, words = np.empty(count + 1, np.int64), 0
    for n in range(count):
        is_punctuated = letters[n] & PUNCTUATION and not (n and _is_digit(letters[n - 1]) and _is_digit(letters[n]))
        if letters[n] & SPACE or is_punctuated or n - starts[words - 1] == _LONG_WORD:
            starts[words] = n
            words += 1
    starts[words] = count
    return starts[: words + 1]


@kernel
def _quarters(letter: int) -> int:
    """How much of a word it is that starts with this letter."""
    return 1 if letter & QUARTER_WORD else 2 if letter & HALF_WORD else 4


@kernel
def _rank(letters: Numbers, start: int, end: int) -> float:
    """What a word would be in a series: a number's value or a lone letter's code. Other words are NaN."""
    value = 0.0
    for n in range(start, end):
        if not _is_digit(letters[n]):
            return float(letters[n] >> 8) if end - start == 1 and _quarters(letters[n]) == 4 else np.nan
        value = value * 10 + ((letters[n] >> 8) - ord("0"))
    return value


@kernel
def _echoes(letters: Numbers, starts: Offsets, sums: Hashes, powers: Hashes, reach: int) -> Offsets:
    """For each word, the latest one that foretells it, or -1: the same word, or itself in a series."""
    echoes, hashes = np.empty(len(starts) - 1, np.int64), np.empty(len(starts) - 1, np.uint64)
    before = last = np.nan
    for word in range(len(echoes)):
        hashes[word] = _hash(sums, powers, starts[word], starts[word + 1] - starts[word])
        echoes[word] = -1
        for earlier in range(max(word - reach, 0), word):
            if hashes[earlier] == hashes[word]:
                echoes[word] = earlier
        rank = _rank(letters, starts[word], starts[word + 1])
        if before < last < rank or before > last > rank:
            echoes[word] = word
        before, last = last, rank
    return echoes


@kernel
def _ngram_from(letters: Numbers, starts: Offsets, echoes: Offsets, first: int, words: int) -> tuple[int, int, bool]:
    """Its length, the quarters of words in it, and whether it is telling: over a third is not foretold within it."""
    end, quarters, fresh = first, 0, 0
    while end < len(echoes) and quarters < 4 * words:
        quarters += _quarters(letters[starts[end]])
        fresh += echoes[end] < first
        end += 1
    return starts[end] - starts[first], quarters, 3 * fresh > end - first


@kernel
def ngrams_of(
    text: Bytes, folding_starts: Numbers, symbols: Numbers, powers: Hashes, words: int, min_words: int
) -> tuple[Hashes, Hashes]:
    """The anchors and keys of an item's n-grams. An item of fewer words is one n-gram."""
    letters = np.empty((len(text) // 3 + 2) * _LONGEST_FOLDING, np.uint32)
    letters[0], zero = SPACE, int(np.int64(0))  # for a literal, numba would compile `_fold` once more
    _, count = _fold(text, zero, len(text), folding_starts, symbols, letters, zero)
    sums = np.empty(count + 1, np.uint64)
    _accumulate(letters, count, sums)
    starts = _word_starts(letters, count)
    echoes = _echoes(letters, starts, sums, powers, 2 * words)
    anchors, keys, found = np.empty(len(echoes), np.uint64), np.empty(len(echoes), np.uint64), 0
    for first in range(len(echoes)):
        length, quarters, is_telling = _ngram_from(letters, starts, echoes, first, words)
        is_whole_item = first == 0 and (quarters >= 4 * min_words or length >= _AMPLE_WORD * min_words)
        if is_telling and (quarters >= 4 * words or is_whole_item):
            anchors[found] = _hash(sums, powers, starts[first], _anchor_length(length))
            keys[found] = _key(anchors[found], length, _hash(sums, powers, starts[first], length))
            found += 1
    return anchors[:found], keys[:found]


# Documents


@kernel
def _find_edges(letters: Numbers, edges: Offsets) -> Offsets:
    found = 0
    for n in range(len(letters)):
        edges[np.uint64(found)] = n
        found += letters[n] & EDGE != 0
    edges[found] = len(letters)
    return edges[: found + 1]


@kernel
def _mark_long_words(letters: Numbers, edges: Offsets) -> bool:
    """A word that is marked already may have grown since the last window."""
    has_marked = False
    for n in range(len(edges) - 1):
        if edges[n + 1] - edges[n] > _LONG_WORD or letters[edges[n]] & RUN_TOGETHER:
            has_marked = True
            for inner in range(edges[n], edges[n + 1]):
                letters[inner] |= RUN_TOGETHER
    return has_marked


@kernel
def _bisect(keys: Hashes, key: np.uint64, low: int) -> int:
    """The first place from `low` on with this key or a greater one. It is quick if that is near."""
    step = 1
    while low + step <= len(keys) and keys[low + step - 1] < key:
        low, step = low + step, step * 2
    while step > 1:
        step //= 2
        if low + step <= len(keys) and keys[low + step - 1] < key:
            low += step
    return low


@kernel
def _first_at_least(keys: Hashes, key: np.uint64) -> int:
    """Keys are spread evenly, so a key's size says about where it is."""
    low, step = int(np.int64((key >> _HALF) * np.uint64(len(keys)) >> _HALF)), 64
    while low and keys[low - 1] >= key:
        low, step = max(low - step, 0), step * 2
    return _bisect(keys, key, low)


@kernel
def _item_at(letters: Numbers, sums: Hashes, powers: Hashes, start: int, anchor: np.uint64, ngrams: Ngrams) -> int:
    """Try each length that this anchor's n-grams have, once, however many they are."""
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


@kernel
def _sift(edges: Offsets, length: int, sums: Hashes, powers: Hashes, sieve: Hashes, passed: Offsets) -> Offsets:
    """The edges at which an anchor of this length may start. Without a branch, reads of a large sieve overlap."""
    found = 0
    for start in edges:
        if start + length < len(sums):
            place, bits = _sieve_bits(_hash(sums, powers, start, length), len(sieve))
            passed[np.uint64(found)] = start
            found += sieve[place] & bits == bits
    return passed[:found]


@kernel
def search(
    data: Bytes, offsets: Offsets, folding_starts: Numbers, symbols: Numbers, powers: Hashes, ngrams: Ngrams
) -> Numbers:
    """For each text, the least value in `ngrams.items` among the n-grams that it holds, or NO_ITEM."""
    found = np.empty(len(offsets) - 1, np.uint32)
    letters, sums = np.empty(_WINDOW, np.uint32), np.empty(_WINDOW, np.uint64)
    all_edges, passed = np.empty(_WINDOW + 1, np.int64), np.empty(_WINDOW, np.int64)
    for text in range(len(found)):
        at, end, count = offsets[text], offsets[text + 1], int(np.int64(0))
        found[text], letters[0] = NO_ITEM, SPACE
        while at < end:
            at, count = _fold(data, at, end, folding_starts, symbols, letters, count)
            _accumulate(letters, count, sums)
            edges = _find_edges(letters[:count], all_edges)
            if _mark_long_words(letters, edges):
                edges = _find_edges(letters[:count], all_edges)
            for row in range(len(ngrams.anchors)):
                length, sieve = ngrams.anchors[row, 0], ngrams.sieves[ngrams.anchors[row, 1] : ngrams.anchors[row, 2]]
                for start in _sift(edges, length, sums[: count + 1], powers, sieve, passed):
                    anchor = _hash(sums, powers, start, length)
                    found[text] = min(found[text], _item_at(letters[: count + 1], sums, powers, start, anchor, ngrams))
            if at < end:
                for n in range(_OVERLAP + 1):
                    letters[n] = letters[count - _OVERLAP + n]
                count = _OVERLAP
    return found
