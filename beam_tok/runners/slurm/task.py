"""What a Slurm task does: it takes its share of a phase through the local runner, and stores the results.

A task keeps the results of its finished elements in a checkpoint, so it loses little when Slurm requeues it. Beam is
imported late, after the task has forked its workers.
"""

import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from beam_tok.cores import usable_cores, usable_memory, worker_memory
from beam_tok.corpus.operations import Gather
from beam_tok.curation.dependencies import Watch
from beam_tok.errors import BeamTokError, ConfigError, RunError, counted, listed, one_line
from beam_tok.pipeline.job import Job, Local
from beam_tok.pipeline.passes import AnyJob, load_worker
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.step_files import filter_code
from beam_tok.pipeline.sizing import choose_workers
from beam_tok.pipeline.warm import warm
from beam_tok.runners.failures import MEMORY_ADVICE, error_from
from beam_tok.runners.pool import Processes, forked_pool
from beam_tok.runners.slurm.commands import Slurm
from beam_tok.runners.slurm.phases import Work
from beam_tok.runners.slurm.submission import Orders, Submission
from beam_tok.runners.stages import Stage, lowered_passes
from beam_tok.runners.startup import import_beam_quickly
from beam_tok.storage import is_local
from beam_tok.storage.secrets import without_known_secrets

logger = logging.getLogger(__name__)

MORE_MEMORY = 'Ask for more memory, as in --sbatch="--mem-per-cpu=4G", or give each task fewer --workers.'
MORE_TIME = 'Raise the time limit, as in --sbatch="--time=12:00:00".'

_CHECKPOINT_SECONDS = 10
_SIGNAL_SECONDS = 1
_MOST_IDLE_ATTEMPTS = 3
_COMBINED_AT_ONCE = 8


class _Signalled(BaseException):
    """Slurm is about to end the task: with SIGUSR1 because its time is running out, or with SIGTERM right now."""


class _Results:
    """The results of a task's finished elements. They are added from Beam's thread, and saved from either."""

    def __init__(
        self, submission: Submission, stage: Stage, task: int, combine: Callable[[Iterable[Any]], Any] | None
    ) -> None:
        self._submission, self._stage, self._task, self._combine = submission, stage, task, combine
        self.finished, self.results = submission.checkpoint(stage, task)
        self.added, self._due, self._lock = 0, time.monotonic() + _CHECKPOINT_SECONDS, threading.RLock()

    def add(self, number: int, results: list[Any]) -> None:
        with self._lock:
            self.results += results
            self.finished.add(number)
            self.added += 1
            if self._combine and len(self.results) >= _COMBINED_AT_ONCE:
                elements = [element for element in self.results if element is not None]
                self.results = [self._combine(elements)] if elements else []
            if time.monotonic() >= self._due:
                self.save()

    def save(self) -> None:
        with self._lock:
            started = time.monotonic()
            self._submission.write_checkpoint(self._stage, self._task, self.finished, self.results)
            # A large checkpoint takes long, so it is then written less often.
            self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - started))


