"""The Parquet form of shards and of saved documents."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_tok.blocks import Tokens, runs_of, starts_of
from beam_tok.errors import RunError
from beam_tok.shards.folder import Folder, digest_of
from beam_tok.shards.manifest import Shard, StoredFile
from beam_tok.storage.remote import StoreError

# Each column of a row is a list of these.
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
IGNORED_LABEL = -100  # what torch's cross entropy and transformers pass over
ROW_GROUP_TOKENS = 1 << 19  # what a reader decodes to reach one row
ROW_GROUP_TEXT = 8 << 20


def has_mask(schema: pa.Schema) -> bool:
    return LOSS_MASK in own_columns(schema)


def own_columns(schema: pa.Schema) -> tuple[str, ...]:
    """The columns that are not the user's. A kept column may be named like a mask's, but unlike ours it can be null."""
    return (*ROW_COLUMNS, *(field.name for field in schema if field.name in MASK_COLUMNS and not field.nullable))


def _for_storage(field: pa.Field) -> pa.Field:
    """32-bit offsets, which every reader takes. Our own columns can't be null, which makes writing faster."""
    nullable = field.nullable and field.name not in ROW_COLUMNS
    if pa.types.is_large_list(field.type):
        item = pa.string() if pa.types.is_large_string(field.type.value_type) else field.type.value_type
        return pa.field(field.name, pa.list_(pa.field("element", item, nullable)), nullable)
    return pa.field(field.name, pa.string() if pa.types.is_large_string(field.type) else field.type)


def _to_parquet(table: pa.Table, row_groups: list[slice]) -> memoryview:
    schema = pa.schema([_for_storage(field) for field in table.schema])
    sink = pa.BufferOutputStream()
    # Dictionaries and statistics make token columns larger, and slower to write.
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, schema, compression="zstd", compression_level=1, **options) as writer:
        for rows in row_groups:
            group = table[rows].combine_chunks()
            writer.write_table(group.cast(schema), row_group_size=len(group))
    return memoryview(sink.getvalue())


def shard_bytes(rows: pa.Table) -> memoryview:
    return _to_parquet(rows, runs_of(pc.list_value_length(rows["input_ids"]).to_numpy(), ROW_GROUP_TOKENS))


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


def damaged(folder: Folder, stored: StoredFile, problem: object) -> RunError:
    return RunError(f"{folder.url_of(stored.path)} is damaged: {problem}. Run the job again to mend it.")


@contextlib.contextmanager
def reading(folder: Folder, stored: StoredFile) -> Iterator[None]:
    """Turn what Arrow raises on a damaged file into an error that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise RunError(f"{folder.url_of(stored.path)} is missing. Run the job again to mend it.") from None
    except (StoreError, PermissionError) as error:
        raise RunError(f"Can't read {folder.url_of(stored.path)}: {error}. Check your access to it.") from None
    except (OSError, pa.ArrowException) as error:
        raise damaged(folder, stored, error) from None


def read_shard(folder: Folder, stored: StoredFile, columns: list[str] | None = None) -> pa.Table:
    file = open_shard(folder, stored)
    with reading(folder, stored):
        return file.read(columns, use_threads=False)


def open_shard(folder: Folder, stored: StoredFile) -> pq.ParquetFile:
    """Fetch a whole shard, and see that it matches its digest."""
    with reading(folder, stored):
        content = folder.storage.read(folder.url_of(stored.path))
        if digest_of(content) != stored.digest:
            raise damaged(folder, stored, "its content differs from the manifest's digest")
        return open_parquet(pa.BufferReader(content))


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
    """Put a whole shard's documents together again, in the order of `doc_indices`."""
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


def _is_list(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_list(column.type) or pa.types.is_large_list(column.type))
