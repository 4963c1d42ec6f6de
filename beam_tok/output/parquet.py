"""The Parquet form of shards and saved documents: writing it, unpacking it, and fetching columns in few requests."""

import io
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_tok.arrays import Ints, runs_of, starts_of
from beam_tok.block import Tokens
from beam_tok.output.folder import digest_of
from beam_tok.output.id_pages import ZSTD_LEVEL, with_ids
from beam_tok.output.manifest import Shard
from beam_tok.storage.remote import Range, ranges_of

# Each of a row's columns is a list, with items of this type.
ITEM_TYPES = {
    "input_ids": pa.int32(),
    "seq_lengths": pa.int32(),
    "doc_ids": pa.string(),
    "sources": pa.string(),
    "doc_indices": pa.int32(),
    "doc_offsets": pa.int64(),
}
ROW_COLUMNS = tuple(ITEM_TYPES)
OUR_COLUMNS = ("id", "text", "source", "reason", *ROW_COLUMNS)  # no kept field may take these names
LOSS_MASK = "loss_mask"
MASK_FIELD = pa.field(LOSS_MASK, pa.large_list(pa.bool_()), nullable=False)
LABELS = "labels"
LABELS_FIELD = pa.field(LABELS, pa.large_list(pa.int32()), nullable=False)
MASK_COLUMNS = (LOSS_MASK, LABELS)  # what a masked output has beside ROW_COLUMNS
IGNORED_LABEL = -100  # torch's cross entropy and transformers ignore this label
ROW_GROUP_TOKENS = 1 << 19  # what a reader decodes to reach one row
ROW_GROUP_TEXT = 8 << 20
# The columns that say how the shards use each saved document. Earlier releases wrote none of them.
USAGE_TYPES = {"split": pa.string(), "tokens": pa.int64(), "times_written": pa.int64()}
_USAGE_MARK = {b"beam_tok": b"usage"}  # a field's metadata, which tells these from a user's columns of the same names


def has_mask(schema: pa.Schema) -> bool:
    return LOSS_MASK in own_columns(schema)


def own_columns(schema: pa.Schema) -> tuple[str, ...]:
    """Return the columns that are not the user's. A kept column may have a mask's name, but only it is nullable."""
    return (*ROW_COLUMNS, *(field.name for field in schema if field.name in MASK_COLUMNS and not field.nullable))


def usage_name(name: str, taken: Collection[str]) -> str:
    """Return the name of a usage column beside these others. A user's column keeps its name, as it does in shards."""
    return usage_name(f"output_{name}", taken) if name in map(str.lower, taken) else name


def with_usage(documents: pa.Table, usage: dict[str, pa.Array]) -> pa.Table:
    for name, type in USAGE_TYPES.items():
        field = pa.field(usage_name(name, documents.column_names), type, metadata=_USAGE_MARK)
        documents = documents.append_column(field, usage[name].cast(type))
    return documents


def usage_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the usage columns in a table of saved documents."""
    return [field.name for field in schema if field.metadata == _USAGE_MARK]


def _for_storage(field: pa.Field) -> pa.Field:
    """Return a field with 32-bit offsets, which every reader takes. Ours aren't nullable, which is faster to write."""
    nullable = field.nullable and field.name not in ROW_COLUMNS
    if pa.types.is_large_list(field.type):
        item = pa.string() if pa.types.is_large_string(field.type.value_type) else field.type.value_type
        return pa.field(field.name, pa.list_(pa.field("element", item, nullable)), nullable)
    type = pa.string() if pa.types.is_large_string(field.type) else field.type
    return pa.field(field.name, type, metadata=_USAGE_MARK if field.metadata == _USAGE_MARK else None)


def _to_parquet(table: pa.Table, row_groups: list[slice]) -> pa.Buffer:
    schema = pa.schema([_for_storage(field) for field in table.schema])
    sink = pa.BufferOutputStream()
    # Dictionaries and statistics are slow to write, and `with_ids` can move only columns that have no dictionary.
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, schema, compression="zstd", compression_level=ZSTD_LEVEL, **options) as writer:
        for rows in row_groups:
            group = table[rows].combine_chunks()
            writer.write_table(group.cast(schema), row_group_size=len(group))
    return sink.getvalue()


