"""Timing whole commands, and watching their memory."""

import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.1
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Command:
    words: Sequence[object]
    out: Path | None = None  # removed before each run
    env: Mapping[str, str] = field(default_factory=dict)
    status: int = 0


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # resident, of all the command's processes together


def _watch_memory(pid: int, peaks: list[int], ended: threading.Event) -> None:
    while not ended.wait(_POLL_SECONDS):
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            peaks.append(sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))))


@contextlib.contextmanager
def watching_size(folder: Path, pattern: str) -> Iterator[list[int]]:
    """Samples of the bytes in the folders that match. Looking takes at most a twentieth of the time."""
    sizes, ended = [0], threading.Event()

    def watch() -> None:
        pause = _POLL_SECONDS
        while not ended.wait(pause):
            started = time.perf_counter()
            with contextlib.suppress(FileNotFoundError):
                walks = (step for top in folder.glob(pattern) for step in os.walk(top))
                sizes.append(sum(os.path.getsize(f"{parent}/{name}") for parent, _, names in walks for name in names))
            pause = max(_POLL_SECONDS, 20 * (time.perf_counter() - started))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        ended.set()


def measure(command: Command) -> Timing:
    if command.out:
        shutil.rmtree(command.out, ignore_errors=True)
    os.sync()  # so that no command pays for flushing what the one before it wrote
    peaks, ended = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as log:
        started, before = time.perf_counter(), os.times()
        env = {**os.environ, **_QUIET, **command.env}
        process = subprocess.Popen(list(map(str, command.words)), stdout=log, stderr=log, env=env)
        threading.Thread(target=_watch_memory, args=(process.pid, peaks, ended), daemon=True).start()
        status = process.wait()
        seconds, after = time.perf_counter() - started, os.times()
        ended.set()
        if status != command.status:
            log.seek(0)
            raise RuntimeError(f"{command.words} ended with status {status}:\n{log.read()[-3000:]}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Timing(seconds, cpu, max(peaks) / 1e6)


def compare(commands: Mapping[str, Command], rounds: int) -> dict[str, Timing]:
    """Run the commands in turn, so that a noisy spell hits them alike. Times are medians, and memory the highest."""
    runs = [{name: measure(command) for name, command in commands.items()} for _ in range(rounds)]
    return {
        name: Timing(
            round(statistics.median(run[name].seconds for run in runs), 2),
            round(statistics.median(run[name].cpu_seconds for run in runs), 2),
            round(max(run[name].peak_mb for run in runs)),
        )
        for name in commands
    }


def peak_memory(command: Command) -> dict[str, int]:
    """Return the peak MB of a command's processes together. PSS counts a shared page once, and RSS in each process.

    Reading PSS takes so long that it would distort a timing.
    """
    shutil.rmtree(command.out or "", ignore_errors=True)
    peaks = {"pss": 0, "rss": 0}
    with subprocess.Popen(list(map(str, command.words)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                sizes = [each.memory_full_info() for each in (parent, *parent.children(recursive=True))]
                peaks = {kind: max(peak, sum(getattr(each, kind) for each in sizes)) for kind, peak in peaks.items()}
            time.sleep(_POLL_SECONDS)
    assert process.returncode == 0
    return {f"peak {kind.upper()} MB": peak // 10**6 for kind, peak in peaks.items()}
