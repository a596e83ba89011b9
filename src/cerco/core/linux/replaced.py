"""Mounting a shown file or folder again once the host has replaced it.

A mount holds on to an inode, not to a name. When an editor saves a granted file by renaming, or a
tool is installed anew, the sandbox would keep the old one: it would read what is gone, and its
writes would reach nobody. So the guard has each such path's inode compared with the mounted one.

- In a folder of Cerco's making, the old mount stays until this takes it away.
- In one of the host's that is read-only, the kernel drops the mount of what is deleted, and the
  mount of what is renamed goes along.
- In one that is writable, a mount is a protection, and `guard/mounted.py` puts it back.

A folder with a protected or hidden path in it is not made anew, since that takes a new plan. It is
covered instead, so that nothing in it is shown without that protection.
"""

from __future__ import annotations

import os
import time
from _thread import allocate_lock
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress

from cerco.core.denials import Denial
from cerco.core.host.disk import Disk, DiskEntry, look_at
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.paths import ancestors, is_within
from cerco.core.linux.mount_steps import MountError, Step, new_step, step_to_mount
from cerco.core.linux.mounts import OWN_FOLDERS, Mount, with_outer
from cerco.core.policy.rules import RuleTable

if TYPE_CHECKING:
    from cerco.core.linux.guard.mounted import MountView
    from cerco.core.linux.new_entries import NewEntries

# What takes writes is checked every time. The others wait, so that a run of short commands does not
# pay for them.
_SECONDS_BETWEEN_CHECKS = 0.05
_MOST_ATTEMPTS = 5  # the host may replace a file again while it is being mounted
_OF_HOST = ("read", "write", "store")
_MISSING, _UNKNOWN = DiskEntry("missing"), DiskEntry("special")


