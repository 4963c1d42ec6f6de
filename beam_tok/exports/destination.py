"""The folder that an export writes, and which of its files are ours."""

import logging
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from beam_tok.errors import ConfigError, RunError, listed
from beam_tok.exports.origin import in_threads
from beam_tok.exports.record import RECORD, Claim, Export
from beam_tok.shards.folder import DATA_FOLDERS, MANIFEST, PLAN, TOKENIZER, WORK, Folder
from beam_tok.storage import is_local, join, protocol_of
from beam_tok.storage.secrets import redact_urls

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Claim)

_CLAIM = f"{WORK}/export-claim.json"  # stands in for the record until the export is finished


class Destination:
    def __init__(self, folder: Folder, workers: int) -> None:
        self.folder, self._workers = folder, workers
        self._written: set[str] = set()
        self._claimed: set[str] = set()

    def check_apart_from(self, output: Folder) -> None:
        url = self.folder.url
        if redact_urls(url) != url:
            raise ConfigError("The URL after --to holds a password or signature. Give it through the environment.")
        if protocol_of(url) in ("https", "hf"):
            raise ConfigError("--to must be a folder or an object store, such as s3:// or gs://.")
        reserved = [_place(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK)]
        if _place(url) == _place(output.url) or _place(url).startswith(tuple(reserved)):
            raise ConfigError(
                f"An export to {url} would lie among the files of {output.url}. "
                f"Give --to a folder of its own, such as {output.url_of('export')}."
            )
        if self.folder.exists(""):
            raise ConfigError(f"{url} is a file. Give --to a folder.")
        if self.folder.exists(PLAN) or b'"beam_tok_version"' in (self.folder.read_if_present(MANIFEST) or b""):
            raise ConfigError(f"{url} is the output of a run. Give --to a folder of its own.")

    def claim(self, planned: Export, *, overwrite: bool) -> None:
        """Make room for the planned files, in an order that the next export understands wherever this one stops."""
        finished, stopped = self._stored(RECORD, Export), self._stored(_CLAIM, Claim)
        ours = {path for record in (finished, stopped) if record for path in record.files}
        self._check_foreign(set(planned.files), ours | ({RECORD} if finished else set()))
        difference = finished and _difference(finished, planned)
        if difference and not overwrite:
            raise ConfigError(
                f"{self.folder.url} holds an export {difference}. Replace it with --overwrite, or give another --to."
            )
        self._claimed = ours | set(planned.files)
        try:
            self.folder.write(_CLAIM, Claim(files=sorted(self._claimed)).model_dump_json().encode())
        except RunError as error:  # no work has begun, so this is a mistake in the command
            raise ConfigError(str(error)) from error
        if difference or not finished:  # the same export again gives the same files, so those stay usable meanwhile
            self.folder.remove(RECORD)
            self._remove(ours)

    def write(self, path: str, content: bytes | memoryview) -> None:
        self.folder.write(path, content)
        self._written.add(path)

    def finish(self, export: Export) -> Export:
        self._remove(self._claimed - self._written)
        export = export.model_copy(update={"files": sorted(self._written)})
        self.folder.write(RECORD, export.model_dump_json(indent=2).encode())
        self.folder.remove_folder(WORK)
        return export

    def _stored(self, path: str, kind: type[C]) -> C | None:
        try:
            return kind.model_validate_json(self.folder.read_if_present(path) or b"")
        except ValidationError:  # absent, or not ours
            return None

    def _check_foreign(self, planned: set[str], ours: set[str]) -> None:
        foreign = self._files_beside(planned) - ours
        if in_the_way := sorted(foreign & planned) + [RECORD] * (RECORD not in ours and self.folder.exists(RECORD)):
            raise ConfigError(
                f"{self.folder.url} holds files that beam-tok didn't write: {listed(in_the_way, 3)}. "
                "They are never replaced. Move them, or export to another folder."
            )
        globbed = {posixpath.dirname(path) for path in planned if path.endswith(".npy")}
        if alike := sorted(path for path in foreign if path.endswith(".npy") and posixpath.dirname(path) in globbed):
            logger.warning(
                f"{self.folder.url} holds .npy files that beam-tok didn't write: {listed(alike, 3)}. "
                "They stay, and a loader that reads *.npy will take them for shards."
            )

    def _files_beside(self, paths: set[str]) -> set[str]:
        """The files that are there, among these paths and in their folders."""
        on_top = {path for path in paths if "/" not in path}
        if any(path.endswith(".npy") for path in on_top):  # a flat export: one listing, not a request for each file
            return set(self.folder.sizes(""))
        below = {path for top in {path.partition("/")[0] for path in paths - on_top} for path in self.folder.sizes(top)}
        return below | set(filter(self.folder.exists, on_top))

    def _remove(self, paths: set[str]) -> None:
        """Remove those of the files that are there, and the folders that this leaves without a file."""
        present = self._files_beside(paths)
        # The shallowest go first: they are the ledgers and blends that would point at the others.
        list(in_threads(self.folder.remove, sorted(present & paths, key=lambda path: path.count("/")), self._workers))
        emptied = _folders_above(present & paths) - _folders_above(present - paths)
        for folder in emptied:
            if posixpath.dirname(folder) not in emptied:
                self.folder.remove_folder(folder)


def _folders_above(paths: Iterable[str]) -> set[str]:
    return {path[:end] for path in paths for end, character in enumerate(path) if character == "/"}


def _place(url: str) -> str:
    """One spelling for each folder, with a closing slash."""
    if is_local(url):
        return join(Path(os.path.normcase(os.path.realpath(url))).as_posix(), "")
    return join(f"{protocol_of(url)}://{url.partition('://')[2].lstrip('/')}", "")


def _difference(old: Export, new: Export) -> str | None:
    if old.format != new.format:
        return f"in the {old.format} format"
    if old.settings != new.settings:
        changed = (f"{key} {value}" for key, value in old.settings.items() if new.settings.get(key) != value)
        return f"with other settings ({listed(changed)})"
    return "of other shards" if old.made_from != new.made_from else None
