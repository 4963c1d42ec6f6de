"""The hidden folder in which a run keeps its plan, its units, its receipts and its store.

Most things there are entries of the `Store`. The plan, the pages of units and the receipts are plain JSON, because
those of older outputs must stay readable. The steps' files are plain too, because libraries open them by path.
"""

import contextlib
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import xxhash

from beam_tok.block import UNMEASURED, BlockKey, File, Unit
from beam_tok.errors import ConfigError, RunError
from beam_tok.output.folder import MANIFEST, PLAN, RUN_FOLDER, TOKENIZER, WORK, Folder, digest_of
from beam_tok.output.manifest import Stored, TokenizerInfo
from beam_tok.pipeline.plan.model import WORK_VERSION, Plan, decode_unit, encode_unit, fingerprint
from beam_tok.pipeline.plan.owner import read_owner
from beam_tok.sources.records import measured
from beam_tok.storage import Storage, is_local
from beam_tok.storage.permissions import make_private
from beam_tok.storage.remote import at_once
from beam_tok.storage.store import Store, from_checked_json, lost
from beam_tok.storage.streaming import StreamedFile

REGROUPED = "regrouped"  # a bucket's receipt has this in `made_from`, where a block's has its unit's fingerprint
FOR_THE_RUN = "scratch/"  # starts the stored name of a step's file that is removed when the run is finished
_UNITS_IN_PAGE = 10_000
# The names at the top of a run's folder. Those of older releases are included, so that --overwrite removes them.
_FOLDERS = (
    "scratch",
    "sketches",
    "decisions",
    "outcomes",
    "copies",
    "failed",
    "files",
    "measured",
    "readings",
    "units",
    "receipts",
)
_FILES = ("trained", "before_append", "ended", "decision.json", "trained.json")


class DamagedPlanError(ConfigError):
    """The plan or its list of units can't be read. The same command may be able to store it again."""


class BeforeAppend(Stored):
    """What an output was before an append. It is kept until the append is finished, so that it can be abandoned."""

    plan: Plan
    manifest: str  # the digest of the manifest at that time


def read_plan(folder: Folder) -> Plan | None:
    """Return the stored plan, or None if there is none. Raise an error if it is damaged or too new."""
    content = folder.read_if_present(PLAN)
    if content is None:
        return None
    stated = re.search(rb'"format_version": ?(\d+)', content)
    if stated and int(stated[1]) > WORK_VERSION:
        raise ConfigError(f"{folder.url_of(PLAN)} is from a newer beam-tok. Upgrade, or start over with --overwrite.")
    plan = from_checked_json(Plan, content)
    try:
        if plan and plan.config.sources:
            return plan
    except ValueError:
        pass
    raise DamagedPlanError(
        f"{folder.url_of(PLAN)} is damaged, or from a newer beam-tok. Run the job again, or upgrade beam-tok."
    )


def is_being_appended_to(folder: Folder) -> bool:
    """Return whether the data folders may hold files of an unfinished append, which the manifest doesn't list."""
    owner = read_owner(folder)
    return owner is not None and Workspace(folder, owner.run).unfinished_append() is not None


def stored_runs(folder: Folder) -> dict[str, set[str]]:
    """Return the name of each run that has files in the output, with the names at the top of its folder."""
    runs = defaultdict(set)
    for match in filter(None, map(RUN_FOLDER.fullmatch, folder.sizes(WORK))):
        if (name := match[2].partition("/")[0]) in (*_FOLDERS, *_FILES):
            runs[match[1]].add(name)
    return dict(runs)


def _failure_name(input_file: str) -> str:
    return f"failed/{xxhash.xxh3_128_hexdigest(input_file.encode())}"


def _has_digest(file: str, name: str) -> bool:
    """Return whether a step's file is there, and has the digest that its stored name has."""
    with contextlib.suppress(FileNotFoundError), open(file, "rb") as stream:
        return name.split("/")[-2] == hashlib.file_digest(stream, "sha256").hexdigest()
    return False


