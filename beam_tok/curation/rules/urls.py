"""Recognizing URLs and e-mail addresses, which stay one word: [scheme://][user@]host[:port][/path]."""

from beam_tok.curation.columns import Bytes
from beam_tok.curation.rules.compiling import part
from beam_tok.curation.rules.lexicon import DECIMAL, HOST, LETTER, LOWER, first_kind
from beam_tok.curation.rules.scanning import Record, byte_at, holds, next_character, packed

_DOT, _HYPHEN, _UNDERSCORE, _PLUS, _COLON, _SLASH, _QUESTION_MARK, _HASH, _AT = b".-_+:/?#@"
_AFTER_SCHEME = packed("://")
_LONGEST_LABEL = 64


@part
def is_url(data: Bytes, start: int, end: int, lexicon: Record) -> bool:
    after_scheme = _scheme_end(data, start, end, lexicon)
    for at in range(start, end):
        may_begin = at in (start, after_scheme) or (at > start + 1 and byte_at(data, at - 1) == _AT)
        if may_begin and _is_location(data, at, end, lexicon):
            return True
    return False


@part
def _scheme_end(data: Bytes, start: int, end: int, lexicon: Record) -> int:
    at = start
    while at < end:
        byte = byte_at(data, at)
        is_mark = byte in (_DOT, _HYPHEN, _UNDERSCORE, _PLUS)
        if not (is_mark or first_kind(data, at, end, lexicon) & (LETTER | DECIMAL)):
            break
        at = next_character(data, at)
    return at + 3 if at - start >= 2 and holds(data, at, end, _AFTER_SCHEME, 3) else start


@part
def _label(data: Bytes, at: int, end: int, lexicon: Record) -> tuple[int, int, int]:
    """Where a label of a host's name ends, its length (0 if it is no label), and the kind that all of it has."""
    length, shared, last = 0, -1, 0
    while at < end:
        kind, byte = first_kind(data, at, end, lexicon), byte_at(data, at)
        if not (kind & HOST or (length and (byte in (_HYPHEN, _UNDERSCORE)))):
            break
        at, length, shared, last = next_character(data, at), length + 1, shared & kind, kind
    return at, length if last & HOST and length <= _LONGEST_LABEL else 0, shared


@part
def _is_location(data: Bytes, at: int, end: int, lexicon: Record) -> bool:
    """A host is a name that ends in lower case, or four numbers."""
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


@part
def _is_port_and_path(data: Bytes, at: int, end: int, lexicon: Record) -> bool:
    if at < end and byte_at(data, at) == _COLON:
        at, length, shared = _label(data, at + 1, end, lexicon)
        if not (2 <= length <= 5 and shared & DECIMAL):
            return False
    mark = byte_at(data, at) if at < end else _SLASH
    return mark in (_SLASH, _QUESTION_MARK, _HASH)
