"""Compiling file rules to a list of mounts, each after the one that it lies in.

This only plans. `mount_steps.py` turns the list into steps, and `init/mount.py` takes them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import ancestors, child_of, is_within, parent_of, top_down
from cerco.core.linux.grants import is_kept_by_system, names_toward
from cerco.core.policy.loader.view import links_to_make, refuses_writes
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC, Rule, RuleTable

Action = Literal[
    "write",  # the host's, writable
    "read",  # the host's, read-only
    "pin",  # a writable folder bound onto itself, so that it cannot be renamed
    "empty",  # a read-only folder that holds only what is mounted in it
    "mask",  # a file that cannot be opened
    "tmpfs",  # a private, writable folder in memory; the source holds its size
    "kept",  # a private, writable folder that is kept for the workspace: its home or cache
    "read-from",  # a folder of Cerco's making, read-only
    "text",  # a read-only file, whose content is the source
    "overlay",  # the workspace, with its changes kept elsewhere
    "store",  # a toolchain's store, likewise
    "layer",  # in a disposable sandbox: any folder that is shown, with its changes kept elsewhere
    "whiteouts",  # the host's, read-only, as an overlay without the names in the source
    "device",
    "link",
    "dev",
    "proc",
]
# Those in which Cerco may make mount points and links, since the host's files stay as they are.
OWN_FOLDERS = ("empty", "tmpfs", "kept", "store", "layer", "dev")
_WRITABLE = ("write", "pin")
_SHOWS_HOST = (*_WRITABLE, "read", "overlay", "store", "whiteouts")
_PRIVATE: dict[str, Action] = {"/dev": "dev", "/proc": "proc"}
BANNED_PROGRAM = """#!/bin/sh
printf 'cerco: blocked running %s (process.deny_exec). To allow it: remove it from deny_exec\\n' \\
    "${0##*/}" >&2
exit 126
"""


class Mount(NamedTuple):
    action: Action
    path: str
    # A folder on the host, or a link's target. For an overlay: its work folder, its upper folder
    # and any layers between that and the host's, with NUL between them. An "empty" mount that has
    # any source is made even where the folder around it shows nothing.
    source: str = ""


def compile_mounts(
    perimeter: Perimeter,
    disk: Disk,
    *,
    sockets: Collection[str] = (),
    extra: Iterable[Mount] = (),
    tmp_size: float = 0,
    may_white_out: bool = False,
) -> list[Mount]:
    """`sockets` are the host's, to be masked wherever they would show. `extra` beats any rule."""
    whited_out = _secrets_in_etc(perimeter.rules, disk) if may_white_out else []
    wanted = _wanted(perimeter, disk, tmp_size, whited_out)
    for path in sockets:
        if disk.entry(path).kind == "special":
            wanted[path] = Mount("mask", path)
    wanted |= {mount.path: mount for mount in extra}
    mounts: list[Mount] = []
    enclosing: list[Mount] = []
    for path in sorted(wanted, key=top_down):
        for mount in _needed(wanted[path], _innermost(enclosing, path)):
            mounts.append(mount)
            if mount.action not in ("link", "mask"):
                enclosing.append(mount)
    return mounts


def with_outer(mounts: Iterable[Mount]) -> Iterator[tuple[Mount, Mount | None]]:
    """Each mount, with the one that it lies in."""
    enclosing: list[Mount] = []
    for mount in mounts:
        yield mount, _innermost(enclosing, mount.path)
        enclosing.append(mount)


def _innermost(enclosing: list[Mount], path: str) -> Mount | None:
    """Paths come from the top down, so a mount that does not hold this one is dropped for good."""
    while enclosing and not is_within(path, enclosing[-1].path):
        enclosing.pop()
    return enclosing[-1] if enclosing else None


