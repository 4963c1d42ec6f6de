"""Dividing a graph into groups, so that no edge leads from one group to another.

Pairs of rounds turn each component into a star around its lowest node (Kiveris et al., "Connected Components in
MapReduce and Beyond"). A pass has a fixed number of rounds, so a few components may be left in parts. One task then
joins those. It works on a fixed number of buckets of labels, so a group may hold several components.
"""

import contextlib
import functools
import math
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints
from beam_tok.corpus.dedup.links import BATCH_BYTES
from beam_tok.corpus.dedup.sorting import column, starts_of_runs
from beam_tok.corpus.exchange import in_batches, spread
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.step import Operations
from beam_tok.errors import RunError
from beam_tok.storage.store import Store

Nodes = NDArray[np.uint64]

BUCKETS = 1 << 22
_TASK_BITS = np.uint64(24)  # the low bits of a node name the task that it belongs to
_TASKS_WITHOUT_ROUNDS = 4
_GROWTH_FOR_A_PAIR = 8  # of rounds: a graph that is so many times as large gets one more


def nodes_of(hashes: Nodes, tasks: Ints) -> Nodes:
    """Return nodes that belong to these tasks. If two get the same hash, that only joins their groups."""
    return np.asarray(hashes >> _TASK_BITS << _TASK_BITS | tasks.astype(np.uint64), np.uint64)


def edges(ones: Nodes, others: Nodes) -> pa.Table:
    """Return edges as the first round takes them, in both directions."""
    return _directed(np.concatenate([ones, others]), np.concatenate([others, ones]))


@dataclass(frozen=True)
class Components:
    store: Store
    tasks: int

    @property
    def pairs_of_rounds(self) -> int:
        return max(math.ceil(math.log(self.tasks / _TASKS_WITHOUT_ROUNDS, _GROWTH_FOR_A_PAIR)), 0)

    def operations(self) -> Operations:
        """Return the operations that take tables of `edges`, and store what `groups` needs."""
        rounds = [
            (f"{name}{number}", function)
            for number in range(1, self.pairs_of_rounds + 1)
            for name, function in (("LargeStar", _large_star), ("SmallStar", _small_star))
        ]
        return [
            *(Shuffle(name, "task", self.tasks, function, by_number=True) for name, function in rounds),
            Shuffle("LabelNodes", "task", self.tasks, self._label, by_number=True),
            Reduce("JoinLabels", self._join),
        ]

    def _label(self, task: int, tables: Iterable[pa.Table]) -> Iterator[Ints]:
        """Label each node with its lowest neighbour, and yield the pairs of buckets that other edges connect."""
        with _Neighbours.of(tables) as found:
            self.store.write_table(f"labels/{task}", pa.table({"node": found.nodes, "label": found.lowest}))
            for nodes, others, lowest in found.batches():
                ends = np.minimum(nodes, others)
                if (differ := ends != lowest).any():
                    yield np.stack(
                        [spread(each >> _TASK_BITS, BUCKETS) for each in _distinct(ends[differ], lowest[differ])]
                    )

    def _join(self, batches: Iterable[Ints]) -> None:
        parents = np.arange(BUCKETS, dtype=np.uint32)
        for ones, others in batches:
            while len(ones):
                ones, others = _roots(parents, ones), _roots(parents, others)
                lower, higher = np.minimum(ones, others), np.maximum(ones, others)
                ones, others = lower[lower != higher], higher[lower != higher]
                np.minimum.at(parents, others, ones)
        moved = np.flatnonzero(parents != np.arange(BUCKETS, dtype=np.uint32)).astype(np.uint32)
        self.store.write_table("joined", pa.table({"bucket": moved, "root": _roots(parents, moved)}))

    def groups(self, task: int) -> Callable[[Nodes], Ints]:
        """Return a function that gives the group of each of a task's nodes."""
        labels, joined = (self.store.require(name).table for name in (f"labels/{task}", "joined"))
        return lambda nodes: _replaced(spread(_replaced(nodes, labels) >> _TASK_BITS, BUCKETS), joined)


@contextlib.contextmanager
def using_temporary_space() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(
            f"Dedup can't keep a large cluster of copies in the temporary folder: {error}. "
            "Set TMPDIR on the workers to a folder with free space, then run the same command again."
        ) from error


class _Neighbours:
    """A task's edges, and the lowest of each node and its neighbours.

    The centre of a giant star has more edges than fit in memory, so they wait in a temporary file.
    """

    def __init__(self, tables: Iterable[pa.Table], file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
        self._file, self.nodes, self.lowest = file, np.zeros(0, np.uint64), np.zeros(0, np.uint64)
        for batch in in_batches(tables, BATCH_BYTES):
            nodes, others = _distinct(column(batch, "node"), column(batch, "other"))
            file.write(np.column_stack([nodes, others]).tobytes())
            nodes, lowest = _distinct(np.append(self.nodes, nodes), np.append(self.lowest, np.minimum(nodes, others)))
            self.nodes, self.lowest = (each[starts_of_runs(nodes)] for each in (nodes, lowest))

    @classmethod
    @contextlib.contextmanager
    def of(cls, tables: Iterable[pa.Table]) -> Iterator["_Neighbours"]:
        with using_temporary_space(), tempfile.SpooledTemporaryFile(2 * BATCH_BYTES) as file:
            yield cls(tables, file)

    def batches(self) -> Iterator[tuple[Nodes, Nodes, Nodes]]:
        """Yield the edges' nodes, their other ends, and each node's lowest."""
        self._file.seek(0)
        for batch in iter(functools.partial(self._file.read, BATCH_BYTES), b""):
            nodes, others = np.frombuffer(batch, np.uint64).reshape(-1, 2).T
            yield nodes, others, self.lowest[np.searchsorted(self.nodes, nodes)]


def _large_star(_: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Connect each node's higher neighbours to its lowest. The next round needs each edge at its higher end only."""
    with _Neighbours.of(tables) as found:
        for nodes, others, lowest in found.batches():
            yield _directed(others[others > nodes], lowest[others > nodes])


def _small_star(_: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Connect each node, and its lower neighbours, to its lowest."""
    with _Neighbours.of(tables) as found:
        for nodes, others, lowest in found.batches():
            yield edges(np.where(others == lowest, nodes, others), lowest)


def _directed(nodes: Nodes, others: Nodes) -> pa.Table:
    nodes, others = _distinct(nodes[nodes != others], others[nodes != others])
    tasks = (nodes - (nodes >> _TASK_BITS << _TASK_BITS)).astype(np.uint32)
    return pa.table({"task": tasks, "node": nodes, "other": others})


def _distinct(ones: Nodes, others: Nodes) -> tuple[Nodes, Nodes]:
    """Return each pair once, in order."""
    order = np.lexsort((others, ones))
    order = order[starts_of_runs(ones[order], others[order])]
    return ones[order], others[order]


def _roots(parents: Ints, buckets: Ints) -> Ints:
    """Follow the parents up to their roots, and halve the paths on the way."""
    while not np.array_equal(above := parents[buckets], buckets):
        parents[buckets] = parents[above]
        buckets = parents[buckets]
    return buckets


def _replaced(values: Ints, changes: pa.Table) -> Ints:
    """Replace the values that are in the sorted first column of a table by those in its second."""
    if not len(changes):
        return values
    old, new = (column(changes, name) for name in changes.column_names)
    at = np.minimum(np.searchsorted(old, values), len(old) - 1)
    return np.where(old[at] == values, new[at], values)
