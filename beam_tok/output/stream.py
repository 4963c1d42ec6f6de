"""Streaming one rank's rows in shuffled training order, with a state from which any number of ranks resume."""

import numbers
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

from beam_tok.errors import ConfigError, listed
from beam_tok.output.order import Order, Progress, Share, rows_per_rank
from beam_tok.output.reader import digest_of_files
from beam_tok.output.rows import IN_ORDER, Fields, Row, RowReader, Spans, checked_index
from beam_tok.output.stateful_loader import (
    is_loader_state,
    loader_progress,
    loader_restores_part,
    loader_worker,
    pass_loader_states_to,
)
from beam_tok.storage.remote import REQUESTS_AT_ONCE

MAX_WINDOW = 4096  # spans, which take 8 GB
_MAX_EPOCHS = 10**6
_LONGEST_STEP = 64  # rows; a loader's workers may take turns row by row
_PLAIN_LOADER = (
    "A stream takes over a StatefulDataLoader's state only if the loader read the stream itself, with a batch_size "
    "and without shuffle, a sampler or snapshot_every_n_steps."
)


def _whole(name: str, value: object, least: int, most: int = sys.maxsize) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of {least} or more" if most == sys.maxsize else f"from {least} to {most:,}"
        raise ConfigError(f"{name} is {value!r}; set it to a whole number {bounds}.")
    return int(value)


def _read_position(state: Mapping[str, Any], rows: int) -> tuple[int, list[Progress]]:
    """Return the number of epochs that a state has finished, and the progress that was made in the next one."""
    position = state["position"]
    pairs = position if isinstance(position, list | tuple) and position else [[state["world_size"], position]]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ConfigError(f"The state's position is {position!r}. Give what state_dict() or state_after() returned.")
    first, *later = (
        Progress(_whole("The state's world_size", size, 1), _whole("The state's position", taken, 0))
        for size, taken in pairs
    )
    epochs, taken = divmod(first.rows, max(1, rows_per_rank(rows, first.world_size)))
    return epochs, [progress for progress in (first._replace(rows=taken), *later) if progress.rows]


class _ResizedEpoch(NamedTuple):
    """An epoch that was begun at another world size."""

    end: int  # the position after its last row
    share: Share
    earlier: list[Progress]  # the first counts the epochs before this one too


