"""Reading sources that are tokenized in segments: conversations, prompts, and code for fill-in-the-middle."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from beam_tok.block import DROPPED, FILE, PARTS, PLACE, Block, File, Span, Unit
from beam_tok.config import SourceConfig
from beam_tok.config.source import ChatConfig, Template, parse_template
from beam_tok.errors import ConfigError, InputError
from beam_tok.output.folder import BAD_RECORDS
from beam_tok.output.receipts import OMITTED
from beam_tok.sources.builder import bad_record_line, file_place
from beam_tok.sources.fields import ABSENT, OPTIONAL_FIELDS, TextMaker, field_values, is_nan, lookup, missing
from beam_tok.sources.formats.base import BadLayout, BadRecord, Request
from beam_tok.sources.reader import Reader, bad_record_error
from beam_tok.sources.records import LocatedRecord
from beam_tok.sources.sampling import sample_files
from beam_tok.storage import Storage
from beam_tok.tokens.chat.coverage import without
from beam_tok.tokens.chat.messages import BadConversation, Conversation, parse_conversation
from beam_tok.tokens.chat.texts import Pair, joined_texts, parts_in

TOOLS, _FUNCTIONS, VARIABLES = "tools", "functions", "chat_template_kwargs"
_PROMPT, COMPLETION, _DOCUMENTS = "prompt", "completion", "documents"
_MESSAGES = re.compile(r'\s*\[\s*\{.*"(role|from)"\s*:', re.DOTALL)
_SAMPLE_SIZE = 10_000  # bytes
_FILE = TypeAdapter(File, config={"defer_build": True})


class _Row(dict[str, Any]):
    """A record from Parquet or Arrow. Its nested objects have a null for every key that only other rows have."""


def _other_field(record: Mapping[str, Any], field: str) -> Any:
    return None if not field or is_nan(value := record.get(field)) else value


def _stored_messages(chat: ChatConfig, record: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return a record's messages, and those of its prompt if it keeps them apart."""
    other_field = functools.partial(_other_field, record)
    messages, prompt = lookup(record, chat.field), None
    is_pair = chat.field in (_PROMPT, COMPLETION) or (chat.field == "messages" and messages in (ABSENT, None))
    if is_pair and (completion := other_field(COMPLETION)) and other_field(_PROMPT):
        messages, prompt = _as_messages(completion, "assistant"), _as_messages(other_field(_PROMPT), "user")
    elif other_field(COMPLETION) and _ends_with_question(messages):
        messages, prompt = _as_messages(other_field(COMPLETION), "assistant"), messages
    if messages is ABSENT:
        raise missing(record, chat.field, "chat.field")
    return messages, prompt


def _filled_message(role: str, template: Template, source: SourceConfig, record: Mapping[str, Any]) -> str:
    """Return a message's text. A question or an answer whose fields are all blank is "", whatever its template adds."""
    setting = f"chat.{role}"
    values = field_values(template, setting, source, record)
    if role == "system" or not values or any(map(str.strip, values.values())):
        return template.fill_without_gaps(values)
    needed = [field for field in values if field not in OPTIONAL_FIELDS] or values
    if absent := next((field for field in needed if lookup(record, field) is ABSENT), None):
        raise missing(record, absent, setting)
    return ""


def _conversation_maker(source: SourceConfig, chat: ChatConfig) -> TextMaker:
    """Return a function that gives a record's conversation as JSON, or raises BadRecord."""
    templates, field, others = chat.templates, chat.field, set(_other_fields(chat))

    def as_json(record: Mapping[str, Any]) -> bytes:
        try:
            if not templates and others.isdisjoint(record) and (messages := record.get(field)) is not None:
                return parse_conversation(messages, from_structs=type(record) is _Row).to_json()
            return _conversation(source, chat, templates, record).to_json()
        except BadConversation as bad:
            raise BadRecord(bad.reason, f"holds no sound conversation: {bad.args[0]}. Repair it.") from None

    return as_json


