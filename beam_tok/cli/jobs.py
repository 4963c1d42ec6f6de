"""The commands that read a corpus: run, plan, preview and train-tokenizer."""

import contextlib
import itertools
import logging
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from beam_tok.cli.json_result import add_to_result, json_option
from beam_tok.cli.terminal import print_line
from beam_tok.errors import ConfigError
from beam_tok.runners.startup import import_arrow_quickly, import_beam_quickly, importing_quickly
from beam_tok.storage.secrets import hide_arguments, hide_secret, redact_urls

if TYPE_CHECKING:
    from beam_tok.config import Config
    from beam_tok.runners.pool import Processes
    from beam_tok.tools.estimate import SourceEstimate

OWNS_PROCESS = "owns_process"  # a key in Click's context, which says that this process runs nothing but the command
_SMALL_INPUT = 2_000_000  # bytes, for which threads are the quicker workers on any machine

_INPUT = click.option(
    "--input", "input", multiple=True, metavar="PATH", help="A file, folder, glob or URL to read. Can be repeated."
)
_SET = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a config key, such as pack.strategy=tight. Can be repeated.",
)
_WORKERS = click.option(
    "--workers",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="The number of local workers. Default: one per core, or fewer if memory is short.",
)


def job_command(function: Callable[..., None]) -> click.Command:
    """Make a command that takes the arguments of `run`."""
    options = [
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG] [BEAM OPTIONS]"),
        _INPUT,
        click.option("--output", metavar="DIR", help="The folder or URL to write the shards to."),
        click.option(
            "--tokenizer",
            metavar="NAME",
            help="A Hugging Face model name, a folder, a tokenizer.json or a SentencePiece .model file.",
        ),
        click.option("--seq-len", metavar="N", help="The number of tokens per row. Default: 2048."),
        _SET,
        _WORKERS,
        click.option(
            "--overwrite", is_flag=True, help="Delete what an earlier run wrote to the output, and start over."
        ),
        click.option(
            "--append", is_flag=True, help="Add new input files to an existing output, which stays readable meanwhile."
        ),
        click.option(
            "--sbatch",
            multiple=True,
            metavar='"[NAME:] OPTIONS"',
            help="On Slurm, give these options to sbatch. With NAME, they apply only to that step or phase; "
            "--dry-run lists the phases. Can be repeated.",
        ),
        click.option("--dry-run", is_flag=True, help="On Slurm, check and print the jobs without submitting them."),
        click.option(
            "--wait/--no-wait",
            default=True,
            help="On Slurm and Dataflow, wait for the job to finish (the default), or exit once it is submitted.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return click.command(context_settings={"ignore_unknown_options": True})(function)


def checked_job(
    arguments: Sequence[str], flags: dict[str, Any], *, overwrite: bool, append: bool
) -> tuple["Config", list[str]]:
    """Return the config and Beam's options, both checked."""
    config, beam_args = _config_and_beam_args(arguments, flags, overwrite=overwrite, append=append)
    _check_beam_args(beam_args)
    return config, beam_args


def _config_and_beam_args(
    arguments: Sequence[str], flags: dict[str, Any], *, overwrite: bool, append: bool
) -> tuple["Config", list[str]]:
    """Load the config, without importing Beam. A word is the config's path unless it is a Beam option's value."""
    from beam_tok.config import load_config

    if overwrite and append:
        raise ConfigError("--overwrite and --append contradict each other. Give one.")
    previous = ["=", *arguments]
    words = [
        n for n, word in enumerate(arguments) if word[:1] != "-" and (previous[n][:1] != "-" or "=" in previous[n])
    ]
    if len(words) > 1:
        raise ConfigError(
            f'Unexpected argument "{hide_secret(arguments[words[1]])}". Put --input before each path, and quote a glob.'
        )
    beam_args = [argument for n, argument in enumerate(arguments) if n not in words]
    beam_args += [f"--sbatch={options}" for options in flags["sbatch"]] + ["--dry-run"] * flags["dry_run"]
    if not flags["wait"] and not _runs_on("slurm|dataflow", beam_args):
        raise ConfigError("--no-wait is for --runner=SlurmRunner and --runner=DataflowRunner.")
    settings = {name: value for name, value in flags.items() if name not in ("sbatch", "dry_run", "wait")}
    return load_config(arguments[words[0]] if words else None, **settings), beam_args


def _check_beam_args(beam_args: Sequence[str]) -> None:
    if beam_args:
        _import_beam(beam_args)
        from beam_tok.runners.options import parse_options

        own = click.get_current_context().command.params
        parse_options(beam_args, [flag for parameter in own for flag in parameter.opts if flag[0] == "-"])


def _import_beam(beam_args: Sequence[str]) -> None:
    if _is_local(beam_args) or _runs_on("slurm", beam_args):
        import_beam_quickly()


@json_option
@job_command
def run(arguments: Sequence[str], workers: int | None, overwrite: bool, append: bool, **flags: Any) -> None:
    """Clean and tokenize a corpus, and write it as shards.

    CONFIG is an optional YAML file, and the options below override it. To resume a run that has stopped, run the same
    command again.

    Any other option is passed to Apache Beam. To run on a cluster, set --runner to SlurmRunner, SparkRunner,
    FlinkRunner or DataflowRunner.
    """
    started = time.monotonic()
    config, beam_args = _config_and_beam_args(arguments, flags, overwrite=overwrite, append=append)
    if not config.output:  # a misspelled --output is the likelier mistake, so it is reported first
        _check_beam_args(beam_args)
    config.check_output()
    with _load_and_fork(config, beam_args, workers) as forked:
        _check_beam_args(beam_args)
        if not forked:  # otherwise the run imports it once the pool has work
            _import_beam(beam_args)
        from beam_tok.cli.progress import showing_progress
        from beam_tok.cli.summary import print_skipped, print_summary
        from beam_tok.runners.launch import launch

        with showing_progress() as report:
            choices: dict[str, Any] = {"workers": workers, "overwrite": overwrite, "append": append, "forked": forked}
            launched = launch(config, beam_args, report=report, announce=print_page, wait=flags["wait"], **choices)
    add_to_result(
        state="finished" if launched.manifest else "submitted" if launched.job_ids else "not_submitted",
        output=launched.job.output,
        seconds=round(time.monotonic() - started, 3),
        job_ids=launched.job_ids,
        notes=[] if launched.manifest else list(map(redact_urls, launched.last_words)),
        skipped={source: _with_reasons(skipped) for source, skipped in launched.skipped.items()},
        manifest=launched.manifest,
    )
    for source, skipped in launched.skipped.items():
        print_skipped(source, skipped, 3)
    if launched.manifest is None:
        for line in launched.last_words:
            print_line(line)
        return
    print_summary(launched.manifest)
    print_line(f"Finished in {time.monotonic() - started:.1f} s: {launched.job.output}")


def _with_reasons(skipped: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"name": redact_urls(name), "reason": reason} for name, reason in skipped]


