"""Beam's graph for a run on this machine, in which each stage (`stages.py`) hands its elements to a pool.

Beam's FnApiRunner runs the graph with one worker inside the launcher, so it starts no server. (The DirectRunner proper
would first download Prism.) That worker does the groupings.
"""

import contextlib
import itertools
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, StandardOptions
from apache_beam.runners.runner import PipelineResult
from apache_beam.transforms.window import GlobalWindows

from beam_tok.corpus.exchange import Part
from beam_tok.corpus.operations import Gather, Group, Lowered, Map, Spread
from beam_tok.runners.beam_internals import end_stages_promptly, summary_adder
from beam_tok.runners.graph import NAMESPACE, GatherAll, add_to_counters
from beam_tok.runners.options import CachedViews, parse_options
from beam_tok.runners.pool import Pool
from beam_tok.runners.stages import Failure, HeadStart, Result, Stage, StageRunner, log_once

_POLL_SECONDS = 0.2
_TASKS_FOR_A_WORKER = 2  # one at work and one in the queue, so that no worker waits for the launcher
BAGS_FOR_A_WORKER, _FEWEST_BAGS = 8, 32  # enough tasks for the workers to end a stage at about the same time
_PARTS_IN_BAG = 256


@dataclass
class _Run:
    pool: Pool
    device_pools: dict[int, Pool]  # by the number of their pass
    elements: Callable[[], Iterable[Any]]  # that the graph starts with
    begun: dict[Stage, set[Future[Result]]] = field(default_factory=dict)  # the tasks that the pool already has
    finished: Callable[[int, list[Any]], None] = lambda number, results: None  # see `run_share`
    warnings_given: set[str] = field(default_factory=set)
    # It is set by the pipeline's end or the first error, and cancelled by Ctrl-C.
    outcome: Future[PipelineResult] = field(default_factory=Future)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):  # only the first error counts
            self.outcome.set_exception(error)

    @contextlib.contextmanager
    def reporting_error(self) -> Iterator[None]:
        """Fail the run with an error that is raised inside Beam, which would log it and reword it."""
        try:
            yield
        except Failure as failure:
            log_once(failure.logged, self.warnings_given)
            self.fail(failure.error())
        except Exception as error:  # a worker process has died, or the pool was closed
            self.fail(error)


# Beam pickles each DoFn, even for a worker in this process. A pool can't be pickled, so the DoFn holds a key to it.
_RUNS: dict[str, _Run] = {}


def run_graph(
    passes: list[tuple[str, list[Lowered]]],
    start: HeadStart,
    pool: Pool,
    device_pools: dict[int, Pool],
    beam_args: Sequence[str],
) -> PipelineResult:
    """Run what is left of the passes after their head start."""
    options = parse_options(beam_args)
    direct = options.view_as(DirectOptions)
    direct.direct_num_workers, direct.direct_running_mode = 1, "in_memory"
    options.view_as(StandardOptions).runner = None
    key, pipeline = uuid.uuid4().hex, beam.Pipeline("FnApiRunner", options)
    elements = pipeline | "Start" >> beam.Impulse() | "ListTasks" >> beam.FlatMap(_first_elements, key)
    for number, (name, operations) in enumerate(passes):
        elements = elements | name >> _Pass(key, number, operations, 0 if number else start.stage.start - 1)
    return _run(pipeline, key, _Run(pool, device_pools, start.rest, {start.stage: start.begun}))


def run_share(
    pool: Pool, stage: Stage, elements: Iterable[tuple[int, Any]], finished: Callable[[int, list[Any]], None]
) -> None:
    """Take some of a stage's elements through it, as a Slurm task does. Each element comes with a number.

    `finished` is called from another thread, with each element's number and all that the stage made of the element.
    """
    key, pipeline = uuid.uuid4().hex, beam.Pipeline("FnApiRunner", CachedViews([]))
    share = pipeline | "Start" >> beam.Impulse() | "ReadShare" >> beam.FlatMap(_first_elements, key)
    results = share | "Stage" >> beam.ParDo(_HandToPool(key, stage, None, None, StageRunner.complete))
    _ = results | "Keep" >> beam.Map(_keep_result, key)
    _run(pipeline, key, _Run(pool, {}, lambda: elements, finished=finished))


def _first_elements(_: object, run_key: str) -> Iterator[Any]:
    run = _RUNS[run_key]
    with run.reporting_error():
        yield from run.elements()


def _keep_result(result: Any, run_key: str) -> None:
    run = _RUNS[run_key]
    with run.reporting_error():
        run.finished(*result)


def _run(pipeline: beam.Pipeline, key: str, run: _Run) -> PipelineResult:
    """Run the pipeline in a thread of its own, so that neither an error nor Ctrl-C has to pass through Beam."""

    def run_pipeline() -> None:
        try:
            run.outcome.set_result(pipeline.run())
        except BaseException as error:
            run.fail(error)
        finally:
            del _RUNS[key]

    end_stages_promptly()
    _RUNS[key] = run
    threading.Thread(target=run_pipeline, name="beam", daemon=True).start()
    try:
        while not wait([run.outcome], _POLL_SECONDS).done:  # on Windows, Ctrl-C can't interrupt an endless wait
            pass
        return run.outcome.result()
    finally:
        run.outcome.cancel()


