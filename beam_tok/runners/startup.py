"""Starting Beam quickly and quietly, and exiting quickly, in a process that belongs to the command or its pool."""

import atexit
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from beam_tok.runners.beam_internals import OPTIONAL_IMPORTS
from beam_tok.storage.remote import let_requests_end


class _Hiding:
    """An import hook. While it comes first, the libraries that a local run doesn't use seem not to be installed."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in OPTIONAL_IMPORTS:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Hide the libraries that a local run doesn't use, and pause the garbage collector. It halves Beam's import."""
    hiding = _Hiding()
    sys.meta_path.insert(0, hiding)
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(hiding)
        gc.freeze()
        gc.enable()


def import_arrow_quickly() -> None:
    """Import Arrow without pandas, which Arrow looks for once, on first use."""
    with importing_quickly():
        import pyarrow

        pyarrow.array([])


def import_beam_quickly() -> None:
    """Import Beam for a local run. It then lacks the connectors that other runners need."""
    if "apache_beam" not in sys.modules:
        import_arrow_quickly()
        with importing_quickly():
            import apache_beam  # noqa: F401


def silence_beam() -> None:
    """Turn off the logs of Beam and gRPC. Failures reach the user as our own errors."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # it can abort a process that a user's step forks
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL + 1)
    logging.getLogger().addFilter(lambda record: record.name != "root")
    logging.getLogger().addHandler(logging.NullHandler())


def flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def run_exit_handlers() -> None:
    """Do what Python does before an orderly exit, except waiting for threads."""
    atexit.unregister(let_requests_end)  # Ctrl-C must not wait for a store
    if pools := sys.modules.get("concurrent.futures.process"):  # a user's step may keep one, whose processes are joined
        pools._python_exit()
    atexit._run_exitfuncs()  # Beam stops its job server in one
    flush_output()


def exit_at_once(status: int) -> NoReturn:
    """Exit once everything is written. An orderly exit waits for threads, which after a failure may never end."""
    run_exit_handlers()
    os._exit(status)
