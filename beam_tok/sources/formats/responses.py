"""The page in an HTTP response that a crawler recorded. What a server got wrong is no fault of the file."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from beam_tok.errors import import_extra
from beam_tok.sources.content import BINARY_HEAD_SIZE, PACKED, starts_as_binary
from beam_tok.sources.formats.base import NoDocument, Request
from beam_tok.sources.formats.html import NOT_HTML, page_of, size_limit
from beam_tok.sources.streams import zstd

MAX_HEADER_SIZE = 10**6
_UNREADABLE = "http_unreadable"
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_ENCODINGS = ("Content-Encoding", "Transfer-Encoding")  # in the order in which a server applies them
_MOST_ENCODINGS = 4  # each further one could multiply the work
_PIECE = 1 << 14  # damage to a compressed body costs the piece that it is in, and what follows
# It ends where the final status line starts, after any interim responses such as "103 Early Hints".
_STATUS = re.compile(rb"(?is)\s*+(?:HTTP/\S*+[ \t]++1\d\d.*?\n\r?\n\s*+)*+(?=HTTP/\S*+[ \t]++(\d{3})(?!\d))")
_CHUNK_SIZE = re.compile(rb"(?i)[ \t]*+(?:0x)?([0-9a-f]{1,32})[ \t]*+(?:;[^\n]*+)?\r?(?:\n|\Z)")
_CHUNK_END = re.compile(rb"\r?(?:\n|\Z)")
# Markup, or a start without the control characters that compressed data is full of.
_PLAIN = re.compile(rb"(\xef\xbb\xbf)?\s*+<[!?a-zA-Z]|[^\0-\x08\x0e-\x1a\x1c-\x1f]{256}")
_HTML_START = re.compile(rb"(?i)<(!doctype html|html|head|body)\b")


def fastwarc(module: str = "warc") -> Any:
    return import_extra(f"fastwarc.{module}", feature="Reading WARC and WET", extra="html")


def _parsed(response: bytes) -> Any:
    """In a record of its own, since a failure inside the file's record ends the reading of the file."""
    record = fastwarc().WarcRecord()
    record.set_bytes_content(response)
    record.is_http = True
    record.parse_http(auto_decode="none", max_header_len=MAX_HEADER_SIZE, quirks_mode=True)
    return record


class _Body(NamedTuple):
    content: bytes
    is_whole: bool


def _unchunked(body: bytes, most: int) -> _Body:
    """Join a body's chunks. From where it isn't chunked, the rest is taken as it is."""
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


def _decompressed(body: bytes, most: int, start: Callable[[], Any], failure: type[Exception]) -> _Body:
    """Decompress as much as can be. `start` makes a decompressor with zlib's interface, for each member or frame."""
    pieces, size, at, decompressor = [], 0, 0, start()
    while at < len(body) and size <= most:
        piece = body[at : at + _PIECE]
        try:
            pieces.append(decompressor.decompress(piece, most + 1 - size))
        except failure:
            break
        size, at = size + len(pieces[-1]), at + len(piece) - len(decompressor.unused_data)
        if decompressor.eof:
            if not body.startswith(PACKED, at):  # servers append line ends and comments
                break
            decompressor = start()
    return _Body(b"".join(pieces), decompressor.eof)


def _inflated(body: bytes, most: int) -> _Body:
    """Servers mix up gzip, zlib and raw deflate, so the body's own header decides."""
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
    """`identified_type` is what the crawler found the body to be."""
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
