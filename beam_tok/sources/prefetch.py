"""Fetching remote input ahead of its use: large files in few requests, and small files concurrently.

Each file is handed on with a `Storage` of its own that holds what was fetched, so readers need not know about
prefetching.
"""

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

_LAST_LINE = 1 << 18  # bytes fetched past a span's end, since its last line continues there
_SMALL_FILE = 1 << 20


@dataclass(frozen=True)
class _SpanStorage(Storage):
    """Storage for one span that will be read to its end, and so is fetched in large pieces."""

    piece: int = PIECE
    expected: Range = (0, 0)

    def open(self, url: str, size: int, *_: Any, **__: Any) -> IO[bytes]:
        return super().open(url, size, self.piece, self.expected)


@dataclass(frozen=True)
class _FetchedStorage(Storage):
    """Storage for one file that was fetched whole. `entry` was looked up after the fetch."""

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
class _CachingStorage(Storage):
    """Storage for one file that is read twice in the same way, so that the second time needs no request."""

    fetch: Fetch | None = None

    def fetcher(self, url: str) -> Fetch:
        assert self.fetch is not None
        return self.fetch


def prefetch_spans(unit: Unit, storage: Storage, ahead: int) -> Iterator[tuple[Span, Storage]]:
    """Yield each span of a unit with the storage to read it from. About `ahead` bytes are fetched in advance."""
    spans, piece = unit.spans, max(ahead, PIECE)
    # If most of a Parquet file is in columns that aren't read, fetching it whole would be wasteful.
    is_mostly_text = sum(span.file.size for span in spans) <= 2 * unit.size

    def is_fetched_whole(span: Span) -> bool:
        file = span.file
        fits = file.size <= (piece if is_mostly_text or file.format != "parquet" else _SMALL_FILE)
        return fits and span.end is None and not (file.download or is_local(file.path))

    def prepare(span: Span) -> tuple[Span, Storage]:
        if is_fetched_whole(span):
            return span, _fetch_whole(span.file, storage)
        expected = (max(span.start - 1, 0), (span.end or span.file.size) + _LAST_LINE)
        return span, _SpanStorage(storage.options, storage.signed_urls, piece, expected)

    def measure(span: Span) -> Span:
        return span._replace(file=measured(span.file, storage))

    if not ahead or all(is_local(span.file.path) for span in spans):
        return ((measure(span), storage) for span in spans)
    return at_once(
        prepare, at_once(measure, spans), room=piece, cost=lambda span: span.file.size * is_fetched_whole(span)
    )


def _fetch_whole(file: File, storage: Storage) -> Storage:
    try:
        content = storage.fetcher(file.path)(0, file.size) if file.size else b""
        # A Hub path names a commit, so it can't change.
        entry = None if file.path.startswith("hf://") else storage.stat(file.path)
    except OSError as error:
        return _FetchedStorage(storage.options, storage.signed_urls, error=error)
    return _FetchedStorage(storage.options, storage.signed_urls, content, entry)


def prefetch_samples(
    files: Iterable[File], storage: Storage, read: Callable[[File, Storage], object]
) -> Iterator[tuple[File, Storage]]:
    """Yield each file with a storage that has cached what `read` reads from it.

    To fill the cache, `read` is called on remote files concurrently, and its results are discarded.
    """

    def warm_cache(file: File) -> tuple[File, Storage]:
        file = measured(file, storage)
        if file.download or is_local(file.path):
            return file, storage
        fetch = functools.lru_cache(4)(storage.fetcher(file.path))
        caching = _CachingStorage(storage.options, storage.signed_urls, fetch)
        with contextlib.suppress(BeamTokError):  # the caller's own read raises it again, in the files' order
            read(file, caching)
        return file, caching

    return at_once(warm_cache, files, room=8 * PIECE, cost=lambda file: min(file.size, PIECE))
