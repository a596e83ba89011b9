"""Sharing out a sandbox's limits among a cgroup, rlimits, mounts and the init's polling.

Only the limits that a policy sets go to a cgroup. Making one takes from 1 ms to, through systemd,
tens of them, which every start would pay for the defaults.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Callable, Collection

from cerco.core.coverage import ENFORCED, Coverage, partial
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.linux.init.kernel import RLIMIT_FSIZE, RLIMIT_NPROC
from cerco.core.linux.run_files import memory_folders, mount_size, private_folders_on_host
from cerco.core.policy.limits import LIMITS, limits_in_force
from cerco.core.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


if TYPE_CHECKING:
    from cerco.core.linux.cgroups import Cgroup
    from cerco.core.linux.init.limits import Orders

_POLLED = {
    "memory": "it is polled, so it can be passed for a moment, and the kernel's use is not seen",
    "processes": "it is polled or rests on an rlimit, so it can be passed for a moment",
    "cpu": "it is polled, and the processes are paused to even out what they used",
}
_APPLIED = (*_POLLED, "file_size", "tmp_size", "disk_reserve")
_POLLED_TMP = "it is polled, so it can be passed for a moment; that ends every process"
_POLLED_DISK = "it is polled, and counts bytes that are written, not those set aside, nor inodes"
# For the user's other programs, where the kernel counts them with the sandbox's.
_SPARE_PROCESSES = 2048


class Limiter:
    def __init__(self, perimeter: Perimeter, *, has_mounts: bool) -> None:
        self._perimeter, self._has_mounts = perimeter, has_mounts
        limits = perimeter.limits
        self._for_cgroup = {name: limits[name] for name in _POLLED if name in limits}
        if "processes" in limits:
            self._for_cgroup["processes"] += 1  # the init
        self._parents: dict[str, Cgroup] = {}  # for each limit, where its cgroup can be made
        self._systemd: list[str] | None = None
        self._in_cgroup: dict[str, Cgroup] | None = None
        if self._for_cgroup and not _can_leave_cgroup(perimeter):
            from cerco.core.linux import cgroups, scopes

            self._parents = cgroups.parents_for(self._for_cgroup)
            # Root could divide any cgroup, but those that systemd manages are for it alone.
            if len(self._parents) < len(self._for_cgroup) or os.geteuid() == 0:
                self._systemd = scopes.client(perimeter)

    def coverage(self) -> dict[str, Coverage]:
        """How well each limit holds. Before `apply`, that is what is to be expected."""
        expected: Collection[str] = self._for_cgroup if self._systemd else self._parents
        held = expected if self._in_cgroup is None else self._in_cgroup
        unknown = Coverage("none", "nothing applies it on Linux")
        found = {name: ENFORCED if name in _APPLIED else unknown for name in self._perimeter.limits}
        for name in self._for_cgroup.keys() - held:
            found[name] = partial(f"no cgroup can be had here; {_POLLED[name]}")
        if "tmp_size" in found and self._perimeter.rules.governing("/tmp").level == "write":
            found["tmp_size"] = Coverage("none", "the policy shares the host's /tmp")
        elif "tmp_size" in found and not self._has_mounts:
            found["tmp_size"] = partial(_POLLED_TMP)
        if "disk_reserve" in found:
            found["disk_reserve"] = partial(_POLLED_DISK)
        return {f"process.{name}": each for name, each in found.items()}

    def folders(self, group: str) -> list[str]:
        """The cgroups that `apply` may make."""
        if not self._parents:
            return []
        from cerco.core.linux.cgroups import name_for

        parents = dict.fromkeys(parent.folder for parent in self._parents.values())
        return [f"{parent}/{name_for(group)}" for parent in parents]

    def ready_request(self, tmpdir: str) -> bytes | None:
        """The request that sets the limits in the init, or None if a cgroup must be made first."""
        if self._for_cgroup:
            return None
        self._in_cgroup = {}
        return self._request({}, tmpdir)

    def apply(
        self, init: int | None, group: str, tmpdir: str, ask: Callable[[bytes, list[int]], object]
    ) -> None:
        """Move the init into a cgroup, and send it the limits. It must have started no command."""
        from cerco.core.linux import cgroups, scopes

        held: dict[str, Cgroup] = {}
        if init and self._systemd:
            held = scopes.enclose(self._systemd, init, group, self._for_cgroup)
        if init and not held:
            held = cgroups.enclose(init, group, self._for_cgroup, self._parents)
        self._in_cgroup = held
        counters = {name: found for name, place in held.items() if (found := place.counter(name))}
        fds: list[int] = []
        try:
            fds += (os.open(path, os.O_RDONLY) for path, _ in counters.values())
            with contextlib.suppress(OSError):
                fds.append(os.open(f"/proc/{init}/oom_score_adj", os.O_RDWR))
            ask(self._request({name: line for name, (_, line) in counters.items()}, tmpdir), fds)
        finally:
            for fd in fds:
                os.close(fd)

    def _request(self, counters: dict[str, bytes], tmpdir: str) -> bytes:
        perimeter, limits = self._perimeter, limits_in_force(self._perimeter)
        polled = [
            name for name in _POLLED if name in limits and name not in (self._in_cgroup or ())
        ]
        polled += ["disk_reserve"] if limits.get("disk_reserve") else []
        polled += ["tmp_size"] if "tmp_size" in limits and tmpdir else []
        if self._has_mounts and (size := mount_size(limits)) and size != limits.get("tmp_size"):
            limits["tmp_size"] = 0
        defaults = [name for name in limits if name not in perimeter.limits]
        if "memory" in perimeter.limits and "tmp_size" in defaults:
            defaults.remove("tmp_size")
        private = private_folders_on_host(perimeter, tmpdir) if tmpdir else []
        orders: Orders = (
            {_number(name): value for name, value in limits.items()},
            [_number(name) for name in polled],
            [_number(name) for name in defaults],
            self._rlimits(limits, polled),
            {_number(name): line for name, line in counters.items()},
            memory_folders(perimeter) if self._has_mounts else [],
            tmpdir,
            [*private, *_on_disks(perimeter)],
        )
        return b"limit " + marshal.dumps(orders)

    def _rlimits(self, limits: dict[str, float], polled: list[str]) -> dict[int, int]:
        wanted = {}
        if "file_size" in limits:
            wanted[RLIMIT_FSIZE] = int(limits["file_size"])
        if "processes" in polled:
            others = 0 if self._has_mounts and _counts_by_namespace() else _others_processes()
            wanted[RLIMIT_NPROC] = int(limits["processes"]) + 1 + others  # 1 for the init
        return wanted


def request_for_grants(perimeter: Perimeter) -> bytes:
    """Tells the init of the disks that a running sandbox has been granted."""
    return b"disks " + marshal.dumps(_on_disks(perimeter))


def _on_disks(perimeter: Perimeter) -> list[str]:
    """A writable place on each file system that has one, as the sandbox names it."""
    in_memory, found = memory_folders(perimeter), {}
    for rule in perimeter.rules:
        if rule.level == "private" and rule.name != "system" and rule.path not in in_memory:
            found[rule.path] = rule.path
        elif rule.level == "write":
            with contextlib.suppress(OSError):
                found.setdefault(str(os.stat(rule.path).st_dev), rule.path)
    return list(found.values())


def _can_leave_cgroup(perimeter: Perimeter) -> bool:
    writable = [rule.path for rule in perimeter.rules if rule.level == "write"]
    return perimeter.rules.is_writable("/sys/fs/cgroup") or any(
        path.startswith("/sys/fs/cgroup/") for path in writable
    )


def _number(limit: str) -> int:
    return LIMITS.index(limit) + 1


def _counts_by_namespace() -> bool:
    """From Linux 5.14, RLIMIT_NPROC counts the processes of each user namespace apart."""
    major, minor, *_ = os.uname().release.replace("-", ".").split(".")
    return (int(major), int(minor)) >= (5, 14)


def _others_processes() -> int:
    try:
        with open("/proc/loadavg", "rb", buffering=0) as load:
            return int(load.read(256).split()[3].partition(b"/")[2]) + _SPARE_PROCESSES
    except (OSError, IndexError, ValueError):
        return 1 << 22  # the polling alone must do
