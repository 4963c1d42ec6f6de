"""The commands that work on a whole finished output: verify, diff, report, export and takedown."""

import dataclasses
import functools
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import click

from beam_tok.cli.jobs import print_page
from beam_tok.cli.json_result import add_to_result, json_option
from beam_tok.cli.terminal import print_line, print_table, progress_bar
from beam_tok.errors import ConfigError, RunError, counted
from beam_tok.storage.secrets import hide_secret, redact_urls


def _on_any_runner(function: Callable[..., None]) -> click.Command:
    """Make a command that also takes the options with which `run` chooses a runner, as `beam_args`."""

    @functools.wraps(function)
    def checked(beam_args: Sequence[str], sbatch: Sequence[str], **arguments: Any) -> None:
        beam_args = [*beam_args, *(f"--sbatch={options}" for options in sbatch)]
        if beam_args:
            from beam_tok.runners.options import parse_options

            parse_options(beam_args, [flag for each in command.params for flag in each.opts if flag[0] == "-"])
        function(beam_args=beam_args, on_submit=print_page, **arguments)

    command = click.command(context_settings={"ignore_unknown_options": True})(checked)
    command.params += [
        click.Argument(["beam_args"], nargs=-1, type=click.UNPROCESSED, metavar="[BEAM OPTIONS]"),
        click.Option(
            ["--sbatch"],
            multiple=True,
            metavar='"OPTIONS"',
            help="On Slurm, give these options to sbatch. Can be repeated.",
        ),
    ]
    return command


def _checked_folder(context: click.Context, parameter: click.Parameter, value: str) -> str:
    """Refuse an option in the folder's place. Click can't tell Beam's options from arguments."""
    if value.startswith("--"):
        raise ConfigError(f"Give the output's folder first, and then options such as {hide_secret(value)}.")
    return value


@json_option
@_on_any_runner
@click.argument("directory", metavar="DIR", callback=_checked_folder)
@click.option(
    "--against-source",
    metavar="N|all",
    help="Also read N documents from the input again, tokenize them with the tokenizer's own library, and compare.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="The number of local workers. Default: one per core.",
)
@click.option(
    "--scratch",
    metavar="DIR",
    help="On a cluster, a folder for temporary files. It is needed if the output is read-only.",
)
def verify(directory: str, against_source: str | None, **arguments: Any) -> None:
    """Check that an output is complete and undamaged.

    This command reads every file in DIR, and compares its checksum, rows and counts with the manifest. If a check
    fails, it names the file and exits with status 1.

    Any other option is passed to Apache Beam, as for `run`. For example, --runner=FlinkRunner runs on a Flink cluster.
    """
    count = None if against_source is None else _how_many(against_source)
    from beam_tok.tools.verify.output import verify_output

    result = verify_output(directory, against_source=count, **arguments)
    problems = [dataclasses.replace(problem, text=redact_urls(problem.text)) for problem in result.problems]
    add_to_result(output=redact_urls(directory), **vars(result) | {"problems": problems})
    for problem in problems:
        print_line(f"{problem.path}: {problem.text}", err=True)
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
        print_line(f"Compared with the source: {counted(result.documents_compared, 'document')}, with no differences.")


def _how_many(given: str) -> int | Literal["all"]:
    if given.lower() == "all":
        return "all"
    if not re.fullmatch(r"[1-9][0-9]{0,17}", given):
        raise ConfigError(f'--against-source is "{given}". Give a number of documents, such as 1000, or all.')
    return int(given)


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--examples", default=3, metavar="N", help="The number of examples of each kind of difference. Default: 3."
)
@click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="The number of local workers. Default: one per core.",
)
@json_option
def diff(a: str, b: str, examples: int, workers: int | None) -> None:
    """Show what changed from one output to another.

    This command compares the outputs A and B, whatever their packing or shuffle. It shows the settings that differ, the
    documents that were added, removed and changed, the drops by reason, and examples. Its exit status is 0 whether or
    not the outputs differ.
    """
    from beam_tok.cli.summary import print_diff
    from beam_tok.tools.diff.findings import diff_outputs

    with progress_bar("Comparing") as on_progress:
        found = diff_outputs(a, b, examples=examples, workers=workers, on_progress=on_progress)
    print_diff(found)
    add_to_result(a=redact_urls(a), b=redact_urls(b), **found.as_json())


@click.command()
@click.argument("directory", metavar="DIR")
@click.option(
    "--to", default="report.html", metavar="FILE.html", help="The file or URL to write. Default: report.html."
)
@click.option(
    "--rows",
    default=4,
    metavar="N",
    help="The number of sample rows. Default: 4. With 0, the page shows no document's text or id.",
)
def report(directory: str, to: str, rows: int) -> None:
    """Write an HTML report on an output.

    The report shows tokens by source, dropped documents, document lengths, score distributions, top domains and sample
    rows. It is a single file that works offline.
    """
    from beam_tok.tools.report.page import write_report

    write_report(directory, to, rows=rows)
    print_line(f"Wrote {redact_urls(to)}")


