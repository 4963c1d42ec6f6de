"""Running on this machine: Beam schedules, and a pool computes.

Beam's FnApiRunner runs the graph with one worker inside the launcher, so it starts no server. (The DirectRunner proper
would first download Prism.) That worker does the groupings, and hands the elements of each stage (`stages.py`) to a
pool of threads or processes (`pool.py`). A stage that runs a model has a pool of its own, with a process for each
device, and works while the other pool reads.
"""

import contextlib
import itertools
import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field, replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.runner import PipelineResult
from apache_beam.transforms.window import GlobalWindows

from beam_tok.cores import usable_cores
from beam_tok.corpus.exchange import Part
from beam_tok.corpus.operations import Device, Gather, Group, Lowered, Map, Spread
from beam_tok.curation.device_step import device_environments
from beam_tok.pipeline.job import Job, Local
from beam_tok.pipeline.passes import AnyJob
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.sizing import choose_workers, prefers_processes
from beam_tok.pipeline.warm import warm
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.beam_internals import summary_adder
from beam_tok.runners.graph import NAMESPACE, GatherAll, add_to_counters
from beam_tok.runners.options import CachedViews, local_workers
from beam_tok.runners.pool import Pool, Processes, Threads
from beam_tok.runners.stages import Failure, Result, Stage, StageRunner, log_once, lowered_passes

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_TASKS_FOR_A_WORKER = 2  # one at work and one in the queue, so that no worker waits for the launcher
BAGS_FOR_A_WORKER, _FEWEST_BAGS = 8, 32  # enough tasks for the workers to end a stage at about the same time
_PARTS_IN_BAG = 256


@dataclass
class _Run:
    pool: Pool
    device_pools: dict[int, Pool]  # by the number of their pass
    warnings_given: set[str] = field(default_factory=set)
    share: Iterable[tuple[int, Any]] = ()  # these two are the arguments of `run_share`
    finished: Callable[[int, list[Any]], None] = lambda number, results: None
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


def run_locally(
    job: Job, options: PipelineOptions, workers: int | None, forked: Processes | None = None
) -> PipelineResult:
    """Run a job's passes. `forked` is a pool that was started early, which is used if the job needs processes."""
    plan, direct = job.read_plan(), options.view_as(DirectOptions)
    asked = local_workers(options, workers)
    chosen = choose_workers(plan, asked)
    for warning in chosen.warnings:
        logger.warning(warning)
    mode = direct.direct_running_mode
    direct.direct_num_workers, direct.direct_running_mode = 1, "in_memory"
    options.view_as(StandardOptions).runner = None
    job = replace(job, local=Local(chosen.threads))
    job.clear_exchanges()  # a launch that was stopped may have left some
    key, pipeline = uuid.uuid4().hex, beam.Pipeline("FnApiRunner", options)
    processes = _processes_for(plan, chosen.number, mode, forked)
    with processes or Threads(chosen.number) as pool, contextlib.ExitStack() as stack:
        elements, device_pools = pipeline | "Start" >> beam.Impulse(), {}
        for number, (name, operations) in enumerate(lowered_passes(Worker(job))):
            elements = elements | name >> _Pass(key, number, operations)
            for device in filter(None, (each.device for each in operations if isinstance(each, Spread))):
                with_all_cores = replace(job, local=Local(asked or usable_cores()))
                device_pools[number] = stack.enter_context(_device_pool(with_all_cores, plan, device, mode))
        _begin(pool, chosen.number, job)
        result = _run(pipeline, key, _Run(pool, device_pools))
        if processes:
            processes.finish()
        return result


@contextlib.contextmanager
def share_pool(job: AnyJob, workers: int, mode: str, forked: Processes | None, device: Device | None) -> Iterator[Pool]:
    """Yield the workers for `run_share`. If the stage runs a model on a `device`, there is one for each of those."""
    if device and isinstance(job, Job):
        with _device_pool(job, job.read_plan(), device, mode) as pool:
            yield pool
        return
    processes = _processes_for(job.read_plan(), workers, mode, forked) if isinstance(job, Job) else forked
    with processes or Threads(workers) as pool:
        _begin(pool, workers, job)
        yield pool
        if processes:
            processes.finish()


