"""The record of which files beam-tok wrote. No other file is ever removed or replaced.

Runs, exports and HTML pages all ask here, and get a `Status` for an answer. A file is always recorded before it is
written, so a kill at any moment leaves none of our files unrecorded. The record is stored in up to three parts:

             by the launcher               by parallel writers      once the work is finished
    a run    .beam_tok/written.json        a receipt for a block    manifest.json
    export   .beam_tok/export-claim.json   a marker for a file      export.json
    a page   a comment in the page itself, since a page has no folder of its own
"""

import contextlib
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self, TypeVar

import xxhash
from pydantic import Field, ValidationError

from beam_tok.errors import RunError
from beam_tok.output.card import curation_notes, dataset_card, in_earlier_words, training_notes, with_patterns
from beam_tok.output.folder import (
    BAD_RECORDS,
    CARD,
    EXPORT_CLAIM,
    EXPORT_MARKERS,
    EXPORT_RECORD,
    MANIFEST,
    PLAN,
    RUN_FOLDER,
    RUN_RECORD,
    TOKENIZER,
    WORK,
    Folder,
    digest_of,
)
from beam_tok.output.manifest import InnerPath, Manifest, Stored, TokenizerInfo, read_manifest
from beam_tok.output.receipts import read_receipt
from beam_tok.storage import absolute
from beam_tok.storage.store import from_checked_json, to_checked_json
from beam_tok.storage.urls import real_places


class Status(Enum):
    """What the record says about a file."""

    OURS = auto()  # we wrote it, and it is as we wrote it
    CHANGED = auto()  # we wrote a file at this path, but it has been edited, replaced or damaged since
    UNPROVEN = auto()  # it may be ours, but the first release recorded no digest for it
    FOREIGN = auto()  # we have no record of it


@dataclass(frozen=True)
class Record:
    """The files that we wrote in one folder. Paths are relative to that folder."""

    folder: Folder
    digests: Mapping[str, list[str]]  # by path: the digest of each content that we wrote there, or are about to

    def status(self, path: str, digest: str) -> Status:
        """Return the status of the file at `path`, whose content has this digest."""
        if self._has_digest(path, digest):
            return Status.OURS
        if path in self.digests:
            return Status.CHANGED
        return Status.UNPROVEN if self._may_have_written(path) else Status.FOREIGN

    def paths(self) -> set[str]:
        """Return the paths outside the hidden folder at which we wrote a file, whatever is there now."""
        return set(self.digests)

    def _has_digest(self, path: str, digest: str) -> bool:
        return digest in self.digests.get(path, ())

    def _may_have_written(self, path: str) -> bool:
        return False


def recorded_paths(folder: Folder) -> set[str]:
    """Return the paths that a run or an export wrote in any folder. A stranger's folder has none."""

    def has_our(listing: str) -> bool:
        with contextlib.suppress(RunError):
            return is_our_manifest(folder.read_if_present(listing) or b"")
        return False

    paths = set()
    with contextlib.suppress(RunError):  # if an unreadable file is read as data, that will give the better error
        paths |= ExportRecord.read(folder).paths()
    if has_our(EXPORT_RECORD):
        paths.add(EXPORT_RECORD)
    if has_our(MANIFEST) or folder.exists(PLAN) or folder.exists(RUN_RECORD):
        paths |= {MANIFEST, *RunRecord.read(folder).paths()}
    return paths


# Runs

MOST_RECEIPTS_READ = 2000  # by a launcher that resumes
_BLOCK_FILE = re.compile(rf"{BAD_RECORDS}/[^/]+\.jsonl|(?!{BAD_RECORDS}/)[^/]+/[^/]+\.parquet")


class _Written(Stored):
    """The content of written.json."""

    digests: dict[InnerPath, list[str]]
    data: list[InnerPath] = Field(default_factory=list)
    lacks_digests: bool = False


class _PlannedTokenizer(Stored):
    tokenizer: TokenizerInfo | None


