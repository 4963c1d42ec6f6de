"""Converting between Arrow columns and the NumPy arrays that kernels and masks use."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from beam_tok.arrays import Mask

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]


def texts_of(documents: pa.Table) -> pa.Array:
    return documents["text"].chunk(0)


def as_mask(flags: pa.Array) -> Mask:
    """Convert Arrow booleans to a NumPy mask. A null counts as false."""
    return np.asarray(pc.fill_null(flags, False).to_numpy(zero_copy_only=False))


def masks_by_reason(reasons: Sequence[str | None]) -> dict[str, Mask]:
    """Return a mask for each reason, given each document's drop reason, or None for a document that stays."""
    column = np.array(reasons, dtype=object)
    return {reason: column == reason for reason in sorted(filter(None, set(reasons)))}


def is_blank(texts: pa.Array) -> Mask:
    """Mark the texts that are empty or all whitespace."""
    return ~as_mask(pc.and_(pc.greater(pc.binary_length(texts), 0), pc.invert(pc.utf8_is_space(texts))))


def utf8_of(texts: pa.Array) -> tuple[Bytes, Offsets]:
    """Return read-only views of a column of large strings. Text n is `data[offsets[n]:offsets[n + 1]]`."""
    _, offsets, data = texts.buffers()
    views = np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    for view in views:
        view.flags.writeable = False  # numba would compile each kernel a second time for writable arrays
    return views


def digest_of_texts(texts: pa.Array, suffix: bytes = b"") -> str:
    """Return one digest for a column of large strings, and for some bytes that follow it."""
    utf8, offsets = utf8_of(texts)
    digest = xxhash.xxh3_128((offsets - offsets[0]).data)
    digest.update(utf8[offsets[0] : offsets[-1]].data)
    digest.update(suffix)
    return digest.hexdigest()


def from_utf8(data: Bytes, offsets: Offsets) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
