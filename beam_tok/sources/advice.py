"""Wording the fix for input that can't be read.

The functions here guess at what the user meant, from the shape of a record or the names of files. They run after a
failure, or on the launcher's sample to word a warning. They never decide which documents are read.
"""

import itertools
import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import orjson
import pyarrow as pa

from beam_tok.block import File
from beam_tok.config import SourceConfig
from beam_tok.errors import ConfigError, listed, suggest
from beam_tok.sources.fields import (
    ENTRIES_EXAMINED,
    USUAL_CHAT_FIELDS,
    USUAL_TEXT_FIELDS,
    is_numbered,
    lookup,
    missing_field,
    text_fields,
)
from beam_tok.sources.formats.base import BadField, BadFile, BadLayout, BadRecord, FileTooLarge
from beam_tok.sources.formats.json_parser import partial_value
from beam_tok.sources.formats.registry import (
    FORMATS,
    UNREADABLE_ARCHIVES,
    archive_named,
    describe_name,
    has_lines,
    is_streamed,
)
from beam_tok.storage import is_local, protocol_of
from beam_tok.storage.remote import StoreError

_LONGEST_LABEL = 40  # characters; a longer string may be the document's text
_MOST_PATHS_NAMED = 3
_SEARCH_DEPTH = 4  # levels that are searched for wrapped records
# Usual separators between documents. One in quotes is more likely code, or text about separators. The short ones are
# also HTML tags, so they count only on a line of their own.
_SEPARATOR = re.compile(
    rb"""<\|(?<!["'`]<\|)(?:endoftext|end_of_text|endofdoc|eos|eod)\|>(?!["'`])"""
    rb"|<(?<![^\r\n]<)(?:/s|eos|eod|EOS|EOD)>(?![^\r\n])"
)
_MANY_DOCUMENTS = "For many documents in a file, set document to line or paragraph, or set separator."


def with_advice(bad: BadRecord, record: Mapping[str, Any] | BadRecord, file: File, source: SourceConfig) -> BadRecord:
    """Return the fault with the fix that the record's shape suggests. Its `reason` stays the same."""
    if isinstance(bad, FileTooLarge):
        return _too_large(bad, file, source)
    if not isinstance(bad, BadField) or isinstance(record, BadRecord):
        return bad
    if bad.reason != "missing_field":
        return _not_text(bad, record, source)
    problem = _wraps_records(record, bad.field, source)
    return BadLayout(bad.reason, problem) if problem else bad


def _too_large(bad: FileTooLarge, file: File, source: SourceConfig) -> BadRecord:
    if file.format == "text":
        return BadRecord(bad.reason, f"{bad.problem} {separator_advice(bad.head, source) or _MANY_DOCUMENTS}")
    if not isinstance(start := partial_value(bad.head), dict):
        return BadRecord(bad.reason, bad.problem)
    if fix := _unwrapping_fix(start, next(iter(text_fields(source))), source):
        return BadLayout(bad.reason, f"is too large for one record. {fix}")
    return BadRecord(bad.reason, f"{bad.problem} If it wraps many records, set records to the path of their list.")


def _not_text(bad: BadField, record: Mapping[str, Any], source: SourceConfig) -> BadRecord:
    field, setting, problem = bad.field, bad.setting, bad.problem.removesuffix(".")
    value = lookup(record, field)
    if value and (fix := _splitting_fix(record, value, field, source)):
        return BadLayout(bad.reason, f"{problem}. {fix}")
    fix = "Set text_field to a field of text." if setting == "text_field" else f"In {setting}, name a plain value."
    if value and isinstance(value, dict):
        table = set_records(source, field.rpartition(".")[0])
        problem += f" (found: {listed(f'{field}.{key}' for key in value)})"
        fix = f"If those are the rows of a table in JSON, {table}. If not: {fix}"
    return BadRecord(bad.reason, f"{problem}. {fix}")


def absent_field(
    field: str, setting: str, found: Iterable[str], record: Mapping[str, Any], source: SourceConfig
) -> str:
    """Word the problem of a field that no sampled record has. `found` are the fields that they do have."""
    wraps = field in text_fields(source) and _wraps_records(record, field, source)
    return wraps or missing_field(field, setting, found)


def _wraps_records(record: Mapping[str, Any], field: str, source: SourceConfig) -> str | None:
    """Word the problem of a record that lacks its text field because it wraps the real records, if it seems to.

    The usual advice, to name another field, would then lead the user to read only one of them.
    """
    own = (*USUAL_TEXT_FIELDS, *text_fields(source))
    has_text = any(isinstance(lookup(record, name), str) for name in own)  # such as a post with a list of comments
    speakers = (f"{name}.0.{key}" for name in USUAL_CHAT_FIELDS for key in ("role", "from"))
    has_chat = any(isinstance(lookup(record, speaker), str) for speaker in speakers)
    fix = None if has_text or has_chat else _unwrapping_fix(record, field, source)
    return fix and f'has no field "{field}" (found: {listed(record, 40)}). {fix}'


