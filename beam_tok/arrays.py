"""Small tools for NumPy arrays and Arrow tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.errors import RunError

Ints = NDArray[np.integer[Any]]
Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]


def to_mask(flags: Any, length: int) -> Mask:
    """Convert booleans from Arrow, NumPy or a list to a mask, and check its length. A null counts as false."""
    if isinstance(flags, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(flags.type):
        flags = flags.fill_null(False).to_numpy(zero_copy_only=False)
    mask = np.asarray(flags)
    if mask.shape != (length,) or (length and mask.dtype != bool):
        raise RunError(
            f"A mask must hold True or False for each of the {length:,} documents, "
            f"but this one has {mask.size:,} values of type {mask.dtype}."
        )
    return mask.astype(bool, copy=False)


def pooled(count: int, dtype: type) -> NDArray[Any]:
    """Allocate an uninitialized array from Arrow's memory pool.

    The pool reuses what the previous block freed. With `np.empty`, fresh pages cost a tenth of a run's time.
    """
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def starts_of(lengths: Ints | Sequence[int]) -> NDArray[np.int64]:
    """Return where items of these lengths start when laid end to end, followed by where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def runs_of(lengths: Ints, most: int) -> list[slice]:
    """Group items into consecutive runs whose lengths add up to at most `most`. A longer item is a run by itself."""
    starts = starts_of(lengths)
    runs, first = [], 0
    while first < len(lengths):
        end = max(first + 1, int(np.searchsorted(starts, starts[first] + most, side="right")) - 1)
        runs.append(slice(first, end))
        first = end
    return runs


def document_columns(table: pa.Table) -> pa.Table:
    """Return the table without our internal columns, whose names start with an underscore."""
    return table.select([name for name in table.column_names if not name.startswith("_")])


def grouped(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct key, with the indices at which it occurs."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def ipc_buffer(table: pa.Table, compression: str | None = None) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def to_ipc(table: pa.Table) -> bytes:
    """Serialize only the table's own rows. Pickling a slice would include its parent's whole buffer."""
    return bytes(ipc_buffer(table).to_pybytes())


def from_ipc(content: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
