"""The rules that neither Linux backend enforces fully, as rows for their coverage."""

from __future__ import annotations

import os
import stat

from cerco.core.coverage import DEFAULT_LIMITS, ENFORCED, Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC
from cerco.core.posix.plan_notes import grant_problem, listed

_RAW_DEVICES = ("/dev/mem", "/dev/kmem", "/dev/port", "/dev/sg", "/dev/nvme", "/dev/ng")


def common_gaps(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    """A plain key that both backends enforce is claimed here, as `ENFORCED`."""
    gaps = {
        "protected.new": partial(
            "a protected or hidden name in a writable folder that is new, a link, or just replaced "
            "by the host is open for a moment, then put right"
        ),
        DEFAULT_LIMITS: partial("they are polled, so they can be passed for a moment"),
    }
    if perimeter.globs:
        gaps["files.globs"] = partial("a glob covers the files that were there at the start")
    if perimeter.read_globs:
        gaps["files.read"] = partial("a glob covers the files that were there at the start")
    rules = perimeter.rules
    absent = [r for r in rules if r.name.startswith("files.") and not disk.entry(r.path).exists]
    for name in ("files.read", "files.deny"):
        if late := [r for r in absent if r.name == name and rules.above(r.path).level == "write"]:
            gaps[name] = partial(
                f"{listed(perimeter, late)} does not exist yet; if it appears, it is quarantined"
            )
    if problem := grant_problem(perimeter, disk):
        gaps["files.grants"] = partial(problem)
    if perimeter.deny_exec:
        gaps[DENY_EXEC] = partial(
            "it covers the programs found at the start; a copy from elsewhere, or a new one, runs"
        )
    if perimeter.devices:
        gaps["process.devices"] = ENFORCED
    if raw := next((each.path for each in perimeter.devices if _is_raw_storage(each.path)), None):
        gaps["files.write"] = gaps["credentials"] = partial(f"{raw} leads past every file rule")
    return gaps


def open_home(when: str) -> dict[str, Coverage]:
    """The gap of a private home that `posix/home_lock.py` cannot close."""
    gap = f"{when}, a commit made by hand can lead it there for as long as the sandbox is open"
    return {"protected.home": partial(gap)}


def _is_raw_storage(device: str) -> bool:
    try:
        is_disk = stat.S_ISBLK(os.stat(device).st_mode)
    except OSError:
        is_disk = False
    return is_disk or device.startswith(_RAW_DEVICES)


def display_gap(perimeter: Perimeter, sockets: Coverage | None) -> dict[str, Coverage]:
    """A desktop is reached through sockets, so it is hidden as well as they are."""
    if perimeter.display == "host":
        from cerco.core.policy.loader.desktop import HOST_EXPOSURE

        return {"ui.display": partial(f"the policy grants them: {HOST_EXPOSURE}")}
    return {"ui.display": sockets} if sockets else {}
