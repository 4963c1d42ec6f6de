"""A parsed value takes some 100 bytes, however short its text, so a record's values are limited as its bytes are."""

from beam_tok.sources.formats.base import BadRecord, Request

BYTES_FOR_A_VALUE = 64  # of max_record_size
FEWEST_REFUSED = 4_000_000  # what the default max_record_size allows; a lower one allows no less
_PIECE = 1 << 18


def most_values(request: Request) -> int:
    return max(FEWEST_REFUSED, request.max_record_size // BYTES_FOR_A_VALUE)


def too_many_values(request: Request) -> BadRecord:
    return BadRecord(
        "too_large",
        f"holds a record of more than {most_values(request):,} values. If it is many documents, write one a line. "
        f"If it is one, remove the fields that you don't need, or raise max_record_size by {BYTES_FOR_A_VALUE} bytes "
        "for each further value.",
    )


def count_unquoted(content: bytes, marks: bytes, most: int, *, starts_quoted: bool = False) -> int:
    """How often the marks stand outside double quotes. It stops counting past `most`."""
    count, is_quoted = 0, starts_quoted
    for start in range(0, len(content), _PIECE):
        parts = content[start : start + _PIECE].split(b'"')
        unquoted = b"".join(parts[is_quoted::2])
        count += len(unquoted) - len(unquoted.translate(None, marks))
        is_quoted ^= len(parts) % 2 == 0
        if count > most:
            break
    return count


def is_dense_json(content: bytes, request: Request) -> bool:
    most = most_values(request)
    return count_unquoted(content.replace(rb"\\", b"").replace(rb"\"", b""), b",:[{", most) > most
