"""Exporting Levanter's sharded cache: zarr arrays of ids and offsets for each part, and ledgers that list the parts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import orjson

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Tokens
from beam_tok.errors import import_extra
from beam_tok.tools.export.destination import Destination, FolderCounts
from beam_tok.tools.export.origin import Origin, Part, lengths_of

logger = logging.getLogger(__name__)

WRITE_BATCH_SIZE = 4096
# Levanter demands a template with these marks, although it renders nothing for a finished cache.
CHAT_FORMAT = '{type: chat, chat_template: "{% generation %}{% endgeneration %}"}'

_IDS, _MASK = "input_ids", "assistant_masks"  # as its chat format names them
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
        self._fields = [_IDS]
        if origin.manifest.has_loss_mask:
            self.settings["loss_mask"] = True
            self._fields.append(_MASK)
            logger.warning(
                f"Give this cache to Levanter with `format: {CHAT_FORMAT}`. "
                "Its default format, text, ignores the loss mask and trains on every token."
            )

    def paths(self) -> list[str]:
        paths = set()
        for batch in self._origin.batches():
            most_items = sum(shard.tokens + shard.documents for shard in batch.shards)
            keys = ["zarr.json", *(f"c/{n}" for n in range(most_items // _FILE_ITEMS + 1))]
            arrays = [f"{field}/{array}" for field in self._fields for array in ("data", "offsets")]
            own = [_LEDGER, _SUCCESS, *(f"{array}/{key}" for array in arrays for key in keys)]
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
        for field in self._fields:
            self._write_array(f"{part.path}/{field}/data", "int32", self._batches(documents, field))
            self._write_array(f"{part.path}/{field}/offsets", "int64", [offsets])
        self._destination.write(f"{part.path}/{_LEDGER}", self._ledger({part.name: counts}, "consolidated"))
        self._destination.write(f"{part.path}/{_SUCCESS}", b"")
        return counts

    def _batches(self, documents: list[Tokens], field: str) -> Iterator[Ints]:
        for tokens in documents:
            values = tokens.ids if field == _IDS else cast(Mask, tokens.loss).astype(np.int32)
            yield from np.split(values, tokens.offsets[self._batch_size : -1 : self._batch_size])

    def _write_array(self, path: str, dtype: str, batches: Iterable[Ints]) -> None:
        """Build a zarr array in memory and then write its files, so that any store works and no file is partial."""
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
            "field_counts": dict.fromkeys(self._fields, sum(counts["tokens"] for counts in parts.values())),
            "field_counts_by_shard": {name: dict.fromkeys(self._fields, own["tokens"]) for name, own in parts.items()},
            "layout": layout,
            "metadata": {"preprocessor_metadata": preprocessor},
        }
        return orjson.dumps(ledger)


def _roots(part: Part) -> tuple[str, str]:
    """Return the two caches that a part belongs to: that of its source, and that of its whole split."""
    return part.folder, part.folder.partition("/")[0]