class _Source(NamedTuple):
    """A file or folder of the host's that is mounted, and that the host may replace."""

    mount: Mount
    outer: Mount
    is_folder: bool
    mounted: DiskEntry  # what the host had there then
    inner: Sequence[Mount] = ()  # the mounts directly in it
    can_renew: bool = True  # False if it has mounts in it that only a new plan could make
    is_granted: bool = False  # by the policy, and not for being a tool
    is_shown: bool = True  # False while the host has nothing there that may be mounted

    @property
    def takes_writes(self) -> bool:
        return any(each.action == "write" for each in (self.mount, *self.inner))

    @property
    def blank(self) -> Mount | None:
        """What is there while the host has nothing. It refuses writes that would reach nobody.

        A mount point in the private home stays, since another sandbox may be using it.
        """
        is_needed = self.takes_writes or self.outer.action != "empty"
        if is_needed and self.outer.action in OWN_FOLDERS:
            return Mount("empty" if self.is_folder else "mask", self.mount.path)
        return None

    def steps_to_blank(self) -> list[Step]:
        return [step_to_mount(self.blank, self.outer, self.is_folder)] if self.blank else []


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
        self._planned: dict[str, str] = {}  # the action of each of the plan's mounts
        # Mounts that are not made again until another plan is followed, which must know if they
        # are gone: grants within a writable one, and entries that the host has removed.
        self._unfollowed: dict[str, DiskEntry] = {}
        self._hiding: list[str] = []  # the folders of Cerco's making that lie in one of the host's
        self._rebuilt: list[Mount] = []  # the folders that are shown entry by entry
        self._new_entries: NewEntries | None = None
        self._writable: list[str] = []
        self.covered: list[str] = []  # with any, only a new sandbox can follow another plan
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._lock = allocate_lock()

    def follow(self, mounts: Sequence[Mount], disk: Disk, rules: RuleTable) -> None:
        """These are the sandbox's mounts from now on, made of the files that `disk` saw."""
        pairs = [(mount, outer) for mount, outer in with_outer(mounts) if outer]
        within: dict[str, list[Mount]] = {}
        for mount, outer in pairs:
            within.setdefault(outer.path, []).append(mount)
        sources = {each.mount.path: each for each in self._to_follow(pairs, within, disk, rules)}
        for path, earlier in self._earlier.items():
            is_wanted = not earlier.is_granted or _level_at(path, rules) == earlier.mount.action
            if is_wanted and path not in sources and not disk.entry(path).exists:
                sources |= _awaited(earlier, mounts)
        with self._lock:
            self._sources, self._planned = sources, {m.path: m.action for m in mounts}
            self._unfollowed = {
                mount.path: disk.entry(mount.path)
                for mount, outer in pairs
                if mount.action == outer.action == "write"
                if mount.path not in self._fixed and mount.path not in within
            }
            self._hiding = [
                mount.path
                for mount, outer in pairs
                if (mount.action, outer.action) == ("empty", "read")
                and mount.path not in self._fixed
            ]
            self._rules, self._new_entries = rules, None
            self._rebuilt = [mount for mount in mounts if _is_rebuilt(mount, rules)]
            self._writable = [path for path in sources if sources[path].takes_writes]
            self.close()
            for path in self._writable:
                self._hold_on_to(path)

    def _to_follow(
        self,
        pairs: list[tuple[Mount, Mount]],
        within: dict[str, list[Mount]],
        disk: Disk,
        rules: RuleTable,
    ) -> Iterator[_Source]:
        for mount, outer in pairs:
            path, is_own = mount.path, outer.action in OWN_FOLDERS
            is_followed = is_own or (mount.action, outer.action) == ("write", "read")
            is_entry = mount.action == "link" and _is_rebuilt(outer, rules)
            if not (is_entry or (is_followed and mount.action in _OF_HOST)) or path in self._fixed:
                continue
            inner, entry = within.get(path, ()), disk.entry(path)
            can_renew = all(each.action == "write" and each.path not in within for each in inner)
            if (earlier := self._earlier.get(path)) and not earlier.can_renew:
                entry, can_renew = earlier.mounted, False  # a new plan has not made it anew either
            is_granted = not (rule := rules.governing(path)).is_built_in or rule.level == "write"
            is_folder = entry.kind not in ("file", "link")
            source = _Source(mount, outer, is_folder, entry, inner, can_renew, is_granted)
            if entry.kind != "special" and (can_renew or is_granted or source.takes_writes):
                yield source

    def stop(self) -> dict[str, Mount | None]:
        """Stop checking until the next `follow`. Returns each path whose mount is not as planned,
        with what belongs there if the host has nothing."""
        with self._lock:
            self._earlier, self._sources, self._writable, self._rebuilt = self._sources, {}, [], []
            self._hiding = []
        stale: dict[str, Mount | None] = {
            path: None for path, mounted in self._unfollowed.items() if look_at(path) != mounted
        }
        for path, source in self._earlier.items():
            is_planned = source.is_shown and self._planned.get(path) == source.mount.action
            is_current = is_planned and source.mounted.exists and look_at(path) == source.mounted
            if source.can_renew and not is_current:
                stale |= dict.fromkeys((each.path for each in source.inner), None)
                stale[path] = source.blank
        return stale

    @property
    def is_urgent(self) -> bool:
        """Whether a late check could lose a write, or leave something hidden in sight."""
        return bool(self._writable or self._hiding)

    def close(self) -> None:
        while self._handles:
            os.close(self._handles.popitem()[1])

    def mount_again(
        self, view: MountView, pause: Callable[[], AbstractContextManager[object]]
    ) -> Sequence[Denial]:
        """Returns a denial for each folder that had to be covered."""
        is_due = (began := time.monotonic()) >= self._next_check
        if not is_due and not self._writable:
            return ()
        with self._lock:
            count = len(self.covered)
            self._doubt(path for path in self._writable if self._has_lost_its_mount(path, view))
            if is_due:
                steps = self._cover_what_is_exposed(view) + self._steps_for(self._sources)
                steps += self._steps_for_new_entries()
            else:
                steps = self._steps_for(self._writable)
            if steps:
                with pause():
                    self._take(steps, view.change)
                    self._doubt(step[1] for step in steps if self._has_a_later_one(step[1], view))
            if is_due:  # a file that keeps changing must not keep the sandbox paused
                rest = max(_SECONDS_BETWEEN_CHECKS, 10 * (time.monotonic() - began))
                self._next_check = began + rest
            return [_covered_denial(folder) for folder in self.covered[count:]]

    def _has_lost_its_mount(self, path: str, view: MountView) -> bool:
        """Another sandbox with the same private home can remove the mount point."""
        source = self._sources.get(path)
        if not source or source.outer.action != "kept" or not source.can_renew:
            return False
        return source.is_shown and view.identity_at(path) != source.mounted.identity

    def _has_a_later_one(self, path: str, view: MountView) -> bool:
        """The host may have replaced a file again between the look and the mount. The inode that
        was seen is then free, and a later file that gets it would pass for the mounted one."""
        source, inside = self._sources.get(path), view.identity_at(path)
        if not source or not source.is_shown or not inside or self._is_covered(path):
            return False
        device, inode = source.mounted.identity
        return source.mount.action != "link" and inside[0] == device and inside[1] != inode

    def _cover_what_is_exposed(self, view: MountView) -> list[Step]:
        steps = []
        for path in self._hiding:
            on_host = look_at(path)
            is_exposed = on_host.kind == "folder" and view.identity_at(path) == on_host.identity
            if (is_exposed or on_host.kind != "folder") and path not in self.covered:
                self.covered.append(path)
            if is_exposed:
                steps.append(new_step("blank", path, is_folder=True))
        return steps

    def _steps_for_new_entries(self) -> list[Step]:
        if not self._rebuilt:
            return []
        from cerco.core.linux.new_entries import NewEntries

        self._new_entries = self._new_entries or NewEntries(self._rules)
        found = []
        for outer in (each for each in self._rebuilt if not self._is_covered(each.path)):
            for mount, is_folder in self._new_entries.mounts_in(outer.path, self._is_known):
                source = _Source(mount, outer, is_folder, _MISSING, is_granted=True)
                self._sources[mount.path] = source
                found.append(mount.path)
        return self._steps_for(found)

    def _is_known(self, path: str) -> bool:
        return path in self._sources or path in self._planned

    def _is_covered(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.covered)

    def _take(self, steps: list[Step], change: Callable[[Sequence[Step]], None]) -> None:
        """What cannot be mounted now is left for the next check."""
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                change(steps)
                return
            except MountError as error:
                if not error.is_stale:
                    raise
            paths = self._sources.keys() & {step[1] for step in steps}
            self._doubt(paths)
            if attempt == _MOST_ATTEMPTS or not (steps := self._steps_for(paths)):
                return

    def _doubt(self, paths: Iterable[str]) -> None:
        """Forget what is mounted at these paths, so that they count as replaced."""
        for path in paths:
            if path in self._sources:
                self._sources[path] = self._sources[path]._replace(mounted=_UNKNOWN)
            elif path in self._unfollowed:
                self._unfollowed[path] = _UNKNOWN

    def _steps_for(self, paths: Iterable[str]) -> list[Step]:
        steps = []
        for path in sorted(paths):  # a folder comes before the mounts in it, which go with it
            if (source := self._sources.get(path)) and (now := look_at(path)) != source.mounted:
                steps += self._steps_at(path, now)
        return steps

    def _steps_at(self, path: str, now: DiskEntry) -> list[Step]:
        """The steps for a path at which the host `now` has another file than is mounted."""
        source = self._sources[path]
        self._sources[path] = source._replace(mounted=now)
        if not source.can_renew:
            return self._steps_to_cover(source)
        if self._is_covered(path):
            return []
        self._doubt(each.path for each in source.inner)
        # A mount that was stacked on the old one would fall off when the old file is deleted.
        steps = [new_step("detach", each) for each in (*self._moved_to(path), path)]
        return steps + self._steps_to_renew(source, now)

    def _steps_to_cover(self, source: _Source) -> list[Step]:
        path = source.mount.path
        if path not in self.covered:
            self.covered.append(path)
        if source.outer.action in OWN_FOLDERS:
            return source.steps_to_blank()
        if path not in self._hiding:
            self._hiding.append(path)
        return [new_step("blank", each, is_folder=True) for each in (*self._moved_to(path), path)]

    def _steps_to_renew(self, source: _Source, now: DiskEntry) -> list[Step]:
        mount, outer, is_folder = source.mount, source.outer, source.is_folder
        path = mount.path
        if mount.action == "link":
            is_there = now.target == mount.source
        else:
            # Through a link, the path would lead to a place that the policy has not seen.
            is_there = now.kind == ("folder" if is_folder else "file")
            is_there = is_there and not Disk().resolve(path).links
        if mount.action == "store":
            mount = mount._replace(source=self._new_layers(mount))
        self._sources[path] = source._replace(mount=mount, mounted=now, is_shown=is_there)
        if mount.action == "store":
            if is_there:
                return [step_to_mount(mount, outer, is_folder=True)]
            own_layers = mount.source.split("\0")  # without the host's, it still takes new entries
            return [new_step("store", path, *own_layers, is_folder=True, own_folder=outer.path)]
        if is_there:
            self._hold_on_to(path)
            return [step_to_mount(mount, outer, is_folder)]
        if outer.action == "empty" and not source.blank:
            if _is_rebuilt(outer, self._rules) and not self._rules.at(path):
                del self._sources[path]  # whatever comes there now is a new entry
                self._planned.pop(path, None)
                self._unfollowed[path] = _UNKNOWN
            return [new_step("remove", path, is_folder=is_folder, own_folder=outer.path)]
        return source.steps_to_blank()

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
        return [place] if is_in_sight and place not in self._planned else []


def _covered_denial(folder: str) -> Denial:
    reason = "the host has replaced this folder, which has other rules inside"
    return Denial("file", "write", folder, "replaced", True, 1, None, "start a new sandbox", reason)


def _level_at(path: str, rules: RuleTable) -> str | None:
    return rule.level if (rule := rules.at(path)) else None


def _is_rebuilt(mount: Mount, rules: RuleTable) -> bool:
    """A blank for a missing path has no source. What comes back there is the host's own folder."""
    is_forced = mount.action == "empty" and bool(mount.source)
    return is_forced and rules.governing(mount.path).level == "read"


def _awaited(earlier: _Source, mounts: Sequence[Mount]) -> dict[str, _Source]:
    """No plan has a mount for what is missing. It may come back, as when a tool is reinstalled."""
    path, action = earlier.mount.path, earlier.mount.action
    outer = next(m for m in reversed(mounts) if m.path != path and is_within(path, m.path))
    is_needed = outer.action in OWN_FOLDERS or (action, outer.action) == ("write", "read")
    if not is_needed or not earlier.can_renew or action in ("store", "link"):
        return {}
    return {path: earlier._replace(outer=outer, mounted=_UNKNOWN, inner=())}
