"""Finding our own error in the traceback text that a runner hands back."""

import re

from beam_tok.errors import BeamTokError, ConfigError, InputError, RunError
from beam_tok.runners.beam_internals import STEP_NOTE
from beam_tok.storage.secrets import redact_urls

MEMORY_ADVICE = "Use fewer --workers or a smaller block_size, or free some memory; then run the same command again."

_CLASSES = {"ConfigError": ConfigError, "InputError": InputError, "FileError": InputError, "RunError": RunError}
_OURS = re.compile(
    rf"^ *beam_tok\.[\w.]*?({'|'.join(_CLASSES)}): (.*?)(?:{re.escape(STEP_NOTE)}|\s*\Z|\n\n|\n\tat )", re.M | re.S
)
_JAVA_FRAME = re.compile(r"\n\s+(?:at [\w$./<>]+\(.*\)|\.\.\. \d+ more)")
_OUT_OF_MEMORY = re.compile(r"(?<!OutOf)MemoryError|[Oo]ut of memory")


def error_from(text: str) -> BeamTokError:
    """Return the last of our errors that a traceback holds, or else a RunError that explains or quotes it."""
    if found := _OURS.findall(text):
        name, message = found[-1]
        return _CLASSES[name](*message.split("\n"))
    if _OUT_OF_MEMORY.search(text):
        return RunError(f"A worker ran out of memory. {MEMORY_ADVICE}")
    if "No module named 'beam_tok'" in text:
        return RunError("A worker lacks beam-tok. Install it there, in the version that launches the run.")
    return RunError("A worker failed. Running the same command again resumes the run.", *tidied(text).splitlines())


def tidied(text: str) -> str:
    """Remove secrets and Java's stack frames from a runner's message."""
    return _JAVA_FRAME.sub("", redact_urls(text)).strip()
