"""The interface of a format: a function from an open file to records."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, Protocol, Self

from beam_tok.blocks import Ints, Span
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.sources.content import FULL_OF_NULS, is_binary


class BadRecord(Exception):
    """A record that can't be used. `problem` goes on from "FILE line N" and ends with the fix."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason, self.problem = reason, problem


class BadLayout(BadRecord):
    """A bad record that probably stands for many good ones, so that skipping it is no fix."""


class NoDocument(BadRecord):
    """A sound record that holds no document, such as a failed response. It is counted, and is no fault."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "holds no document.")


class BadFile(Exception):
    """A file that can't be read any further. The message goes on from the file's name and ends with the fix."""


class MissingField(BadFile):
    """A file's header or schema lacks a field that the config names."""


# A position (a byte offset in a text format, else a row number) and what stands there.
Record = tuple[int, Mapping[str, Any] | BadRecord]


class Batch(Protocol):
    """Consecutive records of a file. Taken a field at a time, they cost a fraction of what they do one by one."""

    @property
    def positions(self) -> Ints: ...

    def texts(self, field: str) -> list[bytes] | None:
        """As UTF-8. None unless each record is sound, and holds a string under just that name."""

    def values(self, field: str) -> list[Any] | None:
        """What `lookup` gives for each record, with None for an absent field. It follows `texts`."""

    def records(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class Request:
    span: Span
    source: SourceConfig
    max_record_size: int
    wanted: tuple[str, ...]  # fields; a format that stores columns apart reads only these
    required: Mapping[str, str]  # field -> the setting that names it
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
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Request], Iterator[Record]]
    is_text: bool = True  # `read` then gets UTF-8, whatever the file's compression and encoding
    is_stream: bool = False  # it is not text, but may be compressed; `read` gets the unpacked bytes
    splits: Callable[[SourceConfig], bool] = lambda source: False  # whether `read` honours a span's range
    count_rows: Callable[[IO[bytes]], int] | None = None  # where the file's metadata tells
    read_batches: ReadBatches | None = None  # the same records as `read`

    @classmethod
    def of_batches(cls, name: str, suffixes: tuple[str, ...], read_batches: ReadBatches, **traits: Any) -> Self:
        return cls(name, suffixes, functools.partial(_singly, read_batches), read_batches=read_batches, **traits)


def _singly(read_batches: ReadBatches, stream: IO[bytes], request: Request) -> Iterator[Record]:
    for item in read_batches(stream, request):
        yield from (item,) if isinstance(item, tuple) else item.records()
        del item  # a huge one must not stay in memory while the next is read


def invalid_text(error: UnicodeDecodeError) -> BadRecord:
    if is_binary(error.object):
        return BadRecord("invalid_utf8", FULL_OF_NULS)
    return BadRecord(
        "invalid_utf8",
        f"is not valid UTF-8 (byte 0x{error.object[error.start]:02x}). "
        "Convert it to UTF-8, or set encoding (such as cp1252 or utf-16) if all the source's files are alike. "
        "If it is compressed, set compression.",
    )
