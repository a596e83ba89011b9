"""The gaps that both Linux backends have."""

import os
import stat

from cerco.backends.coverage import ENFORCED, Coverage, partial
from cerco.host.disk import Disk
from cerco.policy.limits import shown_limit
from cerco.policy.perimeter import Perimeter
from cerco.policy.rules import DENY_EXEC, Rule

_RAW_DEVICES = ("/dev/mem", "/dev/kmem", "/dev/port", "/dev/sg", "/dev/nvme", "/dev/ng")


def common_gaps(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    gaps = {
        "protected.new": partial(
            "a protected or hidden name in a writable folder that is new, a link, or just replaced "
            "by the host is open for a moment, then put right; nested repositories are not watched"
        )
    }
    if perimeter.globs:
        gaps["files.globs"] = partial("a glob covers the files that were there at the start")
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


def _is_raw_storage(device: str) -> bool:
    try:
        is_disk = stat.S_ISBLK(os.stat(device).st_mode)
    except OSError:
        is_disk = False
    return is_disk or device.startswith(_RAW_DEVICES)


def display_gap(perimeter: Perimeter, sockets: Coverage | None) -> dict[str, Coverage]:
    """A desktop is reached through sockets, so it is hidden as well as they are."""
    if perimeter.display == "host":
        from cerco.policy.loader.display import HOST_EXPOSURE

        return {"ui.display": partial(f"the policy grants them: {HOST_EXPOSURE}")}
    return {"ui.display": sockets} if sockets else {}


def described_limits(perimeter: Perimeter) -> list[tuple[str, str]]:
    rows = [("limit", f"{name} to {shown_limit(name, n)}") for name, n in perimeter.limits.items()]
    if perimeter.display == "private":
        rows.append(("start", f"an X server of its own, {perimeter.screen}"))
    return rows


def grant_problem(perimeter: Perimeter, disk: Disk) -> str | None:
    """Why the policy may not do what its author expects."""
    rules = perimeter.rules
    absent = [rule for rule in rules if rule.level == "write" and not disk.entry(rule.path).exists]
    if useless := [rule for rule in absent if rules.above(rule.path).level != "write"]:
        return f"{listed(perimeter, useless)} is granted but does not exist; create it first"
    if (system := rules.governing("/usr")).name == "files.deny":
        return f"{system} hides the system's own programs"
    if gone := [rule for rule in perimeter.sockets if not disk.entry(rule.path).exists]:
        return f"the socket {listed(perimeter, gone)} does not exist; start its server first"
    if _is_root_in_foreign_folder(perimeter.workspace):
        return (
            "the workspace is another user's, and root has no privileges inside; run as its owner"
        )
    return None


def listed(perimeter: Perimeter, rules: list[Rule]) -> str:
    more = f" (and {len(rules) - 1} more)" if len(rules) > 1 else ""
    return perimeter.short(rules[0].path) + more


def _is_root_in_foreign_folder(workspace: str) -> bool:
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return False
    status = os.stat(workspace)
    return status.st_uid != 0 and not status.st_mode & 0o002
