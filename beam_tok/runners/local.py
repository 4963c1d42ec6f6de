"""Running on this machine: choosing and starting a pool of threads or processes (`pool.py`).

Beam schedules the work (`local_graph.py`), and the pool computes. This module imports Beam late, so that the pool works
on the first units while the launcher loads it. A stage that runs a model has a pool of its own, with a process for each
device, and works while the other pool reads.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from beam_tok.cores import usable_cores
from beam_tok.corpus.operations import Device, Spread
from beam_tok.curation.device_step import device_environments
from beam_tok.pipeline.job import Job, Local
from beam_tok.pipeline.passes import AnyJob
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.sizing import choose_workers, prefers_processes
from beam_tok.pipeline.warm import warm
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.pool import Pool, Processes, Threads
from beam_tok.runners.stages import StageRunner, head_start, lowered_passes
from beam_tok.runners.startup import import_beam_quickly

if TYPE_CHECKING:
    from apache_beam.runners.runner import PipelineResult

logger = logging.getLogger(__name__)

_EARLY_TASKS_FOR_A_WORKER = 8  # even the smallest blocks then last until Beam is loaded


def run_locally(
    job: Job, beam_args: Sequence[str], workers: int | None, forked: Processes | None = None
) -> "PipelineResult":
    """Run a job's passes. `forked` is the command's own pool, which is used if the job needs processes."""
    plan, (asked, mode) = job.read_plan(), _workers_and_mode(beam_args, workers)
    chosen = choose_workers(plan, asked)
    for warning in chosen.warnings:
        logger.warning(warning)
    job = replace(job, local=Local(chosen.threads))
    job.clear_exchanges()  # a launch that was stopped may have left some
    processes = _processes_for(plan, chosen.number, mode, forked)
    with processes or Threads(chosen.number) as pool, contextlib.ExitStack() as stack:
        passes, device_pools = lowered_passes(Worker(job)), {}
        _begin(pool, chosen.number, job)
        # Threads get no head start, since a user's step must not import anything while libraries are hidden from Beam.
        start = head_start(pool, passes[0][1], _EARLY_TASKS_FOR_A_WORKER * pool.size if processes else 0)
        for number, (_, operations) in enumerate(passes):
            for device in filter(None, (each.device for each in operations if isinstance(each, Spread))):
                with_all_cores = replace(job, local=Local(asked or usable_cores()))
                device_pools[number] = stack.enter_context(_device_pool(with_all_cores, plan, device, mode))
        if forked:
            import_beam_quickly()
        from beam_tok.runners.local_graph import run_graph

        result = run_graph(passes, start, pool, device_pools, beam_args)
        if processes:
            processes.finish()
        return result


def _workers_and_mode(beam_args: Sequence[str], workers: int | None) -> tuple[int | None, str]:
    """Return the number of workers that the user asks for, if any, and Beam's `direct_running_mode`."""
    if not beam_args:
        return workers, "in_memory"
    from beam_tok.runners.options import local_workers, parse_options, running_mode

    options = parse_options(beam_args)
    return local_workers(options, workers), running_mode(options)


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
