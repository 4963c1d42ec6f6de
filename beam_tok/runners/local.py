"""Running on this machine, with Beam's FnApiRunner. The DirectRunner proper would download Prism first."""

import contextlib
import logging
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.runner import PipelineResult

from beam_tok.cores import usable_cores
from beam_tok.errors import RunError
from beam_tok.pipeline.job import Job, Local
from beam_tok.pipeline.passes import passes
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.warm import warm
from beam_tok.runners import beam_internals
from beam_tok.runners.failures import MEMORY_ADVICE, error_from
from beam_tok.runners.forking import Forker
from beam_tok.runners.graph import run_passes
from beam_tok.runners.relay import Receiver
from beam_tok.tokens.engines import has_compiled_tokenizers

logger = logging.getLogger(__name__)

# The share of a worker's time that holds the GIL, rounded up from the measurements in docs/performance.md.
_GIL_SHARE = 0.2
_GIL_SHARE_OF_PYTHON_WORK = 0.5
_BYTES_A_SECOND = 40e6  # of one worker
_PARTS_FOR_PROCESSES = 30_000_000  # bytes of conversations and prompts, whose work holds the GIL throughout
_PROCESS_START_SECONDS = 2
_FORK_SECONDS = 0.3
_POLL_SECONDS = 0.1
_OPEN_FILES, _OPEN_FILES_FOR_A_PROCESS = 128, 8
_REPORT_SECONDS = 0.5  # Beam can see a broken connection before the news of its worker's death comes
_KILLED = ("-9", "137")


def prefers_processes(plan: Plan, workers: int, *, forks: bool = False) -> bool:
    """Whether threads would lose more time waiting for the GIL than processes take to start."""
    if (
        any(step.libraries for step in plan.deciding.values()) and workers <= 2
    ):  # its work leaves the GIL free, and each process would load numba
        return False
    if sum(plan.sources[each.name].size for each in plan.config.sources if each.has_parts) > _PARTS_FOR_PROCESSES:
        return workers > 1
    is_slow_library = (
        plan.tokenizer is not None and plan.tokenizer.engine == "tokenizers" and not has_compiled_tokenizers()
    )
    is_python_work = is_slow_library or plan.has_short_records or any(step.holds_gil for step in plan.all_steps)
    is_python_work = is_python_work or any(source.has_segments for source in plan.config.sources)
    share, rate = (_GIL_SHARE_OF_PYTHON_WORK, _BYTES_A_SECOND / 3) if is_python_work else (_GIL_SHARE, _BYTES_A_SECOND)
    # A thread waits while another holds the GIL, and they start to queue well before it is held all the time.
    waiting = plan.size / rate * max(share * (workers - 1) / workers**2, min(1.5 * share, 1) - 1 / workers)
    loads_numba = any("numba" in step.libraries for step in plan.all_steps)
    return waiting > (_FORK_SECONDS if forks and not loads_numba else _PROCESS_START_SECONDS)


def run_locally(
    job: Job, options: PipelineOptions, workers: int | None, forker: Forker | None = None
) -> PipelineResult:
    plan, direct = job.read_plan(), options.view_as(DirectOptions)
    # Beam's defaults, one worker and in_memory, leave the choice to us.
    cores = workers or (direct.direct_num_workers if direct.direct_num_workers > 1 else usable_cores())
    lanes = cores if plan.regroups else min(cores, plan.units)
    mode = direct.direct_running_mode
    is_better = mode == "in_memory" and prefers_processes(plan, lanes, forks=forker is not None)
    in_processes = (is_better or mode == "multi_processing") and _may_open_files_for(lanes)
    if in_processes:  # or each would compile the same kernels, and out of the user's sight
        warm(plan.all_steps)
    elif forker:
        forker.close()
    beam_internals.in_memory_threads(direct, lanes)
    options.view_as(StandardOptions).runner = None
    with tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True) as folder:
        local = Local(lanes, max(1, cores // min(lanes, plan.units)), folder)
        job = replace(job, local=local)
        job.clear_exchanges()  # those of a launch that was stopped
        runner = beam_internals.runner_of_processes(_worker_command(local, forker)) if in_processes else "FnApiRunner"
        pipeline = beam.Pipeline(runner, options)
        run_passes(pipeline, job, passes)
        with _watching_processes(job), beam_internals.listening_on_loopback():
            return _run_until_stopped(pipeline, job, local)


def _may_open_files_for(processes: int) -> bool:
    """Short of descriptors, Beam would wait for its workers forever."""
    needed = _OPEN_FILES + _OPEN_FILES_FOR_A_PROCESS * processes
    if sys.platform == "win32":
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        if 0 <= soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        logger.warning(f"The workers are threads, which is slower. For processes, raise `ulimit -n` to {needed}.")
        return False
    return True


def _worker_command(local: Local, forker: Forker | None) -> str:
    program = forker.command if forker else [sys.executable, "-m", "beam_tok.runners.worker"]
    words = [*program, str(os.getpid()), local.stop_file]
    return subprocess.list2cmdline(words) if os.name == "nt" else f"exec {shlex.join(words)}"


@contextlib.contextmanager
def _watching_processes(job: Job) -> Iterator[None]:
    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if code := beam_internals.dead_workers_status(failure.exc_value):
            cause = f"A worker process ended with status {code}. Try --direct_running_mode=multi_threading."
            if code in _KILLED:
                cause = f"A worker process was killed (status {code}), most likely for lack of memory. {MEMORY_ADVICE}"
            job.report_failure(f"{RunError.__module__}.RunError: {cause}")
        elif not type(failure.exc_value).__module__.startswith("grpc"):  # a dead worker's broken connections
            previous(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = previous


def _run_until_stopped(pipeline: beam.Pipeline, job: Job, local: Local) -> PipelineResult:
    """Beam runs in a thread of its own, so that a failure or Ctrl-C never has to wait for it."""
    result: Future[PipelineResult] = Future()
    stop_file, relayed = Path(local.stop_file), Receiver(local.folder)

    def run() -> None:
        try:
            result.set_result(pipeline.run())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="beam", daemon=True).start()
    try:
        while not result.done() and not stop_file.exists():
            wait([result], _POLL_SECONDS)
            relayed.give_new_warnings()
    finally:
        if not result.done():
            job.report_failure("interrupted")
            wait([result], 1)  # workers stop at their next step
    relayed.give_new_warnings()
    if result.done() and result.exception() is None:
        return result.result()
    if not stop_file.exists():
        time.sleep(_REPORT_SECONDS)
    reported = stop_file.read_text(encoding="utf-8") if stop_file.exists() else ""
    # A full disk leaves no report, and then the runner's own error has to do.
    raise error_from(reported or "".join(traceback.format_exception(result.exception()))) from None
