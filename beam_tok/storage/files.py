"""Reading, listing and atomically writing files, on a local disk or a remote store."""

import contextlib
import errno
import glob
import io
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from stat import S_ISREG
from typing import IO, Any, NamedTuple, TypeVar

from beam_tok.storage.filesystems import filesystem_for
from beam_tok.storage.remote import REQUESTS_AT_ONCE, Fetch, Range, RangeReader, StoreError, at_once, retrying
from beam_tok.storage.secrets import reveal
from beam_tok.storage.urls import is_local, join, protocol_of

Guard = Callable[[], None]  # called before a change; it raises an error if the change is no longer allowed

T = TypeVar("T")

PIECE = 4 << 20  # bytes of a remote file in one request, unless the reader asks for more
_LOCAL_BUFFER = 1 << 20
_REMOTE_BUFFER = 1 << 16
_REMOVED_AT_ONCE = 1000  # S3's limit for one bulk request
_ATOMIC_UPLOADS = ("s3", "gs", "az", "abfs", "memory")
# The generation comes first: a Cloud Storage object's ETag also changes when only its metadata does.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "last_modified")
_COPIED_AT_ONCE = 1 << 20


def unguarded() -> None:
    """Allow every change. This is the default `Guard`."""
    pass


def temporary_in(folder: str) -> str:
    """Return a new path for a temporary file in the folder."""
    return join(folder, f".beam_tok-{uuid.uuid4().hex}.tmp")


def is_temporary(path: str) -> bool:
    """Return whether this is one of our temporary files, which an interrupted write leaves behind."""
    return bool(re.search(r"(^|/)\.beam_tok-[0-9a-f]{32}\.tmp$", path))


class PendingLocalFile:
    """A local file that is written under a temporary name, and then moved to its path."""

    def __init__(self, path: str, temporary_folder: str) -> None:
        os.makedirs(temporary_folder, exist_ok=True)
        self._path, self._temporary_folder = path, temporary_folder
        self._stream = open(temporary_in(temporary_folder), "xb")  # noqa: SIM115

    def write(self, piece: bytes | memoryview) -> None:
        self._stream.write(piece)

    def publish(self, guard: Guard = unguarded) -> None:
        """Move the file to its path, replacing any that is there. `guard` is called just before."""
        self._stream.close()
        folder = os.path.dirname(self._path)
        guard()
        os.makedirs(folder, exist_ok=True)
        try:
            os.replace(self._stream.name, self._path)
        except OSError as error:
            if error.errno != errno.EXDEV or self._temporary_folder == folder:
                raise
            with open(self._stream.name, "rb") as stream:  # the folder is a link to another disk, or a mount
                write_local(self._path, iter(lambda: stream.read(_COPIED_AT_ONCE), b""), folder, guard)

    def discard(self) -> None:
        """Remove the temporary file, if it is still there."""
        with contextlib.suppress(OSError):
            self._stream.close()
        with contextlib.suppress(OSError):
            os.remove(self._stream.name)


def write_local(
    path: str, pieces: Iterable[bytes | memoryview], temporary_folder: str, guard: Guard = unguarded
) -> None:
    """Write a local file atomically."""
    file = PendingLocalFile(path, temporary_folder)
    try:
        for piece in pieces:
            file.write(piece)
        file.publish(guard)
    finally:
        file.discard()


def _upload_and_move(filesystem: Any, path: str, content: bytes | memoryview, temporary: str) -> None:
    """Write atomically to a store that shows a file before its upload is complete."""
    for target in (temporary, path):
        filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
    filesystem.pipe_file(temporary, bytes(content))
    filesystem.mv(temporary, path)


class Entry(NamedTuple):
    """A file in a listing. Its `version` changes when its content does, and is empty if the store reports none."""

    path: str
    size: int | None  # None if the server doesn't report it
    version: str


