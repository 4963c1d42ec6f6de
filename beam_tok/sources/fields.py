"""Which fields a source needs, and taking the id and the kept columns out of a record."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from beam_tok.config import SourceConfig
from beam_tok.config.template import parse_template
from beam_tok.errors import listed, suggest
from beam_tok.sources.formats.base import BadRecord
from beam_tok.sources.layouts import unwrapping

ABSENT: Any = object()
_KEPT_DEPTH = 254  # what orjson writes
_USUAL_TEXT_FIELDS = ("text", "content", "body", "raw_content", "document", "abstract")
_USUAL_CHAT_FIELDS = ("messages", "conversations", "conversation", "completion")
_USUAL_FIELDS = {"text_field": _USUAL_TEXT_FIELDS, "chat.field": _USUAL_CHAT_FIELDS}


class Column(NamedTuple):
    """A column of the block, beside `id`, `text` and `source`."""

    name: str
    field: str | None  # None: another source keeps it, and this one gives nulls
    type: str


def _loosely(name: object) -> str:
    return re.sub(r"[\s_-]+", "", str(name).casefold()) if not str(name).startswith("_") else str(name)


@functools.lru_cache(maxsize=1024)
def match_key(field: str, keys: tuple[str, ...]) -> str | None:
    """The key that is this field: the exact one, else the only one that differs just in case or spaces."""
    if field in keys:
        return field
    alike = {key for key in keys if _loosely(key) == _loosely(field)}
    return alike.pop() if len(alike) == 1 else None


def match_top_level(field: str, keys: tuple[str, ...]) -> str | None:
    return match_key(field, keys) or match_key(field.partition(".")[0], keys)


def lookup(record: Any, field: str) -> Any:
    """The value of a field such as `meta.body` or `turns.0.text`, or ABSENT. Below a null, all is null."""
    if isinstance(record, list):
        index, dot, rest = field.partition(".")
        if not index.isdecimal():
            return ABSENT
        item = record[int(index)] if int(index) < len(record) else None
        return lookup(item, rest) if dot else item
    if not isinstance(record, Mapping):
        return None if record is None else ABSENT
    if field in record:
        return record[field]
    keys = tuple(record)
    if key := match_key(field, keys):
        return record[key]
    top, dot, rest = field.partition(".")
    return lookup(record[key], rest) if dot and (key := match_key(top, keys)) else ABSENT


def lookup_or_none(record: Any, field: str) -> Any:
    return None if (value := lookup(record, field)) is ABSENT else value


def field_names(record: Mapping[str, Any]) -> list[str]:
    """The record's fields, and those one level down."""
    nested = [f"{key}.{inner}" for key, value in record.items() if isinstance(value, dict) for inner in value]
    return [*map(str, record), *nested]


def text_fields(source: SourceConfig) -> dict[str, str]:
    """Each field that a source's text is made from, and the setting that names it."""
    if source.chat:
        return {source.chat.field: "chat.field"}
    if source.prompt is not None and source.completion is not None:
        templates = {"prompt": source.prompt, "completion": source.completion}
        return {field: setting for setting, text in templates.items() for field in parse_template(text).fields}
    if source.template is not None:
        return dict.fromkeys(parse_template(source.template).fields, "template")
    return dict.fromkeys(source.text_field, "text_field")


def missing_field(field: str, setting: str, found: Iterable[str]) -> str:
    names = [name for name in found if name]
    usual = [name for name in _USUAL_FIELDS.get(setting, ()) if name in names]
    hint = suggest(field, names) or (f' Did you mean "{usual[0]}"?' if usual else "")
    fix = f"Set {setting} to one of those."
    if setting in ("template", "prompt", "completion"):
        fix = f"In {setting}, put only the name of one of those in braces, and write other braces as {{{{ and }}}}."
    elif setting == "text_field" and (chat := [name for name in _USUAL_FIELDS["chat.field"] if name in names]):
        fix += f" For conversations, set chat: {{field: {chat[0]}}} instead."
    return f'has no field "{field}" (found: {listed(names, 40)}). {fix}{hint}'


def missing_text(source: SourceConfig, found: Iterable[str]) -> str:
    return missing_field(*next(iter(text_fields(source).items())), found)


def wrapping_advice(record: Mapping[str, Any], field: str, source: SourceConfig) -> str | None:
    own = (*_USUAL_TEXT_FIELDS, *text_fields(source))
    has_text = any(isinstance(lookup(record, name), str) for name in own)  # as a post beside its comments
    speakers = (f"{name}.0.{key}" for name in _USUAL_FIELDS["chat.field"] for key in ("role", "from"))
    has_chat = any(isinstance(lookup(record, speaker), str) for speaker in speakers)
    return None if has_text or has_chat else unwrapping(record, field, source)


def absent_field(
    field: str, setting: str, found: Iterable[str], record: Mapping[str, Any], source: SourceConfig
) -> str:
    """Naming a field of a record that wraps a whole table would read one of its rows."""
    if field in text_fields(source) and (fix := wrapping_advice(record, field, source)):
        return f'has no field "{field}" (found: {listed(record, 40)}). {fix}'
    return missing_field(field, setting, found)


def is_nan(value: Any) -> bool:
    """That is how pandas writes a missing value."""
    return isinstance(value, float) and math.isnan(value)


def id_of(record: Mapping[str, Any], source: SourceConfig) -> str | None:
    value = lookup(record, source.id_field or "id")
    return value or None if type(value) is str else column_value(value, Column("id", "id", "string"))


def type_of(value: Any) -> str:
    return {bool: "bool", int: "int", float: "float"}.get(type(value), "string")


def common_type(types: set[str]) -> str:
    return min(types) if len(types) == 1 else "float" if types == {"int", "float"} else "string"


def column_value(value: Any, column: Column) -> Any:
    """Fit a value to its column's type. What isn't a number or a truth value is kept as text or JSON."""
    if value is None or value is ABSENT or (column.type != "float" and is_nan(value)):
        return None
    if column.type == "string":
        try:
            return as_string(value)
        except orjson.JSONEncodeError as error:
            raise _not_keepable(error, column) from None
    try:
        if isinstance(value, str):
            if not value.strip():
                return None
            value = orjson.loads(value.strip().lower()) if column.type == "bool" else _number(value)
        if column.type == "float":
            return float(value)
        if is_nan(value):
            return None
        fitted = bool(value) if column.type == "bool" else int(value)
        if fitted == value and -(2**63) <= fitted < 2**63:
            return fitted
    except (ValueError, TypeError, OverflowError):
        pass
    kept = f"Set column_types: {{{column.field}: {'float' if type(value) is float else 'string'}}}."
    for_step = "Correct the value; or, to compare text in filter.where, put the condition's value in quotes."
    fix = for_step if column.name.startswith("_") else kept
    shown = value if isinstance(value, str | float) else type(value).__name__
    raise BadRecord("wrong_type", f'holds {shown!r:.60} in "{column.field}", which is no {column.type}. {fix}')


def _not_keepable(error: Exception, column: Column) -> BadRecord:
    fix = "Mend the value, or name a field inside it in its place."
    if "Recursion" in str(error):
        return BadRecord("too_deep", f'nests more than {_KEPT_DEPTH} levels deep in "{column.field}". {fix}')
    return BadRecord("wrong_type", f'holds a value in "{column.field}" that can\'t be kept as JSON ({error}). {fix}')


def _number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)


def as_string(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return orjson.dumps(value, default=as_string).decode()
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        return text if text.isprintable() and "\ufffd" not in text else value.hex()
    return str(value)