@dataclass(frozen=True)
class RunRecord(Record):
    """The record in a run's output.

    People edit the card, the manifest and the tokenizer's files, so those are recorded with their SHA-256 digests.
    A data file is recorded by its path alone: other content at that path is damage, which a run repairs.
    """

    data: Collection[str] = ()  # data files that have no receipt, and whose manifest was removed
    lacks_digests: bool = False  # the tokenizer's folder may hold files of the first release

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Read the record. If written.json is missing or damaged, recover what the manifest and the plan can tell."""
        if stored := from_checked_json(_Written, folder.read_if_present(RUN_RECORD)):
            return cls(folder, stored.digests, stored.data, stored.lacks_digests)
        manifest = manifest_if_sound(folder)
        digests: dict[str, list[str]] = {MANIFEST: []} if manifest or folder.exists(PLAN) else {}
        card = folder.read_if_present(CARD) if digests else None
        if card == b"" or (card and manifest and _is_card_of(manifest, card)):
            digests[CARD] = [digest_of(with_patterns(card))]
        if manifest and "tokenizer_files" in manifest.model_fields_set:
            return cls(folder, digests | {listed.path: [listed.digest] for listed in manifest.tokenizer_files})
        return cls(folder, digests, lacks_digests=_may_have_copied_a_tokenizer(folder, manifest))

    def write(self) -> None:
        stored = _Written(digests=dict(self.digests), data=sorted(self.data), lacks_digests=self.lacks_digests)
        self.folder.update(RUN_RECORD, to_checked_json(stored))

    def status_of(self, path: str, content: bytes) -> Status:
        """Return the status of the card, the manifest or a file of the tokenizer, given its content."""
        if not content and path in self.digests:  # a power cut can leave a file empty
            return Status.OURS
        if path == MANIFEST and not self.digests.get(path) and is_our_manifest(content):
            return Status.OURS
        return self.status(path, digest_of(with_patterns(content) if path == CARD else content))

    def is_ours(self, path: str, content: bytes) -> bool:
        return self.status_of(path, content) is Status.OURS

    def data_files_among(self, paths: Iterable[str], manifest: Manifest | None, *, removes: bool = True) -> set[str]:
        """Return those of the files in the data folders that we wrote.

        List `paths` before the call. The receipts are listed after that, so they cover all that a live run has written.
        If the caller `removes` no file and there are very many, any file whose block has a receipt counts as ours.
        """
        paths = set(paths)
        known = paths & {*self.data, *listed_in(manifest)}
        receipts = _receipts_by_block(self.folder) if paths - known else {}

        def has_receipt(path: str) -> bool:
            found = [read_receipt(self.folder, own) for own in receipts[block_name(path)]]
            # A damaged receipt still shows that its block was written. A manifest knows better which files that made.
            is_of_damaged = None in found and manifest is None and bool(_BLOCK_FILE.fullmatch(path))
            return is_of_damaged or any(receipt and path in receipt.paths for receipt in found)

        others = [path for path in paths - known if block_name(path) in receipts]
        if not removes and len(others) > MOST_RECEIPTS_READ:
            return known.union(others)
        return known.union(itertools.compress(others, self.folder.each(has_receipt, others)))

    def paths(self) -> set[str]:
        beside = self.folder.sizes(TOKENIZER) if self.lacks_digests else {}
        data = self.data_files_among(self.folder.data_sizes(), manifest_if_sound(self.folder))
        return {*self.digests, *filter(self._may_have_written, beside), *data}

    def with_files(self, contents: Mapping[str, bytes]) -> Self:
        """Return the record with these files added. Their earlier digests stay, in case they are never written."""
        added = {path: sorted({*self.digests.get(path, ()), digest_of(own)}) for path, own in contents.items()}
        return replace(self, digests={**self.digests, **added})

    def with_data_of(self, manifest: Manifest | None) -> Self:
        """Return the record with the data files that only the manifest records, so that the manifest can be removed."""
        if not (paths := listed_in(manifest)):
            return self
        receipts = _receipts_by_block(self.folder)
        return replace(self, data={*self.data, *(path for path in paths if block_name(path) not in receipts)})

    def after_cleanup(self, to_write: Collection[str]) -> Self:
        """Return the record of a run that starts over: of the files that are still there, or about to be written."""
        kept = {path: own for path, own in self.digests.items() if path in to_write or self.folder.exists(path)}
        has_unproven = self.lacks_digests and bool(self.folder.sizes(TOKENIZER).keys() - kept.keys())
        return replace(self, digests=kept, data=(), lacks_digests=has_unproven)

    def _may_have_written(self, path: str) -> bool:
        return self.lacks_digests and posixpath.dirname(path) == TOKENIZER and path.endswith((".json", ".model"))


def is_our_manifest(content: bytes) -> bool:
    """Return whether a manifest.json or export.json is one of beam-tok's, even if it is cut short or edited."""
    return b'"beam_tok_version"' in content