def _conversation(
    source: SourceConfig, chat: ChatConfig, templates: Mapping[str, Template], record: Mapping[str, Any]
) -> Conversation:
    other_field = functools.partial(_other_field, record)
    texts = {role: _filled_message(role, template, source, record) for role, template in templates.items()}
    system = texts.pop("system", None) or next(filter(None, map(other_field, _system_fields(chat))), None)
    if not all(texts.values()):
        return Conversation([])  # it is dropped as empty, like a pair with a blank completion
    filled = [{"role": role, "content": text} for role, text in texts.items()]
    messages, prompt = (filled, None) if filled else _stored_messages(chat, record)
    return parse_conversation(
        messages,
        other_field(TOOLS),
        system,
        prompt=prompt,
        functions=other_field(_FUNCTIONS),
        variables=other_field(VARIABLES),
        documents=documents if _are_passages(documents := other_field(_DOCUMENTS)) else None,
        from_structs=type(record) is _Row,
    )


def _other_fields(chat: ChatConfig) -> list[str]:
    """Return the fields beside the messages that a conversation may be made from."""
    pair = (_PROMPT, COMPLETION) if chat.field in (_PROMPT, COMPLETION, "messages") else (COMPLETION,)
    return list(filter(None, (TOOLS, _FUNCTIONS, VARIABLES, _DOCUMENTS, *_system_fields(chat), *pair)))


def _system_fields(chat: ChatConfig) -> tuple[str, ...]:
    if chat.system is not None:
        return ()
    return ("system", "system_prompt") if chat.system_field == "system" else (chat.system_field,)


def _ends_with_question(messages: Any) -> bool:
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and (last.get("role") or last.get("from")) in ("user", "human", "tool")


def _are_passages(given: Any) -> bool:
    """Tell whether a field `documents` holds objects, as `transformers` takes them, and not a count or ids."""
    if isinstance(given, str):
        return given.replace(" ", "").startswith("[{")
    return isinstance(given, list) and bool(given) and isinstance(given[0], dict)


def _as_messages(given: Any, role: str) -> Any:
    """Convert a prompt or a completion to messages. It may be a list of them, the JSON of a list, or plain text."""
    return [{"role": role, "content": given}] if isinstance(given, str) and not _MESSAGES.match(given) else given


def _with_omissions(block: Block, kinds: Collection[str]) -> Block:
    """Apply `chat.omit` before curation, so that steps and dedup see only what gets tokenized."""
    counts: Counter[str] = Counter()
    conversations = (each for each in parts_in(block.array("text")) if isinstance(each, Conversation))
    kept = pa.array([without(each, kinds, counts).to_json() for each in conversations], pa.large_string())
    return block.with_column("text", kept).counted(**{OMITTED + kind: number for kind, number in counts.items()})


def _prompt_and_completion(source: SourceConfig, record: Mapping[str, Any]) -> bytes:
    """Return the values for the record's prompt and completion as JSON, or raise BadRecord."""
    try:
        prompt = field_values(parse_template(source.prompt or ""), "prompt", source, record)
        completion = field_values(parse_template(source.completion or ""), "completion", source, record)
    except BadRecord:
        if isinstance(lookup(record, f"{COMPLETION}.0.role"), str):
            problem = f'holds messages in "{COMPLETION}". Set chat: true in place of prompt and completion.'
            raise BadLayout("wrong_type", problem) from None
        raise
    try:
        return Pair(prompt | completion, list(completion)).to_json()
    except TypeError:
        raise BadRecord("invalid_utf8", "holds a lone surrogate, which is no character. Remove it.") from None


