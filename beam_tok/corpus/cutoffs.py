"""Finding the rank below which documents hold a wanted number of tokens, without gathering the documents.

A histogram of tokens by rank narrows it to one bin. The documents of that bin alone then settle it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beam_tok.blocks import Ints, starts_of
from beam_tok.draws import Ranks

_BITS = 14
_SHIFT = 64 - _BITS


class Narrowed(NamedTuple):
    bin: int
    wanted: int  # tokens, from that bin
    is_first: bool  # no document lies in a lower bin


def _bins(ranks: Ranks) -> Ints:
    return (ranks >> np.uint64(_SHIFT)).astype(np.int64)


def histogram(ranks: Ranks, tokens: Ints) -> NDArray[np.int64]:
    return np.bincount(_bins(ranks), tokens, minlength=1 << _BITS).astype(np.int64)


def narrow(tokens_by_bin: Ints, wanted: int) -> Narrowed:
    """`wanted` is at least 1, and at most all the tokens."""
    before = starts_of(tokens_by_bin)
    found = int(np.searchsorted(before, wanted)) - 1
    return Narrowed(found, wanted - int(before[found]), bool(before[found] == 0))


def in_bin(ranks: Ranks, tokens: Ints, narrowed: Narrowed) -> NDArray[np.uint64]:
    inside = _bins(ranks) == narrowed.bin
    return by_rank(np.column_stack([ranks[inside], tokens[inside].astype(np.uint64)]))


def by_rank(pairs: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Sort (rank, tokens) pairs, and add up those of one rank: copies of a text are chosen together."""
    ranks, which = np.unique(pairs[:, 0], return_inverse=True)
    return np.column_stack([ranks, np.bincount(which, pairs[:, 1], len(ranks)).astype(np.uint64)])


def settle(pairs: NDArray[np.uint64], narrowed: Narrowed, *, may_be_empty: bool) -> int:
    """The cutoff that comes nearest to the wanted tokens."""
    taken = int(np.abs(starts_of(pairs[:, 1].astype(np.int64)) - narrowed.wanted).argmin())
    if narrowed.is_first and not may_be_empty:
        taken = max(taken, 1)
    return int(pairs[taken - 1, 0]) + 1 if taken else narrowed.bin << _SHIFT
