"""Exporting to Megatron's indexed format.

Each source is cut into parts. A part is a .bin file of ids and an .idx file, whose common path Megatron calls a prefix.
The blend files list the prefixes with their weights.
"""

import itertools
import logging
import math
import struct
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from beam_tok.arrays import starts_of
from beam_tok.block import Tokens
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError, RunError
from beam_tok.storage import protocol_of
from beam_tok.storage.streaming import BUFFER
from beam_tok.tools.export.destination import FULL_BLEND, SPLITS_BLEND, TRAIN_BLEND, Files
from beam_tok.tools.export.origin import (
    Documents,
    Item,
    Origin,
    Part,
    PartCounts,
    Piece,
    Share,
    folders_of,
    in_threads,
    part_name,
    span_of,
)

logger = logging.getLogger(__name__)

PART_SIZE = 10**10
MOST_PREFIXES = 32_766  # the most that Megatron takes in one blend
_READ_BY_MEGATRON = ("file", "s3", "msc")

_TYPE_CODES = {"uint8": 1, "uint16": 8, "int32": 4}  # narrowest first
_HEADER = struct.Struct("<9sQBQQ")
_INDEX_BYTES = 20  # for each document
AT_ONCE = 1 << 18  # the number of documents whose index entries are in memory at a time


