"""Mounting a shown file or folder again once the host has replaced it.

A mount holds on to an inode, not to a name. When an editor saves a granted file by renaming, or a
tool is installed anew, the sandbox would keep the old one: it would read what is gone, and its
writes would reach nobody. So the guard has each such path's inode compared with the mounted one.

- In a folder of Cerco's making, the old mount stays until this takes it away.
- In one of the host's that is read-only, the kernel drops the mount of what is deleted, and the
  mount of what is renamed goes along.
- In one that is writable, a mount is a protection, and `guard/mounted.py` puts it back.

A folder with other mounts in it is not made anew. If it takes writes it is covered instead.
"""

from __future__ import annotations

import os
import time
from _thread import allocate_lock
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress

from cerco.core.host.disk import Disk, Entry, look_at
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors, is_within
from cerco.core.linux import mounter
from cerco.core.linux.mounts import OWN_FOLDERS, Mount, with_outer
from cerco.core.policy.rules import RuleTable

# What takes writes is checked every time. The others wait, so that a run of short commands does not
# pay for them.
_SECONDS_BETWEEN_CHECKS = 0.05
_MOST_ATTEMPTS = 5  # the host may replace a file again while it is being mounted
_MISSING, _UNKNOWN = Entry("missing"), Entry("locked")


class _Source(NamedTuple):
    mount: Mount
    outer: Mount
    is_folder: bool
    mounted: Entry  # what the host had there then
    has_others: bool = False


class ReplacedSources:
    def __init__(self, guarded: Sequence[str], new_layers: Callable[[Mount], str]) -> None:
        """The guard could not follow a new one of the `guarded` folders, so those stay as they are.

        `new_layers` gives the folders for another overlay of a store.
        """
        self._fixed = {folder for path in guarded for folder in (path, *ancestors(path))}
        self._new_layers = new_layers
        self._sources: dict[str, _Source] = {}
        self._earlier: dict[str, _Source] = {}
        self._handles: dict[str, int] = {}  # they tell where a mount has gone along to
        self._paths: set[str] = set()  # of all mounts
        self.writable: list[str] = []
        self.has_covered_others = False  # then only a new sandbox can follow another plan
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._lock = allocate_lock()

    def follow(self, mounts: Sequence[Mount], disk: Disk, rules: RuleTable) -> None:
        """These are the sandbox's mounts from now on, made of the files that `disk` saw."""
        pairs = [(mount, outer) for mount, outer in with_outer(mounts) if outer]
        holders = {outer.path for _, outer in pairs}
        around_writes = {outer.path for mount, outer in pairs if mount.action == "write"}
        sources = {}
        for mount, outer in pairs:
            path, is_own = mount.path, outer.action in OWN_FOLDERS
            if mount.action == "write":
                is_followed = is_own or (outer.action == "read" and path not in holders)
            else:
                is_needed = path not in holders or (
                    mount.action == "read" and path in around_writes
                )
                is_followed = is_own and is_needed and mount.action in ("read", "store")
            earlier, rule = self._earlier.get(path), rules.at(path)
            if is_followed and path not in self._fixed:
                # A new plan does not make a folder with others in it anew either.
                entry = earlier.mounted if earlier and earlier.has_others else disk.entry(path)
                if entry.kind != "special":
                    is_folder = entry.kind != "file"
                    sources[path] = _Source(mount, outer, is_folder, entry, path in holders)
            elif earlier and rule and rule.level == "write" and not disk.entry(path).exists:
                sources[path] = earlier._replace(outer=outer, mounted=_MISSING)  # it may come back
        with self._lock:
            self._sources, self._paths = sources, {mount.path for mount in mounts}
            self.writable = [path for path in sources if sources[path].mount.action == "write"]
            self.close()
            for path in self.writable:
                self._hold_on_to(path)

    def stop(self) -> dict[str, bool]:
        """Until the next `follow`. Returns each path whose mount is out of date, and whether that
        is of a folder."""
        with self._lock:
            self._earlier, self._sources, self.writable = self._sources, {}, []
        return {
            path: source.is_folder
            for path, source in self._earlier.items()
            if not source.has_others
            if not source.mounted.exists or look_at(path) != source.mounted
        }

    def close(self) -> None:
        while self._handles:
            os.close(self._handles.popitem()[1])

    def mount_again(
        self,
        change: Callable[[Sequence[mounter.Step]], None],
        pause: Callable[[], AbstractContextManager[object]],
    ) -> None:
        is_due = (began := time.monotonic()) >= self._next_check
        if not is_due and not self.writable:
            return
        with self._lock:
            if steps := self._steps_for(self._sources if is_due else self.writable):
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
            paths = self._sources.keys() & {step[1] for step in steps}
            for path in paths:
                self._sources[path] = self._sources[path]._replace(mounted=_UNKNOWN)
            if attempt == _MOST_ATTEMPTS or not (steps := self._steps_for(paths)):
                return

    def _steps_for(self, paths: Iterable[str]) -> list[mounter.Step]:
        found = ((path, look_at(path)) for path in sorted(paths))
        changed = [(path, now) for path, now in found if now != self._sources[path].mounted]
        return [step for path, now in changed for step in self._steps_at(path, now)]

    def _steps_at(self, path: str, now: Entry) -> list[mounter.Step]:
        source = mount, outer, is_folder, mounted, has_others = self._sources[path]
        blank = mounter.replacing(blank_at(path, is_folder), outer, is_folder=is_folder)
        if has_others:
            self._sources[path], self.has_covered_others = source._replace(mounted=now), True
            return [blank]
        if self.has_covered_others and outer.action not in OWN_FOLDERS:
            return []  # its folder may be the one that is covered
        # Through a link, the path would lead to a place that the policy has not seen.
        is_there = (
            now.kind == ("folder" if is_folder else "file") and not Disk().resolve(path).links
        )
        if not is_there and (mount.action != "write" or mounted == _MISSING):
            return []  # what was removed stays readable, so that a tool goes on running
        steps = [mounter.detaching(each) for each in (*self._moved_to(path), path)]
        if not is_there:
            self._sources[path] = source._replace(mounted=_MISSING)
            return [*steps, blank] if outer.action in OWN_FOLDERS else steps
        if mount.action == "store":
            mount = mount._replace(source=self._new_layers(mount))
        self._sources[path] = source._replace(mount=mount, mounted=now)
        self._hold_on_to(path)
        return [*steps, mounter.replacing(mount, outer, is_folder=is_folder)]

    def _hold_on_to(self, path: str) -> None:
        if self._sources[path].outer.action == "read":
            with suppress(OSError):
                self._handles[path] = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # type: ignore[attr-defined, unused-ignore]

    def _moved_to(self, path: str) -> list[str]:
        """Where the old mount would still take writes, under a name that was never granted."""
        if (handle := self._handles.pop(path, None)) is None:
            return []
        place = os.readlink(f"/proc/self/fd/{handle}")
        os.close(handle)
        is_in_sight = is_within(place, self._sources[path].outer.path)
        return [place] if is_in_sight and place not in self._paths else []


def blank_at(path: str, is_folder: bool) -> Mount:
    """It refuses the writes that would reach nobody."""
    return Mount("empty" if is_folder else "mask", path)
