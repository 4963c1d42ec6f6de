"""Parsing JSON of any size one record at a time."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, Any

import orjson
import pydantic_core

from beam_tok.sources.fields import lookup
from beam_tok.sources.formats.base import (
    VALUES_ALWAYS_ALLOWED,
    BadFile,
    BadLayout,
    BadRecord,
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
