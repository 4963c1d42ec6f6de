"""Talking to a store over a network: which faults pass, and how long to wait."""

import json
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from beam_tok.errors import BeamTokError, RunError
from beam_tok.storage.concurrency import exiting
from beam_tok.storage.secrets import redact_urls
from beam_tok.storage.throttling import asked_wait, pause, status_of, wait_for_pause

logger = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 6
FIRST_WAIT = 0.25  # seconds; it doubles with each attempt
PATIENCE = 20 * 60  # seconds that one request may spend on rate limits: four of the Hub's windows
_MOST_DOUBLINGS = 8
# Common Crawl's server refuses everyone at random when it is busy, and asks for up to 1,000 tries, a second apart.
_MOST_WAITS, _DOUBLINGS_WHEN_BUSY = 1000, 2
_WAITS_IN_A_WARNING = 60


class StoreError(OSError):
    """A store failed, or refused a request. Its message holds no secret."""


class RateLimitError(RunError):
    """A store kept asking us to wait. It is no OSError, since nothing is wrong with the file or with access to it."""


_FINAL = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, TypeError, BeamTokError, StoreError)


def _is_passing(error: BaseException) -> bool:
    # fsspec's HTTP file system reports every failure as a missing file, with the real one as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error
    if status := status_of(error):
        return status == 408 or status >= 500
    if isinstance(error, ValueError):  # a wrong request, unless an answer was cut short
        return isinstance(error, json.JSONDecodeError)
    return not isinstance(error, _FINAL) and "Credentials" not in type(error).__name__


def _cause_of(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _described(error: BaseException) -> str:
    cause = _cause_of(error)
    return redact_urls(f"{type(cause).__name__}: {cause}")


def _is_busy_web_server(error: BaseException) -> bool:
    cause = _cause_of(error)
    return status_of(cause) == 503 and type(cause).__module__.startswith("aiohttp")


def _back_off(earlier: int, most_doublings: int = _MOST_DOUBLINGS) -> float:
    return FIRST_WAIT * (2.0 ** min(earlier, most_doublings) + random.random())


def waiting_out_limits(request: Callable[[], T]) -> T:
    """Make a request, again whenever the store has asked for a pause. Other failures come out as they are."""
    waits: list[float] = []
    while True:
        wait_for_pause()
        try:
            return request()
        except Exception as error:
            if (asked := asked_wait(error)) is None or exiting.is_set():
                raise
            cause, is_busy = _described(error), not asked and _is_busy_web_server(error)
        back_off = _back_off(len(waits), _DOUBLINGS_WHEN_BUSY if is_busy else _MOST_DOUBLINGS)
        seconds = max(asked + FIRST_WAIT * random.random(), back_off)
        if sum(waits) + asked > PATIENCE or len(waits) == _MOST_WAITS:
            more = f", and it asks for {asked:,.0f} s more" if asked else ""
            problem = "The server is still busy" if is_busy else "A rate limit still holds"
            raise RateLimitError(
                f"{problem} after {sum(waits):,.0f} s of waiting{more} ({cause}). A request waits "
                f"{PATIENCE // 60} minutes at most. Later, or with fewer workers, run the same command again."
            )
        if is_busy and len(waits) % _WAITS_IN_A_WARNING == 5:
            logger.warning(
                f"The server is busy ({cause}). Trying again each second, for up to {PATIENCE // 60} minutes."
            )
        waits.append(seconds)
        pause(seconds, cause)


def _despite_faults(request: Callable[[], T]) -> T:
    for earlier in range(ATTEMPTS - 1):
        try:
            return waiting_out_limits(request)
        except Exception as error:
            if not _is_passing(error) or exiting.is_set():
                raise
        time.sleep(_back_off(earlier))
    return waiting_out_limits(request)


def retrying(request: Callable[[], T]) -> T:
    """Make a request, again after a passing fault or a rate limit. A failure is an OSError, or has its own advice."""
    try:
        return _despite_faults(request)
    except (BeamTokError, FileExistsError, StoreError):
        raise
    except Exception as error:
        refused = getattr(_cause_of(error), "status", None) in (401, 403)
        absent = isinstance(error, FileNotFoundError) and not refused and not _is_passing(error)
        raise (FileNotFoundError if absent else StoreError)(_described(error)) from None