def _fits_id_pages(column: pa.ChunkedArray) -> bool:
    """Return whether a column is as packing makes it. A user's pipeline may change its type, or empty a row."""
    if column.type not in (pa.large_list(pa.int32()), pa.large_list(pa.bool_())):
        return False
    has_nulls = column.null_count or any(chunk.values.null_count for chunk in column.chunks)
    return not has_nulls and bool(pc.list_value_length(column).to_numpy().all())


def shard_bytes(rows: pa.Table) -> memoryview:
    groups = runs_of(pc.list_value_length(rows["input_ids"]).to_numpy(), ROW_GROUP_TOKENS)
    own = own_columns(rows.schema)
    names = [name for name in ("input_ids", *MASK_COLUMNS) if name in own and _fits_id_pages(rows[name])]
    empty = Tokens(np.empty(0, np.int32), np.zeros(len(rows) + 1, np.int64)).to_arrow()
    columns = [empty.cast(field.type) if field.name in names else rows[field.name] for field in rows.schema]
    others = pa.table(columns, rows.schema)
    tables = (rows.select(names)[group].combine_chunks() for group in groups)
    ids = ({name: Tokens.from_arrow(table[name].chunk(0)) for name in names} for table in tables)
    return memoryview(with_ids(_to_parquet(others, groups), ids))


def documents_bytes(documents: pa.Table) -> bytes:
    sizes = pc.fill_null(pc.binary_length(documents["text"]), 0).to_numpy()
    return bytes(_to_parquet(documents, runs_of(sizes, ROW_GROUP_TEXT)))


def describe_shard(path: str, split: str, rows: pa.Table, content: memoryview) -> Shard:
    tokens = pc.sum(pc.list_flatten(rows["seq_lengths"])).as_py()
    return Shard(
        path=path,
        bytes=len(content),
        digest=digest_of(content),
        split=split,
        rows=len(rows),
        tokens=tokens,
        padding=pc.sum(pc.list_value_length(rows["input_ids"])).as_py() - tokens,
        documents=pc.max(pc.list_flatten(rows["doc_indices"])).as_py() + 1,
        sources=sorted(pc.unique(pc.list_flatten(rows["sources"])).to_pylist()),
        tokens_with_loss=pc.sum(pc.list_flatten(rows[LOSS_MASK])).as_py() if has_mask(rows.schema) else None,
    )


