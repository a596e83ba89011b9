"""What a checkpoint that nobody asked for leaves out, so that it never stalls a run.

Three things go: folders that can be made again, large files, and the heaviest parts of a workspace
that is too large as a whole. Git's data is kept at any size for which there is room.

A later scan is compared with an earlier tree, its base. It keeps to that tree's choices, so that
an agent cannot change what is covered by deleting `.gitignore`, or by tagging a folder as a cache.
"""

import contextlib
import marshal
import os
import stat
import time
from collections.abc import Sequence

from cerco.changes import system
from cerco.changes.boundary import Boundary
from cerco.changes.entries import REMAKEABLE, TOO_LARGE, Entry, is_folder, joined
from cerco.changes.progress import Progress
from cerco.changes.remakeable import Remakeable, is_in_git, may_be_remakeable
from cerco.changes.store import Store
from cerco.host import fs

LARGEST_FILE = 100 << 20
MOST_BYTES = 1 << 30
MOST_PATHS = 400_000

# Weighing a workspace takes a walk of its own, which waits until a scan has met this share of the
# budget in what it had not seen before.
_UNWEIGHED = 0.125
_WEIGH_AGAIN_SECONDS = 86400


class Reconsider(Exception):
    """The scan must begin again, as more is left out now."""


class Budget:
    def __init__(self, store: Store, boundary: Boundary, max_size: int, base: Entry | None) -> None:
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
        """May raise `Reconsider`."""
        if folder in self._once_heavy and folder not in self._heavy:
            if self._in_base(folder) == TOO_LARGE:
                self.is_repeatable = False
                return True
            if not self._is_weighed:
                self._weigh()
        return folder in self._heavy and not is_folder(self._in_base(folder))

    def verdict(self, folder: bytes, names: Sequence[bytes]) -> Entry | None:
        """What stands for a folder with these names, unless it is to be recorded."""
        if not may_be_remakeable(folder, names):
            return None
        is_remakeable = self._remakeable.covers(folder, names)
        earlier = self._in_base(folder)
        if (earlier == REMAKEABLE or is_folder(earlier)) and is_remakeable == is_folder(earlier):
            is_remakeable, self.is_repeatable = not is_remakeable, False
        return REMAKEABLE if is_remakeable else None

    def skipped(self, folder: bytes, names: Sequence[bytes]) -> list[bytes]:
        """In a recorded folder that has grown too heavy, the names that are new."""
        if folder not in self._heavy:
            return []
        self.is_repeatable, known = False, self._listing(folder)
        return [name for name in names if name not in known]

    def admits(self, path: bytes, status: os.stat_result) -> bool:
        """Of something that is no folder, and is about to be read. May raise `Reconsider`."""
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
        from cerco.changes.weighing import too_heavy

        self._is_weighed, earlier = True, self._heavy
        with Progress("weighing the workspace") as progress, self._store.cursor(lends=False) as at:
            self._heavy = too_heavy(
                at, self._boundary, self._remakeable, self._most_bytes, progress
            )
        if self._heavy or self._once_heavy:
            stamps = {path: self._stamp(path) for path in self._heavy}
            self._store.write("heavy", marshal.dumps((time.time(), self._most_bytes, stamps)))
        if self._heavy != earlier:
            raise Reconsider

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
