"""`--json`: a command's result as one object on standard output, however the command ends.

A command prints its usual text, and gives its fields to `add_to_result`. With `--json`, `printing_result` sends all
that text to standard error, and prints the object at the end.
"""

import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

import click

from beam_tok.storage.secrets import without_known_secrets, without_secrets_of

JSON = "--json"
INTERRUPTED = 130
RESULT = "result"  # a key in Click's context

# `execute` takes the flag out before Click parses the rest, so that a mistake in the rest is reported as JSON too.
json_option = click.option(
    JSON, is_flag=True, expose_value=False, help="Print the result, or the error, as one JSON object."
)


def has_json_option(command: click.Command) -> bool:
    return any(JSON in parameter.opts for parameter in command.params)


@dataclass
class Result:
    arguments: Sequence[str]
    status: int = 0
    error: tuple[str, str] | None = None  # its type and message
    warnings: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)

    def fail(self, status: int, type: str, message: str) -> None:
        self.status, self.error = status, (type, message)

    def as_json(self) -> str:
        """Return the object on one line. It is all ASCII, so that no encoding or control character can harm it."""
        result: dict[str, Any] = {"ok": self.status == 0, "exit_status": self.status}
        if self.error:
            result["error"] = {"type": self.error[0], "message": self.safe(self.error[1])}
        result["warnings"] = list(map(self.safe, self.warnings))
        return json.dumps(result | self.fields, default=_as_plain_values)

    def safe(self, message: str) -> str:
        """Return a message without the secrets of the command line and the config."""
        return without_known_secrets(without_secrets_of(self.arguments, message))


def _as_plain_values(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def add_to_result(**fields: Any) -> None:
    """Add fields to the object that `--json` prints. A value may hold dataclasses and pydantic models."""
    click.get_current_context().obj[RESULT].fields.update(fields)


class _Warnings(logging.Handler):
    def __init__(self, result: Result) -> None:
        super().__init__(logging.WARNING)
        self._result = result

    def emit(self, record: logging.LogRecord) -> None:
        self._result.warnings.append(record.getMessage())


@contextlib.contextmanager
def printing_result(result: Result, *, owns_process: bool) -> Iterator[None]:
    """Keep standard output for the result, and print that at the end. An exception is recorded, and raised."""
    out = _take_standard_output() if owns_process else sys.stdout
    logger, handler = logging.getLogger("beam_tok"), _Warnings(result)
    logger.addHandler(handler)
    if owns_process:
        _print_when_terminated(result, out)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SystemExit as stop:  # from a user's code
        result.fail(stop.code if isinstance(stop.code, int) else int(stop.code is not None), "SystemExit", str(stop))
        raise
    except BaseException as error:
        result.fail(INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, type(error).__name__, str(error))
        raise
    finally:
        logger.removeHandler(handler)
        if owns_process:
            _ignore_signals()
        print(result.as_json(), file=out, flush=True)


def _take_standard_output() -> TextIO:
    """Return the only stream that reaches standard output from now on.

    The file descriptor itself is redirected, for the sake of C libraries, worker processes and exit handlers.
    """
    sys.stdout.flush()
    out = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    return out


def _print_when_terminated(result: Result, out: TextIO) -> None:
    """Have SIGTERM print the result before it ends this process. Forked workers still end at once."""

    def terminate(number: int, frame: object) -> None:
        _ignore_signals()
        result.fail(128 + number, "Terminated", "The command was stopped by SIGTERM.")
        print(result.as_json(), file=out, flush=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(result.status)  # the first process of a container outlives the signal

    signal.signal(signal.SIGTERM, terminate)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _ignore_signals() -> None:
    """Make sure that the result is printed whole, and only once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