def manifest_if_sound(folder: Folder) -> Manifest | None:
    """Return the manifest, or None if it is missing or can't be read."""
    with contextlib.suppress(RunError):
        return read_manifest(folder)
    return None


def listed_in(manifest: Manifest | None) -> set[str]:
    """Return the paths of the data files that a manifest lists."""
    return {stored.path for stored in (*manifest.shards, *manifest.files)} if manifest else set()


def block_name(path: str) -> str:
    """Return the name of the block that a data file or a receipt belongs to."""
    return posixpath.splitext(posixpath.basename(path))[0]


def is_covered_by_receipt(folder: Folder, path: str, receipt_path: str) -> bool:
    """Return whether a block's receipt records one of the block's files. A damaged receipt records them all."""
    receipt = read_receipt(folder, receipt_path)
    return path in receipt.paths if receipt else folder.exists(receipt_path)


def digests_in_receipts(folder: Folder, path: str) -> set[str]:
    """Return the digests that the receipts of any run in this output give for a data file."""
    receipts = (read_receipt(folder, own) for own in _receipts_by_block(folder).get(block_name(path), ()))
    return {file.digest for own in receipts if own for file in (*own.shards, *own.files) if file.path == path}


def _receipts_by_block(folder: Folder) -> dict[str, list[str]]:
    """Return the paths of the receipts that any run has left in this output, by their block's name."""
    receipts = defaultdict(list)
    for path in folder.sizes(WORK):
        if (match := RUN_FOLDER.fullmatch(path)) and match[2].startswith("receipts/"):
            receipts[block_name(path)].append(path)
    return dict(receipts)


def _is_card_of(manifest: Manifest, card: bytes) -> bool:
    """Return whether the card says exactly what follows from the manifest. Earlier releases wrote fewer notes."""
    ours = dataset_card(manifest)
    forms = [ours, ours.replace(training_notes(manifest), "")]
    forms += [form.removesuffix(curation_notes(manifest)) for form in forms]
    return with_patterns(card) in [form.encode() for form in (*forms, *map(in_earlier_words, forms))]


def _may_have_copied_a_tokenizer(folder: Folder, manifest: Manifest | None) -> bool:
    """Return whether the run may have written to the tokenizer's folder. It did not if it read the tokenizer there."""
    stored = manifest or from_checked_json(_PlannedTokenizer, folder.read_if_present(PLAN))
    if stored is None or stored.tokenizer is None:
        return stored is not None and manifest is None  # an unfinished run may have been training one
    place, own = real_places([absolute(stored.tokenizer.name), folder.url_of(TOKENIZER)])
    return own not in (place, posixpath.dirname(place))


# Exports

_MARKER = re.compile(rf"{re.escape(EXPORT_MARKERS)}/[0-9a-f]{{32}}")


class Contents(Stored):
    """What one folder of an export holds."""

    sequences: int = 0  # documents; with npy, rows
    tokens: int = 0
    padding: int = 0
    tokens_dropped: int = 0


class ExportedFiles(Stored):
    """The files that an export wrote, or is about to write."""

    files: list[InnerPath]
    checksums: dict[str, str] | None = None  # XXH3-128, by path; None in an export of the first release


class Export(ExportedFiles):
    """The content of export.json, which only a finished export has."""

    beam_tok_version: str
    format: str
    settings: dict[str, Any]
    made_from: str  # a digest of the shards' digests
    folders: dict[str, Contents]


