"""Resolving [process] and [changes]: limits, programs that may not run, and devices.

This is imported only under a ceiling, or if `Settings.has_process_or_changes_keys`.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.paths import child_of, is_within, parent_of, program_files, typed
from cerco.core.host.text import native, printable, quoted
from cerco.core.policy.ceiling import cut_warning
from cerco.core.policy.limits import defaults, is_looser, shown_limit
from cerco.core.policy.loader.written_rules import refuse_lists
from cerco.core.policy.perimeter import Perimeter, Retention
from cerco.core.policy.rules import DENY_EXEC, Rule
from cerco.core.policy.settings import Source, last_value
from cerco.errors import PolicyError

if TYPE_CHECKING:
    from cerco.core.policy.loader.ceiling import CeilingFile

# Searched besides PATH, which a command may change.
_PROGRAM_FOLDERS = "/usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin /snap/bin"
_OWN_PROGRAM_FOLDERS = (".", "bin", ".venv/bin", "node_modules/.bin")
# A folder, and how its GPU nodes' names start. DRM's `card` nodes also drive the host's screen.
_GPU_NODES = (
    ("/dev/dri", ("renderD",)),
    ("/dev/accel", ("accel",)),
    ("/dev/nvidia-caps", ("nvidia-cap",)),
    ("/dev", ("nvidia", "kfd", "dxg")),
)
_OWN_DEVICES = ("/dev/shm", "/dev/pts", "/dev/ptmx", "/dev/tty", "/dev/cerco")


def with_process(
    perimeter: Perimeter,
    sources: Sequence[Source],
    ceiling: CeilingFile | None,
    disk: Disk,
    *,
    permissive: bool,
) -> Perimeter:
    """Permissive mode keeps the limits, and of `deny_exec` only the ceiling's."""

    def exists(path: str) -> bool:
        return disk.entry(_resolved(typed(native(path)), perimeter, disk)).exists

    of_ceiling = [ceiling.source] if ceiling else []
    for source in (*sources, *of_ceiling):
        refuse_lists(source, "changes.exclude", source.settings.exclude, exists)
        refuse_lists(source, DENY_EXEC, source.settings.deny_exec, exists)
    warnings = list(perimeter.warnings)
    banning = of_ceiling if permissive else [*sources, *of_ceiling]
    banned = {name: source.label for source in banning for name in source.settings.deny_exec}
    for name, label in banned.items():
        for rule in _bans(name, label, perimeter, disk):
            if perimeter.rules.governing(rule.path).is_readable:
                perimeter.rules.put(rule)
    return perimeter._replace(
        limits=_limits(sources, ceiling, warnings),
        deny_exec=banned,
        devices=_devices(sources, ceiling, disk, warnings),
        changes=_retention(sources, ceiling, warnings),
        plain=_plain_keys(perimeter, ceiling),
        warnings=tuple(warnings),
    )


def _limits(
    sources: Sequence[Source], ceiling: CeilingFile | None, warnings: list[str]
) -> dict[str, float]:
    limits = {name: value for each in sources for name, value in each.settings.limits.items()}
    if ceiling is None:
        return limits
    for name, most in ceiling.source.settings.limits.items():
        if name in limits and is_looser(name, limits[name], most):
            asked = f"process.{name} of {shown_limit(name, limits[name])}"
            outcome = f"it is {shown_limit(name, most)}"
            warnings.append(cut_warning(asked, ceiling.source.label, outcome))
        # A ceiling takes away. It does not lift a default that is tighter.
        wanted = limits.get(name, defaults().get(name, most))
        limits[name] = most if is_looser(name, wanted, most) else wanted
    return limits


def _plain_keys(perimeter: Perimeter, ceiling: CeilingFile | None) -> Mapping[str, object]:
    """Nothing says which of two values is the safer, so neither may take the other's place."""
    if ceiling is None:
        return perimeter.plain
    fixed = ceiling.source.settings.plain
    for name, value in perimeter.plain.items():
        if name.partition(".")[0] in ceiling.named and fixed.get(name) != value:
            allowed = f"only {quoted(str(fixed[name]))}" if name in fixed else "no value"
            raise PolicyError(
                f"{name} is {quoted(str(value))}, but {ceiling.source.label} allows {allowed} for "
                "it. Remove the key, or ask the administrator."
            )
    return {**perimeter.plain, **fixed}


def _resolved(path: str, perimeter: Perimeter, disk: Disk) -> str:
    path = perimeter.home + path[1:] if path.startswith("~/") else path
    return disk.resolve(fs.path.join(perimeter.workspace, path)).path


