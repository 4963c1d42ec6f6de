"""Advice for a record that holds many documents, or a document in many parts. A path into it would read only one."""

import itertools
import shlex
from collections.abc import Mapping
from typing import Any

import orjson

FROM_PANDAS = 'In pandas, write the table with to_json(orient="records", lines=True).'
_LOOKED_AT = 20  # entries


def _jq(program: str) -> str:
    return f"jq -c {shlex.quote(program)} FILE > new.jsonl"


def _jq_path(keys: list[str]) -> str:
    return "." + "".join(f"[{key if key.isdecimal() else orjson.dumps(key).decode()}]" for key in keys)


def _one_a_line(keys: list[str]) -> str:
    return f"If each is a document, write them one a line: `{_jq(_jq_path(keys) + '[]')}`."


def _is_numbered(value: Any) -> bool:
    """As pandas writes a column, or with orient="index" a table."""
    keys = list(itertools.islice(value, _LOOKED_AT)) if isinstance(value, dict) else []
    return bool(keys) and all(str(key).isdecimal() for key in keys)


def _holds_records(value: Any, field: str | None = None) -> bool:
    """Whether it lists objects, or has several under their ids. They must all have the field, if one is given."""
    if not isinstance(value, list | dict) or (isinstance(value, dict) and (len(value) < 2 or field is None)):
        return False
    items = list(itertools.islice(value.values() if isinstance(value, dict) else value, _LOOKED_AT))
    return bool(items) and all(isinstance(item, dict) and (field is None or field in item) for item in items)


def unwrapping(record: Mapping[str, Any], field: str) -> str | None:
    """The fix for a record that lacks the text field because it wraps the real records."""
    if _holds_records(record, field) or (_is_numbered(record) and _holds_records(list(record.values()))):
        return f"It holds {len(record):,} objects. {_one_a_line([])}"
    if {"columns", "data"} <= record.keys() or (record and all(map(_is_numbered, record.values()))):
        return f"It is a whole table. {FROM_PANDAS}"
    entries = list(itertools.islice(record.items(), _LOOKED_AT))
    if key := next((key for key, value in entries if _holds_records(value, field)), None):
        return f'It holds {len(record[key]):,} object(s) in "{key}". {_one_a_line([str(key)])}'
    return None


def splitting(value: Any, field: str) -> str | None:
    """The fix for a text field that holds many things."""
    keys = field.split(".")
    if _is_numbered(value):
        return f"That is a whole column of a table. {FROM_PANDAS}"
    if _holds_records(value):
        return f"It holds {len(value):,} object(s). {_one_a_line(keys)}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        joining = _jq(_jq_path(keys) + r' |= join("\n\n")')
        parting = _jq(f"{{text: {_jq_path(keys)}[]}}")
        return f"If its items are parts of one document, join them: `{joining}`. If each is a document: `{parting}`."
    return None
