"""The compiled loops of near dedup: splitting a text into words, signing it, and comparing two signatures.

Signing uses whole numbers only, so every processor gives the same result.
"""

from typing import cast

import numpy as np

from beam_tok.corpus.dedup.minhash import HASHES, SIGNATURE_BYTES
from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper, kernel
from beam_tok.curation.kernels.ngrams import IS_LETTER, Hashes, Numbers

# A folded character is a code point above 8 bits that give its kind. Kinds from IS_LETTER up keep their code point.
IGNORED, SPACE = 0, 1
LETTER, DIGIT = IS_LETTER, IS_LETTER + 1
SYLLABLE, SYMBOL = IS_LETTER + 2, IS_LETTER + 3  # each is a word of its own
STOP, EXCLAMATION, HYPHEN, QUOTE = range(IS_LETTER + 4, IS_LETTER + 8)  # marks: each is a word only as an operator

_WORDS = 5
_MOST_WORDS = 80
_COMMON = np.uint64(4)  # occurrences of a run, after which the words before it are added to it
_WORDS_AT_ONCE = 1 << 18  # occurrences are counted within so many words, which bounds the memory
_MOST_FROM_A_CHARACTER = 64
_BINS = 2 * SIGNATURE_BYTES
_EMPTY = np.uint32(2**32 - 1)
_COUNT = np.uint64(2**24 - 1)  # the bits of a slot that hold a count; the others hold a run's hash
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_NOTHING = np.uint64(0)
_signed = cast("type[int]", np.int64)


@helper
def _fill(values: Hashes | Numbers, value: np.uint64 | np.uint32) -> None:
    for n in range(len(values)):
        values[n] = value


@helper
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> _HALF) * _ODD
    value = (value ^ value >> _HALF) * _ODD
    return value ^ value >> _HALF


@helper
def _is_operator(mark: int, before: int, after: int) -> bool:
    """Tell a mark that changes a number or a formula from the punctuation of prose, by the kinds beside it."""
    if mark == HYPHEN:  # -9 and a - b, but not well-known
        return before != LETTER or after != LETTER
    if mark == QUOTE:  # f'(x) and f''(x)
        return after in (SYMBOL, QUOTE) and before in (LETTER, QUOTE)
    if mark == EXCLAMATION and before in (SPACE, DIGIT, SYMBOL):  # 5! and (! ok)
        return True
    return after in (LETTER, DIGIT, SYMBOL)  # 1.250 and a!=b


@helper
def _hash_words(
    data: Bytes, at: int, end: int, starts: Numbers, folded: Numbers, words: Hashes, count: int
) -> tuple[int, int]:
    """Add the hashes of a text's words to `words`, until the text ends or they are full. Return `at` and `count`."""
    word, mark, before = _NOTHING, 0, SPACE
    while at <= end and (count < _WORDS_AT_ONCE or word or mark):
        # Plain ASCII takes this loop, which has no branch: a word is stored after each letter, and counted at its end.
        for place in range(at, at if mark else min(end, at + _WORDS_AT_ONCE - count)):
            code = _signed(data[np.uint64(place)])
            character = _signed(folded[np.uint64(code & 0x7F)])
            if (code >= 0x80) | (character & 0xFF > DIGIT):
                break
            is_letter = np.uint64(character & IS_LETTER) // np.uint64(IS_LETTER)
            at, before, words[np.uint64(count)] = place + 1, character & 0xFF, word
            count += _signed(np.uint64(word != 0) & ~is_letter)
            word = (word + np.uint64(character)) * (_ODD * is_letter)
        code = _signed(data[np.uint64(at)] if at < end else 32)  # a space after the text ends its last word
        at += 1
        size = 0 if code < 0x80 else 1 if code < 0xE0 else 2 if code < 0xF0 else 3
        code &= 0x3F >> size if size else 0x7F
        for following in range(at, min(at + size, end)):
            code = code << 6 | data[following] & 0x3F
        at, code = min(at + size, end) if size else at, min(code, 0x10FFFF)
        for place in range(starts[code], starts[code + 1]):
            character = _signed(folded[place])
            kind = character & 0xFF
            if kind == IGNORED:
                continue
            is_operator = mark != 0 and _is_operator(mark & 0xFF, before, kind)
            parts_words = is_operator or STOP <= mark & 0xFF < QUOTE
            if word and (parts_words or kind == SPACE or SYLLABLE <= kind <= SYMBOL):
                words[count], word, count = word, _NOTHING, count + 1
            if is_operator:
                words[count], count = np.uint64(mark) * _ODD, count + 1
            if LETTER <= kind <= DIGIT:
                word = (word + np.uint64(character)) * _ODD
            elif SYLLABLE <= kind <= SYMBOL:
                words[count], count = np.uint64(character) * _ODD, count + 1
            # A mark waits for the next character, and `before` stays the kind that stands before the mark.
            before = kind if kind < STOP else mark & 0xFF if mark else before
            mark = character if kind >= STOP else 0
            if count >= _WORDS_AT_ONCE:
                mark = 0
    return at, count


