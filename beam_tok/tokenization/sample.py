"""The seeded sample that a tokenizer is trained on.

Each text has a seeded rank, and the sample is the lowest-ranked texts that fill a quota. So partial samples merge
into the same result in any order, and copies of a text count once.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MAX_CHARACTERS = 50_000  # of one document, so that a huge one can't fill the quota alone
HELD_OUT_SIZE = 1_000_000

Sample = dict[int, bytes]  # text by rank


class Quota(NamedTuple):
    size: int
    documents: int | None = None


def _within(sizes: NDArray[np.int64], quota: Quota) -> int:
    """How many of the first texts it takes to fill the quota."""
    filling = int(np.searchsorted(np.cumsum(sizes), quota.size)) + 1
    return min(filling, len(sizes), quota.documents or filling)


def draw_sample(texts: pa.Array, ranks: NDArray[np.uint64], quota: Quota) -> Sample:
    ranks, rows = np.unique(ranks, return_index=True)
    # A text gives at least this much, so no text that is needed is left out here.
    count = _within(np.minimum(pc.binary_length(texts).to_numpy()[rows], MAX_CHARACTERS), quota)
    chosen = zip(ranks[:count].tolist(), texts.take(rows[:count]).to_pylist(), strict=True)
    return merge_samples([{rank: _excerpt(text, rank).encode() for rank, text in chosen}], quota)


def _excerpt(text: str, rank: int) -> str:
    start = rank % max(len(text) - MAX_CHARACTERS + 1, 1)
    return text[start : start + MAX_CHARACTERS]


def merge_samples(samples: Iterable[Sample], quota: Quota) -> Sample:
    merged = sorted({rank: text for sample in samples for rank, text in sample.items()}.items())
    return dict(merged[: _within(np.array([len(text) for _, text in merged], np.int64), quota)])
