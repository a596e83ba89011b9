"""Compiling file rules to the list of mounts that bubblewrap makes, in order."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from cerco.backends.linux.grants import is_kept_by_system, names_toward
from cerco.backends.protocol import Overlay
from cerco.host import runtime
from cerco.host.disk import Disk
from cerco.host.paths import ancestors, child_of, is_within, name_of, parent_of, top_down
from cerco.policy.perimeter import Perimeter
from cerco.policy.protections import BANNED, STAND_INS
from cerco.policy.rules import DENY_EXEC, Rule, RuleTable

Action = Literal[
    "write",  # the host's, writable
    "read",  # the host's, read-only
    "pin",  # a writable folder bound onto itself, so that it cannot be renamed
    "empty",  # a read-only folder that holds only what is mounted in it
    "mask",  # a file that cannot be opened
    "scratch",  # a private, writable folder in memory
    "cache",  # the workspace's private cache
    "given",  # a file or folder of Cerco's making, read-only
    "overlay",  # the workspace, with its changes kept elsewhere
    "device",
    "link",
    "dev",
    "proc",
]
_SHOWS_HOST = ("write", "read", "pin", "overlay")
_PRIVATE: dict[str, Action] = {"/dev": "dev", "/proc": "proc"}


class Mount(NamedTuple):
    action: Action
    path: str
    source: str = ""  # on the host, or a link's target


def wholly_granted(rules: RuleTable) -> tuple[str, ...]:
    """Prefixes under which Landlock hides nothing: a grant to write reaches all beneath it."""
    return tuple(child_of(rule.path, "") for rule in rules if rule.level in ("write", "private"))


def compile_mounts(
    perimeter: Perimeter,
    disk: Disk,
    *,
    has_landlock: bool,
    sockets: Collection[str] = (),
    has_overlay: bool = False,
) -> list[Mount]:
    """`sockets` are the host's, to be masked wherever they would show."""
    wanted = _wanted(perimeter, disk, has_landlock)
    for path in sockets:
        if disk.entry(path).kind == "special":
            wanted[path] = Mount("mask", path)
    if has_overlay and perimeter.rules.is_writable(perimeter.workspace):
        wanted[perimeter.workspace] = Mount("overlay", perimeter.workspace)
    mounts: list[Mount] = []
    enclosing: list[Mount] = []
    for path in sorted(wanted, key=top_down):
        while enclosing and not is_within(path, enclosing[-1].path):
            enclosing.pop()
        for mount in _needed(wanted[path], enclosing[-1] if enclosing else None):
            mounts.append(mount)
            if mount.action not in ("link", "mask"):
                enclosing.append(mount)
    return mounts


def _needed(mount: Mount, outer: Mount | None) -> Iterator[Mount]:
    """What it takes to get `mount` inside `outer`: nothing, if that is how it looks already."""
    if outer is None:
        yield mount
        return
    outer_action = "write" if outer.action == "pin" else outer.action
    if mount.action == "link":
        is_needed = outer_action in ("empty", "scratch", "dev")
    elif outer_action == "overlay" and mount.action == "write":
        is_needed = False
    elif mount.action == "mask" or (mount.action == "empty" and not mount.source):
        is_needed = outer_action in _SHOWS_HOST
    else:
        is_needed = mount.action != outer_action or mount.action in ("empty", "scratch", "cache")
    if not is_needed:
        return
    if outer_action == "write":
        between = [folder for folder in ancestors(mount.path) if len(folder) > len(outer.path)]
        yield from (Mount("pin", folder) for folder in reversed(between))
    yield mount


