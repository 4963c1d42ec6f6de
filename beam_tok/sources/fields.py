"""Taking a document's text, id and columns from its record, or from partition folders such as lang=en/."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import orjson

from beam_tok.config import SourceConfig
from beam_tok.config.source import TEMPLATE_ROLES, Template, parse_template
from beam_tok.errors import listed, suggest
from beam_tok.sources.formats.base import BadField, BadRecord, Record, Request, invalid_text

ABSENT: Any = object()
ENTRIES_EXAMINED = 20  # of a list or an object, to recognize its shape
_KEPT_DEPTH = 254  # the deepest nesting that orjson writes
USUAL_TEXT_FIELDS = ("text", "content", "body", "raw_content", "document", "abstract")
USUAL_CHAT_FIELDS = ("messages", "conversations", "conversation", "completion")
_USUAL_FIELDS = {"text_field": USUAL_TEXT_FIELDS, "chat.field": USUAL_CHAT_FIELDS}
_CHAT_TEMPLATES = tuple(f"chat.{role}" for role in TEMPLATE_ROLES)
OPTIONAL_FIELDS = ("system", "input")  # of Alpaca's format, in which a whole data set may lack them


class Column(NamedTuple):
    """A column of a block other than `id`, `text` and `source`."""

    name: str
    field: str | None  # None if only another source keeps the column, so that this one fills it with nulls
    type: str


def _normalized_key(name: object) -> str:
    return re.sub(r"[\s_-]+", "", str(name).casefold()) if not str(name).startswith("_") else str(name)


@functools.lru_cache(maxsize=1024)
def match_key(field: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that matches the field exactly, or else the only one that differs just in case or separators."""
    if field in keys:
        return field
    alike = {key for key in keys if _normalized_key(key) == _normalized_key(field)}
    return alike.pop() if len(alike) == 1 else None


