"""Which runs a store keeps, and for how long a store outlasts its workspace.

`keep` and `max_size` limit ordinary history. They never cost:

- a run that is under way, or a review that waits;
- the last run that changed something, and the last checkpoint that was taken by hand;
- for a week, an apply or an undo, which holds what it overwrote, and the run that it came from.

Runs that changed nothing, those that have only points, and checkpoints taken by hand are each
counted apart from the rest, so that they push out only their own kind.
"""

import contextlib
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, write_all
from cerco.core.host.paths import is_within
from cerco.errors import ChangesError
from cerco.undo import markers, packing, points
from cerco.undo.entries import Entry, tree_named
from cerco.undo.packing import size_of as size_of
from cerco.undo.runs import RunRecord
from cerco.undo.scan_cache import cached_root
from cerco.undo.store import SWEPT, CheckpointStore, every_store

WEEK = 7 * 86400 * 1_000_000_000

# Finding what is unused reads every listing, so it waits until there is this much to gain.
_SLACK = 64 << 20
# History may take this share of `max_size` even when what must stay has taken all of it.
_LEAST_HISTORY = 0.1


def always_kept(runs: Sequence[RunRecord]) -> set[str]:
    """The runs that no limit may cost. `runs` are newest first."""
    recent = [run for run in runs if _is_recent_action(run)]
    ids = {each for run in recent for each in (run.id, run.source, run.review)}
    ids.update(run.id for run in runs if run.is_waiting)
    last = {_counted_as(run): run.id for run in reversed(runs) if not run.source}
    return ids | {last.get(kind, "") for kind in ("changed", "only points", "by hand")}


def _is_recent_action(run: RunRecord) -> bool:
    return bool(run.source) and time.time_ns() - run.started < WEEK


def _counted_as(run: RunRecord) -> str:
    if run.state == "running" or _is_recent_action(run):
        return "apart"
    if not run.has_changed_nothing:
        return "changed"
    return "by hand" if run.is_by_hand else "unchanged" if run.is_empty else "only points"


def prune(store: CheckpointStore, keep: int, max_size: int, *, thoroughly: bool = False) -> int:
    """Drop the oldest runs beyond either limit. Returns how many.

    A `keep` of 0, which only a person's command can give, drops all that is not waiting.
    """
    runs = store.runs() if thoroughly or len(fs.listdir(f"{store.folder}/runs")) > keep else []
    spared = always_kept(runs) if keep else {run.id for run in runs if run.is_waiting}
    counts: Counter[str] = Counter()
    dropped = 0
    for run in runs:
        counts[_counted_as(run)] += 1
        if counts[_counted_as(run)] > keep and run.id not in spared:
            store.forget(run.id)
            dropped += 1
    if not keep:
        store.remove("memory")
    return dropped + (_collect(store, max_size) if thoroughly else fit(store, max_size))


def fit(store: CheckpointStore, max_size: int) -> int:
    """Free what is unused, if there may be enough of it. Returns how many runs that dropped."""
    size, settled = size_of(store), 0
    with contextlib.suppress(FileNotFoundError, ValueError):
        settled = int(store.read("size"))
    if not settled and size <= max_size:
        store.write("size", b"%d" % size)  # a first checkpoint has nothing unused
    elif size > min(2 * settled + _SLACK, max_size if settled <= max_size else 1.1 * settled):
        return _collect(store, max_size)
    packing.merge_small_packs(store)
    return 0


def _collect(store: CheckpointStore, max_size: int) -> int:
    runs = store.runs()
    spared = always_kept(runs)
    used = _Used(store, [run for run in runs if run.id in spared])
    if used.total > max_size and (live := [run for run in runs if run.state == "running"]):
        for run in live:
            points.thin(store, run.id, is_tight=True)
        used = _Used(store, [run for run in runs if run.id in spared])
    most = max(max_size, used.total + _LEAST_HISTORY * max_size)
    optional = [run for run in runs if run.id not in spared]
    while optional:
        known = len(used.digests)
        used.add_run(optional[0])
        if used.total > most:
            while len(used.digests) > known:
                used.digests.popitem()
            break
        del optional[0]
    for run in optional:
        store.forget(run.id)
    packing.keep_only(store, used.digests, is_tight=size_of(store) > max_size or not runs)
    store.write("size", b"%d" % size_of(store))
    return len(optional)


