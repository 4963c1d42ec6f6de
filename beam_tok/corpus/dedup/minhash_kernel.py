"""The loop that signs texts. It uses whole numbers only, so every processor gives the same signatures.

Words are runs of letters, digits and marks, in one case and form. A symbol is a word of its own, and so is each
character of a script without spaces.
"""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from beam_tok.corpus.dedup.minhash import HASHES
from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.compiled import kernel
from beam_tok.curation.ngram_kernels import IS_LETTER, PUNCTUATION, SPACE, Hashes, Numbers

_WORDS = 5
_WORDS_AT_ONCE = 1024
_MOST_FROM_A_CHARACTER = 40
_LETTER, _ENDS_A_WORD = np.uint64(IS_LETTER), np.uint64(SPACE | PUNCTUATION)
_A_WORD = np.uint64(IS_LETTER | SPACE)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_NOTHING = np.uint64(0)
_variable = cast("type[int]", np.int64)  # numba would compile a function once more for a constant argument


@kernel
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> _HALF) * _ODD
    return (value ^ value >> _HALF) * _ODD


@kernel
def _hash_words(
    data: Bytes, at: int, end: int, starts: Numbers, symbols: Numbers, word: np.uint64, words: Hashes, count: int
) -> tuple[int, np.uint64, int]:
    """Add to the `count` words until the text ends or they are full. `word` is the hash of the one that is begun."""
    while at < end and count < _WORDS_AT_ONCE:
        code = np.uint64(data[np.uint64(at)])
        at += 1
        if code < 0x80 and symbols[code] & _A_WORD != _A_WORD:
            # Without a branch: a word is stored after each letter, and counted once it has ended.
            symbol = np.uint64(symbols[code])
            words[np.uint64(count)] = word
            has_ended = symbol & _ENDS_A_WORD != 0
            count += has_ended & (word != 0)
            longer = (word + symbol) * _ODD if symbol & _LETTER else word
            word = _NOTHING if has_ended else longer
            continue
        size = 0 if code < 0x80 else 1 if code < 0xE0 else 2 if code < 0xF0 else 3
        code &= np.uint64(0x3F >> size if size else 0x7F)
        for following in range(at, min(at + size, end)):
            code = code << np.uint64(6) | np.uint64(data[following] & 0x3F)
        at, code = at + size, min(code, np.uint64(0x10FFFF))
        for place in range(starts[code], starts[code + np.uint64(1)]):
            symbol = np.uint64(symbols[place])
            if symbol & _ENDS_A_WORD and word:
                words[count], word = word, _NOTHING
                count += 1
            if symbol & _LETTER:
                word = (word + symbol) * _ODD
            if symbol & _ENDS_A_WORD and word:
                words[count], word = word, _NOTHING
                count += 1
    return at, word, count


@kernel
def _lower(minima: Numbers, words: Hashes, count: int, width: int, factors: Numbers, terms: Numbers) -> None:
    """Take in each run of `width` words."""
    for first in range(count - width + 1):
        value = _NOTHING
        for n in range(first, first + width):
            value = (value ^ value >> _HALF) * _ODD + words[np.uint64(n)]
        shingle = np.uint32(_mixed(value) >> _HALF)
        for n in range(HASHES):
            minima[n] = min(minima[n], np.uint32(factors[n] * shingle + terms[n]))


@kernel
def sign(
    data: Bytes,
    offsets: Offsets,
    starts: Numbers,
    symbols: Numbers,
    own_hashes: Hashes,
    factors: Numbers,
    terms: Numbers,
    salt: np.uint64,
    width: int,
    marks: NDArray[np.uint8],
    keys: Hashes,
) -> None:
    minima, words = np.empty(HASHES, np.uint32), np.empty(_WORDS_AT_ONCE + _MOST_FROM_A_CHARACTER, np.uint64)
    for row in range(len(offsets) - 1):
        minima[:] = 2**32 - 1
        at, end, word, count = offsets[row], offsets[row + 1], _NOTHING, _variable(0)
        while True:
            at, word, count = _hash_words(data, at, end, starts, symbols, word, words, count)
            if at >= end:
                break
            _lower(minima, words, count, _variable(_WORDS), factors, terms)
            words[: _WORDS - 1], count = words[count - _WORDS + 1 : count], _WORDS - 1
        words[count] = word if word or count else own_hashes[row]
        count += word != 0 or count == 0
        is_whole = minima.min() == 2**32 - 1  # then a text of fewer words is one shingle
        _lower(minima, words, count, min(count, _WORDS) if is_whole else _WORDS, factors, terms)
        for n in range(len(minima)):
            marks[row, n] = np.uint64(minima[n]) * _ODD >> np.uint64(56)
        for band in range(len(keys)):
            key = _mixed(salt + np.uint64(band + 1))
            for n in range(band * width, (band + 1) * width):
                key = _mixed(key + np.uint64(minima[n]))
            keys[band, row] = key
