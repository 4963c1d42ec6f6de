"""A source's settings, including its field templates, its file layout and its chat settings."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, field_serializer, field_validator, model_validator

from beam_tok.config.cleaning import FilterConfig, NormalizeConfig
from beam_tok.config.declarations import IS_PATH, Affects, Compared
from beam_tok.config.tokenizer import FimConfig
from beam_tok.config.values import (
    AnyCase,
    Count,
    Delimiter,
    Encoding,
    Escape,
    Positive,
    Section,
    Share,
    Size,
    Steps,
    Text,
    Texts,
    Words,
)

MAX_PAGE_SIZE = 20 * 10**6  # bytes of HTML; Common Crawl cuts its pages at about a quarter of that


_MARK = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_BRACES = "write a field as {name}, and a brace that is text as {{ or }}"


class Template(NamedTuple):
    literals: tuple[str, ...]  # before, between and after the fields
    fields: tuple[str, ...]  # in order, with repeats

    def fill(self, values: Mapping[str, str]) -> str:
        parts = [self.literals[0]]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            parts += values[field], literal
        return "".join(parts)

    def fill_without_gaps(self, values: Mapping[str, str]) -> str:
        """Fill in the template, leaving out each blank field with the white space that only sets it apart."""
        parts, literal = list[str](), self.literals[0]
        for field, after in zip(self.fields, self.literals[1:], strict=True):
            if values[field].strip():
                parts += literal, values[field]
                literal = after
            else:
                before, rest = literal.rstrip(), after.lstrip()
                gap = max(
                    literal[len(before) :], after.removesuffix(rest), key=lambda space: space.count("\n") + bool(space)
                )
                literal = before + gap * bool(parts or before) + rest
        ends_blank = self.fields and not values[self.fields[-1]].strip() and not self.literals[-1].strip()
        return "".join([*parts, literal.rstrip() if ends_blank else literal])


@functools.lru_cache(maxsize=256)
def parse_template(text: str) -> Template:
    """Split a template into texts and fields, or raise ValueError. Everything between two braces is a field's name."""
    literals, fields, at = [""], [], 0
    for mark in _MARK.finditer(text):
        literals[-1] += text[at : mark.start()]
        at = mark.end()
        if mark[0] in ("{{", "}}"):
            literals[-1] += mark[0][0]
        elif name := (mark[1] or "").strip():
            fields.append(name)
            literals.append("")
        else:
            raise ValueError(f'"{mark[0]}" at character {mark.start() + 1} names no field; {_BRACES}')
    literals[-1] += text[at:]
    return Template(tuple(literals), tuple(fields))


LONGEST_SEPARATOR = 1000  # characters
FORMATS_FOR = {"separator": ("text",), "records": ("json", "jsonl"), "escape": ("csv", "tsv")}


def check_layout(source: "SourceConfig") -> None:
    if source.separator is not None and source.document != "file":
        raise ValueError("separator and document both say where a document ends; keep one")
    if source.separator is not None and not 0 < len(source.separator) <= LONGEST_SEPARATOR:
        raise ValueError(f'separator must have 1 to {LONGEST_SEPARATOR:,} characters, such as "<|endoftext|>"')
    if source.escape is not None and source.escape in (source.delimiter or ",;\t|"):
        raise ValueError("escape can't be a delimiter; give the character that stands before a quote, such as '\\'")
    if source.template is not None:
        if source.text_field != ("text",):
            raise ValueError("template and text_field both say what the text is; keep one")
        if not parse_template(source.template).fields:
            raise ValueError('template names no field; write each in single braces, as in "Q: {question}"')


# What a conversation may hold beside the texts of the user and the assistant. `omit` chooses among these.
KINDS = ("system", "tools", "tool_calls", "text_beside_calls", "tool_results", "reasoning", "variables")
TEMPLATE_ROLES = ("system", "user", "assistant")


