"""What comes off the ends of a word, and what parts it in the middle, by the rules of spaCy's English tokenizer.

Each function takes a span without whitespace, and sees nothing outside it.
"""

from beam_tok.curation.columns import Bytes
from beam_tok.curation.rules.compiling import part
from beam_tok.curation.rules.lexicon import (
    ALPHA,
    DIGIT,
    ICON,
    LOWER,
    OPERATOR,
    PREFIX,
    QUOTE,
    SEPARATOR,
    SHEDS_DOT,
    SUFFIX,
    UNIT,
    UPPER,
    Record,
    entry_of,
    first_kind,
    last_kind,
)
from beam_tok.curation.rules.scanning import byte_at, code_at, holds, last_character, next_character, packed

DOT, COMMA, HYPHEN, PLUS, DOLLAR = b".,-+$"
_ZERO, _NINE, _A, _C, _F, _K, _S = b"09ACFKS"
_APOSTROPHE, _CURLY_APOSTROPHE, _ELLIPSIS, _DASH, _DEGREE = map(ord, "'’…—°")
_US_DOLLAR = packed("US$")
_LONGEST_UNIT = 10
_UPPER_CASE = ~0x20


@part
def _run_end(data: Bytes, at: int, end: int, byte: int) -> int:
    while at < end and byte_at(data, at) == byte:
        at += 1
    return at


@part
def _last_code(data: Bytes, start: int, end: int) -> int:
    return code_at(data, last_character(data, start, end)) if start < end else 0


@part
def prefix_end(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Where the span's prefix ends: at `start` if it has none. The span is not empty."""
    first, second = byte_at(data, start), byte_at(data, start + 1) if start + 1 < end else 0
    if first_kind(data, start, end, lexicon) & PREFIX or (first == PLUS and not _ZERO <= second <= _NINE):
        return next_character(data, start)
    if first == DOT and second == DOT:
        return _run_end(data, start, end, DOT)
    if second == DOLLAR and (first in (_A, _C)):
        return start + 2
    return start + 3 if holds(data, start, end, _US_DOLLAR, 3) else start


@part
def suffix_start(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Where the span's suffix starts: at `end` if it has none."""
    if start >= end:
        return end
    last = last_character(data, start, end)
    code, before = code_at(data, last), _last_code(data, start, last)
    if code == DOT:
        return _dots_start(data, start, last, lexicon)
    if lexicon.kinds[code] & SUFFIX:
        return last - 3 if code == before == _ELLIPSIS else last
    if code & _UPPER_CASE == _S and (before in (_APOSTROPHE, _CURLY_APOSTROPHE)):
        return last_character(data, start, last)
    return _unit_start(data, start, end, lexicon)


@part
def _dots_start(data: Bytes, start: int, dot: int, lexicon: Record) -> int:
    """Several final dots come off together. One stays on an initial, as in "U.S.", and comes off most else."""
    at = dot
    while at > start and byte_at(data, at - 1) == DOT:
        at -= 1
    kind = last_kind(data, start, dot, lexicon)
    if at < dot or kind & SHEDS_DOT:
        return at
    if not kind & UPPER:
        return dot + 1
    letter = last_character(data, start, dot)
    before, scale = _last_code(data, start, letter), byte_at(data, letter)
    is_temperature = before == _DEGREE and (scale in (_C, _F, _K))
    return dot if lexicon.kinds[before] & UPPER or is_temperature else dot + 1


@part
def _unit_start(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """A unit or a currency comes off a number."""
    at = end
    while at > max(start, end - _LONGEST_UNIT - 1):
        if _ZERO <= byte_at(data, at - 1) <= _NINE:
            return at if entry_of(data, at, end, lexicon) & UNIT else end
        at -= 1
    return end


@part
def infix_end(data: Bytes, start: int, at: int, end: int, lexicon: Record) -> int:
    """Where the infix that begins at `at` ends: at `at` if there is none."""
    code, stop = code_at(data, at), next_character(data, at)
    following = code_at(data, stop) if stop < end else 0
    before, kind, after = last_kind(data, start, at, lexicon), lexicon.kinds[code], lexicon.kinds[following]
    if code == following == DOT:
        return _run_end(data, at, end, DOT)
    if kind & ICON or code == _ELLIPSIS:
        return stop
    if kind & OPERATOR and before & DIGIT and (after & DIGIT or following == HYPHEN):
        return stop
    if code == DOT:
        return stop if before & (LOWER | QUOTE) and after & (UPPER | QUOTE) else at
    if code == COMMA:
        return stop if before & after & ALPHA else at
    if code == following == HYPHEN:
        stop = _run_end(data, at, min(at + 3, end), HYPHEN)
    elif code == following == _DASH:
        stop += 3
    parts = kind & SEPARATOR and before & (ALPHA | DIGIT) and first_kind(data, stop, end, lexicon) & ALPHA
    return stop if parts else at
