"""Building and searching the index of benchmark n-grams for the `decontaminate` step.

The index is a set of files that hold plain little-endian arrays, so no library's version can change its bytes.
`ngrams.py` explains keys and anchors. An item is one question or example of a benchmark.

keys             8 bytes for each n-gram, sorted
items            4 bytes for each n-gram: the first item that has it, plus SHARED if another item has it too
sieves           2 bytes for each n-gram: Bloom filters of the anchors, which avoid nearly every search of the keys
anchors          a row for each anchor length in use: the length, and where its Bloom filter starts and ends
ids, id_offsets  the items' ids, as UTF-8 text with offsets
benchmark_ends   for each benchmark, the number of items up to its end
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.curation.columns import from_utf8, utf8_of
from beam_tok.curation.kernels import ngrams as kernels
from beam_tok.curation.kernels.ngrams import Hashes, Numbers

SHARED = np.uint32(1 << 31)
_BATCH = 1 << 18  # n-grams in one batch
_RANGE_SHIFT = 59  # keys are sorted in 32 ranges
_ENTRY = np.dtype([("key", np.uint64), ("item", np.uint32)])


@cache
def folding(package: str | None = __package__) -> tuple[Numbers, Numbers]:
    """Load the table that folds text to bare letters and digits, as `(starts, symbols)`.

    Code point c folds to `symbols[starts[c]:starts[c + 1]]`. benchmarks/folding_table.py writes the file.
    """
    with (files(str(package)) / "folding.npz").open("rb") as file, np.load(file) as stored:
        lengths, flags, shifts = stored["lengths"], stored["flags"], stored["shifts"]
    codes = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths) + shifts
    symbols = np.where(flags & kernels.IS_LETTER, codes, 0).astype(np.uint32) << 8 | flags
    return np.insert(np.cumsum(lengths, dtype=np.uint32), 0, 0), symbols


class _Buckets:
    """Holds values in numbered buckets.

    Large buckets spill to disk, so building needs little more memory than the index.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._files: dict[int, IO[bytes]] = defaultdict(lambda: SpooledTemporaryFile(1 << 20))  # noqa: SIM115

    def add(self, numbers: NDArray[Any], values: NDArray[Any]) -> None:
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            self._files[number].write(values[numbers == number].tobytes())

    def drain(self) -> Iterator[tuple[int, NDArray[Any]]]:
        for number in sorted(self._files):
            with self._files.pop(number) as file:
                file.seek(0)
                yield number, np.frombuffer(file.read(), self._dtype)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class IndexBuilder:
    """Builds the index's files. Call `add` for each item, `end_benchmark` after each benchmark, and then `finish`."""

    def __init__(self, words: int, min_words: int) -> None:
        self.ngrams = 0
        self._sizes = words, min(min_words, words)
        self._ids = io.BytesIO()
        self._id_offsets = [0]
        self._benchmark_ends: list[int] = []
        self._batch: list[tuple[Hashes, Hashes]] = []  # the anchors and keys of the latest items
        self._batch_start = 0
        self._anchors = _Buckets(np.dtype(np.uint64))  # by length
        self._entries = _Buckets(_ENTRY)  # by range of keys

    @property
    def _items(self) -> int:
        return len(self._id_offsets) - 1

    def add(self, item: str, text: bytes) -> bool:
        """Add an item's n-grams. Return False if the item has none that could be matched."""
        anchors, keys = kernels.ngrams_of(np.frombuffer(text, np.uint8), *folding(), kernels.POWERS, *self._sizes)
        if not len(keys):
            return False
        self._ids.write(item.encode())
        self._id_offsets.append(self._ids.tell())
        self._batch.append((anchors, keys))
        self.ngrams += len(keys)
        if self.ngrams - self._batch_start >= _BATCH:
            self._flush_batch()
        return True

    def end_benchmark(self) -> None:
        self._flush_batch()
        self._benchmark_ends.append(self._items)

    def finish(self) -> dict[str, bytes]:
        return {
            "ids": self._ids.getvalue(),
            "id_offsets": _as_bytes(self._id_offsets, "<i8"),
            "benchmark_ends": _as_bytes(self._benchmark_ends, "<i8"),
            **self._sieves(),
            **self._sorted_entries(),
        }

    def close(self) -> None:
        self._anchors.close()
        self._entries.close()

    def _flush_batch(self) -> None:
        if not self._batch:
            return
        anchors, keys = map(np.concatenate, zip(*self._batch, strict=True))
        items = np.arange(self._items - len(self._batch), self._items).repeat([len(own) for _, own in self._batch])
        self._anchors.add(kernels.anchor_lengths(keys), anchors)
        self._entries.add((keys >> _RANGE_SHIFT).astype(np.uint8), np.rec.fromarrays([keys, items], dtype=_ENTRY))
        self._batch, self._batch_start = [], self.ngrams

    def _sieves(self) -> dict[str, bytes]:
        """Build a Bloom filter for each anchor length. Short anchors are few, so their filters fit the CPU's cache."""
        sieves, rows = io.BytesIO(), []
        for length, anchors in self._anchors.drain():
            sieve, start = np.zeros(max(len(anchors) // 4, 1 << 10), np.uint64), sieves.tell() // 8
            kernels.add_to_sieve(sieve, anchors)
            sieves.write(_as_bytes(sieve, "<u8"))
            rows.append((length, start, start + len(sieve)))
        return {"sieves": sieves.getvalue(), "anchors": _as_bytes(rows, "<i8")}

    def _sorted_entries(self) -> dict[str, bytes]:
        all_keys, all_items = io.BytesIO(), io.BytesIO()
        for _, entries in self._entries.drain():
            order = entries["key"].argsort()
            keys, items = _without_repeats(entries["key"][order], entries["item"][order])
            all_keys.write(_as_bytes(keys, "<u8"))
            all_items.write(_as_bytes(items, "<u4"))
        return {"keys": all_keys.getvalue(), "items": all_items.getvalue()}


def _without_repeats(keys: Hashes, items: Numbers) -> tuple[Hashes, Numbers]:
    """Keep one entry for each key. The result doesn't depend on the order of equal keys, which varies by CPU."""
    starts = np.flatnonzero(np.insert(keys[1:] != keys[:-1], 0, True))
    first, last = np.minimum.reduceat(items, starts), np.maximum.reduceat(items, starts)
    return keys[starts], np.where(first == last, first, first | SHARED)


def _as_bytes(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()


def _mapped(path: str, dtype: str) -> NDArray[Any]:
    with pa.memory_map(path) as file:
        array = np.frombuffer(file.read_buffer(), dtype)
    array.flags.writeable = False
    return array


class Index:
    """Searches a stored index. The files are memory-mapped, so the processes of a machine share one copy."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._ngrams = kernels.Ngrams(
            keys=_mapped(paths["keys"], "<u8"),
            items=_mapped(paths["items"], "<u4"),
            sieves=_mapped(paths["sieves"], "<u8"),
            anchors=_mapped(paths["anchors"], "<i8").reshape(-1, 3),
        )
        self._ids = from_utf8(_mapped(paths["ids"], "u1"), _mapped(paths["id_offsets"], "<i8"))
        self._benchmark_ends = _mapped(paths["benchmark_ends"], "<i8")
        self._folding = folding()

    def search(self, texts: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
        """Return, for each text, the number of a benchmark that it quotes (or -1) and the item's id (or null)."""
        found = kernels.search(*utf8_of(texts), *self._folding, kernels.POWERS, self._ngrams)
        is_clean, items = found == kernels.NO_ITEM, found & ~SHARED
        benchmarks = np.where(is_clean, -1, self._benchmark_ends.searchsorted(items, side="right"))
        return benchmarks, self._ids.take(pa.array(items, mask=is_clean))
