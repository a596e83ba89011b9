"""Mounting a shown file or folder again once the host has replaced it.

A mount holds on to an inode, not to a name. When an editor saves a granted file by renaming, or a
tool is installed anew, the sandbox would keep the old one: it would read what is gone, and its
writes would reach nobody. So the guard has each such path's inode compared with the mounted one.

This is for mounts that lie in a folder of Cerco's making and have no others in them. Within the
host's own folders the kernel drops such a mount, and `guard/mounted.py` puts it back.
"""

from __future__ import annotations

import time
from _thread import allocate_lock
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from cerco.core.host.disk import Disk, Entry, look_at
from cerco.core.host.paths import ancestors
from cerco.core.linux import mounter
from cerco.core.linux.mounts import OWN_FOLDERS, Mount, with_outer

# A file that takes writes is checked every time. The others wait, so that a run of short commands
# does not pay for them.
_SECONDS_BETWEEN_CHECKS = 0.05


class ReplacedSources:
    def __init__(self, guarded: Sequence[str], new_layers: Callable[[Mount], str]) -> None:
        """The guard could not follow a new one of the `guarded` folders, so those stay as they are.

        `new_layers` gives the folders for another overlay of a store.
        """
        self._fixed = {folder for path in guarded for folder in (path, *ancestors(path))}
        self._new_layers = new_layers
        self._mounted: dict[str, tuple[Mount, Mount, Entry]] = {}  # each with its outer mount
        self.writable_files: list[str] = []
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._lock = allocate_lock()

    def follow(self, mounts: Sequence[Mount], disk: Disk) -> None:
        """These are the sandbox's mounts from now on, made of the files that `disk` saw."""
        pairs = [(mount, outer) for mount, outer in with_outer(mounts) if outer]
        holders = {outer.path for _, outer in pairs} | self._fixed
        with self._lock:
            self._mounted = {
                mount.path: (mount, outer, disk.entry(mount.path))
                for mount, outer in pairs
                if mount.action in ("read", "write", "store") and outer.action in OWN_FOLDERS
                if mount.path not in holders
            }
            self.writable_files = [
                path
                for path, (mount, _, entry) in self._mounted.items()
                if mount.action == "write" and entry.kind == "file"
            ]

    def stop(self) -> set[str]:
        """Until the next `follow`. Returns the paths whose mounts are out of date."""
        with self._lock:
            mounted, self._mounted, self.writable_files = self._mounted, {}, []
        return {p for p, (*_, was) in mounted.items() if not was.exists or look_at(p) != was}

    def mount_again(
        self,
        change: Callable[[Sequence[mounter.Step]], None],
        pause: Callable[[], AbstractContextManager[object]],
    ) -> None:
        is_due = time.monotonic() >= self._next_check
        if not is_due and not self.writable_files:
            return
        with self._lock:
            if is_due:
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            paths = self._mounted if is_due else self.writable_files
            if steps := [step for path in paths for step in self._steps_for(path)]:
                with pause():
                    change(steps)

    def _steps_for(self, path: str) -> list[mounter.Step]:
        (mount, outer, was), now = self._mounted[path], look_at(path)
        if now == was:
            return []
        is_writable_file = path in self.writable_files
        if now.kind != ("file" if is_writable_file else was.kind):
            # What was removed stays readable, and a folder refuses new files by itself.
            if not is_writable_file or not was.exists:
                return []
            new, now = Mount("mask", path), Entry("missing")
        elif Disk().resolve(path).links:
            return []  # it now leads to a place that the policy has not seen
        elif mount.action == "store":
            new = mount = mount._replace(source=self._new_layers(mount))
        else:
            new = mount
        self._mounted[path] = (mount, outer, now)
        return [mounter.replacing(new, outer, is_folder=now.kind == "folder")]