def set_records(source: SourceConfig, *paths: str) -> str:
    """Word the advice to set `records`. The paths start at the current record, and "" is that record itself."""
    above = [path.strip(".") for path in source.records]
    whole = [f"{top}.{path or '*'}".lstrip(".") for top in above for path in paths] or [path or "." for path in paths]
    return f"set records: {orjson.dumps(whole if len(whole) > 1 else whole[0]).decode()}"


def _items(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return list(itertools.islice(items, ENTRIES_EXAMINED))


def _holds_objects(value: Any) -> bool:
    items = _items(value)
    return any(items) and all(isinstance(item, dict | None) for item in items)


def _is_table(value: Any) -> bool:
    """Return whether the value is a table of columns that map the same index to values, as pandas writes by default."""
    columns = _items(value) if isinstance(value, Mapping) else []
    if not columns or not all(isinstance(column, dict) for column in columns):
        return False
    return all(map(is_numbered, columns)) or (len(columns) > 1 and all(c.keys() == columns[0].keys() for c in columns))


def _paths_to(value: Any, field: str, depth: int = 0) -> list[str]:
    """Return the paths to groups of objects that have the field. A group is a list, or an object keyed by ids."""
    is_many = isinstance(value, list) or len(_items(value)) > 1
    if is_many and _holds_objects(value) and any(field in item for item in _items(value) if item):
        return [""]
    if depth == _SEARCH_DEPTH:
        return []
    if isinstance(value, list):
        return list(dict.fromkeys(path for item in value[:3] for path in _paths_to(item, field, depth + 1) if path))
    entries = itertools.islice(value.items(), ENTRIES_EXAMINED) if isinstance(value, Mapping) else ()
    return [f"{key}.{path}".rstrip(".") for key, item in entries for path in _paths_to(item, field, depth + 1)]


def _unwrapping_fix(record: Mapping[str, Any], field: str, source: SourceConfig) -> str | None:
    """Return the fix for a record that wraps the real records, or None if it doesn't seem to."""
    if paths := _paths_to(record, field.partition(".")[0]):
        tails = {path.partition(".")[2] for path in paths}
        nested = [value for value in _items(record) if value and isinstance(value, dict | list)]
        if len(tails) == 1 and len(paths) == len(nested) > _MOST_PATHS_NAMED:
            paths = [f"*.{min(tails)}".rstrip(".")]
        return f"It wraps the records. To read them all, {set_records(source, *paths)}."
    is_split = isinstance(record.get("data", record.get("index")), list) and {"columns", "index", "schema"} & {*record}
    if is_split:
        return f"It is a whole table. To read its rows, {set_records(source, 'data')}."
    if _is_table(record) or (is_numbered(record) and not source.records):
        return f"It is a whole table. To read its rows, {set_records(source, '')}."
    lists = [key for key, value in record.items() if isinstance(value, list) and _holds_objects(value)]
    if len(lists) == 1 and not any(isinstance(value, str) and len(value) > _LONGEST_LABEL for value in record.values()):
        fix = set_records(source, str(lists[0]))
        return f'If each object in "{lists[0]}" is a document, {fix}. If not, name a field of text that it has.'
    return None


def _splitting_fix(record: Mapping[str, Any], value: Any, field: str, source: SourceConfig) -> str | None:
    """Return the fix for a text field that holds many documents, or None if it doesn't seem to."""
    if is_numbered(value) or (isinstance(value, dict) and _is_table(record)):
        table = set_records(source, field.rpartition(".")[0])
        return f"That is a whole column of a table. To read its rows from JSON, {table}."
    if isinstance(value, list) and (_holds_objects(value) or isinstance(value[0], list)):
        return (
            f"If each item is a document, {set_records(source, field)} and name the items' own field of text; "
            "in other formats than JSON, write one item a row."
        )
    return None


def separator_advice(text: bytes, source: SourceConfig) -> str | None:
    """Return the fix for plain text that has a usual separator between its documents, or None."""
    marks = [] if source.separator else list(itertools.islice(_SEPARATOR.finditer(text), 2))
    if not marks or (len(marks) == 1 and text[marks[0].end() : marks[0].end() + 1] not in b"\r\n"):
        return None
    instead = "" if source.document == "file" else " in place of document"
    return f'If {marks[0][0].decode()} stands between documents, set separator: "{marks[0][0].decode()}"{instead}.'


def explain_failure(error: Exception, file: File, source: SourceConfig) -> str | None:
    """Word an exception from reading a file, to follow the file's name. Return None if the file isn't its cause."""
    if isinstance(error, BadFile):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "is gone, or is a broken link. Put it back, or leave it out."
    if isinstance(error, StoreError | PermissionError) or (isinstance(error, OSError) and error.errno):
        may_be_unpacked = isinstance(error, StoreError) and file.compression == "gzip"
        hint = " If the store unpacks it on the way, set compression: none." if may_be_unpacked else ""
        return f"can't be read: {error}. Check your access to it, then run the same command again.{hint}"
    if not is_streamed(file):
        if isinstance(error, MemoryError):
            return "is damaged, or has a batch too large for the memory. Fetch it again, or write smaller batches."
        if isinstance(error, OSError | pa.ArrowException | UnicodeError):
            return f"is cut short, damaged or not {file.format} ({str(error).strip()}). Fetch it again, or set format."
        return None
    if isinstance(error, UnicodeError):
        byte_order = ": without a byte-order mark, name the order, as in utf-16-le" if "BOM" in str(error) else ""
        return f"is not valid {source.encoding} ({error}). Set encoding to the file's own{byte_order}."
    # Each decompressor's library has an error class of its own.
    from_library = type(error).__name__ in ("ZstdError", "IsalError", "error")
    if file.compression != "none" and (
        from_library or isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError)
    ):
        unpacked = "" if file.within else "; or, if it comes already unpacked, set compression: none"
        return f"is cut short, damaged or not {file.compression} ({error}). Fetch it again{unpacked}."
    return None


