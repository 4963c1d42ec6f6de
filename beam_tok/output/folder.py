"""An output folder: the names of its files, and access to them."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from beam_tok.config.credentials import storage_with
from beam_tok.config.source import StorageOptions
from beam_tok.errors import RunError
from beam_tok.storage import Storage, absolute, is_local, join
from beam_tok.storage.files import Guard, is_temporary, unguarded
from beam_tok.storage.permissions import make_private
from beam_tok.storage.remote import at_once
from beam_tok.storage.streaming import StreamedFile, begin_file

T = TypeVar("T")
R = TypeVar("R")

MANIFEST = "manifest.json"
CARD = "README.md"
TOKENIZER = "tokenizer"
DOCUMENTS = "documents"
DROPPED_DOCUMENTS = "dropped"
REMOVED_LINES = "removed"
BAD_RECORDS = "bad_records"
DATA_FOLDERS = ("train", "validation", DOCUMENTS, DROPPED_DOCUMENTS, REMOVED_LINES, BAD_RECORDS)

# This folder holds what a run needs in order to resume. It is hidden, so that readers of Parquet folders skip it.
WORK = ".beam_tok"
PLAN = f"{WORK}/plan.json"
RUN_RECORD = f"{WORK}/written.json"
RUN_FOLDER = re.compile(rf"{re.escape(WORK)}/([0-9a-f]{{16}}(?:-[0-9a-f]{{12}})?)/(.+)")  # a run's name, a path in it
CACHE = "beam_tok_stages"  # in the folder that `cache` names
TEMPORARY = f"{WORK}/tmp"
SLURM = f"{WORK}/slurm"  # holds a folder for each submission, with its script and logs

# In an export's folder. The last two take the place of export.json until the export is finished.
EXPORT_RECORD = "export.json"
EXPORT_CLAIM = f"{WORK}/export-claim.json"
EXPORT_MARKERS = f"{WORK}/export-marks"


def digest_of(content: bytes | memoryview) -> str:
    """Return the SHA-256 in hex, which is how the manifest and the receipts identify a file's content."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Folder:
    """Reads and writes files by their path within a folder. A failure is a `RunError` that names the file."""

    url: str
    storage: Storage
    guard: Guard = unguarded  # called before each change; it raises an error if another launch owns the output
    private_root: str = ""  # a local folder that holds this one, and that no other user may enter

    @classmethod
    def at(cls, path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> "Folder":
        return cls(absolute(os.fspath(path)), storage_with(storage_options))

    def url_of(self, path: str) -> str:
        return join(self.url, path) if path else self.url

    @contextlib.contextmanager
    def explaining(self, action: str, path: str) -> Iterator[None]:
        """Turn an OSError into a `RunError` that says what couldn't be done to which file."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError):  # a launch that took over the output may have removed the file
                self.guard()
            raise RunError(
                f"Can't {action} {self.url_of(path)}: {error.strerror or error}. "
                "Check the free space and your access there, then run the same command again."
            ) from error

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self.explaining("read", path):
            return self.storage.read(self.url_of(path), start, end)

    def read_if_present(self, path: str) -> bytes | None:
        with self.explaining("read", path):
            return self.storage.read_if_present(self.url_of(path))

    def exists(self, path: str) -> bool:
        with self.explaining("look for", path):
            return self.storage.stat(self.url_of(path)) is not None

    def sizes(self, path: str) -> dict[str, int]:
        """Return the size of each file below `path`, by its path within this folder."""
        with self.explaining("list", path):
            entries = self.storage.find(self.url_of(path))
        return {entry.path[len(self.url) + 1 :]: entry.size or 0 for entry in entries}

    def data_sizes(self) -> dict[str, int]:
        """Return the size of each file in the data folders, whether or not we wrote it."""
        return {path: size for sizes in self.each(self.sizes, DATA_FOLDERS) for path, size in sizes.items()}

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map a request over the items, in order. Requests to a remote store run concurrently."""
        return map(request, items) if is_local(self.url) else at_once(request, items)

    def write(self, path: str, content: bytes | memoryview) -> None:
        """Write a file atomically."""
        with self.explaining("write", path):
            if self.private_root:
                make_private(self.private_root)
            self.storage.write(self.url_of(path), content, temporary_folder=self.url_of(TEMPORARY), guard=self.guard)

    def copy_in(self, path: str, source: StreamedFile) -> None:
        """Write a file atomically, without holding its content."""
        with self.explaining("write", path):
            if self.private_root:
                make_private(self.private_root)
            file = begin_file(self.storage, self.url_of(path), most_bytes=source.size)
            try:
                for piece in source.pieces():
                    file.write(piece)
                self.guard()
                file.publish()
            finally:
                file.discard()

    def update(self, path: str, content: bytes) -> None:
        """Write a file, unless it already has this content."""
        if self.read_if_present(path) != content:
            self.write(path, content)

    def remove(self, path: str) -> None:
        self.guard()
        with self.explaining("remove", path):
            self.storage.remove(self.url_of(path))

    def remove_all(self, paths: Iterable[str]) -> None:
        with self.explaining("remove files in", ""):
            self.storage.remove_all(map(self.url_of, paths), self.guard)

    def remove_folder(self, path: str) -> None:
        self.guard()
        with self.explaining("remove", path):
            self.storage.remove_folder(self.url_of(path))

    def remove_if_empty(self, path: str) -> None:
        self.storage.remove_if_empty(self.url_of(path))

    def remove_temporaries(self, beside: Iterable[str]) -> None:
        """Remove the temporary files in our folder for them, and those among the paths `beside`.

        A write that is still under way loses its temporary file, and fails.
        """
        self.remove_all(filter(is_temporary, (*self.sizes(TEMPORARY), *beside)))
