"""The `beam-tok` command. Heavy libraries are imported only after the command and its config have been checked."""

import contextlib
import io
import logging
import os
import sys

import click

import beam_tok
from beam_tok.cli import inspect, jobs, outputs
from beam_tok.cli.json_result import INTERRUPTED, JSON, RESULT, Result, has_json_option, printing_result
from beam_tok.cli.terminal import WarningHandler, print_error
from beam_tok.errors import BeamTokError, ConfigError, InputError, RunError, one_line
from beam_tok.runners.startup import exit_at_once, silence_beam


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
    outputs.diff,
    inspect.inspect,
    outputs.report,
    outputs.export,
    outputs.takedown,
):
    commands.add_command(_command)


def execute(arguments: list[str], command: click.Command = commands, *, owns_process: bool = False) -> int:
    """Carry out a command, and return its exit status."""
    result, others = Result(arguments), [word for word in arguments if word != JSON]
    name = others[0] if others else ""
    # `inspect --json` prints only what was asked for, and a user's own command may have its own use for the flag.
    wants_json = command is commands and name != "inspect" and any(word.split("=")[0] == JSON for word in arguments)
    takes_json = wants_json and name in commands.commands and has_json_option(commands.commands[name])
    with printing_result(result, owns_process=owns_process) if wants_json else contextlib.nullcontext():
        _carry_out(command, others if takes_json else arguments, result, owns_process)
    return result.status


def _carry_out(command: click.Command, arguments: list[str], result: Result, owns_process: bool) -> None:
    """Run a command, and record its exit status in `result`. An error that the user can correct is printed."""
    logger, handler = logging.getLogger("beam_tok"), WarningHandler()
    logger.addHandler(handler)
    level = logger.level
    logger.setLevel(logging.INFO)
    context = {jobs.OWNS_PROCESS: owns_process, RESULT: result}
    try:
        result.status = int(command.main(arguments, command.name, standalone_mode=False, obj=context) or 0)
    except click.ClickException as error:
        result.fail(error.exit_code, "UsageError", error.format_message())
        if isinstance(error, click.UsageError) and not isinstance(error, click.exceptions.NoArgsIsHelpError):
            error = click.UsageError(one_line(result.safe(error.format_message())), error.ctx)
        error.show()
    except BeamTokError as error:
        public = next((kind for kind in (ConfigError, InputError) if isinstance(error, kind)), RunError)
        result.fail(error.exit_status, public.__name__, str(error))
        print_error(result.safe(str(error)))
    except (click.Abort, KeyboardInterrupt):
        result.fail(INTERRUPTED, "Interrupted", "The command was interrupted.")
        jobs.print_how_to_resume(result.arguments)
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
