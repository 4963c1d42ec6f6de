"""Compiling loops over text. Importing numba takes over a second, so steps import their kernels only when loaded."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from beam_tok.errors import import_extra

F = TypeVar("F", bound=Callable[..., Any])

numba = import_extra("numba", feature="curate", extra="curate")


def kernel(function: F) -> F:
    """Compiled on first use and cached on the disk. It runs without the GIL."""
    return cast(F, numba.njit(cache=True, nogil=True)(function))
