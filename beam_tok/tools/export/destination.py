"""The folder that an export writes, and export.json. Only unchanged files of an earlier export are replaced."""

import hashlib
import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar, cast

import xxhash
from pydantic import ValidationError

from beam_tok.errors import ConfigError, RunError, listed
from beam_tok.output.folder import EXPORT_CLAIM, EXPORT_RECORD, MANIFEST, PLAN, TEMPORARY, WORK, Folder
from beam_tok.output.manifest import InnerPath, Stored
from beam_tok.output.ownership import is_our_manifest
from beam_tok.storage import absolute, is_local, protocol_of
from beam_tok.storage.secrets import redact_urls
from beam_tok.storage.streaming import BUFFER, begin_file
from beam_tok.tools.export.origin import Origin, in_threads
from beam_tok.tools.inspect.output import input_places, own_places, place_of

logger = logging.getLogger(__name__)


TRAIN_BLEND, SPLITS_BLEND = "blend.txt", "blend.json"

# For each folder of an export, numbers by the names that `Contents` has.
FolderCounts = dict[str, Counter[str]]


class Contents(Stored):
    sequences: int = 0  # documents; with npy, rows
    tokens: int = 0
    padding: int = 0
    tokens_dropped: int = 0


class Claim(Stored):
    """The files that an export may have written. No others are ever replaced or removed."""

    files: list[InnerPath]
    checksums: dict[str, str] | None = None  # XXH3-128, by path; the first release kept none


class Export(Claim):
    """The record of a finished export."""

    beam_tok_version: str
    format: str
    settings: dict[str, Any]
    made_from: str  # a digest of the shards' digests
    folders: dict[str, Contents]


C = TypeVar("C", bound=Claim)

_MARKS = f"{WORK}/export-marks"
_MARK = re.compile(rf"{_MARKS}/[0-9a-f]{{32}}")
_WEIGHT = re.compile(rb'^\s*"?(\d{1,18})[" ]', re.M)


