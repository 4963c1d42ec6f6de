"""What a worker process loads for a job.

A worker also adds to the runner's counters. The manifest's counts rise when a block is written. Counters with a prefix
rise as the work is done. A step's are named PASS.STEP.NAME, where PASS is the first pass that needed the block:
`training`, `sketch`, `survey`, or `curate` for the pass that writes.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pyarrow as pa

import beam_tok
from beam_tok.arrays import Ints
from beam_tok.block import Block, Tokens
from beam_tok.config import Config
from beam_tok.corpus.after import open_earlier
from beam_tok.corpus.exchange import Exchange
from beam_tok.corpus.shuffle import Buckets, Regroup, planned_buckets
from beam_tok.curation.run_step import Meter, unmetered
from beam_tok.errors import RunError
from beam_tok.output.manifest import Fit, TokenizerInfo
from beam_tok.output.reader import Output, read_tokenizer
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.plan.cache_keys import cache_folder
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.trained import store_trained_tokenizer
from beam_tok.sources.reader import Reader
from beam_tok.sources.records import FileError
from beam_tok.storage.store import Store
from beam_tok.tokens.documents import Encoders
from beam_tok.tokens.encoder import Encoder, check_versions
from beam_tok.tokens.engines import set_threads

T = TypeVar("T")

Observe = Callable[[str, Iterable[int]], None]  # adds values to one of the runner's distributions


def check_installation(beam_tok_version: str, versions: dict[str, str]) -> None:
    """Raise an error unless this worker has the launcher's versions of beam-tok and of these libraries."""
    if beam_tok.__version__ != beam_tok_version:
        raise RunError(
            f"A worker has beam-tok {beam_tok.__version__}, but the run was launched with {beam_tok_version}. "
            "Install the same version on both."
        )
    check_versions(versions)


class Worker:
    """Holds a job's plan, steps and tokenizer for one process. Each is loaded once, when a thread first needs it.

    With a `plan` that is not stored yet, it can only list the job's passes.
    """

    def __init__(
        self, job: Job, meter: Meter = unmetered, observe: Observe = lambda name, values: None, plan: Plan | None = None
    ) -> None:
        check_installation(job.beam_tok_version, job.versions)
        self.job, self.workspace, self.folder = job, job.workspace, job.workspace.folder
        self.meter, self.observe = meter, observe
        self.plan = plan or job.read_plan()
        self.config: Config = self.plan.config
        self.chain = Chain.of_run(self.plan, self.workspace, job.spill_folder, self)
        shared = cache_folder(self.plan, self.folder.storage)
        self.cache = Store(shared) if shared else self.workspace.scratch.below("stages")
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
        """Record the input file that raises an error, so that the next launch lets the user replace it."""
        try:
            yield
        except FileError as error:
            with contextlib.suppress(RunError):
                self.workspace.note_failure(error.path)
            raise

    def exchange(self, receivers: int) -> Exchange:
        scratch = self.job.exchange_folder if self.job.local else None
        return self.once(("exchange", receivers), lambda: Exchange(self.plan.blocks, receivers, scratch))

    def announcing(self, pass_number: int, round: int, function: Callable[..., T]) -> Callable[..., T]:
        """Wrap a function so that it tells the launcher's progress line that this round of this pass has begun."""
        path = f"{self.job.passes_path}/{pass_number}-{round}"

        def announce(*arguments: Any, **keywords: Any) -> T:
            with contextlib.suppress(RunError):  # the run can do without the progress line
                self.once(path, lambda: self.folder.update(path, b""))
            return function(*arguments, **keywords)

        return announce

    def counting_rows(self, name: str, function: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        """Wrap an operation's function so that the rows which it yields are added to the runner's counters."""

        def count(*arguments: Any) -> Iterator[Any]:
            for element in function(*arguments) or ():
                if isinstance(element, pa.Table):
                    self.meter(name, {"rows_sent": len(element)})
                yield element

        return count

    def end_pass(self, step: str, *, is_last: bool) -> None:
        self.job.clear_exchanges()
        if step in self.plan.device_steps:
            self.chain.outcomes(step).mark_complete()
        elif is_last:
            self.chain.corpus(step).mark_complete()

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
    def buckets(self) -> Buckets:
        return planned_buckets(self.chain.corpus(Regroup.name))

    def measure(self, block: Block) -> tuple[Ints, Ints, Ints]:
        from beam_tok.pipeline.tokenizing import measure  # that module needs this class

        return measure(self, block)

    @property
    def earlier_outputs(self) -> list[Output]:
        return self.once("earlier", lambda: open_earlier(self.plan.earlier, self.folder.storage))

    def encode_like(self, output: Output, block: Block) -> tuple[Tokens, TokenizerInfo]:
        from beam_tok.pipeline.cache import encoded  # that module needs this class

        is_rearranged = self.config.source(block.key.source).fim and block.has_text
        if output.tokenizer.encoding == self.tokenizer.encoding and not is_rearranged:
            return encoded(self, block).tokens, self.tokenizer  # which stores them for the survey
        encoder = self.once(("encoder", output.url), lambda: Encoder.of_output(output))
        return encoder.encode(block.array("text"), block.array("id")), output.tokenizer

    def has_trained_tokenizer(self) -> bool:
        return self.workspace.trained_tokenizer() is not None

    def store_trained_tokenizer(self, model: bytes, fits: dict[str, Fit], warnings: list[str]) -> None:
        store_trained_tokenizer(self.plan, self.workspace, model, fits, warnings)
