"""The compiled loops of `repeated_passages`: hashing each line's n-grams, and finding the first place of each hash.

Words are the pieces between Unicode's default word boundaries (UAX 29) that are not all whitespace. A state machine
finds them, and the rules' numbers in the comments are the standard's.
"""

import functools
from collections.abc import Iterator
from enum import IntEnum
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.scanning import (
    LF,
    Record,
    byte_at,
    code_at,
    entry_point,
    find,
    hash_of,
    mix,
    new_record,
    next_character,
    padded_utf8,
    signed,
)

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.uint32]

# A character's kind is its Word_Break value, by its number here, plus these two flags.
Break = IntEnum(
    "Break",
    "OTHER CR LF NEWLINE EXTEND ZWJ REGIONAL_INDICATOR FORMAT KATAKANA HEBREW_LETTER ALETTER SINGLE_QUOTE DOUBLE_QUOTE "
    "MIDNUMLET MIDLETTER MIDNUM NUMERIC EXTENDNUMLET WSEGSPACE",
)
PICTOGRAPH, WHITESPACE = 32, 64

_LETTERS = {Break.ALETTER, Break.HEBREW_LETTER}
_ALPHANUMERIC = {*_LETTERS, Break.NUMERIC}
_LINE_ENDS = {Break.CR, Break.LF, Break.NEWLINE}
_STOPS = {Break.MIDNUMLET, Break.SINGLE_QUOTE}
# Any two characters of one set stay together.
_RUNS = ({*_ALPHANUMERIC, Break.EXTENDNUMLET}, {Break.KATAKANA, Break.EXTENDNUMLET})  # WB5, 8 to 10, 13 to 13b
# A mark of the second set stays between two characters of the first.
_BRIDGES = (
    (_LETTERS, {Break.MIDLETTER, *_STOPS}),  # WB6, 7
    ({Break.HEBREW_LETTER}, {Break.DOUBLE_QUOTE}),  # WB7b, 7c
    ({Break.NUMERIC}, {Break.MIDNUM, *_STOPS}),  # WB11, 12
)


class _Piece(NamedTuple):
    """A state of the machine: all that the rules need to know of the piece so far."""

    last: Break | None = None  # its last character that doesn't just extend another
    awaits: frozenset[Break] = frozenset()  # if that is a mark, the characters that would continue the piece
    is_whole: bool = True  # whether it may end here. If not, and nothing awaited follows, it ends before the mark
    ends_in_joiner: bool = False
    is_blank: bool = True


def _continued(piece: _Piece, kind: int) -> _Piece | None:
    """Return the piece with one more character, or None if the character is no part of it."""
    value, last = Break(kind % PICTOGRAPH), piece.last
    longer = _Piece(value, ends_in_joiner=value == Break.ZWJ, is_blank=piece.is_blank and bool(kind & WHITESPACE))
    if last is None or value in piece.awaits:
        return longer
    if last in _LINE_ENDS:  # WB3a. WB3 makes no difference, since blank pieces are left out
        return None
    if value in (Break.EXTEND, Break.FORMAT, Break.ZWJ):  # WB4
        base = Break.OTHER if last == Break.WSEGSPACE else last
        return longer._replace(last=base, awaits=piece.awaits, is_whole=piece.is_whole)
    if not piece.is_whole:
        return None
    if (piece.ends_in_joiner and kind & PICTOGRAPH) or last == value == Break.WSEGSPACE:  # WB3c, 3d
        return longer
    if any({last, value} <= run for run in _RUNS):
        return longer
    if last == value == Break.REGIONAL_INDICATOR:  # WB15, 16
        return longer._replace(last=Break.OTHER)
    for sides, marks in _BRIDGES:
        if last in sides and value in marks:
            is_whole = (last, value) == (Break.HEBREW_LETTER, Break.SINGLE_QUOTE)  # WB7a
            return longer._replace(awaits=frozenset(sides), is_whole=is_whole)
    return None


_ENDED, _START = 0, 1
_UNFINISHED, _BLANK, _WORD = range(3)
_MACHINE = np.dtype([("kinds", "u1", 0x110000), ("next", "u1", (256, 128)), ("verdicts", "u1", 256)])


@functools.cache
def _machine() -> Record:
    """Build the tables: each code point's kind, the next state by state and kind, and what a state's piece is."""
    machine = new_record(_MACHINE)
    with (files(__package__) / "word_breaks.npz").open("rb") as file, np.load(file) as stored:
        machine["kinds"] = stored["kinds"]  # benchmarks/folding_table.py writes the file
    kinds = np.flatnonzero(np.bincount(machine["kinds"])).tolist()
    states: list[_Piece | None] = [None, _Piece()]
    for number, piece in enumerate(states):  # the list grows as new states are reached
        if piece is None:
            continue
        machine["verdicts"][number] = (_BLANK if piece.is_blank else _WORD) if piece.is_whole else _UNFINISHED
        for kind in kinds:
            if (longer := _continued(piece, kind)) not in states:
                states.append(longer)
            machine["next"][number, kind] = states.index(longer)
    return machine


@helper
def _piece_at(data: Bytes, at: int, end: int, machine: Record) -> tuple[int, bool]:
    """Return the end of the piece that starts at `at`, and whether it is a word."""
    state, stop, found = uint64(_START), at, uint64(_BLANK)
    while at < end:
        state = uint64(machine.next[state, uint64(machine.kinds[uint64(code_at(data, at))])])
        if state == _ENDED:
            break
        at, verdict = next_character(data, at), uint64(machine.verdicts[state])
        if verdict != _UNFINISHED:
            stop, found = at, verdict
    return stop, bool(found == _WORD)