def _needed(mount: Mount, outer: Mount | None) -> Iterator[Mount]:
    """What it takes to get `mount` inside `outer`: nothing, if that is how it looks already."""
    if outer is None:
        yield mount
        return
    outer_action = "write" if outer.action == "pin" else outer.action
    if mount.action == "link":
        is_needed = outer_action in OWN_FOLDERS and outer_action != "store"
    elif outer_action == "overlay" and mount.action == "write":
        is_needed = False
    elif mount.action == "mask" or (mount.action == "empty" and not mount.source):
        is_needed = outer_action in _SHOWS_HOST
    else:
        is_needed = mount.action != outer_action or mount.action in OWN_FOLDERS
    if not is_needed:
        return
    if outer_action == "write":
        between = [folder for folder in ancestors(mount.path) if len(folder) > len(outer.path)]
        yield from (Mount("pin", folder) for folder in reversed(between))
    yield mount


def _secrets_in_etc(rules: RuleTable, disk: Disk) -> list[Rule]:
    """The rules for secrets that only root can read. One overlay hides them all, where showing /etc
    entry by entry would add a quarter to the start. An overlay is not for folders that people work
    in, since it may miss the host's changes."""
    within = [rule for rule in rules if rule.path.startswith("/etc/")]
    if rules.governing("/etc").level != "read" or any(r.name != "credentials" for r in within):
        return []
    return [rule for rule in within if not is_kept_by_system(rule, disk)]


def _with_whiteouts(secrets: list[Rule], disk: Disk) -> Mount:
    """If a secret's folder is missing, the whiteout is for the first missing folder above it."""
    names = set()
    for rule in secrets:
        steps = (rule.path, *ancestors(rule.path))
        names.add(next(path for path in steps if disk.entry(parent_of(path)).kind == "folder"))
    tops = (path for path in sorted(names) if names.isdisjoint(ancestors(path)))
    return Mount("whiteouts", "/etc", "\0".join(path.removeprefix("/etc/") for path in tops))


def _wanted(
    perimeter: Perimeter, disk: Disk, tmp_size: float, whited_out: list[Rule]
) -> dict[str, Mount]:
    """How each path is to look, whether or not that takes a mount of its own."""
    rules = perimeter.rules
    wanted: dict[str, Mount] = {}
    rebuilt = set()
    for rule in rules:
        path, entry = rule.path, disk.entry(rule.path)
        if rule.name == "credentials" and not entry.exists and not rules.above(path).is_readable:
            continue  # most rules are of this kind, and need nothing
        if rule.name == DENY_EXEC:
            wanted |= _ban(rule, rules, disk)
            continue
        if rule.level == "deny" and path != "/" and rules.above(path).level == "read":
            if rule in whited_out or is_kept_by_system(rule, disk):
                continue
            rebuilt |= _folder_to_rebuild(rule, rules, disk)
        if mount := _mount_for(rule, perimeter, disk, tmp_size):
            wanted[path] = mount

    if whited_out:
        wanted["/etc"] = _with_whiteouts(whited_out, disk)
    wanted |= {folder: Mount("empty", folder, folder) for folder in rebuilt}
    for folder in rebuilt:
        for name in disk.names(folder) or names_toward(folder, wanted):
            child = child_of(folder, name)
            entry = disk.entry(child)
            if child in wanted or rules.at(child):
                continue
            if entry.kind == "link":
                wanted[child] = Mount("link", child, entry.target)
            elif entry.kind in ("folder", "file"):
                wanted[child] = Mount("read", child)

    for link, target in links_to_make(perimeter, disk).items():
        if not is_within(link, "/proc") and parent_of(link) != "/dev":
            wanted[link] = Mount("link", link, target)
    for device in perimeter.devices:
        wanted[device.path] = Mount("device", device.path)
        wanted |= {link: Mount("link", link, disk.entry(link).target) for link in device.links}
    return wanted


def _mount_for(rule: Rule, perimeter: Perimeter, disk: Disk, tmp_size: float) -> Mount | None:
    path, entry = rule.path, disk.entry(rule.path)
    if rule.level == "private":
        # No mount point can be made among the host's files.
        can_mount = entry.kind == "folder" or not perimeter.rules.above(path).is_readable
        return _private(rule, perimeter, tmp_size) if can_mount else None
    if refuses_writes(rule, perimeter.rules, disk):
        return Mount("empty", path, path)
    if rule.name == "store":
        return Mount("store", path)
    if path == "/dev/pts" or entry.kind == "link" or not entry.exists:
        return None  # the sandbox has terminals of its own, and a link here is a loop
    if rule.level != "deny":
        return Mount("write" if rule.level == "write" else "read", path)
    # A source forces the mount, even where the folder around it shows nothing either.
    source = path if path in ("/", "/tmp", "/dev/shm") else ""
    return Mount("empty" if entry.kind == "folder" else "mask", path, source)


