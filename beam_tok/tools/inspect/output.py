"""A finished output as the tools see it, reading its files in parallel, and the places where tools must not write."""

import contextlib
import itertools
import multiprocessing
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from typing import Any, TypeVar

from beam_tok.cores import usable_cores
from beam_tok.errors import BeamTokError, ConfigError, RunError
from beam_tok.output.folder import DATA_FOLDERS, TOKENIZER, WORK, Folder
from beam_tok.output.manifest import StoredFile
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.pipeline.steps import Listed
from beam_tok.storage import join
from beam_tok.storage.urls import real_places
from beam_tok.tokens.encoder import stored_reference
from beam_tok.tools.inspect.decoding import Decoder, control_ids
from beam_tok.tools.pages.funnel import steps_of_run

T = TypeVar("T")

_BYTES_FOR_A_PROCESS = 4 * 10**6  # decoding less takes less time than starting a process


class InspectedOutput(Output):
    """An output with what takes more than its files to know: how to decode its ids, and how it was made."""

    @cached_property
    def decoder(self) -> Decoder:
        info = self.tokenizer
        return Decoder(stored_reference(self.folder, info), info, control_ids(info, self.read_tokenizer()))

    @cached_property
    def steps(self) -> list[Listed]:
        return steps_of_run(self.manifest)

    @cached_property
    def plan(self) -> Plan | None:
        """The run's plan, or None if it is missing or can't be read. An output is complete without it."""
        with contextlib.suppress(ConfigError):
            return read_plan(self.folder)
        return None


def processes_for(files: Sequence[StoredFile], workers: int | None, speed: int = 1) -> int:
    """Return how many processes are worth starting, for work that is `speed` times as fast as decoding the files."""
    worthwhile = sum(stored.bytes for stored in files) // (_BYTES_FOR_A_PROCESS * speed)
    return min(workers or usable_cores(), len(files), worthwhile)


def in_processes(function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], processes: int) -> Iterator[T]:
    """Yield the function's result for each task, in order. Decoding holds the GIL, so threads can't use every core."""
    # Ctrl-C is for this process alone, which then lets the others finish their file.
    context, ignore = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(processes, context, signal.signal, ignore)
    pending: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, *task))
            if len(pending) == 4 * processes:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    except BrokenProcessPool:
        raise RunError("A worker process was killed, perhaps for lack of memory. Give fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def sources_in_turn(items: Iterable[T], source_of: Callable[[T], str]) -> Iterator[T]:
    """Yield one item of each source, round after round, so that the first few cover all sources."""
    by_source = defaultdict(list)
    for item in items:
        by_source[source_of(item)].append(item)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_source.values())))


def place_of(url: str) -> str:
    """Return a canonical spelling of a path, for comparing: links are resolved, and a slash ends it."""
    return join(real_places([url])[0], "")


def places_of(urls: Iterable[str]) -> set[str]:
    """Return `place_of` for many files at once."""
    return {join(place, "") for place in real_places(urls)}


def own_places(output: Folder) -> tuple[str, ...]:
    """Return the folders of an output that only its run writes to."""
    return tuple(place_of(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK))


def input_places(output: Folder) -> set[str]:
    """Return the files that an output's run reads. The set is empty if the output has no readable plan."""
    paths: set[str] = set()
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(output):
            paths = {span.file.path for unit in Workspace(output, plan.run).units(plan) for span in unit.spans}
    return places_of(paths)
