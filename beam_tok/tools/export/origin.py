"""Reading the output that is exported, and dividing its shards among tasks."""

import io
import itertools
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import Tokens
from beam_tok.output.manifest import Shard
from beam_tok.output.parquet import LOSS_MASK, ROW_COLUMNS, unpack_documents
from beam_tok.output.reader import Output
from beam_tok.pipeline.tool_job import ToolJob

T = TypeVar("T")
R = TypeVar("R")

# These two decide an export's files. Changing them would break the repair of existing exports.
PART_TOKENS = 1 << 23  # small shards are joined into batches of this size
MOST_PARTS = 1 << 14

_READERS_ON_A_CLUSTER = 2
_PIECES_BYTES = 128 << 20  # that a task holds for all sources together


def in_threads(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Map in order. Unlike `Executor.map`, this never runs more than `workers` items ahead of its consumer."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            if len(pending) == workers:
                yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()


class Piece(NamedTuple):
    """One source's documents from a run of mixed shards, in the job's store. It is read in the place of those."""

    name: str
    folder: str
    tokens: int
    span: int  # the tokens of those shards, with the other sources'


Item = Shard | Piece


class Documents(NamedTuple):
    """What an item holds of one shard."""

    span: int  # all tokens of that shard
    by_folder: dict[str, Tokens]


class Share(NamedTuple):
    """The files that one task writes, and the consecutive items that it needs for them."""

    items: list[Item]
    position: int  # of the first item's start
    numbers: range  # of the files
    readers: int  # the threads that read the items


def span_of(item: Item) -> int:
    return item.span if isinstance(item, Piece) else item.tokens


def folders_of(shard: Item) -> list[str]:
    if isinstance(shard, Piece):
        return [shard.folder]
    return [f"{shard.split}/{source}" for source in shard.sources]


def part_name(number: int, count: int) -> str:
    return f"part-{number:05}-of-{count:05}"


class Part(NamedTuple):
    """One source's documents from a run of shards."""

    folder: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"


PartCounts = dict[Part, Counter[str]]  # named like the fields of `Contents`


class Batch(NamedTuple):
    """A run of shards that one task turns into a part for each of their sources."""

    shards: list[Shard]
    parts: list[Part]


class Origin(Output):
    """The output that is exported. Its `manifest` is the job's summary, and only `shards` needs the whole one."""

    def __init__(self, job: ToolJob) -> None:
        super().__init__(job.folder)
        self.manifest, self.threads, self._job = job.summary, job.threads, job
        self.on_progress: Callable[[float], None] | None = None  # gets the share of the shards that has been read
        self._shards_read, self._lock = set[str](), threading.Lock()

    @property
    def shards(self) -> list[Shard]:
        return self._job.manifest.shards

    def rows(self, shard: Shard, columns: Iterable[str]) -> pa.Table:
        """Return these columns of a shard, and the loss mask if the output has one."""
        if self._job.stopped.is_set():  # after a failure or Ctrl-C, nobody should wait for gigabytes
            raise CancelledError
        table = self.read(shard, [*columns, *([LOSS_MASK] if self.manifest.has_loss_mask else [])])
        with self._lock:
            if self.on_progress:
                self._shards_read.add(shard.path)
                self.on_progress(len(self._shards_read) / len(self.shards))
        return table

    def documents(self, shard: Shard) -> dict[str, Tokens]:
        """Return a shard's whole documents, without padding, by the folder of their source."""
        tokens, labels = unpack_documents(self.rows(shard, ROW_COLUMNS))
        folders = folders_of(shard)
        if len(folders) == 1:
            return {folders[0]: tokens}
        return {
            folder: tokens.take(np.flatnonzero(pc.equal(labels["source"], source)))
            for folder, source in zip(folders, shard.sources, strict=True)
        }

    def contents(self, item: Item) -> list[Documents]:
        """Return an item's documents, shard by shard."""
        if isinstance(item, Shard):
            return [Documents(item.tokens, self.documents(item))]
        spans, stored = self._job.store.require(item.name)
        return [Documents(span, {item.folder: _from_bytes(own)}) for span, own in zip(spans, stored, strict=True)]

    def lanes(self) -> list[list[Shard]]:
        """Return the shards in groups that have no folder in common."""
        mixed = {shard.split for shard in self.shards if len(shard.sources) > 1}
        lanes: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.shards:
            lanes[shard.split if shard.split in mixed else folders_of(shard)[0]].append(shard)
        return list(lanes.values())

    @cached_property
    def _tokens(self) -> int:
        return max(sum(shard.tokens for shard in self.shards), 1)

    def _tasks_for(self, tokens: int) -> int:
        return max(1, math.ceil(self._job.tasks * tokens / self._tokens))

    def runs_to_separate(self) -> list[list[Shard]]:
        """Return the mixed shards that have to be separated by source first, in runs for one task each.

        A file holds one source, so a small source's file needs documents from very many shards. On a cluster, no task
        should have to read all those. On one machine, a single task reads them with all threads.
        """
        runs: list[list[Shard]] = []
        for lane in self.lanes() if not self.threads else ():
            tokens = sum(shard.tokens for shard in lane)
            if _is_mixed(lane) and (tasks := self._tasks_for(tokens)) > 1:
                runs += _runs_of_at_least(lane, tokens // tasks)
        return runs

    def separate(self, number: int, run: list[Shard]) -> list[Piece]:
        """Store each source's documents from a run of shards, and return those pieces."""
        held: dict[str, list[tuple[int, Tokens]]] = defaultdict(list)
        sizes, pieces = Counter[str](), list[Piece]()
        room = _PIECES_BYTES // len({folder for shard in run for folder in folders_of(shard)})

        def store(folder: str) -> None:
            (spans, tokens), name = zip(*held.pop(folder), strict=True), f"pieces/{number:09}-{len(pieces):06}"
            self._job.store.write(name, map(_to_bytes, tokens), spans)
            pieces.append(Piece(name, folder, sum(len(own.ids) for own in tokens), sum(spans)))
            del sizes[folder]

        for shard, documents in zip(run, in_threads(self.documents, run, _READERS_ON_A_CLUSTER), strict=True):
            for folder, tokens in documents.items():
                held[folder].append((shard.tokens, tokens))
                sizes[folder] += tokens.ids.nbytes
                if sizes[folder] >= room:
                    store(folder)
        for folder in list(held):
            store(folder)
        return pieces

    def items(self, pieces: Sequence[Piece]) -> list[Sequence[Item]]:
        """Return the lanes. One that was separated is replaced by a lane of pieces for each of its sources."""
        by_folder = defaultdict(list)
        for piece in sorted(pieces):
            by_folder[piece.folder].append(piece)
        return [*(lane for lane in self.lanes() if folders_of(lane[0])[0] not in by_folder), *by_folder.values()]

    def share_out(self, lane: Sequence[Item], sizes: Sequence[int], starts: Sequence[int] | None) -> Iterator[Share]:
        """Divide a lane among tasks, as many as its share of the tokens calls for.

        `sizes` are the items' lengths, and `starts` the positions at which the files start, in the same unit. Without
        `starts`, the lane has several folders, which are cut at different positions, so one task writes them all.
        """
        tasks = self._tasks_for(sum(item.tokens for item in lane))
        count = min(tasks, len(starts)) if starts else 1
        readers = math.ceil(tasks / count) if self.threads else _READERS_ON_A_CLUSTER
        if not starts:
            yield Share(list(lane), 0, range(1 << 62), readers)
            return
        positions = np.array([0, *itertools.accumulate(sizes)], np.int64)
        for first, end in itertools.pairwise(len(starts) * n // count for n in range(count + 1)):
            begin = int(np.searchsorted(positions, starts[first], side="right")) - 1
            stop = int(np.searchsorted(positions, starts[end])) if end < len(starts) else len(lane)
            yield Share(list(lane[begin:stop]), int(positions[begin]), range(first, end), readers)

    def batches(self) -> list[Batch]:
        """Return the batches. They depend on the manifest alone, so the files don't depend on the number of threads."""
        size = max(PART_TOKENS, sum(shard.tokens * len(shard.sources) for shard in self.shards) // MOST_PARTS)
        return [batch for lane in self.lanes() for batch in _numbered(_runs_of_at_least(lane, size))]


def _is_mixed(lane: Sequence[Item]) -> bool:
    return any(len(folders_of(item)) > 1 for item in lane)


def _to_bytes(tokens: Tokens) -> bytes:
    content, fits = io.BytesIO(), tokens.ids.view(np.uint32).max(initial=0) < 1 << 16
    for array in (tokens.ids.astype(np.uint16) if fits else tokens.ids, tokens.offsets, tokens.loss):
        np.save(content, np.zeros(0, np.int8) if array is None else array)
    return content.getvalue()


def _from_bytes(stored: memoryview) -> Tokens:
    content = io.BytesIO(stored)
    ids, offsets, loss = (np.load(content) for _ in range(3))
    return Tokens(ids.astype(np.int32), offsets, loss if loss.dtype == bool else None)


def lengths_of(documents: list[Tokens]) -> np.ndarray:
    return np.concatenate([tokens.lengths for tokens in documents])


def _runs_of_at_least(shards: list[Shard], tokens: int) -> list[list[Shard]]:
    runs: list[list[Shard]] = []
    left, held = sum(shard.tokens for shard in shards), 0
    for shard in shards:
        if not runs or min(held, left) >= tokens:
            runs.append([])
            held = 0
        runs[-1].append(shard)
        held, left = held + shard.tokens, left - shard.tokens
    return runs


def _numbered(runs: list[list[Shard]]) -> Iterator[Batch]:
    for number, run in enumerate(runs):
        folders = sorted({folder for shard in run for folder in folders_of(shard)})
        yield Batch(run, [Part(folder, part_name(number, len(runs))) for folder in folders])
