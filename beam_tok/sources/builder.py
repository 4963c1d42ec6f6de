"""Collecting documents and bad records into one block, and deciding when it is full.

A block is full when its text reaches `block_size`, or when the weight of its other columns does (see `Weights`).
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.arrays import Ints, pooled
from beam_tok.block import COLUMN_TYPES, DROPPED, PLACE, ROW, Block, BlockKey, File
from beam_tok.output.folder import BAD_RECORDS
from beam_tok.sources.fields import Column, column_value
from beam_tok.sources.formats.base import BadRecord, Batch, NoDocument
from beam_tok.sources.formats.registry import has_lines

LIGHT = 256  # bytes of each document's columns that don't count, so that an id, a URL and a score don't end a block
_NUMBER_SIZE = 8


def size_of(values: Iterable[Any]) -> int:
    """Return the approximate bytes that a document's column values take."""
    size = 0
    for value in values:
        if type(value) is not str:
            size += _NUMBER_SIZE
        else:
            size += len(value) if value.isascii() else len(value.encode(errors="replace"))
    return size


def most_size_of(column: list[Any]) -> int:
    """Return an upper bound on `size_of` for any one value of a column."""
    texts = list(filter(None, column)) if str in map(type, column) else []
    measured = texts if all(map(str.isascii, texts)) else (text.encode(errors="replace") for text in texts)
    return max(_NUMBER_SIZE, max(map(len, measured), default=0))


