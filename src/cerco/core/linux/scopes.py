"""Asking systemd for a cgroup, where it does not leave this user one to divide.

The calls are those of org.freedesktop.systemd1(5). Systemd removes a scope once it is empty.
"""

import os
import sys
import time
from collections.abc import Mapping

from cerco.core.host.files import Descriptor
from cerco.core.linux import bundle, cgroups
from cerco.core.linux.cgroups import Cgroup
from cerco.core.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_BUSCTL = ("/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl")
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
_ANSWER_SECONDS = 5


def client(perimeter: Perimeter) -> list[str] | None:
    """The start of a command that calls this user's manager, if there is one on cgroup v2."""
    user = os.geteuid()
    bus = f"/run/user/{user}/bus" if user else "/run/dbus/system_bus_socket"
    needed = (bus, "/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers")
    program = next((os.path.realpath(path) for path in _BUSCTL if os.access(path, os.X_OK)), None)
    if not program or perimeter.rules.is_writable(program) or not all(map(os.path.exists, needed)):
        return None
    options = (f"--address=unix:path={bus}", f"--timeout={_ANSWER_SECONDS}", "--quiet")
    return [program, *options, "call", *_MANAGER, f"{_MANAGER[0]}.Manager"]


def enclose(
    call: list[str], pid: int, group: str, limits: Mapping[str, float]
) -> dict[str, Cgroup]:
    """Returns the limits that the kernel shows for the scope, whatever systemd has said."""
    unit = f"{cgroups.name_for(group)}.scope"
    # Delegate also keeps systemd from stopping the whole scope when one process runs out of memory.
    properties = [f"PIDs au 1 {pid}", "Delegate b true", "CollectMode s inactive-or-failed"]
    for limit, value in cgroups.with_callers_limits(limits).items():
        properties += {
            "memory": [f"MemoryMax t {int(value)}", "MemorySwapMax t 0"],
            "processes": [f"TasksMax t {int(value)}"],
            "cpu": [f"CPUQuotaPerSecUSec t {round(value * 1e6)}"],
        }[limit]
    start = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties))]
    start += [*" ".join(properties).split(), "0"]
    attach = ["AttachProcessesToUnit", "ssau", unit, "", "1", str(pid)]  # for a later launch
    if not _succeeds(call + start) and not _succeeds(call + attach):
        return {}
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not (folder := cgroups.cgroups_of(pid).get("", ("", ""))[0]).endswith(f"/{unit}"):
        if time.monotonic() > deadline:
            return {}
        time.sleep(0.002)
    shown = {limit: cgroups.v2_limit(folder, limit) for limit in limits}
    return {
        limit: Cgroup(folder, True)
        for limit, value in shown.items()
        if value is not None and value <= limits[limit] * 1.01
    }


def _succeeds(argv: list[str]) -> bool:
    with Descriptor(bundle.error_log()) as log:
        return not bundle.reap(bundle.start_program(argv, [log, log]))
