"""The `beam-tok` command. Heavy libraries are imported only after the command and its config have been checked."""

import io
import logging
import os
import sys

import click

import beam_tok
from beam_tok.cli import inspect, jobs, outputs
from beam_tok.cli.terminal import WarningHandler, print_error
from beam_tok.errors import BeamTokError, one_line
from beam_tok.runners.startup import exit_at_once, silence_beam
from beam_tok.storage.secrets import without_secrets_of

INTERRUPTED = 130


@click.group("beam-tok", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(beam_tok.__version__, prog_name="beam-tok")
def commands() -> None:
    """Turn raw text into training-ready token shards.

    Run `beam-tok COMMAND --help` for a command's options. For example, to tokenize a folder:

    \b
      beam-tok run --input data/ --output out/ --tokenizer openai-community/gpt2
    """


for _command in (
    jobs.run,
    jobs.plan,
    jobs.preview,
    jobs.train_tokenizer,
    jobs.schema,
    outputs.verify,
    inspect.inspect,
    outputs.report,
    outputs.export,
    outputs.takedown,
):
    commands.add_command(_command)


def execute(arguments: list[str], command: click.Command = commands, *, owns_process: bool = False) -> int:
    """Carry out a command, and return its exit status."""
    logger, handler = logging.getLogger("beam_tok"), WarningHandler()
    logger.addHandler(handler)
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        return int(
            command.main(arguments, command.name, standalone_mode=False, obj={jobs.OWNS_PROCESS: owns_process}) or 0
        )
    except click.ClickException as error:
        if isinstance(error, click.UsageError) and not isinstance(error, click.exceptions.NoArgsIsHelpError):
            error = click.UsageError(one_line(without_secrets_of(arguments, error.format_message())), error.ctx)
        error.show()
        return error.exit_code
    except BeamTokError as error:
        print_error(without_secrets_of(arguments, str(error)))
        return error.exit_status
    except (click.Abort, KeyboardInterrupt):
        jobs.print_how_to_resume(arguments)
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(command: click.Command = commands) -> None:
    silence_beam()
    # The tokenizers and Arrow bring their own threads; NumPy's would only slow the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows can't take every character of a document
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_at_once(execute(sys.argv[1:], command, owns_process=True))