def _load_and_fork(
    config: "Config", beam_args: Sequence[str], workers: int | None
) -> AbstractContextManager["Processes | None"]:
    """Load the tokenizer beside the slow imports, and fork a pool if the run may need one, with the kernels loaded.

    Planning starts threads, after which a fork is unsafe. So the pool gets as many processes as the run could use, and
    is closed again if the plan shows that threads will do.
    """
    from beam_tok.cores import usable_cores, usable_memory, worker_memory
    from beam_tok.tokens.engines import loading_meanwhile

    spelled = " ".join(beam_args)
    owns_process = (click.get_current_context().obj or {}).get(OWNS_PROCESS)
    is_threads = workers == 1 or "multi_threading" in spelled or ("multi_proc" not in spelled and _is_small(config))
    may_fork = owns_process and _is_local(beam_args) and not is_threads
    with loading_meanwhile(config.tokenizer):
        if not may_fork:
            _import_beam(beam_args)
            return contextlib.nullcontext()
        import_arrow_quickly()
        with importing_quickly():
            import beam_tok.runners.stages  # noqa: F401 (the workers inherit it)
            from beam_tok.pipeline.warm import load_kernels
            from beam_tok.runners.pool import forked_pool
        load_kernels(config)
    return forked_pool(min(workers or usable_cores(), usable_memory() // worker_memory(0)))


def _is_small(config: "Config") -> bool:
    """Say whether the input is just a few small local files. Globs, URLs and datasets are taken to be large."""
    size = 0
    for source in config.sources:
        if not source.path or not all(map(os.path.exists, source.path)):
            return False
        for path in source.path:
            inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
            for file in itertools.chain([path], inside):
                with contextlib.suppress(OSError):  # planning reports a broken link
                    size += max(os.path.getsize(file), _SMALL_INPUT // 1000)  # so that the walk ends soon
                if size > _SMALL_INPUT:
                    return False
    return True


@json_option
@job_command
def plan(arguments: Sequence[str], workers: int | None, overwrite: bool, append: bool, **flags: Any) -> None:
    """Check a config, and estimate the size of its run.

    This command takes the same arguments as `run`, reads a sample of the input, and writes nothing.
    """
    config, beam_args = checked_job(arguments, flags, overwrite=overwrite, append=append)
    from beam_tok.cli.summary import print_estimate
    from beam_tok.tools.estimate import plan_run

    if beam_args:
        from beam_tok.runners.options import local_workers, parse_options

        workers = local_workers(parse_options(beam_args), workers)
    estimate, is_local = plan_run(config, workers=workers, overwrite=overwrite, append=append), _is_local(beam_args)
    for warning in (*estimate.warnings, *(estimate.workers.warnings if is_local else ())):
        logging.getLogger(__name__).warning(warning)
    print_estimate(estimate, is_local=is_local)
    add_to_result(
        **{key: getattr(estimate, key) for key in ("action", "tokens", "shards", "skipped_steps", "sampled_steps")},
        output=estimate.config.output,
        documents=sum(source.documents for source in estimate.sources),
        scratch_bytes=estimate.scratch_size,
        workers=estimate.workers.number if is_local else None,
        sources=list(map(_source_as_json, estimate.sources)),
        against=list(map(_source_as_json, estimate.against)),
        mix=estimate.mix,
        tokenizer=estimate.tokenizer,
    )


def _source_as_json(source: "SourceEstimate") -> dict[str, Any]:
    return {
        **{key: getattr(source, key) for key in ("name", "files", "units", "documents", "tokens")},
        "bytes": source.stored_size,
        "epochs": source.times,
        "skipped": _with_reasons(source.skipped),
    }


@click.command("train-tokenizer")
@click.argument("config", required=False)
@_INPUT
@click.option("--vocab-size", metavar="N", help="The number of tokens in the vocabulary. Default: 32000.")
@click.option(
    "--to", metavar="FILE.model", help="The file to write. Default: the config's tokenizer.path, or tokenizer.model."
)
@_SET
@_WORKERS
@click.option("--overwrite", is_flag=True, help="Train again even if the file exists.")
def train_tokenizer(config: str | None, input: Sequence[str], overrides: Sequence[str], **arguments: Any) -> None:
    """Train a SentencePiece tokenizer on a corpus."""
    from beam_tok.config import load_config

    checked = load_config(config, input=input, overrides=overrides)
    import_beam_quickly()
    from beam_tok.cli.progress import showing_progress
    from beam_tok.cli.summary import print_tokenizer
    from beam_tok.runners import launch

    with showing_progress() as report:
        info = launch.train_tokenizer(checked, on_progress=report, **arguments)
    print_tokenizer(info)


@click.command()
def schema() -> None:
    """Print the config's JSON Schema.

    With it, an editor completes keys and marks mistakes. Save it beside your config:

    \b
      beam-tok schema > schema.json

    Then start the config with this line:

    \b
      # yaml-language-server: $schema=schema.json
    """
    from beam_tok.tools.schema import schema_text

    click.echo(schema_text(), nl=False)


def print_page(address: str) -> None:
    print_line(f"Monitor the job at {address}", err=True)


def _is_local(arguments: Sequence[str]) -> bool:
    """Say whether Beam's options choose this machine, without importing Beam to parse them."""
    return "--runner" not in " ".join(arguments).lower() or _runs_on("direct|fnapi", arguments)


def _runs_on(runners: str, arguments: Sequence[str]) -> bool:
    return re.search(f"--runner[= ]({runners})", " ".join(arguments).lower()) is not None


def print_how_to_resume(arguments: Sequence[str]) -> None:
    print_line("Interrupted.", err=True)
    if list(arguments[:1]) != ["run"]:
        return
    # Spark's driver is the job server, which has stopped with us unless it is someone else's.
    has_stopped = _runs_on("spark", arguments) and not re.search("--job_endpoint|--spark_submit", " ".join(arguments))
    if _runs_on("slurm", arguments):
        print_line(
            "The submitted jobs keep running. Stop them with scancel, or run the same command to wait for them.",
            err=True,
        )
    elif not (_is_local(arguments) or has_stopped):
        print_line(
            "A job that was submitted is still running. To stop it, cancel it in the runner's web interface.", err=True
        )
    words = ["beam-tok", *(word for word in hide_arguments(arguments) if word != "--overwrite")]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    print_line("Finished shards are kept. To resume, run:", err=True)
    print_line(f"  {command}", err=True)


@job_command
@click.option(
    "--to", metavar="FILE.html", help="Write an HTML page to this file or URL, instead of printing the examples."
)
@click.option(
    "--documents",
    type=int,
    metavar="N",
    help="The number of documents to sample per source. Default: 2000, or 100 with the step score.",
)
@click.option(
    "--examples",
    default=2,
    metavar="N",
    help="The number of examples per drop reason, and per step that changes text. Default: 2.",
)
def preview(
    arguments: Sequence[str],
    to: str | None,
    documents: int | None,
    examples: int,
    workers: int | None,
    overwrite: bool,
    append: bool,
    **flags: Any,
) -> None:
    """Show what each step drops or changes in a sample.

    This command takes the same arguments as `run`, but needs no output or tokenizer, and writes no shards. --workers,
    --overwrite, --append and Beam's options have no effect here.
    """
    config, _ = checked_job(arguments, flags, overwrite=overwrite, append=append)
    from beam_tok.cli.summary import print_preview
    from beam_tok.tools.preview.findings import preview_run

    found = preview_run(config, to=to, documents=documents, examples=examples)
    print_preview(found, with_examples=to is None)
    for warning in found.warnings:
        logging.getLogger(__name__).warning(warning)
    print_line("Nothing was written." if to is None else f"Wrote {redact_urls(to)}")
