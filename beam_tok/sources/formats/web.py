"""Reading web pages from HTML files, and crawls from WARC and WET files.

A page's text is still markup here; the step `extract` turns it into plain text.

A page's charset is the first of these, even if it is wrong: a byte-order mark; the HTTP header, or the source's
`encoding` for an HTML file; `<meta>` or the XML declaration; UTF-8, if over three quarters of the non-ASCII characters
are valid in it; and w3lib's guess. Only the bytes that don't fit the charset become U+FFFD.

A page that the crawler cut short, or whose body breaks off, is kept and has `truncated` set.
"""

import base64
import functools
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from beam_tok.config.source import MAX_PAGE_SIZE
from beam_tok.errors import import_extra
from beam_tok.sources.formats.base import BadFile, BadRecord, Format, NoDocument, Record, Request
from beam_tok.sources.streams import (
    BINARY_HEAD_SIZE,
    FULL_OF_NULS,
    HEAD_SIZE,
    PACKED,
    WARC_FILE,
    is_binary,
    is_warc,
    starts_as_binary,
    zstd,
)

NOT_HTML = "not_html"


def size_limit(request: Request) -> int:
    return min(MAX_PAGE_SIZE, request.max_record_size)


def page_of(content: bytes, content_type: str, request: Request, **fields: Any) -> dict[str, Any] | NoDocument:
    """Decode a page as a browser does. `content_type` is the HTTP header's value, if the page came with one."""
    if len(content) > size_limit(request):
        return NoDocument("page_too_large")
    encodings = import_extra("w3lib.encoding", feature="Reading HTML", extra="html")
    charset, markup = encodings.html_to_unicode(content_type, content, url=fields.get("url"))
    # One stray byte, as in a pasted footer, makes w3lib guess a legacy charset for a whole undeclared UTF-8 page.
    if charset != "utf-8" and not encodings.http_content_type_encoding(content_type):
        utf8 = content.decode(errors="replace")
        invalid, beyond_ascii = utf8.count("\ufffd"), len(utf8) - len(utf8.encode("ascii", "ignore"))
        markup = utf8 if beyond_ascii > 4 * invalid and not encodings.html_body_declared_encoding(content) else markup
    if "\0" in markup and is_binary(markup.encode("ascii", "replace")):
        return NoDocument(NOT_HTML)
    return {**fields, "text": markup}


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    """Read an HTML file as one document."""
    content, encoding = stream.read(size_limit(request) + 1), request.source.encoding
    if is_warc(content[:HEAD_SIZE]):
        raise BadFile(WARC_FILE)
    content_type = ""
    if "encoding" in request.source.model_fields_set and len(content) <= size_limit(request):
        content = content if encoding == "utf-8" else content.decode(encoding).encode()
        content_type = "text/html; charset=utf-8"
    page: dict[str, Any] | BadRecord = page_of(content, content_type, request, id=request.span.file.name)
    if isinstance(page, NoDocument) and page.reason == NOT_HTML:
        page = BadRecord("binary_text", FULL_OF_NULS)
    yield 0, page


HTML = Format("html", (".html", ".htm", ".xhtml"), read, is_text=False, is_stream=True)


# The page in a recorded HTTP response. A server's mistake is not a fault of the file, so it is only counted.

MAX_HEADER_SIZE = 10**6
_UNREADABLE = "http_unreadable"
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_ENCODINGS = ("Content-Encoding", "Transfer-Encoding")  # in the order in which a server applies them
_MOST_ENCODINGS = 4  # each further one could multiply the work
_PIECE = 1 << 14  # bytes that are decompressed at a time
_SURELY_PACKED = (*PACKED, b"x\x01", b"x\x9c", b"x\xda")  # the last three are zlib's usual headers
# Matches up to the final status line, past any interim responses such as "103 Early Hints".
_STATUS = re.compile(rb"(?is)\s*+(?:HTTP/\S*+[ \t]++1\d\d.*?\n\r?\n\s*+)*+(?=HTTP/\S*+[ \t]++(\d{3})(?!\d))")
_CHUNK_SIZE = re.compile(rb"(?i)[ \t]*+(?:0x)?([0-9a-f]{1,32})[ \t]*+(?:;[^\n]*+)?\r?(?:\n|\Z)")
_CHUNK_END = re.compile(rb"\r?(?:\n|\Z)")
# Matches a body that starts with markup, or without the control characters that compressed data is full of.
_PLAIN = re.compile(rb"(\xef\xbb\xbf)?\s*+<[!?a-zA-Z]|[^\0-\x08\x0e-\x1a\x1c-\x1f]{256}")
_HTML_START = re.compile(rb"(?i)<(!doctype html|html|head|body)\b")


