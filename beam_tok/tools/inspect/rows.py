"""Looking up a row with its pieces, or a document by its id."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ids, Mask, starts_of
from beam_tok.errors import ConfigError
from beam_tok.output.folder import DOCUMENTS, DROPPED_DOCUMENTS
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.output.parquet import LABELS, LOSS_MASK, own_columns, unpack_documents, usage_columns
from beam_tok.tools.inspect.output import InspectedOutput


@dataclass(frozen=True)
class Piece:
    id: str
    source: str
    index: int  # of its document in the shard
    document: Ids  # the ids of the whole document
    loss: Mask | None  # of the whole document, if the output has a mask
    offset: int
    length: int
    next_row: int | None  # where the document continues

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

    def __init__(self, output: InspectedOutput, shard: Shard) -> None:
        shards = output.manifest.shards
        self.shard = shard
        self.first_row = sum(other.rows for other in shards[: shards.index(shard)] if other.split == shard.split)
        self.table = output.read(shard)
        if len(self.table) != shard.rows:
            raise output.damaged(shard, f"it has {len(self.table):,} rows, not {shard.rows:,}")
        with output.reading(shard):
            self._tokens, self.labels = unpack_documents(self.table)
        if not 0 <= self._tokens.ids.min() <= self._tokens.ids.max() < output.decoder.info.vocab_size:
            raise output.damaged(shard, "it has ids that the tokenizer doesn't have")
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
        """Return the row of each of a document's pieces, by the piece's offset, in order."""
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


def shards_of(output: InspectedOutput, split: str) -> list[Shard]:
    output.check_choice("split", split, output.manifest.splits)
    return output.shards_of(split)


def read_row(output: InspectedOutput, split: str, number: int) -> Row:
    """Return a row of a split. A negative number counts from the end."""
    shards = shards_of(output, split)
    starts = starts_of([shard.rows for shard in shards])
    count = int(starts[-1])
    if not -count <= number < count:
        raise ConfigError(f"There is no row {number} in the {split} split. Give a row from 0 to {count - 1}.")
    number %= count
    return OpenShard(output, shards[np.searchsorted(starts, number, side="right") - 1]).row(number)


_THREADS = 8  # mostly waiting, where the output is remote


@dataclass(frozen=True)
class Document:
    id: str
    source: str
    text: str
    file: str
    columns: dict[str, Any]  # those of `keep_columns`
    split: str | None = None  # None for saved text, which has no rows or ids either
    rows: list[int] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list)
    dropped: str | None = None  # the reason
    loss_mask: list[bool] | None = None
    controls: list[int] = field(default_factory=list)  # where in `input_ids` control tokens stand


def files_to_search(output: InspectedOutput, split: str | None) -> list[StoredFile]:
    """Return a split's shards. Without a split, return all shards (or else the saved documents), then the dropped."""
    if split:
        return [*shards_of(output, split)]
    return [*(output.manifest.shards or output.files_in(DOCUMENTS)), *output.files_in(DROPPED_DOCUMENTS)]


def find_documents(output: InspectedOutput, id: str, split: str | None = None) -> Iterator[Document]:
    """Yield every document with this id, from the files that `files_to_search` returns."""
    files = files_to_search(output, split)
    wanted = pa.array([id.encode(errors="replace").decode()])  # a command line may hold bytes that are no text
    with ThreadPoolExecutor(_THREADS) as pool:
        holds = list(pool.map(lambda stored: holds_any(output, stored, wanted), files))
    for stored in (stored for stored, is_there in zip(files, holds, strict=True) if is_there):
        yield from documents_in(output, stored, wanted)


def documents_in(output: InspectedOutput, stored: StoredFile, wanted: pa.Array) -> Iterator[Document]:
    """Yield a file's documents that have one of these ids."""
    return _in_shard(output, stored, wanted) if isinstance(stored, Shard) else _in_saved(output, stored, wanted)


def holds_any(output: InspectedOutput, stored: StoredFile, wanted: pa.Array) -> bool:
    if isinstance(stored, Shard):
        ids = pc.list_flatten(output.read_column(stored, "doc_ids"))
    else:
        ids = output.read_column(stored, "id")
    return bool(pc.any(pc.is_in(ids, wanted)).as_py())


def _in_shard(output: InspectedOutput, shard: Shard, wanted: pa.Array) -> Iterator[Document]:
    opened = OpenShard(output, shard)
    for index in np.flatnonzero(pc.is_in(opened.labels["id"], wanted)).tolist():
        (labels,), ids, loss = opened.labels.slice(index, 1).to_pylist(), opened.document(index), opened.loss(index)
        yield Document(
            id=labels.pop("id"),
            source=labels.pop("source"),
            text=output.decoder.text(ids),
            file=shard.path,
            columns=labels,
            split=shard.split,
            rows=list(opened.rows_of(index).values()),
            input_ids=ids.tolist(),
            loss_mask=None if loss is None else loss.tolist(),
            controls=output.decoder.control_places(ids),
        )


def _in_saved(output: InspectedOutput, stored: StoredFile, wanted: pa.Array) -> Iterator[Document]:
    table = output.read(stored)
    table = table.drop_columns(usage_columns(table.schema))
    for saved in table.filter(pc.is_in(table["id"], wanted)).to_pylist():
        reason = saved.pop("reason") if stored.path.startswith(f"{DROPPED_DOCUMENTS}/") else None
        yield Document(saved.pop("id"), saved.pop("source"), saved.pop("text"), stored.path, saved, dropped=reason)
