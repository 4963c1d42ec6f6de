"""What the readers of tar and zip files share: an entry, the limit on how far an archive unpacks, and errors."""

import io
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from beam_tok.config.values import format_size
from beam_tok.sources.formats.base import BadFile

CHUNK = 1 << 18
MAX_EXPANSION = 500
ALWAYS_ALLOWED = 256 * 10**6  # unpacked bytes, however small the archive
_COST_OF_AN_ENTRY = 256  # bytes that are counted for each entry, so that empty ones count too

NextChunk = Callable[[], bytes]  # returns b"" at the end


class ArchiveEntry(NamedTuple):
    """A file or a link in an archive. It can be read until the next entry is requested."""

    name: str
    size: int
    is_file: bool
    start_reading: Callable[[], NextChunk]
    in_place: Callable[[], IO[bytes]] | None = None  # opens it for seeking, if it is stored uncompressed


class ExpansionLimit:
    """The limit on how many bytes an archive may unpack to, including the archives and compressed files in it."""

    def __init__(self, stored_size: int) -> None:
        self.used, self._most = 0, max(ALWAYS_ALLOWED, MAX_EXPANSION * stored_size)

    def take(self, size: int) -> None:
        self.used += size
        if self.used > self._most:
            raise BadFile(
                f"unpacks past the limit of {format_size(self._most)}: an archive may grow to {MAX_EXPANSION} times "
                f"its size, or to {format_size(ALWAYS_ALLOWED)}. If you trust it, unpack it and give the folder."
            )

    def take_entry(self, size: int) -> None:
        self.take(size + _COST_OF_AN_ENTRY)


def cut_short(place: str) -> BadFile:
    return BadFile(f"is cut short: it ends {place}. Fetch it again.")


def damaged(sign: str) -> BadFile:
    return BadFile(f"is damaged: {sign}. Fetch it again.")


def tidy_name(name: str) -> str:
    """Return the path that unpacking would give an entry."""
    return "/".join(segment for segment in name.split("/") if segment not in ("", ".", ".."))


def drain(next_chunk: NextChunk) -> None:
    while next_chunk():
        pass


class Window(io.RawIOBase):
    """A byte range of a stream, as a stream of its own. It seeks before each read, since others share the stream."""

    def __init__(self, stream: IO[bytes], start: int, size: int, name: str) -> None:
        self._stream, self._start, self._size, self._name = stream, start, size, name
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        wanted = left if size < 0 else min(size, left)
        if not wanted:
            return b""
        self._stream.seek(self._start + self._position)
        if len(content := self._stream.read(wanted)) < wanted:
            raise cut_short(f"inside {self._name}")
        self._position += wanted
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
