"""Two kinds of compiled function: the few that Python calls, and the many small ones that those are made of."""

import importlib
import zlib
from pathlib import Path
from typing import cast

from beam_tok.curation.compiled import F, kernel, numba

trailing_zeros = importlib.import_module("numba.cpython.unsafe.numbers").trailing_zeros

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def entry(function: F) -> F:
    """A kernel whose cache is named after this whole folder, since numba sees no change in another file's callee."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    return kernel(function)


def part(function: F) -> F:
    """Called by kernels only. It can't allocate, and so spends no time on counting references to arrays."""
    return cast(F, numba.extending.register_jitable(_nrt=False, no_cfunc_wrapper=True, error_model="numpy")(function))
