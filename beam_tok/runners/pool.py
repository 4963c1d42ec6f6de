"""The pools of a local run: `concurrent.futures`' pool of processes, or threads. They use pipes, and open no socket.

A pool's workers each keep a state, such as a loaded job, and a task is a function that takes that state first. Tasks
wait in one queue, from which each worker takes the next when it is free. This module imports no Beam.
"""

import contextlib
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

import psutil

from beam_tok.errors import RunError
from beam_tok.runners.failures import MEMORY_ADVICE, RETRY_ADVICE
from beam_tok.runners.startup import flush_output, import_arrow_quickly, run_exit_handlers

R = TypeVar("R")

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1
_OPEN_FILES, _OPEN_FILES_FOR_A_PROCESS = 128, 2
_KILLED = -9
_STARTING = threading.Lock()


class Stopped(Exception):
    """The pool was closed, because a worker failed or the user interrupted the run."""


class Helpers:
    """Lets a busy worker pass elements to the workers that have run out of tasks.

    At most one element waits for each of those, so that it can start on the next without waiting for the sender.
    """

    def __init__(self, room: Any, elements: Any) -> None:
        self._room, self._elements = room, elements  # a semaphore and a queue, for threads or for processes

    def offer(self, make_element: Callable[[], object]) -> bool:
        """If a helper has room, make an element and pass it on. Return whether one had."""
        if has_room := bool(self._room.acquire(False)):
            self._elements.put(make_element())
        return has_room

    def join(self) -> Iterator[Any]:
        """Become a helper, and yield the elements that this worker gets until it is dismissed."""
        self._room.release()
        while (element := self._elements.get()) is not None:
            self._room.release()
            yield element
        self._room.acquire()

    def dismiss(self, helpers: int) -> None:
        """Let this many helpers go, once no element is left. No worker may offer one afterwards."""
        for _ in range(helpers):
            self._elements.put(None)


class _Context:
    """What a worker has beside its task: its state, the semaphore at which it waits for the others, and the helpers."""

    def __init__(self, gate: Any) -> None:
        self.gate = gate
        self.helpers: Helpers | None = None
        self.state: Any = None


class Pool(ABC):
    """Workers that take tasks from one queue. Leaving a `with` block closes it."""

    helpers: Helpers

    def __init__(self, size: int) -> None:
        self.size = size
        self.closed = threading.Event()

    @abstractmethod
    def _submit(self, task: Callable[..., R], *arguments: Any) -> Future[R]:
        """Have a worker call `task(its context, *arguments)`."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, whatever they are doing. It may be called again."""

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        """Have the next free worker call `function(state, *arguments)`."""
        return self._submit(_call, function, *arguments)

    def submit_to_each(self, function: Callable[..., R], *arguments: Any) -> list[Future[R]]:
        """Have every worker call `function(state, *arguments)` once. Wait for all of them before calling this again."""
        return self._submit_to_each(_call, function, *arguments)

    def _submit_to_each(self, task: Callable[..., R], *arguments: Any) -> list[Future[R]]:
        return [self._submit(_take_turn, turn, self.size, task, *arguments) for turn in range(1, self.size + 1)]

    def wait(self, pending: Collection[Future[R]]) -> set[Future[R]]:
        """Wait until at least one of the tasks is done, and return those that are."""
        while not self.closed.is_set():
            done = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED).done
            self._check_workers(done)
            if done:
                return done
        raise Stopped

    def wait_for_all(self, pending: Collection[Future[R]]) -> None:
        """Wait for the tasks, and raise the first error among them as soon as it occurs."""
        while pending:
            done = self.wait(pending)
            for future in done:
                future.result()
            pending = set(pending) - done

    def _check_workers(self, done: set[Future[R]]) -> None:  # noqa: B027
        """Raise an error if a worker has died. A thread can't."""

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _call(context: _Context, function: Callable[..., R], *arguments: Any) -> R:
    return function(context.state, *arguments)


def _take_turn(context: _Context, turn: int, turns: int, task: Callable[..., R], *arguments: Any) -> R:
    """Run one of several copies of a task, and keep this worker from taking a second copy.

    Tasks leave the queue in order. So once the last copy is taken, each worker has one, and all of them may continue.
    """
    for _ in range(turns - 1 if turn == turns else 0):
        context.gate.release()
    result = task(context, *arguments)
    if turn < turns:
        context.gate.acquire()
    return result


