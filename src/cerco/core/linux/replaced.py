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
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from cerco.core.host.disk import Disk, Entry, look_at
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors
from cerco.core.linux import mounter
from cerco.core.linux.mounts import OWN_FOLDERS, Mount, with_outer

# A file that takes writes is checked every time. The others wait, so that a run of short commands
# does not pay for them.
_SECONDS_BETWEEN_CHECKS = 0.05
_MOST_ATTEMPTS = 5  # the host may replace a file again while it is being mounted
_MISSING, _UNKNOWN = Entry("missing"), Entry("locked")


class _Source(NamedTuple):
    mount: Mount
    outer: Mount
    is_folder: bool
    mounted: Entry  # what the host had there then


class ReplacedSources:
    def __init__(self, guarded: Sequence[str], new_layers: Callable[[Mount], str]) -> None:
        """The guard could not follow a new one of the `guarded` folders, so those stay as they are.

        `new_layers` gives the folders for another overlay of a store.
        """
        self._fixed = {folder for path in guarded for folder in (path, *ancestors(path))}
        self._new_layers = new_layers
        self._sources: dict[str, _Source] = {}
        self.writable_files: list[str] = []
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._lock = allocate_lock()

    def follow(self, mounts: Sequence[Mount], disk: Disk) -> None:
        """These are the sandbox's mounts from now on, made of the files that `disk` saw."""
        pairs = [(mount, outer) for mount, outer in with_outer(mounts) if outer]
        holders = {outer.path for _, outer in pairs} | self._fixed
        with self._lock:
            self._sources = {
                mount.path: _Source(mount, outer, entry.kind != "file", entry)
                for mount, outer in pairs
                if mount.action in ("read", "write", "store") and outer.action in OWN_FOLDERS
                if mount.path not in holders and (entry := disk.entry(mount.path)).kind != "special"
            }
            self.writable_files = [
                path
                for path, source in self._sources.items()
                if source.mount.action == "write" and not source.is_folder
            ]

    def stop(self) -> dict[str, bool]:
        """Until the next `follow`. Returns each path whose mount is out of date, and whether that
        is of a folder."""
        with self._lock:
            sources, self._sources, self.writable_files = self._sources, {}, []
        return {
            path: source.is_folder
            for path, source in sources.items()
            if not source.mounted.exists or look_at(path) != source.mounted
        }

    def mount_again(
        self,
        change: Callable[[Sequence[mounter.Step]], None],
        pause: Callable[[], AbstractContextManager[object]],
    ) -> None:
        is_due = (began := time.monotonic()) >= self._next_check
        if not is_due and not self.writable_files:
            return
        with self._lock:
            paths = self._sources if is_due else self.writable_files
            if steps := self._steps_for(paths):
                with pause():
                    self._take(steps, change)
            if is_due:  # a file that keeps changing must not keep the sandbox paused
                rest = max(_SECONDS_BETWEEN_CHECKS, 10 * (time.monotonic() - began))
                self._next_check = began + rest

    def _take(
        self, steps: list[mounter.Step], change: Callable[[Sequence[mounter.Step]], None]
    ) -> None:
        """What cannot be mounted now is left for the next check."""
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                change(steps)
                return
            except mounter.MountError as error:
                if not error.is_stale:
                    raise
            paths = [step[1] for step in steps]
            for path in paths:
                self._sources[path] = self._sources[path]._replace(mounted=_UNKNOWN)
            if attempt == _MOST_ATTEMPTS or not (steps := self._steps_for(paths)):
                return

    def _steps_for(self, paths: Iterable[str]) -> list[mounter.Step]:
        steps = []
        for path in paths:
            (mount, outer, is_folder, mounted), now = self._sources[path], look_at(path)
            if now == mounted:
                continue
            # Through a link, the path would lead to a place that the policy has not seen.
            if now.kind == ("folder" if is_folder else "file") and not Disk().resolve(path).links:
                if mount.action == "store":
                    mount = mount._replace(source=self._new_layers(mount))
                new = mount
            elif mount.action == "write" and mounted != _MISSING:
                new, now = blank_at(path, is_folder), _MISSING
            else:
                continue  # what was removed stays readable, so that a tool goes on running
            self._sources[path] = _Source(mount, outer, is_folder, now)
            steps.append(mounter.replacing(new, outer, is_folder=is_folder))
        return steps


def blank_at(path: str, is_folder: bool) -> Mount:
    """It refuses the writes that would reach nobody."""
    return Mount("empty" if is_folder else "mask", path)