def fastwarc(module: str = "warc") -> Any:
    return import_extra(f"fastwarc.{module}", feature="Reading WARC and WET", extra="html")


def _parsed(response: bytes) -> Any:
    """Parse an HTTP response.

    This uses a new record, since a failure in the file's own record would end the reading of the file.
    """
    record = fastwarc().WarcRecord()
    record.set_bytes_content(response)
    record.is_http = True
    record.parse_http(auto_decode="none", max_header_len=MAX_HEADER_SIZE, quirks_mode=True)
    return record


class _Body(NamedTuple):
    content: bytes
    is_whole: bool


def _unchunked(body: bytes, most: int) -> _Body:
    """Undo chunked transfer encoding. If the body stops being chunked, the rest is kept as it is."""
    content, at = bytearray(), 0
    while (line := _CHUNK_SIZE.match(body, at)) and (size := int(line[1], 16)):
        end = min(line.end() + size, len(body))
        if not (after := _CHUNK_END.match(body, end)):
            break
        content += body[line.end() : end]
        at = after.end()
    if line and not size and (at or not body[line.end() :].strip()):  # only trailers follow the last chunk
        return _Body(bytes(content), True)
    return _Body(bytes(content) + body[at:], at < len(body))


def _decompressed(
    body: bytes, most: int, start: Callable[[], Any], failure: type[Exception], slow_from: int | None = None
) -> _Body:
    """Decompress as much as possible. `start` makes a decompressor with zlib's interface for each member or frame.

    A call that fails returns nothing of its piece. So a damaged body is decompressed again, a byte at a time from the
    offset `slow_from` of that piece.
    """
    pieces, size, at, decompressor = [], 0, 0, start()
    while at < len(body) and size <= most:
        piece = body[at : at + (_PIECE if slow_from is None or at < slow_from else 1)]
        try:
            pieces.append(decompressor.decompress(piece, most + 1 - size))
        except failure:
            # The first bytes of a body that was never compressed may pass for raw deflate, and would give garbage.
            if slow_from is None and (size or body.startswith(_SURELY_PACKED)):
                return _decompressed(body, most, start, failure, at)
            break
        size, at = size + len(pieces[-1]), at + len(piece) - len(decompressor.unused_data)
        if decompressor.eof:
            if not body.startswith(PACKED, at):  # servers append line ends and comments
                break
            decompressor = start()
    return _Body(b"".join(pieces), decompressor.eof)


def _inflated(body: bytes, most: int) -> _Body:
    """Decompress gzip, zlib or raw deflate. Servers mix them up, so the body's own header decides."""
    zlib = import_extra("zlib_ng.zlib_ng", feature="Reading WARC", extra="html")
    has_header = body.startswith(b"\x1f\x8b") or (body[0] & 15 == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0)
    window = 32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
    return _decompressed(body, most, functools.partial(zlib.decompressobj, window), zlib.error)


def _from_zstd(body: bytes, most: int) -> _Body:
    return _decompressed(body, most, zstd().ZstdDecompressor, zstd().ZstdError)


def _from_brotli(body: bytes, most: int) -> _Body:
    reader, content = fastwarc("stream_io").BrotliReader(io.BytesIO(body)), bytearray()
    try:
        while len(content) <= most and (piece := reader.read(_PIECE)):
            content += piece
    except OSError:
        return _Body(bytes(content), False)
    return _Body(bytes(content), True)


