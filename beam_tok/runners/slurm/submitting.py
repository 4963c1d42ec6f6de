"""Submitting a run: all of its phases at once, each of which Slurm starts when the one before it has succeeded.

So no process of ours has to stay alive. This module calls `sbatch` itself, because submitit would still leave the chain
of dependencies, the cluster's limits and the checkpoints to us.
"""

import contextlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

import beam_tok
from beam_tok.config.credentials import secret_variables
from beam_tok.errors import BeamTokError, ConfigError, RunError, counted, listed
from beam_tok.output.folder import Folder
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import AnyJob, load_worker, passes
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.pipeline.plan.owner import read_owner
from beam_tok.pipeline.plan.resume import choose_action
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.steps import list_steps
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.progress import Progress
from beam_tok.runners.slurm.commands import Queued, Slurm, SlurmError
from beam_tok.runners.slurm.following import check_startable, explain_failure, follow, queue_of
from beam_tok.runners.slurm.options import Option, Options, Sbatch, seconds_in, value_of
from beam_tok.runners.slurm.phases import Phase, Work, cut_into_phases, list_work, most_tasks_within
from beam_tok.runners.slurm.submission import Orders, Record, Submission, Submitted
from beam_tok.storage.secrets import hide_arguments
from beam_tok.storage.urls import base_name

logger = logging.getLogger(__name__)

# Slurm sends the signal up to 30 s earlier than this says, so a task has 30 to 60 s to save its work.
_NEAR_THE_LIMIT = "B:USR1@30"


@dataclass(frozen=True)
class Request:
    """How the user wants a run to be submitted."""

    sbatch: Sbatch
    workers: int | None  # in each task
    mode: str  # Beam's --direct_running_mode
    is_dry_run: bool

    @property
    def slurm(self) -> Slurm:
        return Slurm(self.sbatch.cluster)

    @property
    def digest(self) -> str:
        options = sorted((name, sorted(own.items())) for name, own in self.sbatch.by_name.items())
        return xxhash.xxh3_64_hexdigest(ascii([options, self.workers, self.mode]).encode())


class _Earlier(NamedTuple):
    """An earlier submission that has not finished."""

    submission: Submission
    record: Record
    rows: list[Queued]

    @property
    def is_queued(self) -> bool:
        return not all(row.has_ended for row in self.rows)

    @property
    def can_succeed(self) -> bool:
        is_whole = len(self.record.jobs) == self.record.phases
        has_last_job = is_whole and any(row.job == self.record.ids[-1] and not row.has_ended for row in self.rows)
        return has_last_job and not any(row.is_unsuccessful or row.never_starts for row in self.rows)


class _TooManyJobs(Exception):
    """The user's limit on queued jobs lies between these numbers of our jobs."""

    def __init__(self, accepted: int, refused: int, error: SlurmError) -> None:
        self.accepted, self.refused, self.error = accepted, refused, error