def match_top_level(field: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that matches the field, or else the key that matches its first component."""
    return match_key(field, keys) or match_key(field.partition(".")[0], keys)


def lookup(record: Any, field: str) -> Any:
    """Return the value of a field such as `meta.body` or `turns.0.text`, or ABSENT.

    A path through a null gives None.
    """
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
    """Return the names of the record's fields, and of those one level down."""
    nested = [f"{key}.{inner}" for key, value in record.items() if isinstance(value, dict) for inner in value]
    return [*map(str, record), *nested]


def text_fields(source: SourceConfig) -> dict[str, str]:
    """Map each field that a source's text is made from to the setting that names it."""
    templates = sorted(source.templates.items(), key=lambda item: item[0] == "chat.system")  # errors name the first
    named = {field: setting for setting, text in templates for field in parse_template(text).fields}
    if source.chat and source.chat.user is None:
        return {source.chat.field: "chat.field"} | named
    return named or dict.fromkeys(source.text_field, "text_field")


def may_be_absent(field: str, setting: str, found: Iterable[str]) -> bool:
    """Return whether a whole file may lack a field. It may not if one of the fields `found` is probably meant."""
    return setting in _CHAT_TEMPLATES and field in OPTIONAL_FIELDS and not suggest(field, found)


def missing_field(field: str, setting: str, found: Iterable[str]) -> str:
    """Word the problem of a missing field, to follow a file's name. `found` are the fields that exist."""
    names = [name for name in found if name]
    usual = [name for name in _USUAL_FIELDS.get(setting, ()) if name in names]
    hint = suggest(field, names) or (f' Did you mean "{usual[0]}"?' if usual else "")
    fix = f"Set {setting} to one of those."
    if setting in ("template", "prompt", "completion", *_CHAT_TEMPLATES):
        fix = f"In {setting}, put only the name of one of those in braces, and write other braces as {{{{ and }}}}."
    elif setting == "text_field" and (chat := [name for name in USUAL_CHAT_FIELDS if name in names]):
        fix += f" For conversations, set chat: {{field: {chat[0]}}} instead."
    elif setting in _USUAL_FIELDS and {"instruction", "output"} <= set(names):
        user = "{instruction}" + r"\n\n{input}" * ("input" in names)
        fix = f'For Alpaca\'s format, set chat: {{user: "{user}", assistant: "{{output}}"}}. Or set {setting}.'
    elif setting == "chat.field" and not hint:
        fix += ' For fields of plain text, write templates, as in chat: {user: "{question}", assistant: "{answer}"}.'
    return f'has no field "{field}" (found: {listed(names, 40)}). {fix}{hint}'


def missing_text(source: SourceConfig, found: Iterable[str]) -> str:
    return missing_field(*next(iter(text_fields(source).items())), found)


def is_numbered(value: Any) -> bool:
    """Return whether the value is an object with numbers as keys, as pandas writes a column or an indexed table."""
    keys = list(itertools.islice(value, ENTRIES_EXAMINED)) if isinstance(value, Mapping) else []
    return bool(keys) and all(str(key).isdecimal() for key in keys)


def is_nan(value: Any) -> bool:
    """Return whether the value is NaN, which is how pandas writes a missing value."""
    return isinstance(value, float) and math.isnan(value)


def id_of(record: Mapping[str, Any], source: SourceConfig) -> str | None:
    value = lookup(record, source.id_field or "id")
    return value or None if type(value) is str else column_value(value, Column("id", "id", "string"))


def type_of(value: Any) -> str:
    return {bool: "bool", int: "int", float: "float"}.get(type(value), "string")


def common_type(types: set[str]) -> str:
    """Return the column type that can hold values of all these types."""
    return min(types) if len(types) == 1 else "float" if types == {"int", "float"} else "string"


def column_value(value: Any, column: Column) -> Any:
    """Convert a value to its column's type, or raise BadRecord. A string column stores lists and objects as JSON."""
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
        converted = bool(value) if column.type == "bool" else int(value)
        if converted == value and -(2**63) <= converted < 2**63:
            return converted
    except (ValueError, TypeError, OverflowError):
        pass
    kept = f"Set column_types: {{{column.field}: {'float' if type(value) is float else 'string'}}}."
    for_step = "Correct the value; or, to compare text in a condition, put the condition's value in quotes."
    fix = for_step if column.name.startswith("_") else kept
    shown = value if isinstance(value, str | float) else type(value).__name__
    raise BadRecord("wrong_type", f'holds {shown!r:.60} in "{column.field}", which is no {column.type}. {fix}')


def _not_keepable(error: Exception, column: Column) -> BadRecord:
    fix = "Correct the value, or name a field inside it in its place."
    if "Recursion" in str(error):
        return BadRecord("too_deep", f'nests more than {_KEPT_DEPTH} levels deep in "{column.field}". {fix}')
    return BadRecord("wrong_type", f'holds a value in "{column.field}" that can\'t be kept as JSON ({error}). {fix}')


def _number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)


def as_string(value: Any) -> str:
    """Convert a value to text: JSON for a boolean, a list or an object, and hex for bytes that aren't printable."""
    if isinstance(value, bool | dict | list):
        return orjson.dumps(value, default=as_string).decode()
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        return text if text.isprintable() and "\ufffd" not in text else value.hex()
    return str(value)


# Making a record's text.

TextMaker = Callable[[Mapping[str, Any]], str | bytes]  # bytes are UTF-8


def plain_field(source: SourceConfig) -> str | None:
    """Return the field whose string is the document's whole text, or None if the text is put together from several."""
    is_plain = len(source.text_field) == 1 and source.template is None and not source.has_segments
    return source.text_field[0] if is_plain else None


def text_maker(source: SourceConfig) -> TextMaker:
    """Return a function that makes a record's text, or raises BadRecord. It reads the fields in `text_fields`."""
    if source.template is not None:
        return functools.partial(filled, parse_template(source.template), "template", source)
    only = plain_field(source)

    def text_of(record: Mapping[str, Any]) -> str:
        if only and type(text := record.get(only)) is str:
            return text
        return _joined(record, source)

    return text_of


def filled(template: Template, setting: str, source: SourceConfig, record: Mapping[str, Any]) -> str:
    """Fill in a template. If all its fields are blank, return "", since the template alone is not a document."""
    values = field_values(template, setting, source, record)
    is_blank = values and not any(value and not value.isspace() for value in values.values())
    return "" if is_blank else template.fill(values)


