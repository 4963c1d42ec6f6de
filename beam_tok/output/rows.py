"""Reading an output's rows for a trainer.

Rows are fetched, decoded and cached in spans. A span is a run of a shard's rows, of about one row group. Spans follow
from the manifest, so opening an output reads no footer. A row's arrays follow from its pieces and its loss mask, and
never from an id's value.
"""

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Tokens
from beam_tok.output.manifest import Shard
from beam_tok.output.parquet import IGNORED_LABEL, ITEM_TYPES, LOSS_MASK, ROW_GROUP_TOKENS, fetching, rows_holding
from beam_tok.output.reader import Output
from beam_tok.storage import is_local, protocol_of
from beam_tok.storage.remote import REQUESTS_AT_ONCE, in_background

_READ_AHEAD = 1 << 16  # Arrow asks for whole column chunks; more would only fetch rows that nobody wants
_REMOTE_PIECE = 16 << 20  # more than a span takes, so that it comes in one request


@dataclass(frozen=True)
class RowSpan:
    """The decoded rows of one span."""

    tokens: Tokens  # row by row, padding included
    first_pieces: Ints  # of each row, followed by the number of pieces
    pieces: dict[str, NDArray[Any]]  # columns with a value for each piece

    @classmethod
    def from_arrow(cls, rows: pa.Table, masked: bool) -> "RowSpan":
        (batch,) = rows.combine_chunks().to_batches()
        names = [name for name in rows.column_names if name not in ("input_ids", *[LOSS_MASK] * masked)]
        return cls(
            Tokens.from_arrow(batch["input_ids"], batch[LOSS_MASK] if masked else None),
            Tokens.from_arrow(batch["seq_lengths"]).offsets,
            {name: np.asarray(batch[name].flatten()) for name in names},
        )

    def ids(self, row: int) -> Ints:
        ids, offsets, _ = self.tokens
        return ids[offsets.item(row) : offsets.item(row + 1)]

    def of_pieces(self, column: str, row: int) -> NDArray[Any]:
        return self.pieces[column][self.first_pieces.item(row) : self.first_pieces.item(row + 1)]

    def keeping(self, wanted: Mask, pad_id: int | None) -> "RowSpan":
        """Return only the wanted pieces, in their rows. With a `pad_id`, the rows keep their length."""
        lengths, row_lengths = self.pieces["seq_lengths"], self.tokens.lengths
        firsts = self.first_pieces[:-1]
        pieces_kept = np.add.reduceat(wanted, firsts, dtype=np.int64)
        tokens_kept = np.add.reduceat(lengths * wanted, firsts)[pieces_kept > 0]
        is_token = _leading(np.add.reduceat(lengths, firsts), row_lengths)
        row_lengths = tokens_kept if pad_id is None else row_lengths[pieces_kept > 0]
        is_wanted, places = wanted.repeat(lengths), _leading(tokens_kept, row_lengths)

        def moved(values: NDArray[Any], padding: int) -> NDArray[Any]:
            rows = np.full(len(places), padding, values.dtype)
            rows[places] = values[is_token][is_wanted]
            return rows

        ids, _, loss = self.tokens
        tokens = Tokens(moved(ids, pad_id or 0), starts_of(row_lengths), None if loss is None else moved(loss, False))
        pieces = {name: values[wanted] for name, values in self.pieces.items()}
        return RowSpan(tokens, starts_of(pieces_kept[pieces_kept > 0]), pieces)


def _leading(counts: Ints, row_lengths: Ints) -> Mask:
    """Mark the first `counts` places of each row."""
    return np.tile([True, False], len(counts)).repeat(np.column_stack([counts, row_lengths - counts]).ravel())


def _has_its_type(column: pa.Field) -> bool:
    return pa.types.is_list(column.type) and ITEM_TYPES.get(column.name) in (None, column.type.value_type)


def _mask_fits(rows: pa.Table) -> bool:
    lengths, wanted = (pc.list_value_length(rows[name]) for name in (LOSS_MASK, "input_ids"))
    return bool(pa.types.is_boolean(rows[LOSS_MASK].type.value_type) and lengths.equals(wanted))


