"""Cutting a source's files into units of about one block each."""

import math
from collections.abc import Iterator
from typing import Any

import orjson
import xxhash

from beam_tok.blocks import UNMEASURED, File, Members, Span, Unit
from beam_tok.config import SourceConfig
from beam_tok.sources.formats.registry import FORMATS
from beam_tok.sources.records import has_lines
from beam_tok.sources.selection import COMPRESSION_RATIO

DEFAULT_BLOCK_SIZE = 32 * 10**6
LARGEST_DEFAULT_BLOCK_SIZE = 256 * 10**6
_GROWS_PAST = 100 * 10**9
_FILES_IN_UNIT = 5_000  # opening them takes about as long as tokenizing a block
_SMALLEST_RANGE = 4096


def default_block_size(input_size: int) -> int:
    """Doubles as the input does, so that a large corpus doesn't become millions of shards."""
    doublings = math.ceil(math.log2(max(input_size / _GROWS_PAST, 1)))
    return int(min(DEFAULT_BLOCK_SIZE * 2**doublings, LARGEST_DEFAULT_BLOCK_SIZE))


def text_size(file: File, expansion: float) -> int:
    if file.members:  # the start of an archive may hold none of its text
        is_plain = (file.format, file.compression) == ("tar", "none")
        return int(file.size * max(expansion, 0.05 if is_plain else COMPRESSION_RATIO))
    if has_lines(file):
        return int(file.size * (min(max(expansion, 0.05), 1) if file.compression == "none" else COMPRESSION_RATIO))
    if file.compression != "none":  # read-ahead hides the ratio from a short look
        return int(file.size * max(expansion, COMPRESSION_RATIO))
    return int(file.size * expansion)


def _splits(file: File, source: SourceConfig) -> bool:
    format = FORMATS.get(file.format)
    if format is None or file.download or file.compression != "none" or file.version == UNMEASURED:
        return False
    return format.splits(source) and (source.encoding == "utf-8" or not format.is_text)


def _groups(
    files: list[File], source: SourceConfig, expansion: float, block_size: int
) -> Iterator[tuple[list[Span], int]]:
    group: list[Span] = []
    group_size = 0
    for file in files:
        size = text_size(file, expansion)
        if group and (group_size + size > block_size or len(group) == _FILES_IN_UNIT):
            yield group, group_size
            group, group_size = [], 0
        if size <= block_size or not _splits(file, source):
            group.append(Span(file))
            group_size += size
            continue
        count = max(1, min(-(-size // block_size), file.size // _SMALLEST_RANGE))
        for n in range(count):
            yield [Span(file, n * file.size // count, (n + 1) * file.size // count)], size // count
    if group:
        yield group, group_size


def cut_units(files: list[File], source: SourceConfig, expansion: float, block_size: int, first: int = 0) -> list[Unit]:
    if source.limit:  # only reading in order can tell which records are the first
        size = min(sum(text_size(file, expansion) for file in files), source.limit * 10_000)
        return [Unit(source.name, first, tuple(map(Span, files)), size)]
    groups = _groups(files, source, expansion, block_size)
    return [Unit(source.name, number, tuple(spans), size) for number, (spans, size) in enumerate(groups, first)]


def _encode_span(span: Span) -> tuple[Any, ...]:
    """Only an archive has a last item for its members, so that other units keep their fingerprints."""
    *file, members, _ = span.file
    return (*file, span.start, span.end, *([tuple(members)] if isinstance(members, Members) else []))


def _decode_span(items: list[Any]) -> Span:
    if not isinstance(items[-1], list):
        return Span(File(*items[:-2]), *items[-2:])
    span, (extensions, exclude, *others) = _decode_span(items[:-1]), items[-1]
    return span._replace(file=span.file._replace(members=Members(tuple(extensions), tuple(exclude), *others)))


def encode_unit(unit: Unit) -> bytes:
    moved = [unit.first_fingerprint] if unit.first_fingerprint else []
    return orjson.dumps([unit.source, unit.number, unit.size, list(map(_encode_span, unit.spans)), *moved])


def decode_unit(line: bytes) -> Unit:
    source, number, size, spans, *moved = orjson.loads(line)
    return Unit(source, number, tuple(map(_decode_span, spans)), size, *moved)


def fingerprint(unit: Unit) -> str:
    return unit.first_fingerprint or xxhash.xxh3_128_hexdigest(encode_unit(unit))
