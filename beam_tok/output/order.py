"""The shuffled order of an epoch's rows, and each rank's share of it. A row's number in that order is its place."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_tok.arrays import Ints, starts_of
from beam_tok.seeded import draw


class _Window(NamedTuple):
    start: int  # its place in the epoch
    spans: Ints  # for each of its places
    rows: Ints  # within that span


class Order:
    """The order of an epoch's rows: the spans are shuffled, and then the rows within each window of spans.

    Any place can be looked up without the ones before it, so resuming costs nothing. Without a seed, nothing is
    shuffled.
    """

    def __init__(self, sizes: Ints, seed: int | None, epoch: int, window: int) -> None:
        self.epoch, self._seed, self._sizes, self._width = epoch, seed, sizes, window
        self._spans = self._permutation(len(sizes), "spans")
        self._window_starts = starts_of(sizes[self._spans])[:-1:window]
        self._window = _Window(0, sizes[:0], sizes[:0])

    def __getitem__(self, place: int) -> tuple[int, int]:
        """Return the span at a place of the epoch, and the row within that span."""
        window = self._window
        if not 0 <= place - window.start < len(window.rows):
            window = self._window = self._window_at(place)
        return window.spans.item(place - window.start), window.rows.item(place - window.start)

    @property
    def window_start(self) -> int:
        """The first place of the window that was used last."""
        return self._window.start

    def spans_of(self, runs: Iterable[tuple[int, int]], further: int) -> list[int]:
        """Return the spans that these runs of places need, in that order: a window's worth and `further` more."""
        needed: dict[int, None] = {}
        window, most = self._window, self._width + further
        for place, end in runs:
            while place < end:
                if not 0 <= place - window.start < len(window.rows):
                    window = self._window_at(place)
                spans = window.spans[place - window.start : end - window.start]
                distinct, first_needs = np.unique(spans, return_index=True)
                needed |= dict.fromkeys(distinct[first_needs.argsort()].tolist())
                if len(needed) >= most:
                    return list(needed)[:most]
                place += len(spans)
        return list(needed)

    def _window_at(self, place: int) -> _Window:
        number = int(np.searchsorted(self._window_starts, place, side="right")) - 1
        spans = self._spans[number * self._width : (number + 1) * self._width]
        sizes = self._sizes[spans]
        rows = np.arange(sizes.sum()) - starts_of(sizes)[:-1].repeat(sizes)
        shuffled = self._permutation(len(rows), f"window {number}")
        return _Window(int(self._window_starts[number]), spans.repeat(sizes)[shuffled], rows[shuffled])

    def _permutation(self, count: int, purpose: str) -> Ints:
        # NumPy's own shuffle may change between its versions, which would invalidate saved states.
        numbers = np.arange(count)
        return numbers if self._seed is None else draw(numbers, self._seed, f"epoch {self.epoch} {purpose}").argsort()


class Progress(NamedTuple):
    """How far a set of ranks got."""

    world_size: int
    rows: int  # taken by each rank


def rows_per_rank(rows: int, world_size: int) -> int:
    return -(-rows // world_size)


class _Runs(NamedTuple):
    """A sequence of numbers, stored as runs of consecutive ones. No run is empty."""

    firsts: Ints
    ends: Ints

    @classmethod
    def between(cls, firsts: Ints, ends: Ints) -> "_Runs":
        return cls(firsts[firsts < ends], ends[firsts < ends])

    def take(self, indices: "_Runs") -> "_Runs":
        """Return the numbers at these indices of the sequence."""
        starts = starts_of(self.ends - self.firsts)
        lowest = starts.searchsorted(indices.firsts, side="right") - 1
        counts = starts.searchsorted(indices.ends) - lowest  # of our runs that each run of indices overlaps
        runs = np.arange(counts.sum()) + (lowest - starts_of(counts)[:-1]).repeat(counts)
        shifts = self.firsts[runs] - starts[runs]
        return _Runs(
            np.maximum(indices.firsts.repeat(counts) + shifts, self.firsts[runs]),
            np.minimum(indices.ends.repeat(counts) + shifts, self.ends[runs]),
        )


def _unseen(rows: int, progress: Progress) -> _Runs:
    """Return the numbers of the rows that no rank has taken, neither at their own place nor as a repeat."""
    starts = np.arange(progress.world_size) * rows_per_rank(rows, progress.world_size)
    starts = np.sort(np.concatenate([starts - rows, starts]))  # what lies past the last row wraps around to the first
    return _Runs.between((starts + progress.rows).clip(0, rows), np.append(starts[1:], rows).clip(0, rows))


class Share:
    """The places of an epoch that one rank takes, after `earlier` sets of ranks have each taken some in turn.

    The places that are left are cut into equally long stretches, one for each rank. If they don't divide evenly, the
    first of them come again at the end. They stay in the epoch's order, so a rank goes through each window only once.
    """

    def __init__(self, rows: int, rank: int, world_size: int, earlier: Sequence[Progress] = ()) -> None:
        remainders = []
        for progress in earlier:
            remainders.append(left := _unseen(rows, progress))
            rows = int((left.ends - left.firsts).sum())
        self._length = rows_per_rank(rows, world_size)
        first = rank * self._length % max(rows, 1)
        end = first + self._length
        runs = _Runs.between(np.array([first, 0]), np.array([min(end, rows), end - rows]))
        for left in reversed(remainders):
            runs = left.take(runs)
        self._firsts, self._ends = runs.firsts.tolist(), runs.ends.tolist()
        self._starts = starts_of(runs.ends - runs.firsts).tolist()

    def __len__(self) -> int:
        return self._length

    def runs_from(self, number: int) -> Iterator[tuple[int, int]]:
        """Yield the first place and the end of each run of consecutive places, from the share's row `number` on."""
        for run in range(bisect_right(self._starts, number) - 1, len(self._firsts)):
            yield self._firsts[run] + max(0, number - self._starts[run]), self._ends[run]
