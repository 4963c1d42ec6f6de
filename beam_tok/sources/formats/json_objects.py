"""Parsing one JSON record."""

from codecs import BOM_UTF8
from typing import Any

import orjson
import pydantic_core

from beam_tok.sources.content import FULL_OF_NULS, is_binary
from beam_tok.sources.fields import lookup
from beam_tok.sources.formats.base import BadLayout, BadRecord, Request, invalid_text
from beam_tok.sources.formats.density import FEWEST_REFUSED, is_dense_json, too_many_values

MAX_DEPTH = 1024  # orjson's own limit
TOO_DEEP = f"nests more than {MAX_DEPTH} levels deep. Flatten the record."


def parse_object(content: bytes, request: Request) -> dict[str, Any] | BadRecord:
    if len(content) > FEWEST_REFUSED and is_dense_json(content, request):
        return too_many_values(request)
    try:
        record = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        return _parse_exactly(content, error.msg)
    if type(record) is not dict:
        return not_an_object(record)
    field = request.source.id_field or "id"
    if type(lookup(record, field) if "." in field else record.get(field)) is float:  # orjson rounds past 64 bits
        exact = _parse_exactly(content, "")
        return record if isinstance(exact, BadRecord) else exact
    return record


def _parse_exactly(content: bytes, complaint: str) -> dict[str, Any] | BadRecord:
    """Slower, but takes the NaN and Infinity that Python and pandas write, and whole numbers of any size."""
    try:
        record = pydantic_core.from_json(content.removeprefix(BOM_UTF8), cache_strings=False)
    except ValueError:
        return _diagnose(content, complaint)
    return record if type(record) is dict else not_an_object(record)


def _diagnose(content: bytes, complaint: str) -> BadRecord:
    try:
        content.decode()
    except UnicodeDecodeError as error:
        return invalid_text(error)
    if is_binary(content):
        return BadLayout("invalid_json", FULL_OF_NULS)
    if "surrogate" in complaint:
        return BadRecord("invalid_json", "holds a lone surrogate escape, which is no character. Remove it.")
    if "depth" in complaint or "recursion" in complaint:
        return BadRecord("too_deep", TOO_DEEP)
    if content.strip() in (b"[", b"{"):
        return BadLayout("invalid_json", "starts JSON that goes on over several lines. Set format: json.")
    if b"}\r{" in content:
        return BadLayout("invalid_json", "has records that end in a carriage return alone. Set format: json.")
    return BadRecord("invalid_json", f"is not valid JSON ({complaint}). Mend it, or fetch the file again if it is cut.")


def not_an_object(value: Any) -> BadRecord:
    if isinstance(value, list):
        return BadLayout("not_an_object", "is not a JSON object. For an array of records, set format: json.")
    return BadRecord("not_an_object", 'is not a JSON object. Write {"text": ...}.')


def partial_value(start: bytes) -> Any:
    """As much of the first value as its start shows, or None. Only its shape is exact, so bad text doesn't hide it."""
    try:
        text = start.decode("utf-8-sig", "replace").replace("\\ud", "\\u0").replace("\\uD", "\\u0")
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None
