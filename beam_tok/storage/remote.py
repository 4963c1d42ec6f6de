"""Talking to a store over a network: retries, and reading in ranges."""

import io
import json
from collections.abc import Callable
from typing import Any, TypeVar

from beam_tok.errors import BeamTokError
from beam_tok.storage.secrets import redact_urls

T = TypeVar("T")

ATTEMPTS = 6
FIRST_WAIT = 0.25  # seconds; it doubles with each attempt
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, TypeError, BeamTokError)


class StoreError(OSError):
    """A store failed, or refused a request. Its message holds no secret."""


def _is_passing(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return False
    # fsspec's HTTP file system reports every failure as a missing file, with the real one as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    if isinstance(error, ValueError):  # a wrong request, unless an answer was cut short
        return isinstance(error, json.JSONDecodeError)
    return not isinstance(error, _FINAL) and "Credentials" not in type(error).__name__


def retrying(request: Callable[[], T]) -> T:
    """Make a request, again and with back-off after a passing fault. Any failure comes out as an OSError."""
    import tenacity

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
        reraise=True,
    )
    try:
        return attempts(request)
    except (BeamTokError, FileExistsError):
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        message = redact_urls(f"{type(cause).__name__}: {cause}")
        refused = getattr(cause, "status", None) in (401, 403)
        absent = isinstance(error, FileNotFoundError) and not refused and not _is_passing(error)
        raise (FileNotFoundError if absent else StoreError)(message) from None


class RangeReader(io.RawIOBase):
    """A remote file, read by one request for each range, so that a fault costs only that range."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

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
        buffer[:wanted] = retrying(lambda: self._exactly(wanted))
        self._position += wanted
        return wanted

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0))  # the inherited one would ask for 8 kB at a time

    def _exactly(self, wanted: int) -> bytes:
        data = self._fetch(self._position, self._position + wanted)
        if len(data) != wanted:
            raise OSError(f"the store sent {len(data):,} bytes where {wanted:,} were asked for")
        return data
