"""Telling that a store asks for a pause, and making the whole process keep it."""

import contextlib
import email.utils
import logging
import math
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)

_WORTH_A_WARNING = 2  # seconds
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*(;|$)")
_RESET = re.compile(r";\s*t\s*=\s*(\d+)")
_gates: dict[int, threading.Lock] = {}  # by process: a forked child must not inherit a closed one


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def asked_wait(error: BaseException | None) -> float | None:
    """The seconds for which a failure asks us to stay away: 0 if it names no time, None for any other fault."""
    if error is None:
        return None
    status, headers = _reply_of(error)
    if status not in (429, 503):
        return asked_wait(error.__cause__)  # fsspec's file systems wrap their clients' errors
    lowered = {name.lower(): str(value) for name, value in headers.items()}
    named = [*_retry_after(lowered.get("retry-after", "")), *_quota_resets(lowered.get("ratelimit", ""))]
    return max([0, *named])


def _reply_of(error: BaseException) -> tuple[int | None, Mapping[str, Any]]:
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's
        reply = response.get("ResponseMetadata", {})
        return reply.get("HTTPStatusCode"), reply.get("HTTPHeaders", {})
    return status_of(error), getattr(error, "headers", None) or getattr(response, "headers", None) or {}


def _retry_after(header: str) -> list[float]:
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", header):
        return [float(header)]
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return [email.utils.mktime_tz(date) - time.time()]
    return []


def _quota_resets(header: str) -> list[float]:
    """`"api";r=0;t=55` has no calls left for 55 whole seconds. The Hub sends the header while some are left, too."""
    spent = filter(_SPENT_QUOTA.search, header.split(","))
    return [float(reset[1]) + 1 for quota in spent if (reset := _RESET.search(quota))]


def pause(seconds: float, cause: str) -> None:
    """Hold every thread's next request back. Pauses that overlap don't add up."""
    end = time.monotonic() + seconds
    with _gate():
        if (left := end - time.monotonic()) > 0:
            level = logging.WARNING if left >= _WORTH_A_WARNING else logging.INFO
            logger.log(level, f"Waiting {math.ceil(left):,} s, as the store limits requests ({cause}).")
            time.sleep(left)


def wait_for_pause() -> None:
    with _gate():
        pass


def _gate() -> threading.Lock:
    return _gates.setdefault(os.getpid(), threading.Lock())