@helper
def _with_word(run: np.uint64, word: np.uint64) -> np.uint64:
    return ((run ^ run >> _HALF) + word) * _ODD


@helper
def _hash_shingles(words: Hashes, count: int, width: int, slots: Hashes, shingles: Hashes) -> int:
    """Store a shingle for each run of `width` words, and return their number.

    A shingle is the run and which occurrence of it this is, so that repeats count. Any two long tables of digits hold
    each short run about equally often. So a run that has become common is doubled in length, by the words before it.
    """
    runs, size = count - width + 1, 16
    while size < 4 * runs:
        size *= 2
    last = np.uint64(size - 1)
    _fill(slots[:size], _NOTHING)
    _fill(shingles[:runs], _NOTHING)
    for n in range(width):
        for first in range(runs):
            shingles[np.uint64(first)] = _with_word(shingles[np.uint64(first)], words[np.uint64(first + n)])
    for first in range(runs):
        run, start, end = shingles[np.uint64(first)], first, first + width
        while True:
            slot = run >> np.uint64(40) & last  # `slots` is a hash table of the runs so far, with their counts
            while slots[slot] != 0 and (slots[slot] ^ run) > _COUNT:
                slot = slot + np.uint64(1) & last
            occurrence = (slots[slot] & _COUNT) + np.uint64(1)
            slots[slot] = run & ~_COUNT | occurrence
            if occurrence <= _COMMON or end - start >= _MOST_WORDS or 2 * start < end:
                break
            for n in range(2 * start - end, start):
                run = _with_word(run, words[np.uint64(n)])
            start = 2 * start - end
        shingles[np.uint64(first)] = _mixed(run + occurrence)
    return runs


@helper
def _lower(minima: Numbers, bins: Numbers, shingles: Hashes, factors: Numbers, terms: Numbers) -> None:
    """Lower the least value in each bin, and each MinHash value, by these shingles."""
    for shingle in shingles:
        place = shingle & np.uint64(_BINS - 1)
        bins[place] = min(bins[place], np.uint32(shingle >> np.uint64(9)))
    last = len(shingles) - 1
    for first in range(0, last + 1, 4):  # four at a time are twice as fast, and taking one twice changes no minimum
        a, b = np.uint32(shingles[first] >> _HALF), np.uint32(shingles[min(first + 1, last)] >> _HALF)
        c, d = np.uint32(shingles[min(first + 2, last)] >> _HALF), np.uint32(shingles[min(first + 3, last)] >> _HALF)
        for n in range(HASHES):
            factor, term = factors[n], terms[n]
            one = min(np.uint32(factor * a + term), np.uint32(factor * b + term))
            other = min(np.uint32(factor * c + term), np.uint32(factor * d + term))
            minima[n] = min(minima[n], one, other)


