"""The user's options for sbatch. Most are handed on as they are; a few decide how the run is cut into jobs."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from beam_tok.errors import ConfigError, listed, suggest
from beam_tok.storage.secrets import hide_secret

SBATCH, DRY_RUN = "--sbatch", "--dry-run"

_LONG_NAMES = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "d": "dependency",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "t": "time",
    "W": "wait",
}
# sbatch refuses two of these together, so one that is given for a pass has to replace the other.
_SAME_AS = {
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "cpus-per-gpu": "cpus-per-task",
    "no-requeue": "requeue",
    "cluster": "clusters",
}
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
# We act on these options, so we also read them from the variables that sbatch takes its defaults from.
_VARIABLES = {
    name: name.upper().replace("-", "_") for name in (*_GPU_OPTIONS, "export", "clusters", "partition", "qos")
}
_VARIABLES["time"] = "TIMELIMIT"
_REFUSED = {
    "wait": "beam-tok follows the run unless you add --no-wait",
    "test-only": f"give beam-tok {DRY_RUN} instead",
    "wrap": "beam-tok writes the script",
    "quiet": "beam-tok needs the jobs' ids",
}
_INDICES = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")


class Option(NamedTuple):
    words: tuple[str, ...]  # as they were typed
    value: str

    @classmethod
    def of(cls, name: str, value: str) -> Self:
        return cls((f"--{name}={value}",), value)


Options = Mapping[str, Option]  # by their long names


class Array(NamedTuple):
    """What `--array` asks for. Zero leaves the choice open."""

    tasks: int = 0
    at_once: int = 0


def split_flags(arguments: Sequence[str]) -> tuple[list[str], bool, list[str]]:
    """Return the values of --sbatch among a runner's options, whether --dry-run is among them, and the others."""
    values, others, words = [], [], iter(arguments)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag == SBATCH:
            values.append(value if has_value else next(words, ""))
        elif word != DRY_RUN:
            others.append(word)
    return values, DRY_RUN in arguments, others


@dataclass(frozen=True)
class Sbatch:
    """The options for each pass or phase that the user names. Those for all of them have the name ""."""

    by_name: Mapping[str, Options]

    @classmethod
    def parse(cls, texts: Iterable[str]) -> Self:
        """Parse the values of --sbatch, each of which is "OPTIONS" or "NAME: OPTIONS"."""
        defaults = {name: os.getenv(f"SBATCH_{variable}") for name, variable in _VARIABLES.items()}
        by_name = {"": {name: Option.of(name, value) for name, value in defaults.items() if value}}
        for text in texts:
            named = re.fullmatch(r"\s*(\w[\w.-]*)\s*:(.*)", text, re.S)
            name, rest = (named[1].casefold(), named[2]) if named else ("", text)
            options = _parse_options(rest)
            if name and "clusters" in options:
                raise ConfigError(f'{SBATCH}: a run stays on one cluster. Give --clusters without "{name}:".')
            by_name.setdefault(name, {}).update(options)
        return cls(by_name)

    def check_names(self, known: Iterable[str], done: Iterable[str] = ()) -> None:
        """Raise an error for a name that is not known, unless it is a pass that is `done` or a phase of one."""
        names, prefixes = list(dict.fromkeys(known)), tuple(f"{name}." for name in done)
        unknown = self.by_name.keys() - {"", *map(str.casefold, names)}
        if name := min((name for name in unknown if not f"{name}.".startswith(prefixes)), default=""):
            raise ConfigError(
                f'{SBATCH} names "{name}", but this run has no such pass or phase.{suggest(name, names)} '
                f"Its passes are {listed(dict.fromkeys(own for own in names if not re.search('[.][A-Z]', own)))}, "
                f"and {DRY_RUN} lists their phases."
            )

    def _levels(self, names: Sequence[str]) -> list[Options]:
        return [self.by_name.get(name.casefold(), {}) for name in ("", *names)]

    def options(self, names: Sequence[str]) -> dict[str, Option]:
        """Return the options for a phase that has these names, of which a later one counts for more."""
        options = {name: option for level in self._levels(names) for name, option in level.items()}
        return {name: option for name, option in options.items() if name != "array"}

    def array(self, names: Sequence[str]) -> Array:
        array = Array()
        for given in (_parse_array(level["array"].value) for level in self._levels(names) if "array" in level):
            array = Array(given.tasks or array.tasks, given.at_once or array.at_once)
        return array

    @property
    def has_gpus(self) -> bool:
        return any(map(asks_for_gpus, self.by_name.values()))

    @property
    def cluster(self) -> str:
        return value_of(self.by_name[""], "clusters")

    def check_exported(self, variables: Iterable[str]) -> None:
        """Raise an error if --export would keep one of these variables from the tasks."""
        for variable in variables:
            for value in filter(None, (value_of(options, "export") for options in self.by_name.values())):
                names = {each.partition("=")[0] for each in value.split(",")}
                if variable not in names and "ALL" not in map(str.upper, names):
                    raise ConfigError(
                        "The tasks get the config's secrets through their environment, which sbatch's --export "
                        "withholds. Use --export=ALL, or write each secret as env:NAME and give --export=NAME."
                    )