def open_parquet(
    stream: IO[bytes] | pa.NativeFile,
    footer: pq.FileMetaData | None = None,
    dictionaries: Iterable[int] | None = None,
    buffer: int = 1 << 20,
) -> pq.ParquetFile:
    """Open a file so that reading holds a page at a time, not a whole row group."""
    options = {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
    return pq.ParquetFile(stream, metadata=footer, read_dictionary=dictionaries, **options)


class Documents(NamedTuple):
    tokens: Tokens
    labels: pa.Table  # for each document: `id`, `source` and the kept columns


def unpack_documents(rows: pa.Table) -> Documents:
    """Join a whole shard's pieces into documents, in the order of `doc_indices`."""
    flat = {name: pc.list_flatten(rows[name]).combine_chunks() for name in rows.column_names if _is_list(rows[name])}
    lengths, documents = flat["seq_lengths"].to_numpy(), flat["doc_indices"].to_numpy()
    row_of_piece = pc.list_parent_indices(rows["seq_lengths"].combine_chunks()).to_numpy()
    piece_starts = starts_of(lengths)
    first_piece = starts_of(pc.list_value_length(rows["seq_lengths"]).to_numpy())
    row_starts = starts_of(pc.list_value_length(rows["input_ids"]).to_numpy())
    starts = row_starts[row_of_piece] + piece_starts[:-1] - piece_starts[first_piece[row_of_piece]]

    order = np.lexsort((flat["doc_offsets"].to_numpy(), documents))
    loss = np.asarray(flat[LOSS_MASK], bool) if has_mask(rows.schema) else None
    pieces = Tokens(np.asarray(flat["input_ids"]), row_starts, loss).stretches(starts[order], lengths[order])
    firsts = np.flatnonzero(np.diff(documents[order], prepend=-1))
    tokens = pieces._replace(offsets=pieces.offsets[np.append(firsts, len(order))])

    own = own_columns(rows.schema)
    kept = {name: values for name, values in flat.items() if name not in own and len(values) == len(lengths)}
    return Documents(tokens, pa.table({"id": flat["doc_ids"], "source": flat["sources"], **kept}).take(order[firsts]))


def rows_holding(sources: pa.ChunkedArray, source: str) -> Ints:
    """Return the numbers of the rows that have a piece of a source, from a shard's column `sources`."""
    lists = sources.combine_chunks()
    return np.asarray(pc.unique(pc.list_parent_indices(lists).filter(pc.equal(lists.flatten(), source))))


def _is_list(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_list(column.type) or pa.types.is_large_list(column.type))


_PADDING = 100  # Arrow reads this much more in files of an old writer, which misstated its chunks' sizes
_GROWTH = 4


class _Read(Exception):
    """Raised when Arrow has accepted a row group's metadata, and begins to read."""


class _NoContent(io.BytesIO):
    """Stands in for a file, so that Arrow checks its metadata without a request for its content."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def tell(self) -> int:
        return self._size  # Arrow asks only for the file's size

    def read(self, *_: Any) -> bytes:
        raise _Read


class _Chunks:
    """Finds the byte ranges of the wanted columns in each row group."""

    def __init__(self, metadata: pq.FileMetaData, size: int, columns: list[str]) -> None:
        self._metadata, self._columns = metadata, columns
        self._trial = open_parquet(_NoContent(size), metadata)
        paths = (metadata.schema.column(leaf).path + "." for leaf in range(metadata.num_columns))
        self._leaves = [leaf for leaf, path in enumerate(paths) if path.startswith(tuple(f"{c}." for c in columns))]

    def of(self, group: int) -> list[Range]:
        if not self._is_intact(group):  # then reading the group says what is wrong
            return []
        chunks = map(self._metadata.row_group(group).column, self._leaves)
        return [(_start_of(chunk), _start_of(chunk) + chunk.total_compressed_size + _PADDING) for chunk in chunks]

    def _is_intact(self, group: int) -> bool:
        """Check a group by starting to read it, since asking Arrow for damaged metadata aborts the process."""
        try:
            next(self._trial.iter_batches(1, [group], self._columns, use_threads=False), None)
        except _Read:
            return True
        except (OSError, pa.ArrowException):
            pass
        return False


def _start_of(chunk: pq.ColumnChunkMetaData) -> int:
    """Return the offset of a chunk's first page. Some writers give 0 for a page that isn't there."""
    return int(min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0))


def fetching(
    stream: IO[bytes], metadata: pq.FileMetaData, groups: Iterable[int], columns: list[str], *, may_stop: bool = False
) -> Iterator[tuple[int, pq.ParquetFile]]:
    """Yield each row group with a file to read it from, once its columns have been fetched.

    If the caller `may_stop` early, requests start with one group and grow.
    """
    file, remote = open_parquet(stream, metadata), ranges_of(stream)
    if remote is None:
        yield from ((group, file) for group in groups)
        return
    chunks = _Chunks(metadata, stream.seek(0, io.SEEK_END), columns)
    for run in _runs(((group, chunks.of(group)) for group in groups), remote.piece, may_stop):
        ranges = [chunk for own in run.values() for chunk in own]
        if _size(ranges) <= remote.piece:
            remote.hold(ranges)
            yield from ((group, file) for group in run)
        else:  # one large group, whose columns are read side by side
            remote.hold([])
            yield min(run), open_parquet(stream, metadata, buffer=max(remote.piece // len(ranges), 1 << 20))


def _runs(groups: Iterable[tuple[int, list[Range]]], most: int, grows: bool) -> Iterator[dict[int, list[Range]]]:
    """Join consecutive groups into requests of up to `most` bytes. With `grows`, the first requests are smaller."""
    run: dict[int, list[Range]] = {}
    size, room = 0, 0 if grows else most
    for group, ranges in groups:
        if run and size + _size(ranges) > room:
            yield run
            room = min(max(room, size) * _GROWTH, most)
            run, size = {}, 0
        run[group] = ranges
        size += _size(ranges)
    if run:
        yield run


def _size(ranges: list[Range]) -> int:
    return sum(end - start for start, end in ranges)
