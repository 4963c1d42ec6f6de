"""Errors for users. Each message says what was found and how to fix it."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

_BREAKS_A_LINE = re.compile("[\x00-\x1f\x85\u2028\u2029]")


class BeamTokError(Exception):
    """A problem that the user can mend. The command prints it without a traceback.

    Each argument is one line of the message. A line break within one is spelled out, as it may come from a user's data.
    """

    exit_status = 1

    def __str__(self) -> str:
        return "\n".join(_BREAKS_A_LINE.sub(lambda match: ascii(match[0])[1:-1], str(line)) for line in self.args)


class ConfigError(BeamTokError):
    """The command or the config is wrong."""

    exit_status = 2


class OutputMismatchError(ConfigError):
    """The output was made with other settings or input. Overwriting it is one way on."""


class InputError(BeamTokError):
    """An input file or record can't be read."""


class RunError(BeamTokError):
    """The run failed, or its output is missing or damaged."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, with a space before it, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f' Did you mean "{by_folded[nearest[0]]}"?' if nearest else ""


def listed(names: Iterable[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name)[:200] for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return (", ".join(shown[:most]) or "none") + more


def missing_extra(feature: str, extra: str) -> ConfigError:
    return ConfigError(f'{feature} needs the "{extra}" extra. In the beam_tok folder, run: pip install ".[{extra}]"')


def import_extra(module: str, *, feature: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(feature, extra) from error
