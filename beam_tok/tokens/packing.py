"""Packing documents into rows: choosing the pieces, building the rows, and warning when masked documents are cut."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, pooled, starts_of
from beam_tok.block import Tokens
from beam_tok.config import PackConfig
from beam_tok.errors import counted, listed
from beam_tok.output.manifest import Manifest
from beam_tok.output.parquet import IGNORED_LABEL, LABELS_FIELD, MASK_FIELD

MIN_PIECE = 64  # tokens; `tight` leaves narrower gaps empty, to avoid tiny pieces


class Pieces(NamedTuple):
    """The pieces of documents that fill the rows, as parallel arrays in stored order.

    Rows are numbered from 0 without gaps.
    """

    row: Ints
    document: Ints
    offset: Ints
    length: Ints

    def take(self, selection: "np.ndarray | slice") -> "Pieces":
        return Pieces(*(column[selection] for column in self))


_Piece = tuple[int, int, int]  # document, offset, length
_Row = list[_Piece]


def lay_out(lengths: Ints, config: PackConfig) -> Pieces:
    """Assign documents of these lengths to rows, by the packing strategy. Every length must be at least 1."""
    if config.strategy == "none":
        documents = np.arange(len(lengths))
        return Pieces(documents, documents, np.zeros_like(documents), lengths)
    if config.strategy == "concat":
        return _concat(lengths, config.seq_len, drop_tail=config.tail == "drop")
    rows = _best_fit(lengths.tolist(), config.seq_len)
    if config.strategy == "tight":
        rows = _tighten(rows, (lengths > config.seq_len).tolist(), config.seq_len)
    flat = [(number, *piece) for number, row in enumerate(rows) for piece in row]
    return Pieces(*np.array(flat, np.int64).reshape(-1, 4).T)


def _concat(lengths: Ints, seq_len: int, *, drop_tail: bool) -> Pieces:
    starts = starts_of(lengths)
    end = starts[-1] // seq_len * seq_len if drop_tail else starts[-1]
    cuts = np.sort(np.concatenate([starts[starts < end], np.arange(0, end, seq_len)]), kind="stable")
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # np.union1d would hash them, which takes ten times as long
    documents = np.searchsorted(starts, cuts, side="right") - 1
    return Pieces(cuts // seq_len, documents, cuts - starts[documents], np.diff(cuts, append=end))


def _best_fit(lengths: list[int], seq_len: int) -> list[_Row]:
    """Give each document's full rows their own, and place the remainders by best-fit decreasing."""
    rows: list[_Row] = []
    remainders = []
    for document, length in enumerate(lengths):
        whole = length - length % seq_len
        rows += [[(document, offset, seq_len)] for offset in range(0, whole, seq_len)]
        if whole < length:
            remainders.append((document, whole, length - whole))
    gaps: list[int] = []  # the distinct sizes of the rows' gaps, sorted
    rows_with_gap: dict[int, list[_Row]] = defaultdict(list)
    for piece in sorted(remainders, key=lambda piece: -piece[2]):
        at = bisect.bisect_left(gaps, piece[2])
        if at == len(gaps):
            rows.append([])
            gap, row = seq_len, rows[-1]
        else:
            gap = gaps[at]
            row = rows_with_gap[gap].pop()
            if not rows_with_gap[gap]:
                del gaps[at]
        row.append(piece)
        if gap := gap - piece[2]:
            if not rows_with_gap[gap]:
                bisect.insort(gaps, gap)
            rows_with_gap[gap].append(row)
    # Keep the rows near the documents' order; otherwise every shard would start with its longest documents.
    return sorted(rows, key=lambda row: row[0])


