"""The list of input formats, and finding a file's format, compression or kind of archive from its name.

To add a format, define a `Format` and add it to `_ALL`.
"""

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
# These name a container, not a format.
_CONTAINER_SUFFIX = re.compile(r"\.(zip|t(gz|bz2?|xz|zst)|tar(\.\w+)?|gz|gzip|zstd?|bz2|xz)", re.I)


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
    """Return whether the source reads .html files as source code rather than as web pages.

    It does if they are chosen along with other kinds of file, or are cut into several documents.
    """
    if source.extract not in (None, "none"):
        return False
    kinds = (extension for extension in source.extensions if not _CONTAINER_SUFFIX.fullmatch(extension))
    is_among_others = any(describe_name(f"name{extension}")[1] not in PAGE_FORMATS for extension in kinds)
    return is_among_others or source.document != "file" or source.separator is not None


ARCHIVES = ("tar", "zip")
UNREADABLE_ARCHIVES = (".7z", ".rar")
_SHORT_SUFFIXES = {".tgz": "gzip", ".tbz": "bz2", ".tbz2": "bz2", ".txz": "xz", ".tzst": "zstd"}


def archive_named(name: str, *, is_tar: bool = False) -> tuple[str, str] | None:
    """Return an archive's kind and compression, or None for another file. `is_tar` says that its content is a tar."""
    extension, _, compression = describe_name(name)
    if extension in _SHORT_SUFFIXES:
        return "tar", _SHORT_SUFFIXES[extension]
    if is_tar or extension == ".tar" or extension.startswith(".tar."):
        return "tar", compression
    return ("zip", "none") if extension == ".zip" else None


def may_hide_tar(name: str) -> bool:
    """Return whether a name has only a compression's suffix, as OpenWebText's tar urlsf_subset00-1_data.xz has."""
    _, format, compression = describe_name(name)
    return format is None and compression != "none" and not archive_named(name)


def has_lines(file: File) -> bool:
    """Return whether the file has a text format, in which a position is a byte offset rather than a row number."""
    return file.format in FORMATS and FORMATS[file.format].is_text


def is_streamed(file: File) -> bool:
    """Return whether the file is read from start to end without seeking, and so may be compressed."""
    format = FORMATS.get(file.format)
    return format.is_text or format.is_stream if format else file.format != "zip"
