"""How many cores and how much memory this process may use, and how much memory a worker needs.

Beam's own count of cores is the host's, even in a container, so this module also reads the limits of Linux's control
groups (cgroups), in both of their versions. Not every Slurm cluster enforces a job's share of a node that way, so it
reads Slurm's variables too.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The file that holds a group's limit, and the line of memory.stat that counts what the kernel can't reclaim.
_MEMORY_FILES = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}

_WORKER_BYTES = 600 * 10**6
_WORKER_BLOCKS = 16  # four of them for what is fetched and uploaded beside the work


def worker_memory(block_size: int) -> int:
    """Return the bytes to allow for one worker, on any runner."""
    return _WORKER_BYTES + _WORKER_BLOCKS * block_size


def usable_cores() -> int:
    """Return the number of cores that this process may run on, or its CPU quota or Slurm's share if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _from_slurm("CPUS_ON_NODE") or cores)
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # the file is the other version's, or says "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def usable_memory() -> int:
    """Return the bytes that this process and its children can still take, within all the limits that it has."""
    import psutil

    usable: int = psutil.virtual_memory().available
    if cpus := _from_slurm("CPUS_ON_NODE"):  # salloc sets the next two on the login node as well
        mebibytes = _from_slurm("MEM_PER_NODE") or _from_slurm("MEM_PER_CPU") * cpus
        usable = min(usable, (mebibytes << 20) - psutil.Process().memory_info().rss) if mebibytes else usable
    for group in _control_groups("memory"):
        for name, in_use in _MEMORY_FILES.items():
            with contextlib.suppress(OSError, ValueError):  # the file is the other version's, or says "max"
                usable = min(usable, int((group / name).read_text()) - _memory_statistic(group, in_use))
    return max(usable, 0)


def _from_slurm(name: str) -> int:
    """Return a number that Slurm gives a job in its environment, or 0."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _memory_statistic(group: Path, name: str) -> int:
    try:
        lines = (group / "memory.stat").read_text().splitlines()
    except OSError:  # some sandboxes give only the limit
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of the groups above it, since each of them can set a limit.

    Some may not exist: a container often sees its own group at the root, under whatever path the host gives it.
    """
    try:
        lines = os.fsdecode(_OWN_GROUPS.read_bytes()).splitlines()
    except OSError:  # only Linux has the file
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # version 2 names no controllers
            root, own = _GROUPS / controller if controllers else _GROUPS, Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))
