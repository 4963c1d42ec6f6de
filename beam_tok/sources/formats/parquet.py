"""Parquet, read a row group at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import IO

import pyarrow.parquet as pq

from beam_tok.shards.parquet import open_parquet
from beam_tok.sources.formats.base import BadFile, Format, Record, Request
from beam_tok.sources.formats.columnar import records_of, wanted_columns

_BATCH_BYTES = 2 << 20


def _starts(groups: list[pq.RowGroupMetaData], file_size: int) -> list[int]:
    """Where each row group starts, going by its share of the data.

    The true offsets are in the columns' metadata, and Arrow aborts the process when asked for a damaged one.
    """
    before = list(itertools.accumulate((max(group.total_byte_size, 1) for group in groups), initial=0))
    return [file_size * size // before[-1] for size in before[:-1]]


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    file, span = open_parquet(stream), request.span
    columns = wanted_columns(file.schema_arrow, request)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    _check_count(sum(group.num_rows for group in groups), file.metadata.num_rows)
    first_row = 0
    for index, (group, start) in enumerate(zip(groups, _starts(groups, span.file.size), strict=True)):
        if group.num_rows and span.start <= start < (span.end or math.inf):
            rows_at_once = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            row = first_row
            for batch in file.iter_batches(rows_at_once, [index], columns, use_threads=False):
                yield from records_of(batch, row, request)
                row += len(batch)
            _check_count(row - first_row, group.num_rows)
        first_row += group.num_rows


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise BadFile(f"is damaged: it has {found:,} rows where its footer states {stated:,}. Fetch it again.")


FORMAT = Format(
    "parquet",
    (".parquet", ".parq", ".pq"),
    read,
    is_text=False,
    splits=lambda source: True,
    count_rows=lambda stream: open_parquet(stream).metadata.num_rows,
)
