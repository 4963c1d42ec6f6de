"""The settings of `normalize` and `filter`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from beam_tok.config.declarations import Affects
from beam_tok.config.values import (
    AnyCase,
    Conditions,
    Count,
    Length,
    OneOrMany,
    Section,
    Share,
    Text,
    Whole,
    Words,
)


class NormalizeConfig(Section):
    unicode: Annotated[Literal["none", "nfc", "nfkc"], AnyCase] = "none"
    """The Unicode normal form: `none`, `nfc` or `nfkc`.

    It follows Python's Unicode tables, so use one version of Python on all workers.
    """
    line_ends: bool = False
    """Turns CRLF and CR into LF."""
    control_characters: bool = False
    """Removes control characters other than tab, LF and CR."""
    max_whitespace: Annotated[Length, Field(le=999)] | None = None
    """Shortens longer runs of whitespace to this length."""
    collapse_whitespace: bool = False
    """Turns each run of whitespace, including line ends, into one space."""
    strip: bool = False
    """Removes whitespace at both ends of the text."""


class CustomFilter(Section):
    path: Text
    """The dotted path of your function or class."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its keyword arguments."""
    unwatched: Annotated[Words, Affects.NOTHING] = ()
    """The arguments that name files, such as logs, whose changes should not stop a run from resuming."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class FilterConfig(Section):
    min_chars: Annotated[Whole, Field(ge=0, le=2**31 - 1)] | None = None
    """Drops documents with fewer characters."""
    max_chars: Count | None = None
    """Drops documents with more characters."""
    languages: Words = ()
    """The languages to keep, as codes or names. Needs the `language` extra.

    Code and very short texts have no language, and are dropped. The filter adds no column; the `language` step does.
    """
    language_threshold: Share = 0.8
    """The share of a document that must be in those languages."""
    where: Conditions = ()
    """Conditions that a document must meet, such as `score >= 3`."""
    custom: Annotated[tuple[CustomFilter, ...], OneOrMany] = ()
    """Filters of your own. Each is a dotted path, or a path with arguments."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise ValueError(f"min_chars ({self.min_chars}) is above max_chars ({self.max_chars}); swap them")
        return self
