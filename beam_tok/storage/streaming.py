"""Reading a file, and writing one atomically, when it is too large to hold in memory."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from beam_tok.errors import InputError
from beam_tok.storage.files import PIECE, PendingLocalFile, Storage, temporary_in
from beam_tok.storage.filesystems import filesystem_for
from beam_tok.storage.remote import StoreError, describe_error, retrying
from beam_tok.storage.secrets import reveal
from beam_tok.storage.urls import is_local, protocol_of

BUFFER = 32 << 20
_LEAST_CHUNK, _MOST_CHUNKS = 5 << 20, 9000  # S3 takes an upload in at most 10,000 chunks of at least 5 MiB
_HIDDEN_UNTIL_CLOSED = ("s3", "gs")


@dataclass(frozen=True)
class StreamedFile:
    """A file that is read piece by piece. A failure is an `InputError` that names it."""

    storage: Storage
    url: str
    size: int

    def pieces(self) -> Iterator[bytes]:
        try:
            with self.storage.open(self.url, self.size, expected=(0, self.size)) as stream:
                yield from iter(lambda: stream.read(PIECE), b"")
        except OSError as error:
            raise InputError(f"Can't read {self.url}: {error.strerror or error}. Check your access to it.") from None

    def read(self) -> bytes:
        return b"".join(self.pieces())

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the content, in hex."""
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        return digest.hexdigest()


class PendingFile(Protocol):
    """A file that is being written, and appears at its path only when it is published. Every failure is an OSError."""

    def write(self, piece: bytes | memoryview) -> None: ...

    def publish(self) -> None:
        """Move the file to its path, replacing any that is there."""

    def discard(self) -> None:
        """Remove what was written. This never fails, and does nothing to a published file."""


def begin_file(storage: Storage, url: str, *, most_bytes: int, buffer: int = BUFFER) -> PendingFile:
    """Start writing a file of at most `most_bytes`.

    An upload holds about `buffer` bytes in memory, or more if the file is so large that it needs larger chunks.
    """
    if is_local(url):  # the folder may be a link to another disk, and a move from elsewhere would copy the whole file
        return PendingLocalFile(url, os.path.dirname(url))
    return _Upload(storage, url, max(buffer, _LEAST_CHUNK, most_bytes // _MOST_CHUNKS))


class _Upload:
    """A pending remote file. Retrying a failed chunk is left to the store's client, since we no longer hold it."""

    def __init__(self, storage: Storage, url: str, chunk: int) -> None:
        protocol = protocol_of(url)
        self._filesystem = filesystem_for(url, reveal(storage.options.get(protocol, {})))
        self._url, self._chunk = url, chunk
        self._temporary = None if protocol in _HIDDEN_UNTIL_CLOSED else temporary_in(url.rpartition("/")[0])
        self._stream = retrying(self._open)

    def _open(self) -> Any:
        if self._temporary:
            self._filesystem.makedirs(self._url.rpartition("/")[0], exist_ok=True)
        return self._filesystem.open(self._temporary or self._url, "wb", block_size=self._chunk)

    def write(self, piece: bytes | memoryview) -> None:
        with _as_store_error():
            for start in range(0, len(piece), self._chunk):
                self._stream.write(piece[start : start + self._chunk])

    def publish(self) -> None:
        with _as_store_error():
            self._stream.close()
        if self._temporary:
            retrying(lambda: self._filesystem.mv(self._temporary, self._url))
        self._stream = None

    def discard(self) -> None:
        if self._stream is None:
            return
        with contextlib.suppress(Exception):
            self._stream.close() if self._temporary else self._stream.discard()
        if self._temporary:
            with contextlib.suppress(Exception):
                self._filesystem.rm_file(self._temporary)
        else:
            self._stream.closed = True  # otherwise garbage collection would close it, which publishes it
        self._stream = None


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each client has exceptions of its own
        raise StoreError(describe_error(error)) from None