def _bans(written: str, label: str, perimeter: Perimeter, disk: Disk) -> Iterator[Rule]:
    name = typed(native(written))
    if "/" in name:
        paths = [perimeter.home + name[1:] if name.startswith("~/") else name]
    else:
        searched = (*perimeter.env["PATH"].split(os.pathsep), *_PROGRAM_FOLDERS.split())
        paths = [f"{folder or '.'}/{name}" for folder in (*searched, *_OWN_PROGRAM_FOLDERS)]
    for path in (file for each in paths for file in program_files(each, perimeter.env)):
        real = disk.resolve(fs.path.join(perimeter.workspace, path)).path
        kind = disk.entry(real).kind
        if kind == "folder" and "/" in name:
            raise PolicyError(
                f"{label}: {DENY_EXEC} has {quoted(written)}, which is a folder. Name a program, "
                "or hide the folder with files.deny."
            )
        if kind == "file" and ("/" in name or sys.platform == "win32" or _mode_of(real) & 0o111):
            for same in _hard_links(real, disk):
                yield Rule(same, "deny", DENY_EXEC, label, written)


def _hard_links(path: str, disk: Disk) -> list[str]:
    """The file's names in its folder. Landlock grants inodes, so one name would grant them all."""
    try:
        if fs.lstat(path).st_nlink == 1:
            return [path]
    except OSError:
        return []
    folder, identity = parent_of(path), disk.entry(path).identity
    beside = (child_of(folder, name) for name in disk.names(folder))
    return [path, *(each for each in beside if disk.entry(each).identity == identity)]


def _mode_of(path: str) -> int:
    try:
        return fs.lstat(path).st_mode
    except OSError:
        return 0


def _devices(
    sources: Sequence[Source], ceiling: CeilingFile | None, disk: Disk, warnings: list[str]
) -> tuple[Rule, ...]:
    found: dict[str, Rule] = {}
    for source in sources:
        for written in source.settings.devices:
            grant = f"process.devices {quoted(written)} ({source.label})"
            if not (nodes := _nodes(written, source.label, disk)):
                warnings.append(f"{grant} grants nothing, as this machine has no such device")
            elif ceiling and "process" in ceiling.named:
                most = ceiling.source
                allowed = [
                    node.path
                    for each in most.settings.devices
                    for node in _nodes(each, most.label, disk)
                ]
                kept = [n for n in nodes if any(is_within(n.path, path) for path in allowed)]
                if kept != nodes:
                    outcome = "only part of it is granted" if kept else "it is left out"
                    warnings.append(cut_warning(grant, most.label, outcome))
                nodes = kept
            found |= {node.path: node for node in nodes}
    return tuple(found.values())


def _nodes(written: str, label: str, disk: Disk) -> list[Rule]:
    """Each device gets its own rule, so that what else a folder holds or gains stays out."""
    if written == "gpu":
        paths = [
            child_of(folder, name)
            for folder, starts in _GPU_NODES
            for name in disk.names(folder)
            if name.startswith(starts)
        ]
    elif disk.entry(real := disk.resolve(native(written)).path).kind == "folder":
        paths = [child_of(real, name) for name in disk.names(real)]
    else:
        paths = [native(written)]
    nodes = []
    for path in paths:
        real, links = disk.resolve(path)
        is_device = stat.S_IFMT(_mode_of(real)) in (stat.S_IFCHR, stat.S_IFBLK)
        is_own = any(is_within(real, own) for own in _OWN_DEVICES) or not is_within(real, "/dev")
        if is_own or (not is_device and paths == [native(written)] and _mode_of(real)):
            raise PolicyError(
                f"{label}: process.devices has {quoted(written)}, but {printable(real)} is not a "
                "device that can be granted. Name one device, such as /dev/fuse."
            )
        if is_device:
            nodes.append(Rule(real, "write", "process.devices", label, written, links))
    return nodes


def _retention(
    sources: Sequence[Source], ceiling: CeilingFile | None, warnings: list[str]
) -> Retention:
    settings = [source.settings for source in sources]
    exclude = tuple(dict.fromkeys(path for each in settings for path in each.exclude))
    keep, size = last_value(settings, "keep"), last_value(settings, "max_size")
    is_on = last_value(settings, "checkpoint")
    if ceiling is None or "changes" not in ceiling.named:
        return Retention(exclude, keep, size, is_on)
    most, label = ceiling.source.settings, ceiling.source.label
    for path in exclude:
        if path not in most.exclude:
            warnings.append(cut_warning(f"changes.exclude {quoted(path)}", label, "it is recorded"))
    if is_on is False and most.checkpoint is not False:
        warnings.append(cut_warning("changes.checkpoint = false", label, "runs are recorded"))
        is_on = None
    return Retention(
        tuple(path for path in exclude if path in most.exclude),
        min(filter(None, (keep, most.keep)), default=None),
        min(filter(None, (size, most.max_size)), default=None),
        is_on,
    )
