"""The interface of an input format, and what formats share: reading lines, and limiting a record's values.

A format is a function from an open file to records, with a few facts about it.
"""

import functools
import io
import math
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, Protocol, Self, cast

from beam_tok.arrays import Ints
from beam_tok.block import Span
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.sources.streams import FULL_OF_NULS, is_binary


class BadRecord(Exception):
    """A record that can't be used. `reason` names the drop. `problem` follows "FILE line N" and ends with the fix."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason, self.problem = reason, problem


class BadLayout(BadRecord):
    """A bad record that probably holds or hides many good ones, so that its error doesn't suggest skipping it."""


class BadField(BadRecord):
    """A record whose text field is missing or holds no text. `setting` is the config key that names the field."""

    def __init__(self, reason: str, problem: str, field: str = "", setting: str = "") -> None:
        super().__init__(reason, problem)
        self.field, self.setting = field, setting


class FileTooLarge(BadRecord):
    """A record that starts its file and is too large. `head`, the file's first bytes, may show many documents."""

    def __init__(self, reason: str, problem: str, head: bytes = b"") -> None:
        super().__init__(reason, problem)
        self.head = head


class NoDocument(BadRecord):
    """A valid record that holds no document, such as a failed HTTP response. It is counted, but is not an error."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "holds no document.")


class BadFile(Exception):
    """A file that can't be read any further. The message follows the file's name and ends with the fix."""


class MissingField(BadFile):
    """A file's header or schema lacks a field that the config names."""


# A position (a byte offset in a text format, or else a row number) and the record at it.
Record = tuple[int, Mapping[str, Any] | BadRecord]


