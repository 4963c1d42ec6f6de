"""The `kernel` decorator, which compiles a function with numba and caches the result on disk."""

import contextlib
import importlib
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from beam_tok.errors import import_extra

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

numba = import_extra("numba", feature="curate", extra="curate")
_events: Any = importlib.import_module("numba.core.event")


class _NotCached(BaseException):  # numba would reword an Exception
    pass


class _Notice(_events.Listener):
    """Logs once that kernels are being compiled, to explain the wait. Cached kernels send no event."""

    is_given = False
    may_compile = True

    def on_start(self, event: Any) -> None:
        if not event.data["dispatcher"].py_func.__module__.startswith("beam_tok."):
            return
        if not self.may_compile:
            raise _NotCached
        if not self.is_given:
            self.is_given = True
            logger.warning("Compiling the curate steps, which takes up to a minute. Later runs reuse the result.")

    def on_end(self, event: Any) -> None:
        pass


_events.register("numba:compile", _Notice())


@contextlib.contextmanager
def only_from_cache() -> Iterator[None]:
    """Leave the `with` block at the first kernel that would have to be compiled. No other thread may be running."""
    _Notice.may_compile = False
    try:
        with contextlib.suppress(_NotCached):
            yield
    finally:
        _Notice.may_compile = True


def _private_cache_folder() -> str | None:
    """Make a temporary folder that only this user can reach, since numba runs the code that it finds there."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            folder = os.path.join(tempfile.gettempdir(), f"beam-tok-numba-{os.getuid()}")
            os.makedirs(folder, 0o700, exist_ok=True)
            found = os.lstat(folder)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                return folder
    return None


def kernel(function: F) -> F:
    """Compile a function on first use, to run without the GIL. The result is cached on the disk if that is possible."""
    cached = numba.njit(cache=True, nogil=True)
    try:
        return cast(F, cached(function))
    except RuntimeError:  # numba can write neither beside the package nor in the home folder
        if folder := _private_cache_folder():
            numba.config.CACHE_DIR = folder
            with contextlib.suppress(RuntimeError):
                return cast(F, cached(function))
    return cast(F, numba.njit(nogil=True)(function))
