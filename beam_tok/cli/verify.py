"""The verify command."""

import re
from typing import Literal

import click

from beam_tok.cli.terminal import print_line
from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.secrets import redact_urls
from beam_tok.wording import counted


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--against-source", metavar="N|all", help="Also encode N documents again, with the reference library.")
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="Threads. Default: one for each core.")
def verify(directory: str, against_source: str | None, workers: int | None) -> None:
    """Check every shard and count of an output. Status 1 names each file that fails."""
    count = None if against_source is None else _how_many(against_source)
    from beam_tok.verify import verify_output

    result = verify_output(directory, against_source=count, workers=workers)
    for problem in result.problems:
        print_line(f"{problem.path}: {redact_urls(problem.text)}", err=True)
    if not result.ok:
        fixes = " ".join(dict.fromkeys(problem.fix for problem in result.problems))
        raise RunError(f"{directory} failed its check, with {counted(len(result.problems), 'problem')}. {fixes}")
    sizes = {
        "shard": result.shards,
        "other file": result.other_files,
        "document": result.documents,
        "token": result.tokens,
    }
    print_line(f"OK: {', '.join(counted(number, noun) for noun, number in sizes.items() if number)}.")
    if count:
        print_line(f"The same as the source: {counted(result.documents_compared, 'document')}.")


def _how_many(given: str) -> int | Literal["all"]:
    if given.lower() == "all":
        return "all"
    if not re.fullmatch(r"[1-9][0-9]{0,17}", given):
        raise ConfigError(f'--against-source is "{given}". Give a number of documents, such as 1000, or all.')
    return int(given)
