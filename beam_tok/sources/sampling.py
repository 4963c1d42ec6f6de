"""Sampling a few of a source's files at launch, to check that its settings fit their fields and layout."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from beam_tok.block import File, Span
from beam_tok.config import SourceConfig
from beam_tok.config.source import FORMATS_FOR
from beam_tok.errors import ConfigError
from beam_tok.sources.advice import absent_field, separator_advice, set_records
from beam_tok.sources.builder import LIGHT
from beam_tok.sources.fields import (
    ABSENT,
    TextMaker,
    field_names,
    lookup,
    may_be_absent,
    partition_of,
    text_fields,
    type_of,
)
from beam_tok.sources.formats.base import BadRecord, MissingField, NoDocument, Request
from beam_tok.sources.formats.registry import FORMATS, has_lines
from beam_tok.sources.prefetch import prefetch_samples
from beam_tok.sources.reader import Reader, bad_record_error, open_records
from beam_tok.sources.records import FileError, LocatedRecord, binary_text
from beam_tok.sources.selection import formats_in
from beam_tok.storage import Storage

_SEARCHED = 1 << 20  # characters of a record that are searched for a separator


def check_settings(files: list[File], source: SourceConfig) -> None:
    """Raise an error if the source has a setting that applies to none of its files' formats."""
    formats = formats_in(files, source)
    for setting, its_formats in FORMATS_FOR.items():
        if getattr(source, setting) and formats and formats.keys().isdisjoint(its_formats):
            format, file = next(iter(formats.items()))
            raise ConfigError(
                f'{setting} of source "{source.name}" applies to {" and ".join(its_formats)}, but {file.path} '
                f"is read as {format}. Remove {setting}, or set format if the file's name misleads."
            )


def layout_warnings(
    file: File, records: list[Mapping[str, Any] | BadRecord], source: SourceConfig, *, is_alone: bool
) -> Iterator[str]:
    """Yield warnings about settings that don't seem to fit a file's first records.

    `is_alone` says that the source has no other file.
    """
    good = [record for record in records if not isinstance(record, BadRecord)]
    if file.format == "text":
        texts = (record[source.text_field[0]][:_SEARCHED].encode() for record in good)
        if advice := next(filter(None, (separator_advice(text, source) for text in texts)), None):
            yield f"{file.path} has a mark that is read as ordinary text. {advice}"
    if len(records) == len(good) == 1 and source.limit != 1:
        yield from _single_record_warnings(file, good[0], source, is_alone)
    for key, text in source.templates.items():
        if "\\n" in text and "\n" not in text:
            yield f'The {key} of source "{source.name}" has \\n as two characters. For a line end, use double quotes.'


def _single_record_warnings(
    file: File, record: Mapping[str, Any], source: SourceConfig, is_alone: bool
) -> Iterator[str]:
    """Yield warnings about a file that is one record.

    The record may hold a whole table. A path into it would then read one row, and the others would be lost without
    being counted.
    """
    if source.separator and file.format == "text" and is_alone:
        yield f"{file.path} is one document. If it should be many, check separator, which is {source.separator!r}."
    if source.records or (source.chat and source.chat.user is None):
        return
    is_json = file.format == "json"
    lengths = [len(value) for value in record.values() if isinstance(value, list)]
    has_columns = len(lengths) == len(record) > 1 and len(set(lengths)) == 1
    for name, setting in text_fields(source).items():
        if any(component.isdecimal() for component in name.split(".")) or ("." in name and is_alone and is_json):
            yield (
                f'{file.path} is one record, of which {setting} "{name}" reads one item. '
                "If each item is a document, set records to the path of their list."
            )
        elif is_json and (is_alone or has_columns) and isinstance(items := lookup(record, name), list) and items[1:]:
            yield (
                f'{file.path} is one record, and the {len(items):,} items of "{name}" are joined into one document. '
                f"If each is a document, {set_records(source, '' if has_columns else name)}."
            )


_FILES = 3
_EXTRA_READING = 16  # how many times further to read while a field or the compression ratio is still unknown


