"""Rewriting text line by line for the `c4` step, and finding the phrases that it looks for."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Mask
from beam_tok.curation.columns import Bytes, Offsets, from_utf8
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import (
    DECIMAL,
    NOT_LATIN,
    TERMINAL,
    UNMARKED_END,
    first_kind,
    last_kind,
    load_lexicon,
)
from beam_tok.curation.kernels.lines import copy, skip_spaces, trim, unicode_line
from beam_tok.curation.kernels.scanning import (
    LF,
    Record,
    byte_at,
    bytes_at,
    code_at,
    count_characters,
    entry_point,
    find,
    holds,
    last_character,
    next_character,
    packed,
    padded_utf8,
    signed,
)
from beam_tok.curation.kernels.segmenter import is_written_in, with_spaces
from beam_tok.curation.kernels.word_boundaries import chunk_end
from beam_tok.curation.kernels.words import count_inner_sentences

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


@helper
def _slot(piece: int) -> int:
    """Hash four bytes to a slot of `by_piece`, ignoring case."""
    return (piece | 0x20202020) * 0x3779B97F >> 24 & _SLOTS - 1


@helper
def phrases_in(data: Bytes, start: int, end: int, phrases: Record) -> int:
    """Return a bit for each phrase that the span contains, ignoring case.

    No phrase is shorter than ten bytes, so each occurrence covers the four bytes at some multiple of seven. Only those
    bytes are looked up.
    """
    found = 0
    for at in range(start, end - _PIECE + 1, _STRIDE):
        likely = phrases.by_piece[_slot(signed(bytes_at(data, at, _PIECE)))]
        if likely:
            found |= _starting_in(data, max(start, at - _STRIDE + 1), at, end, phrases, likely)
    return found


@helper
def _starting_in(data: Bytes, first: int, last: int, end: int, phrases: Record, likely: int) -> int:
    found = 0
    for number in range(_COUNT):
        if likely >> number & 1:
            for at in range(first, min(last, end - phrases.sizes[number]) + 1):
                found |= _stands_at(data, at, phrases, number) << number
    return found


@helper
def _stands_at(data: Bytes, at: int, phrases: Record, number: int) -> bool:
    for n in range(phrases.sizes[number]):
        byte = byte_at(data, at + n)
        if (byte + 32 if _A <= byte <= _Z else byte) != phrases.letters[number, n]:
            return False
    return True


# The verdicts on a line: it is removed, or its whole document is dropped, or it is kept.
REMOVALS = "too_long_word", "no_terminal_punc", "too_few_words", "javascript", "policy"
DROPS = "lorem_ipsum", "curly_bracket"
_LONG_WORD, _NO_TERMINAL, _FEW_WORDS, _JAVASCRIPT, _POLICY, _LOREM_IPSUM, _CURLY_BRACKET, _KEPT = range(8)

_OPEN, _CLOSE, _CURLY, _DOT, _QUESTION_MARK, _EXCLAMATION_MARK, _QUOTE, _APOSTROPHE = b"[]{.?!\"'"
_QUOTES = tuple(map(ord, "”’“»」』"))  # those that close a quotation in some language
_DOTS, _EDIT, _CITATION, _NEEDED = map(packed, ("...", "edit]", "citation", " needed]"))


class LineRules(NamedTuple):
    max_word_length: int
    remove_citations: bool
    terminal_mark: bool
    min_line_words: int
    lorem_ipsum: bool
    javascript: bool
    curly_bracket: bool
    policy: bool
    min_sentences: int


class Cleaned(NamedTuple):
    texts: pa.Array
    # By rule, how many lines of each document broke it; reading ends at the first of `DROPS`.
    lines: dict[str, np.ndarray]
    sentences: np.ndarray  # in the kept lines; counting may end at `min_sentences`


def clean(texts: pa.Array, rules: LineRules) -> Cleaned:
    """Remove the lines that break C4's rules from each text, and count them.

    The words and sentence marks of other scripts count only in texts that are written in one, so that a few quoted
    words change nothing in an English text.
    """
    data, offsets = padded_utf8(texts)
    spaced, is_foreign = padded_utf8(with_spaces(texts)), is_written_in(texts, NOT_LATIN)
    out = np.empty(offsets[-1] - offsets[0] + 8, np.uint8)
    written = out.view()
    written.flags.writeable = False  # the same type as `data`, so that no function is compiled twice
    ends, verdicts = np.zeros(len(offsets), np.int64), np.zeros((len(texts), _KEPT + 1), np.int64)
    _clean(data, offsets, *spaced, is_foreign, rules, load_lexicon(), load_phrases(), out, written, ends, verdicts)
    cleaned, (*broken, sentences) = from_utf8(out[: ends[-1]], ends), verdicts.T
    # Each kept line counts as a sentence, so only texts with few lines need their sentences counted.
    few = sentences < rules.min_sentences
    sentences[few & ~is_foreign] += count_inner_sentences(cleaned.filter(few & ~is_foreign))
    if (few & is_foreign).any():
        sentences[few & is_foreign] += count_inner_sentences(_with_full_stops(cleaned.filter(few & is_foreign)))
    return Cleaned(cleaned, dict(zip(REMOVALS + DROPS, broken, strict=True)), sentences)


def _with_full_stops(texts: pa.Array) -> pa.Array:
    """Put a full stop where a sentence of another script ends. Thai and Lao end theirs with a space."""
    kinds = load_lexicon()["kinds"]
    marks = "".join(chr(code) for code in np.flatnonzero(kinds & TERMINAL) if code > 127)
    texts = pc.replace_substring_regex(texts, f"[{marks}\u0f0d-\u0f11]", " . ")
    return pc.replace_substring_regex(texts, "([\u0e01-\u0edf]) +([\u0e01-\u0edf])", r"\1 . \2")


@entry_point
def _clean(
    data: Bytes,
    offsets: Offsets,
    spaced: Bytes,  # the same lines, with spaces between their words
    spaced_offsets: Offsets,
    is_foreign: Mask,
    rules: LineRules,
    lexicon: Record,
    phrases: Record,
    out: Bytes,
    written: Bytes,
    ends: Offsets,
    verdicts: np.ndarray,
) -> None:
    """Write the kept lines to `out`. Each line is written before it is judged, and overwritten if it is removed."""
    for n in range(len(verdicts)):
        at, end, to = offsets[n], offsets[n + 1], ends[n]
        spaced_at, spaced_end = spaced_offsets[n], spaced_offsets[n + 1]
        while at < end:
            stop, following = unicode_line(data, at, end, lexicon)
            start, stop = trim(data, at, stop, lexicon)
            words, first, last = data, start, stop
            if is_foreign[n]:
                line_end, spaced_following = unicode_line(spaced, spaced_at, spaced_end, lexicon)
                words, (first, last) = spaced, trim(spaced, spaced_at, line_end, lexicon)
                spaced_at = spaced_following
            line_end = _write_line(data, start, stop, rules.remove_citations, lexicon, out, to)
            if _has_long_word(words, first, last, rules.max_word_length, lexicon):
                verdict = _LONG_WORD
            elif rules.terminal_mark and not _ends_well(written, to, line_end, is_foreign[n], lexicon):
                verdict = _NO_TERMINAL
            elif not _has_words(words, first, last, rules.min_line_words, lexicon):
                verdict = _FEW_WORDS
            else:
                verdict = _verdict_by_content(written, to, line_end, rules, phrases)
            verdicts[n, verdict] += 1
            if verdict == _KEPT:
                out[line_end], to = LF, line_end + 1
            at = end if verdict in (_LOREM_IPSUM, _CURLY_BRACKET) else following
        first, last = trim(written, ends[n], to, lexicon)
        ends[n + 1] = last if first == ends[n] else copy(written, first, last, out, ends[n])


@helper
def _write_line(data: Bytes, at: int, end: int, remove_citations: bool, lexicon: Record, out: Bytes, to: int) -> int:
    start = at
    while remove_citations and at < end:
        bracket = find(data, at, end, _OPEN)
        at = _citation_end(data, bracket + 1, end, lexicon)
        if at > bracket + 1:
            to, start = copy(data, start, bracket, out, to), at
    return copy(data, start, end, out, to)


@helper
def _citation_end(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Return the end of the citation whose opening bracket is just before `start`, or `start` if it is no citation."""
    if holds(data, start, end, _EDIT, 5):
        return start + 5
    if holds(data, start, end, _CITATION, 8) and holds(data, start + 8, end, _NEEDED, 8):
        return start + 16
    at = start
    while first_kind(data, at, end, lexicon) & DECIMAL:
        at = next_character(data, at)
    return at + 1 if at < end and byte_at(data, at) == _CLOSE else start


