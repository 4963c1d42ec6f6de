"""Building a shard's rows from the pieces that a strategy chose."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.blocks import Ints, Tokens, pooled, starts_of
from beam_tok.config import PackConfig
from beam_tok.packing.strategies import Pieces
from beam_tok.shards.parquet import IGNORED_LABEL, LABELS_FIELD, MASK_FIELD


def reorder_rows(pieces: Pieces, ranks: Ints) -> Pieces:
    """Put the rows in the order of their ranks."""
    rows = np.argsort(np.argsort(ranks, kind="stable"))[pieces.row]
    return pieces._replace(row=rows).take(np.argsort(rows, kind="stable"))


def without_lossless_end(pieces: Pieces, tokens: Tokens) -> Pieces:
    """For `tail: drop`: drop further rows, until the document that the last one cuts keeps some loss."""
    end = len(pieces.row)
    while end:
        document, length = pieces.document[end - 1], pieces.offset[end - 1] + pieces.length[end - 1]
        if tokens.stretches(tokens.offsets[[document]], np.array([length])).teaches()[0]:
            break
        end = int(np.searchsorted(pieces.row, pieces.row[np.searchsorted(pieces.document, document)]))
    return pieces.take(slice(end))


def build_rows(tokens: Tokens, documents: pa.Table, pieces: Pieces, config: PackConfig, pad_id: int | None) -> pa.Table:
    """`documents` has each document's `id`, `source` and kept columns."""
    # With `concat`, all rows but the last are then a view of the ids as they are.
    last = int(np.searchsorted(pieces.row, pieces.row[-1])) if len(pieces.row) else 0
    parts = [pieces.take(slice(last)), pieces.take(slice(last, None))] if last else [pieces]
    return pa.concat_tables(_rows(tokens, documents, part, config, pad_id) for part in parts)


def _rows(tokens: Tokens, documents: pa.Table, pieces: Pieces, config: PackConfig, pad_id: int | None) -> pa.Table:
    pieces = pieces._replace(row=pieces.row - pieces.row[:1])
    first_pieces = starts_of(np.bincount(pieces.row))
    packed_starts = starts_of(pieces.length)
    row_starts = np.arange(len(first_pieces)) * config.seq_len if config.pads else packed_starts[first_pieces]
    targets = row_starts[pieces.row] + packed_starts[:-1] - packed_starts[first_pieces[pieces.row]]
    origins = tokens.offsets[pieces.document] + pieces.offset

    def by_row(values: pa.Array) -> pa.Array:
        return pa.LargeListArray.from_arrays(pa.array(first_pieces), values)

    of_piece = documents.take(pieces.document).combine_chunks()
    columns = {name: of_piece[name].combine_chunks() for name in documents.column_names}
    ids = _gather(tokens.ids, origins, targets, pieces.length, int(row_starts[-1]), pad_id or 0)
    rows = pa.table(
        {
            "input_ids": Tokens(ids, row_starts).to_arrow(),
            "seq_lengths": by_row(pa.array(pieces.length, pa.int32())),
            "doc_ids": by_row(columns.pop("id")),
            "sources": by_row(columns.pop("source")),
            "doc_indices": by_row(pa.array(pieces.document, pa.int32())),
            "doc_offsets": by_row(pa.array(pieces.offset, pa.int64())),
            **{name: by_row(values) for name, values in columns.items()},
        }
    )
    if tokens.loss is None:
        return rows
    loss = _gather(tokens.loss, origins, targets, pieces.length, len(ids), False)
    rows = rows.add_column(1, MASK_FIELD, Tokens(ids, row_starts, loss).masks_to_arrow())
    return rows.add_column(2, LABELS_FIELD, Tokens(np.where(loss, ids, np.int32(IGNORED_LABEL)), row_starts).to_arrow())


def _gather(ids: NDArray[Any], origins: Ints, targets: Ints, lengths: Ints, size: int, pad_id: int) -> NDArray[Any]:
    """Copy each piece to its place, and pad the rest. Pieces that move together are copied together."""
    starts_run = np.ones(len(origins), bool)
    starts_run[1:] = (origins[1:] != (origins + lengths)[:-1]) | (targets[1:] != (targets + lengths)[:-1])
    firsts = np.flatnonzero(starts_run)
    if len(firsts) == 1 and origins[0] == 0 and lengths.sum() == size:
        return ids[:size]
    run_lengths = np.diff(starts_of(lengths)[np.append(firsts, len(lengths))])
    rows = pooled(size, bool if ids.dtype == bool else np.int32)
    filled = 0
    for origin, target, length in np.column_stack([origins[firsts], targets[firsts], run_lengths]).tolist():
        rows[filled:target] = pad_id
        filled = target + length
        rows[target:filled] = ids[origin : origin + length]
    rows[filled:] = pad_id
    return rows
