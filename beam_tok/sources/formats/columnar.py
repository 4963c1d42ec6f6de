"""Reading Parquet a row group at a time, and Arrow IPC in its file form (Feather) and its stream form."""

import bisect
import io
import itertools
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from beam_tok.arrays import Ints
from beam_tok.block import File
from beam_tok.output.parquet import fetching, open_parquet
from beam_tok.sources.fields import (
    lookup_or_none,
    match_top_level,
    may_be_absent,
    missing_field,
    missing_text,
    partition_of,
    text_fields,
)
from beam_tok.sources.formats.base import BadFile, BadRecord, Batch, Format, MissingField, Record, Request
from beam_tok.storage import is_local

ROWS_AT_ONCE = 1024
_BYTES_AT_ONCE = 16 << 20
AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}


def wanted_columns(schema: pa.Schema, request: Request) -> list[str]:
    """Return the columns to read. Raise an error if a required one is missing or ambiguous."""
    found = {field: match_top_level(field, tuple(schema.names)) for field in request.wanted}
    for field, setting in request.required.items():
        if found[field] is None and not may_be_absent(field, setting, schema.names):
            raise MissingField(missing_field(field, setting, [*schema.names, *partition_of(request.span.file.path)]))
    if not any(found[field] for field in text_fields(request.source)):
        raise MissingField(missing_text(request.source, schema.names))
    columns = list(dict.fromkeys(filter(None, found.values())))
    if twice := [name for name in columns if schema.names.count(name) > 1]:
        raise BadFile(f'has two columns named "{twice[0]}". Rename one.')
    return columns


