"""The host's side of `init/mount.py`: turning mounts into its steps, and running it."""

import errno
import marshal
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cerco.backends.linux import bundle
from cerco.backends.linux.init import wire
from cerco.backends.linux.mounts import OWN_FOLDERS, Mount, with_outer
from cerco.backends.protocol import UnavailableError
from cerco.errors import SandboxError
from cerco.host.disk import Disk, look_at
from cerco.host.files import Descriptor
from cerco.host.text import printable
from cerco.host.waiting import is_ready

if TYPE_CHECKING:
    from cerco.backends.linux.init.mount import Step as Step
else:
    Step = tuple

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# When a new mount covers one of these, it is moved on top with all that it holds and whoever stands
# in it. Any other is simply made again.
_MOVED = ("write", "pin", "scratch", "own", "overlay", "store", "dev", "proc")
_CHANGED = (errno.ESTALE, errno.ENOENT, errno.ELOOP, errno.ENOTDIR)


class MountError(SandboxError):
    def __init__(self, path: str, number: int, reason: str) -> None:
        self.path, self.is_stale = path, number in _CHANGED
        super().__init__(
            f"{printable(path)} changed while it was being mounted. Try again."
            if self.is_stale
            else f"cannot mount {printable(path)}: {reason}. Run `cerco doctor`."
        )


class Mounter:
    """One run of the helper. It starts at once, so as to be ready by the time its order is."""

    def __init__(self) -> None:
        self._log = bundle.error_log()
        self._channel, theirs = wire.pair()
        try:
            self._pid = bundle.start_python(bundle.MOUNTER, theirs.fileno(), self._log)
        finally:
            theirs.close()

    def order_start(self, steps: Sequence[Step]) -> int:
        """Returns the socket on which the init is to send its namespace, and wait."""
        ours, inits = wire.pair()
        with Descriptor(ours.detach()) as fd:
            self._order(b"start", steps, fd)
        return inits.detach()

    def order_change(self, steps: Sequence[Step], namespace: int) -> None:
        self._order(b"change", steps, namespace)

    def _order(self, verb: bytes, steps: Sequence[Step], fd: int) -> None:
        with Descriptor(wire.pack(list(steps))) as packed:
            wire.send(self._channel, verb, [packed, fd])

    def outcome(self, *, has_init_failed: bool = False) -> list[str]:
        """The stores that got no overlay. Raises if the mounts were not made."""
        if has_init_failed and not is_ready(self._channel.fileno(), 1):
            return []
        answer = wire.receive(self._channel)[0]
        if not answer:
            if has_init_failed and not os.fstat(self._log).st_size:
                return []  # it had nothing to mount in, and the init's own words say why
            raise SandboxError(f"mounting failed: {printable(bundle.last_words(self._log))}")
        number, reason, paths = marshal.loads(answer)
        if number and not paths:
            raise UnavailableError(
                f"Cerco cannot mount in bubblewrap's namespaces ({reason})",
                "That takes Linux 5.12, and a bubblewrap that is not setuid.",
            )
        if number:
            raise MountError(paths, number, reason)
        return list(paths)

    def close(self) -> None:
        self._channel.close()
        bundle.reap(self._pid)
        os.close(self._log)


def perform(steps: Sequence[Step], namespace: int) -> None:
    """Change the mounts of a sandbox that is paused. If this fails, the sandbox must end."""
    mounter = Mounter()
    try:
        mounter.order_change(steps, namespace)
        mounter.outcome()
    finally:
        mounter.close()


def steps_for(
    mounts: Sequence[Mount], disk: Disk, existing: Mapping[str, Mount] | None = None
) -> list[Step]:
    """What makes `mounts`, given those that exist. Bubblewrap has made /dev and /proc."""
    steps: list[Step] = []
    fresh: set[str] = set()
    for mount, outer in with_outer(mounts):
        holder = outer.path if outer and outer.action in OWN_FOLDERS else ""
        is_there = mount.action in ("dev", "proc") or (existing or {}).get(mount.path) == mount
        is_covered = outer is not None and outer.path in fresh
        if not is_there or (is_covered and mount.action not in _MOVED):
            fresh.add(mount.path)
            steps.append(_step(mount, outer, holder, disk))
        elif is_covered:
            steps.append(("move", mount.path, (), _is_folder(mount, disk), None, holder))
    return steps


def _step(mount: Mount, outer: Mount | None, holder: str, disk: Disk) -> Step:
    action, path, source = mount
    is_folder = _is_folder(mount, disk)
    # Where an agent can rename things, the mount must land on the very file that was planned.
    is_exposed = outer is not None and outer.action in ("write", "pin")
    identity = disk.entry(path).identity if is_exposed else None
    if action in ("write", "pin"):
        return ("write", path, (path,), is_folder, disk.entry(path).identity, holder)
    if action in ("read", "device"):
        return (action, path, (path,), is_folder, identity, holder)
    if action in ("own", "given"):
        return ("write" if action == "own" else "read", path, (source,), is_folder, None, holder)
    if action in ("empty", "mask"):
        return ("blank", path, (), is_folder, identity, holder)
    if action in ("overlay", "store"):
        return (action, path, (*source.split("\0"), path), True, disk.entry(path).identity, holder)
    details = (source,) if source or action == "text" else ()
    return (action, path, details, is_folder, identity, holder)


def _is_folder(mount: Mount, disk: Disk) -> bool:
    if mount.action in ("read", "write"):
        return disk.entry(mount.path).kind == "folder"
    return mount.action not in ("mask", "text", "device", "link")


def sealing(paths: Sequence[str]) -> list[Step]:
    """Steps that make these mounts read-only, but not those within them."""
    return [("seal", path, (), True, None, "") for path in paths]


def lifting(paths: Sequence[str]) -> list[Step]:
    """Steps that make these paths as writable as the folders around them."""
    return [("unmount", path, (), False, None, "") for path in paths]


def protecting(levels: Mapping[str, str]) -> list[Step]:
    """Steps that make each path "read"-only or "deny" it again, whatever is there by now."""
    return [
        ("freeze" if level == "read" else "hide", path, (), is_folder, None, "")
        for path, level in levels.items()
        for is_folder in [look_at(path).kind == "folder"]
    ]
