"""Logging which bytes were read from local files, so that a later run can tell whether a file was replaced.

A file's size and modification time don't show that, since archives and build tools set the time. An unchanged inode and
change time show cheaply that the file is untouched. Otherwise the same ranges are read again and their digest is
compared.

A replacement goes unnoticed only on a mount that reports neither a new inode nor a new change time. A remote file is
known by its size and its ETag or generation instead, or by its time in a store that has neither.
"""

import io
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
import xxhash

from beam_tok.errors import InputError
from beam_tok.storage import Storage

_CHUNK = 1 << 20


class Reading(NamedTuple):
    """The byte ranges that were read from one file, in order, and the digest of their content."""

    span: int  # the index of the file's span in its unit
    stamp: str  # see `stamp_of`. It differs between copies of a file, so nothing in an output may depend on it
    ranges: list[list[int]]  # start and end
    digest: str


def encode_readings(readings: Iterable[Reading]) -> bytes:
    return orjson.dumps(list(map(tuple, readings)))


def decode_readings(encoded: bytes | memoryview) -> list[Reading]:
    return list(map(Reading._make, orjson.loads(encoded)))


def digest_after(earlier: str, readings: list[Reading]) -> str:
    """Extend the digest of what was read from a unit. A copy of the unit's files gives the same digest."""
    if not readings:
        return earlier
    return xxhash.xxh3_128_hexdigest(orjson.dumps([earlier, [(r.span, r.ranges, r.digest) for r in readings]]))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_ctime_ns}:{status.st_mtime_ns}:{status.st_size}"


def stamp_of(path: str) -> str | None:
    """Return a string that changes whenever a local file is changed or replaced, or None if it can't be accessed."""
    try:
        return _stamp(os.stat(path))
    except OSError:
        return None


def confirmed(reading: Reading, path: str) -> Reading | None:
    """Return the reading with the file's current stamp, or None if the bytes in its ranges have changed."""
    if (stamp := stamp_of(path)) in (reading.stamp, None):
        return reading if stamp else None
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as stream:
            for start, end in reading.ranges:
                stream.seek(start)
                while start < end and (chunk := stream.read(min(_CHUNK, end - start))):
                    digest.update(chunk)
                    start += len(chunk)
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Check your access to it, then run again.") from error
    return reading._replace(stamp=str(stamp)) if digest.hexdigest() == reading.digest else None


class _LoggedFile(io.FileIO):
    """A file that logs the ranges that are read from it, and a digest of their content."""

    def __init__(self, path: str, span: int) -> None:
        super().__init__(path)
        self._span, self._stamp = span, _stamp(os.fstat(self.fileno()))
        self._ranges: list[list[int]] = []
        self._digest, self._lock = xxhash.xxh3_128(), threading.Lock()

    def readinto(self, buffer: Any) -> int:
        if size := super().readinto(buffer) or 0:
            self._log(memoryview(buffer)[:size])
        return size

    def readall(self) -> bytes:
        if content := super().readall():
            self._log(content)
        return content

    def _log(self, content: bytes | memoryview) -> None:
        end = self.tell()
        with self._lock:  # Arrow may read from a thread of its own
            self._digest.update(content)
            if self._ranges and self._ranges[-1][1] == end - len(content):
                self._ranges[-1][1] = end
            else:
                self._ranges.append([end - len(content), end])

    def take(self) -> Reading:
        with self._lock:
            reading = Reading(self._span, self._stamp, self._ranges, self._digest.hexdigest())
            self._ranges = []
            self._digest.reset()
        return reading


class ReadLog:
    """Collects the readings of one unit while it is read."""

    def __init__(self) -> None:
        self._files: list[_LoggedFile] = []

    def open(self, path: str, span: int) -> io.FileIO:
        self._files.append(_LoggedFile(path, span))
        return self._files[-1]

    def take(self) -> list[Reading]:
        """Return what was read since the last call."""
        files, self._files = self._files, [file for file in self._files if not file.closed]
        return [reading for file in files if (reading := file.take()).ranges]


@dataclass(frozen=True)
class LoggingStorage(Storage):
    """Storage for one span of a local file, which adds what is read to `log`."""

    log: ReadLog = field(default_factory=ReadLog)
    span: int = 0

    def open_local(self, path: str) -> io.FileIO:
        return self.log.open(path, self.span)
