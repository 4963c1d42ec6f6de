"""What a worker process loads for a job."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import beam_tok
from beam_tok.config import Config
from beam_tok.corpus.decision import Decision
from beam_tok.corpus.exchange import Exchange
from beam_tok.corpus.stages import Stages
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.chain import Link, Meter, unmetered
from beam_tok.curation.step import Step
from beam_tok.errors import RunError
from beam_tok.job.decided import corpus_step, stored_decision
from beam_tok.job.job import Job
from beam_tok.job.notes import BlockNotes
from beam_tok.plan.stage_names import cache_folder
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.sources.reader import Reader
from beam_tok.sources.records import FileError
from beam_tok.tokenization.documents import Encoders
from beam_tok.tokenization.encoder import check_versions, read_tokenizer
from beam_tok.tokenization.engines import set_threads

T = TypeVar("T")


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
        self.notes = BlockNotes(self.plan, self.workspace)
        own_stages = replace(self.folder, url=self.folder.url_of(self.workspace.path("scratch/stages")))
        self.stages = Stages(cache_folder(self.plan, self.folder.storage) or own_stages)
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

    @contextlib.contextmanager
    def noting_bad_file(self) -> Iterator[None]:
        """So that the next launch lets the user replace it."""
        try:
            yield
        except FileError as error:
            with contextlib.suppress(RunError):
                self.folder.write(self.workspace.failure_path(error.path), error.path.encode())
            raise

    def chain(self, source: str) -> list[Link]:
        steps = self.plan.steps
        return self.once(("chain", source), lambda: [self._link(source, *each) for each in steps(source).items()])

    def _link(self, source: str, label: str, step: Step) -> Link:
        """Sources that share a step share its set-up too."""
        local_path = functools.partial(self.workspace.step_file, copies=self.job.spill_folder)
        return self.once(step.identity, lambda: self.plan.link(source, label, step, local_path))._replace(label=label)

    @property
    def corpus_step(self) -> CorpusStep:
        step = self.once("corpus step", lambda: corpus_step(self.plan, self.workspace))
        assert step is not None
        return step

    def exchange(self, receivers: int) -> Exchange:
        scratch = self.job.exchange_folder if self.job.local else None
        return self.once(("exchange", receivers), lambda: Exchange(self.plan.blocks, receivers, scratch))

    def begin(self, name: str) -> None:
        """Tell the launcher that a pass has begun. It is only for show, so a failure is no matter."""
        with contextlib.suppress(RunError):
            self.once(("pass", name), lambda: self.folder.update(f"{self.job.passes_path}/{name}", b""))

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
    def encoders(self) -> Encoders:
        return self.once(
            "encoders", lambda: Encoders(self.config, self.tokenizer, self._tokenizer_file(), self.plan.chat)
        )

    def _tokenizer_file(self) -> bytes:
        set_threads(self.job.local.threads if self.job.local else 1)
        return read_tokenizer(self.folder, self.tokenizer)

    @property
    def decision(self) -> Decision:
        if not self.config.corpus_decisions:
            return Decision()
        return self.once("decision", self._read_decision)

    def _read_decision(self) -> Decision:
        if decision := stored_decision(self.plan, self.workspace):
            return decision
        raise self.workspace.lost(self.workspace.decision_path)
