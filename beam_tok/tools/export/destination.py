"""The folder that an export writes to. Only unchanged files of an earlier export are replaced there."""

import hashlib
import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import xxhash

from beam_tok.errors import ConfigError, RunError, listed
from beam_tok.output.folder import EXPORT_CLAIM, EXPORT_RECORD, MANIFEST, PLAN, TEMPORARY, Folder
from beam_tok.output.ownership import Export, ExportRecord, Status, checksum_of, is_our_manifest, record_exported
from beam_tok.storage import absolute, is_local, protocol_of
from beam_tok.storage.secrets import redact_urls
from beam_tok.storage.streaming import BUFFER, begin_file
from beam_tok.tools.export.origin import Origin
from beam_tok.tools.inspect.output import input_places, own_places, place_of

logger = logging.getLogger(__name__)


TRAIN_BLEND, SPLITS_BLEND, FULL_BLEND = "blend.txt", "blend.json", "blend_full_validation.json"
_EDITED_BY_USERS = (TRAIN_BLEND, SPLITS_BLEND, FULL_BLEND)
_COPIED_AT_ONCE = 8 << 20


def stored_checksum(folder: Folder, path: str) -> str | None:
    """Return a file's checksum, or None if the path is no file, as with a folder or a broken link."""
    url = folder.url_of(path)
    with folder.explaining("read", path):
        if (entry := folder.storage.stat(url)) is None:
            return None
        with folder.storage.open(url, entry.size or 0) as stream:
            return hashlib.file_digest(cast(Any, stream), cast(Any, xxhash.xxh3_128)).hexdigest()


def is_link(folder: Folder, path: str) -> bool:
    return is_local(folder.url) and os.path.islink(folder.url_of(path))


class StreamedFile:
    """A file that is written in pieces while its checksum is computed. If `stores` is false, nothing is written."""

    def __init__(self, folder: Folder, path: str, most_bytes: int, buffer: int = BUFFER, stores: bool = True) -> None:
        self._folder, self.path, self._hash, self._file = folder, path, xxhash.xxh3_128(), None
        if stores:
            with folder.explaining("write", path):
                self._file = begin_file(folder.storage, folder.url_of(path), most_bytes=most_bytes, buffer=buffer)

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def write(self, piece: bytes | memoryview) -> None:
        self._hash.update(piece)
        if self._file:
            with self._folder.explaining("write", self.path):
                self._file.write(piece)

    def publish(self) -> None:
        if self._file:
            with self._folder.explaining("write", self.path):
                self._file.publish()

    def close(self) -> None:
        """Discard the file, unless it has been published."""
        if self._file:
            self._file.discard()


def copy_file(folder: Folder, path: str, to: str) -> None:
    url = folder.url_of(path)
    with folder.explaining("read", path):
        entry = folder.storage.stat(url)
        size = (entry and entry.size) or 0
        with folder.storage.open(url, size) as stream, closing(StreamedFile(folder, to, size)) as copy:
            while piece := stream.read(_COPIED_AT_ONCE):
                copy.write(piece)
            copy.publish()


