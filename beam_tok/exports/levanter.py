"""Levanter's sharded cache: zarr arrays of ids and offsets for each part, and ledgers that list the parts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from beam_tok.blocks import Ints, Tokens, starts_of
from beam_tok.errors import import_extra
from beam_tok.exports.destination import Destination
from beam_tok.exports.origin import Origin, Part, lengths_of
from beam_tok.exports.record import FolderCounts

WRITE_BATCH_SIZE = 4096

_FIELD = "input_ids"
_LEDGER, _STATISTICS, _SUCCESS = "shard_ledger.json", ".stats.json", ".success"
_FILE_ITEMS, _CHUNK_ITEMS = 1 << 27, 1 << 18
_BLOSC = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1}}
_METADATA = {
    "shape": [1 << 54],
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [_FILE_ITEMS]}},
    "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [_CHUNK_ITEMS], "codecs": [_BLOSC]}}],
}

Parts = dict[str, Counter[str]]  # counts, by the part's path below a cache's root


class Levanter:
    def __init__(self, origin: Origin, destination: Destination, write_batch_size: int = WRITE_BATCH_SIZE) -> None:
        self._tensorstore = import_extra("tensorstore", feature="The levanter format", extra="levanter")
        self._origin, self._destination, self._batch_size = origin, destination, write_batch_size
        self.settings: dict[str, Any] = {"dtype": "int32"}

    def paths(self) -> list[str]:
        paths = set()
        for batch in self._origin.batches():
            most_items = sum(shard.tokens + shard.documents for shard in batch.shards)
            keys = ["zarr.json", *(f"c/{n}" for n in range(most_items // _FILE_ITEMS + 1))]
            own = [_LEDGER, _SUCCESS, *(f"{_FIELD}/{array}/{key}" for array in ("data", "offsets") for key in keys)]
            for part in batch.parts:
                paths |= {f"{part.path}/{name}" for name in own}
                paths |= {f"{root}/{name}" for root in _roots(part) for name in (_LEDGER, _STATISTICS)}
        return sorted(paths)

    def write(self) -> FolderCounts:
        by_folder: FolderCounts = defaultdict(Counter)
        caches: dict[str, Parts] = defaultdict(dict)
        for part, counts in self._origin.map_parts(self._write_part).items():
            by_folder[part.folder].update(counts)
            for root in _roots(part):
                caches[root][part.path.removeprefix(f"{root}/")] = counts
        for root, parts in caches.items():
            total = sum(parts.values(), Counter[str]())
            statistics = {"total_tokens": total["tokens"], "total_elements": total["sequences"]}
            self._destination.write(f"{root}/{_STATISTICS}", orjson.dumps(statistics))
            self._destination.write(f"{root}/{_LEDGER}", self._ledger(parts, "sharded"))
        return by_folder

    def _write_part(self, part: Part, documents: list[Tokens]) -> Counter[str]:
        offsets = starts_of(lengths_of(documents))
        counts = Counter(sequences=len(offsets) - 1, tokens=int(offsets[-1]))
        offsets[0] = counts["sequences"]  # the first document starts at 0 anyway, so the format keeps the count here
        self._write_array(f"{part.path}/{_FIELD}/data", "int32", self._batches(documents))
        self._write_array(f"{part.path}/{_FIELD}/offsets", "int64", [offsets])
        self._destination.write(f"{part.path}/{_LEDGER}", self._ledger({part.name: counts}, "consolidated"))
        self._destination.write(f"{part.path}/{_SUCCESS}", b"")
        return counts

    def _batches(self, documents: list[Tokens]) -> Iterator[Ints]:
        for tokens in documents:
            yield from np.split(tokens.ids, tokens.offsets[self._batch_size : -1 : self._batch_size])

    def _write_array(self, path: str, dtype: str, batches: Iterable[Ints]) -> None:
        """The array is built in memory, so that its files reach any store, and reach it whole."""
        spec = {
            "driver": "zarr3",
            "kvstore": "memory://",
            "metadata": {**_METADATA, "data_type": dtype},
            "context": {"data_copy_concurrency": {"limit": 1}},
        }
        array = self._tensorstore.open(spec, create=True).result()
        # Outside a transaction, each batch would write the whole file again.
        with self._tensorstore.Transaction() as transaction:
            staged, start = array.with_transaction(transaction), 0
            for batch in batches:
                staged[start : start + len(batch)] = batch
                start += len(batch)
        for key in array.kvstore.list().result():
            self._destination.write(f"{path}/{key.decode()}", array.kvstore[key])

    def _ledger(self, parts: Parts, layout: str) -> bytes:
        tokenizer = self._origin.tokenizer
        preprocessor = {
            "tokenizer": tokenizer.name,
            "vocab_size": tokenizer.vocab_size,
            "append_bos": tokenizer.bos_id is not None,
            "append_eos": tokenizer.eos_id is not None,
        }
        ledger = {
            "total_num_rows": sum(counts["sequences"] for counts in parts.values()),
            "shard_rows": {name: counts["sequences"] for name, counts in parts.items()},
            "is_finished": True,
            "finished_shards": list(parts),
            "field_counts": {_FIELD: sum(counts["tokens"] for counts in parts.values())},
            "field_counts_by_shard": {name: {_FIELD: counts["tokens"]} for name, counts in parts.items()},
            "layout": layout,
            "metadata": {"preprocessor_metadata": preprocessor},
        }
        return orjson.dumps(ledger)


def _roots(part: Part) -> tuple[str, str]:
    """A part belongs to two caches: that of its source, and that of its whole split."""
    return part.folder, part.folder.partition("/")[0]
