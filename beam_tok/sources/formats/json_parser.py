"""Parsing JSON of any size one record at a time, including records that are nested at the paths in `records`.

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
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, Any

import orjson
import pydantic_core

from beam_tok.errors import listed
from beam_tok.sources.fields import is_numbered, lookup, match_top_level, missing_field, text_fields
from beam_tok.sources.formats.base import (
    VALUES_ALWAYS_ALLOWED,
    BadFile,
    BadLayout,
    BadRecord,
    MissingField,
    Record,
    Request,
    invalid_text,
    is_dense_json,
    too_many_values,
)
from beam_tok.sources.streams import FULL_OF_NULS, is_binary

MAX_DEPTH = 1024  # orjson's own limit
TOO_DEEP = f"nests more than {MAX_DEPTH} levels deep. Flatten the record."


def parse_object(content: bytes, request: Request) -> dict[str, Any] | BadRecord:
    """Parse one record. A fault is returned, not raised."""
    if len(content) > VALUES_ALWAYS_ALLOWED and is_dense_json(content, request):
        return too_many_values(request)
    try:
        record = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        return _parse_exactly(content, error.msg)
    if type(record) is not dict:
        return not_an_object(record)
    field = request.source.id_field or "id"
    # Orjson rounds integers of over 64 bits.
    if type(lookup(record, field) if "." in field else record.get(field)) is float:
        exact = _parse_exactly(content, "")
        return record if isinstance(exact, BadRecord) else exact
    return record


def _parse_exactly(content: bytes, complaint: str) -> dict[str, Any] | BadRecord:
    """Parse with a slower parser that accepts integers of any size, and the NaN and Infinity that pandas writes."""
    try:
        record = pydantic_core.from_json(content.removeprefix(BOM_UTF8), cache_strings=False)
    except ValueError:
        return _diagnose(content, complaint)
    return record if type(record) is dict else not_an_object(record)


def _diagnose(content: bytes, complaint: str) -> BadRecord:
    """Return the fault of content that neither parser accepts. `complaint` is orjson's message."""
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
        return BadLayout("invalid_json", "starts JSON that spans several lines. Set format: json.")
    if b"}\r{" in content:
        return BadLayout("invalid_json", "has records that end in a carriage return alone. Set format: json.")
    return BadRecord("invalid_json", f"is not valid JSON ({complaint}). Fix it, or fetch the file again if it is cut.")


def not_an_object(value: Any) -> BadRecord:
    if isinstance(value, list):
        return BadLayout("not_an_object", "is not a JSON object. For an array of records, set format: json.")
    return BadRecord("not_an_object", 'is not a JSON object. Write {"text": ...}.')


def partial_value(start: bytes) -> Any:
    """Parse as much of a value as its first bytes hold, or return None.

    Invalid text is replaced so that it doesn't hide the value's shape. Only that shape is exact.
    """
    try:
        text = start.decode("utf-8-sig", "replace").replace("\\ud", "\\u0").replace("\\uD", "\\u0")
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


# Scanning JSON that is not one record a line.

_CHUNK = 1 << 20
_LONGEST_LITERAL = 1000
# No group here is possessive: before Python 3.11.5, such a group can end in the wrong place.
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"(?:[^"\\]++|\\.)*")*', re.S)
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*', re.S)
_LITERAL = re.compile(rb"[\w.+-]*+")
_SEPARATORS = re.compile(rb"[\s,]*+")