def _tighten(rows: list[_Row], is_long: list[bool], seq_len: int) -> list[_Row]:
    """Remove rows that hold only pieces of long documents, emptiest first, by moving them into other rows' gaps."""
    used = [sum(piece[2] for piece in row) for row in rows]
    gaps = [seq_len - tokens if seq_len - tokens >= MIN_PIECE else 0 for tokens in used]
    movable = sorted((n for n, row in enumerate(rows) if all(is_long[p[0]] for p in row)), key=used.__getitem__)
    # Removing a row needs room for its tokens elsewhere, and its own gap is no longer available.
    count = int(np.searchsorted(np.cumsum([used[n] + gaps[n] for n in movable]), sum(gaps), side="right"))
    while count:
        gone = set(movable[:count])
        open_gaps = [(-gap, n) for n, gap in enumerate(gaps) if gap and n not in gone]
        added, left_over = _fill_gaps([piece for n in movable[:count] for piece in rows[n]], open_gaps)
        if not left_over:
            return [row + added[n] for n, row in enumerate(rows) if n not in gone]
        count = max(count - max(1, left_over // seq_len), 0)
    return rows


def _fill_gaps(pieces: list[_Piece], gaps: list[tuple[int, int]]) -> tuple[dict[int, _Row], int]:
    """Fill the widest gaps first. Return what each row gains, and how many tokens found no room."""
    heapq.heapify(gaps)
    added: dict[int, _Row] = defaultdict(list)
    left_over = 0
    for document, offset, length in sorted(pieces, key=lambda piece: -piece[2]):
        while length and gaps:
            negated, row = heapq.heappop(gaps)
            taken = min(length, -negated)
            if 0 < length - taken < MIN_PIECE <= length - MIN_PIECE:
                taken = length - MIN_PIECE
            added[row].append((document, offset, taken))
            offset, length = offset + taken, length - taken
            if -negated - taken >= MIN_PIECE:
                heapq.heappush(gaps, (negated + taken, row))
        left_over += length
    return added, left_over


def reorder_rows(pieces: Pieces, ranks: Ints) -> Pieces:
    """Put the rows in the order of their ranks."""
    rows = np.argsort(np.argsort(ranks, kind="stable"))[pieces.row]
    return pieces._replace(row=rows).take(np.argsort(rows, kind="stable"))


def trim_tail_without_loss(pieces: Pieces, tokens: Tokens) -> Pieces:
    """For `tail: drop`, drop more final rows until what remains of the last document has some loss."""
    end = len(pieces.row)
    while end:
        document, length = pieces.document[end - 1], pieces.offset[end - 1] + pieces.length[end - 1]
        if tokens.stretches(tokens.offsets[[document]], np.array([length])).is_learnable()[0]:
            break
        end = int(np.searchsorted(pieces.row, pieces.row[np.searchsorted(pieces.document, document)]))
    return pieces.take(slice(end))


def build_rows(tokens: Tokens, documents: pa.Table, pieces: Pieces, config: PackConfig, pad_id: int | None) -> pa.Table:
    """Build the table of packed rows. `documents` holds each document's `id`, `source` and kept columns."""
    # The last row is built separately. With `concat`, all other rows are then a view of the ids, with no copy.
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
    """Copy each piece to its place, and pad the rest. Pieces that stay adjacent are copied in one operation."""
    starts_run = np.ones(len(origins), bool)
    starts_run[1:] = (origins[1:] != (origins + lengths)[:-1]) | (targets[1:] != (targets + lengths)[:-1])
    firsts = np.flatnonzero(starts_run)
    dtype = bool if ids.dtype == bool else np.int32
    if len(firsts) == 1 and origins[0] == 0 and lengths.sum() == size:
        return ids[:size].astype(dtype, copy=False)  # a user's pipeline may give wider ids
    run_lengths = np.diff(starts_of(lengths)[np.append(firsts, len(lengths))])
    rows = pooled(size, dtype)
    filled = 0
    for origin, target, length in np.column_stack([origins[firsts], targets[firsts], run_lengths]).tolist():
        rows[filled:target] = pad_id
        filled = target + length
        rows[target:filled] = ids[origin : origin + length]
    rows[filled:] = pad_id
    return rows


_HARM = "so an answer may lie in another row than its prompt"
_BEST_FIT = "set pack.strategy: best_fit, with pack.tail: pad or keep"


def foreseen_cuts(pack: PackConfig, masked_sources: list[str]) -> Iterator[str]:
    """Warn at launch if `concat` will cut masked documents.

    The other strategies cut only documents longer than a row, and lengths are not known at launch.
    """
    if masked_sources and pack.strategy == "concat":
        yield (
            f"pack.strategy: concat cuts the masked documents of {listed(masked_sources)} wherever a row ends, "
            f"{_HARM}. To keep them whole, {_BEST_FIT}."
        )


def cut_warnings(manifest: Manifest) -> Iterator[str]:
    """Warn after a run about each source whose masked documents were cut by packing."""
    fitting = "raise pack.seq_len, or set tokenizer.overflow: drop with tokenizer.max_tokens at most pack.seq_len"
    for name, source in manifest.sources.items():
        if source.masked_documents_cut:
            yield (
                f'Packing cut {counted(source.masked_documents_cut, "masked document")} of source "{name}", {_HARM}. '
                f"To keep them whole, {_BEST_FIT if manifest.pack.strategy == 'concat' else fitting}."
            )
