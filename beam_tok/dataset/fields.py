"""The arrays that a trainer gets for a row. All follow from the lengths of its pieces, never from an id's value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beam_tok.blocks import Ints

Row = dict[str, NDArray[Any]]

NO_LOSS = -100  # what torch's cross entropy and transformers pass over


def _starts(lengths: Ints) -> Ints:
    return lengths.cumsum() - lengths


def _padded(values: Ints, size: int) -> Ints:
    row = np.zeros(size, np.int64)
    row[: len(values)] = values
    return row


def _attention_mask(ids: Ints, lengths: Ints) -> Ints:
    return _padded(np.ones(lengths.sum(), np.int64), len(ids))


def _position_ids(ids: Ints, lengths: Ints) -> Ints:
    starts = _starts(lengths).repeat(lengths)
    return _padded(np.arange(len(starts)) - starts, len(ids))


def _segment_ids(ids: Ints, lengths: Ints) -> Ints:
    return _padded(np.arange(1, len(lengths) + 1).repeat(lengths), len(ids))


def _labels(ids: Ints, lengths: Ints) -> Ints:
    labels = ids.copy()
    labels[_starts(lengths)] = NO_LOSS
    labels[lengths.sum() :] = NO_LOSS
    return labels


DERIVED: dict[str, Callable[[Ints, Ints], Ints]] = {
    "attention_mask": _attention_mask,
    "position_ids": _position_ids,
    "segment_ids": _segment_ids,
    "labels": _labels,
}


@dataclass(frozen=True)
class Fields:
    derived: tuple[str, ...]
    stored: tuple[str, ...]  # columns with a value for each piece
    shift: bool

    def row(self, ids: Ints, pieces: Mapping[str, NDArray[Any]]) -> Row:
        """Every array is a copy, so the caller may change it."""
        ids = ids.astype(np.int64)  # torch's losses take no narrower type
        row: Row = {"input_ids": ids}
        for name in self.derived:
            row[name] = DERIVED[name](ids, pieces["seq_lengths"])
        if self.shift:
            row = {name: values[1:] if name == "labels" else values[:-1] for name, values in row.items()}
        for name in self.stored:
            row[name] = pieces[name].copy()
        if self.shift and "seq_lengths" in row and row["seq_lengths"].sum() == len(ids):
            row["seq_lengths"][-1] -= 1
        return row
