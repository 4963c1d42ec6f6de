"""A row, with the place of each of its pieces in its document."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from beam_tok.blocks import Ids, Mask, starts_of
from beam_tok.errors import ConfigError, listed
from beam_tok.inspection.output import Output
from beam_tok.shards.manifest import Shard
from beam_tok.shards.parquet import LABELS, LOSS_MASK, damaged, own_columns, read_shard, reading, unpack_documents


@dataclass(frozen=True)
class Piece:
    id: str
    source: str
    index: int  # of its document in the shard
    document: Ids  # all of it
    loss: Mask | None  # of all of it, if the output has a mask
    offset: int
    length: int
    next_row: int | None  # where the document goes on

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def with_loss(self) -> int | None:
        return None if self.loss is None else int(self.loss[self.offset : self.end].sum())


@dataclass(frozen=True)
class Row:
    split: str
    number: int  # in its split
    shard: str
    input_ids: list[int]
    pieces: list[Piece]
    loss_mask: list[bool] | None
    labels: list[int] | None

    @property
    def padding(self) -> int:
        return len(self.input_ids) - sum(piece.length for piece in self.pieces)


class OpenShard:
    """A shard in memory. Its rows are numbered as in their split."""

    def __init__(self, output: Output, shard: Shard) -> None:
        shards = output.manifest.shards
        self.shard = shard
        self.first_row = sum(other.rows for other in shards[: shards.index(shard)] if other.split == shard.split)
        self.table = read_shard(output.folder, shard)
        if len(self.table) != shard.rows:
            raise damaged(output.folder, shard, f"it has {len(self.table):,} rows, not {shard.rows:,}")
        with reading(output.folder, shard):
            self._tokens, self.labels = unpack_documents(self.table)
        if not 0 <= self._tokens.ids.min() <= self._tokens.ids.max() < output.decoder.info.vocab_size:
            raise damaged(output.folder, shard, "it has ids that the tokenizer doesn't have")
        rows = pc.list_parent_indices(self.table["doc_indices"].combine_chunks()).to_numpy() + self.first_row
        documents, offsets = (pc.list_flatten(self.table[name]).to_numpy() for name in ("doc_indices", "doc_offsets"))
        order = np.lexsort((offsets, documents))
        self._rows, self._offsets, self._first_pieces = rows[order], offsets[order], starts_of(np.bincount(documents))

    def document(self, index: int) -> Ids:
        return self._tokens.ids[self._tokens.offsets[index] : self._tokens.offsets[index + 1]].copy()

    def loss(self, index: int) -> Mask | None:
        mask = self._tokens.mask_of(index)
        return None if mask is None else mask.copy()

    def rows_of(self, index: int) -> dict[int, int]:
        """The row of each of a document's pieces, by the piece's offset, in order."""
        own = slice(*self._first_pieces[index : index + 2])
        return dict(zip(self._offsets[own].tolist(), self._rows[own].tolist(), strict=True))

    def row(self, number: int) -> Row:
        (row,) = self.table.slice(number - self.first_row, 1).to_pylist()
        columns = (row[name] for name in ("doc_ids", "sources", "doc_indices", "doc_offsets", "seq_lengths"))
        pieces = [
            Piece(id, source, n, self.document(n), self.loss(n), offset, length, self.rows_of(n).get(offset + length))
            for id, source, n, offset, length in zip(*columns, strict=True)
        ]
        mask, labels = (row[name] if name in own_columns(self.table.schema) else None for name in (LOSS_MASK, LABELS))
        return Row(self.shard.split, number, self.shard.path, row["input_ids"], pieces, mask, labels)


def shards_of(output: Output, split: str) -> list[Shard]:
    shards = [shard for shard in output.manifest.shards if shard.split == split]
    if not shards:
        raise ConfigError(f'{output.folder.url} has no split "{split}". It has: {listed(output.manifest.splits)}.')
    return shards


def read_row(output: Output, split: str, number: int) -> Row:
    """A negative number counts from the end."""
    shards = shards_of(output, split)
    starts = starts_of([shard.rows for shard in shards])
    count = int(starts[-1])
    if not -count <= number < count:
        raise ConfigError(f"There is no row {number} in the {split} split. Give a row from 0 to {count - 1}.")
    number %= count
    return OpenShard(output, shards[np.searchsorted(starts, number, side="right") - 1]).row(number)
