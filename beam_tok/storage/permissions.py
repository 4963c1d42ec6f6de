"""Setting the permissions of local scratch folders, so that they are no more readable than the output.

A folder's mode protects everything below it, so its files keep the modes that the umask gives them.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path

_HAS_MODES = os.name == "posix"
_READ, _WRITE, _ENTER = 0o5, 0o7, 0o1  # reading and writing include the right to enter


def own_name(name: str) -> str:
    """Add the user's id to a name, for a folder in a place that several users share."""
    return f"{name}-{os.geteuid()}" if _HAS_MODES else name


def make_private(folder: str) -> None:
    """Make a folder that only this user can enter. Raise an error if it exists and belongs to another user."""
    os.makedirs(folder, 0o700, exist_ok=True)
    if _HAS_MODES and os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, f"{folder} belongs to another user")


def _shared_bits(place: str, group: int, right: int) -> int:
    """Return the group's mode bits if it has `right` in the folder `place`, and the others' bits if they have it."""
    real = Path(place).resolve()
    bits = stat.S_IRWXG | stat.S_IRWXO
    for folder, needed in ((real, right), *((parent, _ENTER) for parent in real.parents)):
        status = folder.stat()
        if status.st_mode & needed != needed:
            bits &= ~stat.S_IRWXO
        if (status.st_mode >> 3 if status.st_gid == group else status.st_mode) & needed != needed:
            bits &= ~stat.S_IRWXG
    return bits


def restrict(folder: str, output: Sequence[str]) -> None:
    """Close a folder to the group and to others, unless they can read all the folders in `output`.

    For a remote output, `output` is empty, since no mode says who can read it. The folder then stays open only to a
    group that may write to it.
    """
    if not _HAS_MODES:
        return
    status = os.stat(folder)
    closed = 0 if output else stat.S_IRWXO | (0 if status.st_mode & stat.S_IWGRP else stat.S_IRWXG)
    for place in output:
        closed |= (stat.S_IRWXG | stat.S_IRWXO) & ~_shared_bits(place, status.st_gid, _READ)
    if status.st_mode & closed:
        os.chmod(folder, stat.S_IMODE(status.st_mode) & ~closed)


def share_with_writers(folder: str, output: str) -> None:
    """Open a new private folder to those who can write to the output. A cluster's workers may run as another user."""
    if not _HAS_MODES:
        return
    group = os.stat(output).st_gid
    if bits := _shared_bits(output, group, _WRITE):
        with contextlib.suppress(PermissionError):  # this user isn't in that group, so the folder stays private
            os.chown(folder, -1, group)
            os.chmod(folder, stat.S_IRWXU | stat.S_ISGID | bits)
