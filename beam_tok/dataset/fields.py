"""The arrays that a trainer gets for a row. All follow from the lengths of its pieces, never from an id's value."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beam_tok.blocks import Ints
from beam_tok.dataset.spans import RowSpan

Row = dict[str, NDArray[Any]]
Bounds = list[int]  # where each piece starts, followed by where the padding does

NO_LOSS = -100  # what torch's cross entropy and transformers pass over


def _attention_mask(ids: Ints, bounds: Bounds) -> Ints:
    mask = np.zeros(len(ids), np.int64)
    mask[: bounds[-1]] = 1
    return mask


def _position_ids(ids: Ints, bounds: Bounds) -> Ints:
    positions = np.arange(len(ids), dtype=np.int64)
    for start, end in pairwise(bounds[1:]):
        positions[start:end] -= start
    positions[bounds[-1] :] = 0
    return positions


def _segment_ids(ids: Ints, bounds: Bounds) -> Ints:
    segments = np.zeros(len(ids), np.int64)
    for number, (start, end) in enumerate(pairwise(bounds), 1):
        segments[start:end] = number
    return segments


def _labels(ids: Ints, bounds: Bounds) -> Ints:
    labels = ids.copy()
    labels[bounds[:-1]] = NO_LOSS
    labels[bounds[-1] :] = NO_LOSS
    return labels


DERIVED: dict[str, Callable[[Ints, Bounds], Ints]] = {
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

    def row(self, span: RowSpan, number: int) -> Row:
        """Every array is a copy, so the caller may change it."""
        ids = span.ids(number).astype(np.int64)  # torch's losses take no narrower type
        row: Row = {"input_ids": ids}
        if self.derived:
            bounds = list(accumulate(span.of_pieces("seq_lengths", number).tolist(), initial=0))
            row |= {name: DERIVED[name](ids, bounds) for name in self.derived}
        if self.shift:
            row = {name: values[1:] if name == "labels" else values[:-1] for name, values in row.items()}
        for name in self.stored:
            row[name] = span.of_pieces(name, number).copy()
        if self.shift and "seq_lengths" in row and row["seq_lengths"].sum() == len(ids):
            row["seq_lengths"][-1] -= 1
        return row
