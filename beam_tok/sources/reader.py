"""Turning a unit's records into blocks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import xxhash

from beam_tok.blocks import Block, BlockKey, File, Span, Unit
from beam_tok.config import SourceConfig
from beam_tok.sources.batches import Documents, documents_of
from beam_tok.sources.builder import BlockBuilder, Document
from beam_tok.sources.content import FULL_OF_NULS, HEAD_SIZE, is_binary
from beam_tok.sources.fetching import fetched
from beam_tok.sources.fields import Column, column_value, id_of, lookup, text_fields
from beam_tok.sources.formats.base import BadRecord, Batch, NoDocument, Record, Request
from beam_tok.sources.formats.registry import FORMATS
from beam_tok.sources.notices import warn_once
from beam_tok.sources.partitions import folder_fields, with_folder_fields
from beam_tok.sources.placed import bad_record_error, open_records
from beam_tok.sources.readings import LoggingStorage, ReadLog
from beam_tok.sources.records import (
    Placed,
    check_head,
    check_unchanged,
    open_file,
    read_records,
    stored_path,
)
from beam_tok.sources.texts import TextMaker, plain_field, text_maker
from beam_tok.sources.weights import Weights
from beam_tok.storage import Storage, is_local

FED = "fed"  # the format of records that come from a pipeline, not from a file
_SLACK = 1 << 20  # for the record that ends a block
_ONE_READ = 1 << 16


@dataclass(frozen=True)
class Reader:
    """How one source is read."""

    source: SourceConfig
    storage: Storage
    columns: tuple[Column, ...]
    block_size: int
    max_record_size: int
    skips_bad_records: bool
    piece_size: int | None = None  # see Weights
    removes_nuls: bool = False  # a later step does
    log: ReadLog | None = None  # of the bytes that `records` reads from local files

    @property
    def weights(self) -> Weights:
        return Weights(self.piece_size)

    def text_maker(self) -> TextMaker:
        return text_maker(self.source)

    def request(self, span: Span, warn: Callable[[str], None] | None = None) -> Request:
        text = text_fields(self.source)
        others = [self.source.id_field or "id", *(column.field for column in self.columns if column.field)]
        required = text if len(self.source.text_field) == 1 else {}  # of a list of text fields, one is enough
        warn = warn or functools.partial(warn_once, self.source)
        return Request(span, self.source, self.max_record_size, (*text, *others), required, warn)

    def folder_fields(self, file: File) -> dict[str, Any]:
        """A folder gives only what the config names, so it never becomes an id, or the whole text, by chance."""
        if "=" not in file.path:
            return {}
        text = list(text_fields(self.source))
        fields = [*text, self.source.id_field, *(column.field for column in self.columns)]
        return folder_fields(file.path, (field for field in fields if field and [field] != text))

    def records_in(self, stream: IO[bytes], request: Request) -> Iterator[Record]:
        if not (given := self.folder_fields(request.span.file)):
            return read_records(stream, request)
        required = {field: setting for field, setting in request.required.items() if field not in given}
        return with_folder_fields(read_records(stream, replace(request, required=required)), given, request)

    def records(self, unit: Unit) -> Iterator[Placed | tuple[File, Batch]]:
        ahead = 0 if self.source.limit else self.block_size
        for number, (span, given) in enumerate(fetched(unit, self.storage, ahead)):
            storage = LoggingStorage(log=self.log, span=number) if self.log and is_local(span.file.path) else given
            check_unchanged(span.file, storage)
            yield from self._of_span(self.request(span), storage)
            if span.file.size > _ONE_READ:  # it may have been replaced between two reads
                check_unchanged(span.file, storage)

    def _of_span(self, request: Request, storage: Storage) -> Iterator[Placed | tuple[File, Batch]]:
        file = request.span.file
        read_batches = None if file.members or self.folder_fields(file) else FORMATS[file.format].read_batches
        if read_batches is None or self.source.limit or not plain_field(self.source):
            with open_records(request, storage, self.records_in) as opened:
                yield from opened.records
            return
        with open_file(file, self.source, storage) as (stream, _):
            check_head(stream, request)
            for item in read_batches(stream, request):
                yield (file, *item) if isinstance(item, tuple) else (file, item)
                del item

    def blocks(self, unit: Unit) -> Iterator[Block]:
        with contextlib.closing(self.records(unit)) as records:  # type: ignore[type-var]
            yield from self.blocks_of(_limited(records, limit) if (limit := self.source.limit) else records, unit)

    def blocks_of(self, records: Iterable[Placed | tuple[File, Batch]], unit: Unit) -> Iterator[Block]:
        """A block ends with the record that fills `block_size`, with text or with columns. An empty unit gives one."""
        room = min(self.block_size, unit.size) + _SLACK

        def start(part: int) -> BlockBuilder:
            key = BlockKey(unit.source, unit.number, part)
            return BlockBuilder(key, self.columns, self.weights, self.block_size, room)

        builder = start(0)
        file, text_of = None, self.text_maker()
        document: Document | BadRecord

        def unless_added_whole(items: Iterable[Placed | tuple[File, Batch]]) -> Iterator[Placed]:
            for item in items:
                if len(item) == 3:
                    yield item
                elif not builder.add_all(item[0], self._documents(item[1])):
                    yield from ((item[0], *record) for record in item[1].records())
                del item

        for file, position, record in unless_added_whole(records):
            try:
                document = self._document(record, file, text_of)
            except BadRecord as bad:
                if not (self.skips_bad_records or isinstance(bad, NoDocument)):
                    raise bad_record_error(bad, file, position, self.source, self.storage) from None
                document = bad.with_traceback(None)  # in a cycle, its frames would keep the block in memory
            size = 0 if isinstance(document, BadRecord) else len(document[0])
            if builder.records and (builder.is_full or size >= self.block_size):
                yield builder.finish(last=False)
                builder = start(builder.key.part + 1)
            builder.add(file, position, document)
            del record, document  # a huge one must not stay in memory while its block is tokenized
        started = [span.file.path for span in unit.spans if span.start == 0]
        last = stored_path(file) if file else ""
        reached = started.index(last) + 1 if self.source.limit and last in started else len(started)
        yield builder.finish(last=True).counted(files=reached)

    def binary_text(self, text: bytes, file: File) -> BadRecord | None:
        if file.format == "text":  # the header of a binary file may be all that shows
            return BadRecord("binary_text", FULL_OF_NULS) if is_binary(text[:HEAD_SIZE]) or is_binary(text) else None
        problem = "holds text that is full of NUL characters, as misread UTF-16 or binary data is. Write it again."
        return BadRecord("binary_text", problem) if is_binary(text) and not self.removes_nuls else None

    def _documents(self, batch: Batch) -> Documents | None:
        return documents_of(batch, self.source.text_field[0], self.source.id_field or "id", self.columns)

    def _document(self, record: Mapping[str, Any] | BadRecord, file: File, text_of: TextMaker) -> Document:
        if isinstance(record, BadRecord):
            raise record
        try:
            text = text_of(record).encode()
        except UnicodeEncodeError:
            raise BadRecord("invalid_utf8", "holds a lone surrogate, which is no character. Remove it.") from None
        if 0 in text and (bad := self.binary_text(text, file)):
            raise bad
        values = [column_value(lookup(record, c.field), c) if c.field else None for c in self.columns]
        return text, id_of(record, self.source) or xxhash.xxh3_128_hexdigest(text), values


def _limited(records: Iterable[Any], limit: int) -> Iterator[Placed]:
    """Records that hold no document don't count."""
    count = 0
    for placed in records:
        count += not isinstance(placed[2], NoDocument)
        yield placed
        del placed  # a huge one must not stay in memory while the next is read
        if count == limit:
            return
