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
    """The size of the vocabulary."""
    model_type: Annotated[Literal["unigram", "bpe"], AnyCase] = "unigram"
    """The algorithm: `unigram` or `bpe`."""
    character_coverage: Annotated[Share, Field(ge=0.98)] = 0.9995
    """The share of the text whose characters get their own tokens."""
    sample_size: Annotated[Size, Field(le=10**9)] = 32 * 10**6
    """The amount of text to train on, up to 1 GB.

    The sources share it by their weights, or else by their sizes.
    """
    sample_limit: Count | None = None
    """The most documents to train on from each source."""
    strict: bool = False
    """Fails if the text can't give `vocab_size` tokens, instead of using the nearest size."""


class FimConfig(Section):
    rate: Share = 0.5
    """The share of the documents to rearrange."""
    spm_rate: Share = 0.5
    """The share of the rearranged documents whose suffix comes first."""
    prefix: Text | None = None
    """The token that marks this part of a document. Unset, the tokenizer's usual marker is used."""
    suffix: Text | None = None
    """The token that marks this part of a document. Unset, the tokenizer's usual marker is used."""
    middle: Text | None = None
    """The token that marks this part of a document. Unset, the tokenizer's usual marker is used."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        markers = {self.prefix, self.suffix, self.middle}
        if markers != {None} and len(markers - {None}) != 3:
            raise ValueError("set prefix, suffix and middle to three different tokens, or set none of them")
        return self


class TokenizerConfig(Section):
    path: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT, IS_PATH] = None
    """A Hub name, or the path or URL of a folder, a `tokenizer.json` or a SentencePiece `.model`."""
    revision: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT] = None
    """The branch, tag or commit on the Hub.

    `NAME@REVISION` in `path` does the same.
    """
    train: Annotated[TrainConfig | None, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = None
    """Trains a SentencePiece model on the corpus: `true`, or its settings.

    If `path` is set, it names the `.model` file in which the model is kept. If that file exists, it is used as it is.
    """
    bos: Annotated[Token, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = "auto"
    """The token before each document: `auto`, `none`, a token or an id.

    `auto` is whatever the tokenizer's template puts first, which may be nothing.
    """
    eos: Annotated[Token, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = "auto"
    """The token after each document: `auto`, `none`, a token or an id.

    `auto` is the end token of the tokenizer's template, or else the one that its files name.
    """
    pad: Annotated[Token, Affects.LAYOUT] = "auto"
    """The padding token: `auto`, `none`, a token or an id.

    `auto` is the tokenizer's own padding token, or else EOS.
    """
    special_tokens: Annotated[Literal["text", "parse"], AnyCase, Affects.TOKENS] = "text"
    """With `text`, a special token spelled out in a document stays text. With `parse`, it becomes that token."""
    add_tokens: Annotated[Texts, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = ()
    """Special tokens to add to the vocabulary."""
    chat_template: Annotated[Text | None, Affects.TOKENS, Compared.BY_RESULT, IS_PATH] = None
    """Replaces the tokenizer's chat template: a path, a URL, a template's name or Jinja text."""
    chat_date: Annotated[datetime.date, Affects.TOKENS, Compared.BY_RESULT] = datetime.date(2024, 7, 26)
    """The date to use if a chat template prints the current date."""
    max_tokens: Annotated[Length | None, Affects.LAYOUT] = None
    """The most tokens in a document, including BOS and EOS."""
    overflow: Annotated[Literal["truncate", "drop", "split"], AnyCase, Affects.LAYOUT] = "truncate"
    """What happens to a longer document: `truncate`, `drop` or `split`."""
    engine: Annotated[Literal["auto", "reference"], AnyCase, Affects.NOTHING] = "auto"
    """`auto` uses a faster library if one is installed and gives the same ids. `reference` never does."""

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