def _wanted(perimeter: Perimeter, disk: Disk, has_landlock: bool) -> dict[str, Mount]:
    rules = perimeter.rules
    wanted: dict[str, Mount] = {}
    rebuilt = set()
    unbacked = wholly_granted(rules)
    for rule in rules:
        path, entry = rule.path, disk.entry(rule.path)
        if rule.name == DENY_EXEC:
            wanted |= _ban(rule, perimeter, disk)
            continue
        if rule.level == "deny" and path != "/" and rules.above(path).level == "read":
            if is_kept_by_system(rule, disk):
                continue
            if not has_landlock or path.startswith(unbacked):
                rebuilt |= _folder_to_rebuild(rule, rules, disk)
            elif entry.kind == "file":
                # Landlock refuses it just as a mask would; only a folder's names need one.
                if rule.name == "credentials" and name_of(path) in STAND_INS:
                    wanted[path] = Mount("given", path, stand_in(perimeter, name_of(path)))
                continue
        if rule.name == "cache":
            if entry.kind == "folder" or not rules.above(path).is_readable:
                wanted[path] = Mount("cache", path, perimeter.private_cache)
        elif rule.level == "private":
            wanted[path] = Mount(_PRIVATE.get(path, "scratch"), path)
        elif path == "/dev/pts" or entry.kind == "link":
            continue  # the sandbox has terminals of its own; a link here is a loop
        elif entry.exists and rule.level != "deny":
            wanted[path] = Mount("write" if rule.level == "write" else "read", path)
        elif entry.exists:
            # A rule on a private folder itself must cover what bubblewrap would put there.
            is_forced = path in ("/", "/tmp", "/dev/shm")
            action: Action = "empty" if entry.kind == "folder" else "mask"
            wanted[path] = Mount(action, path, path if is_forced else "")

    for folder in rebuilt:
        wanted[folder] = Mount("empty", folder, folder)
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

    granted = (link for rule in rules if rule.level != "deny" for link in rule.links)
    for link in (*perimeter.shown_links, *granted):
        if not is_within(link, "/proc") and parent_of(link) != "/dev":
            wanted.setdefault(link, Mount("link", link, disk.entry(link).target))
    for device in perimeter.devices:
        wanted[device.path] = Mount("device", device.path)
        wanted |= {link: Mount("link", link, disk.entry(link).target) for link in device.links}
    return wanted


def _ban(rule: Rule, perimeter: Perimeter, disk: Disk) -> dict[str, Mount]:
    """A script in the program's place says why it does not run."""
    if rule.path == runtime.interpreter() or not disk.entry(rule.path).exists:
        return {}  # the init needs it, so it is left to Landlock
    if perimeter.rules.above(rule.path).level == "write":
        return {rule.path: Mount("mask", rule.path)}  # git would take the script for an edit
    return {rule.path: Mount("given", rule.path, stand_in(perimeter, BANNED))}


def stand_in(perimeter: Perimeter, name: str) -> str:
    return f"{perimeter.state_folder}/stand-ins/{name}"


def _folder_to_rebuild(hole: Rule, rules: RuleTable, disk: Disk) -> set[str]:
    """The folder above a hole, which is to show its other entries one by one.

    A mask covers only what exists, and falls off when the host replaces it. This is for where
    Landlock cannot close those two gaps, as it takes a mount for every entry.
    """
    folder = next(path for path in ancestors(hole.path) if disk.entry(path).exists)
    is_shown = disk.entry(folder).kind == "folder" and rules.governing(folder).level == "read"
    return {folder} if is_shown else set()


def bubblewrap_arguments(
    mounts: list[Mount], *, as_root: bool, tmp_size: float = 0, overlay: Overlay | None = None
) -> list[str]:
    arguments, sealed = [], []
    for action, path, source in mounts:
        if action in ("write", "pin"):
            arguments += ["--bind", path, path]
        elif action == "read":
            arguments += ["--ro-bind", path, path]
        elif action == "cache":
            arguments += ["--bind", source, path]
        elif action == "given":
            arguments += ["--ro-bind", source, path]
        elif action == "mask":
            arguments += ["--ro-bind", "/dev/null", path]  # bound without device access
        elif action == "link":
            arguments += ["--symlink", source, path]
        elif action == "device":
            arguments += ["--dev-bind", path, path]
        elif action == "overlay":
            assert overlay is not None
            arguments += ["--overlay-src", path, "--overlay", *overlay, path]
        elif action in ("empty", "scratch"):
            arguments += ["--size", str(int(tmp_size))] if tmp_size and action == "scratch" else []
            arguments += [] if path == "/" and action == "empty" else ["--tmpfs", path]
        else:
            arguments += [f"--{action}", path]
        # Root needs no capability to write /proc/sys, whose settings are the host's.
        if action in ("empty", "dev") or (action == "proc" and as_root):
            sealed += ["--remount-ro", path]
    return arguments + sealed
