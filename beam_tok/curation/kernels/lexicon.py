"""Look-up tables of character classes and special words for the kernels, built from `tables.py`."""

import functools
import itertools

import numpy as np
from numpy import uint64

from beam_tok.curation.columns import Bytes
from beam_tok.curation.kernels import tables
from beam_tok.curation.kernels.scanning import Record, code_at, hash_of, hashes_of, helper, last_character, signed

# A character's kind is a set of these bits. A word's kind is the union of its characters' kinds.
SPACE = 1 << 0
LINE_BREAK = 1 << 1
LETTER = 1 << 2
DECIMAL = 1 << 3  # a digit of any script
NOT_PUNCTUATION = 1 << 4  # by Unicode's categories
NOT_SYMBOL = 1 << 5  # by Gopher's rules, in which a word made only of symbols is not a real word
TERMINAL = 1 << 6  # terminal punctuation, by FineWeb's rules
SENTENCE_END = 1 << 7
ALPHA = 1 << 8  # ALPHA, LOWER and UPPER follow spaCy: they omit some scripts, and caseless scripts are in all three
LOWER = 1 << 9
UPPER = 1 << 10
QUOTE = 1 << 11
ICON = 1 << 12
PREFIX = 1 << 13  # is split off the start of a word
SUFFIX = 1 << 14  # is split off the end of a word
SHEDS_DOT = 1 << 15  # a final dot after this character is split off
DIGIT = 1 << 16
OPERATOR = 1 << 17  # separates digits
SEPARATOR = 1 << 18  # separates a letter or digit from a letter
HOST = 1 << 19  # may begin and end a label of a host's name
INFIX = 1 << 20  # may split a word, depending on its neighbours

# A word's entry is a set of these bits. For a special case, each lower bit n says that a word begins at its byte n.
LONGEST_ENTRY = 16
SPECIAL = 1 << LONGEST_ENTRY
UNIT = 2 << LONGEST_ENTRY

# `sieve` has a bit for each value of a hash's top 16 bits. It fits the CPU's cache, and rules out most words.
_SLOT_BITS = 12
_SLOTS = 2**_SLOT_BITS
_LAYOUT = np.dtype(
    [("keys", "u8", _SLOTS), ("entries", "i4", _SLOTS), ("sieve", "u1", 2**13), ("kinds", "i4", 0x110000)]
)
_RANGES = {
    SPACE: tables.SPACE,
    LINE_BREAK: tables.LINE_BREAK,
    LETTER: tables.LETTER,
    DECIMAL: tables.DECIMAL,
    NOT_PUNCTUATION: tables.PUNCTUATION,
    NOT_SYMBOL: tables.SYMBOL,
    TERMINAL: tables.TERMINAL,
    SENTENCE_END: tables.SENTENCE_END,
    ALPHA: tables.ALPHA,
    LOWER: tables.LOWER,
    UPPER: tables.UPPER,
    QUOTE: tables.QUOTE,
    ICON | INFIX | PREFIX | SUFFIX: tables.ICON,
    PREFIX: tables.PREFIX,
    SUFFIX: tables.SUFFIX,
    SHEDS_DOT: tables.SHEDS_DOT,
    DIGIT: "30-39",
    HOST: "30-39 41-5a 61-7a a1-ffff",
}
_CHARACTERS = {OPERATOR | INFIX: "+-*^", SEPARATOR | INFIX: "-–—~:<>=/", INFIX: ".,…"}


@functools.cache
def load_lexicon() -> Record:
    lexicon = np.zeros(1, _LAYOUT)[0]
    _fill_kinds(lexicon["kinds"])
    entries = _entries()
    for key, entry in zip(hashes_of(list(entries)).tolist(), entries.values(), strict=True):
        slot = key >> (64 - _SLOT_BITS)
        while lexicon["entries"][slot]:
            slot = (slot + 1) % _SLOTS
        lexicon["keys"][slot], lexicon["entries"][slot] = key, entry
        lexicon["sieve"][key >> 51] |= 1 << (key >> 48 & 7)
    return lexicon


def _fill_kinds(kinds: np.ndarray) -> None:
    for kind, ranges in _RANGES.items():
        for span in ranges.split():
            first, _, last = span.partition("-")
            kinds[int(first, 16) : int(last or first, 16) + 1] |= kind
    for kind, characters in _CHARACTERS.items():
        kinds[[ord(character) for character in characters]] |= kind
    kinds ^= NOT_PUNCTUATION | NOT_SYMBOL


def _entries() -> dict[str, int]:
    entries = dict.fromkeys(tables.UNITS.split(), UNIT)
    for case in (tables.SPECIAL_CASES + tables.SPECIAL_CASES.replace("'", "’")).split():
        words = case.split("·")
        starts = itertools.accumulate(len(word.encode()) for word in words[:-1])
        entries["".join(words)] = entries.get("".join(words), 0) | SPECIAL | sum(1 << start for start in starts)
    return entries


@helper
def entry_for(lexicon: Record, key: uint64) -> int:
    """Return the entry of the text with this hash, or 0 if the lexicon lacks it."""
    top = signed(key >> uint64(48))
    if not lexicon.sieve[top >> 3] >> (top & 7) & 1:
        return 0
    slot = top >> (16 - _SLOT_BITS)
    while lexicon.entries[slot] and lexicon.keys[slot] != key:
        slot = (slot + 1) % _SLOTS
    return lexicon.entries[slot]


@helper
def entry_of(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    return entry_for(lexicon, hash_of(data, start, end)) if end - start <= LONGEST_ENTRY else 0


@helper
def first_kind(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Return the kind of a span's first character, or 0 if the span is empty."""
    return lexicon.kinds[uint64(code_at(data, start))] if start < end else 0


@helper
def last_kind(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    return first_kind(data, last_character(data, start, end), end, lexicon) if start < end else 0
