"""Recording a whole workspace, and reading only what has changed since the last time.

A file counts as unchanged if its inode, size and both times are. No program can set the change
time, so keeping the size and the modification time hides nothing.
"""

import contextlib
import marshal
import os
import stat
import sys
import time
from operator import attrgetter
from typing import NamedTuple

from cerco.changes import system
from cerco.changes.boundary import Boundary
from cerco.changes.cursor import Cursor
from cerco.changes.entries import LEFT_OUT, Entry, joined, pack_listing, unpack_listing
from cerco.changes.errors import ChangesError
from cerco.changes.progress import Progress
from cerco.changes.reader import LONGEST_PATH, Reader, bare
from cerco.changes.store import Store
from cerco.host import fs
from cerco.policy.globs import States
from cerco.policy.limits import shown_size

_stamp = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino")
_digest = attrgetter("digest")
# File times come from a clock that moves in ticks, so a write in the same tick would not show.
_TICK = 20_000_000
_COARSE_TICK = 2_000_000_000
# A memory of another layout is ignored.
_LAYOUT = (1, sys.hexversion)


class _Memory(NamedTuple):
    """Of one folder, from the last scan."""

    ctime: int | None  # None unless it vouches for `names`
    names: bytes
    skipped: tuple[bytes, ...]
    stamps: bytes  # marshalled, one for each name that was not skipped; None vouches for nothing
    subfolders: tuple[bytes, ...]
    beneath: tuple[bytes, ...]  # the digest of each subfolder
    digest: bytes


class _Visit:
    """A folder whose files are done, and whose subfolders are not."""

    def __init__(self, path: bytes, states: States, status: os.stat_result, memory: _Memory):
        self.path, self.states, self.status, self.memory = path, states, status, memory
        self.listing: dict[bytes, Entry] | None = None  # None while it is as remembered
        self.beneath: list[Entry] = []


class Snapshot(NamedTuple):
    root: Entry
    unreadable: list[bytes]


def scan(
    store: Store, boundary: Boundary, title: str, *, busy_since: int | None, most: int | None = None
) -> Snapshot:
    """`busy_since` is when a sandbox that is still alive began. `most` limits the bytes added."""
    remembered = store.read_memory()
    paths, memories = 0, {}
    with contextlib.suppress(ValueError, EOFError, TypeError):
        version, paths, memories = marshal.loads(remembered[32:])
        memories = memories if version == _LAYOUT else {}
    with Progress(title, paths) as progress, store.cursor() as cursor:
        walk = _Walk(store, cursor, boundary, memories, progress, busy_since, most)
        root = walk.run()
    store.objects.seal()
    if walk.memories != memories:
        store.write_memory(root.digest + marshal.dumps((_LAYOUT, walk.paths, walk.memories)))
    return Snapshot(root, walk.unreadable)


