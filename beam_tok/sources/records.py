"""Reading a span's records, and saying where and why that fails."""

import contextlib
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, cast

import pyarrow as pa

from beam_tok.block import UNMEASURED, File
from beam_tok.config import SourceConfig
from beam_tok.errors import InputError
from beam_tok.sources.formats.base import BadFile, BadRecord, Record, Request
from beam_tok.sources.formats.registry import FORMATS, archive_named, describe_name, has_lines, is_streamed
from beam_tok.sources.selection import has_extension
from beam_tok.sources.streams import (
    BINARY_HEAD_SIZE,
    FULL_OF_NULS,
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
from beam_tok.storage.remote import StoreError

# The file or member that a record came from, its position there, and the record.
LocatedRecord = tuple[File, int, Mapping[str, Any] | BadRecord]
Read = Callable[[IO[bytes], Request], Iterator[Record]]


class FileError(InputError):
    """An input error that the user mends by replacing or removing one file."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


def stored_path(file: File) -> str:
    """The path of what the user can replace: the file itself, or the archive that holds it."""
    return file.within.archive.path if file.within else file.path


def encoding_of(file: File, source: SourceConfig) -> str:
    return source.encoding if has_lines(file) else "utf-8"


@contextlib.contextmanager
def explained(file: File, source: SourceConfig) -> Iterator[None]:
    """Failures name the file."""
    try:
        yield
    except Exception as error:
        problem = _explain(error, file, source)
        if problem is None:
            raise
        advice = as_text_advice(file, source) if isinstance(error, BadFile) else ""
        raise FileError(f"{file.path} {problem}{advice}", stored_path(file)) from error


def as_text_advice(file: File, source: SourceConfig) -> str:
    """For a file such as package.json, which is read as records although it lies among source files."""
    names = (f"name.{extension.lstrip('.')}" for extension in source.extensions)
    is_tree = source.gitignore or any(describe_name(n)[1] in (None, "text") and not archive_named(n) for n in names)
    if is_tree and not source.format and has_lines(file) and file.format != "text":
        return " If it is a source file, set format: text, which reads each file whole as plain text."
    return ""


@contextlib.contextmanager
def open_file(file: File, source: SourceConfig, storage: Storage) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the stream for the file's format, and the stored bytes beneath it. Failures name the file."""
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
    file = request.span.file
    if has_lines(file) and not request.span.start:
        head = _head(stream)
        if is_tar(head):
            raise BadFile(TAR_ARCHIVE)
        if is_warc(head):
            raise BadFile(WARC_FILE)
        is_one_record = file.format == "text" and not FORMATS["text"].splits(request.source)  # which can be skipped
        if not is_one_record and is_binary(head):
            raise BadFile(f"line 1 {FULL_OF_NULS}")


def is_binary_file(stream: IO[bytes], request: Request) -> bool:
    """Whether a file that would be one document is a picture, a program or the like."""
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


def _explain(error: Exception, file: File, source: SourceConfig) -> str | None:
    if isinstance(error, BadFile):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "is gone, or is a broken link. Put it back, or leave it out."
    if isinstance(error, StoreError | PermissionError) or (isinstance(error, OSError) and error.errno):
        may_be_unpacked = isinstance(error, StoreError) and file.compression == "gzip"
        hint = " If the store unpacks it on the way, set compression: none." if may_be_unpacked else ""
        return f"can't be read: {error}. Check your access to it, then run the same command again.{hint}"
    if not is_streamed(file):
        if isinstance(error, MemoryError):
            return "is damaged, or has a batch too large for the memory. Fetch it again, or write smaller batches."
        if isinstance(error, OSError | pa.ArrowException | UnicodeError):
            return f"is cut short, damaged or not {file.format} ({str(error).strip()}). Fetch it again, or set format."
        return None
    if isinstance(error, UnicodeError):
        byte_order = ": without a byte-order mark, name the order, as in utf-16-le" if "BOM" in str(error) else ""
        return f"is not valid {source.encoding} ({error}). Set encoding to the file's own{byte_order}."
    # Each decompressor's library has an error class of its own.
    from_library = type(error).__name__ in ("ZstdError", "IsalError", "error")
    if file.compression != "none" and (
        from_library or isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError)
    ):
        unpacked = "" if file.within else "; or, if it comes already unpacked, set compression: none"
        return f"is cut short, damaged or not {file.compression} ({error}). Fetch it again{unpacked}."
    return None


def _stat(file: File, storage: Storage) -> Entry | None:
    try:
        return storage.stat(file.path)
    except OSError as error:
        raise InputError(f"{file.path} can't be read: {error}. Check your access to it, then run again.") from error


def measured(file: File, storage: Storage) -> File:
    """The file with its true size and version, if the launch did not ask for them."""
    if file.version != UNMEASURED:
        return file
    if (entry := _stat(file, storage)) is None:
        fix = "Put it back; or, if no run has read it, take it off the list."
        raise FileError(f"{file.path} is in the list of paths, but is not there. {fix}", file.path)
    return file._replace(size=entry.size or 0, version=entry.version, download=file.download or entry.size is None)


def check_unchanged(file: File, storage: Storage) -> None:
    if file.path.startswith("hf://"):  # pinned to a commit
        return
    entry = _stat(file, storage)
    if entry is not None and (entry.size or 0) == file.size and entry.version in (file.version, ""):
        return
    if entry is None and file.version == "missing":
        return  # a broken link: opening it says so
    raise InputError(
        f"{file.path} {'changed' if entry else 'was removed'} after the run was planned. "
        "Put the old file back, or start anew with --overwrite."
    )
