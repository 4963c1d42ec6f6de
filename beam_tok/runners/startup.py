"""Starting Beam quickly and quietly, and ending without it, in a process that is ours alone."""

import atexit
import gc
import logging
import os
import sys
from typing import NoReturn

from beam_tok.runners.beam_internals import OPTIONAL_IMPORTS, end_bundles_promptly, import_local_runner
from beam_tok.storage.remote import let_requests_end


class _Hiding:
    """While it stands first on the import path, the unused libraries seem not to be installed."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in OPTIONAL_IMPORTS:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def import_beam_quickly() -> None:
    """For a local run only. It takes about half the time of a plain import."""
    if "apache_beam" in sys.modules:
        return
    hiding = _Hiding()
    sys.meta_path.insert(0, hiding)
    gc.disable()
    try:
        import_local_runner()
        end_bundles_promptly()
        import pyarrow

        pyarrow.array([])  # Arrow looks for pandas once, on first use
    finally:
        sys.meta_path.remove(hiding)
        gc.freeze()
        gc.enable()


def silence_beam() -> None:
    """Failures reach the user as our own errors, so Beam's log of them is noise."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # it can abort a process that a user's step forks
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL + 1)
    logging.getLogger().addFilter(lambda record: record.name != "root")
    logging.getLogger().addHandler(logging.NullHandler())


def flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def exit_at_once(status: int) -> NoReturn:
    """For when everything is written. An orderly exit waits for Beam's threads, which after a failure may never end."""
    atexit.unregister(let_requests_end)  # Ctrl-C waits for no store
    if pools := sys.modules.get("concurrent.futures.process"):  # a user's step may keep one, whose processes are joined
        pools._python_exit()
    atexit._run_exitfuncs()  # Beam stops its job server in one
    flush_output()
    os._exit(status)
