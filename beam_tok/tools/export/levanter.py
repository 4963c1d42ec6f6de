"""Exporting Levanter's sharded cache: zarr arrays of ids and offsets for each part, and ledgers that list the parts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import orjson

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Tokens
from beam_tok.errors import import_extra
from beam_tok.tools.export.destination import Files
from beam_tok.tools.export.origin import Batch, Origin, Part, PartCounts, Piece, lengths_of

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
    memory = 0
    separates = False  # a part is made from a run of shards, however little they hold of its source

    def __init__(self, origin: Origin, write_batch_size: int = WRITE_BATCH_SIZE) -> None:
        self._tensorstore = import_extra("tensorstore", feature="The levanter format", extra="levanter")
        self._origin, self._batch_size = origin, write_batch_size
        self.settings: dict[str, Any] = {"dtype": "int32"}
        self._fields = [_IDS]
        if origin.manifest.has_loss_mask:
            self.settings["loss_mask"] = True
            self._fields.append(_MASK)

    def check(self, url: str) -> None:
        if self._origin.manifest.has_loss_mask:
            logger.warning(
                f"Give this cache to Levanter with `format: {CHAT_FORMAT}`. "
                "Its default format, text, ignores the loss mask and trains on every token."
            )

    def tasks(self, pieces: Sequence[Piece]) -> list[Batch]:
        return self._origin.batches()

    def paths_of(self, task: Batch) -> list[str]:
        most_items = sum(shard.tokens + shard.documents for shard in task.shards)
        keys = ["zarr.json", *(f"c/{n}" for n in range(most_items // _FILE_ITEMS + 1))]
        arrays = [f"{field}/{array}" for field in self._fields for array in ("data", "offsets")]
        own = [_LEDGER, _SUCCESS, *(f"{array}/{key}" for array in arrays for key in keys)]
        return [f"{part.path}/{name}" for part in task.parts for name in own]

    def last_paths(self) -> list[str]:
        roots = {root for batch in self._origin.batches() for part in batch.parts for root in _roots(part)}
        return [f"{root}/{name}" for root in roots for name in (_LEDGER, _STATISTICS)]

    def write(self, task: Batch, files: Files) -> PartCounts:
        shards = [self._origin.documents(shard) for shard in task.shards]
        return {
            part: self._write_part(part, [own[part.folder] for own in shards if part.folder in own], files)
            for part in task.parts
        }

    def finish(self, parts: PartCounts, files: Files) -> None:
        """Write the ledgers. They list the parts in the order of the tasks."""
        caches: dict[str, Parts] = defaultdict(dict)
        for part, counts in parts.items():
            for root in _roots(part):
                caches[root][part.path.removeprefix(f"{root}/")] = counts
        for root, own in caches.items():
            total = sum(own.values(), Counter[str]())
            statistics = {"total_tokens": total["tokens"], "total_elements": total["sequences"]}
            files.write(f"{root}/{_STATISTICS}", orjson.dumps(statistics))
            files.write(f"{root}/{_LEDGER}", self._ledger(own, "sharded"))

    def _write_part(self, part: Part, documents: list[Tokens], files: Files) -> Counter[str]:
        offsets = starts_of(lengths_of(documents))
        counts = Counter(sequences=len(offsets) - 1, tokens=int(offsets[-1]))
        offsets[0] = counts["sequences"]  # the first document starts at 0 anyway, so the format keeps the count here
        for field in self._fields:
            self._write_array(f"{part.path}/{field}/data", "int32", self._batches(documents, field), files)
            self._write_array(f"{part.path}/{field}/offsets", "int64", [offsets], files)
        files.write(f"{part.path}/{_LEDGER}", self._ledger({part.name: counts}, "consolidated"))
        files.write(f"{part.path}/{_SUCCESS}", b"")
        return counts

    def _batches(self, documents: list[Tokens], field: str) -> Iterator[Ints]:
        for tokens in documents:
            values = tokens.ids if field == _IDS else cast(Mask, tokens.loss).astype(np.int32)
            yield from np.split(values, tokens.offsets[self._batch_size : -1 : self._batch_size])

    def _write_array(self, path: str, dtype: str, batches: Iterable[Ints], files: Files) -> None:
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
            files.write(f"{path}/{key.decode()}", array.kvstore[key])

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
