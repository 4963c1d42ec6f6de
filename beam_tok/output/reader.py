"""Opening a finished output and reading its files, each checked against the manifest.

Everything that reads an output goes through `Output`: datasets, exports, the tools, Dagster, and a run that takes an
output as its source.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import IO, Literal, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import PositiveInt, ValidationError

from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError, RunError, listed, suggest
from beam_tok.output.folder import TOKENIZER, Folder, digest_of
from beam_tok.output.manifest import Manifest, Shard, Stored, StoredFile, TokenizerInfo, damaged_manifest, read_manifest
from beam_tok.output.parquet import Documents, open_parquet, unpack_documents
from beam_tok.storage import protocol_of
from beam_tok.storage.remote import StoreError

_QUICKLY_CHECKED_BYTES = 32 * 10**6
_COLUMN_READ_AHEAD = 1 << 14  # a column of ids is a small part of each row group


class _TokenizerSettings(Stored):
    max_tokens: PositiveInt | None = None


class _SourceSettings(Stored):
    name: str = ""
    path: tuple[str, ...] = ()
    dataset: str | None = None
    keep_columns: tuple[str, ...] = ()


class Settings(Stored):
    """The run's settings that shape its files. Unlike `Config`, this class ignores keys that a later version added."""

    tokenizer: _TokenizerSettings = _TokenizerSettings()
    save_documents: bool | Literal["only"] = False
    save_dropped: bool = False
    on_bad_record: str = "fail"
    sources: tuple[_SourceSettings, ...] = ()


