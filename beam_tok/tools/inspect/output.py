"""Opening a finished output for the tools, and keeping them from writing among its files."""

import contextlib
import os
from functools import cached_property
from typing import Literal

from pydantic import PositiveInt, ValidationError

from beam_tok.config.source import StorageOptions
from beam_tok.errors import BeamTokError, ConfigError, RunError
from beam_tok.output.folder import DATA_FOLDERS, MANIFEST, TOKENIZER, WORK, Folder
from beam_tok.output.manifest import Manifest, Stored, StoredFile, read_manifest
from beam_tok.output.parquet import damaged, read_shard, reading
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.storage import join
from beam_tok.storage.urls import real_places
from beam_tok.tokens.encoder import read_tokenizer, stored_reference
from beam_tok.tools.inspect.decoding import Decoder, control_ids

_BYTES_GLANCED_AT = 32 * 10**6


class _Truncation(Stored):
    max_tokens: PositiveInt | None = None


class Source(Stored):
    name: str = ""
    path: tuple[str, ...] = ()
    dataset: str | None = None
    keep_columns: tuple[str, ...] = ()


class Settings(Stored):
    """Settings that shape the files. Unlike `Config`, this passes over keys that a later version added."""

    tokenizer: _Truncation = _Truncation()
    save_documents: bool | Literal["only"] = False
    save_dropped: bool = False
    on_bad_record: str = "fail"
    sources: tuple[Source, ...] = ()


def read_settings(folder: Folder, manifest: Manifest) -> Settings:
    try:
        return Settings.model_validate(manifest.config)
    except ValidationError as error:
        first = error.errors()[0]
        raise RunError(
            f"{folder.url_of(MANIFEST)} is damaged (config.{'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}). Run the job again to write it anew."
        ) from None


class Output:
    def __init__(self, path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> None:
        self.folder = Folder.at(path, storage_options)
        self.manifest = read_manifest(self.folder)
        self.settings = read_settings(self.folder, self.manifest)

    @cached_property
    def decoder(self) -> Decoder:
        info = self.manifest.tokenizer
        if info is None:
            raise ConfigError(f"{self.folder.url} holds documents but no rows: it was made with save_documents: only.")
        reference = stored_reference(self.folder, info)
        return Decoder(reference, info, control_ids(info, read_tokenizer(self.folder, info)))

    @cached_property
    def plan(self) -> Plan | None:
        """An output is whole without it."""
        with contextlib.suppress(ConfigError):
            return read_plan(self.folder)
        return None

    def files_in(self, folder: str) -> list[StoredFile]:
        return [stored for stored in self.manifest.files if stored.path.startswith(f"{folder}/")]

    def sizes(self) -> dict[str, int]:
        """The files that really lie in the data folders."""
        return {path: size for name in DATA_FOLDERS for path, size in self.folder.sizes(name).items()}

    def check_quickly(self) -> None:
        """Every file is there at its size, and the first few match their digests. Reading them all is for `verify`."""
        sizes, left = self.sizes(), _BYTES_GLANCED_AT
        for stored in (*self.manifest.shards, *self.manifest.files):
            if sizes.get(stored.path) != stored.bytes:  # a web server's listing gives no sizes
                self._check_size(stored)
            if (left := left - stored.bytes) >= 0 and stored.path.endswith(".parquet"):
                read_shard(self.folder, stored, columns=[])

    def _check_size(self, stored: StoredFile) -> None:
        with reading(self.folder, stored):
            entry = self.folder.storage.stat(self.folder.url_of(stored.path))
            if entry is None:
                raise FileNotFoundError
        if entry.size not in (None, stored.bytes):
            raise damaged(self.folder, stored, f"it has {entry.size:,} bytes, not {stored.bytes:,}")


def place_of(url: str) -> str:
    """One spelling for each file or folder, past all links, with a closing slash."""
    return join(real_places([url])[0], "")


def own_places(output: Folder) -> tuple[str, ...]:
    """The folders of an output that only its run writes to."""
    return tuple(place_of(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK))


def input_places(output: Folder) -> set[str]:
    """The files that an output's run reads. Only its plan tells, and an output is whole without that."""
    paths: set[str] = set()
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(output):
            paths = {span.file.path for unit in Workspace(output, plan.run).units(plan) for span in unit.spans}
    return {join(place, "") for place in real_places(paths)}
