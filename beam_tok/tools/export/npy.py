"""Exporting NumPy files of int32. All have the same number of rows, except the last in each folder.

On its way to a file, an id without loss is held as its complement, `~id`. So it keeps its mask at any cut.
"""

import io
import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beam_tok.arrays import Ids
from beam_tok.block import Tokens
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import Shard
from beam_tok.output.parquet import LOSS_MASK
from beam_tok.tools.export.destination import Destination, FolderCounts
from beam_tok.tools.export.origin import Origin, folders_of, in_threads

SEQUENCES_PER_SHARD = 1024
MAX_FILE_SIZE = 2 << 30  # a file is put together in memory
MAX_FILES = 100_000  # in a folder; with a sixth digit, the names would no longer sort
_UPLOADING = 256 << 20  # bytes of files that may wait to be written

_File = tuple[str, list[Ids]]  # a path, and the ids that fill its rows


def _path(folder: str, number: int) -> str:
    return posixpath.join(folder, f"shard_{number:05}.npy")


def _mask_path(path: str) -> str:
    """Return the path of a file's mask. Masks have their own tree, so that no pattern for a split's ids finds them."""
    return f"{LOSS_MASK}/{path}"


def _with_mask(tokens: Tokens) -> Ids:
    return tokens.ids if tokens.loss is None else np.where(tokens.loss, tokens.ids, ~tokens.ids)


class _Cutter:
    """Cuts a folder's ids into files as they arrive."""

    def __init__(self, folder: str, file_ids: int) -> None:
        self._folder, self._file_ids = folder, file_ids
        self._pieces: list[Ids] = []
        self.received = 0

    def add(self, ids: Ids) -> Iterator[_File]:
        while len(ids) >= (room := self._file_ids - self.received % self._file_ids):
            yield _path(self._folder, self.received // self._file_ids), [*self._pieces, ids[:room]]
            self._pieces, self.received, ids = [], self.received + room, ids[room:]
        self._pieces.append(ids.copy())  # a view would keep its whole shard in memory
        self.received += len(ids)

    def finish(self, dropped: int) -> Iterator[_File]:
        rest = np.concatenate(self._pieces)
        if len(rest) > dropped:
            yield _path(self._folder, self.received // self._file_ids), [rest[: len(rest) - dropped]]


class Npy:
    def __init__(
        self,
        origin: Origin,
        destination: Destination,
        sequences_per_shard: int = SEQUENCES_PER_SHARD,
        flat: bool = False,
    ) -> None:
        self._origin, self._destination, self._flat = origin, destination, flat
        pack = origin.manifest.pack
        self._seq_len, self._pad_id = int(pack.seq_len), origin.pad_id
        self._is_masked = origin.manifest.has_loss_mask
        self._filler = ~self._pad_id if self._is_masked and self._pad_id is not None else self._pad_id
        self._file_ids = sequences_per_shard * self._seq_len
        # Where there are no rows to keep, or no id to fill the short ones with, documents go end to end.
        self._repacks = pack.strategy == "none" or (pack.tail == "keep" and self._pad_id is None)
        self._mixed = {shard.split for shard in origin.shards if len(shard.sources) > 1 and not self._repacks}
        self._most_ids: Counter[str] = Counter()
        for shard in origin.shards:
            ids = shard.tokens if self._repacks else shard.rows * self._seq_len
            self._most_ids.update(dict.fromkeys(self._folders(shard), ids))
        self.settings: dict[str, Any] = {
            "dtype": "int32",
            "seq_len": self._seq_len,
            "sequences_per_shard": sequences_per_shard,
            "pad_id": self._pad_id,
            "flat": flat,
        }
        if self._is_masked:
            self.settings["loss_mask"] = True
        self._check(sequences_per_shard)

    def _check(self, sequences_per_shard: int) -> None:
        if self._flat and len({folder for shard in self._origin.shards for folder in folders_of(shard)}) > 1:
            raise ConfigError(f"flat needs one source and one split, and {self._origin.folder.url} has more.")
        most = max(self._most_ids.values(), default=0)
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

    def _folders(self, shard: Shard) -> list[str]:
        return [""] if self._flat else [shard.split] if shard.split in self._mixed else folders_of(shard)

    def paths(self) -> list[str]:
        files = {folder: -(-ids // self._file_ids) for folder, ids in self._most_ids.items()}
        paths = [_path(folder, number) for folder, count in files.items() for number in range(count)]
        return [*paths, *map(_mask_path, paths)] if self._is_masked else paths

    def write(self) -> FolderCounts:
        by_folder: FolderCounts = defaultdict(Counter)
        writers = max(1, min(self._origin.workers, _UPLOADING // (4 * self._file_ids)))
        list(in_threads(self._write_file, self._files(by_folder), writers))
        return by_folder

    def _files(self, by_folder: FolderCounts) -> Iterator[_File]:
        shards = self._origin.shards
        last_shards = {folder: shard for shard in shards for folder in self._folders(shard)}
        cutters = {folder: _Cutter(folder, self._file_ids) for folder in last_shards}
        for shard, read in zip(shards, in_threads(self._read, shards, self._origin.workers), strict=True):
            for folder, (ids, tokens) in zip(self._folders(shard), read, strict=True):
                by_folder[folder].update(tokens=tokens, padding=len(ids) - tokens)
                yield from cutters[folder].add(ids)
                if last_shards[folder] is shard:
                    yield from self._last_file(cutters.pop(folder), by_folder[folder])

    def _last_file(self, cutter: _Cutter, counts: Counter[str]) -> Iterator[_File]:
        if self._pad_id is not None:
            padding = np.full(-cutter.received % self._seq_len, self._filler, np.int32)
            counts.update(padding=len(padding))
            yield from cutter.add(padding)
        rows, dropped = divmod(cutter.received, self._seq_len)
        counts.update(sequences=rows, tokens=-dropped, tokens_dropped=dropped)
        yield from cutter.finish(dropped)

    def _read(self, shard: Shard) -> list[tuple[Ids, int]]:
        """Return, for each of the shard's folders, its ids and how many of them are not padding."""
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

    def _write_file(self, file: _File) -> None:
        path, pieces = file
        rows = sum(map(len, pieces)) // self._seq_len
        if self._is_masked:
            self._write_array(_mask_path(path), rows, "|b1", (piece >= 0 for piece in pieces))
            self._write_array(path, rows, "<i4", (np.maximum(piece, ~piece) for piece in pieces))
        else:
            self._write_array(path, rows, "<i4", pieces)

    def _write_array(self, path: str, rows: int, dtype: str, pieces: Iterable[NDArray[Any]]) -> None:
        content = io.BytesIO()
        header = {"descr": dtype, "fortran_order": False, "shape": (rows, self._seq_len)}
        np.lib.format.write_array_header_1_0(content, header)
        content.writelines(piece.astype(dtype, copy=False).data for piece in pieces)
        self._destination.write(path, content.getbuffer())
