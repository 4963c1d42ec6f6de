"""Which launch may write to an output.

A launch claims the output by writing its name to a file, and every writer checks that file before each change. So the
latest launch wins, and a killed one leaves no lock to clean up.

A writer makes a temporary file, checks the owner, and renames the file. A new owner first removes all temporary files,
so on a disk no late rename can succeed. An object store can't cancel an upload, so there `writing.py` takes a late file
back. If the old launch dies just then, only the file's size or `verify` shows the fault.
"""

import contextlib
import socket
import uuid
from dataclasses import replace
from typing import Self

import psutil
import xxhash
from pydantic import ValidationError

from beam_tok.errors import RunError
from beam_tok.output.folder import WORK, Folder
from beam_tok.output.manifest import InnerPath, Stored

OWNER = f"{WORK}/owner"


def _this_machine() -> str:
    return xxhash.xxh3_64_hexdigest(socket.gethostname().encode())


class Owner(Stored):
    """The launch that claimed the output last."""

    run: InnerPath
    launch: str  # a random name for one command; a run that is resumed has several launches
    machine: str  # a hash of the host name
    process: int
    started: float  # when the process started, since its id may be used again

    @classmethod
    def this_launch(cls, run: str) -> Self:
        me = psutil.Process()
        return cls(run=run, launch=uuid.uuid4().hex, machine=_this_machine(), process=me.pid, started=me.create_time())

    @property
    def is_another_live_process(self) -> bool:
        """Whether the launcher is another process that still runs. This is always false on another machine."""
        with contextlib.suppress(psutil.Error):
            theirs = psutil.Process(self.process)
            is_alive = abs(theirs.create_time() - self.started) < 2 and theirs.status() != psutil.STATUS_ZOMBIE
            return self.machine == _this_machine() and is_alive and theirs.pid != psutil.Process().pid
        return False


def read_owner(folder: Folder) -> Owner | None:
    try:
        return Owner.model_validate_json(folder.read_if_present(OWNER) or b"")
    except ValidationError:  # it is missing or damaged
        return None


def taken_over(folder: Folder) -> RunError:
    """Return the error for a launch whose output has been claimed by another."""
    return RunError(f"Another run has taken over {folder.url}, so this one stops. Give each run its own output.")


def check_owned(folder: Folder, launch: str) -> None:
    owner = read_owner(folder)
    if owner is None or owner.launch != launch:
        raise taken_over(folder)


def while_owned(folder: Folder, launch: str) -> Folder:
    """Return the same folder, with a guard that stops every change once another launch has claimed it."""
    return replace(folder, guard=lambda: check_owned(folder, launch))
