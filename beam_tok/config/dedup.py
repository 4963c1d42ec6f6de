"""The settings of dedup, at the top level and as a step of `curate`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from beam_tok.config.declarations import Affects
from beam_tok.config.source import SourceConfig, with_names
from beam_tok.config.values import AnyCase, Section, Share, Text

# These settings of a source only choose or shape what is written.
_NOT_FOR_REFERENCES = ("filter", "sample", "sample_limit", "fim", "weight", "max_epochs", "to_split")


class Highest(Section):
    highest: Text
    """A column of numbers or dates. The duplicate with the highest value is kept.

    Numbers are compared exactly up to 31 digits. Dates may be typed, or text such as `2024-05-31T12:00:00+02:00` or
    `Fri, 31 May 2024 12:00:00 GMT`. Other text stops the run, or counts as missing with `on_bad_record: skip`.
    """


def _keep(given: Any) -> Any:
    if not (isinstance(given, Mapping | Highest) or given in ("first", "longest")):
        raise ValueError("it must be first, longest, or {highest: COLUMN}, such as {highest: date}")
    return given


def _word_or_section(given: Any) -> str:
    return "section" if isinstance(given, Mapping | Section) else "word"


Keep = Annotated[
    Annotated[Literal["first", "longest"], Tag("word")] | Annotated[Highest, Tag("section")],
    Discriminator(_word_or_section),
    BeforeValidator(_keep),
    AnyCase,
]
References = Annotated[tuple[SourceConfig, ...], BeforeValidator(lambda given: with_names(given, "against"))]


class DedupConfig(Section):
    method: Annotated[Literal["none", "exact", "near"], AnyCase] = "near"
    """`exact`, `near`, or `none` to turn dedup off. With `by`, the default is `exact`."""
    threshold: Annotated[Share, Field(ge=0.3)] | None = None
    """The Jaccard similarity at which two texts are near duplicates, from 0.3 to 1. Unset, it is 0.8.

    It is measured on word 5-grams. One changed word alters five of them, so short texts must be almost the same. A text
    of under five words matches only those with the same words in the same order.
    """
    within: Annotated[Literal["corpus", "source"], AnyCase] = "corpus"
    """`corpus` compares all sources. `source` compares each source only with itself."""
    per: Text | None = None
    """Compares only documents with the same value in this column.

    Documents without a value are compared with each other.
    """
    by: Text | None = None
    """A column to compare instead of the text, such as `url`.

    A document whose value is missing or blank is never a duplicate.
    """
    keep: Keep = "first"
    """Which duplicate to keep: `first`, `longest` or `{highest: COLUMN}`.

    If two are equal, the first is kept. A missing value is lower than any other.
    """
    count_into: Text | None = None
    """A new column for the size of each kept document's group, including itself."""
    # These are planned and compared as sources are, and not as a part of the step's settings.
    against: Annotated[References, Affects.NOTHING] = ()
    """Other sources or outputs to compare with. They are read, and never written.

    A duplicate of one of their documents is dropped, whatever `keep` says. An output's shards can be compared only if
    they decode to the original texts, which rules out conversations, pairs, FIM and truncated documents. With `by`, any
    shards will do.
    """

    @model_validator(mode="before")
    @classmethod
    def _exact_by_a_column(cls, given: Any) -> Any:
        """Make exact the default with `by`, since URLs that differ in one word are different pages."""
        if isinstance(given, Mapping) and given.get("by") and not (given.get("method") or given.get("threshold")):
            return {**given, "method": "exact"}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.threshold and self.method != "near":
            raise ValueError("a threshold belongs to method: near; set that, or remove the threshold")
        if self.against and self.within == "source":
            raise ValueError(
                "within: source compares each source only with itself, so it can't go with against; "
                "give each source a dedup with against in a curate of its own"
            )
        if self.count_into and self.count_into in (self.per, self.by, self.highest):
            raise ValueError(f'count_into names a new column, but dedup reads "{self.count_into}"; give another name')
        for source in self.against:
            if not (source.path or source.dataset):
                raise ValueError(f'"{source.name}" in against has no path or dataset; give it one')
            if unused := [key for key in _NOT_FOR_REFERENCES if getattr(source, key) is not None]:
                raise ValueError(
                    f'"{source.name}" in against is compared whole and never written, so {unused[0]} has no effect '
                    "there; remove it. To read only a part, set subset, split, data_files, exclude or limit"
                )
        return self

    @property
    def similarity(self) -> float:
        return self.threshold or 0.8

    @property
    def highest(self) -> str | None:
        """The column whose highest value is kept, if there is one."""
        return self.keep.highest if isinstance(self.keep, Highest) else None

    def compares_with(self, source: str) -> bool:
        return any(reference.name == source for reference in self.against)


Dedup = Annotated[
    Annotated[Literal["none", "exact", "near"], AnyCase, Tag("word")] | Annotated[DedupConfig, Tag("section")],
    Discriminator(_word_or_section),
]