_DECODERS = {
    "chunked": _unchunked,
    "gzip": _inflated,
    "x-gzip": _inflated,
    "deflate": _inflated,
    "br": _from_brotli,
    "zstd": _from_zstd,
}


def _unpacked(body: bytes, headers: Any, most: int) -> _Body:
    """Undo a body's encodings, and stop once there are more than `most` bytes.

    Some crawlers undo an encoding and keep its header, so each one may turn out not to apply.
    """
    names = ",".join(headers.get(header, "") for header in _ENCODINGS).lower().split(",")
    decoders = [decoder for name in reversed(names) if (decoder := _DECODERS.get(name.strip()))]
    if len(decoders) > _MOST_ENCODINGS:
        raise OSError("too many encodings")
    is_whole = True
    for decoder in decoders:
        if not 0 < len(body) <= most or (decoder is not _unchunked and _PLAIN.match(body)):
            continue
        decoded = decoder(body, most)
        if decoded.content or decoded.is_whole:
            body, is_whole = decoded.content, is_whole and decoded.is_whole
        elif body.startswith(PACKED) or starts_as_binary(body[:BINARY_HEAD_SIZE], is_named_as_text=False):
            raise OSError("the body can't be unpacked")
    return _Body(body, is_whole)


def html_page(
    body: bytes, content_type: str, identified_type: str, request: Request, fields: dict[str, Any]
) -> dict[str, Any] | NoDocument:
    """Return the page in a body, if it is HTML. `identified_type` is the media type that the crawler detected."""
    if not _may_be_html(identified_type or content_type):
        return NoDocument(NOT_HTML)
    if not (identified_type or content_type or _HTML_START.search(body, 0, 1024)):
        return NoDocument(NOT_HTML)
    return page_of(body, content_type, request, **fields)


def _may_be_html(content_type: str) -> bool:
    return not content_type or content_type.lower().startswith(_HTML_TYPES)


def page_in(
    response: bytes, identified_type: str, request: Request, fields: dict[str, Any]
) -> dict[str, Any] | NoDocument:
    """Return the page in a recorded HTTP response, or the reason why it holds none."""
    if not (start := _STATUS.match(response)):
        return NoDocument(_UNREADABLE)
    if (status := int(start[1])) not in (200, 203):
        return NoDocument("http_redirect" if status // 100 == 3 else "http_failed")
    try:
        record = _parsed(response[start.end() :])
        headers = record.http_headers
        content_type = headers.get("Content-Type", "")
        if not _may_be_html(identified_type or content_type):
            return NoDocument(NOT_HTML)
        body, is_whole = _unpacked(record.reader.read(), headers, size_limit(request))
    except OSError:
        return NoDocument(_UNREADABLE)
    return html_page(body, content_type, identified_type, request, fields if is_whole else fields | {"truncated": True})


# WARC and WET files. fastwarc doesn't notice that a file is truncated, so that is checked here.

_RECORD_END = b"\r\n\r\n"
_TAIL_SIZE = 1024
_TYPES = ("warcinfo", "request", "response", "resource", "metadata", "revisit", "conversion", "continuation")
_DIGESTS = ("md5", "sha1", "sha224", "sha256", "sha384", "sha512")
_MOST_FOREIGN_RECORDS = 100  # this many WET records and no WARC one, or the reverse, show a wrong format


class _WarcRecord(NamedTuple):
    """One record of a WARC file."""

    type: str
    headers: Any
    block: bytes  # the record's content, or only its start if it is too long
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
            "url": get("WARC-Target-URI", "").removeprefix("<").removesuffix(">") or None,  # wget puts the URL in <>
            "date": get("WARC-Date"),
            "truncated": "WARC-Truncated" in self.headers or "WARC-Segment-Number" in self.headers,
        }


class _TrackedStream:
    """A stream that remembers its last bytes, and its own errors, which fastwarc would report as a damaged file."""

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


