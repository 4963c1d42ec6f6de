"""Reading a unit's records, from files or archive members, into blocks."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import xxhash

from beam_tok.block import Block, BlockKey, File, Span, Unit
from beam_tok.config import SourceConfig
from beam_tok.sources.advice import as_text_advice, with_advice
from beam_tok.sources.archives.members import Walk, read_archive
from beam_tok.sources.builder import BlockBuilder, Document, Documents, Weights, documents_of
from beam_tok.sources.fields import (
    Column,
    TextMaker,
    column_value,
    folder_fields,
    id_of,
    lookup,
    plain_field,
    text_fields,
    text_maker,
    with_folder_fields,
)
from beam_tok.sources.fingerprints import LoggingStorage, ReadLog
from beam_tok.sources.formats.base import BadLayout, BadRecord, Batch, NoDocument, Record, Request, line_number
from beam_tok.sources.formats.registry import FORMATS, WEB_FORMATS, has_lines
from beam_tok.sources.prefetch import prefetch_spans
from beam_tok.sources.records import (
    FileError,
    LocatedRecord,
    Read,
    binary_text,
    check_head,
    check_unchanged,
    is_binary_file,
    open_file,
    read_records,
    stored_path,
)
from beam_tok.storage import Storage, absolute, is_local
from beam_tok.storage.secrets import redact_urls

logger = logging.getLogger(__name__)


# Warnings about a source's files. The launcher and every pass may find the same problem, so repeats are dropped.

ABOUT = "about_source"  # the attribute of a log record that holds its source's key
_MOST_WARNINGS = 5  # for each source, in each process

Key = tuple[str, ...]
_logged: dict[Key, set[str]] = defaultdict(set)


def _key(source: SourceConfig) -> Key:
    return tuple(redact_urls(name or "") for name in (source.name, source.dataset, *source.path))


def restart_warnings(source: SourceConfig, messages: list[str]) -> None:
    """Forget the source's earlier warnings, and log these. One process may launch several runs."""
    _logged[_key(source)].clear()
    for message in messages:
        warn_once(source, message)


def warn_once(source: SourceConfig, message: str) -> None:
    """Log a warning about a source, unless this process has logged it or several others already."""
    warn_once_about(_key(source), message)


def warn_once_about(key: Key, message: str) -> None:
    given, message = _logged[key], redact_urls(message)
    if message not in given and len(given) < _MOST_WARNINGS:
        given.add(message)
        logger.warning(message, extra={ABOUT: key})


class Opened(NamedTuple):
    """An open file with its records."""

    records: Iterator[LocatedRecord]
    stream: IO[bytes]
    stored: IO[bytes]  # the file's bytes as they are stored, before decompression and decoding


@contextlib.contextmanager
def open_records(request: Request, storage: Storage, read: Read) -> Iterator[Opened]:
    """Open a span's file and yield its records. `read` is called on the file, or on each data member of an archive."""
    file, source = request.span.file, request.source
    is_alone = len(source.path) == 1 and source.path[0].endswith(file.name) and absolute(source.path[0]) == file.path
    if file.members or not is_alone:  # a source's only file is never skipped as binary, since an error helps more
        read = functools.partial(_unless_binary, read)
    with open_file(file, source, storage) as (stream, stored):
        if file.members:
            with contextlib.closing(read_archive(stream, stored, file.members, request, read)) as records:
                yield Opened(records, stream, stored)
        else:
            yield Opened(((file, position, record) for position, record in read(stream, request)), stream, stored)


def _unless_binary(read: Read, stream: IO[bytes], request: Request) -> Iterator[Record]:
    return iter([(0, NoDocument("binary_file"))]) if is_binary_file(stream, request) else read(stream, request)


def bad_record_error(bad: BadRecord, file: File, position: int, source: SourceConfig, storage: Storage) -> FileError:
    """Return the error for a bad record, which names its file and its line or row."""
    item = "record" if file.format in WEB_FORMATS else "row"
    place = f"line {_line_at(position, file, source, storage)}" if has_lines(file) else f"{item} {position + 1}"
    skipping = "" if isinstance(bad, BadLayout) else " To skip such records, set on_bad_record: skip."
    return FileError(f"{file.path} {place} {bad.problem}{as_text_advice(file, source)}{skipping}", stored_path(file))


def _line_at(position: int, file: File, source: SourceConfig, storage: Storage) -> int:
    """Return the number of the line at a byte offset, by reading the file again."""
    archive = file.within.archive if file.within else file
    with open_file(archive, source, storage) as (stream, stored):
        if not archive.members:
            return line_number(stream, position)
        for member in Walk(archive, archive.members, source, stored).members(stream):
            if member.file.within == file.within:
                with member.open() as content:
                    return line_number(content, position)
    raise FileError(f"{archive.path} changed while it was read. Run the same command again.", archive.path)


FED = "fed"  # the format of records that come from a pipeline, not from a file
_SLACK = 1 << 20  # extra room in a block's buffer for its last record
_ONE_READ = 1 << 16


