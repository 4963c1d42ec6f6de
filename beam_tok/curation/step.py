"""What a document step is. Its fields are its settings, and its declarations tell the rest of the run what it needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import pyarrow as pa

from beam_tok.arrays import Mask
from beam_tok.block import FIELD
from beam_tok.config import SourceConfig
from beam_tok.config.values import Condition, Conditions, Section
from beam_tok.curation.dependencies import Watch


class Finding(NamedTuple):
    """Why a document was dropped, for people."""

    note: str
    spans: Sequence[tuple[int, int]] = ()  # of the characters that show it, in order


@dataclass(frozen=True)
class Outcome:
    """What a step makes of some documents. Every array has a value for each of them, dropped or not."""

    drops: Mapping[str, Mask] = field(default_factory=dict)  # by reason; the first that marks a document names it
    text: pa.Array | None = None  # None: unchanged
    columns: Mapping[str, pa.Array] = field(default_factory=dict)  # those that `Step.adds` declares
    counts: Mapping[str, int] = field(default_factory=dict)  # beyond drops and changed texts, which the chain counts
    details: pa.Array | None = None  # strings that are saved beside the dropped documents' reasons
    explain: Callable[[str, int], Finding] | None = None  # takes a reason and a row; a run never calls it
    parts: pa.Array | None = None  # the chain's own: the messages or fields behind a changed text


# Takes one or more documents: `id`, `text` (large strings, never null), `source`, kept columns and `Step.reads`.
# Each column is one chunk, which may be a slice. Threads share one judge. A document's result depends on it alone.
Judge = Callable[[pa.Table], Outcome]


class Launch(Protocol):
    """What a step may read at launch. A failure is a `ConfigError` or an `InputError` that names the file."""

    def read(self, path: str, *, unpack: bool = True) -> bytes:
        """A local file or a URL, unpacked if its name says that it is compressed."""

    def documents(self, source: SourceConfig) -> Iterator[pa.Table]:
        """A source's `id` and `text`, in order, a block at a time."""


def field_column(name: str, type: str = "string") -> str:
    """The column in which a step finds a field that it reads. It is null where a record lacks the field."""
    return f"{FIELD}{name} {type}"


class Step(Section):
    name: ClassVar[str]
    version: ClassVar[int] = 1  # rises when the same settings give other results
    curates: ClassVar[bool] = True  # otherwise it only prepares tokenizing and packing, as the split and the mix do
    needs_text: ClassVar[bool] = True  # otherwise it works on stored tokens too
    rewrites: ClassVar[bool] = False
    fits_parts: ClassVar[bool] = False  # its rewriting makes sense for each message of a conversation
    masks: ClassVar[bool] = False  # then its rewriting also applies to the dropped documents that are saved
    may_repeat: ClassVar[bool] = False  # in a second Normalize of a user's pipeline
    runs_user_code: ClassVar[bool] = False  # the report never runs such a step, since an output may come from anyone
    holds_gil: ClassVar[bool] = False
    libraries: ClassVar[tuple[str, ...]] = ()  # the distributions that workers need beyond our own dependencies
    extra: ClassVar[str] = "curate"  # which installs them
    trial_settings: ClassVar[Mapping[str, object]] = {}  # for `warm`, if it has kernels and required settings

    when: Conditions = ()  # it leaves alone the documents that fail one of these

    @property
    def title(self) -> str:
        """What counts and messages call it."""
        return self.name

    @property
    def identity(self) -> str:
        return f"{self.name} {self.model_dump_json()}"

    @property
    def only_rewrites(self) -> bool:
        """Whether it may change a text, and does nothing else. It then never needs a conversation's whole text."""
        return False

    @property
    def reads(self) -> dict[str, str]:
        """The records' fields that it needs beside the text, with their types."""
        return {}

    @property
    def tested(self) -> list[Condition]:
        """The conditions that documents are tested against, in this step."""
        return list(map(Condition.parse, self.when))

    @property
    def fields(self) -> list[tuple[str, str]]:
        """All fields that must be read for it, with their types: those of `reads`, and those of its conditions."""
        return [*self.reads.items(), *((condition.column, condition.column_type) for condition in self.tested)]

    @property
    def adds(self) -> dict[str, str]:
        """The columns that it gives each document, with their types."""
        return {}

    @property
    def meanings(self) -> dict[str, str]:
        """A few words on each of its drop reasons whose name doesn't say enough, for the preview and the report."""
        return {}

    @property
    def intended_drops(self) -> tuple[str, ...]:
        """The reasons under which it drops a share that the user has set. The preview doesn't warn of those."""
        return ()

    @property
    def random_share(self) -> float | None:
        """The share of the documents that it keeps, if it draws them at random. `plan` then only multiplies by it."""
        return None

    def depends_on(self, watch: Watch) -> dict[str, str]:
        """What else decides its results, beside its settings, version, libraries and packed files."""
        return {}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        """Check what the settings name, and return all that workers need of it, the same bytes each time.

        The files are stored under the output by digest, so they reach every worker and a changed one is seen.
        """
        return {}

    def load(self, files: Mapping[str, str]) -> Judge:
        """Called once in each worker process, with a local path for each packed file."""
        raise NotImplementedError