def _private(rule: Rule, perimeter: Perimeter, tmp_size: float) -> Mount:
    if rule.name == "cache":
        return Mount("kept", rule.path, perimeter.private_cache)
    if rule.name == "home":
        return Mount("kept", rule.path, perimeter.private_folders(has_mounts=True)[rule.path])
    if rule.path in _PRIVATE:
        return Mount(_PRIVATE[rule.path], rule.path)
    return Mount("tmpfs", rule.path, f"size={int(tmp_size)}" if tmp_size else "")


def _ban(rule: Rule, rules: RuleTable, disk: Disk) -> dict[str, Mount]:
    """A script in the program's place says why it does not run."""
    if not disk.entry(rule.path).exists or not rules.above(rule.path).is_readable:
        return {}
    if rules.above(rule.path).level == "write":
        return {rule.path: Mount("mask", rule.path)}  # git would take the script for an edit
    return {rule.path: Mount("text", rule.path, BANNED_PROGRAM)}


def _folder_to_rebuild(hole: Rule, rules: RuleTable, disk: Disk) -> set[str]:
    """The read-only folder above a hole, which is to show its other entries one by one.

    A mask would cover only what exists, and would fall off when the host replaces the file.
    """
    folder = next(path for path in ancestors(hole.path) if disk.entry(path).exists)
    around = rules.governing(folder)
    if around.name == "store" and hole.is_built_in:
        return set()  # it would no longer take new entries
    is_shown = disk.entry(folder).kind == "folder" and around.level == "read"
    return {folder} if is_shown else set()


class MountChange(NamedTuple):
    mounts: list[Mount]  # all that the sandbox has afterwards
    lifted: list[str]  # protected paths in writable folders, to be unmounted


def change_between(existing: Sequence[Mount], planned: Sequence[Mount], disk: Disk) -> MountChange:
    """How a running sandbox comes to follow a new plan.

    A mount that the plan no longer has is covered with what belongs there. Unmounting it would
    leave a process that stands in it with the whole tree, and without the masks in that tree.
    """
    old = {mount.path: mount for mount in existing}
    new = {mount.path: mount for mount in planned}
    holders = {outer.path for _, outer in with_outer(existing) if outer}
    change = MountChange([], [])
    enclosing: list[Mount] = []
    for path in sorted(old.keys() | new.keys(), key=top_down):
        was, mount, outer = old.get(path), new.get(path), _innermost(enclosing, path)
        if was and outer and not mount:
            mount = _in_place_of(was, outer, outer != old.get(outer.path), disk)
        if was and mount and mount.action in _WRITABLE:
            if was.action in _WRITABLE:
                mount = was
            elif path not in new and path not in holders:
                change.lifted.append(path)
                continue
        if mount:
            change.mounts.append(mount)
            enclosing.append(mount)
    return change


def _in_place_of(was: Mount, outer: Mount, is_covered: bool, disk: Disk) -> Mount | None:
    """What belongs at the path of a mount that the new plan no longer has."""
    entry = disk.entry(was.path)
    if outer.action in _WRITABLE and entry.kind in ("folder", "file"):
        # A writable mount is kept, since processes stand in it and the guard looks after it.
        is_kept = was.action in _WRITABLE or not is_covered
        return Mount("write", was.path) if is_kept else None
    if is_covered:
        return None
    if was.action == "link":
        return was
    if outer.action in _SHOWS_HOST:
        return Mount("read", was.path) if entry.kind in ("folder", "file") else None
    if was.action in ("empty", "mask") or (was.action in ("read", "write") and not entry.exists):
        return was
    is_folder = entry.kind == "folder" or was.action in OWN_FOLDERS
    return Mount("empty" if is_folder else "mask", was.path)
