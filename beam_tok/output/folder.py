"""An output folder, and where things lie in it."""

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

T = TypeVar("T")
R = TypeVar("R")

MANIFEST = "manifest.json"
CARD = "README.md"
TOKENIZER = "tokenizer"
DOCUMENTS = "documents"
DROPPED_DOCUMENTS = "dropped"
BAD_RECORDS = "bad_records"
DATA_FOLDERS = ("train", "validation", DOCUMENTS, DROPPED_DOCUMENTS, BAD_RECORDS)

# What a run needs in order to go on. Readers of Parquet folders pass over a hidden one.
WORK = ".beam_tok"
PLAN = f"{WORK}/plan.json"
RUN_RECORD = f"{WORK}/written.json"
RUN_FOLDER = re.compile(rf"{re.escape(WORK)}/([0-9a-f]{{16}}(?:-[0-9a-f]{{12}})?)/(.+)")  # a run's name, a path in it
CACHE = "beam_tok_stages"  # in the folder that `cache` names
TEMPORARY = f"{WORK}/tmp"

# In an export's folder. The last two take the place of export.json until the export is finished.
EXPORT_RECORD = "export.json"
EXPORT_CLAIM = f"{WORK}/export-claim.json"
EXPORT_MARKERS = f"{WORK}/export-marks"


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Folder:
    """Files by their path in the output. A failure names the file and the fix."""

    url: str
    storage: Storage
    guard: Guard = unguarded  # called before each change
    private_root: str = ""  # a local folder that holds this one, and that no other user may enter

    @classmethod
    def at(cls, path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> "Folder":
        return cls(absolute(os.fspath(path)), storage_with(storage_options))

    def url_of(self, path: str) -> str:
        return join(self.url, path) if path else self.url

    @contextlib.contextmanager
    def explaining(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError):  # as when a new owner has removed our files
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
        """The size of each file below a folder, by its path in the output."""
        with self.explaining("list", path):
            entries = self.storage.find(self.url_of(path))
        return {entry.path[len(self.url) + 1 :]: entry.size or 0 for entry in entries}

    def data_sizes(self) -> dict[str, int]:
        """The files that really lie in the data folders."""
        return {path: size for sizes in self.each(self.sizes, DATA_FOLDERS) for path, size in sizes.items()}

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`. Requests to a store go side by side."""
        return map(request, items) if is_local(self.url) else at_once(request, items)

    def write(self, path: str, content: bytes | memoryview) -> None:
        with self.explaining("write", path):
            if self.private_root:
                make_private(self.private_root)
            self.storage.write(self.url_of(path), content, temporary_folder=self.url_of(TEMPORARY), guard=self.guard)

    def update(self, path: str, content: bytes) -> None:
        """Write a file unless it already holds this."""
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
        """Those in their own folder, and those among these paths. A write that still needs its own then fails."""
        self.remove_all(filter(is_temporary, (*self.sizes(TEMPORARY), *beside)))
