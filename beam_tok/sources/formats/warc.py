"""Crawls: the pages of a WARC file, and the texts of a WET file. fastwarc doesn't notice a cut, so we do."""

import base64
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from beam_tok.sources.content import is_binary
from beam_tok.sources.formats.base import BadFile, BadRecord, Format, NoDocument, Record, Request
from beam_tok.sources.formats.html import size_limit
from beam_tok.sources.formats.responses import MAX_HEADER_SIZE, fastwarc, html_page, page_in

_RECORD_END = b"\r\n\r\n"
_TAIL_SIZE = 1024
_TYPES = ("warcinfo", "request", "response", "resource", "metadata", "revisit", "conversion", "continuation")
_DIGESTS = ("md5", "sha1", "sha224", "sha256", "sha384", "sha512")
_ENOUGH_TO_TELL = 100  # records of the other format, with none of this one


class _Entry(NamedTuple):
    type: str
    headers: Any
    block: bytes  # its start, if it is long
    is_whole: bool

    def matches_digest(self) -> bool:
        """Check the block against its digest, if it has one. The WARC standard leaves the digest's encoding open."""
        label, _, given = self.headers.get("WARC-Block-Digest", "").partition(":")
        algorithm = label.lower().replace("-", "")
        if algorithm not in _DIGESTS or not self.is_whole:
            return True
        digest = hashlib.new(algorithm, self.block, usedforsecurity=False).digest()
        spelled = unquote(given).strip().rstrip("=").encode()
        if spelled.upper() in (base64.b32encode(digest).rstrip(b"="), base64.b16encode(digest)):
            return True
        return spelled in (base64.b64encode(digest).rstrip(b"="), base64.urlsafe_b64encode(digest).rstrip(b"="))

    @property
    def fields(self) -> dict[str, Any]:
        get = self.headers.get
        return {
            "id": get("WARC-Record-ID"),
            "url": get("WARC-Target-URI", "").removeprefix("<").removesuffix(">") or None,  # wget writes brackets
            "date": get("WARC-Date"),
            "truncated": "WARC-Truncated" in self.headers or "WARC-Segment-Number" in self.headers,
        }