class Stream:
    """The rows that one rank has yet to train on. `Dataset.stream` makes one.

    Iterating uses rows up, as with any iterator. `len(stream)` and `stream[n]` look at the rows that are left and use
    none up. A DataLoader reads those, so it gives the same order with any number of workers and any batch size.
    """

    def __init__(
        self,
        spans: Spans,
        fields: Fields,
        *,
        seed: int | None,
        epoch: int,
        epochs: int,
        rank: int,
        world_size: int,
        window: int,
    ) -> None:
        self._seed = None if seed is None else _whole("seed", seed, 0, 2**64 - 1)
        self._first_epoch, self._epochs = _whole("epoch", epoch, 0), _whole("epochs", epochs, 1, _MAX_EPOCHS)
        world_size = _whole("world_size", world_size, 1)
        self._rank = _whole(f"rank, with world_size {world_size},", rank, 0, world_size - 1)
        window = _whole("window", window, 1, MAX_WINDOW)
        self._window = 1 if seed is None else window
        self._spans, self._fields, self._world_size = spans, fields, world_size
        self._reader = RowReader(spans, fields, self._window)
        self._sizes, self._rows = spans.sizes, int(spans.sizes.sum())
        self.rows_per_epoch = rows_per_rank(self._rows, world_size)
        self.rows_repeated = self.rows_per_epoch * world_size - self._rows  # in each epoch, over all ranks
        self._order = Order(self._sizes, self._seed, self._first_epoch, self._window)
        self._share = Share(self._rows, self._rank, world_size)
        # Each epoch has `rows_per_epoch` positions. One that other ranks began uses only the last of them.
        self._position, self._end = 0, self._epochs * self.rows_per_epoch
        self._resized = _ResizedEpoch(0, self._share, [])
        self._run = (0, 0, 0)  # some positions whose places are consecutive: the first, their end, and the first place
        self._last_position = -1
        self._last_window: object = None
        # The rank is left out: all ranks advance together, so one rank's state serves all.
        self._settings = {
            "split": spans.shards[0].split if spans.shards else None,
            "source": spans.source,
            "output": digest_of_files(spans.shards)[:16],
            "seed": self._seed,
            "epoch": self._first_epoch,
            "world_size": world_size,
            "window": window,
        }
        pass_loader_states_to(Stream)

    def __len__(self) -> int:
        return self._end - self._position

    def __getitem__(self, index: SupportsIndex) -> Row:
        return self._row_at(self._position + checked_index(index, len(self)))

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """Return a loader's batch.

        A StatefulDataLoader that restores itself takes the length of the stream before it loads the stream's state.
        If that state is past the start, the loader asks for rows beyond the end, so the stream has to stop it.
        """
        left = len(self)
        wanted = [checked_index(index, left) for index in indices if not left <= index < self._end]
        if not wanted:
            raise StopIteration
        return [self._row_at(self._position + number) for number in wanted]

    def __next__(self) -> Row:
        return next(iter(self))

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows that are left. In a DataLoader's worker, as under an `IterableDataset`, yield its share."""
        worker, workers = loader_worker()
        while (skipped := (worker - self._position) % workers) < self._end - self._position:
            row = self._row_at(self._position + skipped)
            self._position += skipped + 1
            yield row

    def _row_at(self, position: int) -> Row:
        first, end, first_place = self._run
        if not first <= position < end:
            first_place, end_place = next(self._runs_from(position))
            first, end = position, position + end_place - first_place
            self._run = (first, end, first_place)
            if (epoch := self._first_epoch + position // self.rows_per_epoch) != self._order.epoch:
                self._order = Order(self._sizes, self._seed, epoch, self._window)
        order = self._order
        span, row = order[first_place + position - first]
        # Only sequential reading prefetches, since random access would fetch a whole window for each row.
        is_sequential, self._last_position = 0 < position - self._last_position <= _LONGEST_STEP, position
        if is_sequential and self._last_window != (window := (order.epoch, order.window_start, os.getpid())):
            self._last_window = window
            self._prefetch_from(position)
        return self._reader.row(span, row)

    def _runs_from(self, position: int) -> Iterator[tuple[int, int]]:
        """Return the runs of places that this rank takes, from a position to the end of its epoch."""
        share = self._resized.share if position < self._resized.end else self._share
        return share.runs_from(position % self.rows_per_epoch - (self.rows_per_epoch - len(share)))

    def _prefetch_from(self, position: int) -> None:
        further = max(IN_ORDER, min(self._window, REQUESTS_AT_ONCE))
        self._reader.expect(lambda: self._order.spans_of(self._runs_from(position), further))

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from. A plain DataLoader doesn't advance the stream: there, use `state_after`."""
        return self.state_after(0)

    def state_after(self, rows: int) -> dict[str, Any]:
        """Return the state after this many more rows, such as those that this rank has taken from its DataLoader.

        Its `position` is the number of rows that each rank has taken. Until the end of an epoch in which the world
        size changed, it is a list with a pair of world size and rows for each set of ranks. The keys never change,
        since torch's distributed checkpoints load only the keys that a fresh stream has.
        """
        position = self._position + _whole("rows", rows, 0, len(self))
        end, share, earlier = self._resized
        if position >= end:
            return {**self._settings, "position": position}
        latest = Progress(self._world_size, position - (end - len(share)))
        return {**self._settings, "position": [list(progress) for progress in (*earlier, latest)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from any rank's state, or from that of a StatefulDataLoader that read a stream.

        At another `world_size`, the new ranks share out the epoch's rows that the old ones had not taken.
        A state of another output or other settings raises a `ConfigError`.
        """
        if is_loader_state(state):
            state = self._state_in(state)
        self._check_settings(state)
        if state["world_size"] != self._world_size and loader_restores_part():
            raise ConfigError(
                f"world_size was {state['world_size']} and is now {self._world_size}, and this StatefulDataLoader "
                f"can't share out the rows again. {_PLAIN_LOADER} If it did, call stream.load_state_dict(state) in "
                f"place of loader.load_state_dict(state). Otherwise resume at world_size {state['world_size']}."
            )
        epochs, earlier = _read_position(state, self._rows)
        if (needed := epochs + bool(earlier)) > self._epochs:
            raise ConfigError(f"The state has begun {needed:,} epochs, but epochs is {self._epochs:,}. Raise epochs.")
        taken = earlier.pop().rows if earlier and earlier[-1].world_size == self._world_size else 0
        share = Share(self._rows, self._rank, self._world_size, earlier)
        end = (epochs + 1) * self.rows_per_epoch
        self._position = end - len(share) + _whole("The state's position", taken, 0, len(share))
        if earlier:
            size, rows = earlier[0]
            earlier[0] = Progress(size, epochs * rows_per_rank(self._rows, size) + rows)
        self._resized = _ResizedEpoch(end if earlier else 0, share, earlier)
        self._run, self._last_window = (0, 0, 0), None

    def _check_settings(self, state: Any) -> None:
        keys = [*self._settings, "position"]
        if absent := [key for key in keys if not isinstance(state, Mapping) or key not in state]:
            raise ConfigError(f"The state lacks {listed(absent)}. Give what state_dict() or state_after() returned.")
        if changes := [
            f"{key} was {state[key]!r} and is now {now!r}"
            for key, now in self._settings.items()
            if key != "world_size" and state[key] != now
        ]:
            raise ConfigError(
                f"The state is of another stream: {'; '.join(changes)}. "
                "Use the output and settings that it was saved with, or start without it."
            )

    def _state_in(self, loader_state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stream's state after the rows that a StatefulDataLoader gave, at the world size that it had."""
        if (progress := loader_progress(loader_state)) is None:
            raise ConfigError(
                f"{_PLAIN_LOADER} Resume this one with loader.load_state_dict(state), at the world_size that it was "
                "saved with."
            )
        self._check_settings(progress.start)
        same = {name: progress.start[name] for name in ("seed", "epoch", "world_size", "window")}
        saved = Stream(self._spans, self._fields, epochs=self._epochs, rank=0, **same)
        saved.load_state_dict(progress.start)
        return saved.state_after(min(progress.rows, len(saved)))  # a loader also counts rows that it asked for in vain
