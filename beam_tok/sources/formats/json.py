"""Reading JSON Lines, and .json files, which may hold an array of objects, indented objects or JSON Lines."""

import io
import itertools
from codecs import BOM_UTF8
from collections.abc import Iterator
from operator import itemgetter
from typing import IO, Any

import numpy as np
import orjson

from beam_tok.arrays import Ints, starts_of
from beam_tok.sources.fields import lookup_or_none, match_key
from beam_tok.sources.formats import json_records
from beam_tok.sources.formats.base import BadFile, BadRecord, Batch, FileTooLarge, Format, Record, Request, read_runs
from beam_tok.sources.formats.json_parser import Scanner, not_an_object, parse_object
from beam_tok.sources.streams import with_head


class _Lines:
    """A `Batch` of consecutive JSON lines."""

    def __init__(self, offset: int, lines: list[bytes], request: Request) -> None:
        self._offset, self._lines, self._request = offset, lines, request
        self._objects: list[dict[str, Any]] = []

    @property
    def positions(self) -> Ints:
        return self._offset + starts_of(np.fromiter(map(len, self._lines), np.int64, len(self._lines)))[:-1]

    def texts(self, field: str) -> list[bytes] | None:
        try:
            self._objects = list(map(orjson.loads, self._lines))
            return list(map(str.encode, map(itemgetter(field), self._objects)))
        except (ValueError, LookupError, TypeError):
            return None

    def values(self, field: str) -> list[Any] | None:
        try:
            return list(map(itemgetter(field), self._objects))
        except KeyError:
            keys = set().union(*self._objects)
        if "." not in field and not any(match_key(field, (key,)) for key in keys):
            return [None] * len(self._objects)
        return [lookup_or_none(each, field) for each in self._objects]

    def records(self) -> Iterator[Record]:
        for offset, line in zip(self.positions.tolist(), self._lines, strict=True):
            if not line.isspace():
                yield offset, parse_object(line, self._request)


def read_batches(stream: IO[bytes], request: Request) -> Iterator[Batch | Record]:
    if request.source.records:
        yield from json_records.read(stream, request)
        return
    for offset, lines in read_runs(stream, request.span.start, request.span.end, request.max_record_size):
        if lines is None:
            yield offset, request.too_large()
        elif isinstance(lines, list):
            yield _Lines(offset, lines, request)
        elif lines and not lines.isspace():
            yield offset, parse_object(lines, request)


JSONL = Format.of_batches(
    "jsonl",
    (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl"),
    read_batches,
    splits=lambda source: not source.records,
)


_CHUNK = 1 << 20


def _parse(content: bytes | None, request: Request) -> dict[str, Any] | BadRecord:
    if content is None:
        return request.too_large()
    if content.startswith(b"{"):
        return parse_object(content, request)
    return BadRecord("not_an_object", 'is not a JSON object. If such items are the documents, set records: ".".')


def _read_objects(stream: IO[bytes], request: Request) -> Iterator[Record]:
    """Read a sequence of objects or arrays of objects, one object at a time."""
    scanner = Scanner(stream, request.max_record_size)
    in_array = False
    while byte := scanner.peek():
        position = scanner.position
        if byte == b"{" or (in_array and byte in b'["'):
            for content in scanner.pass_value():
                yield position, _parse(content, request)
        elif in_array and (byte.isalnum() or byte == b"-"):
            scanner.pass_literal()
            yield position, not_an_object(None)
        elif byte == (b"]" if in_array else b"["):
            in_array = not in_array
            scanner.step()
        else:
            raise scanner.unexpected('a record such as {"text": ...}')
    if in_array:
        raise BadFile("ends before its array does. Fetch the file again.")


def _holds_lines(head: bytes) -> bool:
    """Return whether a .json file that starts with these bytes is JSON Lines."""
    first, newline, _ = head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")
    is_cut = not newline and len(head) == _CHUNK
    return first.startswith(b"{") and b"\r" not in first.rstrip() and (is_cut or first.rstrip().endswith(b"}"))


def _first_with_head(records: Iterator[Record], head: bytes) -> Iterator[Record]:
    """Yield the first record. If it is too large it may wrap the real records, so it carries the file's head."""
    for position, record in itertools.islice(records, 1):
        if isinstance(record, BadRecord) and record.reason == "too_large":
            record = FileTooLarge(record.reason, record.problem, head)
        yield position, record


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    if request.source.records:
        return json_records.read(stream, request)
    head = stream.read(_CHUNK)
    if request.span.start:  # only JSON Lines can be split; for other layouts the first span reads the whole file
        return JSONL.read(stream, request) if _holds_lines(head) else iter(())
    whole = io.BufferedReader(with_head(head, stream), _CHUNK)
    records = JSONL.read(whole, request) if _holds_lines(head) else _read_objects(whole, request)
    return itertools.chain(_first_with_head(records, head), records)


JSON = Format("json", (".json",), read, splits=lambda source: not source.records)