class Weights(NamedTuple):
    """Computes how much a document's id and other columns add to the size of its block."""

    piece_size: int | None = None  # bytes of text in a packed row; each row repeats the document's columns

    def of(self, column_size: Any, text_size: Any) -> Any:
        """Return the weight of columns that take at least `LIGHT` bytes. The arguments are numbers or arrays."""
        return (column_size - LIGHT) * (1 + text_size // self.piece_size if self.piece_size else 1)

    def of_rows(self, columns: pa.Table, text_sizes: Ints) -> Ints:
        """Return the weight of each row of a table of columns."""
        sizes = np.zeros(len(columns), np.int64)
        for column in columns.columns:
            is_text = pa.types.is_large_string(column.type)
            sizes += pc.fill_null(pc.binary_length(column), _NUMBER_SIZE).to_numpy() if is_text else _NUMBER_SIZE
        return np.asarray(self.of(np.maximum(sizes, LIGHT), text_sizes))


_ID = Column("id", "id", "string")
_PYTHON_TYPES = {"string": str, "bool": bool, "float": float}  # int is left out, since a value may not fit 64 bits


class Documents(NamedTuple):
    """Many documents, stored column by column."""

    text: bytes  # all the texts, concatenated
    sizes: Ints
    ids: list[str]
    columns: list[list[Any]]
    positions: Ints


def documents_of(batch: Batch, text_field: str, id_field: str, columns: Sequence[Column]) -> Documents | None:
    """Convert a whole batch of records to documents, which is much faster than converting them one by one.

    Return None if any record is bad, holds a NUL or has large columns. The reader then takes the records one by one.
    """
    if (texts := batch.texts(text_field)) is None or 0 in (text := b"".join(texts)):
        return None
    given = batch.values(id_field)
    if given is None or float in map(type, given):  # orjson parses an integer of over 64 bits as a float
        return None
    ids = _converted(given, _ID)
    values = [_converted(batch.values(each.field), each) if each.field else [None] * len(texts) for each in columns]
    if ids is None or None in values:
        return None
    if not any(ids):
        ids = list(map(xxhash.xxh3_128_hexdigest, texts))
    elif not all(ids):
        ids = [id or xxhash.xxh3_128_hexdigest(own) for id, own in zip(ids, texts, strict=True)]
    kept = [own for own in values if own is not None]
    if sum(map(most_size_of, (ids, *kept))) > LIGHT:
        return None
    return Documents(text, np.fromiter(map(len, texts), np.int64, len(texts)), ids, kept, batch.positions)


def _converted(values: list[Any] | None, column: Column) -> list[Any] | None:
    """Convert values to the column's type. Return None if one of them doesn't fit."""
    if values is None or set(map(type, values)) <= {_PYTHON_TYPES.get(column.type), type(None)}:
        return values
    try:
        return [column_value(value, column) for value in values]
    except BadRecord:
        return None


MAX_RECORDS_IN_BLOCK = 500_000  # bounds the memory that very short records take
_SURELY_LIGHT = LIGHT // 4  # characters, which take up to four bytes each

Document = tuple[bytes, str, list[Any]]  # text, id and kept columns


class BlockBuilder:
    """Collects the records of one block. `room` is the first size of the buffer for its text."""

    def __init__(
        self, key: BlockKey, columns: tuple[Column, ...], weights: Weights, block_size: int, room: int
    ) -> None:
        self.key, self._columns = key, columns
        self._weights, self._block_size = weights, block_size
        self.size = self.records = self._column_weight = 0
        self.is_full = False
        self._text = pooled(room, np.uint8).data
        self._ends = array("q", [0])
        self._ids: list[str] = []
        self._values: list[list[Any]] = [[] for _ in self._columns]
        self._places = array("Q")
        self._bad: list[bytes] = []
        self._drops: Counter[str] = Counter()
        self._file: File | None = None
        self._file_place = 0

    def add(self, file: File, position: int, document: Document | BadRecord) -> None:
        """Add a document, or count a record that gave none."""
        self.records += 1
        if self.records >= MAX_RECORDS_IN_BLOCK:
            self.is_full = True
        if file is not self._file:
            self._file, self._file_place = file, file_place(self.key.source, file)
        if isinstance(document, BadRecord):
            self._drops[DROPPED + document.reason] += 1
            if isinstance(document, NoDocument):
                return
            self._bad.append(bad_record_line(file, position, document))
            return
        text, id, values = document
        end = self._append(text)
        if (values or len(id) > _SURELY_LIGHT) and (columns := size_of((id, *values))) > LIGHT:
            self._column_weight += self._weights.of(columns, len(text))
        if end >= self._block_size or self._column_weight >= self._block_size:
            self.is_full = True
        self._ends.append(end)
        self._ids.append(id)
        for column, value in zip(self._values, values, strict=True):
            column.append(value)
        self._places.append(self._file_place + position)

    def add_all(self, file: File, documents: Documents | None) -> bool:
        """Add a batch of documents, and return whether that was possible.

        A batch that would fill the block is not added: its records must come one by one, so that the block ends at the
        right one.
        """
        if documents is None or self.is_full or self.size + len(documents.text) >= self._block_size:
            return False
        if self.records + len(documents.ids) >= MAX_RECORDS_IN_BLOCK:
            return False
        self.records += len(documents.ids)
        self._ends.frombytes((self.size + np.cumsum(documents.sizes)).tobytes())
        self._append(documents.text)
        self._ids += documents.ids
        for column, values in zip(self._values, documents.columns, strict=True):
            column += values
        place = np.uint64(file_place(self.key.source, file))
        self._places.frombytes((documents.positions.astype(np.uint64) + place).tobytes())
        return True

    def _append(self, text: bytes) -> int:
        end = self.size + len(text)
        if end > len(self._text):
            self._text, filled = pooled(end + self.size, np.uint8).data, self._text[: self.size]
            self._text[: self.size] = filled
        self._text[self.size : end] = text
        self.size = end
        return end

    def finish(self, *, last: bool) -> Block:
        count, offsets = len(self._ids), pa.py_buffer(np.array(self._ends, np.int64))
        columns = {
            "id": pa.array(self._ids, pa.large_string()),
            "text": pa.LargeStringArray.from_buffers(count, offsets, pa.py_buffer(self._text[: self.size])),
            "source": pa.repeat(pa.scalar(self.key.source, pa.large_string()), count),
        }
        for column, values in zip(self._columns, self._values, strict=True):
            columns[column.name] = pa.array(values, COLUMN_TYPES[column.type])
        table = pa.table({**columns, ROW: np.arange(count), PLACE: np.array(self._places, np.uint64)})
        block = Block(self.key, table, last=last).counted(
            documents_read=self.records, bytes_read=self.size, bad_records=len(self._bad), **self._drops
        )
        if not self._bad:
            return block
        return block.with_side_file(f"{BAD_RECORDS}/{self.key.name}.jsonl", b"".join(self._bad))


def bad_record_line(file: File, position: int, bad: BadRecord) -> bytes:
    """Return the record's line in the output's list of bad records."""
    where = {"byte": position} if has_lines(file) else {"row": position + 1}
    entry = {"file": file.path, **where, "reason": bad.reason, "problem": bad.problem}
    return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)


def file_place(source: str, file: File) -> int:
    """Return a number for the file that doesn't change when the corpus is moved.

    A record's `PLACE` is this number plus its position in the file.
    """
    member = f" {file.within.number}" if file.within else ""
    return xxhash.xxh3_64_intdigest(f"{source} {file.name} {file.size}{member}".encode()) >> 1