class _Pass(beam.PTransform):
    """A pass, as stages and the groupings between them. A Spread only ends a stage: the pool spreads all elements."""

    def __init__(self, run_key: str, number: int, operations: list[Lowered], start: int) -> None:
        self._run_key, self._number, self._operations, self._start = run_key, number, operations, start

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        operations, start = self._operations, self._start
        prepare: Callable[[Any], Any] | None = None
        spread: Spread | None = None
        for is_stage, run in itertools.groupby(operations[start:], lambda operation: isinstance(operation, Map)):
            own = list(run)
            stop = start + len(own)
            if is_stage:
                task = StageRunner.process_groups if prepare is _listed_parts else StageRunner.process
                kind = _SendParts if stop < len(operations) and isinstance(operations[stop], Group) else _HandToPool
                do = beam.ParDo(kind(self._run_key, Stage(self._number, start, stop), prepare, spread, task))
                name = "+".join(operation.name for operation in own)
                elements = elements | name >> do.with_output_types(tuple[int, bytes] if kind is _SendParts else Any)
            elif isinstance(own[-1], Group):
                elements, prepare = elements | own[-1].name >> beam.GroupByKey(), _listed_parts
            elif isinstance(own[-1], Gather):
                elements, prepare = elements | own[-1].name >> GatherAll(), list
            else:
                prepare = None
            start, spread = stop, own[-1] if isinstance(own[-1], Spread) else None
        return elements


def _listed_parts(group: tuple[int, Iterable[bytes]]) -> list[bytes]:
    return list(group[1])


class _HandToPool(beam.DoFn):
    """Has the pool take each element through a stage, and yields the results in the order in which they come.

    It reports errors to the run, and from then on does nothing.
    `prepare` reads the iterable in a grouping's element, which may not be readable outside Beam's worker. `spread` is
    the operation before the stage, if that is one.
    """

    def __init__(
        self,
        run_key: str,
        stage: Stage,
        prepare: Callable[[Any], Any] | None,
        spread: Spread | None,
        task: Callable[[StageRunner, Stage, Any], Result] = StageRunner.process,
    ) -> None:
        self._run_key, self._stage, self._prepare, self._task = run_key, stage, prepare, task
        self._on_device, self._reads_units = bool(spread and spread.device), bool(spread and spread.reads_text)

    def start_bundle(self) -> None:
        self._run = _RUNS[self._run_key]
        self._pool = self._run.device_pools[self._stage.pass_number] if self._on_device else self._run.pool
        self._pending = set(self._run.begun.get(self._stage, ()))

    def process(self, element: Any) -> Iterator[Any]:
        if self._run.outcome.done():
            return
        with self._run.reporting_error():
            element = self._prepare(element) if self._prepare else element
            self._pending.add(self._pool.submit(self._task, self._stage, element))
            yield from self._collect(until=_TASKS_FOR_A_WORKER * self._pool.size - 1)

    def finish_bundle(self) -> Iterator[Any]:
        if self._run.outcome.done():
            return
        with self._run.reporting_error():
            end = StageRunner.help_and_flush if self._reads_units else StageRunner.flush
            self._pending.update(self._pool.submit_to_each(end, self._stage))
            if self._reads_units:
                yield from map(GlobalWindows.windowed_value, self._collect(until=self._pool.size))  # the helpers
                self._pool.helpers.dismiss(self._pool.size)
            yield from map(GlobalWindows.windowed_value, self._collect(until=0))
            if self._on_device:  # the runner gives a stage one bundle, and the next pass may need the memory
                self._pool.close()

    def _collect(self, until: int) -> Iterator[Any]:
        """Yield the elements of finished tasks, until no more than this many tasks are pending."""
        while len(self._pending) > until:
            for future in self._pool.wait(self._pending):
                self._pending.remove(future)
                result = future.result()
                log_once(result.logged, self._run.warnings_given)
                for (prefix, name), number in result.counts.items():
                    add_to_counters(prefix, {name: number})
                for name, summary in result.observed:
                    summary_adder(NAMESPACE, name)(summary)
                yield from self._passed_on(result.elements)

    def _passed_on(self, elements: list[Any]) -> Iterable[Any]:
        return elements

    def infer_output_type(self, input_type: Any) -> Any:
        return Any


class _SendParts(_HandToPool):
    """A stage before a grouping. It passes the parts on in bags, and the bags with one key become one task.

    A large run has millions of parts and many thousands of receivers. If Beam handled each part, and the pool each
    receiver, the launcher could not keep many workers busy.
    """

    def start_bundle(self) -> None:
        super().start_bundle()
        self._bags: list[list[Part]] = [[] for _ in range(max(BAGS_FOR_A_WORKER * self._run.pool.size, _FEWEST_BAGS))]

    def _passed_on(self, elements: list[Part]) -> Iterator[tuple[int, bytes]]:
        for part in elements:
            key = part[0] % len(self._bags)
            self._bags[key].append(part)
            if len(self._bags[key]) == _PARTS_IN_BAG:
                yield self._emptied(key)

    def finish_bundle(self) -> Iterator[Any]:
        yield from super().finish_bundle()
        yield from (GlobalWindows.windowed_value(self._emptied(key)) for key, bag in enumerate(self._bags) if bag)

    def _emptied(self, key: int) -> tuple[int, bytes]:
        bag, self._bags[key] = self._bags[key], []
        return key, pickle.dumps(bag)
