"""The host's side of `init/mount.py`: turning mounts into its steps, and running it."""

from __future__ import annotations

import errno
import marshal
import os
import sys
from collections.abc import Mapping, Sequence

from cerco.core.backend import UnavailableError
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import Descriptor
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.text import printable
from cerco.core.linux import bundle
from cerco.core.linux.init import wire
from cerco.core.linux.mounts import OWN_FOLDERS, Mount, with_outer
from cerco.errors import SandboxError

if TYPE_CHECKING:
    from cerco.core.linux.init.mount import Step as Step
else:
    Step = tuple  # the host need not load the init's module for this name

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# When a new mount covers one of these, it is moved on top with all that it holds and whoever stands
# in it. Any other is simply made again.
_MOVED = ("write", "pin", "tmpfs", "kept", "overlay", "store", "dev", "proc")
_CHANGED = (errno.ESTALE, errno.ENOENT, errno.ELOOP, errno.ENOTDIR)


class MountError(SandboxError):
    path: str
    number: int  # an errno
    is_stale: bool  # whether a new plan may succeed

    def __init__(self, path: str, number: int, reason: str) -> None:
        self.path, self.is_stale = path, number in _CHANGED
        self.number, self.reason = number, reason
        super().__init__(
            f"{printable(path)} changed while it was being mounted. Try again."
            if self.is_stale
            else f"cannot mount {printable(path)}: {reason}. Run `cerco doctor`."
        )


def as_clause(error: BaseException) -> str:
    """Its message, for the reason why a sandbox was stopped. Trying again is no fix then."""
    return str(error).removesuffix(" Try again.").rstrip(".")


def perform(steps: Sequence[Step], namespace: int, stores: list[int]) -> list[str]:
    """Run a helper on a sandbox in which nothing runs. `stores` gets each new store's context.

    If this fails, only some of the steps may have been taken.
    """
    helper = bundle.Helper(bundle.MOUNTER)
    try:
        with Descriptor(wire.pack(list(steps))) as packed:
            wire.send(helper.channel, b"mount", [packed, namespace])
        outcome, contexts = wire.receive(helper.channel)
        stores += contexts
        if not outcome:
            raise SandboxError(f"mounting failed: {printable(bundle.last_error_line(helper.log))}")
        return read_outcome(outcome)
    finally:
        helper.close()


def read_outcome(outcome: bytes) -> list[str]:
    """The stores that got no overlay. Raises if the mounts were not made."""
    number, reason, paths = marshal.loads(outcome)
    if number and not paths:
        raise UnavailableError(
            f"Cerco cannot mount in bubblewrap's namespaces ({reason})",
            "That takes Linux 5.12, and a bubblewrap that is not setuid.",
        )
    if number:
        raise MountError(paths, number, reason)
    return list(paths)


def steps_for(
    mounts: Sequence[Mount], disk: Disk, existing: Mapping[str, Mount] | None = None
) -> list[Step]:
    """What makes `mounts`, given those that exist."""
    steps: list[Step] = []
    fresh: set[str] = set()
    for mount, outer in with_outer(mounts):
        own_folder = outer.path if outer and outer.action in OWN_FOLDERS else ""
        is_there = (existing or {}).get(mount.path) == mount
        is_covered = outer is not None and outer.path in fresh
        if not is_there or (is_covered and mount.action not in _MOVED):
            fresh.add(mount.path)
            steps.append(_step(mount, outer, own_folder, disk))
        elif is_covered:
            steps.append(("move", mount.path, (), _is_folder(mount, disk), None, own_folder))
    return steps


def _step(mount: Mount, outer: Mount | None, own_folder: str, disk: Disk) -> Step:
    action, path, source = mount
    is_folder = _is_folder(mount, disk)
    # Where an agent can rename things, the mount must land on the very file that was planned.
    is_exposed = outer is not None and outer.action in ("write", "pin")
    identity = disk.entry(path).identity if is_exposed else None
    if action in ("write", "pin"):
        return ("write", path, (path,), is_folder, disk.entry(path).identity, own_folder)
    if action in ("read", "device"):
        return (action, path, (path,), is_folder, identity, own_folder)
    if action in ("kept", "read-from"):
        return (
            "write" if action == "kept" else "read",
            path,
            (source,),
            is_folder,
            None,
            own_folder,
        )
    if action in ("dev", "proc"):
        return ("carry", path, (), True, None, own_folder)  # bubblewrap has made them
    if action in ("empty", "mask"):
        return ("blank", path, (), is_folder, identity, own_folder)
    if action in ("overlay", "store"):
        return (
            action,
            path,
            (*source.split("\0"), path),
            True,
            disk.entry(path).identity,
            own_folder,
        )
    if action == "whiteouts":
        return (action, path, tuple(source.split("\0")), True, None, own_folder)
    details = (source,) if source or action == "text" else ()
    return (action, path, details, is_folder, identity, own_folder)


def _is_folder(mount: Mount, disk: Disk) -> bool:
    if mount.action == "read-from":
        # Not by `disk`, which would remember a run's folder that another attempt makes anew.
        return os.path.isdir(mount.source)
    if mount.action in ("read", "write"):
        return disk.entry(mount.path).kind == "folder"
    return mount.action not in ("mask", "text", "device", "link")


def step_to_replace(mount: Mount, outer: Mount, *, is_folder: bool) -> Step:
    """A step that mounts whatever is at the path by then."""
    own_folder = outer.path if outer.action in OWN_FOLDERS else ""
    action, path, details, *_ = _step(mount, outer, own_folder, Disk())
    return (action, path, details, is_folder, None, own_folder)


def step_to_replace_store(store: Mount, outer: Mount, *, has_hosts: bool) -> Step:
    """The same for a store, which is only the sandbox's own layers unless it `has_hosts`."""
    action, path, layers, *_ = step = step_to_replace(store, outer, is_folder=True)
    return step if has_hosts else (action, path, layers[:-1], True, None, outer.path)


def step_to_cover(folder: str) -> Step:
    """For one in a folder of the host's. It does nothing if there is none."""
    return ("blank", folder, (), True, None, "")


def step_to_remove(path: str, outer: Mount, *, is_folder: bool) -> Step:
    return ("remove", path, (), is_folder, None, outer.path)


def step_to_detach(path: str) -> Step:
    """A step that takes away the mounts at a path. A new one must not be stacked on them: it would
    hang on the host's old file, and fall off when that is deleted."""
    return ("detach", path, (), False, None, "")


def steps_to_make_read_only(paths: Sequence[str]) -> list[Step]:
    """Steps that make these mounts read-only, but not those within them."""
    return [("seal", path, (), True, None, "") for path in paths]


def steps_to_make_writable(paths: Sequence[str]) -> list[Step]:
    """Steps that make these paths as writable as the folders around them."""
    return [("unmount", path, (), False, None, "") for path in paths]


def steps_to_protect(levels: Mapping[str, str]) -> list[Step]:
    """Steps that make each path "read"-only or "deny" it again, whatever is there by now."""
    return [
        ("freeze" if level == "read" else "hide", path, (), is_folder, None, "")
        for path, level in levels.items()
        for is_folder in [look_at(path).kind == "folder"]
    ]