@dataclass(frozen=True)
class Reader:
    """Reads the units of one source into blocks."""

    source: SourceConfig
    storage: Storage
    columns: tuple[Column, ...]
    block_size: int
    max_record_size: int
    skips_bad_records: bool
    piece_size: int | None = None  # see Weights
    removes_nuls: bool = False  # a later step removes NUL characters, so they are no fault
    log: ReadLog | None = None  # logs the bytes that `records` reads from local files

    @property
    def weights(self) -> Weights:
        return Weights(self.piece_size)

    def text_maker(self) -> TextMaker:
        return text_maker(self.source)

    def request(self, span: Span, warn: Callable[[str], None] | None = None) -> Request:
        """Return what a format needs to know in order to read the span."""
        text = text_fields(self.source)
        others = [self.source.id_field or "id", *(column.field for column in self.columns if column.field)]
        required = text if len(self.source.text_field) == 1 else {}  # a record needs only one of several text fields
        warn = warn or functools.partial(warn_once, self.source)
        return Request(span, self.source, self.max_record_size, (*text, *others), required, warn)

    def folder_fields(self, file: File) -> dict[str, Any]:
        """Return the values that the file's partition folders give for the fields that the config names.

        A folder never gives the default id or a document's whole text, since its key could match those by chance.
        """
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

    def records(self, unit: Unit) -> Iterator[LocatedRecord | tuple[File, Batch]]:
        """Yield a unit's records, in batches where the format and the settings allow it."""
        ahead = 0 if self.source.limit else self.block_size
        for number, (span, given) in enumerate(prefetch_spans(unit, self.storage, ahead)):
            storage = LoggingStorage(log=self.log, span=number) if self.log and is_local(span.file.path) else given
            check_unchanged(span.file, storage)
            yield from self._span_records(self.request(span), storage)
            if span.file.size > _ONE_READ:  # it may have been replaced between two reads
                check_unchanged(span.file, storage)

    def _span_records(self, request: Request, storage: Storage) -> Iterator[LocatedRecord | tuple[File, Batch]]:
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

    def blocks_of(self, records: Iterable[LocatedRecord | tuple[File, Batch]], unit: Unit) -> Iterator[Block]:
        """Yield the blocks that these records make. An empty unit gives one empty block.

        A block ends with the record that brings its text or its columns to `block_size`. A document of that size starts
        a new block.
        """
        room = min(self.block_size, unit.size) + _SLACK

        def start(number: int) -> BlockBuilder:
            key = BlockKey(unit.source, unit.number, number)
            return BlockBuilder(key, self.columns, self.weights, self.block_size, room)

        builder = start(0)
        file, text_of = None, self.text_maker()
        document: Document | BadRecord

        def single_records(items: Iterable[LocatedRecord | tuple[File, Batch]]) -> Iterator[LocatedRecord]:
            for item in items:
                if len(item) == 3:
                    yield item
                elif not builder.add_all(item[0], self._documents(item[1])):
                    yield from ((item[0], *record) for record in item[1].records())
                del item

        for file, position, record in single_records(records):
            try:
                document = self._document(record, file, text_of)
            except BadRecord as bad:
                # The traceback's frames would keep the block in memory, through a reference cycle.
                document = with_advice(bad.with_traceback(None), record, file, self.source)
                if not (self.skips_bad_records or isinstance(bad, NoDocument)):
                    raise bad_record_error(document, file, position, self.source, self.storage) from None
            size = 0 if isinstance(document, BadRecord) else len(document[0])
            if builder.records and (builder.is_full or size >= self.block_size):
                yield builder.finish(last=False)
                builder = start(builder.key.part + 1)
            builder.add(file, position, document)
            del record, document  # a huge record must not stay in memory while its block is tokenized
        started = [span.file.path for span in unit.spans if span.start == 0]
        last = stored_path(file) if file else ""
        reached = started.index(last) + 1 if self.source.limit and last in started else len(started)
        yield builder.finish(last=True).counted(files=reached)

    def _documents(self, batch: Batch) -> Documents | None:
        return documents_of(batch, self.source.text_field[0], self.source.id_field or "id", self.columns)

    def _document(self, record: Mapping[str, Any] | BadRecord, file: File, text_of: TextMaker) -> Document:
        if isinstance(record, BadRecord):
            raise record
        try:
            text = made.encode() if isinstance(made := text_of(record), str) else made
        except UnicodeEncodeError:
            raise BadRecord("invalid_utf8", "holds a lone surrogate, which is no character. Remove it.") from None
        if 0 in text and (bad := binary_text(text, file, removes_nuls=self.removes_nuls)):
            raise bad
        values = [column_value(lookup(record, c.field), c) if c.field else None for c in self.columns]
        return text, id_of(record, self.source) or xxhash.xxh3_128_hexdigest(text), values


def _limited(records: Iterable[Any], limit: int) -> Iterator[LocatedRecord]:
    """Yield the first `limit` records. Those that hold no document don't count towards the limit."""
    count = 0
    for located in records:
        count += not isinstance(located[2], NoDocument)
        yield located
        del located  # a huge record must not stay in memory while the next is read
        if count == limit:
            return
