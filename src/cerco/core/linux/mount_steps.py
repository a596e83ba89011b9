"""Turning a plan's mounts into steps, and having those taken in a running sandbox.

A `Mount` (`mounts.py`) says how a path is to look. A step is one operation for `init/mount.py`,
which lists the operations and makes the system calls.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
import stat
import sys
from collections.abc import Mapping, Sequence

from cerco.core.backend import UnavailableError
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import Descriptor
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import parent_of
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


# The operation that makes each kind of mount. For any other kind it has the kind's own name.
_OPERATIONS = {
    "pin": "write", "kept": "write", "read-from": "read",
    "dev": "carry", "proc": "carry", "empty": "blank", "mask": "blank",
}  # fmt: skip
# When a new mount covers one of these, it is moved on top with all that it holds and whoever stands
# in it. Any other is simply made again.
_MOVED = ("write", "pin", "tmpfs", "kept", "overlay", "store", "dev", "proc")
_CHANGED = (errno.ESTALE, errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
_USUAL_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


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
    """The error's message as a reason why a sandbox was stopped, when trying again is no fix."""
    return str(error).removesuffix(" Try again.").rstrip(".")


def perform(steps: Sequence[Step], namespace: int, stores: list[int]) -> list[str]:
    """Have a helper take the steps in a sandbox in which nothing runs.

    `stores` gets each new store's context. If this fails, some steps may have been taken.
    """
    helper = bundle.Helper(bundle.MOUNT_HELPER)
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
    """Returns the stores that got no overlay. Raises if the mounts were not made."""
    number, reason, paths = marshal.loads(outcome)
    if number and not paths:
        raise UnavailableError(
            f"Cerco cannot mount in bubblewrap's namespaces ({reason})",
            "That takes Linux 5.12, and a bubblewrap that is not setuid.",
        )
    if number:
        raise MountError(paths, number, reason)
    return list(paths)


def new_step(
    operation: str,
    path: str,
    *details: str,
    is_folder: bool = False,
    identity: tuple[int, int] | None = None,
    own_folder: str = "",
) -> Step:
    """A step is a plain tuple because it is marshalled. `init/mount.py` explains its parts."""
    return (operation, path, details, is_folder, identity, own_folder)


def steps_for(
    mounts: Sequence[Mount], disk: Disk, existing: Mapping[str, Mount] | None = None
) -> list[Step]:
    """The steps that make `mounts`, in a sandbox that has the `existing` ones already."""
    steps: list[Step] = []
    fresh: set[str] = set()
    for mount, outer in with_outer(mounts):
        is_there = (existing or {}).get(mount.path) == mount
        is_covered = outer is not None and outer.path in fresh
        if not is_there or (is_covered and mount.action not in _MOVED):
            fresh.add(mount.path)
            identity = disk.entry(mount.path).identity if _needs_identity(mount, outer) else None
            steps.append(step_to_mount(mount, outer, _is_folder(mount, disk), identity))
        elif is_covered:
            is_folder, own = _is_folder(mount, disk), _own_folder(outer)
            steps.append(new_step("move", mount.path, is_folder=is_folder, own_folder=own))
    return steps


def step_to_mount(
    mount: Mount, outer: Mount | None, is_folder: bool, identity: tuple[int, int] | None = None
) -> Step:
    """Without an `identity`, the step mounts whatever is at the path by then."""
    operation = _OPERATIONS.get(mount.action, mount.action)
    path, details, own = mount.path, _details(mount), _own_folder(outer)
    return new_step(
        operation, path, *details, is_folder=is_folder, identity=identity, own_folder=own
    )


def _own_folder(outer: Mount | None) -> str:
    return outer.path if outer and outer.action in OWN_FOLDERS else ""


def _details(mount: Mount) -> list[str]:
    action, path, source = mount
    if action in ("write", "pin", "read", "device"):
        return [path]
    if action in ("overlay", "store"):
        return [*source.split("\0"), path]
    if action == "whiteouts":
        return source.split("\0")
    return [source] if action == "text" or (source and action not in ("empty", "mask")) else []


def _needs_identity(mount: Mount, outer: Mount | None) -> bool:
    """Where an agent can rename things, the mount must land on the very file that was planned."""
    if mount.action in ("write", "pin", "overlay", "store"):
        return True
    is_exposed = outer is not None and outer.action in ("write", "pin")
    return is_exposed and mount.action not in ("kept", "read-from", "dev", "proc", "whiteouts")


def _is_folder(mount: Mount, disk: Disk) -> bool:
    if mount.action == "read-from":
        # Not by `disk`, which would remember a run's folder that another attempt makes anew.
        return os.path.isdir(mount.source)
    if mount.action in ("read", "write"):
        return disk.entry(mount.path).kind == "folder"
    return mount.action not in ("mask", "text", "device", "link")


def steps_to_protect(levels: Mapping[str, str]) -> list[Step]:
    """Steps that make each path "read"-only or "deny" it again, whatever is there by now."""
    operations = {path: "freeze" if level == "read" else "hide" for path, level in levels.items()}
    return [
        new_step(operation, path, is_folder=look_at(path).kind == "folder")
        for path, operation in operations.items()
    ]


def last_steps(mounts: Sequence[Mount], shared: str, *, seals_proc: bool = False) -> list[Step]:
    """The steps that follow those of `mounts`. `shared` is the run's folder of files."""
    is_root = os.geteuid() == 0
    steps = _steps_to_protect_devices(mounts, parent_of(shared)) if is_root else []
    # Root needs no capability to write /proc/sys, whose settings are the host's.
    sealed = ("/dev", "/proc") if seals_proc or is_root else ("/dev",)
    return steps + [_seal(path) for path in sealed]


def _steps_to_protect_devices(mounts: Sequence[Mount], run_folder: str) -> list[Step]:
    """Root's commands own the host's device files, and could take /dev/null from every other
    program with a `chmod`. So they get files of their own for the same devices. Where none can be
    made, the host's are mounted read-only, through which a device can still be written to."""
    granted = [_seal(mount.path) for mount in mounts if mount.action == "device"]
    if not os.statvfs(run_folder).f_flag & os.ST_NODEV:
        with contextlib.suppress(OSError):  # a container may forbid it
            return [_step_to_own_device(name, run_folder) for name in _USUAL_DEVICES] + granted
    return [_seal(f"/dev/{name}") for name in _USUAL_DEVICES] + granted


def _step_to_own_device(name: str, run_folder: str) -> Step:
    path, node = f"/dev/{name}", f"{run_folder}/device-{name}"
    if not os.path.lexists(node):  # an earlier attempt to start may have made it
        os.mknod(node, stat.S_IFCHR, os.stat(path).st_rdev)
        os.chmod(node, 0o666)
    return new_step("device", path, node)


def _seal(path: str) -> Step:
    return new_step("seal", path, is_folder=True)