@dataclass(frozen=True)
class Files:
    """Writes an export's files and records them. Each task gets one that knows only its own paths."""

    folder: Folder
    found: Mapping[str, str]  # the checksums of our files that are there already, which may be replaced
    kept: set[str]  # edited or linked files that stay, and take the place of ours
    intact: set[str]  # files that a repair found unchanged, and needn't write again
    written: dict[str, str] = field(default_factory=dict)  # the checksums of the files so far

    def only(self, paths: Iterable[str]) -> "Files":
        own = set(paths)
        found = {path: self.found[path] for path in own if path in self.found}
        return Files(self.folder, found, own & self.kept, own & self.intact)

    def write(self, path: str, content: bytes | memoryview) -> None:
        """Record and write a small file, unless it is there already."""
        checksum = checksum_of(content)
        if path not in self.kept and self.found.get(path) != checksum:
            record_exported(self.folder, path, checksum)
            self.folder.write(path, content)
        self.written[path] = checksum

    def stream(self, path: str, most_bytes: int, buffer: int = BUFFER) -> closing[StreamedFile]:
        """Open a large file, which appears when it is given to `publish`.

        Its content must follow from the shards and the settings alone, because a repair doesn't write an intact file
        again.
        """
        is_there = path in self.kept or path in self.intact
        return closing(StreamedFile(self.folder, path, most_bytes, buffer, stores=not is_there))

    def publish(self, file: StreamedFile) -> None:
        if file.path not in self.kept and self.found.get(file.path) != file.checksum:
            if file.path in self.intact:
                url = self.folder.url_of(file.path)
                raise RunError(f"{url} is not what these shards give. Remove it, and run the same command again.")
            record_exported(self.folder, file.path, file.checksum)
            file.publish()
        self.written[file.path] = file.checksum


class _Survey(NamedTuple):
    present: set[str]  # the files at the planned and the recorded paths, and beside them
    repairs: bool  # whether the folder holds this very export, finished