class Scanner:
    """Moves through JSON of any size and finds where each value ends, with at most one value in memory."""

    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._buffer = bytearray(stream.read(_CHUNK))
        self._offset = 0  # the buffer's offset in the file
        self._at = len(BOM_UTF8) if self._buffer.startswith(BOM_UTF8) else 0
        self._keep_from: int | None = None

    @property
    def position(self) -> int:
        return self._offset + self._at

    def _refill(self) -> bool:
        passed = self._at if self._keep_from is None else self._keep_from - self._offset
        del self._buffer[:passed]
        self._offset += passed
        self._at -= passed
        chunk = self._stream.read(_CHUNK)
        self._buffer += chunk
        return bool(chunk)

    def _skip(self, pattern: re.Pattern[bytes]) -> bytes:
        """Move past what the pattern matches, and return the next byte, or b"" at the end of the buffer."""
        self._at = pattern.match(self._buffer, self._at).end()  # type: ignore[union-attr]  # it can match nothing
        return bytes(self._buffer[self._at : self._at + 1])

    def peek(self) -> bytes:
        """Move past white space and commas, and return the next byte, or b"" at the end of the file."""
        while not (byte := self._skip(_SEPARATORS)) and self._refill():
            pass
        return byte

    def step(self) -> None:
        self._at += 1

    def pass_literal(self) -> None:
        while not self._skip(_LITERAL) and self._refill():
            pass

    def pass_value(self, *, keeps: bool = True) -> Iterator[bytes | None]:
        """Move past an object, array or string. Yield its bytes, or None as soon as it proves too large."""
        start = self.position
        self._keep_from = start if keeps else None
        in_string = self._buffer[self._at] == ord('"')
        depth = 0 if in_string else 1
        self.step()
        while True:
            byte = self._skip(_REST_OF_STRING if in_string else _UP_TO_A_BRACKET)
            if self._keep_from is not None and self.position - start >= self._limit:
                self._keep_from = None
                yield None
            if byte in (b"", b"\\"):
                if not self._refill():
                    raise BadFile(f"ends inside the record that starts at byte {start:,}. Fetch the file again.")
                continue
            self._at += 1
            if byte == b'"':
                in_string = not in_string
            else:
                depth += 1 if byte in b"{[" else -1
            if depth > MAX_DEPTH:
                raise BadFile(f"at byte {start:,} {TOO_DEEP}")
            if depth == 0:
                break
        if self._keep_from is not None:
            self._keep_from = None
            yield bytes(self._buffer[start - self._offset : self._at])

    def unexpected(self, expected: str) -> BadFile:
        if not (byte := self.peek()):
            return BadFile(f"ends where {expected} should come. Fetch the file again.")
        return BadFile(
            f"has {repr(byte)[1:]} at byte {self.position:,}, where {expected} should start. "
            "Repair it, or set format, encoding or compression to what the file is."
        )

    def _fill(self, size: int) -> None:
        while len(self._buffer) - self._at < size and self._refill():
            pass

    def _ahead(self, size: int) -> bytes:
        self._fill(size)
        return bytes(self._buffer[self._at : self._at + size])

    def start_of_value(self, size: int) -> bytes:
        """Return the next object or array, or its first `size` bytes, without moving past it."""
        self._fill(size)
        end, stop, depth = self._at, min(self._at + size, len(self._buffer)), 0
        while (passed := _UP_TO_A_BRACKET.match(self._buffer, end, stop)) and (end := passed.end()) < stop:
            if self._buffer[end] == ord('"'):  # this string continues past `stop`
                break
            depth += 1 if self._buffer[end] in b"{[" else -1
            end += 1
            if not depth:
                return bytes(self._buffer[self._at : end])
        return self._ahead(size)

    def value(self) -> bytes | None:
        """Move past the next value, and return its bytes, or None if it is too large."""
        if self.peek() in (b"{", b"[", b'"'):
            (content,) = self.pass_value()
            return content
        literal = _LITERAL.match(self._ahead(_LONGEST_LITERAL))[0]  # type: ignore[index]  # it can match nothing
        if not literal:
            raise self.unexpected("a value")
        self.pass_literal()
        return literal if len(literal) < _LONGEST_LITERAL else None

    def skip_value(self) -> None:
        if self.peek() in (b"{", b"[", b'"'):
            next(self.pass_value(keeps=False), None)
        else:
            self.value()

    def entries(self) -> Iterator[str | None]:
        """Yield before each value of an object or array, with its key if it has one.

        The caller must move past the value.
        """
        closing = b"}" if self.peek() == b"{" else b"]"
        self.step()
        while self.peek() != closing:
            key = self._key() if closing == b"}" else None
            if not self.peek():
                raise self.unexpected("a value")
            yield key
        self.step()

    def _key(self) -> str:
        if self.peek() != b'"':
            raise self.unexpected("a key")
        position = self.position
        try:
            key: str = orjson.loads(self.value() or b"")
        except orjson.JSONDecodeError:
            raise BadFile(f"has a key at byte {position:,} that is too long, or not valid text. Repair it.") from None
        if self.peek() != b":":
            raise self.unexpected("a colon and a value")
        self.step()
        self.peek()
        return key


# Records that are nested inside JSON values.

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