class _Used:
    """The objects that something refers to, in the order found."""

    def __init__(self, store: CheckpointStore, runs: Iterable[RunRecord]) -> None:
        self.digests: dict[bytes, None] = {}
        self.total = 0
        self._store, self._objects = store, store.objects
        self._large = packing.sizes_in(store.objects.large)
        self._listed: set[bytes] = set()
        if root := cached_root(store):
            self._add([Entry(stat.S_IFDIR, 0, root)])
        for run in runs:
            self.add_run(run)

    def add_run(self, run: RunRecord) -> None:
        lines = points.every_line(self._store, run.id)
        held = {line.name for line in lines if line.kind == points.HELD_EDITS}
        trees = (run.tree, run.last_tree, *(each.name for each in lines if each.name not in held))
        self._add(tree_named(name) for name in trees if name)
        if run.discarded:
            self._note(bytes.fromhex(run.discarded))
        for name in filter(None, (run.edits, run.applied, *held)):
            self._note(bytes.fromhex(name))
            with contextlib.suppress(ChangesError):
                for edit in self._objects.edits(name):
                    self._add(side for side in edit.sides if side.has_content)

    def _add(self, entries: Iterable[Entry]) -> None:
        pending = list(entries)
        while pending:
            entry = pending.pop()
            self._note(entry.digest)
            if stat.S_ISDIR(entry.mode) and entry.digest not in self._listed:
                self._listed.add(entry.digest)
                with contextlib.suppress(ChangesError):
                    pending += self._objects.listing(entry).values()

    def _note(self, digest: bytes) -> None:
        if digest not in self.digests:
            place = self._objects.places.get(digest)
            self.digests[digest] = None
            self.total += place[2] if place else self._large.get(digest.hex(), 0)


def sweep(state_folder: str, temporary: Sequence[str]) -> None:
    """Shrink or remove the stores of workspaces that are gone.

    One that was moved, or is on a drive that is not mounted, may be back, so its runs stay for a
    week. That is not expected of one in the `temporary` folders.
    """
    start = time.monotonic()
    for store in every_store(state_folder, skips_unreadable=True):
        with contextlib.suppress(OSError, ChangesError):
            if _is_gone(store.workspace):
                is_temporary = any(is_within(store.workspace, folder) for folder in temporary)
                _wind_up(store, patience=0 if is_temporary else WEEK)
    with Descriptor(fs.open(f"{state_folder}/{SWEPT}", os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
        write_all(fd, b"%012.6f" % (time.monotonic() - start))


def _is_gone(workspace: str) -> bool:
    try:
        fs.lstat(workspace)
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


def _wind_up(store: CheckpointStore, patience: int) -> None:
    has_copy = fs.path.exists(f"{store.folder}/memory")
    is_recent = time.time_ns() - fs.stat(f"{store.folder}/runs").st_mtime_ns < WEEK
    if is_recent and not has_copy and fs.listdir(f"{store.folder}/runs"):
        return  # an earlier sweep has done all that can be done yet
    with store.locked(patience=0):
        runs, abandoned = store.runs(), markers.abandoned(store)
        if fs.listdir(f"{store.folder}/journal") or any(
            run.is_waiting and (run.kind == "review" or run.id not in abandoned) for run in runs
        ):
            return
        age = time.time_ns() - max((run.ended or run.started for run in runs), default=0)
        if age < patience or any(map(_is_recent_action, runs)):
            store.remove("memory")
            _collect(store, runs[0].max_size)
            return
        for run_id in abandoned:
            markers.clear(store, run_id)
        store.destroy()