class Output:
    """A finished output. A missing or damaged file raises a `RunError` that names the file and the fix.

    The manifest is read when it is first needed, so a worker that knows its shards from the plan never fetches it.
    No file stays open, so an `Output` can be pickled, and used after a fork.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @classmethod
    def at(cls, path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> Self:
        return cls(Folder.at(path, storage_options))

    @property
    def url(self) -> str:
        return self.folder.url

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    @cached_property
    def settings(self) -> Settings:
        try:
            return Settings.model_validate(self.manifest.config)
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged_manifest(self.folder, f"config.{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    @property
    def tokenizer(self) -> TokenizerInfo:
        """The tokenizer that made the shards. An output without tokens raises a `ConfigError`."""
        if self.manifest.tokenizer is None:
            raise ConfigError(
                f"{self.url} holds documents but no tokens: it was made with save_documents: only. "
                "Give it as the input of a run that tokenizes, and use that run's output."
            )
        return self.manifest.tokenizer

    def read_tokenizer(self) -> bytes:
        return read_tokenizer(self.folder, self.tokenizer)

    def shards_of(self, split: str | None = None, source: str | None = None) -> list[Shard]:
        """Return the shards of a split that hold a source, in the manifest's order. None stands for any."""
        return [s for s in self.manifest.shards if split in (None, s.split) and source in (None, *s.sources)]

    def files_in(self, name: str) -> list[StoredFile]:
        """Return the files in a folder of saved documents, dropped documents or bad records."""
        return [stored for stored in self.manifest.files if stored.path.startswith(f"{name}/")]

    def check_choice(self, kind: str, name: str, choices: Iterable[str]) -> None:
        """Raise a `ConfigError` unless a name that the user gave, such as a split's, is among the choices."""
        if name not in (choices := list(dict.fromkeys(choices))):
            hint = suggest(str(name), choices)
            raise ConfigError(f'{self.url} has no {kind} "{name}".{hint} It has {listed(choices)}.')

    def read(self, stored: StoredFile, columns: list[str] | None = None) -> pa.Table:
        """Return a shard or a file of saved documents as a table, after checking its digest."""
        with self.open_whole(stored) as file:
            return file.read(columns, use_threads=False)

    def read_documents(self, shard: StoredFile, columns: list[str] | None = None) -> Documents:
        """Return a shard's documents, each joined from its pieces."""
        with self.open_whole(shard) as file:
            return unpack_documents(file.read(columns, use_threads=False))

    def read_column(self, stored: StoredFile, name: str) -> pa.ChunkedArray:
        return self.read_columns(stored, [name])[name]

    def read_columns(self, stored: StoredFile, names: list[str]) -> pa.Table:
        """Return some columns without fetching the others. Only their pages' checksums are checked."""
        url = self.folder.url_of(stored.path)
        with self.reading(stored):
            if protocol_of(url) == "https" and not self.folder.storage.serves_ranges(url):
                return self.read(stored, names)
        with self.open_ranges(stored, _COLUMN_READ_AHEAD) as (file, _):
            return file.read(names, use_threads=False)

    def schema_of(self, stored: StoredFile) -> pa.Schema:
        """Return a file's schema, from its footer alone."""
        with self.open_ranges(stored, _COLUMN_READ_AHEAD) as (file, _):
            return file.schema_arrow

    @contextlib.contextmanager
    def open_whole(self, stored: StoredFile) -> Iterator[pq.ParquetFile]:
        """Fetch a whole file, and check its digest."""
        with self.reading(stored):
            content = self.folder.storage.read(self.folder.url_of(stored.path))
            if digest_of(content) != stored.digest:
                raise self.damaged(stored, "it doesn't match its checksum in the manifest")
            yield open_parquet(pa.BufferReader(content))

    @contextlib.contextmanager
    def open_ranges(self, stored: StoredFile, read_ahead: int) -> Iterator[tuple[pq.ParquetFile, IO[bytes]]]:
        """Open a file to read parts of it, and check its size. Yields the Parquet file, and the stream below it."""
        url = self.folder.url_of(stored.path)
        with self.reading(stored), self.folder.storage.open(url, stored.bytes, read_ahead) as stream:
            self._check_size(stored, stream.seek(0, os.SEEK_END))
            try:
                yield open_parquet(stream), stream
            except UnicodeDecodeError:
                raise self.damaged(stored, "its footer can't be read") from None

    def check_sizes(self, files: Sequence[StoredFile]) -> None:
        """Check that the files are there at their sizes. That takes one listing for each of their folders."""
        listings = self.folder.each(self.folder.sizes, {stored.path.partition("/")[0] for stored in files})
        sizes = {path: size for listing in listings for path, size in listing.items()}
        for stored in files:
            if sizes.get(stored.path) != stored.bytes:  # a web server's listing gives no sizes, so ask for the file's
                with self.reading(stored):
                    if (entry := self.folder.storage.stat(self.folder.url_of(stored.path))) is None:
                        raise FileNotFoundError(stored.path)
                self._check_size(stored, entry.size)

    def check_quickly(self) -> None:
        """Check the size of every file, and the digests of the first few. Only `verify` reads them all."""
        files, left = [*self.manifest.shards, *self.manifest.files], _QUICKLY_CHECKED_BYTES
        self.check_sizes(files)
        for stored in files:
            if (left := left - stored.bytes) >= 0 and stored.path.endswith(".parquet"):
                self.read(stored, columns=[])

    def _check_size(self, stored: StoredFile, size: int | None) -> None:
        if size not in (None, stored.bytes):
            raise self.damaged(stored, f"it has {size:,} bytes and the manifest lists {stored.bytes:,}")

    @contextlib.contextmanager
    def reading(self, stored: StoredFile) -> Iterator[None]:
        """Turn what Arrow or the store raises for a file into an error that names the file."""
        url = self.folder.url_of(stored.path)
        try:
            yield
        except FileNotFoundError:
            raise RunError(f"{url} is missing. Run the job again to repair it.") from None
        except (StoreError, PermissionError) as error:
            raise RunError(f"Can't read {url}: {error}. Check your access to it.") from None
        except (OSError, pa.ArrowException) as error:
            raise self.damaged(stored, error) from None

    def damaged(self, stored: StoredFile, problem: object) -> RunError:
        return RunError(f"{self.folder.url_of(stored.path)} is damaged: {problem}. Run the job again to repair it.")


def read_tokenizer(folder: Folder, info: TokenizerInfo) -> bytes:
    """Return the tokenizer's file, after checking its digest. Workers call this before there is a manifest."""
    content = folder.read(f"{TOKENIZER}/{info.file}")
    if digest_of(content) != info.sha256:
        raise RunError(f"{folder.url_of(TOKENIZER)}/{info.file} has changed. Run the job again to restore it.")
    return content


def digest_of_files(files: Sequence[StoredFile]) -> str:
    """Return one digest for the content of these files, in this order."""
    return digest_of(" ".join(stored.digest for stored in files).encode())
