"""Reading records that are nested inside JSON values, at the paths in a source's `records`.

A path leads through each item of a list, and `*` stands for every list and object at its level. These layouts are read:

    The file holds                                        `records` is
    {"data": [{...}]}, or pandas' `split` and `table`     data
    {"data": [{"paragraphs": [{...}]}]}                   data.paragraphs
    {"train": [...], "test": [...]}                       [train, test], or "*"
    {"a1": {...}, "a2": {...}}, or ["one", "two"]         "."
    {"a1": "one", "a2": "two"}                            ".", with `text_field: "*"`
    {"text": ["one"]}, or pandas' `columns` and `index`   "."
    pandas' `values`                                      ".", with a position as `text_field`
"""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import orjson

from beam_tok.errors import listed
from beam_tok.sources.fields import is_numbered, lookup, match_top_level, missing_field, text_fields
from beam_tok.sources.formats.base import (
    BadFile,
    BadLayout,
    BadRecord,
    MissingField,
    Record,
    Request,
)
from beam_tok.sources.formats.json_parser import Scanner, not_an_object, parse_object, partial_value

_EACH_STRING = "*"  # as text_field, this makes a document of each string in an object
_DEEPEST = 100  # levels above the records
_NAMES_KEPT = 100  # keys that are remembered for an error message
_HEAD_SIZE = 1 << 18
_SPOOL_IN_MEMORY = 1 << 20

_Cell = tuple[int, str | None, bytes | None]  # the position, the row's key, and the JSON (None if it is too large)


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    """Read the records at the paths in the source's `records`."""
    scanner = Scanner(stream, request.max_record_size)
    paths = [path.strip(".") for path in request.source.records]
    is_first = True
    while byte := scanner.peek():
        if byte not in b"{[":
            raise scanner.unexpected("an object or an array")
        yield from _Walk(scanner, request, is_first).follow(paths, 0, None)
        is_first = False


def _below(path: str, key: str) -> str | None:
    """Return the rest of a path that starts with the key, or None if it doesn't. The key may contain dots."""
    return path[len(key) + 1 :] if f"{path}.".startswith(f"{key}.") else None


