"""The one place where a record becomes text."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from beam_tok.config import SourceConfig
from beam_tok.config.template import Template, parse_template
from beam_tok.errors import listed
from beam_tok.sources.fields import ABSENT, absent_field, as_string, field_names, is_nan, lookup, wrapping_advice
from beam_tok.sources.formats.base import BadLayout, BadRecord, invalid_text
from beam_tok.sources.layouts import set_records, splitting

TextMaker = Callable[[Mapping[str, Any]], str]


def plain_field(source: SourceConfig) -> str | None:
    """The field that, where it holds a string, is all there is to a document's text."""
    is_plain = len(source.text_field) == 1 and source.template is None and not source.has_segments
    return source.text_field[0] if is_plain else None


def text_maker(source: SourceConfig) -> TextMaker:
    """A function from a record to its text, which raises BadRecord. `text_fields` names what it reads."""
    if source.template is not None:
        return functools.partial(filled, parse_template(source.template), "template", source)
    only = plain_field(source)

    def text_of(record: Mapping[str, Any]) -> str:
        if only and type(text := record.get(only)) is str:
            return text
        return _joined(record, source)

    return text_of


def filled(template: Template, setting: str, source: SourceConfig, record: Mapping[str, Any]) -> str:
    """Where all fields are blank, so is the text: the template's own words are no document."""
    values = field_values(template, setting, source, record)
    is_blank = values and not any(value and not value.isspace() for value in values.values())
    return "" if is_blank else template.fill(values)


def field_values(template: Template, setting: str, source: SourceConfig, record: Mapping[str, Any]) -> dict[str, str]:
    values = {}
    for field in template.fields:
        if type(value := record.get(field)) is not str:
            if (value := lookup(record, field)) is ABSENT:
                raise missing(record, field, setting, source)
            if (value := _as_text(value, source, takes_scalars=True)) is None:
                raise _not_text(record, field, setting, source)
        values[field] = value
    return values


def _joined(record: Mapping[str, Any], source: SourceConfig) -> str:
    parts = []
    for field in dict.fromkeys(source.text_field):
        if (value := lookup(record, field)) is not ABSENT:
            text = _as_text(value, source, takes_scalars=False)
            if text is None:
                raise _not_text(record, field, "text_field", source)
            parts.append(text)
    if not parts:
        raise missing(record, source.text_field[0], "text_field", source)
    return source.text_separator.join(filter(None, parts))


def _as_text(value: Any, source: SourceConfig, *, takes_scalars: bool) -> str | None:
    """None for a value that has no plain form."""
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
        parts = [_as_text(item, source, takes_scalars=takes_scalars) for item in value]
        return None if None in parts else source.text_separator.join(filter(None, parts))
    return as_string(value) if takes_scalars and not isinstance(value, dict | tuple) else None


def missing(record: Mapping[str, Any], field: str, setting: str, source: SourceConfig) -> BadRecord:
    kind = BadLayout if wrapping_advice(record, field, source) else BadRecord
    return kind("missing_field", absent_field(field, setting, field_names(record), record, source))


def _not_text(record: Mapping[str, Any], field: str, setting: str, source: SourceConfig) -> BadRecord:
    value = lookup(record, field)
    problem = f'holds {type(value).__name__} in "{field}", not text'
    if value and (fix := splitting(record, value, field, source)):
        return BadLayout("wrong_type", f"{problem}. {fix}")
    fix = "Set text_field to a field of text." if setting == "text_field" else f"In {setting}, name a plain value."
    if value and isinstance(value, dict):
        table = set_records(source, field.rpartition(".")[0])
        problem += f" (found: {listed(f'{field}.{key}' for key in value)})"
        fix = f"If those are the rows of a table in JSON, {table}. If not: {fix}"
    return BadRecord("wrong_type", f"{problem}. {fix}")
