"""Reading plain text, in which a document is a file, a line, a paragraph or the text between separators.

Every kind of line end becomes a newline.
"""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO

from beam_tok.sources.formats.base import FileTooLarge, Format, Record, Request, invalid_text, read_lines, split_line
from beam_tok.sources.streams import read_up_to

_CHUNK = 1 << 18
_HEAD_FOR_ADVICE = 1 << 20
_LINE_END = rb"(?:\r\n?+|\n(?<!\r\n))"


def _pattern(separator: str) -> re.Pattern[bytes]:
    """Return a pattern for the separator, in which a line end matches any kind of line end."""
    return re.compile(_LINE_END.join(map(re.escape, re.split(rb"\r\n?|\n", separator.encode()))))


def _is_unambiguous(match: re.Match[bytes], reach: int) -> bool:
    """Return whether no earlier match overlaps this one, as can happen in a row of dashes.

    A search then finds this match wherever it starts, so two spans agree on it as their boundary.
    """
    before = (match.re.match(match.string, at) for at in range(match.start() - 1, max(match.start() - reach, -1), -1))
    return not any(other and other.end() > match.start() for other in before)


def read_pieces(
    stream: IO[bytes], separator: str, start: int, end: int | None, limit: int
) -> Iterator[tuple[int, bytes | None]]:
    """Split a byte range at a separator as `str.split` would, with one piece in memory at a time.

    Yield the offset and bytes of each piece; a piece of over `limit` bytes is None. A range owns the text from the
    first unambiguous separator at or after its start to the first one at or after its end.
    """
    pattern, stop = _pattern(separator), math.inf if end is None else end
    reach = 2 * len(separator.encode()) + 1  # more than the longest match
    buffer, base = bytearray(), max(start - reach, 0)  # all positions are file offsets; base is the buffer's
    if base:
        stream.seek(base)
    searched, owns, has_more = base, not start, True
    piece = None if start else 0  # the start of the piece that is being collected
    while has_more:
        chunk = stream.read(_CHUNK)
        buffer += chunk
        has_more = bool(chunk)
        settled = base + len(buffer) - (reach if has_more else 0)  # a later match may continue past the buffer
        while (match := pattern.search(buffer, searched - base)) and (at := base + match.start()) < settled:
            if piece is not None:
                yield piece, bytes(buffer[piece - base : at - base]) if at - piece <= limit else None
            if at >= stop and (not owns or _is_unambiguous(match, reach)):
                return
            owns = owns or (at >= start and _is_unambiguous(match, reach))
            searched = base + match.end()
            piece = searched if owns else None
        searched = max(searched, settled)
        if not owns and searched >= stop:
            return
        if piece is not None and settled - piece > limit:
            yield piece, None
            piece = None
        passed = max((searched if piece is None else piece) - reach - base, 0)
        del buffer[:passed]
        base += passed
    if piece is not None:
        yield piece, bytes(buffer[piece - base :])


def _record(position: int, content: bytes, request: Request) -> Record:
    try:
        return position, {request.source.text_field[0]: content.decode()}
    except UnicodeDecodeError as error:
        return position + error.start, invalid_text(error)


def _read_file(stream: IO[bytes], request: Request) -> Iterator[Record]:
    content = read_up_to(stream, request.max_record_size)
    if len(content) > request.max_record_size:
        bad = request.too_large()
        yield 0, FileTooLarge(bad.reason, bad.problem, bytes(content[:_HEAD_FOR_ADVICE]))
        return
    try:
        text = content.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        yield error.start, invalid_text(error)
    else:
        yield 0, {"id": request.span.file.name, request.source.text_field[0]: text}


def _lines(stream: IO[bytes], request: Request, end: int | None) -> Iterator[tuple[int, int, bytes | None]]:
    """Yield the offset of each newline-ended line, and the offset and content of each line within it.

    The two offsets differ only where lines end in a carriage return alone. The first decides which span owns the line.
    """
    for offset, line in read_lines(stream, request.span.start, end, request.max_record_size):
        if line is None:
            yield offset, offset, None
            continue
        position = offset
        for content in split_line(line, keepends=False):
            yield offset, position, content
            position += len(content) + 1


def _read_lines(stream: IO[bytes], request: Request) -> Iterator[Record]:
    for _, position, line in _lines(stream, request, request.span.end):
        if line is None:
            yield position, request.too_large()
        elif line.strip():
            yield _record(position, line, request)


def _read_paragraphs(stream: IO[bytes], request: Request) -> Iterator[Record]:
    """Read paragraphs. A span owns each paragraph that follows a blank line that starts in the span."""
    end = request.span.end or math.inf
    owned = request.span.start == 0
    paragraph, start = bytearray(), 0
    for offset, position, line in _lines(stream, request, None):
        is_blank = line is not None and not line.strip()
        if is_blank and paragraph:
            yield _record(start, bytes(paragraph[:-1]), request)
            paragraph.clear()
        if offset >= end and (is_blank or not owned):
            return
        if is_blank:
            owned = True
        elif owned:
            start = start if paragraph else position
            if line is None or len(paragraph) + len(line) > request.max_record_size:
                yield start, request.too_large()
                owned = False
                paragraph.clear()
            else:
                paragraph += line + b"\n"
    if paragraph:
        yield _record(start, bytes(paragraph[:-1]), request)


def _read_separated(stream: IO[bytes], request: Request, separator: str) -> Iterator[Record]:
    """Read the text between separators, without the line ends next to a separator."""
    span, field = request.span, request.source.text_field[0]
    for offset, piece in read_pieces(stream, separator, span.start, span.end, request.max_record_size):
        if piece is None:
            yield offset, request.too_large()
            continue
        content = (piece if offset else piece.removeprefix(BOM_UTF8)).lstrip(b"\r\n")
        if not content or content.isspace():
            continue
        position = offset + len(piece) - len(content)
        try:
            text = content.rstrip(b"\r\n").decode()
        except UnicodeDecodeError as error:
            yield position + error.start, invalid_text(error)
        else:
            yield position, {field: text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text}


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    if request.source.separator:
        return _read_separated(stream, request, request.source.separator)
    readers = {"file": _read_file, "line": _read_lines, "paragraph": _read_paragraphs}
    return readers[request.source.document](stream, request)


TEXT = Format(
    "text",
    (".txt", ".text", ".md", ".rst"),
    read,
    splits=lambda source: source.document != "file" or bool(source.separator),
)