class _Watched:
    """A stream that keeps its last bytes, and its own failure, which fastwarc would report as damage."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._size = stream, 0
        self.tail = b""
        self.failure: BaseException | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._stream.read(size)
        except BaseException as failure:
            self.failure = failure
            raise
        self._size += len(data)
        self.tail = (self.tail + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]
        return data

    def tell(self) -> int:
        return self._size


def _entry(record: Any, most: int) -> _Entry:
    headers, length = record.headers, record.content_length
    if not (headers.get("Content-Length", "").isdecimal() and "WARC-Type" in headers):
        raise OSError("its header lacks WARC-Type or Content-Length")
    if headers["Content-Length"].lstrip("0") != str(length).lstrip("0"):  # fastwarc reads a huge number as 0
        raise OSError("its Content-Length can't be right")
    block = record.reader.read(min(length, most))
    if missing := length - len(block) - record.reader.consume():
        raise OSError(f"its last {missing:,} bytes are missing")
    return _Entry(headers["WARC-Type"].lower(), headers, block, len(block) == length)


def _is_closed(last: _Entry, tail: bytes) -> bool:
    """Whether the file has its last record's end, besides the line ends that finish that record's header or block."""
    ending = (_RECORD_END + last.block[-_TAIL_SIZE:] if last.is_whole else b"") + _RECORD_END
    due, found = (len(data) - len(data.rstrip(b"\r\n")) for data in (ending[-_TAIL_SIZE:], tail))
    return found >= due


def _entries(stream: IO[bytes], request: Request, most: int) -> Iterator[_Entry]:
    watched, file = _Watched(stream), request.span.file
    records = fastwarc().ArchiveIterator(watched, parse_http=False, stream_detect=False, max_header_len=MAX_HEADER_SIZE)
    entry = None
    for done in itertools.count():
        try:
            if (record := next(records, None)) is None:
                break
            entry = _entry(record, most)
        except (OSError, ValueError, EOFError) as error:
            raise watched.failure or _damaged(done + 1, str(error), file.format) from None
        yield entry
    if watched.failure or (watched.tail and not (entry and _is_closed(entry, watched.tail))):
        raise watched.failure or _damaged(max(done, 1), "the two CRLFs that end it are missing", file.format)


def _damaged(number: int, finding: str, format: str) -> BadFile:
    if number > 1:
        return BadFile(f"is cut short or damaged at record {number:,} ({finding}). Fetch it again, or set exclude.")
    return BadFile(
        f"is cut short, damaged or not {format}, at record 1 ({finding}). Fetch it again, with its bytes and line ends "
        "unchanged. If it is packed, set compression; if it holds something else, set format."
    )


def _page(entry: _Entry, request: Request) -> Mapping[str, Any] | BadRecord:
    content_type, identified_type = (entry.headers.get(n, "") for n in ("Content-Type", "WARC-Identified-Payload-Type"))
    is_http = content_type.lower().startswith("application/http") or entry.block.startswith(b"HTTP/")
    if entry.type == "response" and is_http:
        return page_in(entry.block, identified_type, request, entry.fields)
    return html_page(entry.block, content_type, identified_type, request, entry.fields)


def _text(entry: _Entry, request: Request) -> Mapping[str, Any] | BadRecord:
    if not entry.headers.get("Content-Type", "text/plain").lower().startswith("text/") or is_binary(entry.block):
        return NoDocument("not_text")
    if len(entry.block) > request.max_record_size:
        return request.too_large()
    fields, languages = entry.fields, entry.headers.get("WARC-Identified-Content-Language", "")
    return fields | {
        "truncated": fields["truncated"] or None,  # Common Crawl doesn't mark the text of a page that it cut
        "language": languages.partition(",")[0].strip() or None,
        "languages": languages or None,
        "text": entry.block.decode(errors="replace"),
    }


class _Kind(NamedTuple):
    types: tuple[str, ...]  # of the records that may hold a document
    document: Callable[[_Entry, Request], Mapping[str, Any] | BadRecord]
    most_read: Callable[[Request], int]  # of one record
    foreign_type: str  # the other format's
    mistaken: str


def _read(kind: _Kind, stream: IO[bytes], request: Request) -> Iterator[Record]:
    own = foreign = 0
    has_checksums = request.span.file.compression != "none"
    for position, entry in enumerate(_entries(stream, request, kind.most_read(request))):
        own += entry.type in kind.types
        foreign += entry.type == kind.foreign_type
        if foreign >= _ENOUGH_TO_TELL and not own:
            break
        if entry.type not in kind.types:
            yield position, NoDocument(f"warc_{entry.type if entry.type in _TYPES else 'other'}")
        elif has_checksums or entry.matches_digest():
            yield position, kind.document(entry, request)
        else:
            yield position, BadRecord("wrong_digest", "doesn't match its WARC-Block-Digest. Fetch the file again.")
    if foreign and not own:
        raise BadFile(kind.mistaken)


_PAGES = _Kind(
    ("response", "resource"),
    _page,
    lambda request: MAX_HEADER_SIZE + size_limit(request) + 1,
    "conversion",
    "holds extracted text and no pages, as a WET file does. Set format: wet.",
)
_TEXTS = _Kind(
    ("conversion",),
    _text,
    lambda request: request.max_record_size + 1,
    "response",
    "holds pages and no extracted text, as a WARC file does. Set format: warc.",
)

WARC = Format("warc", (".warc",), functools.partial(_read, _PAGES), is_text=False, is_stream=True)
WET = Format("wet", (".wet",), functools.partial(_read, _TEXTS), is_text=False, is_stream=True)
