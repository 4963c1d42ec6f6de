"""Every setting, with its type, default and limits. docs/config.md says what each one does."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from beam_tok.config.values import (
    AnyCase,
    Condition,
    Conditions,
    Count,
    Delimiter,
    Encoding,
    Length,
    OneOrMany,
    Positive,
    Share,
    Size,
    Steps,
    Text,
    Texts,
    Whole,
    Words,
)
from beam_tok.errors import ConfigError
from beam_tok.storage import protocol_of

StorageOptions = dict[str, dict[str, JsonValue]]
BlockSize = Annotated[Size, Field(le=16 * 10**9)]
Epochs = Annotated[Positive, Field(le=10_000)]
ColumnType = Annotated[Literal["string", "int", "float", "bool"], AnyCase]
FormatName = Annotated[Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text"], AnyCase]

_SOURCE_NAME = re.compile(r"[^\W_][\w.+-]{0,79}")
_SWITCH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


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
    unwatched: Words = ()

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

    @property
    def conditions(self) -> list[Condition]:
        return [Condition.parse(text) for text in self.where]


class SourceConfig(Section):
    name: Text
    path: Texts = ()
    dataset: Text | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    data_files: Texts | dict[str, Texts] | None = None
    extensions: Words = ()
    exclude: Texts = ()
    format: FormatName | None = None
    compression: Annotated[Literal["auto", "none", "gzip", "zstd", "bz2", "xz"], AnyCase] = "auto"
    encoding: Encoding = "utf-8"
    document: Annotated[Literal["file", "line", "paragraph"], AnyCase] = "file"
    delimiter: Delimiter | None = None
    quotes: bool = True
    text_field: Annotated[Texts, Field(min_length=1)] = ("text",)
    text_separator: str = "\n\n"
    id_field: Text | None = None
    keep_columns: Texts = ()
    column_types: dict[str, ColumnType] = Field(default_factory=dict)
    limit: Count | None = None
    sample: Annotated[Share, Field(gt=0)] | None = None
    sample_limit: Count | None = None
    weight: Positive | None = None
    max_epochs: Epochs | None = None
    to_split: Annotated[Literal["train", "validation"], AnyCase] | None = None
    normalize: NormalizeConfig | None = None
    filter: FilterConfig | None = None
    curate: Steps | None = None
    block_size: BlockSize | None = None
    memory: Size | None = None
    storage_options: StorageOptions = Field(default_factory=dict, repr=False)

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if not _SOURCE_NAME.fullmatch(name):
            raise ValueError("shards are named after it, so use no spaces: up to 80 letters, digits and inner . _ + -")
        return name

    @field_validator("extensions")
    @classmethod
    def _with_dots(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({"." + extension.lower().lstrip("*.") for extension in extensions}))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path and self.dataset:
            raise ValueError("it has both path and dataset; keep one, or use data_files to pick a dataset's files")
        if not self.dataset and (self.revision or self.data_files):
            raise ValueError("revision and data_files belong to a Hub dataset; set dataset, or use path alone")
        if self.weight and self.to_split == "validation":
            raise ValueError("a weight is a share of the train split; remove weight or to_split")
        if unknown := set(self.column_types) - set(self.keep_columns):
            raise ValueError(f'column_types names "{min(unknown)}"; add it to keep_columns')
        return self


class TrainConfig(Section):
    vocab_size: Annotated[Count, Field(le=10**7)] = 32_000
    model_type: Annotated[Literal["unigram", "bpe"], AnyCase] = "unigram"
    character_coverage: Annotated[Share, Field(ge=0.98)] = 0.9995
    sample_size: Annotated[Size, Field(le=10**9)] = 32 * 10**6
    sample_limit: Count | None = None
    strict: bool = False


class TokenizerConfig(Section):
    path: Text | None = None
    revision: Text | None = None
    train: TrainConfig | None = None
    bos: Annotated[int, Field(strict=True, ge=0)] | Text = "auto"
    eos: Annotated[int, Field(strict=True, ge=0)] | Text = "auto"
    pad: Annotated[int, Field(strict=True, ge=0)] | Text = "auto"
    special_tokens: Annotated[Literal["text", "parse"], AnyCase] = "text"
    max_tokens: Length | None = None
    engine: Annotated[Literal["auto", "reference"], AnyCase] = "auto"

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
        if isinstance(given, list) and len(given) == 1:  # YAML reads a bare [SEP] as a list
            return f"[{given[0]}]"
        return given.lower() if isinstance(given, str) and given.lower() in ("auto", "none") else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train and self.path and not self.path.lower().endswith(".model"):
            raise ValueError("with train, path says where the model is kept; end it in .model, or remove train")
        return self


class DedupConfig(Section):
    method: Annotated[Literal["none", "exact", "near"], AnyCase] = "near"
    threshold: Annotated[Share, Field(ge=0.3)] | None = None
    within: Annotated[Literal["corpus", "source"], AnyCase] = "corpus"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.threshold and self.method != "near":
            raise ValueError("a threshold belongs to method: near; set that, or remove the threshold")
        return self

    @property
    def similarity(self) -> float:
        return self.threshold or 0.8


Dedup = Annotated[
    Annotated[Literal["none", "exact", "near"], AnyCase, Tag("word")] | Annotated[DedupConfig, Tag("section")],
    Discriminator(lambda given: "section" if isinstance(given, Mapping | DedupConfig) else "word"),
]


class MixConfig(Section):
    tokens: Count | None = None
    max_epochs: Epochs = 1.0


class ValidationConfig(Section):
    fraction: Annotated[Share, Field(lt=1)] | None = None
    tokens: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fraction and self.tokens:
            raise ValueError("it has both fraction and tokens; keep one")
        return self


class PackConfig(Section):
    strategy: Annotated[Literal["concat", "best_fit", "tight", "none"], AnyCase] = "concat"
    seq_len: Annotated[Length, Field(le=2**24)] = 2048
    tail: Annotated[Literal["pad", "keep", "drop"], AnyCase] = "pad"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tail == "drop" and self.strategy != "concat":
            raise ValueError(f"tail: drop works with strategy: concat only; with {self.strategy}, use pad or keep")
        return self

    @property
    def pads(self) -> bool:
        return self.tail == "pad" and self.strategy != "none"


class Config(Section):
    output: Text | None = None
    cache: Text | None = None
    seed: Annotated[Whole, Field(ge=0, le=2**63 - 1)] = 0
    block_size: BlockSize | None = None
    sources: tuple[SourceConfig, ...] = ()
    on_bad_record: Annotated[Literal["fail", "skip"], AnyCase] = "fail"
    max_bad_share: Share | None = None
    max_record_size: Annotated[Size, Field(le=2 * 10**9)] = 256 * 10**6
    normalize: NormalizeConfig = Field(default_factory=NormalizeConfig)
    filter: FilterConfig = Field(default_factory=FilterConfig)
    curate: Steps = ()
    dedup: Dedup = "none"
    save_documents: Annotated[Literal[False, True, "only"], AnyCase] = False
    save_dropped: bool = False
    tokenizer: TokenizerConfig = Field(default_factory=TokenizerConfig)
    mix: MixConfig | None = None
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    shuffle: bool = False
    pack: PackConfig = Field(default_factory=PackConfig)
    storage_options: StorageOptions = Field(default_factory=dict, repr=False)

    @field_validator("sources", mode="before")
    @classmethod
    def _with_names(cls, given: Any) -> Any:
        items = given if isinstance(given, list | tuple) else [given]
        sources = [{"path": item} if isinstance(item, str | os.PathLike) else item for item in items]
        return [
            {**source, "name": default_name(index, len(sources))}
            if isinstance(source, Mapping) and source.get("name") is None
            else source
            for index, source in enumerate(sources)
        ]

    @field_validator("save_documents", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return _SWITCH.get(given.lower(), given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [source.name.casefold() for source in self.sources]
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f'two sources are named "{repeated}"; give each a name of its own')
        unweighted = [source.name for source in self.sources if not source.weight and source.to_split != "validation"]
        if unweighted and any(source.weight for source in self.sources):
            raise ValueError(f'source "{unweighted[0]}" has no weight, though others do; give it one')
        return self

    def check_output(self) -> None:
        """A plan can do without an output, but a run can't."""
        if not self.output:
            raise ConfigError("No output is given. Add --output DIR, or output in the config.")
        for name, url in (("output", self.output), ("cache", self.cache or "")):
            if protocol_of(url) in ("https", "hf"):
                raise ConfigError(f"The {name} must be a folder or an object store, such as s3:// or gs://.")

    def source(self, name: str) -> SourceConfig:
        return next(source for source in self.sources if source.name == name)

    def filter_for(self, source: SourceConfig) -> FilterConfig:
        """The filter for all sources, with the keys that this source sets in their place."""
        own = source.filter or FilterConfig()
        return self.filter.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    def normalize_for(self, source: SourceConfig) -> NormalizeConfig:
        return self.normalize if source.normalize is None else source.normalize

    def curate_for(self, source: SourceConfig) -> Steps:
        return self.curate if source.curate is None else source.curate

    @property
    def curates(self) -> bool:
        return any(map(self.curate_for, self.sources))

    @property
    def tokenizes(self) -> bool:
        return self.save_documents != "only"

    @property
    def mixes(self) -> bool:
        return self.tokenizes and (self.mix is not None or any(source.weight for source in self.sources))

    @property
    def regroups(self) -> bool:
        return self.mixes or (self.tokenizes and self.shuffle)

    @property
    def counts_tokens_first(self) -> bool:
        return self.mixes or (self.tokenizes and self.validation.tokens is not None)

    @property
    def deduplication(self) -> DedupConfig | None:
        """`dedup` in its long form, if it is on."""
        settings = DedupConfig(method=self.dedup) if isinstance(self.dedup, str) else self.dedup
        return None if settings.method == "none" else settings

    @property
    def dedups_nearly(self) -> bool:
        return self.deduplication is not None and self.deduplication.method == "near"

    @property
    def surveys(self) -> bool:
        """Whether a decision rests on the sizes of all documents. New files would then change the old shards."""
        return self.counts_tokens_first or self.regroups

    @property
    def corpus_decisions(self) -> list[str]:
        """The settings in use that need a look at the whole corpus before any shard is written."""
        used = {
            "dedup": self.deduplication,
            "validation.tokens": self.tokenizes and self.validation.tokens,
            "mix": self.mixes,
            "shuffle": self.tokenizes and self.shuffle,
        }
        return [setting for setting, is_used in used.items() if is_used]


def default_name(index: int, sources: int) -> str:
    return "data" if sources == 1 else f"data_{index}"