@dataclass
class FileSample:
    """The first records of a few of a source's files, and what they show about the source."""

    records: list[LocatedRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    text_size: int = 0
    stored_size: float = 0  # the bytes that the records take in their files
    types: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # the value types of each field

    @property
    def expansion(self) -> float:
        """Return the bytes of text for each stored byte."""
        return self.text_size / self.stored_size if self.stored_size else 1.0


def sample_files(
    files: list[File], reader: Reader, named: Mapping[str, str], text_size: int, *, measures_ratio: bool = False
) -> FileSample:
    """Read about `text_size` bytes of text from the starts of files spread over the source.

    `named` maps each field that must exist to the setting that names it. With `measures_ratio`, a compressed file is
    read until its compression ratio is known.
    """
    check_settings(files, reader.source)
    typical = sorted(file.size for file in files)[len(files) // 2]
    count = min(len(files), max(_FILES, min(text_size // (4 * typical + 1), 200)))
    # With a limit, later files may never be read.
    chosen = files[:1] if reader.source.limit else [files[n * len(files) // count] for n in range(count)]
    sample = FileSample()

    def sample_into(file: File, storage: Storage, into: FileSample) -> None:
        request = replace(reader.request(Span(file), into.warnings.append), required=named)
        _sample_file(request, replace(reader, storage=storage), into, text_size // len(chosen), measures_ratio)

    for file, storage in prefetch_samples(
        chosen, reader.storage, lambda file, storage: sample_into(file, storage, FileSample())
    ):
        before = len(sample.records)
        try:
            sample_into(file, storage, sample)
        except FileError as error:
            if isinstance(error.__cause__, MissingField):
                raise ConfigError(str(error)) from None
            raise
        located = [each for each in sample.records[before:] if not isinstance(each[2], NoDocument)]
        origins = [(origin, [each[2] for each in own]) for origin, own in itertools.groupby(located, itemgetter(0))]
        for origin, records in origins:
            sample.warnings += layout_warnings(origin, records, reader.source, is_alone=len(files) == len(origins) == 1)
    _note_folders(files, reader, sample)
    _check_fields(sample, named, reader)
    return sample


def _sample_file(request: Request, reader: Reader, sample: FileSample, wanted_size: int, measures_ratio: bool) -> None:
    """Add a file's first records to the sample, and estimate how many of its stored bytes they take."""
    file = request.span.file
    count_rows = None if file.members else FORMATS[file.format].count_rows
    is_plain = file.compression == "none" and reader.source.encoding == "utf-8" and has_lines(file)
    size = count = documents = fetched = held = 0
    share_read, stored_per_byte, text_of = 1.0, 0.0, reader.text_maker()
    with open_records(request, reader.storage, reader.records_in) as (records, stream, stored):
        for origin, position, record in records:
            count += 1
            documents += not isinstance(record, NoDocument)
            sample.records.append((origin, position, record))
            text = b"" if isinstance(record, BadRecord) else _note_fields(record, request, sample, text_of)
            may_be_binary = 0 in text and not reader.skips_bad_records
            if may_be_binary and (bad := binary_text(text, origin, removes_nuls=reader.removes_nuls)):
                raise bad_record_error(bad, origin, position, reader.source, reader.storage)
            size += len(text)
            if not (has_lines(file) or isinstance(record, BadRecord)):
                held += max(_rough_size(record) - len(text) - LIGHT, 0)
            if stored.tell() != fetched:  # a decompressor reads far ahead, but only after using up its last read
                stored_per_byte, fetched = fetched / max(size, 1), stored.tell()
            knows_ratio = stored_per_byte or not measures_ratio or file.compression == "none"
            effort = 1 if knows_ratio and all(name in sample.types for name in request.required) else _EXTRA_READING
            # The sample keeps whole records, so their other fields count too. It stops at a record that is too large,
            # since reaching the next one would mean reading all of it.
            is_far = (position if has_lines(file) else held) > wanted_size * _EXTRA_READING
            is_huge = isinstance(record, BadRecord) and record.reason == "too_large"
            is_at_limit = documents == reader.source.limit
            if max(size, 1000 * count) >= wanted_size * effort or is_far or is_huge or is_at_limit:
                if count_rows:
                    share_read = count / count_rows(stream)
                elif file.members and file.compression == "none":
                    share_read = fetched / max(file.size, 1)
                elif is_plain and position:
                    share_read = position * count / max(count - 1, 1) / file.size
                else:
                    share_read = (stored_per_byte * size or fetched) / max(file.size, 1)
                break
    sample.text_size += size
    sample.stored_size += file.size * min(share_read, 1)


def _note_folders(files: list[File], reader: Reader, sample: FileSample) -> None:
    """Add the types of the partition folders' values, from the paths of all files and not only the sampled ones."""
    for file in {file.path.rpartition("/")[0]: file for file in files if "=" in file.path}.values():
        for name, value in reader.folder_fields(file).items():
            sample.types[name].update(() if value is None else (type_of(value),))


def _rough_size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_rough_size, value.values() if isinstance(value, dict) else value))
    return 8


def _note_fields(record: Mapping[str, Any], request: Request, sample: FileSample, text_of: TextMaker) -> bytes:
    """Add the types of a record's fields to the sample, and return its text, which is empty if the record is bad."""
    for name in request.required:
        if (value := lookup(record, name)) is not ABSENT:
            sample.types[name].update(() if value is None else (type_of(value),))
    try:
        return made.encode(errors="replace") if isinstance(made := text_of(record), str) else made
    except BadRecord:
        return b""


def _objects(sample: FileSample) -> Iterator[tuple[File, Mapping[str, Any]]]:
    return ((file, record) for file, _, record in sample.records if not isinstance(record, BadRecord))


def _check_fields(sample: FileSample, named: Mapping[str, str], reader: Reader) -> None:
    """Raise an error if no sampled record has a field that the config names. Warn if that field is optional."""
    first = next(_objects(sample), None)
    for name, setting in named.items():
        if first and name not in sample.types:
            found = dict.fromkeys(name for _, record in _objects(sample) for name in field_names(record))
            found |= dict.fromkeys(partition_of(first[0].path))
            if not may_be_absent(name, setting, found):
                raise ConfigError(f"{first[0].path} {absent_field(name, setting, found, first[1], reader.source)}")
            sample.warnings.append(
                f'The first records of source "{reader.source.name}" have no field "{name}", '
                f"so {setting} takes it as empty."
            )
