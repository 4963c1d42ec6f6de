"""Finding where words begin in a chunk (a run of text without whitespace), as spaCy's tokenizers do.

First, prefixes and suffixes are split off both ends. What remains is either a special case from the lexicon, or a URL
or e-mail address, which stays one word, or else it is split at its infixes. A lexicon may instead ask for a cut at
every punctuation mark.
"""

import numpy as np
from numpy import uint64

from beam_tok.curation.columns import Bytes
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import (
    ALPHA,
    DECIMAL,
    DIGIT,
    ELISION,
    ENDING,
    HOST,
    ICON,
    IN_NUMBER,
    INFIX,
    LETTER,
    LONGEST_ENTRY,
    LOWER,
    MARK,
    OPERATOR,
    PREFIX,
    QUOTE,
    REPEATABLE,
    SEPARATOR,
    SHEDS_DOT,
    SPACE,
    SPECIAL,
    SUFFIX,
    UNIT,
    UPPER,
    entry_of,
    first_kind,
    last_kind,
)
from beam_tok.curation.kernels.scanning import (
    CASE_BITS,
    HIGH_BITS,
    Record,
    block_at,
    byte_at,
    code_at,
    first_flag,
    flag_range,
    holds,
    last_character,
    next_character,
    packed,
)

DOT, COMMA, HYPHEN, PLUS, DOLLAR = b".,-+$"
_ZERO, _NINE, _A, _C, _F, _K, _S = b"09ACFKS"
_APOSTROPHE, _CURLY_APOSTROPHE, _ELLIPSIS, _DASH, _DEGREE = map(ord, "'’…—°")
_US_DOLLAR = packed("US$")
_LONGEST_UNIT = 10
_UPPER_CASE = ~0x20


@helper
def _run_end(data: Bytes, at: int, end: int, byte: int) -> int:
    while at < end and byte_at(data, at) == byte:
        at += 1
    return at


@helper
def _last_code(data: Bytes, start: int, end: int) -> int:
    return code_at(data, last_character(data, start, end)) if start < end else 0


