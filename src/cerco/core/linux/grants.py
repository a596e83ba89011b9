"""Compiles file rules to Landlock grants.

Landlock has no rule that denies. So a path is denied by granting everything around it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import ancestors, child_of, is_within, parent_of
from cerco.core.policy.presets import BASE, SYSTEM_CREDENTIALS
from cerco.core.policy.rules import Rule, RuleTable

_SYSTEM_CREDENTIALS = frozenset(SYSTEM_CREDENTIALS.split())
_USUAL_FOLDERS = (*BASE.shows.split(), runtime.PACKAGE_FOLDER, *runtime.interpreter_paths())

Right = Literal["list", "read", "write", "device", "connect", "send"]


class LandlockGrant(NamedTuple):
    path: str
    right: Right


def hidden_within_grants(rules: RuleTable, disk: Disk) -> list[Rule]:
    """The rules that hide something, and would need a grant above them to be split."""
    hiding = (rule for rule in rules if not rule.is_readable and rule.path != "/")
    return [
        rule
        for rule in hiding
        if not is_kept_by_system(rule, disk) or rules.above(rule.path).level == "write"
    ]


def is_kept_by_system(rule: Rule, disk: Disk) -> bool:
    """/etc/shadow and its like need no hiding from a user who cannot read them anyway."""
    return rule.path in _SYSTEM_CREDENTIALS and rule.is_built_in and disk.is_closed(rule.path)


def folders_above(holes: Collection[Rule]) -> set[str]:
    found: set[str] = set()
    for hole in holes:
        for folder in ancestors(hole.path):
            if folder in found:
                break
            found.add(folder)
    return found


def names_toward(folder: str, paths: Iterable[str]) -> list[str]:
    """What is known of a folder that cannot be listed, but may still be passed through."""
    beneath = (path for path in paths if path != folder and is_within(path, folder))
    return sorted({path[len(folder) :].lstrip("/").split("/")[0] for path in beneath})


def grant_around(rules: RuleTable, holes: Collection[Rule], disk: Disk) -> list[LandlockGrant]:
    """Grants that give what the rules allow, and nothing in `holes`.

    A folder above a hole gets no grant itself; each of its other entries does.
    """
    split = folders_above(holes)
    grants: list[LandlockGrant] = []

    def spread(path: str, right: Right) -> None:
        if path not in split or disk.entry(path).kind != "folder":
            grants.append(LandlockGrant(path, right))
            return
        for name in disk.names(path) or names_toward(path, [*split, *_USUAL_FOLDERS]):
            child = child_of(path, name)
            if rules.at(child) is None:
                spread(child, right)

    for rule in rules:
        if rule.is_readable and disk.entry(rule.path).exists:
            above = rules.above(rule.path)
            is_inherited = (
                above.level in (rule.level, "write") and parent_of(rule.path) not in split
            )
            if rule.path == "/" or not is_inherited:
                spread(rule.path, "write" if rule.level == "write" else "read")
    return grants
