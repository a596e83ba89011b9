"""How much of a Linux machine this user may use: all of it, less what a cgroup or rlimit withholds.

Every start asks, so this reads a few small files and assumes the usual place for cgroups.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_CGROUPS = "/sys/fs/cgroup"


@cache
def memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_cgroup_limits("memory", "memory.limit_in_bytes", "memory.max")])


@cache
def tasks() -> int:
    """Processes and threads."""
    bounds = [_number_in("/proc/sys/kernel/pid_max"), os.sysconf("SC_CHILD_MAX")]
    bounds += _cgroup_limits("pids", "pids.max", "pids.max")
    return min([1 << 22, *(bound for bound in bounds if bound > 0)])


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _cgroup_limits(controller: str, in_v1: str, in_v2: str) -> Iterator[int]:
    """Those of this process's cgroup, and of each above it."""
    for line in _read("/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers in (controller, ""):
            top, name = (f"{_CGROUPS}/{controller}", in_v1) if controllers else (_CGROUPS, in_v2)
            steps = path.rstrip("/").split("/")
            for depth in range(len(steps)):
                if limit := _number_in(f"{top}{'/'.join(steps[: depth + 1])}/{name}"):
                    yield limit


def _number_in(path: str) -> int:
    """0 for a file that is missing, or says "max"."""
    text = _read(path).strip()
    return int(text) if text.isdecimal() else 0


def _read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(os.read(fd, 1 << 14))
        finally:
            os.close(fd)
    except OSError:
        return ""
