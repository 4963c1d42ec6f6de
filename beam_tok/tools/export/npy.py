"""Exporting NumPy files of int32. All have the same number of rows, except the last in each folder.

On its way to a file, an id without loss is held as its complement, `~id`. So it keeps its mask at any cut.
"""

import io
import math
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beam_tok.arrays import Ids
from beam_tok.block import Tokens
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import Shard
from beam_tok.output.parquet import LOSS_MASK
from beam_tok.tools.export.destination import Files
from beam_tok.tools.export.origin import Item, Origin, Part, PartCounts, Piece, Share, folders_of, in_threads

SEQUENCES_PER_SHARD = 1024
MAX_FILE_SIZE = 2 << 30  # a file is put together in memory
MAX_FILES = 100_000  # in a folder; with a sixth digit, the names would no longer sort
_UPLOADING = 256 << 20  # bytes of files that may wait to be written

_File = tuple[str, int, list[Ids]]  # a folder, a number, and the ids that fill the file's rows


class Task(NamedTuple):
    share: Share
    most_ids: dict[str, int]  # of each folder that it writes to


def _path(folder: str, number: int) -> str:
    return posixpath.join(folder, f"shard_{number:05}.npy")


def _mask_path(path: str) -> str:
    """Return the path of a file's mask. Masks have their own tree, so that no pattern for a split's ids finds them."""
    return f"{LOSS_MASK}/{path}"


def _with_mask(tokens: Tokens) -> Ids:
    return tokens.ids if tokens.loss is None else np.where(tokens.loss, tokens.ids, ~tokens.ids)


class _Cutter:
    """Cuts a folder's ids into files as they arrive. If it starts within a file, that one comes out incomplete."""

    def __init__(self, folder: str, file_ids: int, position: int) -> None:
        self._folder, self._file_ids = folder, file_ids
        self._pieces: list[Ids] = []
        self.received = position

    def add(self, ids: Ids) -> Iterator[_File]:
        while len(ids) >= (room := self._file_ids - self.received % self._file_ids):
            yield self._folder, self.received // self._file_ids, [*self._pieces, ids[:room]]
            self._pieces, self.received, ids = [], self.received + room, ids[room:]
        self._pieces.append(ids.copy())  # a view would keep its whole shard in memory
        self.received += len(ids)

    def finish(self, dropped: int) -> Iterator[_File]:
        rest = np.concatenate(self._pieces)
        if len(rest) > dropped:
            yield self._folder, self.received // self._file_ids, [rest[: len(rest) - dropped]]


