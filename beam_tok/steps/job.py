"""The handle that travels in the job graph, and what a worker process loads from it."""

import contextlib
import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import beam_tok
from beam_tok.config import Config
from beam_tok.config.access import Access
from beam_tok.corpus.decision import Decision
from beam_tok.curation.chain import Link, Meter, unmetered
from beam_tok.curation.step import Step
from beam_tok.errors import RunError
from beam_tok.plan.model import Plan
from beam_tok.plan.owner import OWNER, while_owned
from beam_tok.plan.workspace import Workspace, read_plan
from beam_tok.shards.checksums import unsealed_json
from beam_tok.shards.folder import PLAN, Folder
from beam_tok.shards.manifest import Manifest, TokenizerInfo, read_manifest
from beam_tok.sources.reader import Reader
from beam_tok.storage import Storage, absolute, is_local
from beam_tok.tokenization.encoder import Encoder, check_versions, read_tokenizer
from beam_tok.tokenization.engines import set_threads

T = TypeVar("T")


@dataclass(frozen=True)
class Local:
    """How a run on this machine is carried out. None of it changes the bytes."""

    workers: int
    threads: int  # for each call to the tokenizer
    folder: str  # where workers leave word for each other; it lasts as long as the run

    @property
    def stop_file(self) -> str:
        """It appears when any worker fails, or the user interrupts."""
        return os.path.join(self.folder, "stop")


@dataclass(frozen=True, eq=False)
class Job:
    """A stored plan. It is small and holds no secret; `beam_tok.prepare` makes one."""

    output: str
    run: str
    launch: str
    access: Access
    versions: dict[str, str]  # of the tokenizer's and the steps' libraries, on the launcher
    beam_tok_version: str
    resumes: bool = False
    trains: bool = False
    decides: bool = False
    local: Local | None = None

    @property
    def workspace(self) -> Workspace:
        return Workspace(while_owned(Folder(self.output, self.access.storage), self.launch), self.run)

    def read_plan(self) -> Plan:
        folder = self.workspace.folder
        plan = read_plan(folder)
        if plan is None and not folder.exists(OWNER):
            raise RunError(
                f"There is no plan under {self.output}. Every worker must see the output that the launcher wrote to: "
                "use an object store or a shared mount."
            )
        folder.guard()
        if plan is None:
            raise self.workspace.lost(PLAN)
        return plan

    def read_manifest(self) -> Manifest:
        """The manifest, once the pipeline has finished."""
        return read_manifest(self.workspace.folder)

    @property
    def spill_folder(self) -> Folder:
        return spill_folder(self.workspace.folder, self.run)

    def note_end(self) -> None:
        """No worker is going on with this launch, so a different run may take an output that it left empty."""
        with contextlib.suppress(RunError):
            self.workspace.folder.write(self.workspace.ended_path, self.launch.encode())

    @contextlib.contextmanager
    def noting_failure(self, *, runs_here: bool) -> Iterator[None]:
        """For the launcher. Ctrl-C doesn't stop a cluster, and gives up no survey or training."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) or (runs_here and not (self.trains or self.decides)):
                self.note_end()
            raise

    def check_not_stopped(self) -> None:
        if self.local and (os.path.exists(self.local.stop_file) or not os.path.isdir(self.local.folder)):
            raise Stopped

    def report_failure(self, description: str) -> None:
        """The local runner tells nobody of a failure until the other workers are done, which may take hours."""
        if self.local:
            with contextlib.suppress(OSError), open(self.local.stop_file, "x", encoding="utf-8") as stream:
                stream.write(description)

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report_failure("".join(traceback.format_exception(error, chain=False)))
            raise


def spill_folder(output: Folder, run: str) -> Folder:
    if is_local(output.url):
        return Folder(output.url_of(Workspace(output, run).path("scratch")), Storage(), output.guard)
    return Folder(absolute(os.path.join(tempfile.gettempdir(), f"beam-tok-{run}")), Storage(), output.guard)


class Stopped(Exception):
    """Another worker failed, or the user interrupted the run."""


class Worker:
    """One for each process, shared by its threads. Costly parts are loaded once, when first needed."""

    def __init__(self, job: Job, meter: Meter = unmetered) -> None:
        if beam_tok.__version__ != job.beam_tok_version:
            raise RunError(
                f"A worker has beam-tok {beam_tok.__version__}, but the run was launched with {job.beam_tok_version}. "
                "Install the same version on both."
            )
        check_versions(job.versions)
        self.job, self.workspace, self.folder = job, job.workspace, job.workspace.folder
        self.meter = meter
        self.plan = job.read_plan()
        self.config: Config = self.plan.config
        self._loaded: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def once(self, key: Any, load: Callable[[], T]) -> T:
        if key not in self._loaded:
            with self._lock:
                if key not in self._loaded:
                    self._loaded[key] = load()
        loaded: T = self._loaded[key]
        return loaded

    def reader(self, source: str) -> Reader:
        return self.plan.reader(source, self.job.access)

    def chain(self, source: str) -> list[Link]:
        return self.once(("chain", source), lambda: [self._link(*each) for each in self.plan.steps(source).items()])

    def _link(self, label: str, step: Step) -> Link:
        """Sources that share a step share its set-up too."""
        return Link(label, self.once(step.identity, lambda: step.load({})))

    def meter_for(self, during: str) -> Meter:
        return lambda name, numbers: self.meter(f"{during}.{name}", numbers)

    @property
    def tokenizer(self) -> TokenizerInfo:
        return self.once("tokenizer", self._read_tokenizer)

    def _read_tokenizer(self) -> TokenizerInfo:
        info = self.plan.tokenizer or self.workspace.trained_tokenizer()
        if info is None:
            raise RunError(f"The trained tokenizer is gone from {self.job.output}. Run the same command again.")
        return info

    @property
    def encoder(self) -> Encoder:
        return self.once("encoder", self._load_encoder)

    def _load_encoder(self) -> Encoder:
        set_threads(self.job.local.threads if self.job.local else 1)
        return Encoder(self.tokenizer, read_tokenizer(self.folder, self.tokenizer))

    @property
    def decision(self) -> Decision:
        if not self.config.corpus_decisions:
            return Decision()
        return self.once("decision", self._read_decision)

    def _read_decision(self) -> Decision:
        if decision := stored_decision(self.workspace):
            return decision
        raise self.workspace.lost(self.workspace.decision_path)


def stored_decision(workspace: Workspace) -> Decision | None:
    return unsealed_json(Decision, workspace.folder.read_if_present(workspace.decision_path))
