"""Finding what has the form of an address in UTF-8 text. `addresses` says which of these are something else."""

import numpy as np
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.compiled import kernel

Table = NDArray[np.uint32]  # what a kind looks up: a trie of top-level domains, or ranges that aren't public
Spans = NDArray[np.int64]  # rows of a text's number, a start and an end

# Each kind goes by the character at which it is noticed.
EMAIL, IPV4, IPV6 = AT, DOT, COLON = b"@.:"
OPEN, CLOSE = 0xF7, 0xFF  # no UTF-8 text has them
BEFORE, AFTER = 60, 24

_DIGIT, _HEX, _LOWER, _UPPER, _WORD, _LABEL, _MAILBOX = (1 << bit for bit in range(7))
_BACKSLASH = ord("\\")
_LONGEST_EMAIL = 254
_STRIDE = 32


def _classes() -> Bytes:
    digits, lower = b"0123456789", b"abcdefghijklmnopqrstuvwxyz"
    word = digits + lower + lower.upper()
    members = digits, digits + b"abcdefABCDEF", lower, lower.upper(), word, word + b"-", word + b"._%+-"
    return np.array([sum(1 << bit for bit, own in enumerate(members) if byte in own) for byte in range(256)], np.uint8)


_CLASSES = _classes()


@kernel
def _byte(text: Bytes, at: int) -> int:
    return int(np.int64(text[at])) if 0 <= at < len(text) else 0


@kernel
def _class(text: Bytes, at: int) -> int:
    """Accented Latin, Greek and Cyrillic letters count as letters. Scripts without spaces must not."""
    byte = _byte(text, at)
    lead = _byte(text, at - 1) if 0x80 <= byte < 0xC0 else byte
    return _WORD | _LABEL | _MAILBOX if 0xC3 <= lead <= 0xD3 else int(np.int64(_CLASSES[byte]))


@kernel
def _follows_escape(text: Bytes, at: int) -> bool:
    """In code, the n of \\n is no part of what follows it."""
    return _byte(text, at - 2) == _BACKSLASH and _byte(text, at - 1) in (ord("n"), ord("r"), ord("t"))


@kernel
def _starts_word(text: Bytes, at: int) -> bool:
    return not _class(text, at - 1) & _WORD or _follows_escape(text, at)


@kernel
def _is_public(first_bits: int, reserved: Table) -> bool:
    is_public = True
    for row in range(len(reserved)):
        is_public &= not reserved[row, 0] <= first_bits <= reserved[row, 1]
    return is_public


@kernel
def _mailbox_start(text: Bytes, at: int, floor: int) -> int:
    start = at
    while start > floor and not _follows_escape(text, start):
        byte = _byte(text, start - 1)
        in_name = byte == ord("'") and _byte(text, start - 2) | 0x20 in (ord("o"), ord("d"))  # O'Brien, but no quote
        if not (_class(text, start - 1) & _MAILBOX or (in_name and _starts_word(text, start - 2))):
            break
        if byte == DOT and _byte(text, start - 2) == DOT:
            break
        start -= 1
    while start < at and not _class(text, start) & _WORD:
        start += 1
    return start


@kernel
def _list_start(text: Bytes, at: int, floor: int) -> int:
    """Papers write {ann, bo}@firm.edu, in LaTeX with backslashes. A single name in braces is a template's field."""
    start, names, floor = at - 1 - (_byte(text, at - 2) == _BACKSLASH), 0, max(floor, at - _LONGEST_EMAIL)
    is_parted = True
    while start > floor:
        start -= 1
        byte = _byte(text, start)
        if byte == ord("{") and names > 1:
            return start - (start > floor and _byte(text, start - 1) == _BACKSLASH)
        if _class(text, start) & _MAILBOX:
            names, is_parted = names + is_parted, False
        elif byte in (ord(","), ord(";"), ord("|")):
            is_parted = True
        elif byte not in (ord(" "), ord("\r"), ord("\n")):
            break
    return at


@kernel
def _top_level_end(text: Bytes, at: int, trie: Table) -> int:
    """Where a top-level domain that starts here ends, or 0. Scraped text often runs on, as in .comPhone."""
    node = 1
    while node and _byte(text, at):
        node = trie[node, text[at]]
        at += 1
        runs_on = _class(text, at - 1) & _LOWER and _class(text, at) & _UPPER
        if trie[node, 0] and (runs_on or not _class(text, at) & _WORD):
            return at
    return 0


@kernel
def _domain_end(text: Bytes, at: int, trie: Table) -> int:
    """The end of the longest domain that starts here, or 0."""
    end = 0
    while _class(text, at) & _WORD:
        while _class(text, at) & _LABEL:
            if end == at and not (_byte(text, at) == ord("-") and _class(text, at + 1) & _WORD):
                return end
            at += 1
        starts_sentence = end == at and _class(text, at + 1) & _UPPER and _class(text, at + 2) & _LOWER
        if _byte(text, at) != DOT or starts_sentence:
            break
        at += 1
        end = max(end, _top_level_end(text, at, trie))
    return end


@kernel
def _email(text: Bytes, at: int, floor: int, trie: Table) -> tuple[int, int]:
    end = _domain_end(text, at + 1, trie)
    if not end:
        return 0, 0
    start = _list_start(text, at, floor) if _byte(text, at - 1) == ord("}") else _mailbox_start(text, at, floor)
    return (start, end) if start < at and end - start <= _LONGEST_EMAIL else (0, 0)


