"""The tokenizer's settings."""

import datetime
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from beam_tok.config.declarations import IS_PATH, Affects, Compared
from beam_tok.config.values import (
    AnyCase,
    Count,
    Length,
    Section,
    Share,
    Size,
    Text,
    Texts,
)

Token = Annotated[int, Field(strict=True, ge=0)] | Text  # its id, or its text


def _unlisted(token: Any) -> Any:
    """Return a token such as [SEP] as text, since YAML reads it as a list unless it is in quotes."""
    return f"[{token[0]}]" if isinstance(token, list) and len(token) == 1 else token


class TrainConfig(Section):
    vocab_size: Annotated[Count, Field(le=10**7)] = 32_000
    model_type: Annotated[Literal["unigram", "bpe"], AnyCase] = "unigram"
    character_coverage: Annotated[Share, Field(ge=0.98)] = 0.9995
    sample_size: Annotated[Size, Field(le=10**9)] = 32 * 10**6
    sample_limit: Count | None = None
    strict: bool = False


class FimConfig(Section):
    rate: Share = 0.5
    spm_rate: Share = 0.5
    prefix: Text | None = None
    suffix: Text | None = None
    middle: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        markers = {self.prefix, self.suffix, self.middle}
        if markers != {None} and len(markers - {None}) != 3:
            raise ValueError("set prefix, suffix and middle to three different tokens, or set none of them")
        return self


class TokenizerConfig(Section):
    path: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT, IS_PATH] = None
    revision: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT] = None
    train: Annotated[TrainConfig | None, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = None
    bos: Annotated[Token, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = "auto"
    eos: Annotated[Token, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = "auto"
    pad: Annotated[Token, Affects.LAYOUT] = "auto"
    special_tokens: Annotated[Literal["text", "parse"], AnyCase, Affects.TOKENS] = "text"
    add_tokens: Annotated[Texts, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = ()
    chat_template: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT, IS_PATH] = None
    chat_date: Annotated[datetime.date, Affects.TOKENS, Compared.BY_RESULT] = datetime.date(2024, 7, 26)
    max_tokens: Annotated[Length | None, Affects.LAYOUT] = None
    overflow: Annotated[Literal["truncate", "drop", "split"], AnyCase, Affects.LAYOUT] = "truncate"
    engine: Annotated[Literal["auto", "reference"], AnyCase, Affects.NOTHING] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | os.PathLike) else given

    @field_validator("train", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @field_validator("bos", "eos", "pad", mode="before")
    @classmethod
    def _token(cls, given: Any) -> Any:
        given = _unlisted(given)
        return given.lower() if isinstance(given, str) and given.lower() in ("auto", "none") else given

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _tokens(cls, given: Any) -> Any:
        return [_unlisted(token) for token in given] if isinstance(given, list) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train and self.path and not self.path.lower().endswith(".model"):
            raise ValueError("with train, path says where the model is kept; end it in .model, or remove train")
        return self
