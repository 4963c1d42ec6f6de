"""The decorators `kernel` and `helper`, which compile functions with numba. Kernels are cached on the disk.

A user's first run waits for the compiler. Each NumPy function that a kernel calls is compiled along with it, and even
`np.empty` or an assignment to a slice takes longer than a loop does. So kernels should leave those to their callers.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from beam_tok.errors import import_extra

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

numba = import_extra("numba", feature="curate", extra="curate")
_events: Any = importlib.import_module("numba.core.event")
_compiler: Any = importlib.import_module("numba.core.compiler")
_codegen: Any = importlib.import_module("numba.core.codegen")
_runtime: Any = importlib.import_module("numba.core.runtime")
_Function: Any = numba.core.types.BaseFunction
_find_call_type = _Function.get_call_type

_may_compile = ContextVar("may_compile", default=True)


class _NotCached(BaseException):  # numba would reword an Exception
    pass


@functools.cache
def announce_compiling() -> None:
    """Explain the wait, once in each process."""
    logger.warning("Compiling the curate steps, which takes some seconds. Later runs reuse the result.")


@functools.cache
def _remembered_call_type(function: Any, context: Any, arguments: tuple[Any, ...]) -> Any:
    return _find_call_type(function, context, arguments, {})


def _call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    if keywords:
        return _find_call_type(function, context, arguments, keywords)
    return _remembered_call_type(function, context, tuple(arguments))


class _Listener(_events.Listener):
    """Is told when numba compiles a kernel, which it does for one thread at a time. Cached kernels send no event.

    For that time it pauses the garbage collector, and has numba remember the type of an operator's result, which numba
    would work out many times over. Together, those save a fifth of the time.
    """

    def on_start(self, event: Any) -> None:
        if not event.data["dispatcher"].py_func.__module__.startswith("beam_tok."):
            return
        if not _may_compile.get():
            raise _NotCached
        announce_compiling()
        event.data["before"] = gc.isenabled(), _Function.get_call_type
        gc.disable()
        _Function.get_call_type = _call_type

    def on_end(self, event: Any) -> None:
        if "before" in event.data:
            was_collecting, _Function.get_call_type = event.data.pop("before")
            if was_collecting:
                gc.enable()


_events.register("numba:compile", _Listener())


@contextlib.contextmanager
def only_from_cache() -> Iterator[None]:
    """Leave the `with` block at the first kernel that this thread would have to compile."""
    token = _may_compile.set(False)
    try:
        with contextlib.suppress(_NotCached):
            yield
    finally:
        _may_compile.reset(token)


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


def _load_cached(cache: Any, signature: Any, context: Any) -> Any:
    """Load a kernel from its cache. numba would first set up its whole compiler, which takes 0.2 s of each run."""
    _runtime.rtsys.initialize(context)  # its allocator is all that a compiled kernel needs
    with cache._guard_against_spurious_io_errors():
        return cache._load_overload(signature, context)


def kernel(function: F) -> F:
    """Compile a function on first use, to run without the GIL. The result is cached on the disk if that is possible."""
    options = {"nogil": True, "no_cfunc_wrapper": True}

    def cached(function: F) -> Any:
        dispatcher = numba.njit(cache=True, **options)(function)
        if hasattr(cache := getattr(dispatcher, "_cache", None), "_load_overload"):
            cache.load_overload = functools.partial(_load_cached, cache)  # type: ignore[union-attr]
        return dispatcher

    try:
        return cast(F, cached(function))
    except RuntimeError:  # numba can write neither beside the package nor in the home folder
        if folder := _private_cache_folder():
            numba.config.CACHE_DIR = folder
            with contextlib.suppress(RuntimeError):
                return cast(F, cached(function))
    return cast(F, numba.njit(**options)(function))


class _HelperLibrary(_codegen.JITCodeLibrary):
    """Holds a helper's code until a kernel links it in.

    numba would optimize each function with all that it calls, and make machine code of them, at every level of calls.
    Only a kernel's machine code ever runs. If numba renames these methods, compiling is slower but still right.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # numba would set up an optimizer even for each function that the code only declares.
        super()._optimize_functions(SimpleNamespace(functions=[f for f in module.functions if not f.is_declaration]))

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def helper(function: F) -> F:
    """Mark a function that only kernels call, which is compiled as a part of them. Python can still call it uncompiled.

    It can't allocate or return an array, which saves numba's reference counting. Division by zero raises no error.
    """

    @functools.cache
    def compiled(*types: Any) -> Any:
        target = numba.core.registry.cpu_target
        flags = _compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.nrt, flags.error_model = False, "numpy"
        library = _HelperLibrary(target.target_context.codegen(), function.__qualname__)
        contexts = target.typing_context, target.target_context
        return _compiler.compile_extra(*contexts, function, types, None, flags, {}, library)

    def signature(*types: Any) -> Any:
        return compiled(*map(numba.types.unliteral, types)).signature  # a constant argument gets no version of its own

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    signature.pysig = inspect.signature(function)  # type: ignore[attr-defined]
    numba.extending.type_callable(function)(lambda context: signature)
    numba.extending.lower_builtin(function, numba.types.VarArg(numba.types.Any))(call)
    return function
