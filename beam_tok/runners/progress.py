"""Reading a run's progress from the files that its workers have stored. It works alike on every runner."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.errors import BeamTokError
from beam_tok.output.receipts import read_receipt
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import LAST_PASS, deciding_passes
from beam_tok.pipeline.plan.workspace import REGROUPED
from beam_tok.pipeline.worker import Worker

_POLL_SECONDS = 0.5


class Progress(NamedTuple):
    stage: str
    share_done: float | None  # None if it is unknown
    bytes_read: int = 0
    tokens: int = 0


class _Watcher:
    def __init__(self, job: Job) -> None:
        self._job, self._worker = job, Worker(job)
        self._plan, self._passes = self._worker.plan, deciding_passes(self._worker)
        self._workspace, self._folder = job.workspace, job.workspace.folder
        units = (unit for unit in self._workspace.units(self._plan) if unit.source in self._plan.written_sources)
        self._sizes = {(unit.source, unit.number): unit.size + 1 for unit in units}
        self._seen: set[str] = set()
        self._read: Counter[tuple[str, int]] = Counter()
        self._finished: set[tuple[str, int]] = set()
        self._buckets = self._tokens = 0
        self._is_in_last_pass = False

    def read(self) -> Progress:
        if self._passes and not self._is_in_last_pass:
            begun = (path.rpartition("/")[2].split("-") for path in self._folder.sizes(self._job.passes_path))
            number, round = max(((int(number), int(round)) for number, round in begun), default=(0, 0))
            if number != LAST_PASS:
                return self._deciding(number, round)
            self._is_in_last_pass = True
        self._take_new_receipts()
        done = sum(
            self._sizes[unit] if unit in self._finished else min(read, 0.95 * self._sizes[unit])
            for unit, read in self._read.items()
        )
        if self._buckets:
            return Progress("Writing shards", self._buckets / self._worker.buckets.count, 0, self._tokens)
        stage = "Tokenizing" if self._plan.config.tokenizes else "Saving documents"
        return Progress(stage, done / sum(self._sizes.values()), self._read.total(), self._tokens)

    def _deciding(self, number: int, round: int) -> Progress:
        _, operations, name = self._passes[number]
        assert name is not None
        if name in self._plan.device_steps:
            done = len(self._worker.chain.outcomes(name).own.names())
            return Progress(self._plan.device_steps[name].activity, min(done / self._plan.blocks, 0.99))
        step = self._plan.deciding[name]
        rounds = sum(isinstance(operation, Shuffle | Reduce) for operation in operations)
        if round and rounds > 1:
            return Progress(f"{step.activity}, round {min(round, rounds)} of {rounds}", None)
        if round or not step.stores_sketches:
            return Progress(step.activity, None)
        stored = self._worker.chain.corpus(name).sketches.names()
        return Progress(step.activity, min(len(stored) / self._plan.blocks, 0.99))

    def _take_new_receipts(self) -> None:
        for path in self._folder.sizes(self._workspace.path("receipts")).keys() - self._seen:
            if receipt := read_receipt(self._folder, path):
                self._seen.add(path)
                self._tokens += sum(shard.tokens for shard in receipt.shards)
                if receipt.made_from == REGROUPED:
                    self._buckets += 1
                elif (unit := receipt.key[:2]) in self._sizes:
                    self._read[unit] += sum(number for _, name, number in receipt.counts if name == "bytes_read")
                    self._finished.update([unit] * receipt.last)


@contextlib.contextmanager
def reporting_progress(job: Job, report: Callable[[Progress], None] | None) -> Iterator[None]:
    """Call `report` with the progress from another thread, about twice a second, until the block ends."""
    ended = threading.Event()

    def watch(report: Callable[[Progress], None]) -> None:
        watcher, pause = None, 0.0
        while not ended.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(BeamTokError):  # if the store is down, the workers will say so
                watcher = watcher or _Watcher(job)
                progress = watcher.read()
                if not ended.is_set():
                    report(progress)
            # Listing a huge run takes long, so it is then done less often.
            pause = max(_POLL_SECONDS, 10 * (time.monotonic() - started))

    if report:
        threading.Thread(target=watch, args=(report,), name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
