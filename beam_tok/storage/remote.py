"""Requests to remote stores: running them concurrently, pausing when throttled, retrying, and reading by ranges."""

import atexit
import bisect
import contextlib
import email.utils
import io
import json
import logging
import math
import os
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import pairwise
from typing import IO, Any, TypeVar

from beam_tok.errors import BeamTokError, RunError
from beam_tok.storage.secrets import redact_urls

logger = logging.getLogger(__name__)


T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 32
_THREAD_NAME = "beam-tok request"
_GRACE_SECONDS = 10

exiting = threading.Event()


def in_background(work: Callable[..., R], *arguments: object) -> Future[R]:
    """Call `work` in a daemon thread, and return its future.

    A thread pool would keep the process from exiting while a store doesn't answer or has asked us to wait.
    """
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


@atexit.register
def let_requests_end() -> None:
    """Give background requests a few seconds to finish before the process exits.

    Python kills daemon threads at exit, and one that is inside Arrow then aborts the process.
    """
    exiting.set()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join(deadline - time.monotonic())


def at_once(
    request: Callable[[T], R],
    items: Iterable[T],
    *,
    room: int = REQUESTS_AT_ONCE,
    cost: Callable[[T], int] = lambda _: 1,
) -> Iterator[R]:
    """Yield `request(item)` for each item in order, like `map`, while the next requests run in the background.

    The costs of the requests that are running or waiting to be yielded add up to at most `room`, unless there is only
    one.
    """
    waiting: deque[tuple[Future[R], int]] = deque()
    for item in items:
        while waiting and (len(waiting) == REQUESTS_AT_ONCE or sum(own for _, own in waiting) + cost(item) > room):
            yield waiting.popleft()[0].result()
        waiting.append((in_background(request, item), cost(item)))
    while waiting:
        yield waiting.popleft()[0].result()


# Throttling. When a store asks for a pause, the whole process waits.

_SHORTEST_WARNED_PAUSE = 2  # seconds
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*(;|$)")
_RESET = re.compile(r";\s*t\s*=\s*(\d+)")
_pause_locks: dict[int, threading.Lock] = {}  # keyed by process id, so that a forked child doesn't inherit a held lock


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of any client's exception, if it has one."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def asked_wait(error: BaseException | None) -> float | None:
    """Return how many seconds a rate limit asks us to wait: 0 if it names no time, and None for any other error."""
    if error is None:
        return None
    status, headers = _reply_of(error)
    if status not in (429, 503):
        return asked_wait(error.__cause__)  # fsspec's file systems wrap their clients' errors
    lowered = {name.lower(): str(value) for name, value in headers.items()}
    named = [*_retry_after(lowered.get("retry-after", "")), *_quota_resets(lowered.get("ratelimit", ""))]
    return max([0, *named])


def _reply_of(error: BaseException) -> tuple[int | None, Mapping[str, Any]]:
    """Return the HTTP status and headers of any client's exception."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's errors hold a dict
        reply = response.get("ResponseMetadata", {})
        return reply.get("HTTPStatusCode"), reply.get("HTTPHeaders", {})
    return status_of(error), getattr(error, "headers", None) or getattr(response, "headers", None) or {}


def _retry_after(header: str) -> list[float]:
    """Parse a Retry-After header, which holds seconds or a date. The list is empty if it holds neither."""
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", header):
        return [float(header)]
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return [email.utils.mktime_tz(date) - time.time()]
    return []


def _quota_resets(header: str) -> list[float]:
    """Return the seconds until each exhausted quota in a RateLimit header is reset.

    In `"api";r=0;t=55`, no calls remain for 55 seconds, rounded down. The Hub also sends the header while calls remain.
    """
    spent = filter(_SPENT_QUOTA.search, header.split(","))
    return [float(reset[1]) + 1 for quota in spent if (reset := _RESET.search(quota))]


def pause(seconds: float, cause: str) -> None:
    """Sleep, and block the next request of every thread in this process. Overlapping pauses don't add up."""
    end = time.monotonic() + seconds
    with _pause_lock():
        if (left := end - time.monotonic()) > 0:
            level = logging.WARNING if left >= _SHORTEST_WARNED_PAUSE else logging.INFO
            logger.log(level, f"Waiting {math.ceil(left):,} s, as the store limits requests ({cause}).")
            time.sleep(left)


