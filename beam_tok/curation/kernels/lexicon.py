"""Look-up tables of character classes and special words for the kernels.

Each *splitter*, or way to split words, has a lexicon of its own. Most copy one of spaCy's tokenizers and bear its
language code: English is in `tables.py`, and `splitters.json.gz` says how the others differ from it. The splitters in
`_AT_MARKS` cut at every punctuation mark instead.
"""

import functools
import gzip
import itertools
import json
import string
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from beam_tok.curation.columns import Bytes
from beam_tok.curation.kernels import tables
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.scanning import (
    LAST_CODE,
    Record,
    code_at,
    hash_of,
    hashes_of,
    last_character,
    signed,
)

ENGLISH = "en"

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
ELISION = 1 << 21  # between letters, it ends a word, as in the French l'eau
UNSPACED = 1 << 22  # a letter or vowel sign of a script whose words the segmenter finds
DIVIDER = 1 << 23  # stands between words in the place of a space
NOT_LATIN = 1 << 24  # in the range of another script
UNMARKED_END = 1 << 25  # may end a sentence in a script that has none of the terminal marks
MARK = 1 << 26  # this and the next two are set only for the splitters that cut at marks; see `_AtMarks`
IN_NUMBER = 1 << 27
REPEATABLE = 1 << 28

# A word's entry is a set of these bits. For a special case, each lower bit n says that a word begins at its byte n.
LONGEST_ENTRY = 16
SPECIAL = 1 << LONGEST_ENTRY
UNIT = 2 << LONGEST_ENTRY
ENDING = 4 << LONGEST_ENTRY  # is split off the end of a word, by the splitters that cut at marks

# `sieve` has a bit for each value of a hash's top 16 bits. It fits the CPU's cache, and rules out most words.
_SLOT_BITS = 12
_SLOTS = 2**_SLOT_BITS
_LAYOUT = np.dtype(
    [
        ("keys", "u8", _SLOTS),
        ("entries", "i4", _SLOTS),
        ("sieve", "u1", 2**13),
        ("kinds", "i4", LAST_CODE + 1),
        *((name, "?") for name in ("cuts_at_marks", "marks_begin_words", "has_endings")),
    ]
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
    # Thai, Lao, Myanmar, Khmer, kana and Han
    UNSPACED: "e01-e3a e40-e4e e81-ece edc-edf 1000-103f 1050-108f 109a-109d 1780-17d3 17d7 17dc-17dd "
    "3005 3007 3041-3096 309d-309f 30a1-30fa 30fc-30ff 31f0-31ff ff66-ff9f 3400-4dbf 4e00-9fff f900-fad9 20000-3134a",
    DIVIDER: "f0b 1361 200b",  # Tibetan's dot between syllables, Ethiopic's word space, and the zero-width space
    NOT_LATIN: "370-1cff 1f00-1fff 2c00-2c5f 2c80-2dff 3005-a71f a800-d7ff f900-faff fb13-fdff fe70-fefc ff66-ffdc "
    "10000-1d3ff 1e000-1efff 20000-3134a",
    UNMARKED_END: "e01-e3a e40-e4e e81-ece edc-edf f0d-f11",  # Thai and Lao letters, and Tibetan's strokes
}
_CHARACTERS = {OPERATOR | INFIX: "+-*^", SEPARATOR | INFIX: "-–—~:<>=/", INFIX: ".,…"}


_FLIPPED = {
    **{"prefix": PREFIX, "suffix": SUFFIX, "sheds_dot": SHEDS_DOT, "upper": UPPER},
    **{"operator": OPERATOR, "separator": SEPARATOR, "elision": ELISION},
}


class _AtMarks(NamedTuple):
    """A splitter that cuts at every punctuation mark and symbol, except inside a number."""

    marks: str = ""  # if given, only these are marks
    in_numbers: str = ".,"
    repeatable: str = ".-"  # a row of one of these is one word
    marks_begin_words: bool = False  # a word that begins with a mark extends to the next space
    endings: str = ""


