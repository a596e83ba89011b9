"""A cached view of the file system, so that all who plan one sandbox see the same files."""

from __future__ import annotations

import os
import stat
import sys

from cerco.core.host import fs
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import IGNORES_CASE, caseless, child_of, is_within, parent_of, root_of

# "locked": a folder above it cannot be searched, so nobody can tell what is there.
Kind = Literal["folder", "file", "link", "special", "missing", "locked"]

_MAX_LINKS = 40  # the kernel's MAXSYMLINKS


class DiskEntry(NamedTuple):
    kind: Kind
    identity: tuple[int, int] = (0, 0)  # device and inode
    target: str = ""  # of a link

    @property
    def exists(self) -> bool:
        return self.kind not in ("missing", "locked")


class Resolved(NamedTuple):
    path: str
    links: tuple[str, ...] = ()  # every symbolic link on the way, by its own real path


_MISSING = DiskEntry("missing")
_LOCKED = DiskEntry("locked")
_DATA_VOLUME = "/System/Volumes/Data"

if sys.platform == "win32":
    from cerco.windows_host import aliases, handles
    from cerco.windows_host.aliases import link_target
else:
    link_target = os.readlink


def look_at(path: str) -> DiskEntry:
    """What is at `path` right now, without following a final link."""
    if sys.platform == "win32":
        if aliases.is_above_shares(path):
            return DiskEntry("folder")
        if path.count("/") == 1:
            if not (path.endswith(":") and fs.path.exists(path)):
                return _MISSING
            target = aliases.drive_target(path)
            return DiskEntry("link" if target else "folder", (0, 0), target)
    try:
        status = fs.lstat(path)
        identity = (status.st_dev, status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            return DiskEntry("link", identity, link_target(path))
    except PermissionError:
        return _LOCKED
    except OSError:
        return _MISSING
    if stat.S_ISDIR(status.st_mode):
        return DiskEntry("folder", identity)
    return DiskEntry("file" if stat.S_ISREG(status.st_mode) else "special", identity)


class Disk:
    """Remembers every answer, so that the loader and the compilers agree on what they saw."""

    def __init__(self) -> None:
        self._entries = {"/": look_at("/")}
        self._folders = {"": Resolved("/")}
        self._listings: dict[str, list[str]] = {}
        self._unborn: dict[tuple[str, str], str] = {}
        self._step = self._step_as_on_disk if IGNORES_CASE else child_of

    def entry(self, path: str) -> DiskEntry:
        entry = self._entries.get(path)
        if entry is None:
            above = self._entries.get(parent_of(path))
            entry = above if above and not above.exists else look_at(path)
            self._entries[path] = entry
        return entry

    def was_seen_as_other(self, path: str, identity: tuple[int, int]) -> bool:
        entry = self._entries.get(path)
        return entry is not None and entry.exists and entry.identity != identity

    def is_closed(self, path: str) -> bool:
        """Whether it is missing or refused to this user, who is not root."""
        return fs.geteuid() != 0 and not (fs.access(path, os.R_OK) or fs.access(path, os.X_OK))

    def names(self, folder: str) -> list[str]:
        """The folder's entries; none if it cannot be listed."""
        if folder not in self._listings:
            try:
                self._listings[folder] = sorted(fs.listdir(folder))
            except OSError:
                self._listings[folder] = []
        return self._listings[folder]

    def resolve(self, path: str) -> Resolved:
        """Where an absolute path leads. Its tail need not exist."""
        folder, _, name = path.rpartition("/")
        start = self._folders.get(folder)
        if start is None:
            is_deep = folder.count("/") > _MAX_LINKS
            start = self._follow(Resolved("/"), folder) if is_deep else self.resolve(folder)
            self._folders[folder] = start
        if (
            name not in ("", ".", "..")
            and not self.entry(step := self._step(start.path, name)).target
        ):
            return Resolved(step, start.links)
        return self._follow(start, name)

    def resolve_outside(self, path: str, folder: str) -> str:
        """Like `resolve`, but from the first link in `folder` on, the path stays as written."""
        return self._follow(Resolved("/"), path, folder).path

    def _follow(self, start: Resolved, relative: str, stop_in: str | None = None) -> Resolved:
        path, links = start
        pending = relative.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name == "..":
                path = path if path == root_of(path) else parent_of(path)
            elif name not in ("", "."):
                step = self._step(path, name)
                target = self.entry(step).target
                if not target or len(links) >= _MAX_LINKS:
                    path = step
                    continue
                if stop_in and is_within(step, stop_in):
                    rest = [name for name in reversed(pending) if name not in ("", ".")]
                    return Resolved("/".join([step, *rest]), links)
                links += (step,)
                pending += target.split("/")[::-1]
                if target.startswith("/"):
                    path = "/"
        return Resolved(path, links)

    def _step_as_on_disk(self, folder: str, name: str) -> str:
        """One spelling for each file. What does not exist keeps the first that was asked for."""
        path = child_of(folder, name)
        if not (entry := self.entry(path)).exists:
            return child_of(folder, self._unborn.setdefault((folder, caseless(name)), name))
        if sys.platform == "win32":
            return child_of(folder, aliases.long_name(folder, name) or name)
        if name not in (names := self.names(folder)):
            same = (each for each in names if caseless(each) == caseless(name))
            path = child_of(folder, next(same, name))
        # On macOS, /Users and others are "firm links" into this volume, which no call shows.
        firm = path.removeprefix(_DATA_VOLUME)
        is_firm = firm != path and firm.startswith("/") and self.entry(firm) == entry
        return firm if is_firm else path


def real_path(path: str) -> str:
    """`os.path.realpath`, for Cerco's form of paths."""
    if sys.platform == "win32":
        return Disk().resolve(fs.path.join(handles.current_folder(), path)).path
    return os.path.realpath(path)


def working_folder() -> str:
    """`os.getcwd`. It is resolved on Windows too, which remembers it as it was typed."""
    if sys.platform == "win32":
        return real_path(handles.current_folder())
    return os.getcwd()
