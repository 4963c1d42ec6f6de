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

Guard = Callable[[], None]  # raises an error if a change may not be made

T = TypeVar("T")

PIECE = 4 << 20  # what one request fetches of a remote file, unless the reader asks for more
_LOCAL_BUFFER = 1 << 20
_REMOTE_BUFFER = 1 << 16
_REMOVED_AT_ONCE = 1000  # S3 takes so many in a request
_ATOMIC_UPLOADS = ("s3", "gs", "az", "abfs", "memory")
# A Cloud Storage object's ETag changes with its metadata, and its generation with its content alone.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "last_modified")
_COPIED_AT_ONCE = 1 << 20


def unguarded() -> None:
    pass


def temporary_in(folder: str) -> str:
    return join(folder, f".beam_tok-{uuid.uuid4().hex}.tmp")


def is_temporary(path: str) -> bool:
    """Whether a write that was cut short left this file. The first release's had no prefix."""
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
    for target in (temporary, path):
        filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
    filesystem.pipe_file(temporary, bytes(content))
    filesystem.mv(temporary, path)


class Entry(NamedTuple):
    path: str
    size: int | None  # None: a server that doesn't say
    version: str


@dataclass(frozen=True)
class Storage:
    """File access with the user's options. It holds references to secrets, never a secret itself.

    Paths are absolute or URLs. Every failure is an OSError.
    """

    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by protocol
    signed_urls: Mapping[str, str] = field(default_factory=dict)  # a URL without its secret -> the whole one

    def _call(self, url: str, request: Callable[[Any, str], T]) -> T:
        protocol = protocol_of(url)
        filesystem = filesystem_for(url, reveal(self.options.get(protocol, {})))
        path = reveal(self.signed_urls.get(url, url))
        return request(filesystem, path) if protocol == "file" else retrying(lambda: request(filesystem, path))

    def stat(self, url: str) -> Entry | None:
        """Describe a file. None if the path is a folder, or nothing."""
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
        """All files below a folder, following links. A missing folder has none."""
        if is_local(folder):
            return list(_walk(folder, frozenset()))
        try:
            found = self._call(folder, lambda filesystem, path: filesystem.find(path, detail=True))
        except FileNotFoundError:
            return []
        entries = [_remote_entry(self._url_of(folder, path), info) for path, info in found.items()]
        return [entry for entry in entries if entry.path.startswith(join(folder, "")) and entry.path[-1] != "/"]

    def glob(self, pattern: str, *, literal_part: int) -> list[Entry]:
        """The files that match, and those below the folders that match. The first characters are no pattern."""
        if "**" in pattern:  # one listing, however many folders match, and no endless walk along links
            matches = _matcher(pattern[literal_part:].lstrip("/"))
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
        if "://" in path:
            return path
        protocol, _, rest = asked.partition("://")
        return f"{protocol}://{path if rest.startswith('/') else path.lstrip('/')}"

    def serves_ranges(self, url: str) -> bool:
        """Whether a web server honours a request for part of a file."""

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
        """Open a local file without a buffer. A subclass may watch what is read from it."""
        return io.FileIO(path)

    def fetcher(self, url: str) -> Fetch:
        def exactly(filesystem: Any, path: str, start: int, end: int) -> bytes:
            content: bytes = filesystem.cat_file(path, start=start, end=end)
            if len(content) != end - start:
                raise OSError(f"the store sent {len(content):,} bytes where {end - start:,} were asked for")
            return content

        return lambda start, end: self._call(url, lambda filesystem, path: exactly(filesystem, path, start, end))

    @contextlib.contextmanager
    def download(self, url: str) -> Iterator[IO[bytes]]:
        """Open a temporary copy of all that the store sends, whatever size it lists."""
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
        """Write a file that appears whole or not at all. `guard` is called at the last moment before it does."""
        if is_local(url):
            write_local(url, [content], temporary_folder, guard)
            return
        guard()
        if protocol_of(url) in _ATOMIC_UPLOADS:
            self._call(url, lambda filesystem, path: filesystem.pipe_file(path, bytes(content)))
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
        """An object store has no empty folders."""
        if is_local(url):
            with contextlib.suppress(OSError):
                os.rmdir(url)

    def remove_all(self, urls: Iterable[str], guard: Guard = unguarded) -> None:
        """Remove files that lie in one store, many in a request where it allows. `guard` is called before each step."""
        ordered = sorted(urls)
        if ordered and not is_local(ordered[0]) and len(ordered) > REQUESTS_AT_ONCE:
            ordered = self._left_by_bulk_removal(ordered, guard)
        size, each = (1, map) if not ordered or is_local(ordered[0]) else (_REMOVED_AT_ONCE, at_once)
        for start in range(0, len(ordered), size):
            guard()
            list(each(self.remove, ordered[start : start + size]))

    def _left_by_bulk_removal(self, urls: list[str], guard: Guard) -> list[str]:
        """fsspec takes a path with * ? or [ for a pattern there, and S3's client hides the removals that failed."""
        if protocol_of(urls[0]) not in ("s3", "gs"):
            return urls

        refused = threading.Event()  # not every store with S3's API takes such a request

        def remove(batch: list[str]) -> None:
            guard()
            try:
                with contextlib.suppress(FileNotFoundError):
                    if not refused.is_set():
                        self._call(batch[0], lambda filesystem, _: filesystem.rm(batch))
            except StoreError:
                refused.set()

        plain = [url for url in urls if not glob.has_magic(url)]
        batches = (plain[start : start + _REMOVED_AT_ONCE] for start in range(0, len(plain), _REMOVED_AT_ONCE))
        list(at_once(remove, batches, room=4))
        listings = at_once(self.find, {url.rpartition("/")[0] for url in urls})
        return sorted({entry.path for listing in listings for entry in listing}.intersection(urls))

    def remove_folder(self, url: str) -> None:
        if is_local(url):
            shutil.rmtree(url, ignore_errors=True)
        else:
            self.remove_all(entry.path for entry in self.find(url))


def _matcher(pattern: str) -> Callable[[str], object]:
    """Matches the paths that a glob names, and all below them. `**.txt` means `**/*.txt`."""
    from fsspec.utils import glob_translate

    parts = [re.sub(r"^\*\*+(?=[^*])", "**/*", re.sub(r"(?<=[^*])\*\*+", "*", part)) for part in pattern.split("/")]
    whole = re.sub(r"\*{3,}", "**", "/".join(parts))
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
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(folder):  # a link that leads back up would never end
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