def shared_size(column: pa.Array) -> int:
    """Estimate the most bytes that a row takes from values that many rows share, as in a dictionary."""
    if isinstance(column, pa.DictionaryArray):
        return _longest(column.dictionary)
    if isinstance(column, pa.RunEndEncodedArray):
        return _longest(column.values)
    if isinstance(column, pa.StringViewArray | pa.BinaryViewArray):
        return _longest(column)
    if isinstance(column, pa.StructArray):
        return sum(shared_size(column.field(index)) for index in range(column.type.num_fields))
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return shared_size(column.values) * -(-len(column.values) // max(len(column), 1))
    return 0


def _longest(values: pa.Array) -> int:
    """Return the size of the longest string in an array, or 0 if it holds no strings."""
    # A view is four int32s, and the first is its length.
    if len(values) and values.type in (pa.string_view(), pa.binary_view()):
        return int(np.frombuffer(values.buffers()[1], np.int32, 4 * len(values), 16 * values.offset)[::4].max())
    if values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.max(pc.binary_length(values)).as_py() or 0
    return 0


def _rows_at_once(batch: pa.RecordBatch, request: Request) -> int:
    size = batch.nbytes
    if size > request.max_record_size:
        return 1
    row_size = size // max(len(batch), 1) + sum(map(shared_size, batch.columns))
    return int(min(ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(row_size, 1)))


class _Rows:
    """A `Batch` of Arrow rows."""

    def __init__(self, rows: pa.RecordBatch, first: int, request: Request) -> None:
        self._rows, self._first, self._request = rows, first, request

    @property
    def positions(self) -> Ints:
        return np.arange(self._first, self._first + len(self._rows))

    def texts(self, field: str) -> list[bytes] | None:
        column = self._rows[field] if field in self._rows.column_names else None
        if column is None or column.type not in AS_BYTES or column.null_count:
            return None
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return None
        return list(column.view(AS_BYTES[column.type]).to_numpy(zero_copy_only=False))

    def values(self, field: str) -> list[Any] | None:
        if (name := match_top_level(field, tuple(self._rows.column_names))) is None:
            return [None] * len(self._rows)
        try:
            values: list[Any] = self._rows[name].to_pylist()
        except (ValueError, OverflowError):
            return None
        return values if name == field else [lookup_or_none({name: value}, field) for value in values]

    def records(self) -> Iterator[Record]:
        try:
            records = self._rows.to_pylist()
        except (ValueError, OverflowError):
            records = [_one_record(self._rows.slice(row, 1), self._request) for row in range(len(self._rows))]
        return enumerate(records, self._first)


def batches_of(batch: pa.RecordBatch, first_row: int, request: Request) -> Iterator[Batch | Record]:
    """Cut an Arrow batch into batches that are small enough to convert to Python objects."""
    step = _rows_at_once(batch, request)
    for start in range(0, len(batch), step):
        rows, first = batch.slice(start, step), first_row + start
        yield _Rows(rows, first, request) if len(rows) > 1 else (first, _one_record(rows, request))


def _one_record(row: pa.RecordBatch, request: Request) -> dict[str, object] | BadRecord:
    if row.nbytes > request.max_record_size and _decoded(row).nbytes > request.max_record_size:
        return request.too_large()
    try:
        return dict(row.to_pylist()[0])
    except UnicodeDecodeError:
        return BadRecord("invalid_utf8", "holds text that is not valid UTF-8. Write the file again.")
    except (ValueError, OverflowError) as error:
        return BadRecord("wrong_type", f"holds a value that can't be read ({error}). Write the file again.")


def _decoded(row: pa.RecordBatch) -> pa.RecordBatch:
    """Decode a row's dictionary columns, so that its size doesn't include the whole dictionary."""
    columns = [column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in row.columns]
    return pa.record_batch(columns, names=row.schema.names)


# Parquet.

_BATCH_BYTES = 2 << 20
_WORST_BATCH_BYTES = 128 << 20
_FEW_ROWS = 2048  # in a row group this small, batches sized for the worst case are still fast enough
_ROWS_OF_UNKNOWN_SIZE = 16
_MANY_GROUPS = 100
_FOOTERS_KEPT = 2
_PARQUET_MAGIC = b"PAR1"


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    starts: list[int]  # the approximate byte offset of each row group
    first_rows: list[int]


_footers: dict[tuple[File, bytes], _Footer] = {}
_footers_lock = threading.Lock()


def _read_footer(stream: IO[bytes], file: File) -> _Footer:
    """Parse a Parquet footer, and estimate where each row group starts from its share of the data.

    The true offsets are in the columns' metadata, but Arrow aborts the process when it is asked for a damaged one.
    """
    metadata = open_parquet(stream).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    first_rows = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    _check_count(first_rows[-1], metadata.num_rows)
    before = list(itertools.accumulate((max(group.total_byte_size, 1) for group in groups), initial=0))
    return _Footer(metadata, [file.size * size // before[-1] for size in before[:-1]], first_rows)


def _footer_bytes(stream: IO[bytes], size: int) -> bytes:
    """Return the footer with its length and closing magic bytes, or b"" if the file doesn't end like Parquet."""
    stream.seek(max(size - 8, 0))
    end = stream.read(8)
    length = int.from_bytes(end[:4], "little") + 8
    if end[4:] != _PARQUET_MAGIC or length > size:
        return b""
    stream.seek(size - length)
    return stream.read(length)


def _footer(stream: IO[bytes], file: File) -> _Footer:
    """Return a file's parsed footer, from a cache if it is long.

    Each unit of a file needs the footer, and both their number and its size grow with the file. A local file's footer
    is still read each time for the cache key, since the file may have been replaced by one of the same size and time.
    """
    stored = _footer_bytes(stream, file.size) if is_local(file.path) and not file.within else b""
    key = file, xxhash.xxh3_128_digest(stored)
    if footer := _footers.get(key):
        return footer
    footer = _read_footer(io.BytesIO(_PARQUET_MAGIC + stored) if stored else stream, file)
    if len(footer.starts) >= _MANY_GROUPS and (file.version or file.path.startswith("hf://")):
        with _footers_lock:
            _footers[key] = footer
            if len(_footers) > _FOOTERS_KEPT:
                del _footers[next(iter(_footers))]
    return footer


def read_parquet_batches(stream: IO[bytes], request: Request) -> Iterator[Batch | Record]:
    """Read the row groups that start in the span."""
    span = request.span
    metadata, starts, first_rows = _footer(stream, span.file)
    columns = wanted_columns(open_parquet(stream, metadata).schema_arrow, request)
    end = bisect.bisect_left(starts, span.end) if span.end else len(starts)
    own = range(bisect.bisect_left(starts, span.start), end)
    with_rows = (index for index in own if first_rows[index + 1] != first_rows[index])
    for index, file in fetching(stream, metadata, with_rows, columns, may_stop=bool(request.source.limit)):
        row = first_rows[index]
        for batch in file.iter_batches(_batch_rows(stream, metadata, index, columns), [index], columns, False):
            yield from batches_of(batch, row, request)
            row += len(batch)
        _check_count(row - first_rows[index], first_rows[index + 1] - first_rows[index])


def _batch_rows(stream: IO[bytes], metadata: pq.FileMetaData, index: int, columns: list[str]) -> int:
    """Choose how many rows of a row group to decode at a time, so that memory stays bounded.

    A group's stated size counts a repeated value once, so in the worst case each row is as large as the whole group.
    """
    group = metadata.row_group(index)
    size = max(group.total_byte_size, 1)
    usual = min(ROWS_AT_ONCE, group.num_rows, _BATCH_BYTES * group.num_rows // size)
    safe = _WORST_BATCH_BYTES // size
    if safe < usual and group.num_rows > _FEW_ROWS:
        repeated = _repeated_size(stream, metadata, index, columns)
        safe = max(safe, _ROWS_OF_UNKNOWN_SIZE) if repeated is None else _WORST_BATCH_BYTES // max(repeated, 1)
    return int(max(1, min(usual, safe)))


def _repeated_size(stream: IO[bytes], metadata: pq.FileMetaData, index: int, columns: list[str]) -> int | None:
    """Return the most bytes that a row can take from the group's dictionaries, or None if that can't be found out.

    Reading the first row loads the whole dictionaries.
    """
    encoded = open_parquet(stream, metadata, dictionaries=range(metadata.num_columns))
    try:
        first = next(encoded.iter_batches(1, [index], columns, use_threads=False), None)
    except OSError:  # Arrow can't read delta encodings as dictionaries; real damage is reported by the later read
        return None
    return None if first is None else sum(map(shared_size, first.columns))


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise BadFile(f"is damaged: it has {found:,} rows where its footer states {stated:,}. Fetch it again.")


PARQUET = Format.of_batches(
    "parquet",
    (".parquet", ".parq", ".pq"),
    read_parquet_batches,
    is_text=False,
    splits=lambda source: True,
    count_rows=lambda stream: open_parquet(stream).metadata.num_rows,
)


# Arrow IPC.

_ARROW_FILE_MAGIC = b"ARROW1"


def read_arrow_batches(stream: IO[bytes], request: Request) -> Iterator[Batch | Record]:
    is_file_form = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if is_file_form else pa.ipc.open_stream(stream)
    columns = wanted_columns(reader.schema, request)
    row = 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file_form else reader:
        wanted = batch.select(columns)
        _check_offsets(wanted)
        yield from batches_of(wanted, row, request)
        row += len(batch)


def _check_offsets(batch: pa.RecordBatch) -> None:
    """Validate a batch. Arrow trusts the offsets in a file, and damaged ones would crash the process."""
    for column in batch.columns:
        as_bytes = AS_BYTES.get(column.type)
        column.validate()
        # Invalid text is one bad record, not a bad file.
        (column.view(as_bytes) if as_bytes else column).validate(full=True)


ARROW = Format.of_batches(
    "arrow",
    (".arrow", ".feather", ".ipc", ".arrows"),
    read_arrow_batches,
    is_text=False,
)
