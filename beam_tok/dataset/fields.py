"""The arrays that a trainer gets for a row. They follow from its pieces and its mask, never from an id's value."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beam_tok.blocks import Ints, Mask, Tokens
from beam_tok.dataset.spans import RowSpan
from beam_tok.shards.parquet import IGNORED_LABEL, LOSS_MASK

Row = dict[str, NDArray[Any]]
Bounds = list[int]  # where each piece starts, followed by where the padding does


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
    labels[bounds[:-1]] = IGNORED_LABEL
    labels[bounds[-1] :] = IGNORED_LABEL
    return labels


def _masked(row: Row, mask: Mask | None, gives_mask: bool) -> Row:
    if mask is None:
        return row
    if "labels" in row:
        row["labels"][~mask] = IGNORED_LABEL
    return row | {LOSS_MASK: mask.copy()} if gives_mask else row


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
    is_masked: bool = False  # the output
    gives_mask: bool = False

    @property
    def needs_mask(self) -> bool:
        return self.gives_mask or (self.is_masked and "labels" in self.derived)

    def document(self, tokens: Tokens, number: int) -> Row:
        """A document is never shifted, so it has no labels where those of rows are."""
        ids = tokens.ids[tokens.offsets[number] : tokens.offsets[number + 1]].astype(np.int64)
        labels = {"labels": _labels(ids, [0, len(ids)])} if "labels" in self.derived and not self.shift else {}
        return _masked({"input_ids": ids, **labels}, tokens.mask_of(number), gives_mask=True)

    def row(self, span: RowSpan, number: int) -> Row:
        """Every array is a copy, so the caller may change it."""
        ids = span.ids(number).astype(np.int64)  # torch's losses take no narrower type
        row: Row = {"input_ids": ids}
        if self.derived:
            bounds = list(accumulate(span.of_pieces("seq_lengths", number).tolist(), initial=0))
            row |= {name: DERIVED[name](ids, bounds) for name in self.derived}
        row = _masked(row, span.tokens.mask_of(number), self.gives_mask)
        if self.shift:
            row = {name: values[1:] if name in ("labels", LOSS_MASK) else values[:-1] for name, values in row.items()}
        for name in self.stored:
            row[name] = span.of_pieces(name, number).copy()
        if self.shift and "seq_lengths" in row and row["seq_lengths"].sum() == len(ids):
            row["seq_lengths"][-1] -= 1
        return row