@_on_any_runner
@click.argument("output", metavar="DIR", callback=_checked_folder)
@click.option(
    "--format",
    required=True,
    type=click.Choice(["megatron", "npy", "levanter"], case_sensitive=False),
    help="The format to write.",
)
@click.option("--to", required=True, metavar="DIR", help="The folder or URL to write the export to.")
@click.option(
    "--part-size", metavar="SIZE", help="For megatron, the approximate size limit of a .bin file. Default: 10GB."
)
@click.option(
    "--sequences-per-shard", type=int, metavar="N", help="For npy, the number of rows per file. Default: 1024."
)
@click.option(
    "--write-batch-size",
    type=int,
    metavar="N",
    help="For levanter, the number of documents written at a time. Default: 4096.",
)
@click.option("--workers", type=int, metavar="N", help="The number of local workers. Default: one per core.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in the destination.")
def export(output: str, **arguments: Any) -> None:
    """Convert an output to another trainer's format.

    The export has one folder for each split and source, named <split>/<source>.

    Any other option is passed to Apache Beam, as for `run`. For example, --runner=FlinkRunner runs on a Flink cluster.
    """
    started = time.monotonic()
    from beam_tok.storage import absolute
    from beam_tok.tools import export as exports

    with progress_bar("Exporting") as on_progress:
        done = exports.export(output, on_progress=on_progress, **arguments)
    print_table(
        ["Folder", "Rows" if done.format == "npy" else "Documents", "Tokens", "Padding", "Tokens dropped"],
        [[name, own.sequences, own.tokens, own.padding, own.tokens_dropped] for name, own in done.folders.items()],
    )
    seconds = time.monotonic() - started
    print_line(
        f"Wrote {counted(len(done.files), 'file')} with {done.settings['dtype']} token ids in {seconds:.1f} s: "
        f"{absolute(arguments['to'])}"
    )
    if done.format == "npy" and done.settings.get("loss_mask"):
        print_line("Each token file has a loss mask at the same path under loss_mask/. Your loader must read both.")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("directory", metavar="DIR")
@click.argument("beam_args", nargs=-1, type=click.UNPROCESSED, metavar="[BEAM OPTIONS]")
@click.option("--to", required=True, metavar="DIR", help="The folder or URL to write the new output to.")
@click.option(
    "--ids", multiple=True, metavar="FILE", help="A file of document ids to remove, one per line. Can be repeated."
)
@click.option("--urls", multiple=True, metavar="FILE", help="A file of URLs to remove, one per line. Can be repeated.")
@click.option(
    "--domains",
    multiple=True,
    metavar="FILE",
    help="A file of domains to remove with their subdomains, one per line. Can be repeated.",
)
@click.option("--url-column", default="url", metavar="NAME", help="The column that holds the URLs. Default: url.")
@click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="The number of local workers. Default: one per core.",
)
@click.option("--overwrite", is_flag=True, help="Delete what an earlier run wrote to the new output, and start over.")
def takedown(
    directory: str, beam_args: Sequence[str], to: str, workers: int | None, overwrite: bool, **lists: Any
) -> None:
    """Copy an output without the listed documents.

    DIR is not changed. The command prints each entry of the lists that matches no document.
    """
    started = time.monotonic()
    from beam_tok.cli.progress import showing_progress
    from beam_tok.cli.summary import print_summary
    from beam_tok.cores import usable_cores
    from beam_tok.output.reader import Output
    from beam_tok.runners.launch import launch
    from beam_tok.runners.options import parse_options
    from beam_tok.tools.takedown import blocklists, find_unmatched, takedown_config

    parse_options(beam_args, [flag for parameter in takedown.params for flag in parameter.opts if flag[0] == "-"])
    old = Output.at(directory)
    steps = blocklists(old, **lists)
    config = takedown_config(old, to, steps)
    unmatched = find_unmatched(old, config, steps, min(workers or usable_cores(), usable_cores()))
    with showing_progress() as report:
        launched = launch(config, beam_args, workers=workers, overwrite=overwrite, report=report)
    for path, line, entry in unmatched:
        print_line(redact_urls(f"No match: {path} line {line}: {entry}"))
    print_line(f"Entries that matched nothing: {len(unmatched):,}.")
    if launched.manifest is None:
        for words in launched.last_words:
            print_line(words)
        return
    print_summary(launched.manifest)
    for name, source in launched.manifest.sources.items():
        if unchecked := source.steps[-1].counts.get("without_value"):  # the lists of URLs come last
            logging.getLogger(__name__).warning(
                f'Source "{name}" has {counted(unchecked, "document")} without a URL, which only --ids can take down.'
            )
    print_line(f"Finished in {time.monotonic() - started:.1f} s: {launched.job.output}")
