"""Choosing the parts of a workspace to leave out, when the whole is over the budget.

Stopping a scan when the budget is spent would let `data/` crowd out `src/`. So the tree is weighed
first, without reading a file, and the heaviest parts go. A weight is a share of the budget, in
paths or in bytes, whichever is more. No folder is looked at further once it is known to go.
"""

import contextlib
import stat
from collections.abc import Callable
from operator import attrgetter

from cerco.changes import budget, system
from cerco.changes.boundary import Boundary
from cerco.changes.cursor import Cursor
from cerco.changes.entries import joined
from cerco.changes.progress import Progress
from cerco.changes.reader import LONGEST_PATH
from cerco.changes.remakeable import Remakeable, is_in_git
from cerco.host import fs
from cerco.policy.globs import States

# The most that one folder may weigh if git ignores it. That is room for local data and settings.
_IGNORED = 0.125
# After the paths of this many budgets, the rest must be light to stay, which bounds the walk.
_PATIENCE = 4
_LIGHT = 0.01
# A part below this weight is not worth naming, so only its folder can go.
_TRIFLE = 0.001


class _Part:
    def __init__(self, path: bytes, paths: float = 0, size: float = 0) -> None:
        self.path, self.paths, self.size = path, paths, size  # as shares of the budget
        self.parts: list[_Part] = []
        self.trifles: list[_Part] = []  # only of the workspace itself, which cannot go whole
        self.unvisited: list[tuple[bytes, States]] = []
        self.is_ignored: bool | None = None

    @property
    def weight(self) -> float:
        return max(self.paths, self.size)

    def add(self, part: "_Part") -> None:
        self.paths, self.size = self.paths + part.paths, self.size + part.size
        if part.weight >= _TRIFLE:
            self.parts.append(part)
        elif not self.path:
            self.trifles.append(part)

    @property
    def measure(self) -> Callable[["_Part"], float]:
        """Too many bytes are no reason to drop a part that only has many paths."""
        return attrgetter("paths" if self.paths > self.size else "size")

    def has_a_part_over(self, share: float) -> bool:
        return any(self.measure(part) > share * self.weight for part in self.parts)

    def shed(self) -> bytes:
        """Drop the heaviest part, or what within that makes up most of it. Returns its path."""
        measure = self.measure
        way = [self, max(self.parts, key=measure)]
        while inner := [part for part in way[-1].parts if measure(part) > measure(way[-1]) / 2]:
            way.append(inner[0])
        dropped = way.pop()
        way[-1].parts.remove(dropped)
        for part in way:
            part.paths, part.size = part.paths - dropped.paths, part.size - dropped.size
        return dropped.path


def too_heavy(
    cursor: Cursor, boundary: Boundary, remakeable: Remakeable, most_bytes: int, progress: Progress
) -> set[bytes]:
    return _Weighing(cursor, boundary, remakeable, most_bytes, progress).run()


class _Weighing:
    def __init__(
        self,
        cursor: Cursor,
        boundary: Boundary,
        remakeable: Remakeable,
        most_bytes: int,
        progress: Progress,
    ) -> None:
        self._cursor, self._boundary, self._remakeable = cursor, boundary, remakeable
        self._most_bytes, self._progress = most_bytes, progress
        self._heavy: set[bytes] = set()
        self._seen = 0

    def run(self) -> set[bytes]:
        way = [root := self._open(b"", self._boundary.excluding)]
        while way[1:] or root.unvisited:
            folder = way[-1]
            if folder is not root and not self._can_stay(folder):
                self._heavy.add(way.pop().path)
            elif folder.unvisited:
                way.append(self._open(*folder.unvisited.pop()))
            else:
                way.pop()
                way[-1].add(folder)
        while root.weight > 1 and root.has_a_part_over(_TRIFLE / root.weight):
            self._heavy.add(root.shed())
        for part in sorted(root.trifles, key=root.measure, reverse=True):
            if root.weight > 1:
                self._heavy.add(part.path)
                root.paths, root.size = root.paths - part.paths, root.size - part.size
        return self._heavy

    def _can_stay(self, folder: _Part) -> bool:
        if folder.weight > _IGNORED and folder.is_ignored is None:
            is_ignored = self._remakeable.is_ignored(folder.path)
            folder.is_ignored = is_ignored and not self._remakeable.is_tracked(folder.path)
        most = _IGNORED if folder.is_ignored else 1
        most = _LIGHT if self._seen > _PATIENCE * budget.MOST_PATHS else most
        while folder.weight > most and folder.has_a_part_over(0.25):
            self._heavy.add(folder.shed())
        return folder.weight <= most

    def _open(self, path: bytes, states: States) -> _Part:
        folder = _Part(path, 1 / budget.MOST_PATHS)
        with contextlib.suppress(OSError):
            names = self._cursor.names(path) if len(path) <= LONGEST_PATH else []
            if self._remakeable.covers(path, names):
                return folder
            skipped = set(self._boundary.skipped(path, states, names))
            names = [name for name in names if name not in skipped and not is_in_git(name)]
            self._seen += len(names)
            self._progress.advance(len(names))
            if path and len(names) > budget.MOST_PATHS:
                return _Part(path, len(names) / budget.MOST_PATHS)
            fd = self._cursor.go(path)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = fs.lstat(name, dir_fd=fd)
                    size = system.size_on_disk(status)
                    if stat.S_ISDIR(status.st_mode):
                        inner = states and self._boundary.inside(states, name)
                        folder.unvisited.append((joined(path, name), inner))
                    elif size <= min(budget.LARGEST_FILE, self._most_bytes):
                        shares = 1 / budget.MOST_PATHS, size / self._most_bytes
                        folder.add(_Part(joined(path, name), *shares))
        return folder
