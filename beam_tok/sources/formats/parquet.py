"""Parquet, read a row group at a time."""

import bisect
import io
import itertools
import threading
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow.parquet as pq
import xxhash

from beam_tok.blocks import File
from beam_tok.shards.chunks import fetching
from beam_tok.shards.parquet import open_parquet
from beam_tok.sources.formats.base import BadFile, Batch, Format, Record, Request
from beam_tok.sources.formats.columnar import ROWS_AT_ONCE, batches_of, shared_size, wanted_columns
from beam_tok.storage import is_local

_BATCH_BYTES = 2 << 20
_WORST_BATCH_BYTES = 128 << 20
_FEW_ROWS = 2048  # in such a group, batches that allow for the worst are still large enough to be fast
_ROWS_OF_UNKNOWN_SIZE = 16
_MANY_GROUPS = 100
_FOOTERS_KEPT = 2
_MARK = b"PAR1"


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    starts: list[int]  # of the row groups, in bytes
    first_rows: list[int]


_footers: dict[tuple[File, bytes], _Footer] = {}
_footers_lock = threading.Lock()


def _read_footer(stream: IO[bytes], file: File) -> _Footer:
    """A row group's start goes by its share of the data.

    The true offsets are in the columns' metadata, and Arrow aborts the process when asked for a damaged one.
    """
    metadata = open_parquet(stream).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    first_rows = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    _check_count(first_rows[-1], metadata.num_rows)
    before = list(itertools.accumulate((max(group.total_byte_size, 1) for group in groups), initial=0))
    return _Footer(metadata, [file.size * size // before[-1] for size in before[:-1]], first_rows)


def _footer_bytes(stream: IO[bytes], size: int) -> bytes:
    """Return the footer with its length and the closing mark, or nothing if the file doesn't end like Parquet."""
    stream.seek(max(size - 8, 0))
    end = stream.read(8)
    length = int.from_bytes(end[:4], "little") + 8
    if end[4:] != _MARK or length > size:
        return b""
    stream.seek(size - length)
    return stream.read(length)


def _footer(stream: IO[bytes], file: File) -> _Footer:
    """Each of a file's units needs its footer, and both grow with the file. So a long one is parsed once.

    A local one is still read each time, since the file may have been replaced by one of the same size and time.
    """
    stored = _footer_bytes(stream, file.size) if is_local(file.path) and not file.within else b""
    key = file, xxhash.xxh3_128_digest(stored)
    if footer := _footers.get(key):
        return footer
    footer = _read_footer(io.BytesIO(_MARK + stored) if stored else stream, file)
    if len(footer.starts) >= _MANY_GROUPS and (file.version or file.path.startswith("hf://")):
        with _footers_lock:
            _footers[key] = footer
            if len(_footers) > _FOOTERS_KEPT:
                del _footers[next(iter(_footers))]
    return footer


def read_batches(stream: IO[bytes], request: Request) -> Iterator[Batch | Record]:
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
    """A group's stated size counts a repeated value once, so each of its rows may be as large as all of it."""
    group = metadata.row_group(index)
    size = max(group.total_byte_size, 1)
    usual = min(ROWS_AT_ONCE, group.num_rows, _BATCH_BYTES * group.num_rows // size)
    safe = _WORST_BATCH_BYTES // size
    if safe < usual and group.num_rows > _FEW_ROWS:
        repeated = _repeated_size(stream, metadata, index, columns)
        safe = max(safe, _ROWS_OF_UNKNOWN_SIZE) if repeated is None else _WORST_BATCH_BYTES // max(repeated, 1)
    return int(max(1, min(usual, safe)))


def _repeated_size(stream: IO[bytes], metadata: pq.FileMetaData, index: int, columns: list[str]) -> int | None:
    """The most that a row can take from the group's dictionaries, which come whole with its first row."""
    encoded = open_parquet(stream, metadata, dictionaries=range(metadata.num_columns))
    try:
        first = next(encoded.iter_batches(1, [index], columns, use_threads=False), None)
    except OSError:  # Arrow can't read delta encodings so. Damage shows again in the real read
        return None
    return None if first is None else sum(map(shared_size, first.columns))


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise BadFile(f"is damaged: it has {found:,} rows where its footer states {stated:,}. Fetch it again.")


FORMAT = Format.of_batches(
    "parquet",
    (".parquet", ".parq", ".pq"),
    read_batches,
    is_text=False,
    splits=lambda source: True,
    count_rows=lambda stream: open_parquet(stream).metadata.num_rows,
)