class _Walk:
    """A walk through one top-level value of a file, to the records in it."""

    def __init__(self, scanner: Scanner, request: Request, is_first: bool) -> None:
        self._scanner, self._request, self._is_first = scanner, request, is_first
        self._text = text_fields(request.source)

    def follow(self, paths: list[str], depth: int, names: list[str] | None) -> Iterator[Record]:
        """Yield the records at the paths below the next value. `names` are a table's column names, if it lists them."""
        scanner = self._scanner
        byte, position = scanner.peek(), scanner.position
        if depth > _DEEPEST:
            raise BadFile(f"at byte {position:,} nests more than {_DEEPEST} levels above its records. Flatten it.")
        if byte not in (b"{", b"["):
            if scanner.value() != b"null":
                problem = "has a single value where records leads. Set records to the path of the list of records."
                yield position, BadRecord("wrong_type", problem)
        elif "" in paths:
            yield from self._rows(names) if byte == b"[" else self._in_object()
        elif byte == b"[":  # a key in a path applies to each item of an array
            rests = [path if (rest := _below(path, "*")) is None else rest for path in paths]
            for _ in scanner.entries():
                yield from self.follow(rests, depth + 1, None)
        else:
            yield from self._follow_keys(paths, depth)

    def _follow_keys(self, paths: list[str], depth: int) -> Iterator[Record]:
        scanner, position = self._scanner, self._scanner.position
        is_top = self._is_first and not depth
        keys: list[str] = []
        names, missing = None, [path for path in paths if _below(path, "*") is None]
        for key in map(str, scanner.entries()):
            keys += [key] if len(keys) < _NAMES_KEPT else []
            missing = [path for path in missing if _below(path, key) is None]
            steps = (key, "*") if scanner.peek() in (b"{", b"[") else (key,)  # * skips plain values, such as a version
            if rests := [rest for path in paths for step in steps if (rest := _below(path, step)) is not None]:
                yield from self.follow(list(dict.fromkeys(rests)), depth + 1, names)
            elif key == "columns" and scanner.peek() == b"[":
                names = list(map(str, partial_value((scanner.value() or b"")[:_HEAD_SIZE]) or ()))
            else:
                if is_top and len(keys) < _NAMES_KEPT:
                    self._warn_of_records_in(key)
                scanner.skip_value()
        if missing and (is_top or len(missing) == len(paths)):
            problem = f'has no "{missing[0]}" (found: {listed(keys, 40)}). Set records to the path of their list.'
            if is_top:
                raise MissingField(problem)
            yield position, BadRecord("missing_field", problem)

    def _warn_of_records_in(self, key: str) -> None:
        items = partial_value(self._scanner.start_of_value(_HEAD_SIZE)) if self._scanner.peek() == b"[" else None
        if items and self._has_text(items[0]):
            path = self._request.span.file.path
            self._request.warn(f'{path} also has records in "{key}". To read them too, add it to records.')

    def _rows(self, names: list[str] | None) -> Iterator[Record]:
        """Yield each entry of an array or an object as a record. A key that isn't a number is the default id."""
        scanner = self._scanner
        for key in scanner.entries():
            position = scanner.position
            # The field lay beyond the bytes that `_in_object` examined.
            if key in self._text and scanner.peek() == b'"':
                raise BadFile(
                    f'has the field "{key}" at byte {position:,}, in an object that was taken for many records. '
                    "Put that field first in its record, or write one record a line and remove records."
                )
            record = self._row(scanner.value(), names)
            if key and not key.isdecimal() and not isinstance(record, BadRecord):
                record.setdefault("id", key)
            yield position, record

    def _row(self, content: bytes | None, names: list[str] | None) -> dict[str, Any] | BadRecord:
        """Parse a row, which is an object, a string or a list of cells."""
        if content is None:
            return self._request.too_large()
        if content.startswith(b"{"):
            return parse_object(content, self._request)
        boxed = parse_object(b'{"":%b}' % content, self._request)
        if isinstance(boxed, BadRecord):
            return boxed
        if isinstance(value := boxed[""], str | None):
            return {self._request.source.text_field[0]: value}
        if not isinstance(value, list):
            return not_an_object(value)
        if names and len(names) != len(value):
            return BadRecord("wrong_cell_count", f"has {len(value)} cells, but {len(names)} columns. Repair the row.")
        return dict(zip(names or map(str, range(len(value))), value, strict=True))

    def _has_text(self, value: Any) -> bool:
        return isinstance(value, dict) and any(match_top_level(field, tuple(value)) for field in self._text)

    def _in_object(self) -> Iterator[Record]:
        """Read an object that is one record, records under their keys, or columns under their names.

        The place of the text field in the object's first bytes decides which.
        """
        head = self._scanner.start_of_value(_HEAD_SIZE)
        is_valid = (start := partial_value(head)) is not None
        while start is None:  # the bytes before a syntax error still show the shape
            head = head[: len(head) * 3 // 4]
            start = partial_value(head) if head else {}
        first = next(iter(start.values()), None)
        if any(isinstance(lookup(start, field), str) for field in self._text):
            return self._one_record()
        if any(map(self._has_text, start.values())) or (is_numbered(start) and not is_numbered(first)):
            return self._rows(None)
        if any(isinstance(lookup(start, field), dict | list) for field in self._text) or isinstance(first, dict | list):
            return self._columns(list(first) if isinstance(first, dict) and not is_numbered(first) else [])
        if _EACH_STRING in self._text:
            return self._rows(None)
        is_of_strings = is_valid and len(start) > 1 and all(type(value) is str for value in start.values())
        return self._one_record(list(start) if is_of_strings and self._request.span.file.format == "json" else None)

    def _one_record(self, string_keys: list[str] | None = None) -> Iterator[Record]:
        """Yield the object as one record. `string_keys` are its keys, if all its values are strings.

        Without the text field, such an object may be a record with another text field, or texts under their ids. Only
        the user knows, so the error offers both fixes.
        """
        position, record = self._scanner.position, self._row(self._scanner.value(), None)
        is_textless = record.reason == "too_large" if isinstance(record, BadRecord) else not self._has_text(record)
        if string_keys and is_textless and self._is_first:
            problem = missing_field(*next(iter(self._text.items())), string_keys[:_NAMES_KEPT])
            fix = f'If each string is a document, set text_field: "{_EACH_STRING}".'
            record = BadLayout("missing_field", f"{problem} {fix}")
        yield position, record

    def _columns(self, inner: list[str]) -> Iterator[Record]:
        """Yield the rows of a table that is stored column by column.

        A row's cells lie far apart and the stream may not seek, so the wanted columns are spooled to temporary files.
        `inner` are the keys in the first column. If the text field is wrong, they may really be the fields of a record,
        so the error lists them.
        """
        scanner, request = self._scanner, self._request
        found: list[str] = []
        with contextlib.ExitStack() as stack:
            spools: dict[str, IO[bytes]] = {}
            for name in map(str, scanner.entries()):
                found += [name] if len(found) < _NAMES_KEPT else []
                if scanner.peek() in (b"{", b"[") and any(match_top_level(f, (name,)) for f in request.wanted):
                    spool = spools[name] = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY))
                    for key in scanner.entries():
                        pickle.dump((scanner.position, key, scanner.value()), spool)
                else:
                    scanner.skip_value()
            for field, setting in request.required.items() if spools else self._text.items():
                if not match_top_level(field, tuple(spools)):
                    keyed = f" If those are the records' ids, their fields are: {listed(inner, 40)}." if inner else ""
                    raise MissingField(missing_field(field, setting, found) + ("" if spools else keyed))
            labels = [orjson.dumps(name) for name in spools]
            for cells in itertools.zip_longest(*map(_cells, spools.values())):
                yield self._joined(labels, cells)

    def _joined(self, labels: list[bytes], cells: tuple[_Cell, ...]) -> Record:
        if not all(cells) or len({key for _, key, _ in cells}) > 1:
            raise BadFile(
                f"has columns whose rows differ, from byte {next(filter(None, cells))[0]:,} on. "
                'Write it again with one record a line, as to_json(orient="records", lines=True) does in pandas.'
            )
        members = [b"%b:%b" % (label, cell[2]) for label, cell in zip(labels, cells, strict=True) if cell[2]]
        if len(members) < len(cells) or sum(map(len, members)) > self._request.max_record_size:
            return cells[0][0], self._request.too_large()
        return cells[0][0], parse_object(b"{%b}" % b",".join(members), self._request)


def _cells(spool: IO[bytes]) -> Iterator[_Cell]:
    size = spool.tell()
    spool.seek(0)
    while spool.tell() < size:
        yield pickle.load(spool)
