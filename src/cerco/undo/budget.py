"""Decides what an automatic checkpoint leaves out, so that it never stalls a run.

Three things go: folders that can be made again, large files, and the heaviest parts of a workspace
that is too large as a whole. Git's data is kept at any size for which there is room.

A later scan is compared with an earlier tree, its base. It keeps to that tree's choices, so that
an agent cannot change what is covered by deleting `.gitignore`, or by tagging a folder as a cache.

Stopping a scan when the budget is spent would let `data/` crowd out `src/`. So the tree is weighed
first, without reading a file, and the heaviest parts go. A weight is a share of the budget, in
paths or in bytes, whichever is more. No folder is looked at further once it is known to go.
"""

import contextlib
import marshal
import os
import stat
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

from cerco.core.host import fs
from cerco.core.policy.globs import States
from cerco.undo import system
from cerco.undo.boundary import Boundary
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import REMAKEABLE, TOO_LARGE, Entry, is_folder, joined
from cerco.undo.progress import ProgressBar
from cerco.undo.reader import LONGEST_PATH
from cerco.undo.remakeable import Remakeable, is_in_git, may_be_remakeable
from cerco.undo.store import CheckpointStore

LARGEST_FILE = 100 << 20
MOST_BYTES = 1 << 30
MOST_PATHS = 400_000

# Weighing a workspace takes a walk of its own, which waits until a scan has met this share of the
# budget in what it had not seen before.
_UNWEIGHED = 0.125
_WEIGH_AGAIN_SECONDS = 86400
# The most that one folder may weigh if git ignores it. That is room for local data and settings.
_IGNORED = 0.125
# After the paths of this many budgets, the rest must be light to stay, which bounds the walk.
_PATIENCE = 4
_LIGHT = 0.01
# A part below this weight is not worth naming, so only its folder can go.
_TRIFLE = 0.001


class RestartScan(Exception):
    """The scan must begin again, as more is left out now."""


