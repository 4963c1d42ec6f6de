"""Finding our own error in the traceback text that a runner hands back."""

import re

from beam_tok.errors import BeamTokError, ConfigError, InputError, RunError
from beam_tok.runners.beam_internals import STEP_NOTE
from beam_tok.storage.secrets import redact_urls

MEMORY_ADVICE = "Use fewer --workers or a smaller block_size, or free some memory; then run the same command again."
RETRY_ADVICE = "Run the same command again: `run` keeps its finished work, while `verify` and `export` start over."

_CLASSES = {"ConfigError": ConfigError, "InputError": InputError, "FileError": InputError, "RunError": RunError}
_OURS = re.compile(
    rf"^ *beam_tok\.[\w.]*?({'|'.join(_CLASSES)}): (.*?)(?:{re.escape(STEP_NOTE)}|\s*\Z|\n\n|\n\tat )", re.M | re.S
)
_JAVA_FRAME = re.compile(r"\n\s+(?:at [\w$./<>]+\(.*\)|\.\.\. \d+ more)")
# What to say if a pattern is found. The first that matches counts, and its groups fill the braces.
_EXPLANATIONS = {
    r"(?<!OutOf)MemoryError|[Oo]ut of memory": f"A worker ran out of memory. {MEMORY_ADVICE}",
    r"No module named 'beam_tok'": "A worker lacks beam-tok. Install it there, in the version that launches the run.",
    r'Cannot run program "(.*?)"': (
        "A machine of the cluster can't start {}. Install beam-tok at that place on every machine, "
        "or add --environment_options=process_command=PATH with the path of their beam-tok-worker."
    ),
    r"Process died with exit code (\d+)": (
        "A Python worker ended with status {} as it started. Run beam-tok-worker --help on the cluster's machines, "
        "as the user that runs Spark, to see why."
    ),
    r"(?s)SparkException.*(?:Java heap space|Command exited with code 52)": (
        "A Spark executor ran out of memory. Add --job_server_jvm_properties=-Dspark.executor.memory=4g, or more, "
        "and run the command again."
    ),
    r"(?s)SparkException.*CANCELLED: (?:client|call already) cancelled": (
        f"A Python worker was killed, as happens when a machine runs out of memory. {MEMORY_ADVICE}"
    ),
    r"All masters are unresponsive|local class incompatible|stopped SparkContext": (
        "Spark did not accept the job. Check that --spark_master_url is the address at the top of the master's page, "
        "and that the job server was built for the cluster's release of Spark."
    ),
}


def error_from(text: str) -> BeamTokError:
    """Return the last of our errors that a traceback holds, or else a RunError that explains or quotes it."""
    if found := _OURS.findall(text):
        name, message = found[-1]
        return _CLASSES[name](*message.split("\n"))
    for pattern, explanation in _EXPLANATIONS.items():
        if match := re.search(pattern, text):
            return RunError(explanation.format(*match.groups()))
    return RunError(f"A worker failed. {RETRY_ADVICE}", *tidied(text).splitlines())


def tidied(text: str) -> str:
    """Remove secrets and Java's stack frames from a runner's message."""
    return _JAVA_FRAME.sub("", redact_urls(text)).strip()
