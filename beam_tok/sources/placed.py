"""A span's records, each with the file or the archive's member that it came from."""

import contextlib
import functools
from collections.abc import Iterator
from typing import IO, NamedTuple

from beam_tok.blocks import File
from beam_tok.config import SourceConfig
from beam_tok.sources.archives.members import Walk
from beam_tok.sources.archives.reading import read_archive
from beam_tok.sources.formats.base import BadLayout, BadRecord, NoDocument, Record, Request
from beam_tok.sources.formats.lines import line_number
from beam_tok.sources.formats.registry import WEB_FORMATS
from beam_tok.sources.records import (
    FileError,
    Placed,
    Read,
    as_text_advice,
    has_lines,
    is_binary_file,
    open_file,
    stored_path,
)
from beam_tok.storage import Storage, absolute


class Opened(NamedTuple):
    records: Iterator[Placed]
    stream: IO[bytes]
    stored: IO[bytes]  # beneath the stream


@contextlib.contextmanager
def open_records(request: Request, storage: Storage, read: Read) -> Iterator[Opened]:
    """`read` is given the file, or each of its members that is data."""
    file, source = request.span.file, request.source
    is_alone = len(source.path) == 1 and source.path[0].endswith(file.name) and absolute(source.path[0]) == file.path
    if file.members or not is_alone:  # skipping the only file is no help
        read = functools.partial(_unless_binary, read)
    with open_file(file, source, storage) as (stream, stored):
        if file.members:
            with contextlib.closing(read_archive(stream, stored, file.members, request, read)) as records:
                yield Opened(records, stream, stored)
        else:
            yield Opened(((file, position, record) for position, record in read(stream, request)), stream, stored)


def _unless_binary(read: Read, stream: IO[bytes], request: Request) -> Iterator[Record]:
    return iter([(0, NoDocument("binary_file"))]) if is_binary_file(stream, request) else read(stream, request)


def bad_record_error(bad: BadRecord, file: File, position: int, source: SourceConfig, storage: Storage) -> FileError:
    item = "record" if file.format in WEB_FORMATS else "row"
    place = f"line {_line_at(position, file, source, storage)}" if has_lines(file) else f"{item} {position + 1}"
    skipping = "" if isinstance(bad, BadLayout) else " To skip such records, set on_bad_record: skip."
    return FileError(f"{file.path} {place} {bad.problem}{as_text_advice(file, source)}{skipping}", stored_path(file))


def _line_at(position: int, file: File, source: SourceConfig, storage: Storage) -> int:
    archive = file.within.archive if file.within else file
    with open_file(archive, source, storage) as (stream, stored):
        if not archive.members:
            return line_number(stream, position)
        for member in Walk(archive, archive.members, source, stored).members(stream):
            if member.file.within == file.within:
                with member.open() as content:
                    return line_number(content, position)
    raise FileError(f"{archive.path} changed while it was read. Run the same command again.", archive.path)
