"""Finding C4's phrases in a line, in any case, without looking at every byte.

No phrase is shorter than ten bytes, so each holds the four bytes at some multiple of seven. We look only at those.
"""

import functools

import numpy as np

from beam_tok.curation.columns import Bytes
from beam_tok.curation.rules.compiling import part
from beam_tok.curation.rules.scanning import Record, byte_at, bytes_at, signed

_POLICIES = b"terms of use", b"privacy policy", b"cookie policy", b"uses cookies", b"use of cookies", b"use cookies"
_PHRASES = b"lorem ipsum", b"javascript", *_POLICIES
LOREM_IPSUM, JAVASCRIPT, POLICY = 0b1, 0b10, 0b11111100  # a bit for each phrase

_COUNT = len(_PHRASES)
_PIECE = 4
_STRIDE = min(map(len, _PHRASES)) - _PIECE + 1
_SLOTS = 2**13
_LAYOUT = np.dtype([("sizes", "i8", _COUNT), ("letters", "u1", (_COUNT, 16)), ("by_piece", "u1", _SLOTS)])
_A, _Z = b"AZ"


@functools.cache
def load_phrases() -> Record:
    phrases = np.zeros(1, _LAYOUT)[0]
    for number, phrase in enumerate(_PHRASES):
        phrases["sizes"][number] = len(phrase)
        phrases["letters"][number, : len(phrase)] = list(phrase)
        for at in range(_STRIDE):
            phrases["by_piece"][_slot(int.from_bytes(phrase[at : at + _PIECE], "little"))] |= 1 << number
    return phrases


@part
def _slot(piece: int) -> int:
    """The same for either case."""
    return (piece | 0x20202020) * 0x3779B97F >> 24 & _SLOTS - 1


@part
def phrases_in(data: Bytes, start: int, end: int, phrases: Record) -> int:
    found = 0
    for at in range(start, end - _PIECE + 1, _STRIDE):
        likely = phrases.by_piece[_slot(signed(bytes_at(data, at, _PIECE)))]
        if likely:
            found |= _starting_in(data, max(start, at - _STRIDE + 1), at, end, phrases, likely)
    return found


@part
def _starting_in(data: Bytes, first: int, last: int, end: int, phrases: Record, likely: int) -> int:
    found = 0
    for number in range(_COUNT):
        if likely >> number & 1:
            for at in range(first, min(last, end - phrases.sizes[number]) + 1):
                found |= _stands_at(data, at, phrases, number) << number
    return found


@part
def _stands_at(data: Bytes, at: int, phrases: Record, number: int) -> bool:
    for n in range(phrases.sizes[number]):
        byte = byte_at(data, at + n)
        if (byte + 32 if _A <= byte <= _Z else byte) != phrases.letters[number, n]:
            return False
    return True
