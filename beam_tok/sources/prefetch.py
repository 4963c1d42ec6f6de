"""Fetching remote input in few, large requests, and many small files side by side."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

from beam_tok.block import File, Span, Unit
from beam_tok.errors import BeamTokError
from beam_tok.sources.records import measured
from beam_tok.storage import Entry, Storage, is_local
from beam_tok.storage.files import PIECE
from beam_tok.storage.remote import Fetch, Range, at_once

_LAST_LINE = 1 << 18  # a span's last line goes on past its end
_SMALL_FILE = 1 << 20


@dataclass(frozen=True)
class _Expecting(Storage):
    """For one span of a file, all of which will be read."""

    piece: int = PIECE
    expected: Range = (0, 0)

    def open(self, url: str, size: int, *_: Any, **__: Any) -> IO[bytes]:
        return super().open(url, size, self.piece, self.expected)


@dataclass(frozen=True)
class _Holding(Storage):
    """For one file that has been fetched, and then described."""

    content: bytes = b""
    entry: Entry | None = None
    error: OSError | None = None  # raised when the file's turn comes, so that errors come in the files' order

    def stat(self, url: str) -> Entry | None:
        return super().stat(url) if self.error else self.entry

    def open(self, url: str, size: int, *_: Any, **__: Any) -> IO[bytes]:
        if self.error:
            raise self.error
        return io.BufferedReader(cast("io.RawIOBase", io.BytesIO(self.content)), _SMALL_FILE)


@dataclass(frozen=True)
class _Remembering(Storage):
    """For one file that is read twice in the same way."""

    fetch: Fetch | None = None

    def fetcher(self, url: str) -> Fetch:
        assert self.fetch is not None
        return self.fetch


def fetched(unit: Unit, storage: Storage, ahead: int) -> Iterator[tuple[Span, Storage]]:
    """Each span, with the storage to read it through. About `ahead` bytes are fetched before they are wanted."""
    spans, piece = unit.spans, max(ahead, PIECE)
    # A table's other columns may be most of it, and are not worth fetching.
    is_mostly_text = sum(span.file.size for span in spans) <= 2 * unit.size

    def comes_whole(span: Span) -> bool:
        file = span.file
        fits = file.size <= (piece if is_mostly_text or file.format != "parquet" else _SMALL_FILE)
        return fits and span.end is None and not (file.download or is_local(file.path))

    def prepare(span: Span) -> tuple[Span, Storage]:
        if comes_whole(span):
            return span, _whole(span.file, storage)
        expected = (max(span.start - 1, 0), (span.end or span.file.size) + _LAST_LINE)
        return span, _Expecting(storage.options, storage.signed_urls, piece, expected)

    def measure(span: Span) -> Span:
        return span._replace(file=measured(span.file, storage))

    if not ahead or all(is_local(span.file.path) for span in spans):
        return ((measure(span), storage) for span in spans)
    return at_once(prepare, at_once(measure, spans), room=piece, cost=lambda span: span.file.size * comes_whole(span))


def _whole(file: File, storage: Storage) -> Storage:
    try:
        content = storage.fetcher(file.path)(0, file.size) if file.size else b""
        entry = None if file.path.startswith("hf://") else storage.stat(file.path)  # the Hub's are pinned to a commit
    except OSError as error:
        return _Holding(storage.options, storage.signed_urls, error=error)
    return _Holding(storage.options, storage.signed_urls, content, entry)


def rehearsed(
    files: Iterable[File], storage: Storage, look: Callable[[File, Storage], object]
) -> Iterator[tuple[File, Storage]]:
    """Each file, with a storage that already has what `look` reads of it. Remote files are tried side by side."""

    def rehearse(file: File) -> tuple[File, Storage]:
        file = measured(file, storage)
        if file.download or is_local(file.path):
            return file, storage
        fetch = functools.lru_cache(4)(storage.fetcher(file.path))
        remembering = _Remembering(storage.options, storage.signed_urls, fetch)
        with contextlib.suppress(BeamTokError):  # the real look meets it again, in its turn
            look(file, remembering)
        return file, remembering

    return at_once(rehearse, files, room=8 * PIECE, cost=lambda file: min(file.size, PIECE))
