"""Finding equal values in plain arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask


def column(table: pa.Table, name: str) -> NDArray[Any]:
    return np.asarray(table[name].to_numpy())


def starts_of_runs(*sorted_columns: Ints) -> Mask:
    """Mark each row that differs from the one before it."""
    starts = np.ones(len(sorted_columns[0]), bool)
    starts[1:] = np.logical_or.reduce([values[1:] != values[:-1] for values in sorted_columns])
    return starts


def first_of_each(key: Ints, rest: Ints) -> Ints:
    """Return, for each row, the first row with the same two values."""
    firsts, in_order = np.arange(len(key)), np.sort(key)
    if (in_order[1:] != in_order[:-1]).all():
        return firsts
    order = np.argsort(key)
    is_alone = starts_of_runs(in_order)
    is_alone[:-1] &= is_alone[1:]
    shared = order[~is_alone]  # most keys stand alone, and one quick sort is all that those need
    shared = shared[np.lexsort((shared, rest[shared], key[shared]))]
    starts = starts_of_runs(key[shared], rest[shared])
    firsts[shared] = shared[starts][np.cumsum(starts) - 1]
    return firsts
