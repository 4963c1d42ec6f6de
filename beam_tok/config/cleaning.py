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
    line_ends: bool = False
    control_characters: bool = False
    max_whitespace: Annotated[Length, Field(le=999)] | None = None
    collapse_whitespace: bool = False
    strip: bool = False


class CustomFilter(Section):
    path: Text
    args: dict[str, JsonValue] = Field(default_factory=dict)
    unwatched: Annotated[Words, Affects.NOTHING] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class FilterConfig(Section):
    min_chars: Annotated[Whole, Field(ge=0, le=2**31 - 1)] | None = None
    max_chars: Count | None = None
    languages: Words = ()
    language_threshold: Share = 0.8
    where: Conditions = ()
    custom: Annotated[tuple[CustomFilter, ...], OneOrMany] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise ValueError(f"min_chars ({self.min_chars}) is above max_chars ({self.max_chars}); swap them")
        return self
