"""Web pages: a file is one document, whose text is still markup."""

from collections.abc import Iterator
from typing import IO, Any

from beam_tok.config.pages import MAX_PAGE_SIZE
from beam_tok.errors import import_extra
from beam_tok.sources.content import FULL_OF_NULS, HEAD_SIZE, WARC_FILE, is_binary, is_warc
from beam_tok.sources.formats.base import BadFile, BadRecord, Format, NoDocument, Record, Request

NOT_HTML = "not_html"


def size_limit(request: Request) -> int:
    return min(MAX_PAGE_SIZE, request.max_record_size)


def page_of(content: bytes, content_type: str, request: Request, **fields: Any) -> dict[str, Any] | NoDocument:
    """Decode a page as a browser does. `content_type` is the HTTP header's value, if the page came with one."""
    if len(content) > size_limit(request):
        return NoDocument("page_too_large")
    encodings = import_extra("w3lib.encoding", feature="Reading HTML", extra="html")
    _, markup = encodings.html_to_unicode(content_type, content, url=fields.get("url"))
    if "\0" in markup and is_binary(markup.encode("ascii", "replace")):
        return NoDocument(NOT_HTML)
    return {**fields, "text": markup}


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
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


FORMAT = Format("html", (".html", ".htm", ".xhtml"), read, is_text=False, is_stream=True)