class Threads(Pool):
    """Threads that share one state.

    Python waits for the threads of a `ThreadPoolExecutor` before it exits. These are daemons, so that Ctrl-C never
    waits for a silent store or a user's step.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._context = _Context(threading.Semaphore(0))
        self.helpers = Helpers(threading.Semaphore(0), queue.SimpleQueue())
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], Any] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name="worker", daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def share(self, state: object) -> None:
        self._context.state = state

    def _submit(self, task: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((future, task, arguments))
        return future

    def _work(self) -> None:
        while (item := self._tasks.get()) and not self.closed.is_set():
            future, task, arguments = item
            try:
                future.set_result(task(self._context, *arguments))
            except BaseException as error:
                future.set_exception(error)

    def close(self) -> None:
        """Stop the threads. A thread can't be killed, so a long task has to look at `closed` now and then."""
        self.closed.set()
        threads, self._threads = self._threads, []
        self.helpers.dismiss(len(threads))
        for _ in threads:
            self._tasks.put(None)
            self._context.gate.release()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._context.state = None


class Processes(Pool):
    """Processes that each have a state of their own, and never outlive the launcher.

    They are forked if `forks`, and otherwise started afresh. Raises OSError if the system can't provide them.
    """

    def __init__(self, size: int, *, forks: bool = False) -> None:
        super().__init__(size)
        _allow_open_files(_OPEN_FILES + _OPEN_FILES_FOR_A_PROCESS * size)
        self._maker = _Maker("fork" if forks else "spawn")
        self._gate = self._maker.Semaphore(0)
        self.helpers = Helpers(self._maker.Semaphore(0), self._maker.context.SimpleQueue())
        shared = os.getpid(), self._gate, self.helpers
        self._executor = ProcessPoolExecutor(size, cast(Any, self._maker), _set_up_process, shared)
        try:
            for _ in range(size):  # the executor starts a process only when it has a task for it
                self._executor.submit(os.getpid)
        except BaseException:
            self.close()
            raise

    def begin(self, size: int, make_state: Callable[..., object], *arguments: Any) -> None:
        """Have this many of the processes each call `make_state(*arguments)`. The others never get a task.

        A pool may be forked before the plan says how many workers it needs. Planning also adds the config's secrets to
        the environment, and the working folder to the import path, so the processes get both again here.
        """
        for _ in range(self.size - size):
            self._submit(_stay_idle)
        self.size = size
        self.wait_for_all(self._submit_to_each(_begin, dict(os.environ), sys.path, make_state, *arguments))

    def set_environments(self, variables: Sequence[Mapping[str, str]]) -> None:
        """Give each process environment variables of its own. There must be as many sets as there are processes."""
        turns = enumerate(variables, 1)
        self.wait_for_all([self._submit(_take_turn, turn, self.size, _set_environment, own) for turn, own in turns])

    def finish(self) -> None:
        """Let the processes flush their output and run their exit handlers, which a user's step may rely on."""
        self.wait_for_all(self._submit_to_each(_finish))

    def _submit(self, task: Callable[..., R], *arguments: Any) -> Future[R]:
        try:
            return self._executor.submit(_in_process, task, *arguments)
        except BrokenProcessPool:
            raise self._death() from None

    def _check_workers(self, done: set[Future[R]]) -> None:
        # The executor misses a death in the middle of a result, or of a process whose children keep its pipes open.
        is_broken = any(isinstance(future.exception(), BrokenProcessPool) for future in done)
        if is_broken or (not done and self._statuses()):
            raise self._death()

    def _statuses(self) -> list[int]:
        return [status for process in self._maker.processes if (status := process.exitcode) is not None]

    def _death(self) -> RunError:
        """Describe the first death. The executor answers it by sending SIGTERM to all other processes."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while not (own := set(self._statuses()) - {-signal.SIGTERM}) and time.monotonic() < deadline:
            time.sleep(0.01)
        status = min(own, default=-signal.SIGTERM)
        if status == _KILLED:
            return RunError(f"A worker process was killed, most likely for lack of memory. {MEMORY_ADVICE}")
        cause = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        return RunError(
            f"A worker process ended with {cause}. {RETRY_ADVICE} "
            "If it happens again, try --direct_running_mode=multi_threading."
        )

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        alive = [process for process in self._maker.processes if process.is_alive()]
        _kill_descendants([process.pid for process in alive])
        for process in alive:
            process.kill()
        # While this end is open, the executor's thread would wait forever for the rest of a half-written result.
        self._maker.results._writer.close()
        self._executor.shutdown()
        for process in alive:
            process.join()


@contextlib.contextmanager
def forked_pool(size: int) -> Iterator[Processes | None]:
    """Fork a pool now, if that is safe. Its processes then need not import the package or load the tokenizer again.

    A process with threads can't be forked safely, and on macOS the system's own libraries don't survive a fork.
    """
    pool = None
    if size > 1 and sys.platform == "linux" and threading.active_count() == 1:
        flush_output()
        with contextlib.suppress(OSError):  # if the run needs processes, it tries again and reports the cause
            pool = Processes(size, forks=True)
    with pool or contextlib.nullcontext():
        yield pool


class _Maker:
    """A multiprocessing context that keeps what it makes for the executor, which has no way to kill its processes."""

    def __init__(self, method: str) -> None:
        self.context: Any = multiprocessing.get_context(method)
        self.processes: list[BaseProcess] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)

    def SimpleQueue(self) -> Any:
        self.results = self.context.SimpleQueue()
        return self.results

    def Process(self, **arguments: Any) -> BaseProcess:
        kind = _Spawned if self.context.get_start_method() == "spawn" else self.context.Process
        process: BaseProcess = kind(**arguments)
        self.processes.append(process)
        return process


class _Spawned(multiprocessing.context.SpawnProcess):
    """A fresh process that any program may start.

    multiprocessing would run the program's main script again in it, which needs an `if __name__ == "__main__"` guard
    there. It would also refuse to start it from a daemon, such as a worker of Celery.
    """

    def start(self) -> None:
        launcher = multiprocessing.current_process()
        with _STARTING, _holding_back_ctrl_c():
            main, is_daemon = sys.modules["__main__"], launcher.daemon
            sys.modules["__main__"], launcher.daemon = types.ModuleType("__main__"), False
            try:
                super().start()
            finally:
                sys.modules["__main__"], launcher.daemon = main, is_daemon


@contextlib.contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Block SIGINT, which a new process inherits. Otherwise Ctrl-C during its imports would print a traceback."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _allow_open_files(needed: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        if 0 <= soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise OSError(f"too few files may be open; raise `ulimit -n` to {needed}") from None


def _kill_descendants(pids: Collection[int | None]) -> None:
    """Kill the processes that a user's step has started in these workers. They are among this process's descendants."""
    doomed = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.ppid() in pids:
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


# What follows runs in a pool's processes.

_own_context = _Context(None)


def own_helpers() -> Helpers | None:
    """Return the helpers of the pool that this process belongs to."""
    return _own_context.helpers


def _set_up_process(launcher: int, gate: Any, helpers: Helpers) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C too, and stops this process
    _own_context.gate, _own_context.helpers = gate, helpers
    threading.Thread(target=_exit_with_launcher, args=(launcher,), daemon=True).start()
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # there is a process for each core already
    import_arrow_quickly()


def _exit_with_launcher(pid: int) -> None:
    """Poll for the launcher's end. A pipe would not tell, since it stays open in whatever a user's step forks."""
    try:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)
            while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        _kill_descendants([os.getpid()])
    finally:
        os._exit(1)


def _in_process(task: Callable[..., R], *arguments: Any) -> R:
    return task(_own_context, *arguments)


def _stay_idle(context: _Context) -> None:
    threading.Event().wait()


def _begin(
    context: _Context, environment: dict[str, str], path: list[str], make_state: Callable[..., object], *arguments: Any
) -> None:
    os.environ.update(environment)
    sys.path[:] = path
    context.state = make_state(*arguments)


def _set_environment(context: _Context, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def _finish(context: _Context) -> None:
    run_exit_handlers()