@helper
def _four_bits(least: np.uint32) -> np.uint32:
    """Reduce a bin's least value to a number from 1 to 15, or to 0 if the bin is empty."""
    return np.uint32(0 if least == _EMPTY else 1 + (np.uint32(least * np.uint32(0x9E3779B1)) >> 16) * 15 // 2**16)


@kernel
def sign(
    data: Bytes,
    offsets: Offsets,
    starts: Numbers,
    folded: Numbers,
    own_hashes: Hashes,
    salts: Hashes,
    factors: Numbers,
    terms: Numbers,
    width: int,
    signatures: Bytes,
    keys: Hashes,
) -> None:
    """Fill in each text's signature, and its key in each band of `width` MinHash values.

    A band as wide as all values belongs to a threshold of 1, and its key then depends on every shingle.
    """
    minima, bins = np.empty(HASHES, np.uint32), np.empty(_BINS, np.uint32)
    words = np.empty(_WORDS_AT_ONCE + _MOST_FROM_A_CHARACTER, np.uint64)
    shingles, slots = np.empty(len(words), np.uint64), np.empty(8 * _WORDS_AT_ONCE, np.uint64)
    for row in range(len(offsets) - 1):
        _fill(minima, _EMPTY)
        _fill(bins, _EMPTY)
        total = _NOTHING
        at, count = _hash_words(data, offsets[row], offsets[row + 1], starts, folded, words, 0)
        if not count:
            words[0], count = own_hashes[row], 1
        run = min(count, _WORDS)  # a text of fewer words is one shingle
        while True:
            found = shingles[: _hash_shingles(words, count, run, slots, shingles)]
            _lower(minima, bins, found, factors, terms)
            for shingle in found:
                total += shingle
            if at > offsets[row + 1]:
                break
            for n in range(run - 1):
                words[n] = words[count - run + 1 + n]
            at, count = _hash_words(data, at, offsets[row + 1], starts, folded, words, run - 1)
        for n in range(SIGNATURE_BYTES):
            signatures[row, n] = _four_bits(bins[n]) << 4 | _four_bits(bins[SIGNATURE_BYTES + n])
        for band in range(len(keys)):
            key = _mixed(salts[row] + np.uint64(band + 1)) + (total if width == HASHES else _NOTHING)
            for n in range(band * width, (band + 1) * width):
                key = _mixed(key + np.uint64(minima[n]))
            keys[band, row] = key


@helper
def _similarity(one: Bytes, other: Bytes) -> float:
    """Estimate the Jaccard similarity: among the bins that either text fills, the share with the same shingle."""
    either = both = equal = 0
    for n in range(SIGNATURE_BYTES):
        for half in (0x0F, 0xF0):
            first, second = one[n] & half, other[n] & half
            either += (first != 0) | (second != 0)
            both += (first != 0) & (second != 0)
            equal += (first != 0) & (first == second)
    # Different shingles have the same four bits once in 15 times.
    return (15 * equal - both) / (14 * max(either, 1))


@helper
def _are_close(one: Bytes, other: Bytes, threshold: float) -> bool:
    """Compare two documents' signatures. A document may have two in a row, and then both must reach the threshold."""
    if _similarity(one[:SIGNATURE_BYTES], other[:SIGNATURE_BYTES]) < threshold:
        return False
    return _similarity(one[-SIGNATURE_BYTES:], other[-SIGNATURE_BYTES:]) >= threshold


@kernel
def are_close(one: Bytes, other: Bytes, threshold: float) -> bool:
    return _are_close(one, other, threshold)


@kernel
def close_pairs(data: Bytes, offsets: Offsets, ones: Offsets, others: Offsets, threshold: float) -> Bytes:
    """Compare pairs from a column of signatures, by their rows."""
    close = np.empty(len(ones), np.uint8)
    for pair in range(len(ones)):
        one, other = ones[pair], others[pair]
        close[pair] = _are_close(
            data[offsets[one] : offsets[one + 1]], data[offsets[other] : offsets[other + 1]], threshold
        )
    return close
