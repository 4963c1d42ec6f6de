"""The list of input formats, and finding a file's format, compression or kind of archive from its name."""

import re

from beam_tok.block import File
from beam_tok.config import SourceConfig
from beam_tok.sources.formats.columnar import ARROW, PARQUET
from beam_tok.sources.formats.csv import CSV, TSV
from beam_tok.sources.formats.json import JSON, JSONL
from beam_tok.sources.formats.text import TEXT
from beam_tok.sources.formats.web import HTML, WARC, WET

_ALL = (
    *(JSONL, JSON, PARQUET, ARROW, CSV, TSV, TEXT),
    *(WARC, WET, HTML),
)
FORMATS = {format.name: format for format in _ALL}
PAGE_FORMATS = ("warc", "html")  # their text is HTML
WEB_FORMATS = (*PAGE_FORMATS, "wet")

_BY_SUFFIX = {suffix: format.name for format in _ALL for suffix in format.suffixes}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_PACKING = re.compile(r"\.(zip|t(gz|bz2?|xz|zst)|tar(\.\w+)?|gz|gzip|zstd?|bz2|xz)", re.I)  # it names no kind of text


def _split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if stem else (name, "")


def describe_name(name: str) -> tuple[str, str | None, str]:
    """Return a file name's extension (such as `.jsonl.gz`), its format if known, and its compression."""
    stem, last = _split_suffix(name.lower())
    if last not in _COMPRESSIONS:
        return last, _BY_SUFFIX.get(last), "none"
    inner = _split_suffix(stem)[1]
    return inner + last, _BY_SUFFIX.get(inner), _COMPRESSIONS[last]


def reads_markup_as_text(source: SourceConfig) -> bool:
    """Whether .html files are source code here: they are chosen among other kinds of file, or cut into pieces."""
    if source.extract not in (None, "none"):
        return False
    kinds = (extension for extension in source.extensions if not _PACKING.fullmatch(extension))
    is_among_others = any(describe_name(f"name{extension}")[1] not in PAGE_FORMATS for extension in kinds)
    return is_among_others or source.document != "file" or source.separator is not None


ARCHIVES = ("tar", "zip")
UNREADABLE_ARCHIVES = (".7z", ".rar")
_SHORT_SUFFIXES = {".tgz": "gzip", ".tbz": "bz2", ".tbz2": "bz2", ".txz": "xz", ".tzst": "zstd"}


def archive_named(name: str, *, is_tar: bool = False) -> tuple[str, str] | None:
    """The kind and the compression of an archive. `is_tar` says that its content has shown it to be one."""
    extension, _, packing = describe_name(name)
    if extension in _SHORT_SUFFIXES:
        return "tar", _SHORT_SUFFIXES[extension]
    if is_tar or extension == ".tar" or extension.startswith(".tar."):
        return "tar", packing
    return ("zip", "none") if extension == ".zip" else None


def may_hide_tar(name: str) -> bool:
    """Whether it is compressed and doesn't say what it holds, as OpenWebText's urlsf_subset00-1_data.xz."""
    _, format, packing = describe_name(name)
    return format is None and packing != "none" and not archive_named(name)


def has_lines(file: File) -> bool:
    """Whether a position in the file is a byte offset rather than a row."""
    return file.format in FORMATS and FORMATS[file.format].is_text


def is_streamed(file: File) -> bool:
    """Whether it is read from start to end, and so may be compressed."""
    format = FORMATS.get(file.format)
    return format.is_text or format.is_stream if format else file.format != "zip"
