"""Following a submission, and explaining how it ended. The jobs need nobody to watch them."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence

from beam_tok.errors import BeamTokError, ConfigError, InputError, RunError, counted
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import AnyJob
from beam_tok.runners.failures import RETRY_ADVICE
from beam_tok.runners.progress import Progress, reporting_progress
from beam_tok.runners.slurm.commands import Queued, Slurm, SlurmError
from beam_tok.runners.slurm.submission import Record, Submission
from beam_tok.runners.slurm.task import MORE_MEMORY, MORE_TIME
from beam_tok.storage.secrets import redact_urls

logger = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30  # in seconds. Many users share the controller, so a long run asks it rarely
_BRIEF_REASONS = ("None", "Dependency", "JobArrayTaskLimit")
_LOG_LINES, _LOG_BYTES, _MOST_WARNINGS = 8, 4000, 20
_CLASSES = {"ConfigError": ConfigError, "InputError": InputError, "FileError": InputError}
_ENDS = {
    "TIMEOUT": f"reached its time limit. {MORE_TIME}",
    "OUT_OF_MEMORY": f"ran out of memory. {MORE_MEMORY}",
    "PREEMPTED": "was preempted, and Slurm did not requeue it.",
    "NODE_FAIL": "lost its node, and Slurm did not requeue it.",
    "CANCELLED": "was cancelled.",
}


def queue_of(submission: Submission, record: Record) -> list[Queued]:
    return Slurm(record.cluster).queue(record.ids, submission.name)


def check_startable(record: Record, rows: Sequence[Queued]) -> None:
    """If Slurm would keep one of the jobs pending for ever, cancel them all and raise an error."""
    for row in (row for row in rows if row.never_starts):
        Slurm(record.cluster).cancel(reversed(record.ids))
        raise ConfigError(
            f"Slurm would never start the job of {record.jobs[record.ids.index(row.job)].name} ({row.reason}), so the "
            "jobs are cancelled. Correct its options with --sbatch. A run keeps its finished work."
        )


def follow(submission: Submission, record: Record, job: AnyJob, report: Callable[[Progress], None] | None) -> None:
    """Wait until none of the jobs is left in the queue. Raise an error unless the last one has succeeded."""
    waiting = ""

    def show(progress: Progress) -> None:
        if report:
            report(Progress(f"Waiting in Slurm's queue ({waiting})", None) if waiting else progress)

    unsuccessful: dict[tuple[str, str], Queued] = {}  # Slurm forgets a job some minutes after its end
    started, reason, is_answering = time.monotonic(), "", True
    with reporting_progress(job, show) if report and isinstance(job, Job) else contextlib.nullcontext():
        while True:
            try:
                rows, is_answering = queue_of(submission, record), True
            except SlurmError as error:  # the jobs keep running while the controller restarts
                if is_answering:
                    logger.warning(f"squeue failed, and will be tried again: {error}")
                is_answering = False
            else:
                check_startable(record, rows)
                if not unsuccessful:
                    _warn_of_first_failure(rows)
                unsuccessful |= {(row.job, row.task): row for row in rows if row.is_unsuccessful}
                if all(row.has_ended for row in rows):
                    break
                earlier, reason = reason, _reason_for_waiting(rows)
                waiting = reason if reason == earlier else ""
            time.sleep(min(max((time.monotonic() - started) / 30, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    warnings = submission.warnings()
    for warning in warnings[:_MOST_WARNINGS]:
        logger.warning(warning)
    if len(warnings) > _MOST_WARNINGS:
        logger.warning(f"The logs in {submission.logs} have {counted(len(warnings) - _MOST_WARNINGS, 'more warning')}.")
    if not submission.is_finished:
        if isinstance(job, Job):
            job.workspace.folder.guard()
        raise explain_failure(submission, record, list(unsuccessful.values()))


def _reason_for_waiting(rows: Sequence[Queued]) -> str:
    live = [row for row in rows if not row.has_ended]
    if any(row.state != "PENDING" for row in live):
        return ""
    return next((row.reason for row in live if row.reason not in _BRIEF_REASONS), "")


def _warn_of_first_failure(rows: Sequence[Queued]) -> None:
    running = {row.job for row in rows if row.state == "RUNNING"}
    if row := next((row for row in rows if row.is_unsuccessful and row.job in running), None):
        logger.warning(
            f"Slurm's task {row.job}_{row.task} has ended as {row.state}. The rest of its array keeps running, and "
            "then the later jobs are cancelled. To retry sooner, press Ctrl-C and run the same command."
        )


def explain_failure(submission: Submission, record: Record, rows: Sequence[Queued]) -> BeamTokError:
    """Return an error about the first phase that has an unfinished task. The later ones only share its fate."""
    for phase, job in enumerate(record.jobs):
        notes = {task: note for task in range(job.tasks) if not (note := submission.note(phase, task)).is_done}
        if not notes:
            continue
        states = {row.task: row.state for row in rows if row.job == job.id and row.is_unsuccessful}
        task = max(notes, key=lambda own: (bool(notes[own].error), states.get(str(own), "CANCELLED") != "CANCELLED"))
        note, who = notes[task], f"Slurm's job {job.id}{f'_{task}' if job.tasks > 1 else ''} ({job.name})"
        log = note.log or job.log_of(task)
        if note.error:
            return _CLASSES.get(note.error_kind, RunError)(*note.error, f"That happened in {who}. Its log: {log}")
        state = states.get(str(task)) or next((own for name, own in states.items() if not name.isdecimal()), "")
        return _ended_from_outside(who, state, log, has_started=bool(note.log))
    return RunError(f"Not all of the jobs were submitted. {RETRY_ADVICE}")


def _ended_from_outside(who: str, state: str, log: str, *, has_started: bool) -> RunError:
    """Explain the end of a task that could not record an error itself."""
    if state in _ENDS:
        what = _ENDS[state]
    elif has_started:
        what = f"was killed{'' if state else ' or cancelled'}. If that was for lack of memory: {MORE_MEMORY}"
    elif state or os.path.exists(log):
        what = "could not start. Each node must see the output, the working folder and this Python at the same paths."
    else:
        what = "was cancelled before it started."
    if not os.path.exists(log):
        return RunError(f"{who} {what}", *([f"It left no log at {log}."] if state != "CANCELLED" else []), RETRY_ADVICE)
    lines = [] if state == "CANCELLED" else _last_lines(log)
    return RunError(f"{who} {what}", f"Its log: {log}", *(f"  {line}" for line in lines), RETRY_ADVICE)


def _last_lines(log: str) -> list[str]:
    with contextlib.suppress(OSError), open(log, "rb") as stream:
        stream.seek(max(os.path.getsize(log) - _LOG_BYTES, 0))
        return redact_urls(stream.read().decode(errors="replace")).splitlines()[-_LOG_LINES:]
    return []
