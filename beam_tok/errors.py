"""Errors for users, and helpers that put values into messages. Each error says what was found and how to fix it."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

_BREAKS_A_LINE = re.compile("[\x00-\x1f\x85\u2028\u2029]")


class BeamTokError(Exception):
    """A problem that the user can correct. The command prints it without a traceback.

    Each argument is one line of the message. A line break inside an argument is escaped, since it may come from a
    user's data.
    """

    exit_status = 1

    def __str__(self) -> str:
        return "\n".join(_BREAKS_A_LINE.sub(lambda match: ascii(match[0])[1:-1], str(line)) for line in self.args)


class ConfigError(BeamTokError):
    """The command or the config is wrong."""

    exit_status = 2


class OutputMismatchError(ConfigError):
    """The output was made with other settings or input. `--overwrite` replaces it."""


class InputError(BeamTokError):
    """An input file or record can't be read."""


class RunError(BeamTokError):
    """The run failed, or its output is missing or damaged."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, with a space before it, or "" if none is close."""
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


_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Escape the control characters that a terminal would act on or a browser would hide. Newline and tab stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Escape newline and tab as well, so that a name in the text can't start a line or shift a column."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def beside_limit(measure: float, setting: str, limit: float) -> str:
    """Describe a measure that breaks a limit, with enough digits to show that it does."""
    digits = next((n for n in range(3, 17) if (round(measure, n) - limit) * (measure - limit) > 0), 17)
    shown = f"{measure:,.{digits}f}".rstrip("0").rstrip(".")
    return f"measured {shown}, {'under' if measure < limit else 'over'} {setting} {limit:,.12g}"


def share(part: float, whole: float) -> str:
    """Format a share as a percentage. A small share is never rounded to 0%, nor a large one to 100%."""
    if not part or not whole:
        return "0%"
    if part < whole * 0.001:
        return "<0.1%"
    return ">99.9%" if whole * 0.999 < part < whole else f"{part / whole:.1%}"