class _Walk:
    def __init__(
        self,
        store: Store,
        cursor: Cursor,
        boundary: Boundary,
        memories: dict[tuple[int, int], tuple[object, ...]],
        progress: Progress,
        busy_since: int | None,
        most: int | None,
    ) -> None:
        self.memories: dict[tuple[int, int], tuple[object, ...]] = {}
        self.unreadable: list[bytes] = []
        self.paths = 0
        self._objects, self._cursor, self._boundary = store.objects, cursor, boundary
        self._earlier, self._progress, self._most = memories, progress, most
        self._reader = Reader(cursor, store.objects, self._tick)
        self._timeless = system.devices_without_change_times()
        # A live process may hold a file mapped, and only its first write there moves the times.
        self._settled = busy_since or time.time_ns()

    def run(self) -> Entry:
        visits = [self._visit(self._cursor.go(b""), b"", self._boundary.excluding)]
        while True:
            visit = visits[-1]
            if len(visit.beneath) < len(visit.memory.subfolders):
                name = visit.memory.subfolders[len(visit.beneath)]
                path = joined(visit.path, name)
                try:
                    fd = self._cursor.find(path) if len(path) <= LONGEST_PATH else None
                    if fd is not None:
                        states = visit.states and self._boundary.inside(visit.states, name)
                        visits.append(self._visit(fd, path, states))
                        continue
                except PermissionError as error:
                    if isinstance(error.filename, str):
                        raise  # the store's, not the workspace's
                self.unreadable.append(path)
                visit.beneath.append(LEFT_OUT)
                continue
            entry = self._close(visits.pop())
            if not visits:
                return entry
            visits[-1].beneath.append(entry)

    def _visit(self, fd: int, path: bytes, states: States) -> _Visit:
        status = self._cursor.status
        known = self._earlier.get((status.st_dev, status.st_ino))
        old = _Memory._make(known) if known else None
        if old and old.ctime == status.st_ctime_ns:
            every = old.names.split(b"/") if old.names else []
        else:
            every = self._cursor.names(path)
        skipped = self._boundary.skipped(path, states, every)
        names, statuses = _look_at(fd, _without(every, skipped) if skipped else every)
        stamps = marshal.dumps(list(map(_stamp, statuses)), 2)
        self.paths += len(every)
        if old and (old.ctime, old.skipped, old.stamps) == (status.st_ctime_ns, skipped, stamps):
            self._progress.advance(len(every))
            visit = _Visit(path, states, status, old)
        else:
            found = dict(zip(names, statuses, strict=True))
            visit = self._read(_Visit(path, states, status, _BLANK), fd, found, skipped, old)
        return visit

    def _read(
        self,
        visit: _Visit,
        fd: int,
        statuses: dict[bytes, os.stat_result],
        skipped: tuple[bytes, ...],
        old: _Memory | None,
    ) -> _Visit:
        old_stamps, old_listing = {}, {}
        if old and old.names:
            names = _without(old.names.split(b"/"), old.skipped)
            old_stamps = dict(zip(names, marshal.loads(old.stamps), strict=True))
            old_listing = unpack_listing(self._objects.get(old.digest))
        listing = visit.listing = dict.fromkeys(skipped, LEFT_OUT)
        stamps, subfolders = [], []
        for name, status in statuses.items():
            stamp = _stamp(status)
            if stat.S_ISDIR(status.st_mode):
                subfolders.append(name)
            elif old_stamps.get(name) == stamp:
                listing[name] = old_listing[name]
            elif (entry := self._reader.entry(fd, name, status)) is not None:
                listing[name] = entry
                if not entry.mode:
                    self.unreadable.append(joined(visit.path, name))
            is_known = name in subfolders[-1:] or listing.get(name, LEFT_OUT).mode
            stamps.append(stamp if is_known and self._has_settled(status) else None)
            self._progress.advance()
        visit.memory = _Memory(
            visit.status.st_ctime_ns if self._has_settled(visit.status) else None,
            b"/".join(sorted([*statuses, *skipped])),
            skipped,
            marshal.dumps(stamps, 2),
            tuple(subfolders),
            (),
            b"",
        )
        return visit

    def _close(self, visit: _Visit) -> Entry:
        memory, listing = visit.memory, visit.listing
        beneath = tuple(map(_digest, visit.beneath))
        if listing is None and beneath != memory.beneath:
            listing = unpack_listing(self._objects.get(memory.digest))
        if listing is not None:
            listing.update(zip(memory.subfolders, visit.beneath, strict=True))
            digest = self._objects.put(pack_listing(listing))
            memory = memory._replace(beneath=beneath, digest=digest)
        self.memories[visit.status.st_dev, visit.status.st_ino] = tuple(memory)
        return bare(visit.status, memory.digest)

    def _has_settled(self, status: os.stat_result) -> bool:
        """Whether any later change is sure to give it another change time."""
        ctime = status.st_ctime_ns
        tick = _TICK if ctime % 1_000_000_000 else _COARSE_TICK
        return ctime + tick < self._settled and status.st_dev not in self._timeless

    def _tick(self, size: int) -> None:
        self._progress.advance(0, size)
        if self._most is not None and self._objects.written > self._most:
            raise ChangesError(
                f"a checkpoint of this workspace takes more than {shown_size(self._most)}. "
                "Under [changes] in the policy, add the large folders to exclude, or raise "
                "max_size."
            )


_BLANK = _Memory(None, b"", (), b"", (), (), b"")


def _without(names: list[bytes], skipped: tuple[bytes, ...]) -> list[bytes]:
    unwanted = set(skipped)
    return [name for name in names if name not in unwanted]


def _look_at(folder: int, names: list[bytes]) -> tuple[list[bytes], list[os.stat_result]]:
    """The names that are still there, and their statuses. A repeated scan spends its time here."""
    lstat = fs.lstat
    try:
        return names, [lstat(name, dir_fd=folder) for name in names]
    except FileNotFoundError:
        statuses = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                statuses[name] = lstat(name, dir_fd=folder)
        return list(statuses), list(statuses.values())
