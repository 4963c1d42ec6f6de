"""Parquet, read a row group at a time."""

import math
from collections.abc import Iterator
from typing import IO

import pyarrow.parquet as pq

from beam_tok.shards.parquet import open_parquet
from beam_tok.sources.formats.base import Format, Record, Request
from beam_tok.sources.formats.columnar import records_of, wanted_columns

_BATCH_BYTES = 2 << 20


def _start_of(group: pq.RowGroupMetaData) -> int:
    column = group.column(0)
    return int(column.dictionary_page_offset or column.data_page_offset)


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    file = open_parquet(stream)
    columns = wanted_columns(file.schema_arrow, request)
    first_row = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.num_rows and request.span.start <= _start_of(group) < (request.span.end or math.inf):
            rows_at_once = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            row = first_row
            for batch in file.iter_batches(rows_at_once, [index], columns, use_threads=False):
                yield from records_of(batch, row, request)
                row += len(batch)
        first_row += group.num_rows


FORMAT = Format(
    "parquet",
    (".parquet", ".parq", ".pq"),
    read,
    is_text=False,
    splits=lambda source: True,
    count_rows=lambda stream: open_parquet(stream).metadata.num_rows,
)
