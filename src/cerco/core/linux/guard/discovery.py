"""Finding every repository in the workspace, at any depth, and learning of each new one.

Any folder can become one, so every folder is listed once. From then on inotify tells of new
entries. Where it does not, because the run is too short to be worth a watch or the kernel has none
left, a folder's change time tells whether it must be listed again.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable
from itertools import islice

from cerco.core.host.files import Descriptor, open_folder
from cerco.core.host.paths import name_of, parent_of
from cerco.core.judge.inputs import in_any_case
from cerco.core.judge.places import (
    LONGEST_REFERENCE,
    folders_that_would_read,
    holds_git_data,
    is_git_folder,
    leaves_refs,
    needs_inventory,
)
from cerco.core.linux.guard.watch import (
    IN_CREATE,
    IN_DELETE_SELF,
    IN_ISDIR,
    IN_MOVE_SELF,
    IN_MOVED_TO,
    Events,
    Watch,
)

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# An inode and its change time. None stands for "so recent that a further change may not show".
Stamp = tuple[int, int] | None
MISSING = (0, 0)

_TICK_NS = 12_000_000  # file times lag the clock by up to 10 ms
_COARSE_TICK_NS = 2_000_000_000
# The names whose coming or going may turn a folder into a repository, or back.
_SIGNS = frozenset((".git", "head", "objects", "refs", "commondir"))
_SIGNS_AMONG_MODULES = ("config", "hooks")
# A path has at most 4,096 bytes, and git gets further by relative ones. This leaves room for the
# names of a repository's files.
_LONGEST_FOLDER = 3500


def stamp_of(path: str) -> Stamp:
    try:
        status = os.lstat(path)
    except OSError:
        return MISSING
    changed = status.st_ctime_ns
    tick = _TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
    return None if abs(time.time_ns() - changed) < tick else (status.st_ino, changed)


def have_changed(stamps: Iterable[tuple[str, Stamp]]) -> list[str]:
    """The paths that have a new stamp. This runs for every folder, so it must stay cheap."""
    changed, lstat = [], os.lstat
    for path, stamp in stamps:
        try:
            status = lstat(path)
        except OSError:
            if stamp != MISSING:
                changed.append(path)
            continue
        # A stamp without a time asks only whether it is the same folder.
        is_same_folder = stamp == (status.st_ino, 0) and stat.S_ISDIR(status.st_mode)
        if stamp != (status.st_ino, status.st_ctime_ns) and not is_same_folder:
            changed.append(path)
    return changed


def is_too_deep(folder: str) -> bool:
    return 4 * len(folder) > _LONGEST_FOLDER and len(os.fsencode(folder)) > _LONGEST_FOLDER


def fingerprint_of_deep_folder(top: str) -> bytes | None:
    """A value that changes with anything in the folder. None if it has no repository or link."""
    stamps, matters = [], False
    try:
        for _, folders, files, fd in os.fwalk(top, onerror=_raise):
            for name in (*folders, *files):
                status = os.lstat(name, dir_fd=fd)
                stamps.append((status.st_ino, status.st_ctime_ns))
                is_sign = name.lower() in (*_SIGNS, *_SIGNS_AMONG_MODULES)
                matters = matters or is_sign or stat.S_ISLNK(status.st_mode)
    except (OSError, RecursionError):
        matters = os.path.isdir(top)
    return b"%d" % hash((*sorted(stamps), stamp_of(top) or ())) if matters else None


def _raise(error: OSError) -> None:
    raise error


class RepositoryFinder:
    def __init__(self) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.subfolders: dict[str, dict[str, int]] = {}  # with their inodes
        self.sites: set[str] = set()  # where the judge must take an inventory
        self.git_data: set[str] = set()  # the folders among whose files any link matters
        self.references: dict[str, Stamp] = {}  # they change without their folder
        self.closed: set[str] = set()  # those that could not be listed
        self.touched: set[str] = set()  # the folders that have changed; the caller empties it
        self._unwatched: dict[str, None] = {}
        self._watch: Watch | None = None

    @property
    def is_watched(self) -> bool:
        return not self._unwatched

    def resume(self, stamps: dict[str, Stamp]) -> None:
        """Start from what an earlier run knew."""
        self.stamps, self._unwatched = stamps, dict.fromkeys(stamps)

    def add(self, folder: str) -> None:
        if folder not in self.stamps:
            self._list(folder)

    def watch_some(self, watch: Watch, most: int) -> bool:
        """Watch a few more folders, so that no command waits long. Returns whether more remain."""
        self._watch = watch
        added = []
        for folder in islice(self._unwatched, most):
            if watch.is_full:
                break
            # One that is gone or closed is dealt with below, or by its parent's watch.
            if watch.add(folder) or not watch.is_full:
                added.append(folder)
        for folder in added:
            del self._unwatched[folder]
        self._list_changed(added)
        return bool(self._unwatched) and not watch.is_full

    def notice(self, events: Events) -> None:
        again = set()
        for path, mask in events:
            if not path:  # the kernel has dropped some events
                self._list_changed(list(self.stamps))
                continue
            if mask & (IN_DELETE_SELF | IN_MOVE_SELF) and path in self.stamps:
                again.add(path)
            folder = parent_of(path)
            if folder not in self.stamps:
                continue
            self.touched.add(folder)
            name = name_of(path).lower()
            if name in _SIGNS or (name in _SIGNS_AMONG_MODULES and "/.git/modules/" in path):
                again.add(folder)
            elif mask & IN_ISDIR:
                self._follow(folder, path, mask)
            elif mask & (IN_CREATE | IN_MOVED_TO):
                self._note_link(path)
            if not mask & IN_ISDIR:
                self._note_reference(path)
        for folder in again:
            if folder in self.stamps:
                self._list(folder)

    def poll(self) -> None:
        self._list_changed(list(self._unwatched))

    def poll_references(self) -> None:
        for path in have_changed(self.references.items()):
            self._note_reference(path)

    def look_into_closed(self) -> None:
        """Git needs no right to list a folder, so taking that away must hide nothing."""
        with contextlib.ExitStack() as modes:
            tried: set[str] = set()
            while waiting := self.closed - tried:
                tried |= waiting
                for folder in waiting:
                    with contextlib.suppress(OSError):
                        fd = modes.enter_context(open_folder(folder))
                        place, mode = f"/proc/self/fd/{fd}", stat.S_IMODE(os.fstat(fd).st_mode)
                        os.chmod(place, mode | 0o500)
                        self._list(folder)
                        modes.callback(self._close_again, folder, place, mode)

    def _close_again(self, folder: str, place: str, mode: int) -> None:
        """Restore a folder's mode, unless it holds a repository, which could not be judged then."""
        if not any(f"{site}/".startswith(f"{folder}/") for site in self.sites):
            with contextlib.suppress(OSError):
                os.chmod(place, mode)
            self.closed.add(folder)

    def _follow(self, folder: str, path: str, mask: int) -> None:
        """List only the subfolder. Its parent would take quadratic time, as npm fills it."""
        name = name_of(path)
        if mask & (IN_CREATE | IN_MOVED_TO) or path in self.closed or not os.path.isdir(path):
            self._forget(path)
            self.subfolders[folder].pop(name, None)
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                    self.subfolders[folder][name] = status.st_ino
                    self._list(path)

    def _list_changed(self, folders: list[str]) -> None:
        stamps = self.stamps
        for folder in have_changed((each, stamps[each]) for each in folders if each in stamps):
            if folder in stamps:
                self._list(folder)

    def _list(self, top: str) -> None:
        pending = [top]
        while pending:
            folder = pending.pop()
            self.touched.add(folder)
            if self._watch and self._watch.add(folder):
                self._unwatched.pop(folder, None)
            else:
                self._unwatched[folder] = None
            self.stamps[folder] = stamp_of(folder)
            if self.stamps[folder] == MISSING:
                self._forget(folder)
                continue
            was_gits = folder in self.git_data
            old = self.subfolders.get(folder, {})
            new, links = self._read(folder)
            self.subfolders[folder] = new
            for name, inode in old.items():
                # The links in there have become git's, and need another look.
                is_now_gits = not was_gits and folder in self.git_data
                if new.get(name) != inode or is_now_gits:
                    self._forget(f"{folder}/{name}")
            for name in links:
                self._note_link(f"{folder}/{name}")
            pending += (path for name in new if (path := f"{folder}/{name}") not in self.stamps)

    def _note_link(self, path: str) -> None:
        with contextlib.suppress(OSError):  # most new entries are no links
            if needs_inventory(path, os.readlink(path), self.git_data):
                self.sites.add(path)

    def _note_reference(self, path: str) -> None:
        self.references.pop(path, None)
        if self.git_data.isdisjoint(folders_that_would_read(path)):
            return
        if (stamp := stamp_of(path)) != MISSING:
            self.references[path] = stamp
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with contextlib.suppress(OSError), Descriptor(os.open(path, flags)) as fd:
                if leaves_refs(os.read(fd, LONGEST_REFERENCE)):
                    self.sites.add(path)

    def _read(self, folder: str) -> tuple[dict[str, int], list[str]]:
        """Notes whether it is a site. Returns its subfolders and its links."""
        self.closed.discard(folder)
        self.sites.discard(folder)
        self.git_data.discard(folder)
        if is_too_deep(folder):
            self.sites.add(folder)
            return {}, []
        try:
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            with Descriptor(fd), os.scandir(fd) as listing:
                entries = list(listing)
                found = {e.name: e.inode() for e in entries if e.is_dir(follow_symlinks=False)}
                links = [entry.name for entry in entries if entry.is_symlink()]
        except OSError as error:
            if isinstance(error, PermissionError):
                self.closed.add(folder)
            return {}, []
        names = in_any_case([entry.name for entry in entries])
        if ".git" in names or is_git_folder(folder, names):
            self.sites.add(folder)
        if holds_git_data(folder, names):
            self.git_data.add(folder)
        if folder in self.git_data or "/refs/" in f"{folder}/":
            for name in (entry.name for entry in entries if entry.name not in found):
                self._note_reference(f"{folder}/{name}")
        return found, links

    def _forget(self, top: str) -> None:
        pending = [top]
        while pending:
            folder = pending.pop()
            self.stamps.pop(folder, None)
            self._unwatched.pop(folder, None)
            self.sites.discard(folder)
            self.git_data.discard(folder)
            self.closed.discard(folder)
            pending += (f"{folder}/{name}" for name in self.subfolders.pop(folder, ()))