class Batch(Protocol):
    """Consecutive records of a file. Converting them a field at a time is much faster than a record at a time."""

    @property
    def positions(self) -> Ints: ...

    def texts(self, field: str) -> list[bytes] | None:
        """Return the field of each record as UTF-8.

        Return None unless every record is valid and holds a string under exactly that name.
        """

    def values(self, field: str) -> list[Any] | None:
        """Return what `lookup` gives for each record, with None for an absent field. Call `texts` first."""

    def records(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class Request:
    """What a format is asked to read, with the source's settings and limits."""

    span: Span
    source: SourceConfig
    max_record_size: int
    wanted: tuple[str, ...]  # the fields that are used; a columnar format reads only these
    required: Mapping[str, str]  # maps each field that must exist to the setting that names it
    warn: Callable[[str], None]

    def too_large(self) -> BadRecord:
        return BadRecord(
            "too_large",
            f"holds a record of more than {format_size(self.max_record_size)}. "
            "Check that this is one document; if so, raise max_record_size.",
        )


ReadBatches = Callable[[IO[bytes], Request], Iterator[Batch | Record]]


@dataclass(frozen=True)
class Format:
    """An input format. `registry` lists them all."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Request], Iterator[Record]]
    is_text: bool = True  # `read` then gets UTF-8, whatever the file's compression and encoding
    is_stream: bool = False  # not text, but it may be compressed; `read` gets the decompressed bytes
    splits: Callable[[SourceConfig], bool] = lambda source: False  # whether `read` can read a byte range of a file
    count_rows: Callable[[IO[bytes]], int] | None = None  # for a format whose metadata holds the number of rows
    read_batches: ReadBatches | None = None  # yields the same records as `read`, in batches

    @classmethod
    def of_batches(cls, name: str, suffixes: tuple[str, ...], read_batches: ReadBatches, **traits: Any) -> Self:
        """Define a format by its `read_batches` alone."""
        return cls(name, suffixes, functools.partial(_one_by_one, read_batches), read_batches=read_batches, **traits)


def _one_by_one(read_batches: ReadBatches, stream: IO[bytes], request: Request) -> Iterator[Record]:
    for item in read_batches(stream, request):
        yield from (item,) if isinstance(item, tuple) else item.records()
        del item  # a huge record must not stay in memory while the next is read


def invalid_text(error: UnicodeDecodeError) -> BadRecord:
    """Return the fault of a record that can't be decoded."""
    if is_binary(error.object):
        return BadRecord("invalid_utf8", FULL_OF_NULS)
    return BadRecord(
        "invalid_utf8",
        f"is not valid UTF-8 (byte 0x{error.object[error.start]:02x}). "
        "Convert it to UTF-8, or set encoding (such as cp1252 or utf-16) if all the source's files are alike. "
        "If it is compressed, set compression.",
    )


# Reading the lines of a byte range.

_PIECE = 4 << 20
_RUN = 1 << 17  # bytes in a batch of lines; its parsed records still fit the processor's cache
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")


def read_lines(stream: IO[bytes], start: int, end: int | None, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Yield the offset and bytes of each line that starts in the range. A line of over `limit` bytes is None."""
    stop = math.inf if end is None else end
    offset = _first_line(stream, start, stop)
    while offset < stop and (line := stream.readline(_PIECE)):
        if len(line) < _PIECE and len(line) <= limit:
            yield offset, line if offset else line.removeprefix(BOM_UTF8)
            offset += len(line)
        else:
            offset = yield from _rest_of_line(stream, line, offset, stop, limit)


def read_runs(
    stream: IO[bytes], start: int, end: int | None, limit: int
) -> Iterator[tuple[int, list[bytes] | bytes | None]]:
    """Read as `read_lines` does, but yield the complete lines that are already in the stream's buffer as lists."""
    stop = math.inf if end is None else end
    offset = _first_line(stream, start, stop)
    while offset < stop and (line := stream.readline(_PIECE)):
        offset = yield from _rest_of_line(stream, line, offset, stop, limit)
        ahead, taken = cast("io.BufferedReader", stream).peek(), 0
        while size := ahead.rfind(b"\n", taken, taken + int(min(_RUN, limit, max(stop - offset, 0)))) + 1:
            yield offset, io.BytesIO(stream.read(size - taken)).readlines()
            offset, taken = offset + size - taken, size


def _first_line(stream: IO[bytes], start: int, stop: float) -> int:
    """Move to the first line that starts at or after `start`, and return its offset."""
    if not start:
        return 0
    stream.seek(start - 1)
    return _skip_line(stream, start - 1, stop)


def _rest_of_line(
    stream: IO[bytes], line: bytes, offset: int, stop: float, limit: int
) -> Generator[tuple[int, bytes | None], None, int]:
    """Yield the whole line that starts with the bytes `line`, and return the next line's offset."""
    pieces, size = [line], len(line)
    while size <= limit and not line.endswith(b"\n") and (line := stream.readline(_PIECE)):
        pieces.append(line)
        size += len(line)
    whole = b"".join(pieces) if size <= limit else None
    del pieces
    yield offset, whole.removeprefix(BOM_UTF8) if whole and not offset else whole
    return _skip_line(stream, offset + size, stop) if whole is None and not line.endswith(b"\n") else offset + size


def split_line(line: bytes, *, keepends: bool) -> Iterable[bytes]:
    """Split a line at carriage returns too.

    A file that has no other line ends arrives as one long line, which is split lazily to save memory.
    """
    if len(line) < _PIECE or line.count(b"\r") < 2:
        return line.splitlines(keepends)
    return (match[0] if keepends else match[0].rstrip(b"\r\n") for match in _LINE.finditer(line))


def _skip_line(stream: IO[bytes], offset: int, stop: float) -> int:
    while offset < stop and (piece := stream.readline(_PIECE)):
        offset += len(piece)
        if piece.endswith(b"\n"):
            break
    return offset


def line_number(stream: IO[bytes], offset: int) -> int:
    """Return the number of the line that holds a byte. This reads the file up to there, so use it only for errors."""
    number = 1
    while offset > 0 and (piece := stream.read(min(offset, _PIECE))):
        number += piece.count(b"\n")
        offset -= len(piece)
    return number


# A parsed value takes about 100 bytes of memory however short its text is, so a record's number of values is limited as
# well as its size.

BYTES_PER_VALUE = 64  # a record may have one value for every so many bytes of max_record_size
VALUES_ALWAYS_ALLOWED = 4_000_000  # values; the default max_record_size allows this many, and so does a lower one
_COUNT_PIECE = 1 << 18


def most_values(request: Request) -> int:
    """Return how many values a record may have."""
    return max(VALUES_ALWAYS_ALLOWED, request.max_record_size // BYTES_PER_VALUE)


def too_many_values(request: Request) -> BadRecord:
    return BadRecord(
        "too_large",
        f"holds a record of more than {most_values(request):,} values. If it is many documents, write one a line. "
        f"If it is one, remove the fields that you don't need, or raise max_record_size by {BYTES_PER_VALUE} bytes "
        "for each further value.",
    )


def count_unquoted(content: bytes, marks: bytes, most: int, *, starts_quoted: bool = False) -> int:
    """Count the bytes of `marks` that stand outside double quotes. Counting stops once it is past `most`."""
    count, is_quoted = 0, starts_quoted
    for start in range(0, len(content), _COUNT_PIECE):
        pieces = content[start : start + _COUNT_PIECE].split(b'"')
        unquoted = b"".join(pieces[is_quoted::2])
        count += len(unquoted) - len(unquoted.translate(None, marks))
        is_quoted ^= len(pieces) % 2 == 0
        if count > most:
            break
    return count


def is_dense_json(content: bytes, request: Request) -> bool:
    """Return whether JSON has too many values, without parsing it."""
    most = most_values(request)
    return count_unquoted(content.replace(rb"\\", b"").replace(rb"\"", b""), b",:[{", most) > most
