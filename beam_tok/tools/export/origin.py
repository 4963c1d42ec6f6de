"""Reading the output that is exported, in batches of shards that threads convert side by side."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import Tokens
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import Shard
from beam_tok.output.parquet import LOSS_MASK, ROW_COLUMNS, unpack_documents
from beam_tok.output.reader import Output, digest_of_files

T = TypeVar("T")
R = TypeVar("R")

# These two decide an export's files. Changing them would break the repair of existing exports.
PART_TOKENS = 1 << 23  # small shards are joined into batches of this size
MOST_PARTS = 1 << 14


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


def folders_of(shard: Shard) -> list[str]:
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


class Batch(NamedTuple):
    """A run of shards that one thread turns into a part for each of their sources."""

    shards: list[Shard]
    parts: list[Part]


class Origin(Output):
    """The output that is exported. It shares its shards among threads, and reports how many have been read."""

    def __init__(self, folder: Folder, workers: int, on_progress: Callable[[float], None] | None) -> None:
        super().__init__(folder)
        self.workers, self.shards = workers, self.manifest.shards
        self.pad_id = self.tokenizer.pad_id  # an output without tokens is refused here, before anything is written
        self._on_progress, self._shards_read, self._lock = on_progress, set[str](), threading.Lock()

    @property
    def digest(self) -> str:
        return digest_of_files(self.shards)

    def rows(self, shard: Shard, columns: Iterable[str]) -> pa.Table:
        """Return these columns of a shard, and the loss mask if the output has one."""
        table = self.read(shard, [*columns, *([LOSS_MASK] if self.manifest.has_loss_mask else [])])
        with self._lock:
            self._shards_read.add(shard.path)
            if self._on_progress:
                self._on_progress(len(self._shards_read) / len(self.shards))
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

    def lanes(self) -> list[list[Shard]]:
        """Return the shards in groups that have no folder in common."""
        mixed = {shard.split for shard in self.shards if len(shard.sources) > 1}
        lanes: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.shards:
            lanes[shard.split if shard.split in mixed else folders_of(shard)[0]].append(shard)
        return list(lanes.values())

    def batches(self) -> list[Batch]:
        """Return the batches. They depend on the manifest alone, so the files don't depend on the number of threads."""
        size = max(PART_TOKENS, sum(shard.tokens * len(shard.sources) for shard in self.shards) // MOST_PARTS)
        return [batch for lane in self.lanes() for batch in _numbered(_runs_of_at_least(lane, size))]

    def map_parts(self, function: Callable[[Part, list[Tokens]], R]) -> dict[Part, R]:
        """Call `function` with each part's documents, shard by shard."""

        def convert(batch: Batch) -> dict[Part, R]:
            shards = [self.documents(shard) for shard in batch.shards]
            return {
                part: function(part, [own[part.folder] for own in shards if part.folder in own]) for part in batch.parts
            }

        done = in_threads(convert, self.batches(), self.workers)
        return {part: result for results in done for part, result in results.items()}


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