def wait_for_pause() -> None:
    """Block while another thread is in `pause`."""
    with _pause_lock():
        pass


def _pause_lock() -> threading.Lock:
    return _pause_locks.setdefault(os.getpid(), threading.Lock())


# Retrying.

ATTEMPTS = 6
FIRST_WAIT = 0.25  # seconds; it doubles with each attempt
PATIENCE = 20 * 60  # seconds that one request may wait for rate limits: four of the Hub's windows
_MOST_DOUBLINGS = 8
# When Common Crawl's server is busy it rejects requests at random. Its advice is up to 1,000 tries, a second apart.
_MOST_WAITS, _DOUBLINGS_WHEN_BUSY = 1000, 2
_WAITS_PER_WARNING = 60


class StoreError(OSError):
    """A store failed or rejected a request. The message holds no secret."""


class RateLimitError(RunError):
    """A store kept asking us to wait. This is not an OSError, since nothing is wrong with the file or access to it."""


_PERMANENT_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    TypeError,
    BeamTokError,
    StoreError,
)


def _is_transient(error: BaseException) -> bool:
    """Return whether an error is transient, so that a retry may succeed."""
    # fsspec's HTTP file system reports every failure as a missing file, with the real one as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error
    if status := status_of(error):
        return status == 408 or status >= 500
    if isinstance(error, ValueError):  # the request was wrong, unless the reply was truncated
        return isinstance(error, json.JSONDecodeError)
    return not isinstance(error, _PERMANENT_ERRORS) and "Credentials" not in type(error).__name__


def _cause_of(error: BaseException) -> BaseException:
    """Return the real error behind one that fsspec has reported as a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def describe_error(error: BaseException) -> str:
    """Return an error's type and message, with secrets removed."""
    cause = _cause_of(error)
    return redact_urls(f"{type(cause).__name__}: {cause}")


def _is_busy_web_server(error: BaseException) -> bool:
    cause = _cause_of(error)
    return status_of(cause) == 503 and type(cause).__module__.startswith("aiohttp")


def _back_off(earlier: int, most_doublings: int = _MOST_DOUBLINGS) -> float:
    """Return the seconds to wait after `earlier` retries: an exponential backoff with jitter."""
    return FIRST_WAIT * (2.0 ** min(earlier, most_doublings) + random.random())


def waiting_out_limits(request: Callable[[], T]) -> T:
    """Make a request, and repeat it after each pause that the store asks for. Other errors are raised unchanged."""
    waits: list[float] = []
    while True:
        wait_for_pause()
        try:
            return request()
        except Exception as error:
            if (asked := asked_wait(error)) is None or exiting.is_set():
                raise
            cause, is_busy = describe_error(error), not asked and _is_busy_web_server(error)
        back_off = _back_off(len(waits), _DOUBLINGS_WHEN_BUSY if is_busy else _MOST_DOUBLINGS)
        seconds = max(asked + FIRST_WAIT * random.random(), back_off)
        if sum(waits) + asked > PATIENCE or len(waits) == _MOST_WAITS:
            more = f", and it asks for {asked:,.0f} s more" if asked else ""
            problem = "The server is still busy" if is_busy else "A rate limit still holds"
            raise RateLimitError(
                f"{problem} after {sum(waits):,.0f} s of waiting{more} ({cause}). A request waits "
                f"{PATIENCE // 60} minutes at most. Later, or with fewer workers, run the same command again."
            )
        if is_busy and len(waits) % _WAITS_PER_WARNING == 5:
            logger.warning(
                f"The server is busy ({cause}). Trying again each second, for up to {PATIENCE // 60} minutes."
            )
        waits.append(seconds)
        pause(seconds, cause)


def _with_retries(request: Callable[[], T]) -> T:
    """Make a request up to `ATTEMPTS` times while it fails with transient errors."""
    for earlier in range(ATTEMPTS - 1):
        try:
            return waiting_out_limits(request)
        except Exception as error:
            if not _is_transient(error) or exiting.is_set():
                raise
        time.sleep(_back_off(earlier))
    return waiting_out_limits(request)


