"""A .json file, which may hold an array of objects, indented objects, or JSON Lines."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, Any

from beam_tok.sources.formats import jsonl
from beam_tok.sources.formats.base import BadFile, BadRecord, Format, Record, Request
from beam_tok.sources.streams import with_head

_CHUNK = 1 << 20
# No group here is possessive: before Python 3.11.5, such a group can end in the wrong place.
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"(?:[^"\\]++|\\.)*")*', re.S)
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*', re.S)
_LITERAL = re.compile(rb"[\w.+-]*+")
_SEPARATORS = re.compile(rb"[\s,]*+")


class _Scanner:
    """Finds where each object ends, holding one object at a time. The JSON Lines parser then reads it."""

    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._buffer = bytearray(stream.read(_CHUNK))
        self._offset = 0  # of the buffer, in the file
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
        """Move past what matches, and return the next byte; nothing at the end of the buffer."""
        self._at = pattern.match(self._buffer, self._at).end()  # type: ignore[union-attr]  # it can match nothing
        return bytes(self._buffer[self._at : self._at + 1])

    def peek(self) -> bytes:
        while not (byte := self._skip(_SEPARATORS)) and self._refill():
            pass
        return byte

    def step(self) -> None:
        self._at += 1

    def pass_literal(self) -> None:
        while not self._skip(_LITERAL) and self._refill():
            pass

    def pass_value(self) -> Iterator[bytes | None]:
        """Yield the bytes of an object, array or string, or None as soon as it proves too large; then move past it."""
        start = self._keep_from = self.position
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
            if depth > jsonl.MAX_DEPTH:
                raise BadFile(f"at byte {start:,} {jsonl.TOO_DEEP}")
            if depth == 0:
                break
        if self._keep_from is not None:
            self._keep_from = None
            yield bytes(self._buffer[start - self._offset : self._at])


def _parse(content: bytes | None, request: Request) -> dict[str, Any] | BadRecord:
    if content is None:
        return request.too_large()
    return jsonl.parse_object(content, request) if content.startswith(b"{") else jsonl.not_an_object(None)


def _read_objects(stream: IO[bytes], request: Request) -> Iterator[Record]:
    scanner = _Scanner(stream, request.max_record_size)
    in_array = False
    while byte := scanner.peek():
        position = scanner.position
        if byte == b"{" or (in_array and byte in b'["'):
            for content in scanner.pass_value():
                yield position, _parse(content, request)
        elif in_array and (byte.isalnum() or byte == b"-"):
            scanner.pass_literal()
            yield position, jsonl.not_an_object(None)
        elif byte == (b"]" if in_array else b"["):
            in_array = not in_array
            scanner.step()
        else:
            raise BadFile(
                f'has {repr(byte)[1:]} at byte {position:,}, where a record such as {{"text": ...}} should start. '
                "Mend it, or set format, encoding or compression to what the file is."
            )
    if in_array:
        raise BadFile("ends before its array does. Fetch the file again.")


def _holds_lines(head: bytes) -> bool:
    first, newline, _ = head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")
    is_cut = not newline and len(head) == _CHUNK
    return first.startswith(b"{") and b"\r" not in first.rstrip() and (is_cut or first.rstrip().endswith(b"}"))


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    head = stream.read(_CHUNK)
    if request.span.start:  # only lines can be read from the middle; otherwise the first span reads everything
        return jsonl.read(stream, request) if _holds_lines(head) else iter(())
    whole = io.BufferedReader(with_head(head, stream), _CHUNK)
    return jsonl.read(whole, request) if _holds_lines(head) else _read_objects(whole, request)


FORMAT = Format("json", (".json",), read, splits=lambda source: True)
