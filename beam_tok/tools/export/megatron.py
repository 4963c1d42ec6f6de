"""Exporting to Megatron's indexed format.

Each source is cut into parts. A part is a .bin file of ids and an .idx file, whose common path Megatron calls a prefix.
The blend files list the prefixes with their weights.
"""

import itertools
import logging
import math
import struct
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from beam_tok.arrays import Ints, starts_of
from beam_tok.block import Tokens
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError, RunError
from beam_tok.output.manifest import Shard
from beam_tok.storage import protocol_of
from beam_tok.storage.streaming import BUFFER
from beam_tok.tools.export.destination import FULL_BLEND, SPLITS_BLEND, TRAIN_BLEND, Destination, FolderCounts
from beam_tok.tools.export.origin import Origin, Part, folders_of, in_threads, part_name

logger = logging.getLogger(__name__)

PART_SIZE = 10**10
MOST_PREFIXES = 32_766  # the most that Megatron takes in one blend
_READ_BY_MEGATRON = ("file", "s3", "msc")

_TYPE_CODES = {"uint8": 1, "uint16": 8, "int32": 4}  # narrowest first
_HEADER = struct.Struct("<9sQBQQ")
_INDEX_BYTES = 20  # for each document
AT_ONCE = 1 << 18  # the number of documents whose index entries are in memory at a time


