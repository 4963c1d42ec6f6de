"""Compiling loops over text. Importing numba takes over a second, so steps import their kernels only when loaded."""

import importlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from beam_tok.errors import import_extra

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

numba = import_extra("numba", feature="curate", extra="curate")
_events: Any = importlib.import_module("numba.core.event")


class _Notice(_events.Listener):
    """Says once why nothing seems to happen. numba sends no event for a kernel that it finds in its cache."""

    is_given = False

    def on_start(self, event: Any) -> None:
        if not self.is_given and event.data["dispatcher"].py_func.__module__.startswith("beam_tok."):
            self.is_given = True
            logger.warning("Compiling the curate steps, which takes up to a minute. Later runs reuse the result.")

    def on_end(self, event: Any) -> None:
        pass


_events.register("numba:compile", _Notice())


def kernel(function: F) -> F:
    """Compiled on first use and cached on the disk. It runs without the GIL."""
    return cast(F, numba.njit(cache=True, nogil=True)(function))
