"""From links to verdicts: a document goes if it is linked to one that stays. Chains of links are never followed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.blocks import Ints, Mask, grouped
from beam_tok.corpus.dedup.links import EXACT
from beam_tok.corpus.dedup.sorting import column, starts_of_runs

T = TypeVar("T")
U = TypeVar("U")

_FILES_AT_ONCE = 4


class Settler:
    """Takes the blocks that have links, in order."""

    def __init__(self) -> None:
        self._dropped: dict[int, NDArray[np.uint8]] = {}  # a bit for each row

    def settle(self, block: int, links: pa.Table) -> pa.Table:
        """For each document that goes, its link to the earliest leader that stays."""
        rows, blocks, leaders = (column(links, name) for name in ("row", "leader_block", "leader_row"))
        is_own = blocks == block
        stays = np.zeros(len(links), bool)
        for other, which in grouped(blocks):
            stays[which] = other != block and ~self._were_dropped(other, leaders[which])
        dropped = np.zeros(int(rows.max()) + 1, bool)
        dropped[rows[stays]] = True
        _drop_within(dropped, rows[is_own], leaders[is_own])
        stays[is_own] = ~dropped[leaders[is_own]]
        self._dropped[block] = np.packbits(dropped, bitorder="little")
        chosen = np.flatnonzero(stays)[starts_of_runs(rows[stays])]
        is_exact = np.isin(rows[chosen], rows[column(links, EXACT)])
        return links.take(chosen).drop_columns([EXACT]).append_column(EXACT, pa.array(is_exact))

    def _were_dropped(self, block: int, rows: Ints) -> Mask:
        bits = self._dropped.get(block, np.zeros(1, np.uint8))
        return np.asarray((rows < 8 * len(bits)) & (bits.take(rows >> 3, mode="clip") >> (rows & 7) & 1 == 1))


def _drop_within(dropped: Mask, rows: Ints, leaders: Ints) -> None:
    """A leader without links stays. That settles most documents, and only the rest are taken one by one."""
    has_links = np.zeros(len(dropped), bool)
    has_links[rows] = True
    dropped[rows[~has_links[leaders] & ~dropped[leaders]]] = True
    is_open = ~dropped[rows] & ~dropped[leaders]
    for row, leader in zip(rows[is_open].tolist(), leaders[is_open].tolist(), strict=True):
        dropped[row] |= not dropped[leader]


def overlapped(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`, with a few calls under way at a time, so that a serial step doesn't wait for each file."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _FILES_AT_ONCE:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
