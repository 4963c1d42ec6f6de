"""Opening an input file as a stream, and recognizing content that would pass for text but isn't.

Such content is a Git LFS pointer, a tar or WARC file under another name, or binary data.
"""

import contextlib
import functools
import importlib
import io
import re
import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, getincrementaldecoder
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, cast

from beam_tok.block import File
from beam_tok.storage import Storage, is_local

HEAD_SIZE = 512  # a tar file's first header
BINARY_HEAD_SIZE = 8000  # Git examines as many bytes to decide whether a file is binary
PACKED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")  # how gzip, zstd, bzip2 and xz start
POINTER_SIZES = range(120, 1025)

LFS_POINTER = (
    "is a Git LFS pointer, which stands in for a file that was not fetched. "
    "Run `git lfs install` and `git lfs pull` in its repository, or leave it out with exclude."
)
TAR_ARCHIVE = (
    "is a tar archive under another name, and full of NUL characters. Give it the suffix .tar (.tar.gz or the like "
    "if it is compressed), or unpack it with `tar -xf` into a new folder, and give that folder."
)
WARC_FILE = (
    "is a WARC or WET file, which would be read with all its headers. "
    "Set format to warc, or to wet if it holds extracted text; or leave it out with exclude."
)
FULL_OF_NULS = (
    "is full of NUL characters, so it is not plain text. If it is UTF-16 or UTF-32, convert it to UTF-8, or set "
    "encoding (such as utf-16-le) if all the source's files are alike. If it is packed, unpack it or set compression. "
    "If it is another binary file, set format or leave it out. If a copy of it broke off, fetch it again."
)

_POINTER = re.compile(
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid \w+:\w+\r?\nsize \d+\s*"
)
_WARC = re.compile(rb"(\xef\xbb\xbf)?\s*WARC/\d\.\d+\r?\n([\w-]+:.*\n)*?(?i:WARC-)")
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b"))


def is_lfs_pointer(content: bytes) -> bool:
    return _POINTER.fullmatch(content.removeprefix(BOM_UTF8)) is not None


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and is_binary(head[:HEAD_SIZE])


def is_warc(head: bytes) -> bool:
    return _WARC.match(head) is not None


def _starts_as_utf8(head: bytes) -> bool:
    try:
        getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def starts_as_binary(head: bytes, *, is_named_as_text: bool) -> bool:
    """Return whether a file's first bytes are those of an image, a program or the like.

    NULs alone don't make a .txt file binary, since it may be UTF-16 or an incomplete copy.
    """
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if not controls or head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return False
    is_garbled = controls - head.count(0) > 2 + len(head) // 50
    if is_named_as_text:
        return is_garbled and not (head.startswith(PACKED) or _starts_as_utf8(head))
    return is_binary(head[:HEAD_SIZE]) or ((is_garbled or 0 in head) and not _starts_as_utf8(head))


def is_binary(content: bytes) -> bool:
    """Return whether the content has a NUL and many control characters.

    A stray NUL is still text. Other control characters count too, since Russian text in UTF-16 has many of them and few
    NULs.
    """
    return 0 in content and len(content) - len(content.translate(None, _CONTROLS)) > 3 + len(content) // 20


# Opening, decompressing and decoding.

_XOPEN_FORMATS: dict[str, Literal["gz", "zst", "bz2", "xz"]] = {"gzip": "gz", "zstd": "zst", "bz2": "bz2", "xz": "xz"}
_CHUNK = 1 << 18
_SMALL_READ = 1 << 16  # each read allocates its full size, and most files are small
_COLUMNAR_BUFFER = 1 << 16  # Arrow asks for large pieces, and seeks between them
_DICTIONARY_FRAME, _DICTIONARY, _ZSTD_FRAME = b"\x5d\x2a\x4d\x18", b"\x37\xa4\x30\xec", b"\x28\xb5\x2f\xfd"
_LARGEST_DICTIONARY = 32 << 20  # the standard for .warc.zst asks readers for 8 MiB


class _Chunks(io.RawIOBase):
    """A stream of the chunks that a function returns, which ends at the first empty one."""

    def __init__(self, next_chunk: Callable[[], bytes], first: bytes = b"") -> None:
        self._next_chunk, self._chunk = next_chunk, memoryview(first)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._chunk or memoryview(self._next_chunk())
        size = min(len(buffer), len(chunk))
        buffer[:size] = chunk[:size]
        self._chunk = chunk[size:]
        return size


def from_chunks(next_chunk: Callable[[], bytes], first: bytes = b"") -> IO[bytes]:
    return io.BufferedReader(_Chunks(next_chunk, first), _CHUNK)


def with_head(head: bytes, rest: IO[bytes]) -> io.RawIOBase:
    """Return a stream of `head` followed by `rest`, to undo a read from a stream that can't seek."""
    return _Chunks(lambda: rest.read(_CHUNK), head)


def read_up_to(stream: IO[bytes], limit: int) -> bytearray:
    """Read to the end of the stream, or until there are more than `limit` bytes."""
    content = bytearray()
    while len(content) <= limit and (piece := stream.read(_SMALL_READ)):
        content += piece
    return content


def open_stored(file: File, storage: Storage, *, is_text: bool) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open a file's bytes as they are stored."""
    if file.download:
        return storage.download(file.path)
    if is_text or not is_local(file.path):
        return storage.open(file.path, file.size)
    return storage.open(file.path, file.size, _COLUMNAR_BUFFER)


@functools.cache
def zstd() -> Any:
    """Import the standard library's zstd module, or its backport."""
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _zstd_dictionary(stream: IO[bytes]) -> Any:
    """Read the dictionary that a .warc.zst may have in a leading skippable frame, plain or compressed."""
    head = cast("io.BufferedReader", stream).peek(12)[:12]
    if head[:4] != _DICTIONARY_FRAME or head[8:] not in (_DICTIONARY, _ZSTD_FRAME):
        return None
    size = int.from_bytes(stream.read(8)[4:], "little")
    content = stream.read(min(size, _LARGEST_DICTIONARY + 1))
    if size <= _LARGEST_DICTIONARY and content.startswith(_ZSTD_FRAME):
        content = zstd().open(io.BytesIO(content)).read(_LARGEST_DICTIONARY + 1)
    if len(content) > _LARGEST_DICTIONARY:
        raise OSError(f"its dictionary is over the limit of {_LARGEST_DICTIONARY >> 20} MiB")
    if len(content) < 8:
        raise OSError("its dictionary is incomplete")
    return zstd().ZstdDict(content)


def _decompressing(stream: IO[bytes], compression: str) -> IO[bytes]:
    from xopen import xopen

    if compression == "zstd" and (dictionary := _zstd_dictionary(stream)):
        return cast("IO[bytes]", zstd().open(stream, zstd_dict=dictionary))
    return xopen(stream, "rb", threads=0, format=_XOPEN_FORMATS[compression])


@contextlib.contextmanager
def as_utf8(stream: IO[bytes], compression: str, encoding: str) -> Iterator[IO[bytes]]:
    """Wrap a stream so that it is decompressed, and converted from `encoding` to UTF-8."""
    with contextlib.ExitStack() as stack:
        if compression != "none":
            inflated = stack.enter_context(_decompressing(stream, compression))
            # The decompressors' own buffers are small, which makes reading lines slow.
            stream = from_chunks(lambda: inflated.read(_CHUNK))
        if encoding != "utf-8":
            text = io.TextIOWrapper(stream, encoding, newline="")
            stream = from_chunks(lambda: text.read(_CHUNK).encode())
        yield stream
