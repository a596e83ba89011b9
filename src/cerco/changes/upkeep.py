"""Keeping a store within its limits, and free of what a power cut damaged."""

import contextlib
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable

from cerco.changes import system
from cerco.changes.blocks import BLOCK, digest_blocks, digest_of
from cerco.changes.entries import Entry
from cerco.changes.errors import ChangesError
from cerco.changes.progress import Progress
from cerco.changes.runs import Run, tree_named
from cerco.changes.store import Store
from cerco.host import fs
from cerco.host.files import Descriptor

# Finding what is unused reads every listing, so it waits until there is this much to gain.
_SLACK = 64 << 20
_MOST_PACKS = 100
_SMALL_PACK = 4 << 20


def size_of(store: Store) -> int:
    return sum(
        sum(_sizes(folder).values()) for folder in (store.objects.packs, store.objects.large)
    )


def _sizes(folder: str) -> dict[str, int]:
    statuses = {name: fs.stat(f"{folder}/{name}") for name in fs.listdir(folder)}
    if sys.platform == "win32":
        return {name: each.st_size for name, each in statuses.items()}
    return {name: min(each.st_size, each.st_blocks * 512) for name, each in statuses.items()}


def prune(store: Store, keep: int, max_size: int, *, thoroughly: bool = False) -> int:
    """Drop the oldest runs beyond either limit, but none that is waiting. Returns how many."""
    runs = store.runs() if thoroughly or len(fs.listdir(f"{store.folder}/runs")) > keep else []
    dropped = [run for run in runs[keep:] if not run.is_waiting]
    for run in dropped:
        store.remove(f"runs/{run.id}.json")
    if not keep:
        store.remove("memory")
    size, settled = size_of(store), 0
    with contextlib.suppress(FileNotFoundError, ValueError):
        settled = int(store.read("size"))
    if not settled and size <= max_size and not thoroughly:
        store.write("size", b"%d" % size)  # a first checkpoint has nothing unused
    elif (
        thoroughly
        or size > min(2 * settled + _SLACK, max(max_size, settled))
        or len(fs.listdir(store.objects.packs)) > _MOST_PACKS
    ):
        return len(dropped) + _collect(store, max_size)
    return len(dropped)


def _collect(store: Store, max_size: int) -> int:
    runs, used = store.runs(), _Used(store)
    if root := store.read_memory()[:32]:
        used.add([Entry(stat.S_IFDIR, 0, root)])
    needed = [run for run in runs if run.is_waiting or run is runs[0]]
    for run in needed:
        used.add_run(run)
    optional = [run for run in runs if run not in needed]
    while optional:
        known = len(used.sizes)
        used.add_run(optional[0])
        if used.total > max_size:
            while len(used.sizes) > known:
                used.sizes.popitem()
            break
        del optional[0]
    for run in optional:
        store.remove(f"runs/{run.id}.json")
    for name in fs.listdir(store.objects.large):
        if bytes.fromhex(name) not in used.sizes:
            fs.unlink(f"{store.objects.large}/{name}")
    _repack(store, used.sizes.keys(), is_tight=size_of(store) > max_size or not runs)
    store.write("size", b"%d" % size_of(store))
    return len(optional)


class _Used:
    """The objects that something refers to, in the order found."""

    def __init__(self, store: Store) -> None:
        self.sizes: dict[bytes, int] = {}
        self.total = 0
        self._objects, self._large = store.objects, _sizes(store.objects.large)
        self._listed: set[bytes] = set()

    def add_run(self, run: Run) -> None:
        self.add(tree_named(name) for name in (run.tree, *run.held_trees) if name)
        for name in filter(None, (run.edits, run.applied, run.discarded, *run.held_edits)):
            self._note(bytes.fromhex(name))
            if name != run.discarded or name in run.held_edits:
                with contextlib.suppress(ChangesError):
                    sides = (side for edit in self._objects.edits(name) for side in edit[1:3])
                    self.add(side for side in sides if side and side.has_content)

    def add(self, entries: Iterable[Entry]) -> None:
        pending = list(entries)
        while pending:
            entry = pending.pop()
            self._note(entry.digest)
            if stat.S_ISDIR(entry.mode) and entry.digest not in self._listed:
                self._listed.add(entry.digest)
                with contextlib.suppress(ChangesError):
                    pending += self._objects.listing(entry).values()

    def _note(self, digest: bytes) -> None:
        if digest not in self.sizes:
            place = self._objects.places.get(digest)
            self.sizes[digest] = place[2] if place else self._large.get(digest.hex(), 0)
            self.total += self.sizes[digest]


def _repack(store: Store, used: Iterable[bytes], *, is_tight: bool) -> None:
    """Merge the packs that are small, or that hold enough of what is unused."""
    objects = store.objects
    places = {digest: objects.places[digest] for digest in used if digest in objects.places}
    useful: Counter[str] = Counter()
    for pack, _, length in places.values():
        useful[pack] += length
    old = set()
    for pack in fs.listdir(objects.packs):
        size = sum(length for _, _, length in objects.index_of(pack))
        if size < _SMALL_PACK or useful[pack] < size * (1 if is_tight else 0.9):
            old.add(pack)
    moving = sorted((place, digest) for digest, place in places.items() if place[0] in old)
    for pack in old - {place[0] for place, _ in moving}:
        fs.unlink(f"{objects.packs}/{pack}")  # first, since this needs no space
        old.remove(pack)
    with Progress("pruning", len(moving)) as progress:
        for place, digest in moving:
            objects.append(digest, objects.read(place) or b"")
            progress.advance()
    objects.seal(durably=True)
    for pack in old:
        fs.unlink(f"{objects.packs}/{pack}")
    objects.close()


def check_after_restart(store: Store) -> None:
    """A checkpoint is not forced to disk, so after a restart none is reused unchecked."""
    boot, checked, since = system.boot_id().encode(), b"", 0
    with contextlib.suppress(FileNotFoundError):
        checked, since = store.read("boot"), fs.stat(f"{store.folder}/boot").st_mtime_ns
    if checked == boot:
        return
    store.remove("memory")  # devices may have other numbers now, too
    objects = store.objects
    with Progress("checking the store") as progress:
        for name in _written_since(objects.large, since):
            with Descriptor(fs.open(f"{objects.large}/{name}", os.O_RDONLY)) as fd:
                size = fs.fstat(fd).st_size
                digest = digest_blocks(fd, size, None, lambda size: progress.advance(0, size))
            if size < BLOCK or digest.hex() != name:
                fs.unlink(f"{objects.large}/{name}")
        for pack in _written_since(objects.packs, since):
            _salvage(store, pack, progress)
    store.write("boot", boot)


def _written_since(folder: str, moment: int) -> list[str]:
    names = fs.listdir(folder)
    return [name for name in names if fs.stat(f"{folder}/{name}").st_mtime_ns >= moment]


def _salvage(store: Store, pack: str, progress: Progress) -> None:
    objects, sound = store.objects, []
    rows = list(objects.index_of(pack))
    size = fs.stat(f"{objects.packs}/{pack}").st_size
    for digest, offset, length in rows:
        data = objects.read((pack, offset, length)) if offset + length <= size else None
        if data is not None and digest_of(data) == digest:
            sound.append((digest, (pack, offset, length)))
        progress.advance()
    if len(sound) < len(rows) or not rows:
        for digest, place in sound:
            objects.append(digest, objects.read(place) or b"")
        objects.seal(durably=True)
        fs.unlink(f"{objects.packs}/{pack}")
        objects.close()
