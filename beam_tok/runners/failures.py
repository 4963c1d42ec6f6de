"""Finding our own error in the traceback text that a runner hands back."""

import re

from beam_tok.errors import BeamTokError, ConfigError, InputError, RunError
from beam_tok.storage.secrets import redact_urls

_CLASSES = {"ConfigError": ConfigError, "InputError": InputError, "FileError": InputError, "RunError": RunError}
_OURS = re.compile(rf"^beam_tok\.[\w.]*?({'|'.join(_CLASSES)}): (.*?)(?: \[while running |\s*\Z|\n\n)", re.M | re.S)


def error_from(text: str) -> BeamTokError:
    if found := _OURS.findall(text):
        name, message = found[-1]
        return _CLASSES[name](message)
    if "MemoryError" in text:
        return RunError(f"A worker ran out of memory. {MEMORY_ADVICE}")
    return RunError(f"A worker failed. Running the same command again goes on from here.\n{redact_urls(text).strip()}")


MEMORY_ADVICE = "Use fewer --workers or a smaller block_size, or free some memory; then run the same command again."