E = TypeVar("E", bound=ExportedFiles)


def checksum_of(content: bytes | memoryview) -> str:
    """Return the digest by which an export's file is recorded. SHA-256 would slow an export down."""
    return xxhash.xxh3_128_hexdigest(content)


@dataclass(frozen=True)
class ExportRecord(Record):
    """The record in an export's folder, as the earlier exports to it left it."""

    finished: Export | None
    unfinished: ExportedFiles | None

    @classmethod
    def read(cls, folder: Folder) -> Self:
        finished, unfinished = _parse(folder, EXPORT_RECORD, Export), _parse(folder, EXPORT_CLAIM, ExportedFiles)
        digests: dict[str, list[str]] = {}
        for part in (finished, unfinished):
            if part and part.checksums is not None:
                for path in part.files:
                    digests.setdefault(path, []).extend(filter(None, [part.checksums.get(path)]))
        return cls(folder, digests, finished, unfinished)

    def paths(self) -> set[str]:
        return {*self.digests, *self._without_checksums}

    def begin(self, planned: Iterable[str], present: Mapping[str, str]) -> None:
        """Record the paths that an export is about to write, and the checksums of our files that are still there."""
        files = ExportedFiles(files=sorted({*planned, *present}), checksums=dict(present))
        self.folder.write(EXPORT_CLAIM, files.model_dump_json().encode())

    def finish(self, export: Export) -> set[str]:
        """Write export.json, and return the paths of the parts of the record that it has made needless."""
        self.folder.update(EXPORT_RECORD, export.model_dump_json(indent=2).encode())
        return {EXPORT_CLAIM, *self._list_markers()}

    def _list_markers(self) -> set[str]:
        return set(filter(_MARKER.fullmatch, self.folder.sizes(EXPORT_MARKERS)))

    @cached_property
    def _markers(self) -> set[str]:
        return self._list_markers()

    @cached_property
    def _without_checksums(self) -> set[str]:
        parts = (self.finished, self.unfinished)
        return {path for part in parts if part and part.checksums is None for path in part.files}

    def _has_digest(self, path: str, digest: str) -> bool:
        return super()._has_digest(path, digest) or _marker(path, digest) in self._markers

    def _may_have_written(self, path: str) -> bool:
        return path in self._without_checksums


def _parse(folder: Folder, path: str, kind: type[E]) -> E | None:
    try:
        return kind.model_validate_json(folder.read_if_present(path) or b"")
    except ValidationError:  # it is missing, damaged or not ours
        return None


def record_exported(folder: Folder, path: str, checksum: str) -> None:
    """Record a file's content before it is written. Workers do so at once, so each writes an empty marker file."""
    folder.write(_marker(path, checksum), b"")


def _marker(path: str, checksum: str) -> str:
    return f"{EXPORT_MARKERS}/{checksum_of(f'{path} {checksum}'.encode())}"


# HTML pages

PAGE_RECORD_WITHIN = 1024  # bytes from the start of a page

_DOCTYPE = b"<!doctype html>\n"
_PAGE_RECORD = re.compile(rb"<!-- beam-tok report, SHA-256 ([0-9a-f]{64}) -->\n")


def page_with_record(page: bytes) -> bytes:
    """Return the page with its own digest in a comment after the doctype."""
    return page.replace(_DOCTYPE, _DOCTYPE + f"<!-- beam-tok report, SHA-256 {digest_of(page)} -->\n".encode(), 1)


def page_status(page: bytes) -> Status:
    """Return the status of an HTML page. Its first `PAGE_RECORD_WITHIN` bytes are enough to tell `FOREIGN`."""
    page = page.replace(b"\r\n", b"\n")  # Git may have checked it out with Windows line ends
    if not (record := _PAGE_RECORD.search(page, 0, PAGE_RECORD_WITHIN)):
        return Status.FOREIGN
    return Status.OURS if digest_of(page.replace(record[0], b"", 1)).encode() == record[1] else Status.CHANGED
