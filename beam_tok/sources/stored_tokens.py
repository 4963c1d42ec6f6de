"""Reading a finished output's tokens as a source, to pack, mix or shuffle them again."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_tok.arrays import runs_of
from beam_tok.block import COLUMN_TYPES, FIELD, LOSS, PLACE, ROW, SIZE, VALIDATION, Block, BlockKey, File, Tokens, Unit
from beam_tok.config import SourceConfig
from beam_tok.errors import ConfigError, InputError
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import StoredFile
from beam_tok.output.parquet import own_columns, unpack_documents
from beam_tok.output.reader import Output
from beam_tok.sources.builder import file_place
from beam_tok.sources.fields import Column, missing_field
from beam_tok.sources.reader import Reader
from beam_tok.tokens.encoder import stored_reference

STORED_FORMAT, SAVED_FORMAT = "shard", "saved documents"

Outputs = list[Output]

_TYPE_TESTS = {
    "int": pa.types.is_integer,
    "float": pa.types.is_floating,
    "bool": pa.types.is_boolean,
}


def _column_of(field: str, columns: Collection[str]) -> str | None:
    """Return the stored column that holds a field which a step reads, if there is one."""
    return next((name for name in (f"original_{field}", field) if name in (*columns, "id", "source")), None)


def stored_columns(outputs: Outputs) -> dict[str, set[pa.DataType]]:
    """Return the outputs' kept and added columns, each with the types of its values. Only footers are read."""
    columns: dict[str, set[pa.DataType]] = {}
    for output in outputs:
        for shard in output.manifest.shards[:1]:  # all of an output's shards have the same columns
            schema = output.schema_of(shard)
            for field in schema:
                if field.name not in own_columns(schema):
                    columns.setdefault(field.name, set()).add(getattr(field.type, "value_type", field.type))
    return columns


def stored_types(outputs: Outputs, source: SourceConfig, read: Mapping[str, str]) -> dict[str, set[str]]:
    """Return the types of each column that the source keeps. `read` maps its steps' fields to their settings."""
    if not (source.keep_columns or read):
        return {}
    columns, url = stored_columns(outputs), outputs[0].url
    if absent := [name for name in source.keep_columns if name not in columns]:
        raise ConfigError(f"{url} {missing_field(absent[0], 'keep_columns', columns)}")
    if absent := [field for field in read if not _column_of(field, columns)]:
        raise ConfigError(f"{url} {missing_field(absent[0], read[absent[0]], ['id', 'source', *columns])}")
    if nested := [name for name in source.keep_columns if any(map(pa.types.is_nested, columns[name]))]:
        others = json.dumps([name for name in source.keep_columns if name not in nested], ensure_ascii=False)
        raise ConfigError(
            f'The column "{nested[0]}" of {url} holds lists or structs, and only plain values can be carried over. '
            f'To leave it out, give source "{source.name}" the setting keep_columns: {others}.'
        )
    return {name: set(map(_type_name, columns[name])) for name in source.keep_columns}


def _type_name(kind: pa.DataType) -> str:
    return next((name for name, fits in _TYPE_TESTS.items() if fits(kind)), "string")


def _typed(labels: pa.Table, name: str | None, column: Column, file: File) -> pa.ChunkedArray:
    try:
        return labels[name].cast(COLUMN_TYPES[column.type])
    except (KeyError, TypeError, pa.ArrowException) as error:
        raise InputError(
            f'{file.path} has no column "{column.field}" of {column.type} values ({error}). '
            "Correct the condition or keep_columns, or give each output a source of its own."
        ) from None


def _output_of(file: File, reader: Reader) -> Output:
    return Output(Folder(file.path.removesuffix(f"/{file.name}"), reader.storage))


def _opened(file: File, reader: Reader) -> AbstractContextManager[pq.ParquetFile]:
    return _output_of(file, reader).open_whole(StoredFile(path=file.name, bytes=file.size, digest=file.version))


def saved_documents(unit: Unit, reader: Reader) -> Iterator[pa.Table]:
    """Yield each of a unit's files of saved documents, with the fields that the source's steps read."""
    for file in (span.file for span in unit.spans if span.file.format == SAVED_FORMAT):
        with _opened(file, reader) as opened:
            table = opened.read(use_threads=False)
        names = table.column_names
        table = table.set_column(names.index("source"), "source", pa.repeat(reader.source.name, len(table)))
        for column in (column for column in reader.columns if column.name.startswith(FIELD) and column.field):
            table = table.append_column(column.name, _typed(table, _column_of(str(column.field), names), column, file))
        yield table


