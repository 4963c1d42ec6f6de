"""Marking where words begin in a chunk, which is what lies between whitespace.

Affixes come off both ends. What is left is a special case, or a URL, or is cut at its infixes.
"""

import numpy as np
from numpy import uint64

from beam_tok.curation.columns import Bytes
from beam_tok.curation.rules.affixes import infix_end, prefix_end, suffix_start
from beam_tok.curation.rules.compiling import part
from beam_tok.curation.rules.lexicon import INFIX, LONGEST_ENTRY, SPACE, SPECIAL, entry_of, first_kind
from beam_tok.curation.rules.scanning import (
    CASE_BITS,
    HIGH_BITS,
    Record,
    block_at,
    first_flag,
    flag_range,
    next_character,
)
from beam_tok.curation.rules.urls import is_url

LONGEST_CHUNK = 2**18  # in bytes; a longer one is one word, which bounds the memory for marks and words
MARKS = np.dtype([("origin", "i8"), ("flags", "u1", LONGEST_CHUNK + 16)])
_A, _Z, _FIRST_VISIBLE = b"az!"


@part
def letters_end(data: Bytes, at: int, end: int) -> int:
    """Where a run of ASCII letters ends."""
    while at < end:
        others = flag_range(block_at(data, at) | CASE_BITS, _A, _Z) ^ HIGH_BITS
        if others:
            return min(at + first_flag(others), end)
        at += 8
    return end


@part
def chunk_end(data: Bytes, at: int, end: int, lexicon: Record) -> int:
    while at < end:
        visible = first_flag(flag_range(block_at(data, at), _FIRST_VISIBLE, 127) ^ HIGH_BITS)
        at += visible
        if visible < 8 and at < end:
            if first_kind(data, at, end, lexicon) & SPACE:
                return at
            at = next_character(data, at)
    return end


@part
def _mark(marks: Record, at: int, begins_word: bool) -> None:
    marks.flags[uint64(at - marks.origin)] = begins_word


@part
def is_marked(marks: Record, at: int) -> bool:
    return marks.flags[uint64(at - marks.origin)] != 0


@part
def mark_chunk(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    marks.origin = start
    at = start
    while at < end:
        for n in range(16):  # one store
            _mark(marks, at + n, False)
        at += 16
    _mark(marks, end, True)
    first, last, entry = _peel(data, start, end, lexicon, marks)
    if entry & SPECIAL:
        _mark_special(marks, first, last, entry)
    is_cut = not entry & SPECIAL and _mark_infixes(data, first, last, lexicon, marks)
    if is_cut or first - start + end - last > 1:
        _rejoin_specials(data, start, end, lexicon, marks)


@part
def _peel(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> tuple[int, int, int]:
    """Take affixes off both ends, but stop at a special case. Returns the span that is left, and its entry."""
    while start < end:
        entry = entry_of(data, start, end, lexicon)
        if entry & SPECIAL or letters_end(data, start, end) == end:
            return start, end, entry
        first = prefix_end(data, start, end, lexicon)
        last = suffix_start(data, first, end, lexicon)
        if first == start and last == end:
            break
        if start < first and last < end:
            if entry_of(data, first, end, lexicon) & SPECIAL:
                last = end
            elif entry_of(data, start, last, lexicon) & SPECIAL:
                first = start
        start, end = first, last
        _mark(marks, start, True)
        _mark(marks, end, True)
    return start, end, 0


@part
def _mark_special(marks: Record, start: int, end: int, entry: int) -> None:
    for at in range(start + 1, end):
        _mark(marks, at, entry >> (at - start) & 1 != 0)


@part
def _mark_infixes(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> bool:
    """Returns whether there were any."""
    at, is_cut = letters_end(data, start, end), False
    while at < end:
        stop = infix_end(data, start, at, end, lexicon) if first_kind(data, at, end, lexicon) & INFIX else at
        if stop == at:
            at = letters_end(data, next_character(data, at), end)
            continue
        if not is_cut and is_url(data, start, end, lexicon):
            break
        _mark(marks, at, True)
        _mark(marks, stop, True)
        at, is_cut = stop, True
    return is_cut


@part
def _rejoin_specials(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    """Put together again what was cut from a longer chunk, such as the ":)" of "thanks:)". The longest case wins."""
    while start < end:
        second = start + 1
        while not is_marked(marks, second):
            second += 1
        stop = min(start + LONGEST_ENTRY, end)
        while stop > second:
            entry = entry_of(data, start, stop, lexicon) if is_marked(marks, stop) else 0
            if entry & SPECIAL:
                _mark_special(marks, start, stop, entry)
                break
            stop -= 1
        start = max(stop, second)