class Destination:
    """Makes room for an export, and finishes it. The launcher calls `check_place` and `check`, and the job the rest."""

    def __init__(
        self, folder: Folder, origin: Origin, *, overwrite: bool, warn: Callable[[str], None] = logger.warning
    ) -> None:
        self.folder, self._origin, self._overwrite, self._warn = folder, origin, overwrite, warn
        self._found: dict[str, str] = {}  # as in `Files`
        self._kept: set[str] = set()

    @cached_property
    def _record(self) -> ExportRecord:
        return ExportRecord.read(self.folder)

    def check_place(self) -> None:
        """Raise an error if the folder can't take an export, and warn if it lies in the run's input."""
        url = self.folder.url
        if redact_urls(url) != url:
            raise ConfigError("The URL after --to holds a password or signature. Give it through the environment.")
        if protocol_of(url) in ("https", "hf"):
            raise ConfigError("--to must be a folder or an object store, such as s3:// or gs://.")
        self._check_folders([""])
        if self.folder.exists(""):
            raise ConfigError(f"{url} is a file. Give --to a folder.")
        if self.folder.exists(PLAN) or is_our_manifest(self.folder.read_if_present(MANIFEST) or b""):
            raise ConfigError(f"{url} is the output of a run. Give --to a folder of its own.")
        for source in self._origin.settings.sources:
            if place_of(url).startswith(tuple(place_of(absolute(path)) for path in source.path)):
                self._warn(
                    f'{url} lies in the input of source "{source.name}", so the next run may read the '
                    "export's files as data. Move the export, or add them to that source's exclude."
                )

    def _check_folders(self, folders: Iterable[str]) -> None:
        """Raise an error if a folder leads into the output's own folders, or if two are linked to one place."""
        output, seen = self._origin.folder, dict[str, str]()
        reserved = own_places(output)
        for url in map(self.folder.url_of, sorted(folders)):
            place = place_of(url)
            if place == place_of(output.url) or place.startswith(reserved):
                raise ConfigError(
                    f"An export to {url} would lie among the files of {output.url}. "
                    f"Give --to a folder of its own, such as {output.url_of('export')}."
                )
            if seen.setdefault(place, url) != url:
                raise ConfigError(f"{seen[place]} and {url} are one folder. Link each to a folder of its own.")

    def recorded(self) -> list[str]:
        """Return the paths at which earlier exports wrote, or were about to."""
        return sorted(self._record.paths())

    def check(self, planned: Export) -> _Survey:
        """Raise an error if the files that are there rule the planned export out, as far as their names tell."""
        needed, recorded, earlier = set(planned.files), self._record.paths(), self._record.finished
        self._check_folders(set(map(posixpath.dirname, needed)))
        difference = earlier and _difference(earlier, planned)
        present = self._files_beside(needed | recorded)
        self._refuse_foreign(((present & needed) - recorded) | self._foreign_records())
        if difference and not self._overwrite:
            raise ConfigError(
                f"{self.folder.url} holds an export {difference}. Replace it with --overwrite, or give another --to."
            )
        return _Survey(present, bool(earlier and not difference))

    def claim(self, planned: Export, checksums: Mapping[str, str]) -> Files:
        """Make room for the planned files, in an order that the next export understands wherever this one stops.

        `checksums` are those of the recorded files that are there.
        """
        needed, recorded, earlier = set(planned.files), self._record.paths(), self._record.finished
        present, repairs = self.check(planned)
        to_set_aside = self._sort_out(present & recorded, needed, checksums, repairs=repairs)
        self.folder.remove_temporaries(present)
        self._warn_of_foreign(present - self._found.keys() - needed, needed, recorded)
        try:
            self._set_aside(to_set_aside)
            self._record.begin(needed, self._found)
        except RunError as error:  # no work has begun, so this is a mistake in the command
            raise ConfigError(str(error)) from error
        if not repairs:  # a repair writes the same files again, so there the old ones stay usable meanwhile
            self.folder.remove(EXPORT_RECORD)
            self._remove(self._found)
            return Files(self.folder, {}, self._kept, set())
        intact = {path for path, _ in self._found.items() & ((earlier and earlier.checksums) or {}).items()}
        return Files(self.folder, self._found, self._kept, intact)

    def finish(self, export: Export, files: Files) -> Export:
        """Remove the earlier export's files that weren't written again, and write export.json."""
        self._remove(files.found.keys() - files.written.keys())
        if not self._origin.threads:  # a cluster's job continues when a worker is killed in the middle of a file
            self.folder.remove_temporaries(self._files_beside(set(files.written)))
        written = dict(sorted(files.written.items()))
        export = export.model_copy(update={"files": list(written), "checksums": written})
        earlier = self._record.finished
        if earlier and earlier == export.model_copy(update={"beam_tok_version": earlier.beam_tok_version}):
            export = earlier  # the files are the same, so an older release's export.json stays as it is
        self._remove(self._record.finish(export), [TEMPORARY])
        return export

    def _foreign_records(self) -> set[str]:
        """Return the paths that our record needs, and at which something else lies."""
        foreign = set()
        if is_link(self.folder, EXPORT_RECORD) or (not self._record.finished and self._is_taken(EXPORT_RECORD)):
            foreign.add(EXPORT_RECORD)
        if not self._record.unfinished and self.folder.read_if_present(EXPORT_CLAIM):
            foreign.add(EXPORT_CLAIM)
        return foreign

    def _sort_out(
        self, recorded: set[str], needed: set[str], checksums: Mapping[str, str], *, repairs: bool
    ) -> dict[str, str]:
        """Decide what becomes of each recorded file that is there.

        Return the checksums of the files that must be replaced although they may hold a user's changes.
        """
        paths, changed, foreign = sorted(recorded), dict[str, str](), set[str]()
        inputs = input_places(self._origin.folder) if paths else set()
        for path, checksum in zip(paths, map(checksums.get, paths), strict=True):
            status = self._record.status(path, checksum) if checksum else Status.FOREIGN
            # The first release recorded only names. We trust those, except for the files that users edit.
            is_ours = status is Status.OURS or (status is Status.UNPROVEN and path not in _EDITED_BY_USERS)
            if checksum is None or is_link(self.folder, path) or place_of(self.folder.url_of(path)) in inputs:
                (self._kept if repairs and is_ours else foreign).add(path)
            elif is_ours or checksum == checksum_of(b""):  # a power cut can leave a file empty
                self._found[path] = checksum
            elif path not in needed or not (repairs or status is Status.UNPROVEN):
                foreign.add(path)
            elif repairs and path in _EDITED_BY_USERS:
                self._kept.add(path)
                self._warn(f"{self.folder.url_of(path)} was edited, so it stays. Remove it to have it written again.")
            else:
                changed[path] = checksum
        self._refuse_foreign(foreign & needed)
        return changed

    def _set_aside(self, changed: dict[str, str]) -> None:
        """Copy files to names that no loader reads, before they are replaced. A user's edit looks like damage."""
        for path, checksum in changed.items():
            copy = f"{path}.changed-{checksum[:8]}"
            if not self._is_taken(copy):
                copy_file(self.folder, path, copy)
            elif stored_checksum(self.folder, copy) != checksum:
                self._refuse_foreign({copy})
            record_exported(self.folder, path, checksum)
            self._found[path] = checksum
            self._warn(
                f"{self.folder.url_of(path)} is not on record as beam-tok wrote it, so it is written again. What it "
                f"held is kept in {posixpath.basename(copy)}; remove that if you don't need it."
            )

    def _refuse_foreign(self, in_the_way: set[str]) -> None:
        if in_the_way:
            raise ConfigError(
                f"{self.folder.url} holds files that beam-tok didn't write, or that were changed, linked or read by "
                f"the run since: {listed(sorted(in_the_way), 3)}. They are never replaced. "
                "Move them, or export to another folder."
            )

    def _warn_of_foreign(self, staying: set[str], needed: set[str], recorded: set[str]) -> None:
        if changed := sorted(staying & recorded):
            self._warn(
                f"Files of the earlier export in {self.folder.url} were changed, linked or read by the run since, "
                f"so they stay: {listed(changed, 3)}."
            )
        globbed = {posixpath.dirname(path) for path in needed if path.endswith(".npy")}
        if alike := sorted(path for path in staying if path.endswith(".npy") and posixpath.dirname(path) in globbed):
            self._warn(
                f"{self.folder.url} holds .npy files that beam-tok didn't write: {listed(alike, 3)}. "
                "They stay, and a loader that reads *.npy will take them for shards."
            )

    def _is_taken(self, path: str) -> bool:
        return os.path.lexists(self.folder.url_of(path)) if is_local(self.folder.url) else self.folder.exists(path)

    def _files_beside(self, paths: set[str]) -> set[str]:
        """Return the files that exist at these paths, and all others in their folders."""
        on_top = {path for path in paths if "/" not in path}
        is_flat = any(path.endswith(".npy") for path in on_top)  # then one listing saves a request for each file
        folders = {""} if is_flat else {path.partition("/")[0] for path in paths - on_top}
        found = {path for folder in folders for path in self.folder.sizes(folder)}
        # A local listing leaves out folders and links to folders, which can be in the way too.
        unlisted = paths - found if is_local(self.folder.url) else set() if is_flat else on_top
        return found | set(filter(self._is_taken, unlisted))

    def _remove(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        """Remove the files, and the folders that this leaves empty."""
        # Blends and Levanter's ledgers point at the files below them, so the paths nearest the top are removed first.
        ordered = sorted(paths, key=lambda path: path.count("/"))
        list(self.folder.each(self.folder.remove, ordered))
        above = {path[:end] for path in ordered for end, character in enumerate(path) if character == "/"}
        for folder in sorted({*above, *folders}, reverse=True):
            self.folder.remove_if_empty(folder)


def _difference(old: Export, new: Export) -> str | None:
    """Describe why `new` can't be made by repairing `old`, or return None if it can."""
    if old.checksums is None:
        return "of an older release, which is still usable but has no checksums to check or repair it by"
    if old.format != new.format:
        return f"in the {old.format} format"
    if old.settings != new.settings:
        changed = [f"{key} {value}" for key, value in old.settings.items() if new.settings.get(key) != value]
        changed += [f"no {key}" for key in new.settings if key not in old.settings]
        return f"with other settings ({listed(changed)})"
    return "of other shards" if old.made_from != new.made_from else None
