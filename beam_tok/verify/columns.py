"""The columns that `keep_columns` names."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import xxhash

from beam_tok.blocks import Ints
from beam_tok.inspection.output import Output
from beam_tok.shards.parquet import OUR_COLUMNS


def kept_names(output: Output) -> list[str]:
    """Their names in the files. Each file has those of all sources."""
    fields = (field for source in output.settings.sources for field in source.keep_columns)
    names = (
        f"original_{field}" if field.lower() in OUR_COLUMNS or field.startswith("_") else field for field in fields
    )
    return list(dict.fromkeys(names))


def names_to_check(output: Output, schema: pa.Schema) -> list[str]:
    """A user's own step may use a column and then remove it."""
    may_be_removed = output.plan and output.plan.is_users_pipeline
    return [name for name in kept_names(output) if name in schema.names or not may_be_removed]


def is_kept_type(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.int64(), pa.float64(), pa.bool_())


def value_hashes(columns: Sequence[pa.Array | pa.ChunkedArray], count: int) -> Ints:
    """A number for each document or piece. Unlike its values, that is small, and equals itself even for NaN."""
    if not columns:
        return np.zeros(count, np.uint64)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64, count)
