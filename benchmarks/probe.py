"""Run the command `beam-tok`, and log when each task of its workers ran, and what CPU time the launcher took.

python -m benchmarks.probe LOG PADDING ARGUMENTS...

The workers must be forked processes, which inherit the probes. Each line of the log is a JSON object.
A task that reads a unit and sends parts to a shuffle sends PADDING more, which their receivers discard. That shows what
a part costs the launcher.
"""

import atexit
import functools
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from beam_tok.cli import main
from beam_tok.runners.startup import import_arrow_quickly, importing_quickly
from beam_tok.storage import Storage

TASKS = ("process", "process_groups", "flush", "help_and_flush")  # the methods of StageRunner that a local run calls
_PADDING = b"padding:"


def _log(file: int, kind: str, **facts: Any) -> None:
    os.write(file, json.dumps({"kind": kind, "end": time.monotonic(), **facts}).encode() + b"\n")


def _timed(file: int, task: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(task)
    def timed(owner: Any, subject: Any, *arguments: Any) -> Any:
        start, cpu = time.monotonic(), time.process_time()
        result = task(owner, subject, *arguments)
        facts = {"subject": str(subject), "start": start, "cpu": time.process_time() - cpu}
        _log(file, task.__name__, parts=_count_parts(result), **facts)
        return result

    return timed


def _count_parts(result: Any) -> int:
    return sum(type(element) is tuple for element in getattr(result, "elements", ()))


def _pad_shuffles(runner: Any, padding: int) -> None:
    process, process_groups = runner.process, runner.process_groups

    @functools.wraps(process)
    def padded(*arguments: Any) -> Any:
        result = process(*arguments)
        extra = range(padding if _count_parts(result) else 0)
        result.elements.extend((key, _PADDING + os.urandom(32)) for key in extra)  # as long as a real part
        return result

    @functools.wraps(process_groups)
    def unpadded(owner: Any, stage: Any, bags: list[bytes]) -> Any:
        parts = [part for bag in bags for part in pickle.loads(bag) if not part[1].startswith(_PADDING)]
        return process_groups(owner, stage, [pickle.dumps(parts)])

    runner.process, runner.process_groups = padded, unpadded


def install(path: str, padding: int) -> None:
    file, launcher = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), os.getpid()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does, before it imports NumPy
    import_arrow_quickly()
    with importing_quickly():
        from beam_tok.runners.pool import Pool
        from beam_tok.runners.stages import StageRunner
    submit = Pool.submit

    def first_submit(pool: Pool, *arguments: Any) -> Any:
        _log(file, "first_task", cpu=time.process_time())
        Pool.submit = submit  # type: ignore[method-assign]
        return submit(pool, *arguments)

    def note_exit() -> None:
        if os.getpid() == launcher:
            _log(file, "exit", cpu=time.process_time(), children=sum(os.times()[2:4]))

    Pool.submit = first_submit  # type: ignore[method-assign, assignment]
    Storage.remove_folder = _timed(file, Storage.remove_folder)  # type: ignore[method-assign]
    if padding:
        _pad_shuffles(StageRunner, padding)
    for name in TASKS:
        setattr(StageRunner, name, _timed(file, getattr(StageRunner, name)))
    atexit.register(note_exit)


if __name__ == "__main__":
    install(sys.argv.pop(1), int(sys.argv.pop(1)))
    main()