class ChatConfig(Section):
    field: Text = "messages"
    """The field that holds the messages.

    ShareGPT calls it `conversations`. Records that have only `prompt` and `completion` don't need it.
    """
    system_field: str = "system"
    """The field that holds a separate system prompt. `""` reads none."""
    system: str | None = None
    """A template that builds this role's message from the record's fields, such as `"{input}"`."""
    user: str | None = None
    """A template that builds this role's message from the record's fields, such as `"{input}"`."""
    assistant: str | None = None
    """A template that builds this role's message from the record's fields, such as `"{input}"`."""
    loss: Annotated[Literal["assistant", "last", "all"], AnyCase] = "assistant"
    """What is trained on: every `assistant` turn, only the `last`, or `all` tokens."""
    variables: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`.

    A record's `chat_template_kwargs` override them.
    """
    omit: Words = ()
    """Parts to remove from every conversation: `system`, `tools`, `tool_calls`, `text_beside_calls`, `tool_results`,
    `reasoning` or `variables`.
    """

    @field_validator("variables")
    @classmethod
    def _are_not_reserved(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(variables.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"{taken[0]} is set for each conversation; remove it")
        return variables

    @field_validator("omit")
    @classmethod
    def _are_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise ValueError(f'"{unknown[0]}" can\'t be left out; choose among {", ".join(KINDS)}')
        return tuple(kind for kind in KINDS if kind in kinds)

    @field_validator(*TEMPLATE_ROLES, mode="before")
    @classmethod
    def _is_a_template(cls, given: Any) -> Any:
        if isinstance(given, Mapping):  # YAML reads {answer} as a mapping
            raise ValueError('put the template in quotes, as in "{answer}"')
        if isinstance(given, str):
            parse_template(given)
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.system is not None and self.system_field not in ("system", ""):
            raise ValueError("system and system_field both say what the system prompt is; keep one")
        if self.user is None and self.assistant is None:
            return self
        if not (self.user and self.assistant):
            raise ValueError('user and assistant go together, as in user: "{question}", assistant: "{answer}"')
        if self.field != "messages":
            raise ValueError("field and user both say what the messages are; keep one")
        if not parse_template(self.user).fields + parse_template(self.assistant).fields:
            raise ValueError('user and assistant name no field; write each in single braces, as in "{question}"')
        return self

    @property
    def templates(self) -> dict[str, Template]:
        """The templates that make messages of a record's fields, by role."""
        return {role: parse_template(text) for role in TEMPLATE_ROLES if (text := getattr(self, role)) is not None}


def check_parts(source: "SourceConfig") -> None:
    if (source.prompt is None) != (source.completion is None):
        raise ValueError('prompt and completion go together, as in prompt: "Q: {question}", completion: " {answer}"')
    if source.prompt is not None and source.completion is not None:
        if not parse_template(source.prompt).fields + parse_template(source.completion).fields:
            raise ValueError('prompt and completion name no field; write each in single braces, as in "Q: {question}"')
        if not source.completion:
            raise ValueError('completion is empty; give the text to learn, as in " {answer}"')
    if not source.has_parts:
        return
    own = "chat" if source.chat else "prompt"
    others = {
        "prompt": source.chat and source.prompt is not None,
        "template": source.template is not None,
        "text_field": source.text_field != ("text",),
        "extract": source.extract not in (None, "none"),
    }
    if other := next((setting for setting, is_set in others.items() if is_set), None):
        raise ValueError(f"{own} and {other} both say what the text is; keep one")
    if source.fim:
        raise ValueError(f"fim rearranges plain text, so it can't go with {own}; keep one")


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
    name: Annotated[Text, Affects.READING]
    """The source's name in shard names and counts. Unset, it is `data`, numbered if there are several.

    It has up to 80 letters, digits and `. _ + -`.
    """
    path: Annotated[Texts, Affects.READING, Compared.BY_RESULT, IS_PATH] = ()
    """A file, folder, glob, URL or finished output, or a list of them."""
    path_list: Annotated[Text | None, Affects.READING, Compared.BY_RESULT, IS_PATH] = None
    """A file that lists the files to read, one on each line, relative to `path`."""
    dataset: Annotated[Text | None, Affects.READING, Compared.BY_RESULT_IN_CACHE, IS_PATH] = None
    """A dataset on the Hugging Face Hub. Use it instead of `path`."""
    subset: Annotated[Text | None, Affects.READING] = None
    """The dataset's subset, or one source of a finished output."""
    split: Annotated[Text | None, Affects.READING, Compared.BY_RESULT_IN_CACHE] = None
    """The split of a dataset or of a finished output."""
    revision: Annotated[Text | None, Affects.READING, Compared.BY_RESULT_IN_CACHE] = None
    """The dataset's branch, tag or commit.

    Unset, it is `main`.
    """
    data_files: Annotated[Texts | dict[str, Texts] | None, Affects.READING, Compared.BY_RESULT, IS_PATH] = None
    """Globs in the dataset's repository, or a map from splits to globs."""
    extensions: Annotated[Words, Affects.READING, Compared.BY_RESULT] = ()
    """Reads only files with these suffixes or names. Unset, a folder's main format is read."""
    exclude: Annotated[Texts, Affects.READING, Compared.BY_RESULT, IS_PATH] = ()
    """Globs of files to skip, written as in `.gitignore`."""
    gitignore: Annotated[bool, Affects.READING, Compared.BY_RESULT] = False
    """Skips the files that Git would ignore."""
    format: Annotated[FormatName | None, Affects.READING] = None
    """`jsonl`, `json`, `parquet`, `arrow`, `csv`, `tsv`, `text`, `warc`, `wet` or `html`. Unset, the file's name
    decides.
    """
    compression: Annotated[Literal["auto", "none", "gzip", "zstd", "bz2", "xz"], AnyCase, Affects.READING] = "auto"
    """`none`, `gzip`, `zstd`, `bz2` or `xz`. With `auto`, the file's name decides."""
    encoding: Annotated[Encoding, Affects.READING] = "utf-8"
    """The text encoding, such as `utf-16`.

    If it is not set, an HTML file may declare its own.
    """
    document: Annotated[Literal["file", "line", "paragraph"], AnyCase, Affects.READING] = "file"
    """What makes one document in plain text: a `file`, `line` or `paragraph`. Hub datasets default to `line`.

    A Hub dataset's card may set another default.
    """
    separator: Annotated[str | None, Affects.READING] = None
    """The string between documents in plain text."""
    records: Annotated[Texts, Affects.READING] = ()
    """The path to the records inside a JSON file, such as `data`.

    Use dots for deeper levels, as in `data.paragraphs`, or "." for the table that pandas writes by default. It may be a
    list of paths.
    """
    delimiter: Annotated[Delimiter | None, Affects.READING] = None
    """The CSV delimiter: one character, or `tab`. Unset, the header decides."""
    quotes: Annotated[bool, Affects.READING] = True
    """With `false`, `"` is an ordinary character in CSV."""
    escape: Annotated[Escape | None, Affects.READING] = None
    """The character that escapes a quote in CSV, or `backslash`."""
    text_field: Annotated[Texts, Field(min_length=1), Affects.READING] = ("text",)
    """The field that holds the text, such as `meta.body`, or a list of fields to join."""
    text_separator: Annotated[str, Affects.READING] = "\n\n"
    """The string between joined fields or list items."""
    template: Annotated[str | None, Affects.READING] = None
    """Builds the text from fields, such as `"Q: {question}"`.

    Use it instead of `text_field`.
    """
    chat: Annotated[ChatConfig | None, Affects.READING] = None
    """Reads the records as conversations: `true`, or its settings."""
    prompt: Annotated[str | None, Affects.READING] = None
    """A template for the prompt of a prompt-completion pair, which is not trained on."""
    completion: Annotated[str | None, Affects.READING] = None
    """A template for the completion, which is trained on."""
    fim: Annotated[FimConfig | None, Affects.TOKENS] = None
    """Rearranges documents for fill-in-the-middle training: `true`, or its settings."""
    extract: Annotated[Annotated[Literal["resiliparse", "trafilatura", "none"], AnyCase] | None, Affects.READING] = None
    """Extracts the main text from HTML: `resiliparse`, `trafilatura` or `none`. WARC and HTML files default to
    `resiliparse`.
    """
    id_field: Annotated[Text | None, Affects.READING] = None
    """The field that holds the id. Unset, it is `id` if the record has one."""
    keep_columns: Annotated[Texts, Affects.READING | Affects.LAYOUT] = ()
    """The fields to carry into the output. Crawls keep `url` by default.

    A finished output keeps all its columns by default.
    """
    column_types: Annotated[dict[str, ColumnType], Affects.READING | Affects.LAYOUT] = Field(default_factory=dict)
    """The types of kept columns: `string`, `int`, `float` or `bool`."""
    limit: Annotated[Count | None, Affects.READING] = None
    """Reads only this many records from the start, before any filter.

    Files are read in sorted order.
    """
    sample: Annotated[Annotated[Share, Field(gt=0)] | None, Affects.CURATION, Compared.BY_RESULT] = None
    """Keeps this share of the documents, drawn at random."""
    sample_limit: Annotated[Count | None, Affects.TOKENS, Compared.BY_RESULT_IN_CACHE] = None
    """Replaces `tokenizer.train.sample_limit` for this source."""
    weight: Annotated[Positive | None, Affects.LAYOUT] = None
    """The source's relative share of the train tokens.

    Weights need not add up to 1. If one train source has a weight, all must have one.
    """
    max_epochs: Annotated[Epochs | None, Affects.LAYOUT] = None
    """Replaces `mix.max_epochs` for this source."""
    to_split: Annotated[Annotated[Literal["train", "validation"], AnyCase] | None, Affects.LAYOUT] = None
    """Sends the whole source to `train` or `validation`."""
    normalize: Annotated[NormalizeConfig | None, Affects.CURATION, Compared.BY_RESULT] = None
    """Replaces the whole top-level `normalize` for this source."""
    filter: Annotated[FilterConfig | None, Affects.CURATION, Compared.BY_RESULT] = None
    """Overrides the top-level `filter` for this source, key by key."""
    curate: Annotated[Steps | None, Affects.CURATION, Compared.BY_RESULT] = None
    """Replaces the whole top-level `curate` for this source.

    With `[]`, the source has no steps.
    """
    block_size: Annotated[BlockSize | None, Affects.READING | Affects.LAYOUT, Compared.BY_RESULT_IN_CACHE] = None
    """Replaces the top-level `block_size` for this source."""
    memory: Annotated[Size | None, Affects.NOTHING] = None
    """The memory that Dataflow's workers need for this source.

    It is a resource hint, and has no effect if a machine type is given.
    """
    storage_options: Annotated[StorageOptions, Affects.READING, Compared.BY_RESULT] = Field(
        default_factory=dict, repr=False
    )
    """Overrides the top-level options for this source, protocol by protocol."""

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if not _SOURCE_NAME.fullmatch(name):
            raise ValueError("shards are named after it, so use no spaces: up to 80 letters, digits and inner . _ + -")
        return name

    @field_serializer("encoding")
    def _only_if_given(self, encoding: str) -> str | None:
        """Dump an unset encoding as None. An HTML file is read differently once UTF-8 is given, so that is a change."""
        return encoding if "encoding" in self.model_fields_set else None

    @field_validator("extensions")
    @classmethod
    def _with_dots(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        """Give each clear suffix its dot. An entry without one, such as Makefile, also matches a whole name."""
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
    def templates(self) -> dict[str, str]:
        """The templates that its records' fields fill, by their settings."""
        own = {setting: getattr(self, setting) for setting in ("template", "prompt", "completion")}
        own |= {f"chat.{role}": getattr(self.chat, role) for role in TEMPLATE_ROLES if self.chat}
        return {setting: text for setting, text in own.items() if text is not None}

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


def default_name(index: int, sources: int, stem: str = "data") -> str:
    return stem if sources == 1 else f"{stem}_{index}"


def with_names(given: Any, stem: str = "data") -> Any:
    """Turn one source or a list of them, each a path or a section, into a list of sections that have names."""
    items = given if isinstance(given, list | tuple) else [given]
    sources = [{"path": item} if isinstance(item, str | os.PathLike) else item for item in items]
    return [
        {**source, "name": default_name(index, len(sources), stem)}
        if isinstance(source, Mapping) and source.get("name") is None
        else source
        for index, source in enumerate(sources)
    ]
