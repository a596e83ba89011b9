"""A cgroup of Cerco's own around a sandbox. No existing cgroup's settings are ever changed.

The files are those of the kernel's admin-guide/cgroup-v2 and admin-guide/cgroup-v1.
"""

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cerco.core.host.files import Descriptor, read_small
from cerco.core.host.paths import ancestors, is_within, name_of

CONTROLLERS = {"memory": "memory", "processes": "pids", "cpu": "cpu"}
CPU_PERIOD = 100_000  # microseconds

_V2_FILES = {"memory": "memory.max", "processes": "pids.max", "cpu": "cpu.max"}
_PREFIX = "cerco-"
_EMPTYING_SECONDS = 1


class Cgroup(NamedTuple):
    folder: str
    is_v2: bool

    def counter(self, limit: str) -> tuple[str, bytes] | None:
        """The file, and the line in it, that count how often the limit was hit."""
        if limit == "memory":
            name = "memory.events" if self.is_v2 else "memory.oom_control"
            return f"{self.folder}/{name}", b"oom_kill"
        return (f"{self.folder}/pids.events", b"max") if limit == "processes" else None


def name_for(group: str) -> str:
    return _PREFIX + group


def cgroups_of(process: int | str = "self") -> dict[str, tuple[str, str]]:
    """By controller, with "" for v2: the folder of the process's cgroup, and of the hierarchy."""
    paths: dict[str, str] = {}
    for line in _read(f"/proc/{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    found = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if system.startswith("cgroup"):
            root, top = mount.split()[3:5]
            is_v2 = system.startswith("cgroup2")
            for controller in [""] if is_v2 else system.split()[-1].split(","):
                path = paths.get(controller, "..")
                if is_within(path, root) and ".." not in path:
                    found[controller] = ((top + path[len(root.rstrip("/")) :]).rstrip("/"), top)
    return found


def parents_for(limits: Iterable[str]) -> dict[str, Cgroup]:
    """For each limit that can have one, where this user may make a cgroup that enforces it."""
    own, found = cgroups_of(), {}
    delegated = next(filter(_is_delegated, _v2_chain(own)), None)
    enabled = _read(f"{delegated}/cgroup.subtree_control").split() if delegated else []
    for limit in limits:
        controller = CONTROLLERS.get(limit, "none")
        if controller in own and os.access(own[controller][0], os.W_OK):
            found[limit] = Cgroup(own[controller][0], False)
        elif delegated and controller in enabled:
            found[limit] = Cgroup(delegated, True)
    return found


def _v2_chain(own: Mapping[str, tuple[str, str]]) -> list[str]:
    """This process's cgroup, and those above it."""
    if "" not in own:
        return []
    folder, top = own[""]
    return [each for each in (folder, *ancestors(folder)) if is_within(each, top)]


def _is_delegated(folder: str) -> bool:
    """A v2 cgroup that holds processes cannot have limited children, so this may be an ancestor."""
    is_writable = os.access(folder, os.W_OK) and os.access(f"{folder}/cgroup.procs", os.W_OK)
    return is_writable and bool(_read(f"{folder}/cgroup.subtree_control").strip())


def with_callers_limits(limits: Mapping[str, float], parent: str = "") -> dict[str, float]:
    """Moving up to `parent` in v2 must not free the sandbox of limits that its caller has."""
    tightest = dict(limits)
    for folder in _v2_chain(cgroups_of()):
        if folder == parent:
            break
        for limit in CONTROLLERS:
            if (value := v2_limit(folder, limit)) is not None:
                tightest[limit] = min(value, tightest.get(limit, value))
    return tightest


def v2_limit(folder: str, limit: str) -> float | None:
    value, *period = _read(f"{folder}/{_V2_FILES[limit]}").split() or ["max"]
    return None if value == "max" else int(value) / int(period[0] if period else 1)


def enclose(
    pid: int, group: str, limits: Mapping[str, float], places: Mapping[str, Cgroup]
) -> dict[str, Cgroup]:
    """Move a process to a new cgroup in each of these places. Returns the limits that now hold."""
    held: dict[str, Cgroup] = {}
    for parent in dict.fromkeys(places.values()):
        own = parent._replace(folder=f"{parent.folder}/{name_for(group)}")
        wanted = {limit: limits[limit] for limit in places if places[limit] == parent}
        try:
            with contextlib.suppress(FileExistsError):  # an earlier launch of this sandbox's
                os.mkdir(own.folder, 0o755)
            every = with_callers_limits(wanted, parent.folder) if parent.is_v2 else wanted
            for limit, most in every.items():
                for name, value in _settings(own, limit, most):
                    _write(f"{own.folder}/{name}", value)
            # The process has one thread, and moving a thread in v1 spares a wait for RCU.
            _write(f"{own.folder}/{'cgroup.procs' if own.is_v2 else 'tasks'}", pid)
        except OSError:
            remove([own.folder])
            continue
        held |= dict.fromkeys(wanted, own)
    return held


def _settings(own: Cgroup, limit: str, value: float) -> Iterator[tuple[str, int | str]]:
    if limit == "processes":
        yield "pids.max", int(value)
    elif limit == "cpu" and own.is_v2:
        yield "cpu.max", f"{round(value * CPU_PERIOD)} {CPU_PERIOD}"
    elif limit == "cpu":
        yield "cpu.cfs_period_us", CPU_PERIOD
        yield "cpu.cfs_quota_us", round(value * CPU_PERIOD)
    else:
        yield "memory.max" if own.is_v2 else "memory.limit_in_bytes", int(value)
        # Otherwise what is over the limit would only move to swap.
        swap = {"memory.swap.max": 0, "memory.memsw.limit_in_bytes": int(value)}
        for name, most in {**swap, "memory.swappiness": 0}.items():
            if os.path.exists(f"{own.folder}/{name}"):
                yield name, most


def remove(folders: Iterable[str]) -> None:
    """Remove the cgroups that Cerco made, unless another launch of the sandbox is in them."""
    deadline = time.monotonic() + _EMPTYING_SECONDS
    for folder in folders:
        while name_of(folder).startswith(_PREFIX):
            try:
                os.rmdir(folder)
            except OSError as error:
                is_emptying = error.errno == errno.EBUSY and not _read(f"{folder}/cgroup.procs")
                if is_emptying and time.monotonic() < deadline:
                    time.sleep(0.002)
                    continue
            break


def _read(path: str) -> str:
    try:
        return os.fsdecode(read_small(path, 1 << 24))
    except OSError:
        return ""


def _write(path: str, value: int | str) -> None:
    with Descriptor(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, str(value).encode())