def checksum_of(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def stored_checksum(folder: Folder, path: str) -> str | None:
    """None for what is no file, such as a broken link."""
    url = folder.url_of(path)
    with folder.explaining("read", path):
        if (entry := folder.storage.stat(url)) is None:
            return None
        with folder.storage.open(url, entry.size or 0) as stream:
            return hashlib.file_digest(cast(Any, stream), cast(Any, xxhash.xxh3_128)).hexdigest()


def is_link(folder: Folder, path: str) -> bool:
    return is_local(folder.url) and os.path.islink(folder.url_of(path))


def mark_of(path: str, checksum: str) -> str:
    """An empty file of this name is written before each file, so that a stopped export has a record of it too."""
    return f"{_MARKS}/{checksum_of(f'{path} {checksum}'.encode())}"


def marks_in(folder: Folder) -> set[str]:
    return set(filter(_MARK.fullmatch, folder.sizes(_MARKS)))


class Records:
    """What earlier exports to a folder say that they wrote."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.finished, self.stopped = self._stored(EXPORT_RECORD, Export), self._stored(EXPORT_CLAIM, Claim)
        self._records = [record for record in (self.finished, self.stopped) if record]
        self._marks = marks_in(folder)
        self._by_name = {path for record in self._records if record.checksums is None for path in record.files}
        self.paths = {path for record in self._records for path in record.files}

    def _stored(self, path: str, kind: type[C]) -> C | None:
        try:
            return kind.model_validate_json(self._folder.read_if_present(path) or b"")
        except ValidationError:  # absent, or not ours
            return None

    def vouch_for(self, path: str, checksum: str) -> bool:
        if path in self._by_name:
            return not self._has_other_weights(path)
        known = [record.checksums.get(path) for record in self._records if record.checksums]
        return checksum in known or mark_of(path, checksum) in self._marks

    def _has_other_weights(self, path: str) -> bool:
        """The first release kept no checksums. But a blend's weights, which users do edit, added up to its tokens."""
        if path not in (TRAIN_BLEND, SPLITS_BLEND) or not self.finished:
            return False
        split = "train/" if path == TRAIN_BLEND else ""
        tokens = sum(own.tokens for name, own in self.finished.folders.items() if name.startswith(split))
        return sum(map(int, _WEIGHT.findall(self._folder.read(path)))) != tokens


_COPIED_AT_ONCE = 8 << 20


class StreamedFile:
    """Unless it `stores`, it only takes the checksum."""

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
        """What has not been published is dropped."""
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


class Destination:
    def __init__(self, folder: Folder, origin: Origin, *, overwrite: bool) -> None:
        self.folder, self._origin, self._overwrite = folder, origin, overwrite
        self._found: dict[str, str] = {}  # checksums of the files that are there and may go
        self._kept: set[str] = set()  # files that stay, in the place of ours
        self._sound: set[str] = set()  # files that a mend found just as the record has them
        self._written: dict[str, str] = {}

    @cached_property
    def _records(self) -> Records:
        return Records(self.folder)

    def is_asked_to_mend(self, format: str, settings: dict[str, Any]) -> bool:
        """Whether a finished export of these shards is there, with just these settings, and is to stay."""
        old = None if self._overwrite else self._records.finished
        return old is not None and (old.format, old.settings, old.made_from) == (format, settings, self._origin.digest)

    def check_place(self) -> None:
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
                logger.warning(
                    f'{url} lies in the input of source "{source.name}", so the next run may read the '
                    "export's files as data. Move the export, or add them to that source's exclude."
                )

    def _check_folders(self, folders: Iterable[str]) -> None:
        """Any of them may be a link."""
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

    def claim(self, planned: Export) -> None:
        """Make room for the planned files, in an order that the next export understands wherever this one stops."""
        needed, records = set(planned.files), self._records
        self._check_folders(set(map(posixpath.dirname, needed)))
        difference = records.finished and _difference(records.finished, planned)
        mends = bool(records.finished and not difference)
        present = self._files_beside(needed | records.paths)
        self._refuse_foreign(((present & needed) - records.paths) | self._foreign_records(records))
        if difference and not self._overwrite:
            raise ConfigError(
                f"{self.folder.url} holds an export {difference}. Replace it with --overwrite, or give another --to."
            )
        to_set_aside = self._sort_out(present & records.paths, needed, records, mends=mends)
        self.folder.remove_temporaries(present)
        self._warn_of_foreign(present - self._found.keys() - needed, needed, records)
        claim = Claim(files=sorted(needed | self._found.keys()), checksums=self._found)
        try:
            self._set_aside(to_set_aside)
            self.folder.write(EXPORT_CLAIM, claim.model_dump_json().encode())
        except RunError as error:  # no work has begun, so this is a mistake in the command
            raise ConfigError(str(error)) from error
        if not mends:  # the same export again gives the same files, so those stay usable meanwhile
            self.folder.remove(EXPORT_RECORD)
            self._remove(self._found)
            self._found = {}
        elif records.finished and records.finished.checksums:
            self._sound = {path for path, _ in self._found.items() & records.finished.checksums.items()}

    def write(self, path: str, content: bytes | memoryview) -> None:
        checksum = checksum_of(content)
        if path not in self._kept and self._found.get(path) != checksum:
            self.folder.write(mark_of(path, checksum), b"")
            self.folder.write(path, content)
        self._written[path] = checksum

    def stream(self, path: str, most_bytes: int, buffer: int = BUFFER) -> closing[StreamedFile]:
        """For a large file whose content follows from the shards and the settings. It appears on `publish`."""
        is_there = path in self._kept or path in self._sound
        return closing(StreamedFile(self.folder, path, most_bytes, buffer, stores=not is_there))

    def publish(self, file: StreamedFile) -> None:
        if file.path not in self._kept and self._found.get(file.path) != file.checksum:
            if file.path in self._sound:
                url = self.folder.url_of(file.path)
                raise RunError(f"{url} is not what these shards give. Remove it, and run the same command again.")
            self.folder.write(mark_of(file.path, file.checksum), b"")
            file.publish()
        self._written[file.path] = file.checksum

    def finish(self, export: Export) -> Export:
        self._remove(self._found.keys() - self._written.keys())
        written = dict(sorted(self._written.items()))
        export = export.model_copy(update={"files": list(written), "checksums": written})
        self.folder.write(EXPORT_RECORD, export.model_dump_json(indent=2).encode())
        self._remove({EXPORT_CLAIM, *marks_in(self.folder)}, [TEMPORARY])
        return export

    def _foreign_records(self, records: Records) -> set[str]:
        foreign = (
            {EXPORT_RECORD}
            if is_link(self.folder, EXPORT_RECORD) or (not records.finished and self._is_taken(EXPORT_RECORD))
            else set()
        )
        return foreign | (
            {EXPORT_CLAIM} if not records.stopped and self.folder.read_if_present(EXPORT_CLAIM) else set()
        )

    def _sort_out(self, recorded: set[str], needed: set[str], records: Records, *, mends: bool) -> dict[str, str]:
        """Decide on each recorded file that is there. Return the changed ones that mending must replace."""
        paths, changed, foreign = sorted(recorded), dict[str, str](), set[str]()
        inputs = input_places(self._origin.folder) if paths else set()
        checksums = in_threads(lambda path: stored_checksum(self.folder, path), paths, self._origin.workers)
        for path, checksum in zip(paths, checksums, strict=True):
            is_unchanged = checksum is not None and records.vouch_for(path, checksum)
            if checksum is None or is_link(self.folder, path) or place_of(self.folder.url_of(path)) in inputs:
                (self._kept if mends and is_unchanged else foreign).add(path)
            elif is_unchanged or checksum == checksum_of(b""):  # a power cut can leave a file empty
                self._found[path] = checksum
            elif not mends or path not in needed:
                foreign.add(path)
            elif path in (TRAIN_BLEND, SPLITS_BLEND):
                self._kept.add(path)
                logger.warning(
                    f"{self.folder.url_of(path)} was edited, so it stays. Remove it to have it written anew."
                )
            else:
                changed[path] = checksum
        self._refuse_foreign(foreign & needed)
        return changed

    def _set_aside(self, changed: dict[str, str]) -> None:
        """Nothing tells damage from a user's change, so a copy is kept under a name that no loader reads."""
        for path, checksum in changed.items():
            copy = f"{path}.changed-{checksum[:8]}"
            if not self._is_taken(copy):
                copy_file(self.folder, path, copy)
            elif stored_checksum(self.folder, copy) != checksum:
                self._refuse_foreign({copy})
            self.folder.write(mark_of(path, checksum), b"")
            self._found[path] = checksum
            logger.warning(
                f"{self.folder.url_of(path)} was damaged or changed, so it is written anew. What it held is kept in "
                f"{posixpath.basename(copy)}; remove that if you don't need it."
            )

    def _refuse_foreign(self, in_the_way: set[str]) -> None:
        if in_the_way:
            raise ConfigError(
                f"{self.folder.url} holds files that beam-tok didn't write, or that were changed, linked or read by "
                f"the run since: {listed(sorted(in_the_way), 3)}. They are never replaced. "
                "Move them, or export to another folder."
            )

    def _warn_of_foreign(self, staying: set[str], needed: set[str], records: Records) -> None:
        if changed := sorted(staying & records.paths):
            logger.warning(
                f"Files of the earlier export in {self.folder.url} were changed, linked or read by the run since, "
                f"so they stay: {listed(changed, 3)}."
            )
        globbed = {posixpath.dirname(path) for path in needed if path.endswith(".npy")}
        if alike := sorted(path for path in staying if path.endswith(".npy") and posixpath.dirname(path) in globbed):
            logger.warning(
                f"{self.folder.url} holds .npy files that beam-tok didn't write: {listed(alike, 3)}. "
                "They stay, and a loader that reads *.npy will take them for shards."
            )

    def _is_taken(self, path: str) -> bool:
        return os.path.lexists(self.folder.url_of(path)) if is_local(self.folder.url) else self.folder.exists(path)

    def _files_beside(self, paths: set[str]) -> set[str]:
        """The files that are there, among these paths and in their folders."""
        on_top = {path for path in paths if "/" not in path}
        is_flat = any(path.endswith(".npy") for path in on_top)  # then one listing, not a request for each file
        folders = {""} if is_flat else {path.partition("/")[0] for path in paths - on_top}
        found = {path for folder in folders for path in self.folder.sizes(folder)}
        # A local listing passes over folders and links to them.
        unlisted = paths - found if is_local(self.folder.url) else set() if is_flat else on_top
        return found | set(filter(self._is_taken, unlisted))

    def _remove(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        """Remove the files, and the folders that this leaves empty."""
        # The shallowest go first: they are the ledgers and blends that would point at the others.
        ordered = sorted(paths, key=lambda path: path.count("/"))
        list(in_threads(self.folder.remove, ordered, self._origin.workers))
        above = {path[:end] for path in ordered for end, character in enumerate(path) if character == "/"}
        for folder in sorted({*above, *folders}, reverse=True):
            self.folder.remove_if_empty(folder)


def _difference(old: Export, new: Export) -> str | None:
    if old.format != new.format:
        return f"in the {old.format} format"
    if old.settings != new.settings:
        changed = [f"{key} {value}" for key, value in old.settings.items() if new.settings.get(key) != value]
        changed += [f"no {key}" for key in new.settings if key not in old.settings]
        return f"with other settings ({listed(changed)})"
    return "of other shards" if old.made_from != new.made_from else None