@dataclass(frozen=True)
class SegmentReader(Reader):
    """A reader whose documents may still turn out to be bad when they are tokenized.

    Each document therefore names its file in the column `FILE`, for the error message.
    """

    def text_maker(self) -> TextMaker:
        """Use the JSON of a conversation or a prompt as its text while the block is built.

        All its content then counts towards the block's size, and towards the hash that stands in for a missing id.
        """
        if self.source.chat:
            return _conversation_maker(self.source, self.source.chat)
        return functools.partial(_prompt_and_completion, self.source) if self.source.has_parts else super().text_maker()

    def request(self, span: Span, warn: Callable[[str], None] | None = None) -> Request:
        request = super().request(span, warn)
        if (chat := self.source.chat) is None:
            return request
        return replace(request, wanted=(*request.wanted, *_other_fields(chat)))

    def blocks_of(self, records: Iterable[Any], unit: Unit) -> Iterator[Block]:
        files: list[File] = []

        def tracking_files() -> Iterator[LocatedRecord]:
            for file, position, record in records:
                if not files or file is not files[-1]:
                    files.append(file)
                is_row = file.format in ("parquet", "arrow") and not isinstance(record, BadRecord)
                yield file, position, _Row(record) if is_row else record

        for block in super().blocks_of(tracking_files(), unit):
            block = block.with_column(FILE, _files_of(block, files))
            del files[:-2]  # the next block's first record has been read already
            if self.source.chat and self.source.chat.omit:
                block = _with_omissions(block, self.source.chat.omit)
            if self.source.has_parts:
                as_json = block.array("text")
                block = block.with_column(PARTS, as_json).with_column("text", joined_texts(as_json))
            yield block


def with_chat_field(source: SourceConfig, files: list[File], storage: Storage, max_record_size: int) -> SourceConfig:
    """Return the source with `chat.field` set to `completion`, if it names no field and its records need that."""
    if source.chat is None or source.chat.user or "field" in source.chat.model_fields_set:
        return source
    for field in (source.chat.field, COMPLETION):
        chosen = source.model_copy(update={"chat": source.chat.model_copy(update={"field": field})})
        needed = dict.fromkeys((_PROMPT, field) if field == COMPLETION else (field,), "chat.field")
        with contextlib.suppress(ConfigError, InputError):  # the launcher samples again, and reports the error then
            sample_files(
                files,
                SegmentReader(chosen, storage, (), 0, max_record_size, skips_bad_records=True),
                needed,
                _SAMPLE_SIZE,
            )
            return source if field == source.chat.field else chosen
    return source


def reader_class(source: SourceConfig) -> type[Reader]:
    return SegmentReader if source.has_segments else Reader


def _files_of(block: Block, files: list[File]) -> pa.Array:
    """Return the column `FILE`, which holds the JSON of each document's file."""
    by_place = dict(sorted((file_place(block.key.source, file), file) for file in files))
    numbers = np.searchsorted(np.array(list(by_place), np.uint64), block.values(PLACE), side="right") - 1
    described = pa.array([_FILE.dump_json(file) for file in by_place.values()], pa.large_binary())
    return pa.DictionaryArray.from_arrays(numbers.astype(np.int32), described)


def without_bad_records(block: Block, found: Mapping[int, BadRecord], reader: Reader) -> Block:
    """Handle rows that turned out to be bad as the reader would: raise an error, or drop, count and list them."""
    if not found:
        return block
    if FILE not in block.table.column_names:  # a user's step has removed it
        row = min(found)
        raise InputError(f'Document "{block.array("id")[row]!s:.200}" {found[row].problem}')
    path = f"{BAD_RECORDS}/{block.key.name}.jsonl"
    lines, files, places = [block.side_files.get(path, b"")], block.array(FILE), block.values(PLACE)
    for row, bad in sorted(found.items()):
        file = _FILE.validate_json(files[row].as_py())
        position = int(places[row]) - file_place(block.key.source, file)
        if not reader.skips_bad_records:
            raise bad_record_error(bad, file, position, reader.source, reader.storage)
        lines.append(bad_record_line(file, position, bad))
        block = block.counted(bad_records=1, **{DROPPED + bad.reason: 1})
    stays = ~np.isin(np.arange(len(block)), list(found))
    return block.with_table(block.table.filter(stays)).with_side_file(path, b"".join(lines))