@dataclass(frozen=True)
class Workspace:
    """One run's folder below `.beam_tok/`. Each run has its own, so that it never uses another run's files."""

    folder: Folder
    run: str

    def path(self, name: str) -> str:
        return f"{WORK}/{self.run}/{name}"

    def receipt_path(self, key: BlockKey, made_from: str) -> str:
        return self.path(f"receipts/{REGROUPED if made_from == REGROUPED else 'read'}/{key.name}.json")

    @property
    def store(self) -> Store:
        return Store(self.folder, self.path(""))

    @property
    def scratch(self) -> Store:
        """The entries that are removed when the run is finished."""
        return self.store.below("scratch")

    def sketches(self, plan: Plan, name: str) -> Store:
        """Return a corpus step's sketches. They outlast the run if more files may be appended."""
        step = plan.deciding.get(name)
        own = (step and step.shared_sketch) or name
        return (self.scratch if plan.append_obstacles else self.store).below("sketches").below(own)

    def decisions(self, plan: Plan) -> Store:
        """Return what the corpus steps decided. An append decides again, and keeps its decisions apart."""
        return self.store.below("decisions").below(str(plan.units))

    @property
    def outcomes(self) -> Store:
        """What the device steps gave for each block."""
        return self.store.below("outcomes")

    def remove_other_decisions(self, plan: Plan) -> None:
        """Remove the decisions that were made for more or fewer units than the plan has."""
        stored = self.folder.sizes(self.path("decisions"))
        self.folder.remove_all(path for path in stored if not path.startswith(self.decisions(plan).prefix))

    def note_end(self, launch: str) -> None:
        """Record that a launch has failed or has started no job, so that none of its workers is still writing."""
        self.store.write("ended", facts=launch)

    def has_ended(self, launch: str) -> bool:
        entry = self.store.read("ended")
        return entry is not None and entry.facts == launch

    def note_failure(self, input_file: str) -> None:
        """Record that the run stopped on an input file, so that the next launch accepts a corrected one."""
        self.store.write(_failure_name(input_file), facts=input_file)

    def has_failed_on(self, input_file: str) -> bool:
        return self.store.read(_failure_name(input_file)) is not None

    def begin_append(self, before: Plan) -> None:
        """Keep the finished output's plan, so that the append can be abandoned."""
        if not self.unfinished_append():
            manifest = digest_of(self.folder.read_if_present(MANIFEST) or b"")
            self.store.write_model("before_append", BeforeAppend(plan=before, manifest=manifest))

    def end_append(self) -> None:
        self.folder.remove(self.path("before_append"))

    def unfinished_append(self) -> BeforeAppend | None:
        """Return what the output was before an append that has begun, and has not yet replaced the manifest."""
        before = self.store.read_model("before_append", BeforeAppend)
        manifest = before and self.folder.read_if_present(MANIFEST)
        return None if before and manifest and digest_of(manifest) != before.manifest else before

    def _step_file_path(self, name: str) -> str:
        place = FOR_THE_RUN if name.startswith(FOR_THE_RUN) else ""
        return self.path(f"{place}files/{name.removeprefix(place)}")

    def store_step_files(self, contents: Mapping[str, bytes | StreamedFile]) -> None:
        for name, content in contents.items():
            path = self._step_file_path(name)
            if is_local(self.folder.url) and _has_digest(self.folder.url_of(path), name):
                continue
            if isinstance(content, StreamedFile):
                self.folder.copy_in(path, content)
            else:
                self.folder.update(path, content)

    def step_file(self, name: str, copies: Folder) -> str:
        """Return a local path to a step's file. If the output is remote, the file is fetched into `copies`."""
        path = self._step_file_path(name)
        local = self.folder.url_of(path) if is_local(self.folder.url) else copies.url_of(f"files/{name}")
        if not is_local(self.folder.url) and not _has_digest(local, name):
            self._fetch(path, copies, f"files/{name}")
        if not _has_digest(local, name):
            raise self.lost(path)
        return local

    def _fetch(self, path: str, copies: Folder, copy: str) -> None:
        """Copy a file to this machine, unless another process does so first.

        Processes that map a file share its memory only if they have opened the very same file.
        """
        import filelock

        with self.folder.explaining("look for", path):
            entry = self.folder.storage.stat(self.folder.url_of(path))
        if entry is None:
            return
        with copies.explaining("write", copy):
            if copies.private_root:
                make_private(copies.private_root)
            with filelock.FileLock(copies.url_of(f"{copy}.lock")):
                if not _has_digest(copies.url_of(copy), copy):
                    copies.copy_in(copy, StreamedFile(self.folder.storage, entry.path, entry.size or 0))

    def note_trained_tokenizer(self, info: TokenizerInfo) -> None:
        self.store.write_model("trained", info)

    def trained_tokenizer(self) -> TokenizerInfo | None:
        """Return the tokenizer that this run trained, or None if there is none or its file has changed."""
        info = self.store.read_model("trained", TokenizerInfo)
        model = info and self.folder.read_if_present(f"{TOKENIZER}/{info.file}")
        return info if info and digest_of(model or b"") == info.sha256 else None

    def _page_path(self, page: int) -> str:
        return self.path(f"units/{page:05}.jsonl")

    def with_units(self, plan: Plan, units: Iterable[Unit]) -> Plan:
        """Store the units in pages, the largest unit first, and return the plan with those pages added."""
        lines = [encode_unit(unit) for unit in sorted(units, key=lambda unit: -unit.size)]
        starts = range(0, len(lines), _UNITS_IN_PAGE)
        digests = dict(plan.page_digests)
        for page, start in enumerate(starts, plan.pages):
            content = b"\n".join(lines[start : start + _UNITS_IN_PAGE])
            self.folder.update(self._page_path(page), content)
            digests[page] = digest_of(content)
        return plan.model_copy(update={"pages": plan.pages + len(starts), "page_digests": digests})

    def units(self, plan: Plan) -> Iterator[Unit]:
        """Yield the plan's units. Raise `DamagedPlanError` if a page is missing or damaged."""
        count = 0
        for page in range(plan.first_page, plan.pages):
            units = self._page(page, plan.page_digests.get(page))
            count += len(units)
            yield from units
        if count != plan.units:
            raise self._damaged(self.path("units"))

    def _page(self, page: int, digest: str | None) -> list[Unit]:
        content = self.folder.read_if_present(self._page_path(page)) or b""
        try:
            if digest in (None, digest_of(content)):  # a plan of the first release has no digests
                return list(map(decode_unit, content.split(b"\n")))
        except (ValueError, TypeError):
            pass
        raise self._damaged(self._page_path(page))

    def _damaged(self, path: str) -> DamagedPlanError:
        return DamagedPlanError(f"{self.folder.url_of(path)} is damaged or missing. Run the job again.")

    def lost(self, path: str) -> RunError:
        return lost(self.folder, path)

    def remove(self) -> None:
        """Remove the run's folder."""
        self.folder.remove_all(map(self.path, _FILES))
        for name in _FOLDERS:
            self.folder.remove_folder(self.path(name))
        self.folder.remove_if_empty(self.path(""))