# Korean's common particles, verb endings and suffixes. FineWeb-2's limits and stop words count each as a word.
_KOREAN_ENDINGS = """
    이 가 은 는 을 를 의 에 에서 에게 께서 한테 로 으로 로서 으로서 로써 으로써 와 과 도 만 나 이나
    까지 부터 보다 처럼 마다 라고 라는 란 들 적 년 월 일
    다 니다 습니다 십시오 세요 요 고 며 으며 면 으면 다면 지 는지 지만 게 도록 거나 려면 려고 는데 므로
    어 어서 어야 여 여야 야 기 었 았 였 겠 하 한 할 함 합 해 했 되 된 될 됨 됩 됐 인 입
"""
# Each imitates the library that FineWeb-2 used for such languages.
_AT_MARKS = {
    "chinese": _AtMarks(),  # jieba
    "japanese": _AtMarks(in_numbers=""),  # Sudachi
    "unspaced": _AtMarks(marks_begin_words=True),  # PyThaiNLP, and its like for Lao, Khmer, Burmese and Tibetan
    "korean": _AtMarks(endings=_KOREAN_ENDINGS),  # Kiwi
    "indic": _AtMarks(string.punctuation + "।॥꫰꫱ꫯ᱾᱿؉؊،؞٪٫٬٭۔", in_numbers=".,:/", repeatable=""),  # Indic NLP Library
    "vietnamese": _AtMarks(),  # pyvi, which also joins the syllables of a word
}


@functools.cache
def load_lexicon(splitter: str = ENGLISH) -> Record:
    lexicon = np.zeros(1, _LAYOUT)[0]
    lexicon["kinds"] = _english_kinds()
    if splitter in _AT_MARKS:
        entries = _cut_at_marks(lexicon, _AT_MARKS[splitter])
    elif splitter == ENGLISH:
        cases = tables.SPECIAL_CASES + tables.SPECIAL_CASES.replace("'", "’")
        entries = _entries(case.split("·") for case in cases.split())
    else:
        differences = _spacy_splitters()[splitter]
        _flip_kinds(lexicon["kinds"], differences["flipped"])
        entries = _entries(map(str.split, differences["special_cases"]))
    for key, entry in zip(hashes_of(list(entries)).tolist(), entries.values(), strict=True):
        slot = key >> (64 - _SLOT_BITS)
        while lexicon["entries"][slot]:
            slot = (slot + 1) % _SLOTS
        lexicon["keys"][slot], lexicon["entries"][slot] = key, entry
        lexicon["sieve"][key >> 51] |= 1 << (key >> 48 & 7)
    return lexicon


@functools.cache
def _english_kinds() -> np.ndarray:
    kinds = np.zeros(LAST_CODE + 1, np.int32)
    for kind, ranges in _RANGES.items():
        for span in ranges.split():
            first, _, last = span.partition("-")
            kinds[int(first, 16) : int(last or first, 16) + 1] |= kind
    for kind, characters in _CHARACTERS.items():
        kinds[_codes(characters)] |= kind
    return kinds ^ (NOT_PUNCTUATION | NOT_SYMBOL)


def _codes(characters: str) -> list[int]:
    return list(map(ord, characters))


@functools.cache
def _spacy_splitters() -> Any:
    return json.loads(gzip.decompress((files(str(__package__)) / "splitters.json.gz").read_bytes()))["splitters"]


def _flip_kinds(kinds: np.ndarray, flipped: dict[str, str]) -> None:
    for name, characters in flipped.items():
        kinds[_codes(characters)] ^= _FLIPPED[name]
    kinds[kinds & (OPERATOR | SEPARATOR | ELISION) != 0] |= INFIX


def _cut_at_marks(lexicon: Record, splitter: _AtMarks) -> dict[str, int]:
    """Turn a copy of the English lexicon into this splitter's, and return its entries."""
    kinds, real = lexicon["kinds"], NOT_PUNCTUATION | NOT_SYMBOL
    is_mark = (kinds & (real | ICON | PREFIX) != real) & (kinds & (DIVIDER | DECIMAL) == 0)
    kinds[_codes(splitter.marks) or is_mark] |= MARK
    kinds[_codes(splitter.in_numbers)] |= IN_NUMBER
    kinds[_codes(splitter.repeatable)] |= REPEATABLE
    lexicon["cuts_at_marks"], lexicon["has_endings"] = True, bool(splitter.endings)
    lexicon["marks_begin_words"] = splitter.marks_begin_words
    return dict.fromkeys(splitter.endings.split(), ENDING)


def _entries(special_cases: Iterable[list[str]]) -> dict[str, int]:
    entries = dict.fromkeys(tables.UNITS.split(), UNIT)
    for words in special_cases:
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
