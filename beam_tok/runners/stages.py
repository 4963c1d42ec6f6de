"""What the workers of a local run do: they take elements through stages. This module imports no Beam.

A stage is a run of consecutive maps in a pass, such as read, curate, tokenize, pack and write. One worker takes an
element through the whole stage, so blocks never leave it. Only small things travel: tasks, receipts, and pointers to
the files of a shuffle.
"""

import contextlib
import functools
import itertools
import logging
import pickle
import threading
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

from beam_tok.corpus.operations import Gather, Lowered, Map, lower
from beam_tok.errors import BeamTokError
from beam_tok.pipeline.handing_over import hand_over
from beam_tok.pipeline.passes import AnyJob, AnyWorker, load_worker, passes
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.beam_internals import Summary
from beam_tok.runners.failures import error_from
from beam_tok.runners.pool import Helpers, Pool, Stopped, own_helpers
from beam_tok.sources import reader
from beam_tok.storage.secrets import redact_urls


class Stage(NamedTuple):
    """Names a stage, which each worker makes again from the plan."""

    pass_number: int
    start: int  # the range of its maps among the pass's lowered operations
    stop: int


class Logged(NamedTuple):
    """A warning that was logged in a worker process."""

    logger: str
    level: int
    message: str
    source: reader.Key | None  # if it is about a source, which gets only a few warnings


class Result(NamedTuple):
    """What a stage yielded, and what was counted and logged since the last result."""

    elements: list[Any]
    counts: Mapping[tuple[str, str], int]  # by prefix and name
    observed: list[tuple[str, Summary]]  # by the name of a distribution
    logged: list[Logged]


class Failure(Exception):
    """Carries one of our errors to the launcher. Pickle alone would lose attributes that a constructor requires."""

    @classmethod
    def of(cls, error: BaseException, logged: list[Logged]) -> "Failure":
        if not isinstance(error, BeamTokError):
            error = error_from("".join(traceback.format_exception(error, chain=False)))
        return cls(type(error), [str(line) for line in error.args], vars(error), logged)

    @property
    def logged(self) -> list[Logged]:
        return cast(list[Logged], self.args[-1])

    def error(self) -> BeamTokError:
        kind, lines, attributes, _ = self.args
        error: BeamTokError = kind.__new__(kind, *lines)
        vars(error).update(attributes)
        return error


def lowered_passes(worker: AnyWorker) -> list[tuple[str, list[Lowered]]]:
    """Return the name and the lowered operations of each pass."""
    return [(each.name, lower(each.operations, worker.exchange)) for each in passes(worker)]


class HeadStart(NamedTuple):
    """The tasks of a run's first pass, of which the pool has been given the first few."""

    stage: Stage  # that takes them
    begun: set[Future[Result]]
    rest: Callable[[], Iterable[Any]]  # Beam may ask for them again, to repeat a bundle


def head_start(pool: Pool, operations: list[Lowered], tasks: int) -> HeadStart:
    """List the first pass's tasks in the launcher, and submit this many. A pass begins with a listing and a spread."""
    listing, _, *after = operations
    maps = list(itertools.takewhile(lambda operation: isinstance(operation, Map), after))
    stage, listed = Stage(0, 2, 2 + len(maps)), functools.partial(cast(Map, listing).function, None)
    first = (task for task in itertools.islice(listed(), tasks) if task is not None)  # Beam needs the final None
    begun = {pool.submit(StageRunner.process, stage, task) for task in first}
    return HeadStart(stage, begun, lambda: itertools.islice(listed(), len(begun), None))


