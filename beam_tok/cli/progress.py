"""Showing progress: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from beam_tok.cli.terminal import print_line
from beam_tok.config.values import format_size
from beam_tok.runners.progress import Progress

_SECONDS_BETWEEN_LINES = 5


class _Meter:
    """Describes the speed and the time left. It counts from a stage's first report, to leave out earlier runs' work."""

    def __init__(self) -> None:
        self._first = Progress("", None)
        self._started = 0.0

    def describe(self, now: Progress) -> str:
        if now.stage != self._first.stage:
            self._first, self._started = now, time.monotonic()
        seconds = time.monotonic() - self._started
        gained = (now.share_done or 0) - (self._first.share_done or 0)
        parts = [f"{now.tokens:,} tokens"] if now.tokens else []
        if gained > 0 and seconds > 0 and now.share_done:
            if now.bytes_read:
                parts.append(f"{format_size((now.bytes_read - self._first.bytes_read) / seconds)}/s")
            parts.append(f"{datetime.timedelta(seconds=round(seconds * (1 - now.share_done) / gained))} left")
        return ", ".join(parts)


def _plain_lines() -> Callable[[Progress], None]:
    meter, stage, printed = _Meter(), "", 0.0

    def show(now: Progress) -> None:
        nonlocal stage, printed
        details = meter.describe(now)
        if now.stage != stage or (now.share_done and time.monotonic() - printed >= _SECONDS_BETWEEN_LINES):
            stage, printed = now.stage, time.monotonic()
            share = "" if now.share_done is None else f": {now.share_done:.0%}"
            print_line(f"{now.stage}{share}{', ' if details else ''}{details}", err=True)

    return show


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _plain_lines()
        return
    from rich import progress
    from rich.console import Console

    columns = ("{task.description}", progress.BarColumn(), progress.TaskProgressColumn(), "{task.fields[details]}")
    with progress.Progress(progress.SpinnerColumn(), *columns, console=Console(stderr=True), transient=True) as bar:
        meter, tasks = _Meter(), {"Planning": bar.add_task("Planning", total=None, details="")}

        def show(now: Progress) -> None:
            if now.stage not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[now.stage] = bar.add_task(now.stage, total=None if now.share_done is None else 1, details="")
            bar.update(tasks[now.stage], completed=now.share_done, details=meter.describe(now))

        yield show