class Cuts(NamedTuple):
    """Where the documents of one source and split are cut into equal parts.

    Megatron can't blend a small remainder that is shorter than one sample. A position counts the tokens of all shards
    that hold the source, other sources' tokens included, so the manifest alone decides the cuts.
    """

    folder: str
    parts: int
    total: int  # the position of the end
    largest_shard: int  # in tokens

    def start(self, number: int) -> int:
        return self.total * number // self.parts

    def part(self, number: int) -> Part:
        return Part(self.folder, part_name(number, self.parts))

    @property
    def most_tokens(self) -> int:
        """The most that a part holds. A document may reach past its part's end."""
        return -(-self.total // self.parts) + self.largest_shard

    def _number_at(self, position: int) -> int:
        return min(((position + 1) * self.parts - 1) // max(self.total, 1), self.parts - 1)

    def divide(self, position: int, span: int, tokens: Tokens) -> Iterator[tuple[int, Tokens]]:
        """Yield each part's number and documents, of those in the shard that starts at a position and has this span."""
        positions = position + tokens.offsets[:-1] * span // max(len(tokens.ids), 1)
        numbers = range(self._number_at(position), self._number_at(position + span - 1) + 1)
        firsts = np.searchsorted(positions, [self.start(number) for number in numbers]).tolist()
        for number, (first, end) in zip(numbers, itertools.pairwise([*firsts, len(positions)]), strict=True):
            if first < end:
                offsets = tokens.offsets[first : end + 1]
                yield number, Tokens(tokens.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


class Task(NamedTuple):
    share: Share
    cuts: dict[str, Cuts]  # by folder


def _tokens_by_folder(origin: Origin) -> dict[str, list[int]]:
    """Return the tokens of each shard that holds a folder's source."""
    tokens = defaultdict(list)
    for shard in origin.shards:
        for folder in folders_of(shard):
            tokens[folder].append(shard.tokens)
    return tokens


def even_cuts(origin: Origin, part_tokens: int) -> dict[str, Cuts]:
    """Cut each folder into the fewest parts that hold no more than about `part_tokens` tokens each."""
    room = Counter[str]()
    for shard in origin.shards:
        room.update(dict.fromkeys(shard.sources, shard.tokens))
    cuts = {}
    for folder, tokens in _tokens_by_folder(origin).items():
        source = folder.partition("/")[2]
        report = origin.manifest.sources.get(source)
        share = report.tokens / max(room[source], 1) if report else 1
        cuts[folder] = Cuts(folder, max(1, math.ceil(sum(tokens) * share / part_tokens)), sum(tokens), max(tokens))
    return cuts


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

    def __init__(self, files: Files, path: str, id_type: str, *, most_tokens: int, buffer: int) -> None:
        self.path, self.counts = path, Counter[str]()
        self._files, self._type, self._open = files, id_type, ExitStack()
        most_bytes = most_tokens * np.dtype(id_type).itemsize
        self._ids = self._open.enter_context(files.stream(f"{path}.bin", most_bytes, buffer))
        self._lengths = self._open.enter_context(tempfile.SpooledTemporaryFile(4 * AT_ONCE))  # noqa: SIM115

    def add(self, tokens: Tokens) -> None:
        self._ids.write(tokens.ids.view(np.uint8).data)
        with self._files.folder.explaining(f"keep, in {tempfile.gettempdir()}, the index of", self.path):
            self._lengths.write(tokens.lengths.astype("<i4").data)
        self.counts.update(sequences=len(tokens.offsets) - 1, tokens=len(tokens.ids))

    def finish(self) -> None:
        self._files.publish(self._ids)
        count = self.counts["sequences"]
        with self._files.stream(f"{self.path}.idx", _HEADER.size + _INDEX_BYTES * (count + 1)) as index:
            for piece in index_pieces(self._lengths, count, self._type):
                index.write(piece)
            self._files.publish(index)
        self.close()

    def close(self) -> None:
        """Discard the part's files, unless `finish` has published them."""
        self._open.close()


class Megatron:
    memory, separates = 0, True

    def __init__(self, origin: Origin, part_size: int | None = None) -> None:
        self._origin, self._type = origin, narrowest_type(origin.tokenizer.vocab_size)
        self.settings: dict[str, Any] = {"dtype": self._type, "part_size": part_size or PART_SIZE}

    @cached_property
    def _cuts(self) -> dict[str, Cuts]:
        return even_cuts(self._origin, max(1, self.settings["part_size"] // np.dtype(self._type).itemsize))

    def check(self, url: str) -> None:
        origin = self._origin
        if origin.manifest.has_loss_mask:
            raise ConfigError(
                f"{origin.folder.url} has a loss mask, and Megatron's .bin and .idx files can't hold one, so it would "
                "train on every token, prompts too. Export with --format npy or levanter, which carry the mask, or "
                "train from beam_tok.open_dataset. For Megatron, make an output of the sources that have no mask."
            )
        if (prefixes := sum(cuts.parts for cuts in self._cuts.values())) > MOST_PREFIXES:
            width = np.dtype(self._type).itemsize
            enough = 2 * width * origin.manifest.totals.tokens // MOST_PREFIXES + width
            raise ConfigError(
                f"Parts of {format_size(self.settings['part_size'])} make {prefixes:,} prefixes, and Megatron blends "
                f"at most {MOST_PREFIXES:,}. Set --part-size to {enough} or more."
            )
        if any(map(str.isspace, url)):
            logger.warning(
                f"Megatron splits {TRAIN_BLEND} at spaces and {url} has one, so that file is left out. "
                f"Give {SPLITS_BLEND} to --per-split-data-args-path."
            )
        if protocol_of(url) not in _READ_BY_MEGATRON:
            logger.warning(
                f"Megatron reads folders, s3:// and msc://, so it can't train from {url}. Export to a folder that the "
                "trainer sees, such as the bucket's mount; or copy the export there, and export to the copy to renew "
                "its blends."
            )

    def tasks(self, pieces: Sequence[Piece]) -> Iterator[Task]:
        for lane in self._origin.items(pieces):
            cuts = {folder: self._cuts[folder] for item in lane for folder in folders_of(item)}
            own, *others = cuts.values()
            starts = None if others else [own.start(number) for number in range(own.parts)]
            yield from (Task(share, cuts) for share in self._origin.share_out(lane, list(map(span_of, lane)), starts))

    def paths_of(self, task: Task) -> list[str]:
        numbers = task.share.numbers
        parts = (cuts.part(n) for cuts in task.cuts.values() for n in range(cuts.parts)[numbers.start : numbers.stop])
        return [part.path + suffix for part in parts for suffix in (".bin", ".idx")]

    def last_paths(self) -> list[str]:
        return [TRAIN_BLEND, SPLITS_BLEND, *[FULL_BLEND] * ("validation" in self._origin.manifest.splits)]

    def write(self, task: Task, files: Files) -> PartCounts:
        """Write a task's parts, and return their counts. Each source has only one part open at a time."""
        share, current, parts = task.share, dict[str, Prefix](), PartCounts()
        positions = dict.fromkeys(task.cuts, share.position)

        def add(span: int, folder: str, tokens: Tokens) -> None:
            cuts = task.cuts[folder]
            for number, piece in cuts.divide(positions[folder], span, tokens):
                if number not in share.numbers:
                    continue
                if (part := cuts.part(number)) not in parts:
                    if folder in current:
                        current[folder].finish()
                    buffer = BUFFER // len(task.cuts)
                    current[folder] = Prefix(files, part.path, self._type, most_tokens=cuts.most_tokens, buffer=buffer)
                    parts[part] = current[folder].counts
                current[folder].add(piece)
            positions[folder] += span

        try:
            with closing(in_threads(self._read, share.items, share.readers)) as read:
                for span, by_folder in itertools.chain.from_iterable(read):
                    pieces = [(span, *each) for each in by_folder.items()]
                    list(in_threads(lambda piece: add(*piece), pieces, share.readers))
            for prefix in current.values():
                prefix.finish()
        finally:
            for prefix in current.values():
                prefix.close()
        return parts

    def _read(self, item: Item) -> list[Documents]:
        return [
            Documents(span, {folder: self._narrowed(tokens) for folder, tokens in by_folder.items()})
            for span, by_folder in self._origin.contents(item)
        ]

    def _narrowed(self, tokens: Tokens) -> Tokens:
        if (highest := int(tokens.ids.max(initial=0))) > np.iinfo(self._type).max:
            raise RunError(
                f"{self._origin.folder.url} holds the id {highest}, though its manifest gives a vocabulary of "
                f"{self._origin.tokenizer.vocab_size}. Check it with `beam-tok verify`."
            )
        return tokens._replace(ids=tokens.ids.astype(np.dtype(self._type).newbyteorder("<"), copy=False))

    def finish(self, parts: PartCounts, files: Files) -> None:
        """Write the blend files. A prefix's weight is its number of tokens, which keeps the output's own mix."""
        folder, tokens = files.folder, {part.path: counts["tokens"] for part, counts in sorted(parts.items())}
        train, validation = (
            [(str(count), folder.url_of(prefix)) for prefix, count in tokens.items() if prefix.startswith(split)]
            for split in ("train/", "validation/")
        )
        by_split = {"train": train, "valid": validation, "test": []}
        flat = {split: [word for pair in pairs for word in pair] or None for split, pairs in by_split.items()}
        files.write(SPLITS_BLEND, orjson.dumps(flat, option=orjson.OPT_INDENT_2))
        if validation:  # --full-validation takes no weights, and without it only a weighted split is read repeatedly
            unweighted = flat | {"valid": [prefix for _, prefix in validation]}
            files.write(FULL_BLEND, orjson.dumps(unweighted, option=orjson.OPT_INDENT_2))
        if train and not any(map(str.isspace, folder.url)):
            files.write(TRAIN_BLEND, "".join(f"{weight} {prefix}\n" for weight, prefix in train).encode())
