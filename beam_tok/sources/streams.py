"""Opening an input file as the stream that its format reads."""

import contextlib
import functools
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, cast

from beam_tok.blocks import File
from beam_tok.storage import Storage, is_local

_XOPEN_FORMATS: dict[str, Literal["gz", "zst", "bz2", "xz"]] = {"gzip": "gz", "zstd": "zst", "bz2": "bz2", "xz": "xz"}
_CHUNK = 1 << 18
_COLUMNAR_BUFFER = 1 << 16  # Arrow asks for large pieces, and seeks between them
_DICTIONARY_FRAME, _DICTIONARY, _ZSTD_FRAME = b"\x5d\x2a\x4d\x18", b"\x37\xa4\x30\xec", b"\x28\xb5\x2f\xfd"
_LARGEST_DICTIONARY = 32 << 20  # the standard for .warc.zst asks readers for 8 MiB


class _Chunks(io.RawIOBase):
    """A stream of whatever a function returns, until it returns nothing."""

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
    """Put back what was read from a stream that can't seek."""
    return _Chunks(lambda: rest.read(_CHUNK), head)


def open_stored(file: File, storage: Storage, *, is_text: bool) -> contextlib.AbstractContextManager[IO[bytes]]:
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
    with contextlib.ExitStack() as stack:
        if compression != "none":
            inflated = stack.enter_context(_decompressing(stream, compression))
            # The decompressors' own buffers are small, which makes reading lines slow.
            stream = from_chunks(lambda: inflated.read(_CHUNK))
        if encoding != "utf-8":
            text = io.TextIOWrapper(stream, encoding, newline="")
            stream = from_chunks(lambda: text.read(_CHUNK).encode())
        yield stream