def value_of(options: Options, name: str) -> str:
    return options[name].value if name in options else ""


def asks_for_gpus(options: Options) -> bool:
    return "gpu" in value_of(options, "gres") or any(name in options for name in _GPU_OPTIONS[1:])


def seconds_in(time: str) -> float:
    """Convert a time limit that Slurm has accepted or printed, such as 90, 1:30:00 or 2-12. Others have no end."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        return math.inf
    days, has_days, rest = time.rpartition("-")
    numbers = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if has_days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def _parse_options(text: str) -> dict[str, Option]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigError(
            f'{SBATCH} "{hide_secret(text)}": {error}. Write the options as you would in a shell.'
        ) from None
    groups: list[list[str]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            groups.append([word])
        elif groups and len(groups[-1]) == 1 and re.fullmatch(r"-\w|--[\w-]+", groups[-1][0]):
            groups[-1].append(word)
        else:
            raise ConfigError(
                f'{SBATCH} has "{hide_secret(word)}" where an option should be. '
                f'Write {SBATCH}="--time=4:00:00 --mem=64G", or for one pass {SBATCH}="score: --gres=gpu:1".'
            )
    options = {}
    for first, *others in groups:
        name, _, value = first[2:].partition("=") if first[1] == "-" else (first[1], "", first[2:])
        name, option = _LONG_NAMES.get(name, name), Option((first, *others), value or "".join(others))
        _check_option(name, option)
        options[_SAME_AS.get(name, name)] = option
    return options


def _check_option(name: str, option: Option) -> None:
    if name in _REFUSED:
        raise ConfigError(f"{SBATCH} can't take --{name}: {_REFUSED[name]}.")
    if name == "nodes" and option.value not in ("1", "1-1"):
        raise ConfigError(f"{SBATCH} has --nodes={option.value}, but a task uses one node. For more, give --array=0-N.")
    if name == "clusters" and "," in option.value:
        raise ConfigError(f"{SBATCH} has --clusters={option.value}, but a run stays on one cluster. Name only that.")
    if name == "array":
        _parse_array(option.value)


def _parse_array(value: str) -> Array:
    """Count the indices. The tasks are numbered from 0 whichever those are, since each share has to be run."""
    indices, percent, at_once = value.partition("%")
    ranges = [_INDICES.fullmatch(each) for each in indices.split(",")] if indices else []
    counts = [len(range(int(own[1]), int(own[2] or own[1]) + 1, int(own[3] or 1))) if own else 0 for own in ranges]
    if not (value and all(counts)) or (percent and not re.fullmatch(r"[1-9]\d{0,8}", at_once)):
        raise ConfigError(f"{SBATCH} has --array={value}. Give 0-99 for 100 tasks, 0-99%20 for 20 at a time, or %20.")
    if re.fullmatch(r"\d+", indices) and int(indices) > 1:
        raise ConfigError(f"--array={indices} is one task, with that index. For so many, give 0-{int(indices) - 1}.")
    return Array(sum(counts), int(at_once or 0))