def _entry(record: Any, most: int) -> _WarcRecord:
    headers, length = record.headers, record.content_length
    if not (headers.get("Content-Length", "").isdecimal() and "WARC-Type" in headers):
        raise OSError("its header lacks WARC-Type or Content-Length")
    if headers["Content-Length"].lstrip("0") != str(length).lstrip("0"):  # fastwarc reads a huge number as 0
        raise OSError("its Content-Length can't be right")
    block = record.reader.read(min(length, most))
    if missing := length - len(block) - record.reader.consume():
        raise OSError(f"its last {missing:,} bytes are missing")
    return _WarcRecord(headers["WARC-Type"].lower(), headers, block, len(block) == length)


def _is_closed(last: _WarcRecord, tail: bytes) -> bool:
    """Return whether the file ends with the two CRLFs that close a record.

    Line ends at the end of the last record's header or content don't count.
    """
    ending = (_RECORD_END + last.block[-_TAIL_SIZE:] if last.is_whole else b"") + _RECORD_END
    due, found = (len(data) - len(data.rstrip(b"\r\n")) for data in (ending[-_TAIL_SIZE:], tail))
    return found >= due


def _entries(stream: IO[bytes], request: Request, most: int) -> Iterator[_WarcRecord]:
    """Yield a file's records, with at most `most` bytes of each. Raise BadFile if it is truncated or damaged."""
    tracked, file = _TrackedStream(stream), request.span.file
    records = fastwarc().ArchiveIterator(tracked, parse_http=False, stream_detect=False, max_header_len=MAX_HEADER_SIZE)
    entry = None
    for done in itertools.count():
        try:
            if (record := next(records, None)) is None:
                break
            entry = _entry(record, most)
        except (OSError, ValueError, EOFError) as error:
            raise tracked.failure or _damaged(done + 1, str(error), file.format) from None
        yield entry
    if tracked.failure or (tracked.tail and not (entry and _is_closed(entry, tracked.tail))):
        raise tracked.failure or _damaged(max(done, 1), "the two CRLFs that end it are missing", file.format)


def _damaged(number: int, finding: str, format: str) -> BadFile:
    if number > 1:
        return BadFile(f"is cut short or damaged at record {number:,} ({finding}). Fetch it again, or set exclude.")
    return BadFile(
        f"is cut short, damaged or not {format}, at record 1 ({finding}). Fetch it again, with its bytes and line ends "
        "unchanged. If it is packed, set compression; if it holds something else, set format."
    )


def _page(entry: _WarcRecord, request: Request) -> Mapping[str, Any] | BadRecord:
    content_type, identified_type = (entry.headers.get(n, "") for n in ("Content-Type", "WARC-Identified-Payload-Type"))
    is_http = content_type.lower().startswith("application/http") or entry.block.startswith(b"HTTP/")
    if entry.type == "response" and is_http:
        return page_in(entry.block, identified_type, request, entry.fields)
    return html_page(entry.block, content_type, identified_type, request, entry.fields)


def _text(entry: _WarcRecord, request: Request) -> Mapping[str, Any] | BadRecord:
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
    """What differs between reading WARC and reading WET."""

    types: tuple[str, ...]  # the record types that may hold a document
    document: Callable[[_WarcRecord, Request], Mapping[str, Any] | BadRecord]
    most_read: Callable[[Request], int]  # the most bytes to read of one record
    foreign_type: str  # the record type that shows a file to be of the other format
    wrong_format_problem: str


def _read(kind: _Kind, stream: IO[bytes], request: Request) -> Iterator[Record]:
    own = foreign = 0
    has_checksums = request.span.file.compression != "none"
    for position, entry in enumerate(_entries(stream, request, kind.most_read(request))):
        own += entry.type in kind.types
        foreign += entry.type == kind.foreign_type
        if foreign >= _MOST_FOREIGN_RECORDS and not own:
            break
        if entry.type not in kind.types:
            yield position, NoDocument(f"warc_{entry.type if entry.type in _TYPES else 'other'}")
        elif has_checksums or entry.matches_digest():
            yield position, kind.document(entry, request)
        else:
            yield position, BadRecord("wrong_digest", "doesn't match its WARC-Block-Digest. Fetch the file again.")
    if foreign and not own:
        raise BadFile(kind.wrong_format_problem)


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