def run_on_slurm(
    draft: Draft,
    request: Request,
    *,
    overwrite: bool,
    append: bool,
    wait: bool,
    report: Callable[[Progress], None] | None,
) -> tuple[Job, list[str], list[str]]:
    """Submit a run, unless it is queued already.

    Return its job, lines for the user if nothing was waited for, and the ids of Slurm's jobs, which a dry run lacks.
    """
    output = str(draft.plan.config.output)
    _check_run(draft, request)
    earlier = _earlier_submissions(output)
    queued = None if overwrite else _same_run(draft, request, earlier, append=append)
    if queued is None:
        most_tasks, starts = _check_options(draft, request)
    if request.is_dry_run:
        if queued:
            note = f"This run is in Slurm's queue, and would be followed. {_how_to_watch(queued[1].record)}"
            return queued[0], [note], []
        _warn_of_failure(earlier)
        return *_dry_run(draft, request, most_tasks, starts, overwrite=overwrite, append=append), []

    if queued:
        job, (submission, record, _) = queued
        logger.info("This run is in Slurm's queue already, so nothing is submitted.")
    else:
        if not overwrite:
            _warn_of_failure(earlier)
        job = claim_output(draft, overwrite=overwrite, append=append)
        with job.noting_failure(runs_here=False):
            _replace(earlier, job)
            submission, record = _submit_within_limits(job, request, most_tasks)
            with contextlib.suppress(SlurmError):
                check_startable(record, queue_of(submission, record))
        tasks = counted(sum(each.tasks for each in record.jobs), "task")
        logger.info(f"Submitted {counted(len(record.jobs), 'job')} to Slurm, with {tasks} in all.")
    logger.info(f"Logs: {os.path.dirname(record.jobs[0].log_of(0))}")
    logger.info(_how_to_watch(record))
    if not wait:
        notes = [
            f"The last job is {record.ids[-1]}, so --dependency=afterok:{record.ids[-1]} waits for the whole run.",
            "To follow the run, or to learn why it stopped and resume it, give the same command again.",
        ]
        return job, notes, record.ids
    with job.noting_failure(runs_here=False):
        follow(submission, record, job, report)
    return job, [], record.ids


def run_tool_on_slurm(job: ToolJob, request: Request) -> None:
    """Submit a tool's job and wait for it. Nobody could use its result after Ctrl-C, so that cancels it."""
    if request.is_dry_run:
        raise ConfigError(f"--dry-run is only for `beam-tok run`. Leave it out for {job.command}.")
    request.sbatch.check_exported(secret_variables(None, job.access))
    most_tasks, _ = _check_works(list_work(job, passes(job)), request)
    with job.on_a_cluster():
        submission, record = _submit_within_limits(job, request, most_tasks)
        try:
            logger.info(_how_to_watch(record))
            follow(submission, record, job, None)
        except KeyboardInterrupt:
            with contextlib.suppress(SlurmError):
                request.slurm.cancel(reversed(record.ids))
            raise


def _check_run(draft: Draft, request: Request) -> None:
    request.sbatch.check_exported(secret_variables(draft.plan.config, draft.access))
    if tied := [step.title for step in draft.plan.all_steps if step.title.startswith("__main__")]:
        raise ConfigError(
            f"{listed(tied)}: Slurm's tasks can't see a step that your script or notebook defines. "
            "Move it to a module in the working folder."
        )
    if "\\" in Submission.new(str(draft.plan.config.output)).url:
        raise ConfigError("Slurm can't write logs below a path that has a backslash. Give another output.")


def _unclaimed_job(draft: Draft, plan: Plan, *, resumes: bool, asks_output: bool) -> tuple[Job, list[Work]]:
    """Return the job that claiming the output would give, and its stages. Without `asks_output`, it has all passes."""
    job = Job(str(plan.config.output), plan.run, "", draft.access, {}, beam_tok.__version__, resumes=resumes)
    needs_pass = Worker(job, plan=plan).chain.needs_pass if asks_output else plan.has_pass
    job = replace(job, undecided=tuple(each.name for each in plan.step_list if needs_pass(each.name)))
    worker = Worker(job, plan=plan)
    return job, list_work(worker, passes(worker))


def _check_options(draft: Draft, request: Request) -> tuple[int, list[str]]:
    _, works = _unclaimed_job(draft, draft.plan, resumes=True, asks_output=False)
    # The same command must work again once the tokenizer is trained, although the plan then lacks that step.
    done = {each.name for each in list_steps(draft.plan.config)} - {each.name for each in draft.plan.step_list}
    return _check_works(works, request, done)