MOST_WORDS = 128  # in an n-gram; a power of two
_BASE = uint64(0xD6E8FEB86659FD93)
_SPACE = ord(" ")

# A line that has n-grams. `start` and `end` are offsets in its text, and leave out the line feeds.
_LINE = np.dtype([("text", "i8"), ("start", "i8"), ("end", "i8"), ("ngrams", "i8")])
# Where the reading has got to, so that a batch may end anywhere. `window` holds the hashes of the line's last words.
_CURSOR = np.dtype(
    [
        *((name, "i8") for name in ("text", "start", "end", "at", "words", "lines")),
        ("hash", "u8"),
        ("window", "u8", MOST_WORDS),
    ]
)


@helper
def _hash_line(data: Bytes, machine: Record, size: int, power: uint64, cursor: Record, ngrams: Hashes) -> int:
    """Hash the n-grams of the cursor's line, until it ends or `ngrams` is full. Return their number."""
    at, end, words, rolling, count = cursor.at, cursor.end, cursor.words, cursor.hash, 0
    while at < end and count < len(ngrams):
        if byte_at(data, at) == _SPACE and at + 1 < end and _SPACE < byte_at(data, at + 1) < 0x80:
            at += 1  # most blank pieces are like this one, and skipping the machine for them saves much time
        stop, is_word = _piece_at(data, at, end, machine)
        if is_word:
            word = hash_of(data, at, stop)
            word ^= word >> uint64(32)
            rolling = rolling * _BASE + word
            if words >= size:
                rolling -= cursor.window[uint64(words - size & MOST_WORDS - 1)] * power
            cursor.window[uint64(words & MOST_WORDS - 1)] = word
            words += 1
            ngrams[uint64(count)] = mix(rolling, uint64(0))
            count += words >= size
        at = stop
    cursor.at, cursor.words, cursor.hash = at, words, rolling
    return count


@entry_point
def _hash_batch(
    data: Bytes,
    offsets: Offsets,
    machine: Record,
    size: int,
    power: uint64,
    cursor: Record,
    ngrams: Hashes,
    holders: Numbers,
    lines: NDArray[np.void],
) -> int:
    """Fill `ngrams` and `holders` from the cursor on, and add to `lines`. Return the number of n-grams."""
    count = signed(0)
    while count < len(ngrams):
        if cursor.at >= cursor.end:
            cursor.start = cursor.end + 1
            while cursor.start >= offsets[cursor.text + 1]:
                if cursor.text + 2 == len(offsets):
                    return count
                cursor.text += 1
                cursor.start = offsets[cursor.text]
            cursor.end = find(data, cursor.start, offsets[cursor.text + 1], LF)
            cursor.at, cursor.words, cursor.hash = cursor.start, 0, uint64(0)
        is_listed = cursor.words >= size
        added = _hash_line(data, machine, size, power, cursor, ngrams[count:])
        if added:
            cursor.lines += not is_listed
            line, base = lines[cursor.lines - 1], offsets[cursor.text]
            line.text, line.start, line.end = cursor.text, cursor.start - base, cursor.end - base
            line.ngrams += added
            for n in range(count, count + added):
                holders[uint64(n)] = cursor.lines - 1
            count += added
    return count


class Ngrams:
    """Reads the n-grams of `size` words that lie within the lines of some texts."""

    def __init__(self, texts: pa.Array, size: int) -> None:
        self._data, self._offsets = padded_utf8(texts.cast(pa.large_string()))
        self._size, self._cursor = size, new_record(_CURSOR)
        self._cursor["end"] = self._offsets[0] - 1
        self._cursor["at"] = self._offsets[0]
        self._lines = np.zeros((self._offsets[-1] - self._offsets[0]) // size, _LINE)  # unused pages take no memory

    def batches(self, most: int) -> Iterator[tuple[Hashes, Numbers]]:
        """Yield the n-grams' hashes in order, with their lines' numbers in `lines`. The next batch overwrites both."""
        if len(self._offsets) == 1:
            return
        ngrams, holders = np.empty(most, uint64), np.empty(most, np.uint32)
        settings = _machine(), self._size, uint64(pow(int(_BASE), self._size, 2**64))
        while count := _hash_batch(self._data, self._offsets, *settings, self._cursor, ngrams, holders, self._lines):
            yield ngrams[:count], holders[:count]

    @property
    def lines(self) -> NDArray[np.void]:
        """The lines that have given n-grams so far."""
        lines: NDArray[np.void] = self._lines[: self._cursor["lines"]]
        return lines


@entry_point
def _find_firsts(hashes: Hashes, table: Numbers, firsts: Numbers) -> None:
    """`table` has a power of two of slots. A slot holds the index of a hash plus one, or 0 if it is free."""
    last = uint64(len(table) - 1)
    for n in range(len(hashes)):
        slot = hashes[n] >> uint64(8) & last  # the highest bits choose the receiver, so they are alike there
        while table[slot] and hashes[uint64(signed(table[slot]) - 1)] != hashes[n]:
            slot = slot + uint64(1) & last
        if not table[slot]:
            table[slot] = n + 1
        firsts[n] = table[slot] - 1


def first_places(hashes: Hashes) -> Numbers:
    """Return, for each hash, the index at which it first occurs."""
    table, firsts = np.zeros(2 << (len(hashes) - 1).bit_length(), np.uint32), np.empty(len(hashes), np.uint32)
    hashes = hashes.view()
    hashes.flags.writeable = False  # like Arrow's arrays, so that one compiled version serves both
    _find_firsts(hashes, table, firsts)
    return firsts
