"""`Step`, the base class of document steps, and `Outcome`, which a step returns for a table of documents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok import languages
from beam_tok.arrays import Mask
from beam_tok.block import FIELD, LABEL
from beam_tok.config import SourceConfig
from beam_tok.config.values import Condition, Conditions, Section
from beam_tok.curation.dependencies import Watch
from beam_tok.storage.streaming import StreamedFile


class Finding(NamedTuple):
    """An explanation of why a document was dropped, for the preview and the report."""

    note: str
    spans: Sequence[tuple[int, int]] = ()  # the ranges of characters to highlight, in order


@dataclass(frozen=True)
class Outcome:
    """What a step decides about a table of documents. Every array has a value for each document, dropped or not."""

    # A mask for each reason. A document is counted under the first reason that marks it.
    drops: Mapping[str, Mask] = field(default_factory=dict)
    text: pa.Array | None = None  # the new texts, or None if the step changes none
    # New values for kept columns and those in `Step.adds`.
    columns: Mapping[str, pa.Array] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # extra counts; `run_step` counts drops and changes
    details: pa.Array | None = None  # strings that are saved beside the reasons of dropped documents
    explain: Callable[[str, int], Finding] | None = None  # takes a reason and a row; a run never calls it
    removed: Callable[[], pa.Array] | None = None  # gives the lines cut out of each text, for `save_dropped`
    parts: pa.Array | None = None  # set by `per_message`, never by a step: the new messages or fields

    def dropped(self, documents: int) -> Mask:
        """Mark the documents that are dropped, for any reason."""
        return np.asarray(np.logical_or.reduce([np.zeros(documents, bool), *self.drops.values()]))


# A loaded step. It takes a table of one or more documents, with the columns `id`, `text` (large strings, never null),
# `source`, the kept columns and the fields in `Step.reads`. Each column is one chunk, which may be a slice. Threads
# share one judge, and its result for a document must depend on that document alone.
Judge = Callable[[pa.Table], Outcome]


# The files that workers need for a step, by name. The launcher never holds the content of a streamed one.
Packed = Mapping[str, bytes | StreamedFile]


class Listing(NamedTuple):
    files: dict[str, StreamedFile]  # by name
    commit: str | None  # if they are from the Hub


class Launch(Protocol):
    """Lets a step read files in the launcher. A failure is a `ConfigError` or an `InputError` that names the file."""

    @property
    def has_gpus(self) -> bool | None:
        """Whether the workers can get GPUs, or None if they are taken to be like this machine."""

    def folder(self, path: str, revision: str | None, patterns: Sequence[str]) -> Listing:
        """List the matching files at the top of a folder. If there is none, `path` names a model on the Hub."""

    def read(self, path: str, *, unpack: bool = True) -> bytes:
        """Return the content of a local file or a URL. With `unpack`, decompress it if its name says so."""

    def documents(self, source: SourceConfig) -> Iterator[pa.Table]:
        """Yield the `id` and `text` of a source's documents, in order, one block at a time."""


def field_column(name: str, type: str = "string") -> str:
    """Return the name of the column in which a step finds a field that it reads. Missing values are null."""
    return f"{FIELD}{name} {type}"


def field_values(documents: pa.Table, name: str, type: str = "string") -> pa.Array:
    """Return the values of a field, for a step that groups or looks up documents by it.

    In the field `language`, each human language has its standard label, however the record spells it.
    """
    values = written_values(documents, name, type)
    return languages.labels_of(values) if (name, type) == (languages.COLUMN, "string") else values


def written_values(documents: pa.Table, name: str, type: str = "string") -> pa.Array:
    """Return a field as the records spell it, except that a language has its script added.

    For a record that has no field `source`, its source's name stands in.
    """
    is_labelled = (name, type) == (languages.COLUMN, "string") and LABEL in documents.column_names
    values = documents[LABEL if is_labelled else field_column(name, type)]
    if (name, type) == ("source", "string"):
        values = pc.coalesce(values, documents["source"].cast(values.type))
    return values.combine_chunks() if values.num_chunks != 1 else values.chunk(0)