def as_text_advice(file: File, source: SourceConfig) -> str:
    """Return a further fix for a file such as package.json, which is read as records but lies among source code."""
    names = (f"name.{extension.lstrip('.')}" for extension in source.extensions)
    is_tree = source.gitignore or any(describe_name(n)[1] in (None, "text") and not archive_named(n) for n in names)
    if is_tree and not source.format and has_lines(file) and file.format != "text":
        return " If it is a source file, set format: text, which reads each file whole as plain text."
    return ""


def why_empty(given: str, url: str) -> str:
    """Return advice for a source path at which no file was found. `url` is the absolute form of `given`."""
    if protocol_of(url) == "https":
        return " A web address must name a file; list several in path."
    if not is_local(url):
        return " Check the path."
    if os.path.exists(url) and not os.path.isdir(url):
        return " A pipe or a device can't be read; save its data to a file."
    parent, _, name = url.rpartition("/")
    if os.path.isdir(parent) and not os.path.exists(url) and (nearest := suggest(name, os.listdir(parent))):
        return nearest
    hub_name = " For a Hub dataset, set dataset instead." if re.fullmatch(r"[\w.-]+/[\w.-]+", given) else ""
    return f" Paths are relative to the working folder.{hub_name}"


def nothing_left(skipped: list[tuple[str, str]], where: str) -> ConfigError:
    """Return the error for a path whose files were all skipped. `skipped` has their names and the reasons."""
    if not skipped:
        return ConfigError(f"No file was found in {where}. Check the path.")
    found = Counter(describe_name(name.rpartition("/")[2])[0] or "no extension" for name, _ in skipped)
    return ConfigError(
        f"No data file is left at {where}. Skipped: {listed(f'{n} {ext}' for ext, n in found.most_common())}, "
        f"such as {skipped[0][0]} ({skipped[0][1]}). Check extensions and exclude."
    )


def how_to_pick(stored: Counter[str]) -> str:
    """Return advice for a folder that holds several kinds of file. `stored` has the bytes for each extension."""
    largest = stored.most_common(1)[0][0]
    set_format = f"format to what they hold, one of {listed(FORMATS)}"
    if largest == "no extension" or largest.split(".")[1].isdecimal():  # as in wiki_00 and part.00001
        others = " All files are then read, so set exclude for any others." if len(stored) > 1 else ""
        return f"Their names don't tell, so set {set_format}, as in --set sources.0.format=jsonl.{others}"
    advice = f"Set extensions, as in --set 'sources.0.extensions=[{largest}]'."
    if largest in UNREADABLE_ARCHIVES:
        return f"Of archives, only tar and zip can be read, so unpack these. For other files: {advice}"
    _, format, packing = describe_name(f"name{largest}")
    if format or archive_named(f"name{largest}"):
        return advice
    if packing != "none" and largest.count(".") == 1:
        return f"{advice} Also set {set_format}."
    return f"{advice} They are then read as plain text; if they hold records, set format too."