class Task:
    def __init__(self, submission: Submission, orders: Orders, phase: int, index: int) -> None:
        self._submission, self._orders, self._phase, self._index = submission, orders, phase, index
        self._works, self._tasks = orders.phases[phase]
        self._all = [(work, tasks) for works, tasks in orders.phases for work in works]
        self._note = submission.note(phase, index)
        self._has_advanced = False

    @property
    def most_processes(self) -> int:
        """How many worker processes it may want. They have to be forked before the plan is read."""
        elements = max(0 if work.device else math.ceil(work.elements / self._tasks) for work in self._works)
        return min(self._orders.workers or usable_cores(), usable_memory() // worker_memory(0), elements)

    def attempt(self, forked: Processes | None) -> int:
        """Run the task, record how it ended, and return its exit status."""
        try:
            try:
                self._write_note(log=_own_log(), error=[])
                self.run(forked)
                return 0
            except Exception as error:
                time.sleep(_SIGNAL_SECONDS)  # when Slurm ends a task, its workers may die before we get the signal
                _ignore_signals()
                return self._fail(error)
        except _Signalled as signalled:
            if signalled.args[0] == signal.SIGUSR1:
                return self._requeue()
            logger.info("Slurm has stopped this task. Its finished work is kept.")
            return 128 + signal.SIGTERM

    def run(self, forked: Processes | None = None) -> None:
        import_beam_quickly()
        from beam_tok.runners.local import share_pool
        from beam_tok.runners.local_graph import run_share

        (job, workers), device = self._prepared(), self._works[0].device
        passes = lowered_passes(load_worker(job))
        with share_pool(
            job, workers, self._orders.mode if workers > 1 or device else "multi_threading", forked, device
        ) as pool:
            for work in self._works:
                if self._submission.has_results(work.stage, self._index):
                    continue
                following = next(iter(passes[work.stage.pass_number][1][work.stage.stop :]), None)
                combine = following.combine if isinstance(following, Gather) else None
                with self._collecting(work, combine) as results:
                    numbered = enumerate(self._elements(work))
                    left = (each for each in numbered if each[0] not in results.finished)
                    run_share(pool, work.stage, left, results.add)
        _ignore_signals()
        self._write_note(is_done=True)
        if self._phase == len(self._orders.phases) - 1:
            self._submission.finish()
        logger.info("Done.")

    def _prepared(self) -> tuple[AnyJob, int]:
        """Return the job as this task runs it, and the number of its workers."""
        job = self._orders.job
        if not isinstance(job, Job):
            return job, max(self.most_processes, 1)
        job, workers = self._sized(job, plan := job.read_plan())
        if any(work.reads_text for work in self._works):
            _check_user_steps(plan, job)
        if self._phase == 0 and len(self._orders.phases) > 1:
            warm(plan.all_steps)  # otherwise every task of an array would compile the same kernels
        return job, workers

    def _sized(self, job: Job, plan: Plan) -> tuple[Job, int]:
        asked = self._orders.workers
        chosen, cores = choose_workers(plan, asked), asked or usable_cores()
        elements = max(1 if work.device else math.ceil(work.elements / self._tasks) for work in self._works)
        workers = max(min(chosen.number, elements), 1)
        if chosen.limit == "memory" and chosen.number < elements:
            logger.warning(f"The memory that a task has is too little for a worker on each core. {MORE_MEMORY}")
        logger.info(
            f"Task {self._index} of {self._tasks:,} on {socket.gethostname()}, with {counted(usable_cores(), 'core')}: "
            f"{counted(workers, 'worker')}."
        )
        # In the run's scratch space, a shuffle's files are removed by whichever launch finishes the run.
        below = job.exchange_folder if is_local(job.output) else self._submission.work
        return replace(job, local=Local(max(cores // workers, 1), below.url_of(self._submission.name))), workers

    @contextlib.contextmanager
    def _collecting(self, work: Work, combine: Callable[[Iterable[Any]], Any] | None) -> Iterator[_Results]:
        """Yield what collects a stage's results. Then store those for the next stage, or else for the next attempt."""
        results, started = _Results(self._submission, work.stage, self._index, combine), time.monotonic()
        before = f", {len(results.finished):,} of them in an earlier attempt" if results.finished else ""
        try:
            yield results
        except _Signalled:
            results.save()
            raise
        finally:
            self._has_advanced |= results.added > 0
        after = self._all[self._place(work) + 1 :]
        shares = _dealt(results.results, *after[0], self._index) if after else []
        self._submission.write_results(work.stage, self._index, shares)
        seconds = time.monotonic() - started
        logger.info(f"{work.name}: {counted(len(results.finished), 'element')}{before}, in {seconds:.1f} s.")

    def _place(self, work: Work) -> int:
        return [own for own, _ in self._all].index(work)

    def _elements(self, work: Work) -> Iterator[Any]:
        if work.takes == "start":
            yield None
            return
        before, senders = self._all[self._place(work) - 1]
        share = self._submission.read_results(before.stage, senders, self._index)
        if work.takes == "group":
            groups = defaultdict(list)
            for key, part in share:
                groups[key].append(part)
            yield from groups.items()
        else:
            yield from [list(share)] if work.takes == "gather" else share

    def _write_note(self, **changes: Any) -> None:
        self._note = self._note.model_copy(update=changes)
        self._submission.write_note(self._phase, self._index, self._note)

    def _requeue(self) -> int:
        idle = 0 if self._has_advanced else self._note.idle_attempts + 1
        if idle >= _MOST_IDLE_ATTEMPTS:
            return self._fail(
                RunError(f"A task reached its time limit {idle} times, and finished no unit. {MORE_TIME}")
            )
        try:
            self._write_note(idle_attempts=idle)
            logger.info("The time limit is near, so this task goes back into the queue. Its finished work is kept.")
            array = os.getenv("SLURM_ARRAY_JOB_ID")  # one task has the array's own id, which would requeue them all
            Slurm().requeue(f"{array}_{self._index}" if array else os.environ["SLURM_JOB_ID"])
        except BeamTokError as error:
            return self._fail(
                RunError(f"A task reached its time limit, and could not be requeued. {MORE_TIME}", *error.args)
            )
        return 128 + signal.SIGUSR1

    def _fail(self, error: Exception) -> int:
        """Record the error, and cancel the run's other tasks, as a local run stops its other workers."""
        if not isinstance(error, BeamTokError):
            error = error_from("".join(traceback.format_exception(error)))
        lines = [without_known_secrets(line, self._orders.variables) for line in str(error).split("\n")]
        lines = [line.replace(MEMORY_ADVICE, MORE_MEMORY) for line in lines]
        for line in lines:
            logger.error(line)
        with contextlib.suppress(BeamTokError):  # Slurm cancels the later phases in any case
            if self._submission.has_orders:  # unless a later submission has replaced this one
                self._write_note(error=lines, error_kind=type(error).__name__)
            Slurm().cancel(self._others())
            if isinstance(self._orders.job, Job):
                self._orders.job.note_end()
        return error.exit_status

    def _others(self) -> list[str]:
        record, array = self._submission.record(), os.getenv("SLURM_ARRAY_JOB_ID")
        sides = (range(self._index), range(self._index + 1, self._tasks))
        beside = [f"{array}_[{side[0]}-{side[-1]}]" for side in sides if side and array]
        return [*(record.ids[: self._phase : -1] if record else ()), *beside]


def _dealt(results: list[Any], work: Work, tasks: int, sender: int) -> list[list[Any]]:
    """Divide results among the tasks of the stage that takes them. Units come largest first, so turns are fair."""
    shares: list[list[Any]] = [[] for _ in range(tasks)]
    for turn, result in enumerate(results, sender):
        shares[(result[0] if work.takes == "group" else turn) % tasks].append(result)
    return shares


def _check_user_steps(plan: Plan, job: Job) -> None:
    """Raise an error if a user's step was edited after the launch, as it may be during hours in the queue."""
    watch = Watch(job.access.storage, passes_over=lambda path: True)  # to hash folders would take each task too long
    changed = [title for title, digest in filter_code(plan.config).items() if digest != plan.filter_code[title]]
    for name, source in plan.sources.items():
        own = (step for step in plan.steps(name).values() if step.runs_user_code)
        changed += [step.title for step in own if not step.depends_on(watch).items() <= source.depends_on.items()]
    if changed:
        raise ConfigError(
            f"{listed(dict.fromkeys(changed))}: the code, or a file or library that it uses, is not what it was when "
            "the run was submitted. Restore it and run the same command again, or start over with --overwrite."
        )


class _Log(logging.Handler):
    """Prints to the task's log, and keeps the warnings for the command that follows the run."""

    def __init__(self, submission: Submission, variables: Sequence[str]) -> None:
        super().__init__()
        self._submission, self._variables = submission, variables

    def emit(self, record: logging.LogRecord) -> None:
        text = one_line(without_known_secrets(record.getMessage(), self._variables))
        level = "" if record.levelno == logging.INFO else f"{record.levelname.title()}: "
        with contextlib.suppress(OSError, RunError):  # the disk may be full, which the work itself will report
            os.write(2, f"{time.strftime('%F %T')} {level}{text}\n".encode())
            if record.levelno == logging.WARNING:
                self._submission.add_warning(text)


def _own_log() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/fd/2")
    return ""


def _interrupt(number: int, frame: object) -> None:
    _ignore_signals()
    raise _Signalled(number)


def _ignore_signals() -> None:
    for number in (signal.SIGUSR1, signal.SIGTERM):
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.SIG_IGN)


def run_task(folder: str, phase: int) -> int:
    """Run this process's task of a submission's phase, and return the exit status."""
    submission = Submission(folder)
    if submission.is_finished:  # Slurm has requeued the last job just as it ended
        return 0
    try:
        orders = submission.orders()
    except RunError as error:
        print(f"Error: {error}")
        return error.exit_status
    ours = logging.getLogger("beam_tok")
    ours.addHandler(_Log(submission, orders.variables))
    ours.setLevel(logging.INFO)
    task = Task(submission, orders, phase, int(os.getenv("SLURM_ARRAY_TASK_ID", 0)))
    with forked_pool(0 if orders.mode == "multi_threading" else task.most_processes) as forked:
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, _interrupt)
        return task.attempt(forked)