def _check_works(works: Sequence[Work], request: Request, done: Collection[str] = ()) -> tuple[int, list[str]]:
    """Have Slurm check each set of options. Return the size of its largest array, and when it expects jobs to start."""
    sbatch = request.sbatch
    sbatch.check_names((name for work in works for name in work.names), done)
    try:
        most_tasks = request.slurm.largest_array()
    except SlurmError as error:
        raise RunError("Slurm doesn't answer:", *error.args) from None
    if any(min(sbatch.array(work.names).tasks, work.elements) > most_tasks for work in works):
        logger.warning(f"Slurm allows {most_tasks:,} tasks in an array (MaxArraySize), so each takes a larger share.")
    phases = cut_into_phases(works, sbatch, most_tasks)
    first: dict[tuple[str, ...], Phase] = {}
    for phase in phases:
        first.setdefault(tuple(_words(phase.options)), phase)
    starts = [start for phase in first.values() for start in _try_out(request.slurm, phase)]
    for phase in phases:
        if (device := phase.works[0].device) and device.kind == "cpu":
            name = phase.works[0].pass_names[-1]
            logger.info(f'The model of {name} runs on CPUs. For GPUs, add --sbatch="{name}: --gres=gpu:1".')
    return most_tasks, starts


def _try_out(slurm: Slurm, phase: Phase) -> list[str]:
    """Raise an error if a phase's jobs could never run. Otherwise return a line on their start, if Slurm gives one."""
    options, words = phase.options, _words(phase.options)
    _check_log_folder(options)
    try:
        start = slurm.try_out(["--nodes=1", *words])
        partitions = value_of(options, "partition") or start.partition(" in partition ")[2]
        time = value_of(options, "time-min") or value_of(options, "time")
        # Slurm accepts a job that exceeds its partition's time limit, and never starts it. A QOS may lift that limit.
        limits = slurm.time_limits(partitions) if time and partitions and "qos" not in options else []
    except SlurmError as error:
        if error.is_submit_limit:  # the jobs that fill the queue may be those that this run replaces
            return []
        given = shlex.join(hide_arguments(words)) or "no options"
        raise ConfigError(
            f"Slurm refuses the jobs of {phase.name}, with {given}:", *error.args, "Correct that with --sbatch."
        ) from None
    if limits and seconds_in(time) > seconds_in(limit := max(limits, key=seconds_in)):
        raise ConfigError(
            f"The jobs of {phase.name} ask for --time={time}, but the time limit of the partition {partitions} is "
            f"{limit}. Ask for that at most: a task that runs out of time goes back into the queue, and continues."
        )
    return [f"A job of {phase.name} would start at {start}."] if start else []


def _check_log_folder(options: Options) -> None:
    for name in ("output", "error"):
        folder = os.path.join(value_of(options, "chdir"), os.path.dirname(value_of(options, name)))
        if folder and "%" not in folder and not os.path.isdir(folder):
            raise ConfigError(f"Slurm doesn't make the folder {folder} for --{name}, and its jobs would fail. Make it.")


def _earlier_submissions(output: str) -> list[_Earlier]:
    earlier = []
    for submission in Submission.unfinished(output):
        record = submission.record() or Record(launch="", undecided=(), options="", cluster="", phases=1)
        try:
            earlier.append(_Earlier(submission, record, queue_of(submission, record)))
        except SlurmError as error:
            raise RunError("Slurm doesn't say whether an earlier run is still in its queue:", *error.args) from None
    return earlier


def _same_run(
    draft: Draft, request: Request, earlier: Sequence[_Earlier], *, append: bool
) -> tuple[Job, _Earlier] | None:
    """Find the submission that is doing just what this command would have done, if there is one."""
    folder = Folder(str(draft.plan.config.output), draft.access.storage)
    for each in earlier:
        owner, record = read_owner(folder), each.record
        if each.can_succeed and owner and (owner.launch, request.digest) == (record.launch, record.options):
            action = choose_action(draft, folder, overwrite=False, append=append)
            if action.kind == "resume" and not (action.new_units or action.abandons):
                job = Job(folder.url, owner.run, owner.launch, draft.access, {}, beam_tok.__version__)
                appends = job.workspace.unfinished_append() is not None
                return replace(job, undecided=record.undecided, appends=appends), each
    return None


