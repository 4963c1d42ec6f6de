"""What a plan needs to know of a source of web pages, which only its files can tell."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

from beam_tok.blocks import Block, File, Unit
from beam_tok.config import SourceConfig
from beam_tok.curation.chain import Link, run_chain
from beam_tok.curation.dependencies import library_versions
from beam_tok.curation.extract import Extract, extraction_for
from beam_tok.errors import ConfigError, missing_extra
from beam_tok.plan.units import DEFAULT_BLOCK_SIZE, LARGEST_DEFAULT_BLOCK_SIZE
from beam_tok.sources.formats.base import BadRecord
from beam_tok.sources.formats.registry import PAGE_FORMATS
from beam_tok.sources.glance import Glance
from beam_tok.sources.reader import Reader
from beam_tok.sources.selection import formats_in

logger = logging.getLogger(__name__)

_FOR_PAGES = ("w3lib", "frostwork", "resiliparse")  # w3lib decodes with frostwork
_LIBRARIES = {"warc": ("fastwarc", "zlib-ng", *_FOR_PAGES), "wet": ("fastwarc",), "html": _FOR_PAGES}
_USUAL_TEXT_SHARE = 0.03
_BLOCKS_IN_ONE = 4  # 30 would give shards of the usual size, but take a gigabyte for each block


def with_extractor(source: SourceConfig, files: list[File], seen: Glance) -> SourceConfig:
    """The source with its default spelled out. The step takes all of a source's documents for HTML, or none."""
    formats = {file.format: file for file, _, record in seen.records if not isinstance(record, BadRecord)}
    formats = formats_in(files, source) | formats
    page = next((file for format, file in formats.items() if format in PAGE_FORMATS), None)
    others = [format for format in formats if format not in PAGE_FORMATS]
    if extraction_for(source):  # which says that they are HTML, as a WET file never is
        others = [format for format in others if format == "wet"]
    if page and others and source.extract != "none":
        raise ConfigError(
            f'Source "{source.name}" has both web pages ({page.path}) and {others[0]} ({formats[others[0]].path}). '
            "Give each kind a source of its own; or, to keep the pages' markup, set extract: none."
        )
    if page and source.template and source.extract != "none":
        logger.warning(f'The template of source "{source.name}" is filled before extraction, which may drop its words.')
    return source.model_copy(update={"extract": "resiliparse"}) if page and not source.extract else source


def extracted(blocks: Iterable[Block], source: SourceConfig) -> Iterable[Block]:
    links = [Link(step.name, step.load({})) for step in extraction_for(source)]
    return (run_chain(block, links) for block in blocks) if links else blocks


def text_share(source: SourceConfig, reader: Reader, seen: Glance) -> float:
    """About how much of what is read is left after extraction. The quick extractor tells that for both."""
    if not extraction_for(source):
        return 1
    lenient = replace(reader, block_size=DEFAULT_BLOCK_SIZE, skips_bad_records=True)
    blocks = lenient.blocks_of(seen.records, Unit(source.name, 0, (), 0))
    quick = source.model_copy(update={"extract": "resiliparse"})
    size = sum(int(block.text_sizes.sum()) for block in extracted(blocks, quick))
    return min(size / seen.text_size, 1) if size else _USUAL_TEXT_SHARE


def block_size_for(source: SourceConfig, usual: int) -> int:
    """A block is measured as it is read, and most of a page is markup."""
    return min(_BLOCKS_IN_ONE * usual, LARGEST_DEFAULT_BLOCK_SIZE) if extraction_for(source) else usual


def reading_libraries(files: Iterable[File], source: SourceConfig) -> list[str]:
    return sorted({library for format in formats_in(files, source) for library in _LIBRARIES.get(format, ())})


def reading_versions(files: Iterable[File], source: SourceConfig) -> dict[str, str]:
    try:
        return library_versions(*reading_libraries(files, source))
    except PackageNotFoundError:
        raise missing_extra("Reading web pages", Extract.extra) from None