@dataclass(frozen=True)
class Storage:
    """File access with the user's `storage_options`. It holds references to secrets, never a secret itself.

    Paths are absolute or URLs. Every failure is an OSError.
    """

    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # keyed by protocol
    signed_urls: Mapping[str, str] = field(default_factory=dict)  # maps a redacted URL to a reference to the full one

    def _call(self, url: str, request: Callable[[Any, str], T]) -> T:
        """Call `request` with the URL's file system and path. Remote requests are retried."""
        protocol = protocol_of(url)
        filesystem = filesystem_for(url, reveal(self.options.get(protocol, {})))
        path = reveal(self.signed_urls.get(url, url))
        return request(filesystem, path) if protocol == "file" else retrying(lambda: request(filesystem, path))

    def stat(self, url: str) -> Entry | None:
        """Describe a file. Return None if the path is a folder or doesn't exist."""
        if is_local(url):
            try:
                status = os.stat(url)
            except (OSError, ValueError):
                return None
            return Entry(url, status.st_size, str(status.st_mtime_ns)) if S_ISREG(status.st_mode) else None
        try:
            info = self.metadata(url)
        except FileNotFoundError:
            return None
        return _remote_entry(url, info) if info["type"] == "file" else None

    def metadata(self, url: str) -> Mapping[str, Any]:
        """Return all that a remote store reports about a path, under the store's own keys."""
        return self._call(url, lambda filesystem, path: filesystem.info(path))

    def find(self, folder: str) -> list[Entry]:
        """List all files below a folder, following links. A missing folder gives an empty list."""
        if is_local(folder):
            return list(_walk(folder, frozenset()))
        try:
            found = self._call(folder, lambda filesystem, path: filesystem.find(path, detail=True))
        except FileNotFoundError:
            return []
        entries = [_remote_entry(self._url_of(folder, path), info) for path, info in found.items()]
        return [entry for entry in entries if entry.path.startswith(join(folder, "")) and entry.path[-1] != "/"]

    def glob(self, pattern: str, *, literal_part: int) -> list[Entry]:
        """List the files that match a pattern, and the files below the folders that match.

        The first `literal_part` characters are a plain path, even if they hold wildcard characters.
        """
        if "**" in pattern:  # this takes one listing however many folders match, and can't loop along links
            matches = _glob_matcher(pattern[literal_part:].lstrip("/"))
            below = self.find(pattern[:literal_part] or "/")
            return [entry for entry in below if matches(entry.path[literal_part:].lstrip("/"))]
        entries = []
        if is_local(pattern):
            for match in glob.glob(glob.escape(pattern[:literal_part]) + pattern[literal_part:]):
                path = match.replace(os.sep, "/").rstrip("/")
                entries += self.find(path) if os.path.isdir(path) else [_local_entry(path)]
        else:
            for path, info in self._call(pattern, lambda filesystem, path: filesystem.glob(path, detail=True)).items():
                url = self._url_of(pattern, path)
                entries += self.find(url) if info["type"] == "directory" else [_remote_entry(url, info)]
        return list(dict.fromkeys(entries))

    @staticmethod
    def _url_of(asked: str, path: str) -> str:
        """Add the protocol of the URL `asked` to a path that fsspec returned without one."""
        if "://" in path:
            return path
        protocol, _, rest = asked.partition("://")
        return f"{protocol}://{path if rest.startswith('/') else path.lstrip('/')}"

    def serves_ranges(self, url: str) -> bool:
        """Return whether a web server supports range requests for this file."""

        def probe(filesystem: Any, path: str) -> bool:
            headers = {**filesystem.kwargs.get("headers", {}), "Range": "bytes=0-0"}
            with filesystem.open(path, block_size=0, size=1, headers=headers) as reply:
                return bool(reply.r.status == HTTPStatus.PARTIAL_CONTENT)

        return self._call(url, probe)

    def open(self, url: str, size: int, piece: int = PIECE, expected: Range = (0, 0)) -> IO[bytes]:
        """Open a file of a known size for reading and seeking. `RangeReader` says how a remote one is fetched."""
        if is_local(url):
            return io.BufferedReader(self.open_local(url), min(piece, _LOCAL_BUFFER, max(size, 2)))
        return io.BufferedReader(RangeReader(self.fetcher(url), size, piece, expected), _REMOTE_BUFFER)

    def open_local(self, path: str) -> io.FileIO:
        """Open a local file without a buffer. A subclass overrides this to log what is read."""
        return io.FileIO(path)

    def fetcher(self, url: str) -> Fetch:
        """Return a function that fetches a byte range of a remote file, and fails if the reply has another length."""

        def exactly(filesystem: Any, path: str, start: int, end: int) -> bytes:
            content: bytes = filesystem.cat_file(path, start=start, end=end)
            if len(content) != end - start:
                raise OSError(f"the store sent {len(content):,} bytes where {end - start:,} were asked for")
            return content

        return lambda start, end: self._call(url, lambda filesystem, path: exactly(filesystem, path, start, end))

    @contextlib.contextmanager
    def download(self, url: str) -> Iterator[IO[bytes]]:
        """Download a file to a temporary copy and open that. The size that the store lists is ignored."""
        with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
            copy = os.path.join(folder, "download")
            self._call(url, lambda filesystem, path: filesystem.get_file(path, copy))
            with open(copy, "rb", buffering=_LOCAL_BUFFER) as stream:
                yield stream

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        if not is_local(url):
            return bytes(self._call(url, lambda filesystem, path: filesystem.cat_file(path, start=start, end=end)))
        with open(url, "rb") as stream:
            stream.seek(start or 0)
            return stream.read(-1 if end is None else end - (start or 0))

    def read_if_present(self, url: str) -> bytes | None:
        try:
            return self.read(url)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, url: str, content: bytes | memoryview, *, temporary_folder: str, guard: Guard = unguarded) -> None:
        """Write a file atomically. `guard` is called just before the file appears."""
        if is_local(url):
            write_local(url, [content], temporary_folder, guard)
            return
        guard()
        if protocol_of(url) in _ATOMIC_UPLOADS:
            # gcsfs sends a small file as a multipart body with a bare \n after it, so a server may take a final \r for
            # part of that line end. An upload in chunks has no such framing.
            chunks = {"chunksize": len(content)} if protocol_of(url) == "gs" and content[-1:] == b"\r" else {}
            self._call(url, lambda filesystem, path: filesystem.pipe_file(path, bytes(content), **chunks))
        else:
            temporary = temporary_in(temporary_folder)
            self._call(url, lambda filesystem, path: _upload_and_move(filesystem, path, content, temporary))

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if is_local(url):
                os.remove(url)
            else:
                self._call(url, lambda filesystem, path: filesystem.rm_file(path))

    def remove_if_empty(self, url: str) -> None:
        """Remove a local folder if it is empty. An object store has no empty folders to remove."""
        if is_local(url):
            with contextlib.suppress(OSError):
                os.rmdir(url)

    def remove_all(self, urls: Iterable[str], guard: Guard = unguarded) -> None:
        """Remove files of one store, in bulk requests if it supports them. `guard` is called before each batch."""
        ordered = sorted(urls)
        if ordered and not is_local(ordered[0]) and len(ordered) > REQUESTS_AT_ONCE:
            ordered = self._left_by_bulk_removal(ordered, guard)
        size, each = (1, map) if not ordered or is_local(ordered[0]) else (_REMOVED_AT_ONCE, at_once)
        for start in range(0, len(ordered), size):
            guard()
            list(each(self.remove, ordered[start : start + size]))

    def _left_by_bulk_removal(self, urls: list[str], guard: Guard) -> list[str]:
        """Remove files in bulk requests, and return those that are still there.

        Paths with * ? or [ are left out, since fsspec would treat them as patterns. The folders are listed afterwards,
        since S3's client doesn't report which removals failed.
        """
        if protocol_of(urls[0]) not in ("s3", "gs"):
            return urls

        unsupported = threading.Event()  # not every S3-compatible store supports bulk removal

        def remove(batch: list[str]) -> None:
            guard()
            try:
                with contextlib.suppress(FileNotFoundError):
                    if not unsupported.is_set():
                        self._call(batch[0], lambda filesystem, _: filesystem.rm(batch))
            except StoreError:
                unsupported.set()

        plain = [url for url in urls if not glob.has_magic(url)]
        batches = (plain[start : start + _REMOVED_AT_ONCE] for start in range(0, len(plain), _REMOVED_AT_ONCE))
        list(at_once(remove, batches, room=4))
        listings = at_once(self.find, {url.rpartition("/")[0] for url in urls})
        return sorted({entry.path for listing in listings for entry in listing}.intersection(urls))

    def remove_folder(self, url: str) -> None:
        if not is_local(url):
            self.remove_all(entry.path for entry in self.find(url))
        elif not os.path.islink(url):
            # To free a large run's scratch space takes the system minutes, during which all other workers would wait.
            files = [os.path.join(folder, name) for folder, _, names in os.walk(url) for name in names]
            list(at_once(_try_to_remove, filter(None, (files[n::REQUESTS_AT_ONCE] for n in range(REQUESTS_AT_ONCE)))))
            shutil.rmtree(url, ignore_errors=True)