def _warn_of_failure(earlier: Sequence[_Earlier]) -> None:
    for each in earlier[-1:]:
        if not each.can_succeed:
            with contextlib.suppress(RunError):  # another user's notes can't be read
                first, *others = str(explain_failure(*each)).split("\n")
                logs = [line for line in others if "Its log: " in line]
                logger.warning(" ".join(["The last submission did not finish:", first, *logs]))


def _replace(earlier: Sequence[_Earlier], job: Job) -> None:
    """Cancel the jobs of earlier submissions, and remove what they handed to each other. Their logs stay."""
    for each in earlier:
        try:
            if each.is_queued:
                Slurm(each.record.cluster).cancel(reversed(each.record.ids))
                logger.info("The jobs of the last submission are cancelled, and these take their place.")
            each.submission.remove_work()
        except RunError as error:  # they may be another user's
            logger.warning(f"The submission in {each.submission.url} could not be cleared away: {error}")
    job.exchange_folder.remove_folder("")


def _submit_within_limits(job: AnyJob, request: Request, most_tasks: int) -> tuple[Submission, Record]:
    """Submit all phases. If the user may not queue so many jobs, take them back and try again with smaller arrays."""
    worker = load_worker(job)
    works, was_lowered = list_work(worker, passes(worker)), False
    while True:
        phases = cut_into_phases(works, request.sbatch, most_tasks)
        try:
            submitted = _submit(job, request, phases)
        except _TooManyJobs as limit:
            if all(phase.tasks == 1 for phase in phases):
                raise RunError(
                    "You have too many jobs in Slurm's queue:",
                    *limit.error.args,
                    f"This run needs room for {len(phases):,}. Run the same command again when others have ended.",
                ) from None
            room = (limit.accepted + limit.refused) // 2
            most_tasks, was_lowered = most_tasks_within(room, works, request.sbatch, most_tasks), True
            continue
        if was_lowered:
            logger.warning(
                "Slurm limits the jobs that you may queue (MaxSubmitJobs), so an array has "
                f"{counted(most_tasks, 'task')} at most. To use more cores, raise --cpus-per-task."
            )
        return submitted


def _submit(job: AnyJob, request: Request, phases: Sequence[Phase]) -> tuple[Submission, Record]:
    submission, slurm = Submission.new(job.output), request.slurm
    works = [(phase.works, phase.tasks) for phase in phases]
    variables = secret_variables(job.read_plan().config if isinstance(job, Job) else None, job.access)
    launch, undecided = (job.launch, job.undecided) if isinstance(job, Job) else (job.name, ())
    submission.create(_script(submission), Orders(job, works, request.workers, request.mode, variables))
    record = Record(
        launch=launch, undecided=undecided, options=request.digest, cluster=slurm.cluster, phases=len(phases)
    )
    try:
        for number, phase in enumerate(phases):
            options = _completed(submission, job, phases, number, record.ids[-1] if number else "")
            id = slurm.submit([*_words(options), submission.script, str(number)])
            log = value_of(options, "error") or options["output"].value
            record.jobs.append(Submitted(name=phase.name, tasks=phase.tasks, id=id, log=log))
            record.job_name = "" if any("job-name" in each.options for each in phases) else options["job-name"].value
            submission.write_record(record)
    except BaseException as error:
        with contextlib.suppress(BeamTokError):
            slurm.cancel(reversed(record.ids))
        if not isinstance(error, SlurmError):
            raise
        if error.is_submit_limit:
            with contextlib.suppress(RunError):  # a task that has started may still be writing there
                submission.folder.remove_folder("")
            accepted = sum(each.tasks for each in record.jobs)
            raise _TooManyJobs(accepted, accepted + phase.tasks, error) from None
        raise RunError(
            f"Slurm refused the job of {phase.name}, so the others were cancelled:",
            *error.args,
            "Correct that, then run the same command again.",
        ) from None
    return submission, record


