"""Finding lines, trimming them, and detecting repeated ones."""

import numpy as np
from numpy import uint64

from beam_tok.curation.columns import Bytes
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import LINE_BREAK, SPACE, first_kind, last_kind
from beam_tok.curation.kernels.scanning import (
    CR,
    HIGH_BITS,
    LF,
    Record,
    block_at,
    byte_at,
    find,
    first_flag,
    flag_range,
    last_character,
    next_character,
    signed,
)

# SEEN is a hash set. One document uses only its first 2**bits slots.
MOST_REMEMBERED = 2**20
SEEN = np.dtype([("bits", "i8"), ("room", "i8"), ("keys", "u8", 2 * MOST_REMEMBERED)])


@helper
def lf_line(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return where a line ends, before its LF or CRLF, and where the next line starts.

    After the last line, the next start is past `end`, so that a loop finds the same lines as `str.split`.
    """
    lf = find(data, start, end, LF)
    return lf - (start < lf < end and byte_at(data, lf - 1) == CR), lf + 1


@helper
def unicode_line(data: Bytes, at: int, end: int, lexicon: Record) -> tuple[int, int]:
    """Return where a line ends and where the next one starts, by the rules of `str.splitlines`."""
    while at < end:
        others = flag_range(block_at(data, at), 32, 127) ^ HIGH_BITS
        if not others:
            at += 8
            continue
        at += first_flag(others)
        if at >= end:
            break
        following = next_character(data, at)
        if first_kind(data, at, end, lexicon) & LINE_BREAK:
            return at, following + (byte_at(data, at) == CR and following < end and byte_at(data, following) == LF)
        at = following
    return end, end


@helper
def skip_spaces(data: Bytes, at: int, end: int, lexicon: Record) -> int:
    while first_kind(data, at, end, lexicon) & SPACE:
        at = next_character(data, at)
    return at


@helper
def trim(data: Bytes, start: int, end: int, lexicon: Record) -> tuple[int, int]:
    start = skip_spaces(data, start, end, lexicon)
    while last_kind(data, start, end, lexicon) & SPACE:
        end = last_character(data, start, end)
    return start, end


@helper
def copy(data: Bytes, start: int, end: int, out: Bytes, to: int) -> int:
    for n in range(end - start):
        out[uint64(to + n)] = data[uint64(start + n)]
    return to + end - start


@helper
def count_lfs(data: Bytes, start: int, end: int) -> int:
    count = 0
    for at in range(start, end):
        count += byte_at(data, at) == LF
    return count


@helper
def table_bits(items: int) -> int:
    """Return the base-2 logarithm of the size of a hash table that this many items fill at most by half."""
    bits = 4
    while 1 << bits < 2 * items:
        bits += 1
    return bits


@helper
def forget(seen: Record, expected: int) -> None:
    """Empty the set, and size it for the expected number of keys."""
    seen.room = min(expected, MOST_REMEMBERED)
    seen.bits = table_bits(seen.room)
    for slot in range(1 << seen.bits):
        seen.keys[slot] = 0


@helper
def is_repeat(seen: Record, key: uint64) -> bool:
    """Return whether the key is in the set. A new key is added if there is room."""
    key |= uint64(1)  # 0 is an empty slot
    slot = signed(key >> uint64(64 - seen.bits))
    while seen.keys[slot]:
        if seen.keys[slot] == key:
            return True
        slot = (slot + 1) & ((1 << seen.bits) - 1)
    if seen.room:
        seen.keys[slot] = key
        seen.room -= 1
    return False
