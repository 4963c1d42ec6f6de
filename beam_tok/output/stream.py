"""Streaming one rank's rows in shuffled training order, with a state from which the stream resumes."""

import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from beam_tok.arrays import Ints, starts_of
from beam_tok.errors import ConfigError, listed
from beam_tok.output.reader import digest_of_files
from beam_tok.output.rows import IN_ORDER, Fields, Row, RowReader, Spans, checked_index
from beam_tok.seeded import draw
from beam_tok.storage.remote import REQUESTS_AT_ONCE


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
        window = self._window_around(place)
        return window.spans.item(place - window.start), window.rows.item(place - window.start)

    @property
    def window_start(self) -> int:
        """The first place of the window that was used last."""
        return self._window.start

    def spans_from(self, place: int, further: int) -> list[int]:
        """Return the spans that the rest of a place's window needs, in that order, and `further` spans after them."""
        window = self._window_around(place)
        spans, first_needs = np.unique(window.spans[place - window.start :], return_index=True)
        after = (self._window_number(place) + 1) * self._width
        return [*spans[first_needs.argsort()].tolist(), *self._spans[after : after + further].tolist()]

    def _window_around(self, place: int) -> _Window:
        window = self._window
        if not 0 <= place - window.start < len(window.rows):
            window = self._window = self._window_at(place)
        return window

    def _window_number(self, place: int) -> int:
        return int(np.searchsorted(self._window_starts, place, side="right")) - 1

    def _window_at(self, place: int) -> _Window:
        number = self._window_number(place)
        spans = self._spans[number * self._width : (number + 1) * self._width]
        sizes = self._sizes[spans]
        rows = np.arange(sizes.sum()) - starts_of(sizes)[:-1].repeat(sizes)
        shuffled = self._permutation(len(rows), f"window {number}")
        return _Window(int(self._window_starts[number]), spans.repeat(sizes)[shuffled], rows[shuffled])

    def _permutation(self, count: int, purpose: str) -> Ints:
        # NumPy's own shuffle may change between its versions, which would invalidate saved states.
        numbers = np.arange(count)
        return numbers if self._seed is None else draw(numbers, self._seed, f"epoch {self.epoch} {purpose}").argsort()


MAX_WINDOW = 4096  # spans, which take 8 GB
_MAX_EPOCHS = 10**6
_LONGEST_STEP = 64  # rows; a loader's workers may take turns row by row


def _whole(name: str, value: object, least: int, most: int = sys.maxsize) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of {least} or more" if most == sys.maxsize else f"from {least} to {most:,}"
        raise ConfigError(f"{name} is {value!r}; set it to a whole number {bounds}.")
    return int(value)


def _loader_worker() -> tuple[int, int]:
    """Return this process's number among a DataLoader's workers, and their count. It never imports torch."""
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return (info.id, info.num_workers) if info else (0, 1)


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
        self._reader = RowReader(spans, fields, self._window)
        self._sizes, self._rows = spans.sizes, int(spans.sizes.sum())
        self.rows_per_epoch = -(-self._rows // world_size)
        self.rows_repeated = self.rows_per_epoch * world_size - self._rows  # in each epoch, over all ranks
        self._order = Order(self._sizes, self._seed, self._first_epoch, self._window)
        self._position = 0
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

    def __len__(self) -> int:
        return self._epochs * self.rows_per_epoch - self._position

    def __getitem__(self, index: SupportsIndex) -> Row:
        return self._row_at(self._position + checked_index(index, len(self)))

    def __next__(self) -> Row:
        return next(iter(self))

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows that are left. In a DataLoader's worker, as under an `IterableDataset`, yield its share."""
        worker, workers = _loader_worker()
        while (skipped := (worker - self._position) % workers) < len(self):
            row = self._row_at(self._position + skipped)
            self._position += skipped + 1
            yield row

    def _row_at(self, position: int) -> Row:
        passes, place = divmod(position, self.rows_per_epoch)
        order = self._order
        if order.epoch != self._first_epoch + passes:
            order = self._order = Order(self._sizes, self._seed, self._first_epoch + passes, self._window)
        place = (self._rank * self.rows_per_epoch + place) % self._rows
        span, row = order[place]
        # Only sequential reading prefetches, since random access would fetch a whole window for each row.
        is_sequential, self._last_position = 0 < position - self._last_position <= _LONGEST_STEP, position
        if is_sequential and self._last_window != (window := (order.epoch, order.window_start, os.getpid())):
            self._last_window = window
            self._reader.expect(lambda: order.spans_from(place, max(IN_ORDER, min(self._window, REQUESTS_AT_ONCE))))
        return self._reader.row(span, row)

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from. A plain DataLoader doesn't advance the stream: there, use `state_after`."""
        return self.state_after(0)

    def state_after(self, rows: int) -> dict[str, Any]:
        """Return the state after this many more rows, such as those that this rank has taken from its DataLoader."""
        return {**self._settings, "position": self._position + _whole("rows", rows, 0, len(self))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state. A state of another output or other settings raises a `ConfigError`."""
        keys = [*self._settings, "position"]
        if absent := [key for key in keys if not isinstance(state, Mapping) or key not in state]:
            raise ConfigError(f"The state lacks {listed(absent)}. Give what state_dict() or state_after() returned.")
        if changes := [
            f"{key} was {state[key]!r} and is now {now!r}" for key, now in self._settings.items() if state[key] != now
        ]:
            raise ConfigError(
                f"The state is of another stream: {'; '.join(changes)}. "
                "Use the output and settings that it was saved with, or start without it."
            )
        position, rows = _whole("The state's position", state["position"], 0), self._epochs * self.rows_per_epoch
        if position > rows:
            raise ConfigError(f"The state is at row {position:,}, but the stream ends at {rows:,}. Raise epochs.")
        self._position = position