# The launcher doesn't look up each file of a long list. The first worker to read a unit looks up the sizes and versions
# of its files, and stores them, so that every later reading can check that the files haven't changed.


def _is_unmeasured(unit: Unit) -> bool:
    return any(span.file.version == UNMEASURED for span in unit.spans)


def _measures_name(unit: Unit) -> str:
    return f"measured/{fingerprint(unit)}"


def _with_stored_measures(unit: Unit, workspace: Workspace) -> Unit:
    """Return the unit as a worker stored it, or unchanged if none has."""
    entry = workspace.store.read(_measures_name(unit)) if _is_unmeasured(unit) else None
    return decode_unit(bytes(entry.pieces[0])) if entry else unit


def as_first_read(units: list[Unit], workspace: Workspace) -> list[Unit]:
    """Return the units with the sizes and versions that their files had when a worker first read them."""
    noted = at_once(lambda unit: _with_stored_measures(unit, workspace), filter(_is_unmeasured, units))
    return [next(noted) if _is_unmeasured(unit) else unit for unit in units]


def noting_measures(unit: Unit, workspace: Workspace, storage: Storage) -> Unit:
    """Return the unit with the sizes and versions of its files, and store those if this is its first reading."""
    unit = _with_stored_measures(unit, workspace)
    if not _is_unmeasured(unit):
        return unit
    exact = with_files(unit, measured_files([span.file for span in unit.spans], storage))
    workspace.store.write(_measures_name(unit), [encode_unit(exact)])
    return exact


def measured_files(files: list[File], storage: Storage) -> dict[str, File]:
    """Look up the size and version of each file that lacks them, and return those files by path."""
    unmeasured = (file for file in files if file.version == UNMEASURED)
    return {file.path: file for file in at_once(lambda file: measured(file, storage), unmeasured)}


def with_files(unit: Unit, files: Mapping[str, File]) -> Unit:
    """Return the unit with its files replaced by those in `files` that have the same path."""
    return replace(unit, spans=tuple(span._replace(file=files.get(span.file.path, span.file)) for span in unit.spans))