class Npy:
    def __init__(self, origin: Origin, sequences_per_shard: int = SEQUENCES_PER_SHARD, flat: bool = False) -> None:
        self._origin, self._flat = origin, flat
        pack = origin.manifest.pack
        self._seq_len, self._pad_id = int(pack.seq_len), origin.tokenizer.pad_id
        self._is_masked = origin.manifest.has_loss_mask
        self._filler = ~self._pad_id if self._is_masked and self._pad_id is not None else self._pad_id
        self._file_ids = sequences_per_shard * self._seq_len
        # Where there are no rows to keep, or no id to fill the short ones with, documents go end to end.
        self._repacks = pack.strategy == "none" or (pack.tail == "keep" and self._pad_id is None)
        self.memory = 3 * min(4 * self._file_ids, MAX_FILE_SIZE)  # a file's pieces, its copy, and the next one's
        self.separates = self._repacks  # stored rows can't be divided by source
        self.settings: dict[str, Any] = {
            "dtype": "int32",
            "seq_len": self._seq_len,
            "sequences_per_shard": sequences_per_shard,
            "pad_id": self._pad_id,
            "flat": flat,
        }
        if self._is_masked:
            self.settings["loss_mask"] = True

    @cached_property
    def _mixed(self) -> set[str]:
        return {shard.split for shard in self._origin.shards if len(shard.sources) > 1 and not self._repacks}

    def _folders(self, item: Item) -> list[str]:
        is_by_split = isinstance(item, Shard) and item.split in self._mixed
        return [""] if self._flat else [folders_of(item)[0].partition("/")[0]] if is_by_split else folders_of(item)

    def _size(self, item: Item) -> int:
        """Return the number of ids that an item gives, to all its folders together."""
        return item.rows * self._seq_len if isinstance(item, Shard) and not self._repacks else item.tokens

    def _most_ids(self, items: Iterable[Item]) -> Counter[str]:
        most = Counter[str]()
        for item in items:
            most.update(dict.fromkeys(self._folders(item), self._size(item)))
        return most

    def check(self, url: str) -> None:
        sequences_per_shard = self.settings["sequences_per_shard"]
        if self._flat and len({folder for shard in self._origin.shards for folder in folders_of(shard)}) > 1:
            raise ConfigError(f"flat needs one source and one split, and {self._origin.folder.url} has more.")
        most = max(self._most_ids(self._origin.shards).values(), default=0)
        if (size := 4 * min(self._file_ids, most)) > MAX_FILE_SIZE:
            raise ConfigError(
                f"{sequences_per_shard:,} rows make a file of {format_size(size)}, and the limit is 2 GiB. "
                f"Set --sequences-per-shard to {MAX_FILE_SIZE // 4 // self._seq_len} or less."
            )
        if most > MAX_FILES * self._file_ids:
            raise ConfigError(
                f"{sequences_per_shard:,} rows a file make more than {MAX_FILES:,} files in a folder. "
                f"Set --sequences-per-shard to {math.ceil(most / self._seq_len / MAX_FILES)} or more."
            )

    def tasks(self, pieces: Sequence[Piece]) -> Iterator[Task]:
        for lane in self._origin.items(pieces):
            most_ids = dict(self._most_ids(lane))
            total, *others = most_ids.values()
            starts = None if others else range(0, total, self._file_ids)
            for share in self._origin.share_out(lane, list(map(self._size, lane)), starts):
                yield Task(share, most_ids)

    def _numbers(self, task: Task, folder: str) -> range:
        return range(-(-task.most_ids[folder] // self._file_ids))[task.share.numbers.start : task.share.numbers.stop]

    def paths_of(self, task: Task) -> list[str]:
        paths = [_path(folder, number) for folder in task.most_ids for number in self._numbers(task, folder)]
        return [*paths, *map(_mask_path, paths)] if self._is_masked else paths

    def last_paths(self) -> list[str]:
        return []

    def write(self, task: Task, files: Files) -> PartCounts:
        by_folder = {folder: Counter[str]() for folder in task.most_ids}
        writers = max(1, min(task.share.readers, _UPLOADING // (4 * self._file_ids)))
        own = (file for file in self._files(task, by_folder) if file[1] in task.share.numbers)
        list(in_threads(partial(self._write_file, files), own, writers))
        return {Part(folder, str(task.share.numbers.start)): counts for folder, counts in by_folder.items()}

    def finish(self, parts: PartCounts, files: Files) -> None:
        pass

    def _files(self, task: Task, by_folder: dict[str, Counter[str]]) -> Iterator[_File]:
        """Yield the files that a task's items reach. An item is counted by the task in whose files it starts."""
        items, position, numbers, readers = task.share
        cutters = {folder: _Cutter(folder, self._file_ids, position) for folder in task.most_ids}
        for item, read in zip(items, in_threads(self._read, items, readers), strict=True):
            for folder, (ids, tokens) in zip(folders_of(item) if len(cutters) > 1 else cutters, read, strict=True):
                if cutters[folder].received // self._file_ids in numbers:
                    by_folder[folder].update(tokens=tokens, padding=len(ids) - tokens)
                yield from cutters[folder].add(ids)
        for folder, cutter in cutters.items():
            if numbers.stop * self._file_ids >= task.most_ids[folder]:
                yield from self._last_file(cutter, by_folder[folder])

    def _last_file(self, cutter: _Cutter, counts: Counter[str]) -> Iterator[_File]:
        if self._pad_id is not None:
            padding = np.full(-cutter.received % self._seq_len, self._filler, np.int32)
            counts.update(padding=len(padding))
            yield from cutter.add(padding)
        rows, dropped = divmod(cutter.received, self._seq_len)
        counts.update(sequences=rows, tokens=-dropped, tokens_dropped=dropped)
        yield from cutter.finish(dropped)

    def _read(self, item: Item) -> list[tuple[Ids, int]]:
        """Return, for each of the item's folders, its ids and how many of them are not padding."""
        if isinstance(item, Piece):
            shards = self._origin.contents(item)
            return [(np.concatenate([_with_mask(own.by_folder[item.folder]) for own in shards]), item.tokens)]
        read = self._read_shard(item)
        if sum(len(ids) for ids, _ in read) != self._size(item):  # the tasks' files would not fit together
            raise self._origin.damaged(item, "it holds another number of ids than the manifest says")
        return read

    def _read_shard(self, shard: Shard) -> list[tuple[Ids, int]]:
        if self._repacks:
            return [(_with_mask(tokens), len(tokens.ids)) for tokens in self._origin.documents(shard).values()]
        table = self._origin.rows(shard, ["input_ids"])
        masks = table[LOSS_MASK].combine_chunks() if self._is_masked else None
        rows = Tokens.from_arrow(table["input_ids"].combine_chunks(), masks)
        if (rows.lengths == self._seq_len).all():
            return [(_with_mask(rows), shard.tokens)]
        padded = np.full((len(rows.lengths), self._seq_len), self._filler, np.int32)
        padded[np.arange(self._seq_len) < rows.lengths[:, None]] = _with_mask(rows)
        return [(padded.ravel(), shard.tokens)]

    def _write_file(self, files: Files, file: _File) -> None:
        path, pieces = _path(*file[:2]), file[2]
        rows = sum(map(len, pieces)) // self._seq_len
        if self._is_masked:
            self._write_array(files, _mask_path(path), rows, "|b1", (piece >= 0 for piece in pieces))
            self._write_array(files, path, rows, "<i4", (np.maximum(piece, ~piece) for piece in pieces))
        else:
            self._write_array(files, path, rows, "<i4", pieces)

    def _write_array(self, files: Files, path: str, rows: int, dtype: str, pieces: Iterable[NDArray[Any]]) -> None:
        content = io.BytesIO()
        header = {"descr": dtype, "fortran_order": False, "shape": (rows, self._seq_len)}
        np.lib.format.write_array_header_1_0(content, header)
        content.writelines(piece.astype(dtype, copy=False).data for piece in pieces)
        files.write(path, content.getbuffer())