def _completed(submission: Submission, job: AnyJob, phases: Sequence[Phase], number: int, after: str) -> Options:
    """Return a phase's options with our defaults, and with what chains it to the job `after`."""
    phase = phases[number]
    name = re.sub(r"[^\w.-]", "_", base_name(job.output), flags=re.A)[:30]
    log = f"{number:02}-{phase.name}{'-%a' if phase.tasks > 1 else ''}.log"
    defaults = {
        "job-name": f"beam-tok-{name}-{xxhash.xxh32_hexdigest(os.fsencode(job.output))[:4]}",
        "comment": phase.name,
        "output": f"{submission.logs.replace('%', '%%')}/{log}",
        "open-mode": "append",
        **({} if "--no-requeue" in _words(phase.options) else {"signal": _NEAR_THE_LIMIT}),
    }
    fixed = {"nodes": "1"}
    if phase.tasks > 1:
        fixed["array"] = f"0-{phase.tasks - 1}{f'%{phase.at_once}' if phase.at_once else ''}"
    # The chain passes on a dependency that an earlier job has too.
    own = value_of(phase.options, "dependency")
    own = "" if any(own == value_of(each.options, "dependency") for each in phases[:number]) else own
    if after or own:
        fixed["dependency"] = ",".join(filter(None, [own, after and f"afterok:{after}"]))
        fixed["kill-on-invalid-dep"] = "yes"
    return {
        "requeue": Option(("--requeue",), ""),
        **{name: Option.of(name, value) for name, value in defaults.items()},
        **{name: option for name, option in phase.options.items() if name != "dependency"},
        **{name: Option.of(name, value) for name, value in fixed.items()},
    }


def _words(options: Options) -> list[str]:
    return [word for option in options.values() for word in option.words]


def _script(submission: Submission) -> str:
    """Return the jobs' script. A task gets our Python, import path and working folder, to find the user's steps."""
    path = json.dumps(list(map(str, sys.path)), ensure_ascii=False)
    start = f'import runpy, sys; sys.path[:] = {path}; runpy.run_module("{__package__}")'
    return (
        "#!/bin/sh\n"
        "trap '' USR1  # until Python handles it\n"
        f"cd {shlex.quote(os.getcwd())} || exit 1\n"
        f'exec {shlex.join([sys.executable, "-P", "-c", start, submission.url])} "$1"\n'
    )


def _how_to_watch(record: Record) -> str:
    cluster = f" --clusters={record.cluster}" if record.cluster else ""
    if record.job_name:
        return (
            f"To watch: squeue{cluster} --name={record.job_name}   To cancel: scancel{cluster} --name={record.job_name}"
        )
    return f"To cancel: scancel{cluster} {' '.join(record.ids)}"


def _dry_run(
    draft: Draft, request: Request, most_tasks: int, starts: list[str], *, overwrite: bool, append: bool
) -> tuple[Job, list[str]]:
    """Return the commands that would submit what is left of the run, and the script."""
    folder = Folder(str(draft.plan.config.output), draft.access.storage)
    action = choose_action(draft, folder, overwrite=overwrite, append=append)
    job, works = _unclaimed_job(draft, action.plan, resumes=action.kind != "start", asks_output=True)
    phases, submission, lines = cut_into_phases(works, request.sbatch, most_tasks), Submission.new(job.output), []
    for number, phase in enumerate(phases):
        words = _words(_completed(submission, job, phases, number, f"JOB{number - 1}" if number else ""))
        lines.append(f"# JOB{number}, {counted(phase.tasks, 'task')}: {', '.join(work.name for work in phase.works)}")
        lines.append(shlex.join(["sbatch", *hide_arguments(words), submission.script, str(number)]))
    tasks = counted(sum(phase.tasks for phase in phases), "task")
    return job, [
        *lines,
        "",
        f"# {submission.script}",
        *_script(submission).splitlines(),
        "",
        *starts,
        f"A run would submit {counted(len(phases), 'job')}, with {tasks} in all. Nothing was submitted or written.",
    ]
