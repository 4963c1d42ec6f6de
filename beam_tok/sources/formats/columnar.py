"""What Parquet and Arrow share: picking columns, and turning batches into records."""

from collections.abc import Iterator

import pyarrow as pa

from beam_tok.sources.fields import match_top_level, missing_field
from beam_tok.sources.formats.base import BadFile, BadRecord, MissingField, Record, Request

_ROWS_AT_ONCE = 1024


def wanted_columns(schema: pa.Schema, request: Request) -> list[str]:
    found = {field: match_top_level(field, tuple(schema.names)) for field in request.wanted}
    for field, setting in request.required.items():
        if found[field] is None:
            raise MissingField(missing_field(field, setting, schema.names))
    if not any(found[field] for field in request.source.text_field):
        raise MissingField(missing_field(request.source.text_field[0], "text_field", schema.names))
    columns = list(dict.fromkeys(filter(None, found.values())))
    if twice := [name for name in columns if schema.names.count(name) > 1]:
        raise BadFile(f'has two columns named "{twice[0]}". Rename one.')
    return columns


def records_of(batch: pa.RecordBatch, first_row: int, request: Request) -> Iterator[Record]:
    step = 1 if batch.nbytes > request.max_record_size else _ROWS_AT_ONCE
    for start in range(0, len(batch), step):
        rows = batch.slice(start, step)
        if len(rows) == 1:
            yield first_row + start, _one_record(rows, request)
            continue
        try:
            records = rows.to_pylist()
        except (ValueError, OverflowError):
            records = [_one_record(rows.slice(row, 1), request) for row in range(len(rows))]
        yield from enumerate(records, first_row + start)


def _one_record(row: pa.RecordBatch, request: Request) -> dict[str, object] | BadRecord:
    if row.nbytes > request.max_record_size and _plain(row).nbytes > request.max_record_size:
        return request.too_large()
    try:
        return dict(row.to_pylist()[0])
    except UnicodeDecodeError:
        return BadRecord("invalid_utf8", "holds text that is not valid UTF-8. Write the file again.")
    except (ValueError, OverflowError) as error:
        return BadRecord("wrong_type", f"holds a value that can't be read ({error}). Write the file again.")


def _plain(row: pa.RecordBatch) -> pa.RecordBatch:
    """A row of a dictionary column carries the whole dictionary, which is not its own size."""
    columns = [column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in row.columns]
    return pa.record_batch(columns, names=row.schema.names)
