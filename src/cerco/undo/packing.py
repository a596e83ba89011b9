"""Rewriting a store's packs: to free what is unused, to keep them few, and after a power cut."""

import contextlib
import os
from collections.abc import Container

from cerco.core.host import fs
from cerco.core.host.files import Descriptor
from cerco.undo import system
from cerco.undo.blocks import BLOCK, digest_blocks, digest_of
from cerco.undo.progress import ProgressBar
from cerco.undo.store import CheckpointStore

_MOST_SMALL_PACKS = 24
_SMALL_PACK = 4 << 20


def size_of(store: CheckpointStore) -> int:
    return sum(sum(sizes_in(each).values()) for each in (store.objects.packs, store.objects.large))


def sizes_in(folder: str) -> dict[str, int]:
    return {name: system.size_on_disk(fs.stat(f"{folder}/{name}")) for name in fs.listdir(folder)}


def keep_only(store: CheckpointStore, used: Container[bytes], *, is_tight: bool) -> None:
    """Unless space is tight, a pack stays as it is while nine tenths of it are used."""
    objects = store.objects
    for name in fs.listdir(objects.large):
        if bytes.fromhex(name) not in used:
            fs.unlink(f"{objects.large}/{name}")
    old = []
    for pack in fs.listdir(objects.packs):
        size = useful = wanted = 0
        for digest, _, length in objects.index_of(pack):
            size += length
            if digest in used:
                useful, wanted = useful + length, wanted + 1
        if not wanted:
            fs.unlink(f"{objects.packs}/{pack}")  # first, since this needs no space
        elif size < _SMALL_PACK or useful < size * (1 if is_tight else 0.9):
            old.append(pack)
    _merge(store, old, used)


def merge_small_packs(store: CheckpointStore) -> None:
    """Keeps packs few, as a lookup opens all. One that outweighs the smaller ones is left."""
    if len(fs.listdir(store.objects.packs)) <= _MOST_SMALL_PACKS:
        return
    sizes = sizes_in(store.objects.packs)
    small = sorted((name for name in sizes if sizes[name] < _SMALL_PACK), key=sizes.__getitem__)
    if len(small) > _MOST_SMALL_PACKS:
        while len(small) > 2 and 2 * sizes[small[-1]] > sum(map(sizes.__getitem__, small)):
            small.pop()
        _merge(store, small, None)


def _merge(store: CheckpointStore, packs: list[str], used: Container[bytes] | None) -> None:
    objects = store.objects
    with ProgressBar("pruning" if used else "") as progress:
        for pack in packs:
            for digest, offset, length in objects.index_of(pack):
                if used is None or digest in used:
                    objects.append(digest, objects.read((pack, offset, length)) or b"")
                    progress.advance()
    objects.seal(durably=True)
    objects.close()
    for pack in packs:
        fs.unlink(f"{objects.packs}/{pack}")


def check_after_restart(store: CheckpointStore) -> None:
    """A checkpoint is not forced to disk, so after a restart none is reused unchecked."""
    since = 0
    with contextlib.suppress(FileNotFoundError):
        since = fs.stat(f"{store.folder}/boot").st_mtime_ns
    store.remove("memory")  # devices may have other numbers now, too
    objects = store.objects
    with ProgressBar("checking the store") as progress:
        for name in _written_since(objects.large, since):
            with Descriptor(fs.open(f"{objects.large}/{name}", os.O_RDONLY)) as fd:
                size = fs.fstat(fd).st_size
                digest = digest_blocks(fd, size, None, progress.add_bytes)
            if size < BLOCK or digest.hex() != name:
                fs.unlink(f"{objects.large}/{name}")
        for pack in _written_since(objects.packs, since):
            _salvage(store, pack, progress)


def _written_since(folder: str, moment: int) -> list[str]:
    names = fs.listdir(folder)
    return [name for name in names if fs.stat(f"{folder}/{name}").st_mtime_ns >= moment]


def _salvage(store: CheckpointStore, pack: str, progress: ProgressBar) -> None:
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
