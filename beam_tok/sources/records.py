"""Opening an input file to read its records, and checking that it is what the plan expects.

Any failure becomes a `FileError` that names the file and a fix.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, cast

from beam_tok.block import UNMEASURED, File
from beam_tok.config import SourceConfig
from beam_tok.errors import InputError
from beam_tok.sources.advice import as_text_advice, explain_failure
from beam_tok.sources.formats.base import BadFile, BadRecord, Record, Request
from beam_tok.sources.formats.registry import FORMATS, describe_name, has_lines, is_streamed
from beam_tok.sources.selection import has_extension
from beam_tok.sources.streams import (
    BINARY_HEAD_SIZE,
    FULL_OF_NULS,
    HEAD_SIZE,
    LFS_POINTER,
    POINTER_SIZES,
    TAR_ARCHIVE,
    WARC_FILE,
    as_utf8,
    is_binary,
    is_lfs_pointer,
    is_tar,
    is_warc,
    open_stored,
    starts_as_binary,
)
from beam_tok.storage import Entry, Storage

# The file or member that a record came from, its position there, and the record.
LocatedRecord = tuple[File, int, Mapping[str, Any] | BadRecord]
Read = Callable[[IO[bytes], Request], Iterator[Record]]


class FileError(InputError):
    """An input error that the user can fix by replacing or removing the one file at `path`."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


def stored_path(file: File) -> str:
    """Return the path that the user can replace: that of the file itself, or of the archive that holds it."""
    return file.within.archive.path if file.within else file.path


def encoding_of(file: File, source: SourceConfig) -> str:
    return source.encoding if has_lines(file) else "utf-8"


@contextlib.contextmanager
def explained(file: File, source: SourceConfig) -> Iterator[None]:
    """Turn an exception from reading the file into a `FileError` that names the file and a fix."""
    try:
        yield
    except Exception as error:
        problem = explain_failure(error, file, source)
        if problem is None:
            raise
        advice = as_text_advice(file, source) if isinstance(error, BadFile) else ""
        raise FileError(f"{file.path} {problem}{advice}", stored_path(file)) from error


@contextlib.contextmanager
def open_file(file: File, source: SourceConfig, storage: Storage) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the stream that the file's format reads, and the stream of stored bytes beneath it.

    Errors name the file.
    """
    streams = is_streamed(file)
    with explained(file, source), open_stored(file, storage, is_text=streams or file.format == "zip") as stored:
        if (file.size in POINTER_SIZES or file.download) and is_lfs_pointer(_head(stored)):
            raise BadFile(LFS_POINTER)
        with as_utf8(stored, file.compression, encoding_of(file, source)) if streams else stored as stream:
            yield stream, stored


def _head(stream: IO[bytes], size: int = POINTER_SIZES.stop) -> bytes:
    return cast("io.BufferedReader", stream).peek(size)[:size]


def read_records(stream: IO[bytes], request: Request) -> Iterator[Record]:
    check_head(stream, request)
    return FORMATS[request.span.file.format].read(stream, request)


def check_head(stream: IO[bytes], request: Request) -> None:
    """Raise BadFile if a file of a text format starts like an archive, a crawl or binary data."""
    file = request.span.file
    if has_lines(file) and not request.span.start:
        head = _head(stream)
        if is_tar(head):
            raise BadFile(TAR_ARCHIVE)
        if is_warc(head):
            raise BadFile(WARC_FILE)
        # It can be skipped as one bad record.
        is_one_record = file.format == "text" and not FORMATS["text"].splits(request.source)
        if not is_one_record and is_binary(head):
            raise BadFile(f"line 1 {FULL_OF_NULS}")


def is_binary_file(stream: IO[bytes], request: Request) -> bool:
    """Return whether a file that would be one document is binary, such as an image or a program."""
    file, source = request.span.file, request.source
    if file.format != "text" or source.document != "file" or source.separator is not None:
        return False
    head = _head(stream, BINARY_HEAD_SIZE)
    is_named_as_text = describe_name(file.name)[1] == "text"
    if is_tar(head) or not starts_as_binary(head, is_named_as_text=is_named_as_text):
        return False
    if is_named_as_text or has_extension(file.name, source.extensions):
        request.warn(f"{file.path} is skipped as binary. If it is text, convert it to UTF-8, or set encoding.")
    return True


def binary_text(text: bytes, file: File, *, removes_nuls: bool) -> BadRecord | None:
    """Return the fault if a document's text is binary data. `removes_nuls` says that a later step removes NULs."""
    if file.format == "text":  # a binary file may have NULs in its header only
        return BadRecord("binary_text", FULL_OF_NULS) if is_binary(text[:HEAD_SIZE]) or is_binary(text) else None
    problem = "holds text that is full of NUL characters, as misread UTF-16 or binary data is. Write it again."
    return BadRecord("binary_text", problem) if is_binary(text) and not removes_nuls else None


def _stat(file: File, storage: Storage) -> Entry | None:
    try:
        return storage.stat(file.path)
    except OSError as error:
        raise InputError(f"{file.path} can't be read: {error}. Check your access to it, then run again.") from error


def measured(file: File, storage: Storage) -> File:
    """Return the file with its true size and version, which the launcher doesn't look up in a long list of paths."""
    if file.version != UNMEASURED:
        return file
    if (entry := _stat(file, storage)) is None:
        fix = "Put it back; or, if no run has read it, take it off the list."
        raise FileError(f"{file.path} is in the list of paths, but is not there. {fix}", file.path)
    return file._replace(size=entry.size or 0, version=entry.version, download=file.download or entry.size is None)


def check_unchanged(file: File, storage: Storage) -> None:
    """Raise an error if the file's size or version differs from the plan's."""
    if file.path.startswith("hf://"):  # the path names a commit, so the file can't change
        return
    entry = _stat(file, storage)
    if entry is not None and (entry.size or 0) == file.size and entry.version in (file.version, ""):
        return
    if entry is None and file.version == "missing":
        return  # this is a broken link, which is reported when it is opened
    raise InputError(
        f"{file.path} {'changed' if entry else 'was removed'} after the run was planned. "
        "Put the old file back, or start over with --overwrite."
    )
