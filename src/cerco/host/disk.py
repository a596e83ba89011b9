"""One consistent look at the file system, for the time it takes to plan a sandbox."""

import os
import stat
from typing import Literal, NamedTuple

from cerco.host.paths import child_of, is_within, parent_of

# "locked": a folder above it cannot be searched, so nobody can tell what is there.
Kind = Literal["folder", "file", "link", "special", "missing", "locked"]

_MAX_LINKS = 40  # the kernel's MAXSYMLINKS


class Entry(NamedTuple):
    kind: Kind
    identity: tuple[int, int] = (0, 0)  # device and inode
    target: str = ""  # of a link

    @property
    def exists(self) -> bool:
        return self.kind not in ("missing", "locked")


class Resolved(NamedTuple):
    path: str
    links: tuple[str, ...] = ()  # every symbolic link on the way, by its own real path


_MISSING = Entry("missing")
_LOCKED = Entry("locked")


def look_at(path: str) -> Entry:
    """What is at `path` right now, without following a final link."""
    try:
        status = os.lstat(path)
        identity = (status.st_dev, status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            return Entry("link", identity, os.readlink(path))
    except PermissionError:
        return _LOCKED
    except OSError:
        return _MISSING
    if stat.S_ISDIR(status.st_mode):
        return Entry("folder", identity)
    return Entry("file" if stat.S_ISREG(status.st_mode) else "special", identity)


class Disk:
    """Remembers every answer, so that the loader and the compilers agree on what they saw."""

    def __init__(self) -> None:
        self._entries = {"/": look_at("/")}
        self._folders = {"": Resolved("/")}
        self._listings: dict[str, list[str]] = {}

    def entry(self, path: str) -> Entry:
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
        return os.geteuid() != 0 and not (os.access(path, os.R_OK) or os.access(path, os.X_OK))

    def names(self, folder: str) -> list[str]:
        """The folder's entries; none if it cannot be listed."""
        if folder not in self._listings:
            try:
                self._listings[folder] = sorted(os.listdir(folder))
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
            and not self.entry(step := child_of(start.path, name)).target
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
                path = parent_of(path)
            elif name not in ("", "."):
                step = child_of(path, name)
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