def field_values(template: Template, setting: str, source: SourceConfig, record: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each field that a template uses, or raise BadRecord. A message's fields may be missing."""
    values = {}
    for field in template.fields:
        if type(value := record.get(field)) is not str:
            if (value := lookup(record, field)) is ABSENT and setting not in _CHAT_TEMPLATES:
                raise missing(record, field, setting)
            if (value := _as_text(None if value is ABSENT else value, source, takes_scalars=True)) is None:
                raise _not_text(record, field, setting)
        values[field] = value
    return values


def _joined(record: Mapping[str, Any], source: SourceConfig) -> str:
    """Join the text fields that the record has. It must have at least one."""
    texts = []
    for field in dict.fromkeys(source.text_field):
        if (value := lookup(record, field)) is not ABSENT:
            text = _as_text(value, source, takes_scalars=False)
            if text is None:
                raise _not_text(record, field, "text_field")
            texts.append(text)
    if not texts:
        raise missing(record, source.text_field[0], "text_field")
    return source.text_separator.join(filter(None, texts))


def _as_text(value: Any, source: SourceConfig, *, takes_scalars: bool) -> str | None:
    """Convert a field's value to text, or return None if it has no plain form."""
    if isinstance(value, str):
        return value
    if value is None or is_nan(value):
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode(source.encoding)
        except UnicodeDecodeError as error:
            raise invalid_text(error) from None
    if isinstance(value, list):
        if any(isinstance(item, list) for item in value):
            return None
        texts = [_as_text(item, source, takes_scalars=takes_scalars) for item in value]
        return None if None in texts else source.text_separator.join(filter(None, texts))
    return as_string(value) if takes_scalars and not isinstance(value, dict | tuple) else None


def missing(record: Mapping[str, Any], field: str, setting: str) -> BadField:
    return BadField("missing_field", missing_field(field, setting, field_names(record)), field, setting)


def _not_text(record: Mapping[str, Any], field: str, setting: str) -> BadField:
    problem = f'holds {type(lookup(record, field)).__name__} in "{field}", not text.'
    return BadField("wrong_type", problem, field, setting)


# Fields from partition folders, as in lang=en/year=2020/part-0.parquet.

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")


def _typed(text: str) -> Any:
    """Parse a partition's value.

    It becomes a number only if that is written the same way, so 007 and 1.10 stay text.
    """
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text) and str(float(text)) == text:
        return float(text)
    return {_HIVE_NULL: None, "true": True, "false": False}.get(text, text)


@functools.lru_cache(maxsize=1024)
def _values_in(folder: str) -> dict[str, Any]:
    pairs = (name.partition("=") for name in folder.split("/"))
    return {unquote(key): _typed(unquote(value)) for key, equals, value in pairs if key and equals}


def partition_of(path: str) -> Mapping[str, Any]:
    """Return the keys and values in the path's folders. If two folders have the same key, the inner one counts."""
    if path.startswith(("http://", "https://")):
        path = unquote(urlsplit(path).path)
    return _values_in(path.rpartition("/")[0]) if "=" in path else {}


def folder_fields(path: str, fields: Iterable[str]) -> dict[str, Any]:
    """Return the values that the file's partition folders give for these fields."""
    partition = partition_of(path)
    return {field: partition[key] for field in fields if partition and (key := match_key(field, tuple(partition)))}


def with_folder_fields(records: Iterable[Record], given: Mapping[str, Any], request: Request) -> Iterator[Record]:
    """Add the folders' values to each record. A record's own value is kept, unless it is null."""
    may_warn = True
    for position, record in records:
        if isinstance(record, BadRecord):
            yield position, record
            continue
        filled = dict(record)
        for field, value in given.items():
            if (own := lookup(record, field)) is ABSENT or own is None:
                filled[field] = value
            elif may_warn and own != value and isinstance(own, str | int | float) and own != as_string(value):
                may_warn = False
                request.warn(
                    f'{request.span.file.path}: its own "{field}" differs from that of its folder. '
                    "The file's value is used; to use the folder's, rename one of them."
                )
        yield position, filled
