"""From file rules to access control entries.

Windows reads a path's own entries first, then its parent's, and so on upwards, and the first that
mentions a right decides it. That is the policy's own order: the deepest rule wins.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

from cerco.backends.windows import entries as e
from cerco.backends.windows.entries import ACCOUNT, AccessEntry, capability_sid, restricting_sid
from cerco.backends.windows.win32.constants import DELETE
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, child_of, is_within, name_of
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule, RuleTable
from cerco.windows_host.winpaths import is_share

_SYSTEM_FOLDERS = ("windows", "program files", "program files (x86)")


def is_system(path: str) -> bool:
    """Whether every account and container can read it, and no ordinary user can change that."""
    parts = path.lower().split("/")
    return len(parts) > 2 and parts[1].endswith(":") and parts[2] in _SYSTEM_FOLDERS


def hides_profile(perimeter: Perimeter) -> bool:
    return not perimeter.rules.governing(perimeter.home).is_readable


def lies_in_write(path: str, rules: RuleTable) -> bool:
    return any((rule := rules.at(above)) and rule.level == "write" for above in ancestors(path))


def present(rules: RuleTable, disk: Disk) -> list[Rule]:
    """Returns the rules whose path exists on a local drive, and so can take an entry."""
    local = (rule for rule in rules if rule.path != "/" and not is_share(rule.path))
    return [rule for rule in local if disk.entry(rule.path).exists]


def _entry(path: str, sid: str, mask: int, disk: Disk, *, is_denial: bool = False) -> AccessEntry:
    is_folder = disk.entry(path).kind == "folder"
    return AccessEntry(path, sid, "deny" if is_denial else "allow", mask, is_folder)


def write_entries(perimeter: Perimeter, disk: Disk) -> list[AccessEntry]:
    """Returns the entries for the second check, which a write-restricted token must also pass."""
    rules, found = perimeter.rules, []
    kept = list(perimeter.protected_links)
    for rule in present(rules, disk):
        if rule.level == "write":
            # A folder that was renamed keeps its entry, and must not share it with its successor.
            sid = restricting_sid("write", rule.path, disk.entry(rule.path).identity)
            found.append(_entry(rule.path, sid, e.MODIFY, disk))
        elif lies_in_write(rule.path, rules):
            kept.append(rule.path)
    found += [
        _entry(path, restricting_sid("keep", path), e.CHANGE, disk, is_denial=True) for path in kept
    ]
    # Renaming a folder would free the protected names in it.
    pinned = {above for path in kept for above in ancestors(path) if rules.is_writable(above)}
    pins = (
        AccessEntry(p, restricting_sid("pin", p), "deny", DELETE, False) for p in sorted(pinned)
    )
    return [*found, *(pin for pin in pins if pin.path != "/")]


def _around(
    top: str, holes: Collection[str], disk: Disk, skip: Callable[[str], bool]
) -> Iterator[tuple[str, bool]]:
    """Covers `top` except for its holes. Yields each path, and whether all beneath it counts."""
    split = {above for hole in holes for above in ancestors(hole) if is_within(above, top)}
    pending = [top]
    while pending:
        path = pending.pop()
        kind = disk.entry(path).kind
        if kind not in ("file", "folder") or (path != top and (path in holes or skip(path))):
            continue
        is_whole = kind == "file" or path not in split
        yield path, is_whole
        if not is_whole:
            pending += (child_of(path, name) for name in reversed(disk.names(path)))


def account_entries(perimeter: Perimeter, disk: Disk, programs: Iterable[str]) -> list[AccessEntry]:
    """Returns the account's own entries. It starts with what all users have, and no profile."""
    rules, home = perimeter.rules, perimeter.home
    # A store that is made or replaced later would inherit a grant on its parent.
    stores = {rule.path for rule in rules if rule.is_built_in and not rule.is_readable}
    found: list[AccessEntry] = []

    def is_left_out(path: str) -> bool:
        """AppData holds more logins than any list could name."""
        is_private = name_of(path).lower().startswith(("appdata", "ntuser."))
        is_private = is_private and path == child_of(home, name_of(path))
        return is_private or not rules.governing(path).is_readable

    def show(top: str) -> None:
        is_shown = any(
            each.inherits and each.effect == "allow" and is_within(top, each.path) for each in found
        )
        is_under_denial = any(
            not rule.is_readable for above in ancestors(top) if (rule := rules.at(above))
        )
        if not is_shown or is_under_denial:
            for path, is_whole in _around(top, stores, disk, is_left_out):
                entry = _entry(path, ACCOUNT, e.READ, disk)
                found.append(entry if is_whole else entry._replace(inherits=False))

    if rules.governing(home).level == "read":
        show(home)
    for rule in present(rules, disk):
        if rule.level == "write":
            found.append(_entry(rule.path, ACCOUNT, e.MODIFY, disk))
        elif is_system(rule.path):
            continue
        elif rule.is_readable:
            show(rule.path)
        elif rule.name not in ("default", "strict") or lies_in_write(rule.path, rules):
            found.append(_entry(rule.path, ACCOUNT, e.USE, disk, is_denial=True))
    for path in programs:
        if rules.governing(path).is_readable and is_in_profile(path, home):
            show(path)
    return list(dict.fromkeys([*found, *ways_to(found, home)]))


def is_in_profile(path: str, home: str) -> bool:
    return is_within(path, home) or (
        path.lower().split("/")[2:3] == ["users"] and path.count("/") > 2
    )


def ways_to(granted: Iterable[AccessEntry], home: str) -> list[AccessEntry]:
    """Node and git examine each folder on the way to a file, and stop at one that they cannot."""
    allowed = [each for each in granted if each.effect == "allow"]
    trees = {each.path for each in allowed if each.inherits}
    above = {folder for each in allowed for folder in ancestors(each.path)}
    return [
        AccessEntry(folder, ACCOUNT, "allow", e.LOOK, False)
        for folder in sorted(above - {each.path for each in allowed})
        if is_in_profile(folder, home) and trees.isdisjoint(ancestors(folder))
    ]


def container_entries(
    perimeter: Perimeter, disk: Disk, programs: Iterable[str]
) -> list[AccessEntry]:
    """Returns grants only, as nothing documents that a denial binds a container's capability."""
    rules, found = perimeter.rules, []
    existing = present(rules, disk)
    hidden = {rule.path for rule in rules if not rule.is_readable}
    kept = {rule.path for rule in existing if rule.level != "write"} | {*perimeter.protected_links}
    tops = [rule.path for rule in existing if rule.is_readable and _is_declared(rule, perimeter)]
    tops += [path for path in programs if rules.governing(path).is_readable]
    for top in dict.fromkeys(tops):
        is_writable = rules.is_writable(top)
        if is_system(top) and not is_writable:
            continue
        for path, is_whole in _around(top, kept if is_writable else hidden, disk, lambda _: False):
            partly = e.ADD_FILES if is_writable else e.READ
            mask = e.MODIFY if is_whole and is_writable else partly
            inherits = is_whole and disk.entry(path).kind == "folder"
            sid = capability_sid(path, disk.entry(path).identity, mask, inherits)
            found.append(AccessEntry(path, sid, "allow", mask, inherits))
    return list(dict.fromkeys(found))


def _is_declared(rule: Rule, perimeter: Perimeter) -> bool:
    return rule.name not in ("toolchain", "store") or "default" not in perimeter.presets
