"""What checking finds."""

from collections import Counter
from dataclasses import dataclass, field

from beam_tok.blocks import Counts

RUN_AGAIN = "Run the job again with the same command: it writes anew only what is damaged or missing."
RUN_AGAIN_FOR_TOKENIZER = f"{RUN_AGAIN} An edit to the tokenizer's settings stays; to undo it, remove that file first."
START_ANEW = "Copy the output again from where it was made, or make it anew with --overwrite."
IF_IT_STAYS = "Run the job again. If a difference stays, run it with --overwrite and tokenizer.engine: reference."
MAY_READ_DIFFERENTLY = (
    "An older release made this output, and may have read the source differently. Make it anew with --overwrite."
)
MOVE_IT = "Move the files that beam-tok didn't write out of the output: a run never removes them."


@dataclass(frozen=True)
class Problem:
    path: str  # in the output
    text: str
    fix: str = RUN_AGAIN


@dataclass(frozen=True)
class Verification:
    problems: list[Problem]
    shards: int
    other_files: int  # saved documents, dropped ones and bad records
    documents: int
    tokens: int
    documents_compared: int  # with the source

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class Contents:
    """What one file was found to hold. The counts mean something only where there is no fault."""

    faults: list[str]
    counts: Counts = field(default_factory=Counter)


def differences(found: dict[str, object], stated: dict[str, object]) -> list[str]:
    """The keys of `found` on which the manifest says something else."""
    return [
        f"{key} is {_shown(value)}, but the manifest says {_shown(stated.get(key))}"
        for key, value in found.items()
        if value != stated.get(key)
    ]


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value!s:.200}"
