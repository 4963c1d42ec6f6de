"""Printing to the terminal. Control characters in a user's text are escaped, and markup in it has no effect."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from beam_tok.errors import one_line
from beam_tok.storage.secrets import redact_urls


def print_line(text: object = "", *, err: bool = False) -> None:
    click.echo(one_line(text), file=sys.stderr if err else sys.stdout)


def print_heading(text: str) -> None:
    click.secho(one_line(text), bold=True)


def print_error(message: str) -> None:
    """Print an error. Lines after the first are indented, since they may be another program's words."""
    lines = map(one_line, redact_urls(message).split("\n"))
    click.echo(click.style("Error: ", fg="red", bold=True) + "\n  ".join(lines), file=sys.stderr)


class WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = one_line(redact_urls(record.getMessage()))
        start = "" if record.levelno == logging.INFO else click.style("Warning: ", fg="yellow", bold=True)
        click.echo(start + message, file=sys.stderr)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Show a bar if standard error is a terminal. Yields a function that takes the share of the work that is done."""
    steps = 1000
    with click.progressbar(length=steps, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield lambda share: bar.update(int(share * steps) - bar.pos)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with the first column aligned left and the others right. No cell is cut to fit the terminal."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, (first, *others) in enumerate(cells):
        line = "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        click.secho(line.rstrip(), bold=number == 0)