class Step(Section):
    """A step that judges each document alone.

    Its pydantic fields are its settings. Its class variables and properties tell the rest of the run what it needs and
    does. A subclass sets `name` and implements `load`.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when the same settings start to give other results
    curates: ClassVar[bool] = True  # False for a step that only prepares tokenizing, such as the split or the mix
    needs_text: ClassVar[bool] = True  # False for a step that also works on stored tokens
    rewrites: ClassVar[bool] = False  # it may change a document's text
    fits_parts: ClassVar[bool] = False  # its rewriting can be applied to each message of a conversation
    masks: ClassVar[bool] = False  # its rewriting also applies to the dropped documents that are saved
    may_repeat: ClassVar[bool] = False  # it runs again if a user's pipeline applies Normalize a second time
    runs_user_code: ClassVar[bool] = False  # the report never runs such a step, since an output may come from anyone
    holds_gil: ClassVar[bool] = False  # it holds Python's GIL, so more threads don't make it faster
    libraries: ClassVar[tuple[str, ...]] = ()  # the distributions that workers need besides our own dependencies
    extra: ClassVar[str] = "curate"  # the extra of this package that installs `libraries`
    # Values for its required settings, so that `warm` can compile its kernels.
    trial_settings: ClassVar[Mapping[str, object]] = {}

    when: Conditions = ()  # documents that fail one of these conditions pass through unchanged
    """Runs the step only on documents that meet these conditions. The others pass through unchanged."""

    @property
    def title(self) -> str:
        """The step's name in counts and messages."""
        return self.name

    @property
    def variant(self) -> str:
        """The step's title with the setting that decides what it needs, for an error about those needs."""
        return self.title

    @property
    def identity(self) -> str:
        """A string that is equal for two steps if they give the same results, so that they can be loaded once."""
        return f"{self.name} {self.model_dump_json()}"

    @property
    def only_rewrites(self) -> bool:
        """Whether the step may change a text and does nothing else. It then needs no conversation's joined text."""
        return False

    @property
    def reads(self) -> dict[str, str]:
        """The fields of the records that the step needs besides the text, with their types."""
        return {}

    @property
    def tested(self) -> list[Condition]:
        """The conditions that the step tests documents against."""
        return list(map(Condition.parse, self.when))

    @property
    def fields(self) -> list[tuple[str, str]]:
        """All fields that must be read for the step, with their types: those in `reads` and in its conditions."""
        return [*self.reads.items(), *((condition.column, condition.column_type) for condition in self.tested)]

    @property
    def adds(self) -> dict[str, str]:
        """The columns that the step adds to each document, with their types."""
        return {}

    @property
    def meanings(self) -> dict[str, str]:
        """A few words on each of its drop reasons whose name doesn't say enough, for the preview and the report."""
        return {}

    @property
    def intended_drops(self) -> tuple[str, ...]:
        """The reasons for drops that the user chose outright. The preview warns of those only if nothing is left."""
        return ()

    @property
    def random_share(self) -> float | None:
        """The share of the documents that it keeps, if it draws them at random. `plan` then only multiplies by it."""
        return None

    def check_after(self, earlier: Sequence["Step"]) -> None:
        """Raise a `ConfigError` if the step can't do its job after these steps. The launcher calls it."""

    def depends_on(self, watch: Watch) -> dict[str, str]:
        """Return whatever decides the step's results besides its settings, version, libraries and packed files."""
        return {}

    def settled(self, launch: Launch) -> dict[str, Any]:
        """Return values for the settings that must be the same for the whole run, but were left open, as by `auto`.

        They are added to the config, so the workers, a resume and the manifest all see them.
        """
        return {}

    def pack_files(self, launch: Launch) -> Packed:
        """Check the files that the settings name, and return the content that workers need, by name.

        It runs in the launcher, and must return the same bytes each time. The files are stored in the output folder by
        digest, so that they reach every worker and a change is noticed.
        """
        return {}

    def load(self, files: Mapping[str, str]) -> Judge:
        """Return the step's judge. Each worker process calls this once, with a local path for each packed file."""
        raise NotImplementedError

    def judge_with(self, following: "Step") -> Judge | None:
        """Return one judge for this step and the next one, if the two can share work and do nothing but drop.

        Each of its reasons must start with the name of the step that it belongs to.
        """
        return None
