"""Compiling a perimeter to what the guest does as it boots."""

import marshal
import os
import resource
import sys
from collections.abc import Mapping

from cerco.backends.microvm.guest.boot import Limits
from cerco.backends.microvm.guest.view import Layout
from cerco.backends.microvm.layout import REFUSALS, GuestLayout
from cerco.core.linux import run_files, seccomp
from cerco.core.linux.run_files import mount_size
from cerco.core.policy.limits import LIMITS
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.run_setup import PIPE_NAME

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_COUNTERS = {"memory": ("memory.events", b"oom_kill"), "processes": ("pids.events", b"max")}
_CPU_PERIOD = 100_000  # microseconds


def for_guest(perimeter: Perimeter, layout: GuestLayout) -> object:
    """Returns what `guest.boot.main` unpacks."""
    mounts: Layout = (*layout,)  # marshal takes no named tuple
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    account = (os.geteuid(), os.getegid(), _umask(), open_files, os.uname().nodename)
    program = seccomp.compile_filter(REFUSALS, os.uname().machine)
    limits = _limits(perimeter.limits, list(layout.private))
    return mounts, account, limits, program, f"{run_files.INSIDE}/{PIPE_NAME}"


def _limits(limits: Mapping[str, float], private: list[str]) -> Limits:
    """The machine's size is the outer bound. A cgroup in it is exact, and tells what was hit."""
    if not limits:
        return {}, [], b""
    settings = {}
    if "memory" in limits:
        settings["memory.max"] = str(int(limits["memory"]))
    if "processes" in limits:
        settings["pids.max"] = str(int(limits["processes"]) + 1)  # the init
    if "cpu" in limits:
        settings["cpu.max"] = f"{round(limits['cpu'] * _CPU_PERIOD)} {_CPU_PERIOD}"
    told = dict(limits)
    if mount_size(limits) != limits.get("tmp_size", 0):
        told["tmp_size"] = 0  # `memory` has sized it
    counted = {LIMITS.index(name) + 1: each for name, each in _COUNTERS.items() if name in limits}
    request = (
        {LIMITS.index(name) + 1: value for name, value in told.items()},
        list[int](),
        list[int](),
        {resource.RLIMIT_FSIZE: int(limits["file_size"])} if "file_size" in limits else {},
        {number: line for number, (_, line) in counted.items()},
        private,
        "",
        list[str](),
    )
    return settings, [file for file, _ in counted.values()], b"limit " + marshal.dumps(request)


def _umask() -> int:
    """Asking the kernel for it would change it for a moment, in every thread."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
