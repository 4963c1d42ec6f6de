"""A source's settings."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_serializer, field_validator, model_validator

from beam_tok.config.chat import ChatConfig, check_parts
from beam_tok.config.cleaning import FilterConfig, NormalizeConfig
from beam_tok.config.layout import check_layout
from beam_tok.config.section import Section
from beam_tok.config.tokenizer import FimConfig
from beam_tok.config.values import (
    AnyCase,
    Count,
    Delimiter,
    Encoding,
    Escape,
    Positive,
    Share,
    Size,
    Steps,
    Text,
    Texts,
    Words,
)

StorageOptions = dict[str, dict[str, JsonValue]]
BlockSize = Annotated[Size, Field(le=16 * 10**9)]
Epochs = Annotated[Positive, Field(le=10_000)]
ColumnType = Annotated[Literal["string", "int", "float", "bool"], AnyCase]
FormatName = Annotated[
    Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "warc", "wet", "html"], AnyCase
]

_SOURCE_NAME = re.compile(r"[^\W_][\w.+-]{0,79}")
_SURELY_A_SUFFIX = re.compile(r"[*.].*|([a-z\d+]{1,5}|parquet|ndjson|feather)(\.(gz|gzip|zst|zstd|bz2|xz))?")


class SourceConfig(Section):
    name: Text
    path: Texts = ()
    path_list: Text | None = None
    dataset: Text | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    data_files: Texts | dict[str, Texts] | None = None
    extensions: Words = ()
    exclude: Texts = ()
    gitignore: bool = False
    format: FormatName | None = None
    compression: Annotated[Literal["auto", "none", "gzip", "zstd", "bz2", "xz"], AnyCase] = "auto"
    encoding: Encoding = "utf-8"
    document: Annotated[Literal["file", "line", "paragraph"], AnyCase] = "file"
    separator: str | None = None
    records: Texts = ()
    delimiter: Delimiter | None = None
    quotes: bool = True
    escape: Escape | None = None
    text_field: Annotated[Texts, Field(min_length=1)] = ("text",)
    text_separator: str = "\n\n"
    template: str | None = None
    chat: ChatConfig | None = None
    prompt: str | None = None
    completion: str | None = None
    fim: FimConfig | None = None
    extract: Annotated[Literal["resiliparse", "trafilatura", "none"], AnyCase] | None = None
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

    @field_serializer("encoding")
    def _only_if_given(self, encoding: str) -> str | None:
        """An HTML file is read differently once UTF-8 is given, so a rerun must see that as a change."""
        return encoding if "encoding" in self.model_fields_set else None

    @field_validator("extensions")
    @classmethod
    def _with_dots(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        """An entry that stays without a dot, such as Makefile, is a whole name as well as a suffix."""
        dotted = {f".{each.lower().lstrip('*.')}" if _SURELY_A_SUFFIX.fullmatch(each) else each for each in extensions}
        return tuple(sorted(dotted))

    @field_validator("chat", "fim", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @property
    def has_parts(self) -> bool:
        """Whether its documents are conversations, or prompts with completions. Their loss is masked."""
        return self.chat is not None or self.prompt is not None

    @property
    def has_segments(self) -> bool:
        """Whether its documents are tokenized as more than one plain text."""
        return self.has_parts or self.fim is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path and self.dataset:
            raise ValueError("it has both path and dataset; keep one, or use data_files to pick a dataset's files")
        if not self.dataset and (self.revision or self.data_files):
            raise ValueError("revision and data_files belong to a Hub dataset; set dataset, or use path alone")
        if self.path_list and len(self.path) != 1:
            raise ValueError("path_list needs one path: the folder or address that the list's lines start from")
        if self.gitignore and (self.dataset or self.path_list):
            raise ValueError("gitignore applies to folders, not to a dataset or a path_list; use exclude")
        if self.weight and self.to_split == "validation":
            raise ValueError("a weight is a share of the train split; remove weight or to_split")
        check_layout(self)
        check_parts(self)
        if unknown := set(self.column_types) - set(self.keep_columns):
            raise ValueError(f'column_types names "{min(unknown)}"; add it to keep_columns')
        return self
