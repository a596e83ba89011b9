"""Recording a whole workspace, and reading only what has changed since the last time.

A file counts as unchanged if its stamp is: its inode, its size and both times. There is one
exception. Only the first write through a mapping moves the times, so a file that changed while a
sandbox's process was alive is read again, until a scan has been made with none alive.
"""

import contextlib
import marshal
import os
import stat
import sys
import time
from operator import attrgetter
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.policy.globs import States
from cerco.core.policy.limits import shown_size
from cerco.errors import ChangesError
from cerco.undo import attributes, system
from cerco.undo.boundary import Boundary
from cerco.undo.budget import CheckpointBudget, RestartScan
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import (
    CLOSED,
    LEFT_OUT,
    TOO_LARGE,
    Entry,
    basename,
    joined,
    name_of_tree,
    pack_listing,
    unpack_listing,
)
from cerco.undo.progress import ProgressBar
from cerco.undo.reader import LONGEST_PATH, Reader, bare
from cerco.undo.scan_cache import (
    TICK,
    CachedFolder,
    ScanCache,
    access_of,
    load_scan_cache,
    save_scan_cache,
    split,
    stamp_of,
)
from cerco.undo.store import CheckpointStore

_digest = attrgetter("digest")
_COARSE_TICK = 2_000_000_000


class ScanOptions(NamedTuple):
    title: str  # of the progress bar; a scan with none is in the background, and disturbs nothing
    busy_since: int | None = None  # a file that changed after this may be mapped
    most: int | None = None  # adding more bytes than this is an error
    budget: CheckpointBudget | None = None


class ScanResult(NamedTuple):
    root: Entry
    left_out: dict[bytes, Entry]  # what cannot be read, can be made again, or is too large


class _Visit:
    """A folder whose files are done, and whose subfolders are not."""

    def __init__(self, states: States, status: os.stat_result, folder: CachedFolder) -> None:
        self.states, self.status, self.folder = states, status, folder
        self.listing: dict[bytes, Entry] | None = None  # None while it is as remembered
        self.beneath: list[Entry] = []


def scan(store: CheckpointStore, boundary: Boundary, options: ScanOptions) -> ScanResult:
    earlier = load_scan_cache(store)
    while True:
        with (
            contextlib.suppress(RestartScan),
            ProgressBar(options.title, earlier.paths) as progress,
            store.cursor(lends=bool(options.title)) as cursor,
        ):
            walk = _Walk(store, cursor, boundary, earlier, progress, options)
            root = walk.run()
            break
    store.objects.seal()
    is_repeatable = walk.is_repeatable and (not options.budget or options.budget.is_repeatable)
    scope = boundary.scope(has_budget=bool(options.budget)) if is_repeatable else None
    cache = ScanCache(walk.folders, name_of_tree(root), walk.paths, walk.newest, scope)
    if cache != earlier:
        save_scan_cache(store, root.digest, cache)
    return ScanResult(root, walk.left_out)