def _try_to_remove(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.remove(path)


def _glob_matcher(pattern: str) -> Callable[[str], object]:
    """Return a test for the paths that match a glob or lie below a match. `**.txt` means `**/*.txt`."""
    from fsspec.utils import glob_translate

    segments = [
        re.sub(r"^\*\*+(?=[^*])", "**/*", re.sub(r"(?<=[^*])\*\*+", "*", segment)) for segment in pattern.split("/")
    ]
    whole = re.sub(r"\*{3,}", "**", "/".join(segments))
    return re.compile(f"{glob_translate(whole)}|{glob_translate(whole + '/**')}").match


def _local_entry(path: str) -> Entry:
    try:
        status = os.stat(path)
    except FileNotFoundError:  # a broken link, or a file that another worker has just moved
        return Entry(path, 0, "missing")
    return Entry(path, status.st_size, str(status.st_mtime_ns))


def _remote_entry(url: str, info: Mapping[str, Any]) -> Entry:
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(url, info.get("size"), version)


def _walk(folder: str, above: frozenset[str]) -> Iterator[Entry]:
    """Yield the files below a local folder. `above` holds the real paths of the folders that led here."""
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(folder):  # following a link to a parent folder would never end
        return
    with os.scandir(folder) as listing:
        # Opening a pipe or a socket could wait for ever.
        usable = (child for child in listing if child.is_file() or child.is_dir() or child.is_symlink())
        children = [(join(folder, child.name), child.is_dir()) for child in usable]
    for path, is_folder in children:
        if is_folder:
            yield from _walk(path, above | {real})
        else:
            yield _local_entry(path)