class StageRunner:
    """The state of a pool's workers. A process has one of its own, and threads share one."""

    def __init__(self, job: AnyJob, stopped: threading.Event | None = None, helpers: Helpers | None = None) -> None:
        self._job, self._stopped, self._helpers = job, stopped or threading.Event(), helpers
        self._worker: AnyWorker | None = None
        self._maps: dict[tuple[int, Stage], list[Map]] = {}  # by thread, since a map may hold elements back
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._observed: list[tuple[str, Summary]] = []
        self._logged: deque[Logged] = deque()

    @classmethod
    def in_process(cls, job: AnyJob) -> "StageRunner":
        """Make the state of a worker process, which hands its warnings to the launcher."""
        runner, logger = cls(job, helpers=own_helpers()), logging.getLogger("beam_tok")
        logger.handlers, logger.propagate = [_Collector(runner._logged)], False
        return runner

    def process(self, stage: Stage, element: Any) -> Result:
        with self._reporting_failure():
            first, *rest = self._own_maps(stage)
            return self._result(self._through(rest, self._not_handed_over(stage, self._through([first], [element]))))

    def process_groups(self, stage: Stage, bags: list[bytes]) -> Result:
        """Group the parts in some pickled lists by their keys, and take each group through the stage."""
        with self._reporting_failure():
            groups = defaultdict(list)
            for key, part in (pair for bag in bags for pair in pickle.loads(bag)):
                groups[key].append(part)
            return self._result(self._through(self._own_maps(stage), groups.items()))

    def _own_maps(self, stage: Stage) -> list[Map]:
        key = threading.get_ident(), stage
        if key not in self._maps:
            self._maps[key] = self._make(stage)
        return self._maps[key]

    def _not_handed_over(self, stage: Stage, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the items, except the blocks that a helper takes. A unit's last one stays with its reader."""
        for item in items:
            make_ticket = functools.partial(hand_over, cast(Worker, self._worker), stage.pass_number, item)
            if getattr(item, "last", True) or not (self._helpers and self._helpers.offer(make_ticket)):
                yield item
            del item, make_ticket

    def help_and_flush(self, stage: Stage) -> Result:
        """End a stage that reads units. Until it is dismissed, this worker takes blocks from those that still read."""
        assert self._helpers
        with self._reporting_failure():
            made = list(self._flushed(self._maps.pop((threading.get_ident(), stage), [])))
            maps = self._make(stage)
            return self._result([*made, *self._through(maps, self._helpers.join()), *self._flushed(maps)])

    def complete(self, stage: Stage, numbered: tuple[int, Any]) -> Result:
        """Take an element through a stage, and hold nothing back. The one result is its number and all that it gave."""
        number, element = numbered
        with self._reporting_failure():
            maps = self._make(stage)
            return self._result([(number, [*self._through(maps, [element]), *self._flushed(maps)])])

    def flush(self, stage: Stage) -> Result:
        """End a stage on this worker: pass on the elements that its maps hold back, from the first map to the last."""
        with self._reporting_failure():
            return self._result(self._flushed(self._maps.pop((threading.get_ident(), stage), [])))

    def _flushed(self, maps: Sequence[Map]) -> Iterator[Any]:
        for number, each in enumerate(maps, 1):
            yield from self._through(maps[number:], each.flush())

    def _make(self, stage: Stage) -> list[Map]:
        with self._lock:
            self._worker = worker = self._worker or load_worker(self._job, self._count, self._observe)
        operations = lower(passes(worker)[stage.pass_number].operations, worker.exchange)
        maps = cast(list[Map], operations[stage.start : stage.stop])
        following = next(iter(operations[stage.stop :]), None)
        return [*maps, _combining(following.combine)] if isinstance(following, Gather) and following.combine else maps

    def _through(self, maps: Sequence[Map], elements: Iterable[Any]) -> Iterator[Any]:
        """Take each element through all maps before the next is made, so that a worker holds one block at a time."""
        if not maps:
            yield from elements
            return
        for element in elements:
            if self._stopped.is_set():
                raise Stopped
            yield from self._through(maps[1:], maps[0].function(element))
            del element  # or it would stay in memory while the next one is made

    def _count(self, prefix: str, numbers: Mapping[str, int]) -> None:
        with self._lock:
            self._counts.update({(prefix, name): int(number) for name, number in numbers.items()})

    def _observe(self, name: str, values: Iterable[int]) -> None:
        if listed := list(values):
            with self._lock:
                self._observed.append((name, (sum(listed), len(listed), min(listed), max(listed))))

    def _result(self, elements: Iterable[Any]) -> Result:
        made = list(elements)
        with self._lock:
            counts, observed = self._counts, self._observed
            self._counts, self._observed = Counter(), []
        return Result(made, counts, observed, self._take_logged())

    def _take_logged(self) -> list[Logged]:
        return [self._logged.popleft() for _ in range(len(self._logged))]

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a panic in a library, or sys.exit in a user's step, is no Exception
            raise Failure.of(error, self._take_logged()) from None


def _combining(combine: Callable[[Iterable[Any]], Any]) -> Map:
    """Return a map that merges all of a worker's elements into one, and yields that when it is flushed."""
    held: list[Any] = []

    def add(element: Any) -> list[None]:
        if element is None:
            return [None]
        combined = combine([*held, element])
        held[:] = [] if combined is None else [combined]
        return []

    return Map("Combine", add, lambda: held)


class _Collector(logging.Handler):
    def __init__(self, logged: deque[Logged]) -> None:
        super().__init__()
        self._logged = logged

    def emit(self, record: logging.LogRecord) -> None:
        source = getattr(record, reader.ABOUT, None)
        self._logged.append(Logged(record.name, record.levelno, redact_urls(record.getMessage()), source))


def log_once(logged: Iterable[Logged], given: set[str]) -> None:
    """Log the workers' warnings in the launcher, except those in `given`. Each worker may report the same one."""
    for logger, level, message, source in logged:
        if source:
            reader.warn_once_about(source, message)
        elif message not in given:
            given.add(message)
            logging.getLogger(logger).log(level, message)