class CheckpointBudget:
    def __init__(
        self, store: CheckpointStore, boundary: Boundary, max_size: int, base: Entry | None
    ) -> None:
        self._store, self._boundary, self._base = store, boundary, base
        self._remakeable = Remakeable(store.workspace)
        # Half of what is free stays for the run itself.
        self._room = min(max_size, system.free_space(store.folder) // 2)
        self._most_bytes = max(1, min(MOST_BYTES, self._room))
        self._listings: dict[bytes, dict[bytes, Entry]] = {}
        self._spent, self._is_weighed = 0.0, False
        self._heavy: set[bytes] = set()
        self._once_heavy: set[bytes] = set()
        # Whether a scan with no base would choose the same, for as long as no stamp changes.
        self.is_repeatable = True
        self._recall_heavy()

    def leaves_out_unlisted(self, folder: bytes) -> bool:
        """Tells whether to leave this folder out without listing it. May raise `RestartScan`."""
        if folder in self._once_heavy and folder not in self._heavy:
            if self._in_base(folder) == TOO_LARGE:
                self.is_repeatable = False
                return True
            if not self._is_weighed:
                self._weigh()
        return folder in self._heavy and not is_folder(self._in_base(folder))

    def placeholder_for(self, folder: bytes, names: Sequence[bytes]) -> Entry | None:
        """Returns the entry that stands for this folder if it is left out, or else None."""
        if not may_be_remakeable(folder, names):
            return None
        is_remakeable = self._remakeable.covers(folder, names)
        earlier = self._in_base(folder)
        if (earlier == REMAKEABLE or is_folder(earlier)) and is_remakeable == is_folder(earlier):
            is_remakeable = earlier == REMAKEABLE  # the base's choice stands
            self.is_repeatable = False
        return REMAKEABLE if is_remakeable else None

    def skipped(self, folder: bytes, names: Sequence[bytes]) -> list[bytes]:
        """Returns the new names in a recorded folder that has since grown too heavy."""
        if folder not in self._heavy:
            return []
        self.is_repeatable = False
        known = self._listing(folder)
        return [name for name in names if name not in known]

    def admits(self, path: bytes, status: os.stat_result) -> bool:
        """Tells whether to record this path, which is not a folder. May raise `RestartScan`."""
        size = system.size_on_disk(status)
        fits = size <= self._room - self._store.objects.written
        if is_in_git(path):
            return fits
        if size > min(LARGEST_FILE, self._most_bytes) or path in self._heavy:
            return fits and (self._in_base(path) or TOO_LARGE).has_content
        self.spend(1, size)
        return fits

    def spend(self, paths: int, size: int) -> None:
        self._spent += max(paths / MOST_PATHS, size / self._most_bytes)
        if self._spent > _UNWEIGHED and not self._is_weighed:
            self._weigh()

    def _weigh(self) -> None:
        self._is_weighed = True
        earlier = self._heavy
        with (
            ProgressBar("weighing the workspace") as progress,
            self._store.cursor(lends=False) as cursor,
        ):
            weighing = _Weighing(
                cursor, self._boundary, self._remakeable, self._most_bytes, progress
            )
            self._heavy = weighing.run()
        if self._heavy or self._once_heavy:
            stamps = {path: self._stamp(path) for path in self._heavy}
            self._store.write("heavy", marshal.dumps((time.time(), self._most_bytes, stamps)))
        if self._heavy != earlier:
            raise RestartScan

    def _recall_heavy(self) -> None:
        """If the last weighing is out of date, a scan that meets those parts weighs again."""
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            when, most_bytes, stamps = marshal.loads(self._store.read("heavy"))
            self._once_heavy = set(stamps)
            is_recent = abs(time.time() - when) < _WEIGH_AGAIN_SECONDS
            if is_recent and self._most_bytes < 1.5 * most_bytes:
                self._heavy = {path for path, stamp in stamps.items() if self._stamp(path) == stamp}

    def _stamp(self, path: bytes) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = fs.lstat(f"{self._store.workspace}/{os.fsdecode(path)}")
            return status.st_ino, status.st_ctime_ns
        return None

    def _in_base(self, path: bytes) -> Entry | None:
        folder, _, name = path.rpartition(b"/")
        return self._listing(folder).get(name)

    def _listing(self, folder: bytes) -> dict[bytes, Entry]:
        entry, path = self._base, b""
        for name in (*filter(None, folder.split(b"/")), b""):
            if entry is None or not stat.S_ISDIR(entry.mode):
                return {}
            if path not in self._listings:
                self._listings[path] = self._store.objects.listing(entry)
            entry, path = self._listings[path].get(name), joined(path, name)
        return self._listings[folder]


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


class _Weighing:
    def __init__(
        self,
        cursor: TreeCursor,
        boundary: Boundary,
        remakeable: Remakeable,
        most_bytes: int,
        progress: ProgressBar,
    ) -> None:
        self._cursor, self._boundary, self._remakeable = cursor, boundary, remakeable
        self._most_bytes, self._progress = most_bytes, progress
        self._heavy: set[bytes] = set()
        self._seen = 0

    def run(self) -> set[bytes]:
        root = self._open(b"", self._boundary.excluding)
        way = [root]
        while len(way) > 1 or root.unvisited:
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
        most = _LIGHT if self._seen > _PATIENCE * MOST_PATHS else most
        while folder.weight > most and folder.has_a_part_over(0.25):
            self._heavy.add(folder.shed())
        return folder.weight <= most

    def _open(self, path: bytes, states: States) -> _Part:
        folder = _Part(path, 1 / MOST_PATHS)
        with contextlib.suppress(OSError):
            names = self._cursor.names(path) if len(path) <= LONGEST_PATH else []
            if self._remakeable.covers(path, names):
                return folder
            skipped = set(self._boundary.skipped(path, states, names))
            names = [name for name in names if name not in skipped and not is_in_git(name)]
            self._seen += len(names)
            self._progress.advance(len(names))
            if path and len(names) > MOST_PATHS:
                return _Part(path, len(names) / MOST_PATHS)
            fd = self._cursor.go(path)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = fs.lstat(name, dir_fd=fd)
                    size = system.size_on_disk(status)
                    if stat.S_ISDIR(status.st_mode):
                        inner = states and self._boundary.inside(states, name)
                        folder.unvisited.append((joined(path, name), inner))
                    elif size <= min(LARGEST_FILE, self._most_bytes):
                        shares = 1 / MOST_PATHS, size / self._most_bytes
                        folder.add(_Part(joined(path, name), *shares))
        return folder