def _no_documents(reader: Reader) -> pa.Table:
    """Return an empty table with the columns that `_documents` gives."""
    types = {"id": pa.large_string(), "input_ids": pa.large_list(pa.int32()), "source": pa.large_string()}
    types |= {column.name: COLUMN_TYPES[column.type] for column in reader.columns}
    return pa.schema(types | {PLACE: pa.uint64(), SIZE: pa.int64(), VALIDATION: pa.bool_()}).empty_table()


def _decoded(tokens: Tokens, output: Output) -> pa.Array:
    """Return the documents' texts, without BOS and EOS."""
    info = output.tokenizer
    tokenizer, first, last = stored_reference(output.folder, info), info.bos_id is not None, info.eos_id is not None
    texts = [tokenizer.decode(ids[first : len(ids) - last].tolist()) for ids in tokens.split()]
    return pa.array(texts, pa.large_string())


def _documents(file: File, reader: Reader, bytes_per_token: float, *, as_text: bool) -> pa.Table:
    with _opened(file, reader) as shard:
        own = own_columns(shard.schema_arrow)
        present = [name for name in shard.schema_arrow.names if name not in own]
        wanted = {
            c: _column_of(c.field, present) if c.name.startswith(FIELD) else c.field for c in reader.columns if c.field
        }
        kept = [name for name in present if name in wanted.values()]
        tokens, labels = unpack_documents(shard.read([*own, *kept], use_threads=False))
    count = len(labels)
    columns = {
        "id": labels["id"].cast(pa.large_string()),
        **({"text": _decoded(tokens, _output_of(file, reader))} if as_text else {"input_ids": tokens.to_arrow()}),
        "source": pa.repeat(pa.scalar(reader.source.name, pa.large_string()), count),
    }
    for column in reader.columns:
        # Where a source reads several outputs, some may lack a kept column.
        is_read = column.field in present or (column.field and column.name.startswith(FIELD))
        columns[column.name] = (
            _typed(labels, wanted[column], column, file) if is_read else pa.nulls(count, COLUMN_TYPES[column.type])
        )
    columns[PLACE] = np.arange(count, dtype=np.uint64) + np.uint64(file_place(reader.source.name, file))
    columns[SIZE] = np.ceil(tokens.lengths * bytes_per_token).astype(np.int64)  # the text itself is not stored
    columns[VALIDATION] = np.full(count, file.name.startswith("validation/"))
    table = pa.table(columns if tokens.loss is None or as_text else columns | {LOSS: tokens.masks_to_arrow()})
    return table.filter(pc.equal(labels["source"], reader.source.subset)) if reader.source.subset else table


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Join tables of documents. If only some have a loss mask, the others get loss on every id."""
    if any(LOSS in table.column_names for table in tables):
        tables = [table if LOSS in table.column_names else _with_loss_everywhere(table) for table in tables]
    return pa.concat_tables(tables)


def _with_loss_everywhere(table: pa.Table) -> pa.Table:
    return table.append_column(LOSS, Tokens.from_arrow(table["input_ids"].combine_chunks()).masks_to_arrow())


def _runs(table: pa.Table, reader: Reader) -> list[slice]:
    """Cut the documents into blocks, so that neither their text nor their columns exceed the block size."""
    sizes = table[SIZE].to_numpy()
    by_text = runs_of(sizes, reader.block_size)
    weights = reader.weights.of_rows(table.select(["id", *(column.name for column in reader.columns)]), sizes)
    return [
        slice(run.start + part.start, run.start + part.stop)
        for run in by_text
        for part in runs_of(weights[run], reader.block_size)
    ]


def stored_blocks(unit: Unit, reader: Reader, bytes_per_token: float, *, as_text: bool = False) -> Iterator[Block]:
    """Yield the blocks of a unit of shards. `bytes_per_token` estimates each document's size as text.

    With `as_text`, the blocks hold the decoded texts in place of the ids.
    """

    def block(table: pa.Table, part: int, *, last: bool) -> Block:
        numbered = table.combine_chunks().append_column(ROW, pa.array(np.arange(len(table))))
        made = Block(BlockKey(unit.source, unit.number, part), numbered, last=last)
        return made.counted(documents_read=len(table), bytes_read=made.values(SIZE).sum())

    wanted, part, files = reader.source.limit, 0, 0
    pending: list[pa.Table] = []
    for span in (span for span in unit.spans if span.file.format == STORED_FORMAT):
        documents = _documents(span.file, reader, bytes_per_token, as_text=as_text)[:wanted]
        table = _joined([*pending, documents])
        *full, rest = _runs(table, reader) or [slice(0)]
        for rows in full:
            yield block(table[rows], part, last=False)
            part += 1
        pending, files = [table[rest]], files + 1
        if wanted is not None and (wanted := wanted - len(documents)) == 0:
            break
    yield block(pending[0] if pending else _no_documents(reader), part, last=True).counted(files=files)