def _rows_in_span(shard: Shard) -> int:
    """Return the number of rows in a shard's spans. Where rows are equally long, a span is exactly a row group."""
    return max(1, ROW_GROUP_TOKENS * shard.rows // (shard.tokens + shard.padding))


class Spans:
    """The spans of some shards, numbered in order. No file stays open, so it can be forked and pickled."""

    def __init__(self, output: Output, shards: Sequence[Shard], source: str | None, pad_id: int | None) -> None:
        """`pad_id` fills the room that other sources leave in a row; None leaves such a row short."""
        self.output, self.shards, self.source, self._pad_id = output, shards, source, pad_id
        # Checking now spares a training run from meeting a lost shard after hours. A web server gives no listing.
        if protocol_of(output.url) != "https":
            output.check_sizes(shards)
        sizes = list((output.folder.each if source else map)(self._sizes_in, shards))
        self._first_spans = starts_of([len(each) for each in sizes])
        self.sizes: Ints = np.concatenate([np.empty(0, np.int64), *sizes])  # rows in each span

    def read(self, number: int, columns: Sequence[str], masked: bool) -> RowSpan:
        """Read a span's `input_ids`, `seq_lengths` and `columns`. With `masked`, read its loss mask too."""
        index = int(np.searchsorted(self._first_spans, number, side="right")) - 1
        shard = self.shards[index]
        step = _rows_in_span(shard)
        start = (number - int(self._first_spans[index])) * step
        names = ["input_ids", "seq_lengths", *columns, *(["sources"] if self._is_mixed(shard) else [])]
        rows = self._read(shard, start, min(start + step, shard.rows), [*dict.fromkeys(names), *[LOSS_MASK] * masked])
        if masked and not _mask_fits(rows):
            raise self.output.damaged(shard, f"its {LOSS_MASK} doesn't fit its ids")
        span = RowSpan.from_arrow(rows, masked)
        return span.keeping(span.pieces["sources"] == self.source, self._pad_id) if self._is_mixed(shard) else span

    def _is_mixed(self, shard: Shard) -> bool:
        return self.source is not None and len(shard.sources) > 1

    def _sizes_in(self, shard: Shard) -> Ints:
        step = _rows_in_span(shard)
        if self.source is None or not self._is_mixed(shard):
            return np.minimum(step, shard.rows - np.arange(0, shard.rows, step))
        rows = rows_holding(self._read(shard, 0, shard.rows, ["sources"])["sources"], self.source)
        return np.bincount(rows // step, minlength=-(-shard.rows // step))

    def _read(self, shard: Shard, start: int, end: int, columns: list[str]) -> pa.Table:
        read_ahead = _READ_AHEAD if is_local(self.output.url) else _REMOTE_PIECE
        with self.output.open_ranges(shard, read_ahead) as (file, stream):
            bounds = starts_of([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
            if bounds[-1] != shard.rows:
                raise self.output.damaged(shard, f"it has {bounds[-1]:,} rows and the manifest lists {shard.rows:,}")
            first, last = (np.searchsorted(bounds, [start, end - 1], side="right") - 1).tolist()
            groups = fetching(stream, file.metadata, range(first, last + 1), columns)
            rows = pa.concat_tables(own.read_row_group(group, columns, use_threads=False) for group, own in groups)
        # Checksums cover the pages' content, but not their headers or the footer.
        if rows.column_names != columns or len(rows) != bounds[last + 1] - bounds[first]:
            raise self.output.damaged(shard, "a column or some rows are missing")
        if not all(map(_has_its_type, rows.schema)):
            raise self.output.damaged(shard, "a column has another type")
        return rows.slice(start - bounds[first], end - start)


Row = dict[str, NDArray[Any]]
Bounds = list[int]  # where each piece starts, followed by where the padding does


def _attention_mask(ids: Ints, bounds: Bounds) -> Ints:
    mask = np.zeros(len(ids), np.int64)
    mask[: bounds[-1]] = 1
    return mask


def _position_ids(ids: Ints, bounds: Bounds) -> Ints:
    positions = np.arange(len(ids), dtype=np.int64)
    for start, end in pairwise(bounds[1:]):
        positions[start:end] -= start
    positions[bounds[-1] :] = 0
    return positions


def _segment_ids(ids: Ints, bounds: Bounds) -> Ints:
    segments = np.zeros(len(ids), np.int64)
    for number, (start, end) in enumerate(pairwise(bounds), 1):
        segments[start:end] = number
    return segments


def _labels(ids: Ints, bounds: Bounds) -> Ints:
    labels = ids.copy()
    labels[bounds[:-1]] = IGNORED_LABEL
    labels[bounds[-1] :] = IGNORED_LABEL
    return labels


def _masked(row: Row, mask: Mask | None, gives_mask: bool) -> Row:
    if mask is None:
        return row
    if "labels" in row:
        row["labels"][~mask] = IGNORED_LABEL
    return row | {LOSS_MASK: mask.copy()} if gives_mask else row


DERIVED: dict[str, Callable[[Ints, Bounds], Ints]] = {
    "attention_mask": _attention_mask,
    "position_ids": _position_ids,
    "segment_ids": _segment_ids,
    "labels": _labels,
}


@dataclass(frozen=True)
class Fields:
    """Makes the arrays that the trainer asked for."""

    derived: tuple[str, ...]  # keys of DERIVED
    stored: tuple[str, ...]  # columns with a value for each piece
    shift: bool
    is_masked: bool = False  # whether the output has a loss mask
    gives_mask: bool = False  # whether a row holds that mask

    @property
    def needs_mask(self) -> bool:
        return self.gives_mask or (self.is_masked and "labels" in self.derived)

    def document(self, tokens: Tokens, number: int) -> Row:
        """Return a whole document's arrays. A document is never shifted, so with `shift` it gets no labels."""
        ids = tokens.ids[tokens.offsets[number] : tokens.offsets[number + 1]].astype(np.int64)
        labels = {"labels": _labels(ids, [0, len(ids)])} if "labels" in self.derived and not self.shift else {}
        return _masked({"input_ids": ids, **labels}, tokens.mask_of(number), gives_mask=True)

    def row(self, span: RowSpan, number: int) -> Row:
        """Return a row's arrays. Each is a copy, so the caller may change it."""
        ids = span.ids(number).astype(np.int64)  # torch's losses take no narrower type
        row: Row = {"input_ids": ids}
        if self.derived:
            bounds = list(accumulate(span.of_pieces("seq_lengths", number).tolist(), initial=0))
            row |= {name: DERIVED[name](ids, bounds) for name in self.derived}
        row = _masked(row, span.tokens.mask_of(number), self.gives_mask)
        if self.shift:
            row = {name: values[1:] if name in ("labels", LOSS_MASK) else values[:-1] for name, values in row.items()}
        for name in self.stored:
            row[name] = span.of_pieces(name, number).copy()
        if self.shift and "seq_lengths" in row and row["seq_lengths"].sum() == len(ids):
            row["seq_lengths"][-1] -= 1
        return row


IN_ORDER = 8  # spans that are fetched ahead when spans are read in order


class SpanPrefetcher:
    """Prefetches the spans of a remote output, at most `REQUESTS_AT_ONCE` at a time.

    If fetching a span fails, the error is raised only when that span is read.
    """

    def __init__(self, read: Callable[[int], RowSpan], spans: int) -> None:
        self._read, self._spans = read, spans
        self._reset()

    def _reset(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._coming: dict[int, Future[RowSpan]] = {}
        self._later: dict[int, None] = {}
        self._still_kept: weakref.WeakValueDictionary[int, RowSpan] = weakref.WeakValueDictionary()  # still cached
        self._knows_order, self._next_in_order = False, -1

    def expect(self, spans: Iterable[int]) -> None:
        """Prefetch these spans, which will be read in about this order, and forget any others."""
        with self._own_lock():
            self._knows_order = True
            self._expect(spans)
            self._fetch_more()

    def __call__(self, span: int) -> RowSpan:
        with self._own_lock():
            self._later.pop(span, None)
            wanted = self._coming.pop(span, None) or in_background(self._read, span)
            if span == self._next_in_order and not self._knows_order:
                self._expect(range(span + 1, min(span + 1 + IN_ORDER, self._spans)))
            self._next_in_order = span + 1
            self._fetch_more()
        rows = self._still_kept[span] = wanted.result()
        return rows

    def _fetch_more(self) -> None:
        while self._later and len(self._coming) < REQUESTS_AT_ONCE:
            del self._later[first := next(iter(self._later))]
            self._coming[first] = in_background(self._read, first)

    def _expect(self, spans: Iterable[int]) -> None:
        self._later = {span: None for span in spans if span not in self._still_kept}
        self._coming = {span: own for span, own in self._coming.items() if self._later.pop(span, False) is None}

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():  # a loader's forked worker has none of the threads
            self._reset()
        return self._lock


class RowReader:
    """Returns rows by their span, and keeps the latest `spans_kept` spans decoded."""

    def __init__(self, spans: Spans, fields: Fields, spans_kept: int) -> None:
        self._fields = fields
        self._arguments = (spans, fields, spans_kept)
        read = functools.partial(spans.read, columns=fields.stored, masked=fields.needs_mask)
        self._ahead = None if is_local(spans.output.url) else SpanPrefetcher(read, len(spans.sizes))
        self._span = functools.lru_cache(spans_kept)(self._ahead or read)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the decoded spans, so that a loader's worker starts quickly."""
        return RowReader, self._arguments

    def expect(self, spans: Callable[[], list[int]]) -> None:
        if self._ahead:
            self._ahead.expect(spans())

    def row(self, span: int, number: int) -> Row:
        return self._fields.row(self._span(span), number)


def checked_index(index: SupportsIndex, rows: int) -> int:
    """Return the row's number from the start. A negative index counts from the end."""
    number = operator.index(index)
    if not -rows <= number < rows:
        raise IndexError(f"There is no row {number:,}: there are {rows:,} rows.")
    return number % rows