def retrying(request: Callable[[], T]) -> T:
    """Make a request, and retry it after transient errors and rate limits.

    The final error is an OSError with secrets removed, or a `BeamTokError` that already names its fix.
    """
    try:
        return _with_retries(request)
    except (BeamTokError, FileExistsError, StoreError):
        raise
    except Exception as error:
        refused = getattr(_cause_of(error), "status", None) in (401, 403)
        absent = isinstance(error, FileNotFoundError) and not refused and not _is_transient(error)
        raise (FileNotFoundError if absent else StoreError)(describe_error(error)) from None


# Reading a file in few, large requests.

Range = tuple[int, int]
Fetch = Callable[[int, int], bytes]

_SMALLEST_PIECE = 1 << 16
_GROWTH = 4
_LARGEST_GAP = 1 << 20  # a smaller gap between two ranges is fetched with them, to save a request


class RangeReader(io.RawIOBase):
    """A remote file as a seekable stream. It fetches and holds about `piece` bytes at a time, so a retry is cheap.

    Within the `expected` range it fetches whole pieces. Elsewhere requests start small, and grow while the reads are
    sequential.
    """

    def __init__(self, fetch: Fetch, size: int, piece: int, expected: Range = (0, 0)) -> None:
        self._fetch, self._size, self.piece, self._expected = fetch, size, piece, expected
        self._position = 0
        self._held: list[tuple[int, memoryview]] = []  # start and content, sorted by start
        self._reads_ahead = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        content = (self._held_from_here() or self._fetched_from_here(wanted))[:wanted]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        """Read the rest of the file. The inherited method would ask for 8 kB at a time."""
        pieces = []
        while self._position < self._size:
            pieces.append(self.read(self._size - self._position))
        return b"".join(pieces)

    def close(self) -> None:
        self._held = []
        super().close()

    def hold(self, ranges: Iterable[Range]) -> None:
        """Fetch these ranges concurrently, and hold them in place of what was held.

        This turns read-ahead off: a read outside the ranges fetches only its own bytes.
        """
        self._held, self._reads_ahead = [], False
        within = ((max(start, 0), min(end, self._size)) for start, end in ranges)
        requests = joined((start, end) for start, end in within if start < end)
        contents = at_once(lambda request: memoryview(self._fetch(*request)), requests)
        self._held = [(start, content) for (start, _), content in zip(requests, contents, strict=True)]

    def _held_from_here(self) -> memoryview | None:
        if not (after := bisect.bisect(self._held, self._position, key=lambda held: held[0])):
            return None
        start, content = self._held[after - 1]
        return content[self._position - start :]

    def _fetched_from_here(self, wanted: int) -> memoryview:
        start = self._position
        if not self._reads_ahead:
            return memoryview(self._fetch(start, start + wanted))
        end = min(start + max(wanted, self._request_size()), self._size)
        self._held = []  # free the old piece before the next one arrives
        self._held = [(start, memoryview(self._fetch(start, end)))]
        return self._held[0][1]

    def _request_size(self) -> int:
        """Return how many bytes to request from the current position."""
        if self._expected[0] <= self._position < self._expected[1]:
            rest = self._expected[1] - self._position
            return rest if rest < self.piece * 5 // 4 else self.piece
        just_read = [len(content) for start, content in self._held if start + len(content) == self._position]
        return min(_GROWTH * just_read[0] if just_read else _SMALLEST_PIECE, self.piece)


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Merge nearby ranges into fewer requests.

    The gaps that are fetched at most double the bytes (or add 1 MiB), so reading one column doesn't fetch the whole
    table.
    """
    ordered = sorted(ranges)
    gaps = sorted((after[0] - before[1], index) for index, (before, after) in enumerate(pairwise(ordered), 1))
    allowance, bridged = max(sum(end - start for start, end in ordered), _LARGEST_GAP), set()
    for gap, index in gaps:
        allowance -= max(gap, 0)
        if gap > _LARGEST_GAP or allowance < 0:
            break
        bridged.add(index)
    requests: list[Range] = []
    for index, (start, end) in enumerate(ordered):
        if index in bridged:
            requests[-1] = (requests[-1][0], max(end, requests[-1][1]))
        else:
            requests.append((start, end))
    return requests


def ranges_of(stream: IO[bytes]) -> RangeReader | None:
    """Return the `RangeReader` beneath a stream from `Storage.open`, or None if the file is local."""
    raw = getattr(stream, "raw", None)
    return raw if isinstance(raw, RangeReader) else None