class Cuts:
    """Where the documents of one source and split are cut into parts.

    A position counts the tokens of all shards that hold the source, other sources' tokens included, so the manifest
    alone decides the cuts. `starts` holds the position at which each part starts.
    """

    def __init__(self, shards: list[Shard], parts: list[Part], starts: list[int]) -> None:
        self.parts, self._starts = parts, np.array(starts, np.int64)
        self._positions = _positions(shards)
        self.most_tokens = int(np.diff([*starts, sum(shard.tokens for shard in shards)]).max())
        self.most_tokens += max(shard.tokens for shard in shards)  # a document may reach past its part's end

    def _numbers(self, positions: Ints) -> Ints:
        """Return the number of the part that each position falls in."""
        return np.searchsorted(self._starts, positions, side="right") - 1

    def reach(self, shard: Shard) -> range:
        """Return the numbers of the parts that may get documents of this shard."""
        first, last = self._numbers(self._positions[shard.path] + np.array([0, shard.tokens - 1])).tolist()
        return range(first, last + 1)

    def divide(self, shard: Shard, tokens: Tokens) -> Iterator[tuple[int, Tokens]]:
        """Divide this source's documents in a shard among the parts, and yield each part's number and documents."""
        positions = self._positions[shard.path] + tokens.offsets[:-1] * shard.tokens // max(len(tokens.ids), 1)
        numbers, firsts = np.unique(self._numbers(positions), return_index=True)
        for number, (first, end) in zip(numbers.tolist(), itertools.pairwise([*firsts, len(positions)]), strict=True):
            offsets = tokens.offsets[first : end + 1]
            yield number, Tokens(tokens.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


class Task(NamedTuple):
    """The parts that one thread writes, and the shards that it needs for them."""

    shards: list[Shard]
    numbers: range  # of the parts
    readers: int  # the threads that read those shards


def _positions(shards: list[Shard]) -> dict[str, int]:
    """Return the position of each shard's first token, by the shard's path."""
    starts = itertools.accumulate((shard.tokens for shard in shards), initial=0)
    return {shard.path: start for shard, start in zip(shards, starts, strict=False)}


def _shards_by_folder(origin: Origin) -> dict[str, list[Shard]]:
    shards = defaultdict(list)
    for shard in origin.shards:
        for folder in folders_of(shard):
            shards[folder].append(shard)
    return shards


def count_parts(origin: Origin, part_tokens: int) -> dict[str, int]:
    """Return, for each folder, the fewest parts that hold no more than about `part_tokens` tokens each."""
    room = Counter[str]()
    for shard in origin.shards:
        room.update(dict.fromkeys(shard.sources, shard.tokens))
    counts = {}
    for folder, shards in _shards_by_folder(origin).items():
        source = folder.partition("/")[2]
        report = origin.manifest.sources.get(source)
        share = report.tokens / max(room[source], 1) if report else 1
        counts[folder] = max(1, math.ceil(sum(shard.tokens for shard in shards) * share / part_tokens))
    return counts


def even_cuts(origin: Origin, counts: dict[str, int]) -> dict[str, Cuts]:
    """Cut each folder into equal parts. Megatron can't blend a small remainder that is shorter than one sample."""
    cuts = {}
    for folder, shards in _shards_by_folder(origin).items():
        count, total = counts[folder], sum(shard.tokens for shard in shards)
        parts = [Part(folder, part_name(number, count)) for number in range(count)]
        cuts[folder] = Cuts(shards, parts, [total * number // count for number in range(count)])
    return cuts


def divide_work(origin: Origin, cuts: dict[str, Cuts]) -> Iterator[Task]:
    """Yield the tasks. Each group of shards with folders of its own gets threads by its share of the tokens."""
    total = max(sum(shard.tokens for shard in origin.shards), 1)
    for lane in origin.lanes():
        threads = max(1, math.ceil(origin.workers * sum(shard.tokens for shard in lane) / total))
        own, *others = [cuts[folder] for folder in {folder for shard in lane for folder in folders_of(shard)}]
        if others:  # the sources of mixed shards are cut at different positions, so one task writes them all
            yield Task(lane, range(max(len(each.parts) for each in (own, *others))), threads)
            continue
        count, reaches = min(threads, len(own.parts)), [own.reach(shard) for shard in lane]
        for first, end in itertools.pairwise(len(own.parts) * n // count for n in range(count + 1)):
            shards = [s for s, reach in zip(lane, reaches, strict=True) if reach.start < end and first < reach.stop]
            yield Task(shards, range(first, end), math.ceil(threads / count))


def narrowest_type(vocab_size: int) -> str:
    return next(name for name in _TYPE_CODES if vocab_size - 1 <= np.iinfo(name).max)


def index_pieces(lengths: IO[bytes], count: int, id_type: str) -> Iterator[bytes]:
    """Yield the bytes of an .idx file in which each document is one sequence. `lengths` holds int32 values."""

    def stored_lengths() -> Iterator[bytes]:
        lengths.seek(0)
        return iter(lambda: lengths.read(4 * AT_ONCE), b"")

    yield _HEADER.pack(b"MMIDIDX", 1, _TYPE_CODES[id_type], count, count + 1)
    yield from stored_lengths()
    before = 0
    for piece in stored_lengths():
        starts = before + starts_of(np.frombuffer(piece, "<i4"))
        yield (starts[:-1] * np.dtype(id_type).itemsize).astype("<i8").tobytes()
        before = int(starts[-1])
    for first in range(0, count + 1, AT_ONCE):
        yield np.arange(first, min(first + AT_ONCE, count + 1), dtype="<i8").tobytes()


class Prefix:
    """Writes the .bin and .idx files of one part.

    The documents' lengths wait in a temporary file, since a part of short texts has hundreds of millions of them.
    """

    def __init__(self, destination: Destination, path: str, id_type: str, *, most_tokens: int, buffer: int) -> None:
        self.path, self.counts = path, Counter[str]()
        self._destination, self._type, self._open = destination, id_type, ExitStack()
        most_bytes = most_tokens * np.dtype(id_type).itemsize
        self._ids = self._open.enter_context(destination.stream(f"{path}.bin", most_bytes, buffer))
        self._lengths = self._open.enter_context(tempfile.SpooledTemporaryFile(4 * AT_ONCE))  # noqa: SIM115

    def add(self, tokens: Tokens) -> None:
        self._ids.write(tokens.ids.view(np.uint8).data)
        with self._destination.folder.explaining(f"keep, in {tempfile.gettempdir()}, the index of", self.path):
            self._lengths.write(tokens.lengths.astype("<i4").data)
        self.counts.update(sequences=len(tokens.offsets) - 1, tokens=len(tokens.ids))

    def finish(self) -> None:
        self._destination.publish(self._ids)
        count = self.counts["sequences"]
        with self._destination.stream(f"{self.path}.idx", _HEADER.size + _INDEX_BYTES * (count + 1)) as index:
            for piece in index_pieces(self._lengths, count, self._type):
                index.write(piece)
            self._destination.publish(index)
        self.close()

    def close(self) -> None:
        """Discard the part's files, unless `finish` has published them."""
        self._open.close()


class Megatron:
    def __init__(self, origin: Origin, destination: Destination, part_size: int | None = None) -> None:
        if origin.manifest.has_loss_mask:
            raise ConfigError(
                f"{origin.folder.url} has a loss mask, and Megatron's .bin and .idx files can't hold one, so it would "
                "train on every token, prompts too. Export with --format npy or levanter, which carry the mask, or "
                "train from beam_tok.open_dataset. For Megatron, make an output of the sources that have no mask."
            )
        self._origin, self._destination = origin, destination
        self._type = narrowest_type(origin.tokenizer.vocab_size)
        self._stopped = threading.Event()
        self.settings: dict[str, Any] = {"dtype": self._type, "part_size": part_size or PART_SIZE}
        self._cuts = even_cuts(origin, self._count_parts(self.settings["part_size"]))
        url = destination.folder.url
        if protocol_of(url) not in _READ_BY_MEGATRON:
            logger.warning(
                f"Megatron reads folders, s3:// and msc://, so it can't train from {url}. Export to a folder that the "
                "trainer sees, such as the bucket's mount; or copy the export there, and export to the copy to renew "
                "its blends."
            )

    def _count_parts(self, part_size: int) -> dict[str, int]:
        width = np.dtype(self._type).itemsize
        counts = count_parts(self._origin, max(1, part_size // width))
        if sum(counts.values()) > MOST_PREFIXES:
            enough = 2 * width * self._origin.manifest.totals.tokens // MOST_PREFIXES + width
            raise ConfigError(
                f"Parts of {format_size(part_size)} make {sum(counts.values()):,} prefixes, and Megatron blends at "
                f"most {MOST_PREFIXES:,}. Set --part-size to {enough} or more."
            )
        return counts

    def paths(self) -> list[str]:
        prefixes = [part.path for cuts in self._cuts.values() for part in cuts.parts]
        blends = [TRAIN_BLEND, SPLITS_BLEND, *[FULL_BLEND] * ("validation" in self._origin.manifest.splits)]
        return [*blends, *(prefix + suffix for prefix in prefixes for suffix in (".bin", ".idx"))]

    def write(self) -> FolderCounts:
        parts: dict[Part, Counter[str]] = {}
        with ThreadPoolExecutor(self._origin.workers) as pool:
            try:
                work = [pool.submit(self._write_task, each) for each in divide_work(self._origin, self._cuts)]
                for done in as_completed(work):
                    parts |= done.result()
            finally:  # after a failure or Ctrl-C, nobody should wait for gigabytes
                self._stopped.set()
        self._write_blends({part.path: counts["tokens"] for part, counts in sorted(parts.items())})
        by_folder: FolderCounts = defaultdict(Counter)
        for part, counts in parts.items():
            by_folder[part.folder].update(counts)
        return by_folder

    def _write_task(self, task: Task) -> dict[Part, Counter[str]]:
        """Write a task's parts, and return their counts. Each source has only one part open at a time."""
        current: dict[str, Prefix] = {}
        parts: dict[Part, Counter[str]] = {}
        buffer = BUFFER // max(1, len({folder for shard in task.shards for folder in folders_of(shard)}))

        def add(shard: Shard, folder: str, tokens: Tokens) -> None:
            cuts = self._cuts[folder]
            for number, piece in cuts.divide(shard, tokens):
                if number not in task.numbers:
                    continue
                if (part := cuts.parts[number]) not in parts:
                    if folder in current:
                        current[folder].finish()
                    current[folder] = Prefix(
                        self._destination, part.path, self._type, most_tokens=cuts.most_tokens, buffer=buffer
                    )
                    parts[part] = current[folder].counts
                current[folder].add(piece)

        try:
            with closing(in_threads(self._read, task.shards, task.readers)) as read:
                for shard, documents in zip(task.shards, read, strict=True):
                    pieces = [(shard, *each) for each in documents.items()]
                    list(in_threads(lambda piece: add(*piece), pieces, task.readers))
            for prefix in current.values():
                prefix.finish()
        finally:
            for prefix in current.values():
                prefix.close()
        return parts

    def _read(self, shard: Shard) -> dict[str, Tokens]:
        if self._stopped.is_set():
            raise CancelledError
        return {folder: self._narrowed(tokens) for folder, tokens in self._origin.documents(shard).items()}

    def _narrowed(self, tokens: Tokens) -> Tokens:
        if (highest := int(tokens.ids.max(initial=0))) > np.iinfo(self._type).max:
            raise RunError(
                f"{self._origin.folder.url} holds the id {highest}, though its manifest gives a vocabulary of "
                f"{self._origin.tokenizer.vocab_size}. Check it with `beam-tok verify`."
            )
        return tokens._replace(ids=tokens.ids.astype(np.dtype(self._type).newbyteorder("<"), copy=False))

    def _write_blends(self, tokens: dict[str, int]) -> None:
        """Write the blend files. A prefix's weight is its number of tokens, which keeps the output's own mix."""
        folder = self._destination.folder
        train, validation = (
            [(str(count), folder.url_of(prefix)) for prefix, count in tokens.items() if prefix.startswith(split)]
            for split in ("train/", "validation/")
        )
        by_split = {"train": train, "valid": validation, "test": []}
        flat = {split: [word for pair in pairs for word in pair] or None for split, pairs in by_split.items()}
        self._destination.write(SPLITS_BLEND, orjson.dumps(flat, option=orjson.OPT_INDENT_2))
        if validation:  # --full-validation takes no weights, and without it only a weighted split is read repeatedly
            unweighted = flat | {"valid": [prefix for _, prefix in validation]}
            self._destination.write(FULL_BLEND, orjson.dumps(unweighted, option=orjson.OPT_INDENT_2))
        if any(map(str.isspace, folder.url)):
            logger.warning(
                f"Megatron splits {TRAIN_BLEND} at spaces and {folder.url} has one, so that file is left out. "
                f"Give {SPLITS_BLEND} to --per-split-data-args-path."
            )
        elif train:
            self._destination.write(TRAIN_BLEND, "".join(f"{weight} {prefix}\n" for weight, prefix in train).encode())