def run_share(
    pool: Pool, stage: Stage, elements: Iterable[tuple[int, Any]], finished: Callable[[int, list[Any]], None]
) -> None:
    """Take some of a stage's elements through it, as a Slurm task does. Each element comes with a number.

    `finished` is called from another thread, with each element's number and all that the stage made of the element.
    """
    key, pipeline = uuid.uuid4().hex, beam.Pipeline("FnApiRunner", CachedViews([]))
    share = pipeline | "Start" >> beam.Impulse() | "ReadShare" >> beam.FlatMap(_read_share, key)
    results = share | "Stage" >> beam.ParDo(_HandToPool(key, stage, None, None, StageRunner.complete))
    _ = results | "Keep" >> beam.Map(_keep_result, key)
    _run(pipeline, key, _Run(pool, {}, share=elements, finished=finished))


def _read_share(_: object, run_key: str) -> Iterator[Any]:
    run = _RUNS[run_key]
    with run.reporting_error():
        yield from run.share


def _keep_result(result: Any, run_key: str) -> None:
    run = _RUNS[run_key]
    with run.reporting_error():
        run.finished(*result)


def _begin(pool: Pool, workers: int, job: AnyJob) -> None:
    if isinstance(pool, Threads):
        pool.share(StageRunner(job, pool.closed, pool.helpers))
    elif isinstance(pool, Processes):
        pool.begin(workers, StageRunner.in_process, job)


def _processes_for(plan: Plan, workers: int, mode: str, forked: Processes | None) -> Processes | None:
    """Return a pool of at least this many processes, or None if the workers are to be threads."""
    fitting = forked if forked and forked.size >= workers else None
    is_wanted = mode == "multi_processing" or (
        mode == "in_memory" and prefers_processes(plan, workers, forks=fitting is not None)
    )
    is_wanted = is_wanted and not _is_tied_to_launcher(plan)
    if forked and not (is_wanted and fitting):
        forked.close()
    warm(plan.all_steps)  # otherwise each process would compile the same kernels, and threads one after another
    if not is_wanted:
        return None
    try:
        return fitting or Processes(workers)
    except OSError as error:
        logger.warning(f"The workers are threads, which is slower, because processes can't be started: {error}.")
        return None


def _is_tied_to_launcher(plan: Plan) -> bool:
    """Tell whether a step is defined in the user's script or notebook, and so exists only in this process."""
    return any(step.title.startswith("__main__") for step in plan.all_steps)


@contextlib.contextmanager
def _device_pool(job: Job, plan: Plan, device: Device, mode: str) -> Iterator[Pool]:
    """Yield a pool with a process for each GPU, or one for the CPU. Without processes, one thread has all devices."""
    processes, environments = None, device_environments(device.kind)
    if mode != "multi_threading" and not _is_tied_to_launcher(plan):
        with contextlib.suppress(OSError):
            processes = Processes(len(environments))
    with processes or Threads(1) as pool:
        _begin(pool, pool.size, job)
        if processes:
            processes.set_environments(environments)
        yield pool


def _run(pipeline: beam.Pipeline, key: str, run: _Run) -> PipelineResult:
    """Run the pipeline in a thread of its own, so that neither an error nor Ctrl-C has to pass through Beam."""

    def run_pipeline() -> None:
        try:
            run.outcome.set_result(pipeline.run())
        except BaseException as error:
            run.fail(error)
        finally:
            del _RUNS[key]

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

    def __init__(self, run_key: str, number: int, operations: list[Lowered]) -> None:
        self._run_key, self._number, self._operations = run_key, number, operations

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        operations, start = self._operations, 0
        prepare: Callable[[Any], Any] | None = None
        spread: Spread | None = None
        for is_stage, run in itertools.groupby(operations, lambda operation: isinstance(operation, Map)):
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
        self._pending: set[Future[Result]] = set()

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