@helper
def prefix_end(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Return where the span's prefix ends, or `start` if it has none. The span must not be empty."""
    first, second = byte_at(data, start), byte_at(data, start + 1) if start + 1 < end else 0
    if first_kind(data, start, end, lexicon) & PREFIX or (first == PLUS and not _ZERO <= second <= _NINE):
        return next_character(data, start)
    if first == DOT and second == DOT:
        return _run_end(data, start, end, DOT)
    if second == DOLLAR and (first in (_A, _C)):
        return start + 2
    return start + 3 if holds(data, start, end, _US_DOLLAR, 3) else start


@helper
def suffix_start(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Return where the span's suffix starts, or `end` if it has none."""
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


@helper
def _dots_start(data: Bytes, start: int, dot: int, lexicon: Record) -> int:
    """Return where a suffix of dots starts.

    Several final dots are one suffix. A single dot stays on an initial, as in "U.S.", and is split off most other
    words.
    """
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


@helper
def _unit_start(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    """Return where a unit or a currency starts after a number, or `end` if there is none."""
    at = end
    while at > max(start, end - _LONGEST_UNIT - 1):
        if _ZERO <= byte_at(data, at - 1) <= _NINE:
            return at if entry_of(data, at, end, lexicon) & UNIT else end
        at -= 1
    return end


@helper
def infix_end(data: Bytes, start: int, at: int, end: int, lexicon: Record) -> int:
    """Return the end of the infix that begins at `at`, or `at` if none begins there."""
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
    separates = (
        kind & (SEPARATOR | ELISION) and before & (ALPHA | DIGIT) and first_kind(data, stop, end, lexicon) & ALPHA
    )
    return stop if separates else at


_DOT, _HYPHEN, _UNDERSCORE, _PLUS, _COLON, _SLASH, _QUESTION_MARK, _HASH, _AT = b".-_+:/?#@"
_AFTER_SCHEME = packed("://")
_LONGEST_LABEL = 64


@helper
def is_url(data: Bytes, start: int, end: int, lexicon: Record) -> bool:
    """Return whether the span has the form [scheme://][user@]host[:port][/path]."""
    after_scheme = _scheme_end(data, start, end, lexicon)
    for at in range(start, end):
        may_begin = at in (start, after_scheme) or (at > start + 1 and byte_at(data, at - 1) == _AT)
        if may_begin and _is_location(data, at, end, lexicon):
            return True
    return False


@helper
def _scheme_end(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    at = start
    while at < end:
        byte = byte_at(data, at)
        is_mark = byte in (_DOT, _HYPHEN, _UNDERSCORE, _PLUS)
        if not (is_mark or first_kind(data, at, end, lexicon) & (LETTER | DECIMAL)):
            break
        at = next_character(data, at)
    return at + 3 if at - start >= 2 and holds(data, at, end, _AFTER_SCHEME, 3) else start


@helper
def _label(data: Bytes, at: int, end: int, lexicon: Record) -> tuple[int, int, int]:
    """Read one label of a host name.

    Return its end, its length (0 if invalid), and the kind bits of all its characters.
    """
    length, shared, last = 0, -1, 0
    while at < end:
        kind, byte = first_kind(data, at, end, lexicon), byte_at(data, at)
        if not (kind & HOST or (length and (byte in (_HYPHEN, _UNDERSCORE)))):
            break
        at, length, shared, last = next_character(data, at), length + 1, shared & kind, kind
    return at, length if last & HOST and length <= _LONGEST_LABEL else 0, shared


@helper
def _is_location(data: Bytes, at: int, end: int, lexicon: Record) -> bool:
    """Return whether host[:port][/path] starts here. A host is four numbers, or a name that ends in lower case."""
    labels = numbers = 0
    while True:
        at, length, shared = _label(data, at, end, lexicon)
        if not length:
            return False
        labels += 1
        numbers += shared & DECIMAL != 0 and length <= 3
        if at >= end or byte_at(data, at) != _DOT:
            is_name = labels > 1 and length > 1 and shared & LOWER != 0
            return (is_name or labels == numbers == 4) and _is_port_and_path(data, at, end, lexicon)
        at += 1


@helper
def _is_port_and_path(data: Bytes, at: int, end: int, lexicon: Record) -> bool:
    if at < end and byte_at(data, at) == _COLON:
        at, length, shared = _label(data, at + 1, end, lexicon)
        if not (2 <= length <= 5 and shared & DECIMAL):
            return False
    mark = byte_at(data, at) if at < end else _SLASH
    return mark in (_SLASH, _QUESTION_MARK, _HASH)


LONGEST_CHUNK = 2**18  # in bytes; a longer chunk is one word, which bounds the memory for marks and words
MARKS = np.dtype([("origin", "i8"), ("flags", "u1", LONGEST_CHUNK + 16)])
_LOWER_A, _LOWER_Z, _FIRST_VISIBLE = b"az!"


@helper
def letters_end(data: Bytes, at: int, end: int) -> int:
    """Return where a run of ASCII letters ends."""
    while at < end:
        others = flag_range(block_at(data, at) | CASE_BITS, _LOWER_A, _LOWER_Z) ^ HIGH_BITS
        if others:
            return min(at + first_flag(others), end)
        at += 8
    return end


@helper
def chunk_end(data: Bytes, at: int, end: int, lexicon: Record) -> int:
    """Return the offset of the next whitespace character, or `end` if there is none."""
    while at < end:
        visible = first_flag(flag_range(block_at(data, at), _FIRST_VISIBLE, 127) ^ HIGH_BITS)
        at += visible
        if visible < 8 and at < end:
            if first_kind(data, at, end, lexicon) & SPACE:
                return at
            at = next_character(data, at)
    return end


@helper
def _mark(marks: Record, at: int, begins_word: bool) -> None:
    marks.flags[uint64(at - marks.origin)] = begins_word


@helper
def is_marked(marks: Record, at: int) -> bool:
    return marks.flags[uint64(at - marks.origin)] != 0


@helper
def mark_chunk(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    """Record in `marks` each offset in the chunk at which a word begins."""
    marks.origin = start
    at = start
    while at < end:
        for n in range(16):  # the compiler turns this loop into one store
            _mark(marks, at + n, False)
        at += 16
    _mark(marks, end, True)
    if lexicon.cuts_at_marks:
        _cut_at_marks(data, start, end, lexicon, marks)
        return
    first, last, entry = _peel(data, start, end, lexicon, marks)
    if entry & SPECIAL:
        _mark_special(marks, first, last, entry)
    is_cut = not entry & SPECIAL and _mark_infixes(data, first, last, lexicon, marks)
    if is_cut or first - start + end - last > 1:
        _rejoin_specials(data, start, end, lexicon, marks)


@helper
def _cut_at_marks(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    at, before = start, 0
    while at < end:
        kind, following = first_kind(data, at, end, lexicon), next_character(data, at)
        is_in_number = kind & IN_NUMBER and before & DIGIT and first_kind(data, following, end, lexicon) & DIGIT
        if kind & MARK and not is_in_number:
            _mark(marks, at, True)
            if lexicon.marks_begin_words:
                return
            if kind & REPEATABLE:
                following = _run_end(data, at, end, byte_at(data, at))
            _mark(marks, following, True)
            _mark_endings(data, start, at, lexicon, marks)
            start = following
        at, before = following, kind
    _mark_endings(data, start, end, lexicon, marks)


_SYLLABLE, _LONGEST_ENDING, _MOST_ENDINGS = 3, 9, 3  # a Korean syllable has three bytes


@helper
def _mark_endings(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    """Split a few of the lexicon's endings off a word, taking the longest one each time."""
    for _ in range(_MOST_ENDINGS * lexicon.has_endings):
        at = end - _LONGEST_ENDING
        while at < end and (at <= start or not entry_of(data, at, end, lexicon) & ENDING):
            at += _SYLLABLE
        if at == end:
            return
        _mark(marks, at, True)
        end = at


@helper
def _peel(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> tuple[int, int, int]:
    """Split affixes off both ends, stopping at a special case. Return the remaining span and its lexicon entry."""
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


@helper
def _mark_special(marks: Record, start: int, end: int, entry: int) -> None:
    for at in range(start + 1, end):
        _mark(marks, at, entry >> (at - start) & 1 != 0)


@helper
def _mark_infixes(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> bool:
    """Mark the infixes of a span that is not a URL, and return whether there were any."""
    at, is_cut = letters_end(data, start, end), False
    while at < end:
        stop = infix_end(data, start, at, end, lexicon) if first_kind(data, at, end, lexicon) & INFIX else at
        if stop == at:
            at = letters_end(data, next_character(data, at), end)
            continue
        if not is_cut and is_url(data, start, end, lexicon):
            break
        if not first_kind(data, at, end, lexicon) & ELISION:
            _mark(marks, at, True)
        _mark(marks, stop, True)
        at, is_cut = stop, True
    return is_cut


@helper
def _rejoin_specials(data: Bytes, start: int, end: int, lexicon: Record, marks: Record) -> None:
    """Rejoin special cases that were split inside a chunk, such as the ":)" of "thanks:)". The longest one wins."""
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
