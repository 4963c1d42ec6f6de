"""The loop that signs texts. It uses whole numbers only, so every processor gives the same signatures.

Words are runs of letters and digits, folded as `decontaminate` folds them. In a script without spaces, each character
is a word.
"""

import numpy as np
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.compiled import kernel
from beam_tok.curation.ngram_kernels import IS_LETTER, PUNCTUATION, SPACE, Hashes, Numbers

_WORDS = 5
_SHINGLES_AT_ONCE = 1024
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_NOTHING = np.uint64(0)


@kernel
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> _HALF) * _ODD
    return (value ^ value >> _HALF) * _ODD


@kernel
def _symbols_at(data: Bytes, at: int, starts: Numbers) -> tuple[int, int, int]:
    """Where the character's folded form starts and ends in the table, and where the next character starts."""
    code, size = np.int64(data[at]), 1
    if code >= 0x80:
        size = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
        code &= 0x7F >> size
        for following in range(at + 1, min(at + size, len(data))):
            code = code << 6 | (data[following] & 0x3F)
        code = min(code, np.int64(0x10FFFF))
    return starts[code], starts[code + 1], at + size


@kernel
def _shingle(recent: Hashes, words: int) -> np.uint32:
    """Of the last five words, or of all if there are fewer."""
    value = _NOTHING
    for n in range(max(words - _WORDS, 0), words):
        value = (value + recent[n & 7]) * _ODD
    return np.uint32(_mixed(value) >> _HALF)


@kernel
def _lower(minima: Numbers, shingles: Numbers, factors: Numbers, terms: Numbers) -> None:
    for n in range(len(minima)):
        least, factor, term = minima[n], factors[n], terms[n]
        for place in range(len(shingles)):
            least = min(least, np.uint32(factor * shingles[place] + term))
        minima[n] = least


@kernel
def _minimize(
    text: Bytes, starts: Numbers, symbols: Numbers, own: np.uint64, factors: Numbers, terms: Numbers, minima: Numbers
) -> None:
    recent, shingles = np.empty(8, np.uint64), np.empty(_SHINGLES_AT_ONCE + 32, np.uint32)
    word, words, held, at = _NOTHING, 0, 0, 0
    while at <= len(text):
        first, end, at = _symbols_at(text, at, starts) if at < len(text) else (starts[32], starts[33], at + 1)
        for place in range(first, end):
            symbol = symbols[place]
            if symbol & IS_LETTER and not symbol & SPACE:
                word = (word + np.uint64(symbol >> 8)) * _ODD | np.uint64(1)
            elif symbol & (SPACE | PUNCTUATION):
                for ended in (word, np.uint64(symbol >> 8)):
                    if ended:
                        recent[words & 7] = _mixed(ended)
                        words += 1
                        shingles[held] = _shingle(recent, words)
                        held += words >= _WORDS
                word = _NOTHING
        if held >= _SHINGLES_AT_ONCE:
            _lower(minima, shingles[:held], factors, terms)
            held = 0
    if words < _WORDS:
        shingles[0], held = _shingle(recent, words) if words else np.uint32(own >> _HALF), 1
    _lower(minima, shingles[:held], factors, terms)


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
    minima = np.empty(len(factors), np.uint32)
    for row in range(len(offsets) - 1):
        minima[:] = 2**32 - 1
        _minimize(data[offsets[row] : offsets[row + 1]], starts, symbols, own_hashes[row], factors, terms, minima)
        for n in range(len(minima)):
            marks[row, n] = np.uint64(minima[n]) * _ODD >> np.uint64(56)
        for band in range(len(keys)):
            key = _mixed(salt + np.uint64(band + 1))
            for n in range(band * width, (band + 1) * width):
                key = _mixed(key + np.uint64(minima[n]))
            keys[band, row] = key
