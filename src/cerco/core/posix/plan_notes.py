"""The limits, gaps and warnings that the plans for Linux and macOS describe in the same way."""

from __future__ import annotations

import os

from cerco.core.coverage import Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.policy.limits import shown_limit
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule


def described_limits(perimeter: Perimeter) -> list[tuple[str, str]]:
    rows = [("limit", f"{name} to {shown_limit(name, n)}") for name, n in perimeter.limits.items()]
    if perimeter.display == "private":
        rows.append(("start", f"an X server of its own, {perimeter.screen}"))
    return rows


def gaps_without_mounts(perimeter: Perimeter) -> dict[str, Coverage]:
    found = {}
    if perimeter.rules.governing(perimeter.home).name == "home":
        found["home"] = partial("it is at another path, which HOME names, and /var/tmp is closed")
    if any(rule.name == "store" for rule in perimeter.rules):
        found["stores"] = partial("the host's are read-only, and some tools use the private cache")
    return found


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