@helper
def _has_long_word(data: Bytes, at: int, end: int, longest: int, lexicon: Record) -> bool:
    """Return whether a line has an overlong word. Here and in `_has_words`, only whitespace separates words."""
    while end - at > longest:
        stop = chunk_end(data, at, end, lexicon)
        if stop - at > longest and count_characters(data, at, stop) > longest:
            return True
        at = skip_spaces(data, stop, end, lexicon)
    return False


@helper
def _has_words(data: Bytes, at: int, end: int, wanted: int, lexicon: Record) -> bool:
    while at < end and wanted:
        at, wanted = skip_spaces(data, chunk_end(data, at, end, lexicon), end, lexicon), wanted - 1
    return not wanted


@helper
def _ends_well(data: Bytes, start: int, end: int, is_foreign: bool, lexicon: Record) -> bool:
    last = byte_at(data, end - 1) if start < end else 0
    if last == _DOT:
        return not holds(data, max(start, end - 3), end, _DOTS, 3)
    if is_foreign and last > 127:
        kind = last_kind(data, start, end, lexicon)
        return kind & (TERMINAL | UNMARKED_END) != 0 or code_at(data, last_character(data, start, end)) in _QUOTES
    return last in (_QUESTION_MARK, _EXCLAMATION_MARK, _QUOTE, _APOSTROPHE)


@helper
def _verdict_by_content(data: Bytes, start: int, end: int, rules: LineRules, phrases: Record) -> int:
    found = phrases_in(data, start, end, phrases)
    if rules.lorem_ipsum and found & LOREM_IPSUM:
        return _LOREM_IPSUM
    if rules.javascript and found & JAVASCRIPT:
        return _JAVASCRIPT
    if rules.curly_bracket and find(data, start, end, _CURLY) < end:
        return _CURLY_BRACKET
    return _POLICY if rules.policy and found & POLICY else _KEPT