class _Walk:
    """One pass over the workspace, depth first, which stores each folder's listing as it leaves."""

    def __init__(
        self,
        store: CheckpointStore,
        cursor: TreeCursor,
        boundary: Boundary,
        earlier: ScanCache,
        progress: ProgressBar,
        options: ScanOptions,
    ) -> None:
        self.folders: dict[tuple[int, int], tuple[object, ...]] = {}
        self.left_out: dict[bytes, Entry] = {}
        self.paths = self.newest = 0
        self.is_repeatable = True
        self._objects, self._cursor, self._boundary = store.objects, cursor, boundary
        self._earlier, self._progress = earlier.folders, progress
        self._most, self._budget = options.most, options.budget
        self._reader = Reader(cursor, store.objects, self._tick)
        self._timeless = system.devices_without_change_times()
        if sys.platform == "win32" and options.budget:
            self._timeless = ()  # reading every file twice in each run would be a stall
        self._unreadable = LEFT_OUT if options.title else CLOSED
        self._now = time.time_ns()
        self._trusted_before = (options.busy_since or 2 * self._now) - TICK

    def run(self) -> Entry:
        root = self._visit(b"", self._boundary.excluding)
        if not isinstance(root, _Visit):
            raise ChangesError("the workspace is gone, or cannot be read.")
        visits = [root]
        while True:
            visit = visits[-1]
            if len(visit.beneath) < len(visit.folder.subfolders):
                name = visit.folder.subfolders[len(visit.beneath)]
                path = joined(visit.folder.path, name)
                inner = self._visit(
                    path, visit.states and self._boundary.inside(visit.states, name)
                )
                if isinstance(inner, _Visit):
                    visits.append(inner)
                else:
                    self.left_out[path] = inner
                    visit.beneath.append(inner)
                continue
            entry = self._close(visits.pop())
            if not visits:
                return entry
            visits[-1].beneath.append(entry)

    def _visit(self, path: bytes, states: States) -> _Visit | Entry:
        """Returns a placeholder entry instead if the folder is left out."""
        if self._budget and self._budget.leaves_out_unlisted(path):
            return TOO_LARGE
        try:
            fd = self._cursor.find(path) if len(path) <= LONGEST_PATH else None
            if fd is not None:
                return self._look(fd, path, states)
        except PermissionError as error:
            if isinstance(error.filename, str):
                raise  # the store's, not the workspace's
        self.is_repeatable = False
        return self._unreadable

    def _look(self, fd: int, path: bytes, states: States) -> _Visit | Entry:
        status, budget = self._cursor.status, self._budget
        known = self._earlier.get((status.st_dev, status.st_ino))
        old = CachedFolder._make(known) if known else None
        if status.st_dev in self._timeless:
            old, self.is_repeatable = None, False
        is_listed = old is not None and old.ctime == status.st_ctime_ns
        if old and is_listed:
            every = sorted([*split(old.names), *old.skipped]) if old.skipped else split(old.names)
        else:
            every = self._cursor.names(path)
        if budget and (placeholder := budget.placeholder_for(path, every)):
            return placeholder
        skipped = self._boundary.skipped(path, states, every)
        if budget:
            budget.spend(0 if old else 1, 0)
            if newcomers := budget.skipped(path, every):
                skipped = tuple(sorted({*skipped, *newcomers}))
        names, statuses = _look_at(fd, _without(every, skipped) if skipped else every)
        stamps = marshal.dumps(list(map(stamp_of, statuses)), 2)
        self.paths += len(every)
        if (
            old
            and is_listed
            and (old.skipped, old.stamps) == (skipped, stamps)
            and old.newest < self._trusted_before
            and not old.too_large
        ):
            self._progress.advance(len(every))
            return _Visit(states, status, old if old.path == path else old._replace(path=path))
        # Not every file system of Windows moves a folder's time when a name is added to it.
        is_dated = sys.platform != "win32" and self._has_settled(status)
        ctime = status.st_ctime_ns if is_dated else None
        folder = CachedFolder(
            path, ctime, b"/".join(names), b"", skipped, attributes=attributes.read(fd)
        )
        visit = _Visit(states, status, folder)
        self._read(visit, fd, dict(zip(names, statuses, strict=True)), old)
        return visit

    def _read(
        self,
        visit: _Visit,
        fd: int,
        statuses: dict[bytes, os.stat_result],
        old: CachedFolder | None,
    ) -> None:
        old_stamps, old_listing = {}, {}
        if old and old.names:
            old_stamps = dict(zip(split(old.names), marshal.loads(old.stamps), strict=True))
            old_listing = unpack_listing(self._objects.get(old.digest))
        listing = visit.listing = dict.fromkeys(visit.folder.skipped, LEFT_OUT)
        stamps, subfolders, newest = [], [], 0
        for name, status in statuses.items():
            stamp, is_known = stamp_of(status), True
            if stat.S_ISDIR(status.st_mode):
                subfolders.append(name)
            else:
                newest = max(newest, status.st_ctime_ns)
                is_same = old_stamps.get(name) == stamp and old_listing[name].mode
                if is_same and status.st_ctime_ns < self._trusted_before:
                    listing[name] = old_listing[name]
                elif entry := self._entry(fd, joined(visit.folder.path, name), status):
                    listing[name] = entry
                is_known = listing.get(name, self._unreadable) != self._unreadable
            stamps.append(stamp if is_known and self._has_settled(status) else None)
            self._progress.advance()
        visit.folder = visit.folder._replace(
            stamps=marshal.dumps(stamps, 2),
            # Git writes an object before anything that names it, so a scan of a repository at work
            # finds all that it needs if it takes the objects last.
            subfolders=tuple(sorted(subfolders, key=b"objects".__eq__)),
            too_large=tuple(name for name, entry in listing.items() if entry is TOO_LARGE),
            newest=newest,
        )

    def _entry(self, folder: int, path: bytes, status: os.stat_result) -> Entry | None:
        entry: Entry | None = TOO_LARGE
        if not self._budget or self._budget.admits(path, status):
            entry = self._reader.entry(folder, basename(path), status)
        entry = self._unreadable if entry == LEFT_OUT else entry
        if entry and not entry.mode:
            self.left_out[path] = entry
        return entry

    def _close(self, visit: _Visit) -> Entry:
        folder, listing = visit.folder, visit.listing
        beneath = tuple(map(_digest, visit.beneath))
        if listing is None and beneath != folder.beneath:
            listing = unpack_listing(self._objects.get(folder.digest))
        if listing is not None:
            listing.update(zip(folder.subfolders, visit.beneath, strict=True))
            digest = self._objects.put(pack_listing(listing))
            left_out = tuple(name for name in folder.subfolders if not listing[name].mode)
            folder = folder._replace(
                beneath=beneath, digest=digest, left_out=left_out, access=access_of(visit.status)
            )
        self.newest = max(self.newest, folder.newest)
        identity = visit.status.st_dev, visit.status.st_ino
        self.folders[identity] = tuple(folder)
        return bare(visit.status, folder.attributes, folder.digest)

    def _has_settled(self, status: os.stat_result) -> bool:
        """Whether any later change is sure to give it another change time."""
        ctime = status.st_ctime_ns
        return ctime + (TICK if ctime % 1_000_000_000 else _COARSE_TICK) < self._now

    def _tick(self, size: int) -> None:
        self._progress.advance(0, size)
        if self._most is not None and self._objects.written > self._most:
            raise ChangesError(
                f"a checkpoint of this workspace takes more than {shown_size(self._most)}. "
                "Under [changes] in the policy, add the large folders to exclude, or raise "
                "max_size."
            )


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