@kernel
def _dotted_quad(text: Bytes, at: int) -> tuple[int, int]:
    """The end and the value of four numbers up to 255 without leading zeros, or zeros."""
    address = 0
    for part in range(4):
        start, number = at, 0
        while _class(text, at) & _DIGIT and number <= 255:
            number, at = number * 10 + _byte(text, at) - ord("0"), at + 1
        is_padded = at > start + 1 and _byte(text, start) == ord("0")
        if at == start or number > 255 or is_padded or (part < 3 and _byte(text, at) != DOT):
            return 0, 0
        address, at = address << 8 | number, at + 1
    return at - 1, address


@kernel
def _ipv4(text: Bytes, dot: int, reserved: Table) -> tuple[int, int]:
    start = dot
    while _class(text, start - 1) & _DIGIT:
        start -= 1
    if start == dot or not _starts_word(text, start):
        return 0, 0
    end, address = _dotted_quad(text, start)
    follows_number = _byte(text, start - 1) == DOT and _class(text, start - 2) & _DIGIT
    goes_on = _class(text, end) & _WORD or (_byte(text, end) == DOT and _class(text, end + 1) & _DIGIT)
    return (start, end) if end and not follows_number and not goes_on and _is_public(address, reserved) else (0, 0)


@kernel
def _group(text: Bytes, start: int) -> tuple[int, int]:
    """The end and the value of a word of one to four hex digits, or zeros."""
    at, value = start, 0
    while _class(text, at) & _HEX and at < start + 4:
        value, at = value << 4 | (_byte(text, at) & 15) + (0 if _class(text, at) & _DIGIT else 9), at + 1
    return (at, value) if at > start and not _class(text, at) & _WORD else (0, 0)


@kernel
def _ipv6_end(text: Bytes, end: int) -> int:
    """Where the address whose first group ends here ends, or 0."""
    groups, is_shortened = 1, False
    while groups + is_shortened < 8 and _byte(text, end) == COLON:
        start = end + 1
        if _byte(text, start) == COLON and not is_shortened:
            is_shortened = True
            start = end = end + 2
        quad_end, group_end = _dotted_quad(text, start)[0], _group(text, start)[0]
        if quad_end:
            groups, end = groups + 2, quad_end
            break
        if not group_end:
            break
        groups, end = groups + 1, group_end
    return end if (groups < 8 if is_shortened else groups == 8) and not _class(text, end) & _WORD else 0


@kernel
def _ipv6(text: Bytes, colon: int, floor: int, reserved: Table) -> tuple[int, int]:
    """Every public address starts with a group of four digits."""
    start = colon - 4
    first_end, first = _group(text, start)
    if start < floor or first_end != colon or not _starts_word(text, start):
        return 0, 0
    end = _ipv6_end(text, colon)
    return (start, end) if end and _is_public(first << 16 | _group(text, colon + 1)[1], reserved) else (0, 0)


@kernel
def _next(text: Bytes, at: int, byte: int) -> int:
    """Where the byte next stands, or the end. Unsigned indexes let the compiler compare a stride at once."""
    while at + _STRIDE <= len(text):
        is_here = False
        for n in range(_STRIDE):
            is_here |= text[np.uint64(at + n)] == np.uint8(byte)
        if is_here:
            break
        at += _STRIDE
    while at < len(text) and text[np.uint64(at)] != byte:
        at += 1
    return at


@kernel
def find(data: Bytes, offsets: Offsets, number: int, resume: int, kind: int, table: Table, spans: Spans) -> int:
    """Fill `spans`, going on from a place in the text with this number. Returns how many rows were filled."""
    found = 0
    for n in range(number, len(offsets) - 1):
        text, floor = data[offsets[n] : offsets[n + 1]], max(resume - offsets[n], 0)
        at = _next(text, floor, kind)
        while at < len(text):
            if kind == EMAIL:
                start, end = _email(text, at, floor, table)
            else:
                start, end = _ipv4(text, at, table) if kind == IPV4 else _ipv6(text, at, floor, table)
            if end:
                spans[found, 0], spans[found, 1], spans[found, 2] = n, offsets[n] + start, offsets[n] + end
                found, floor = found + 1, end
                if found == len(spans):
                    return found
            at = _next(text, max(at + 1, end), kind)
    return found


@kernel
def _copy(source: Bytes, target: Bytes, at: int) -> int:
    """A slice assignment would take seconds to compile."""
    part = target[at : at + len(source)]
    for n in range(len(source)):
        part[n] = source[n]
    return at + len(source)


@kernel
def surround(data: Bytes, offsets: Offsets, spans: Spans, out: Bytes, out_offsets: Offsets) -> None:
    """Write each span between OPEN and CLOSE, amid what is before and after it in its text."""
    for row in range(len(spans)):
        n, start, end = spans[row, 0], spans[row, 1], spans[row, 2]
        opening = _copy(data[max(start - BEFORE, offsets[n]) : start], out, out_offsets[row])
        closing = _copy(data[start:end], out, opening + 1)
        out[opening], out[closing] = OPEN, CLOSE
        out_offsets[row + 1] = _copy(data[end : min(end + AFTER, offsets[n + 1])], out, closing + 1)


@kernel
def replace(data: Bytes, offsets: Offsets, spans: Spans, stand_in: Bytes, out: Bytes, out_offsets: Offsets) -> None:
    row = 0
    for n in range(len(offsets) - 1):
        at, written = offsets[n], out_offsets[n]
        while row < len(spans) and spans[row, 0] == n:
            written = _copy(stand_in, out, _copy(data[at : spans[row, 1]], out, written))
            at, row = spans[row, 2], row + 1
        out_offsets[n + 1] = _copy(data[at : offsets[n + 1]], out, written)
