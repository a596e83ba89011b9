"""Caches what the last scan saw, to check quickly that the workspace has not changed since.

Most runs change nothing and follow one that has ended, so this check is all that they pay for. It
reads no listing and hashes nothing. The file is only a cache: losing it costs time.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter

from cerco.core.host import fs
from cerco.core.host.light_typing import Any, NamedTuple
from cerco.undo.store import CheckpointStore

# No program can set the change time, so keeping the size and the other time hides nothing.
stamp_of = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino")
access_of = attrgetter("st_mode", "st_uid", "st_gid")
# File times come from a clock that moves in ticks, and lags by up to this many nanoseconds.
TICK = 20_000_000

# A cache of this size has about 1,500 paths, which take as long to check as a fork does.
LARGE_CACHE = 100_000
# A cache of another layout is ignored.
_LAYOUT = (3, sys.hexversion)
_DIGEST = 32
_FOLDER = os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW


class CachedFolder(NamedTuple):
    path: bytes
    ctime: int | None  # None unless it vouches for the names and the attributes
    names: bytes  # those that were looked at, joined by slashes
    stamps: bytes  # marshalled, one for each of `names`; None vouches for nothing
    skipped: tuple[bytes, ...] = ()  # the other names
    subfolders: tuple[bytes, ...] = ()
    too_large: tuple[bytes, ...] = ()
    newest: int = 0  # the latest change time of a file
    attributes: bytes = b""
    beneath: tuple[bytes, ...] = ()  # the digest of each subfolder
    digest: bytes = b""
    left_out: tuple[bytes, ...] = ()  # those of the subfolders
    access: tuple[int, ...] = ()


class ScanCache(NamedTuple):
    # Each is a `CachedFolder`, as a plain tuple, by its device and inode.
    folders: dict[tuple[int, int], tuple[Any, ...]]
    tree: str = ""
    paths: int = 0
    newest: int = 0
    # The `Boundary.scope` for which a new scan would give `tree` if no stamp had changed, if any.
    scope: object = None

    def is_current(self, workspace: str, part: slice = slice(None)) -> bool:
        """Whether every name in these folders has the stamp that it had."""
        folders = list(self.folders.items())[part]
        try:
            return bool(self.folders) and _are_unchanged(os.fsencode(workspace) + b"/", folders)
        except OSError:
            return False


def _are_unchanged(top: bytes, folders: Iterable[tuple[tuple[int, int], tuple[Any, ...]]]) -> bool:
    """A link on the way to a folder does no harm, as it would lead to another inode."""
    lstat, dumps = fs.lstat, marshal.dumps
    for identity, folder in folders:
        path, ctime, names, stamps = folder[:4]
        fd = fs.open(top + path, _FOLDER)
        try:
            status = fs.fstat(fd)
            if (status.st_dev, status.st_ino) != identity:
                return False
            if status.st_ctime_ns != ctime and not _is_only_touched(fd, CachedFolder._make(folder)):
                return False
            found = [stamp_of(lstat(name, dir_fd=fd)) for name in split(names)]
            if dumps(found, 2) != stamps and not _has_same_files(found, CachedFolder._make(folder)):
                return False
        finally:
            os.close(fd)
    return True


def _is_only_touched(fd: int, folder: CachedFolder) -> bool:
    """Tells whether only its time has moved, as when `git status` made and removed a lock file."""
    from cerco.undo import attributes

    names = set(map(os.fsencode, fs.listdir(fd)))
    return (
        names == {*split(folder.names), *folder.skipped}
        and access_of(fs.fstat(fd)) == folder.access
        and attributes.read(fd) == folder.attributes
    )


def _has_same_files(found: Sequence[object], folder: CachedFolder) -> bool:
    """A subfolder that was recorded has a check of its own, so its stamp does not count."""
    recorded = set(folder.subfolders).difference(folder.left_out)
    rows = zip(split(folder.names), found, marshal.loads(folder.stamps), strict=True)
    return all(now == then or name in recorded for name, now, then in rows)


def split(names: bytes) -> list[bytes]:
    return names.split(b"/") if names else []


def load_scan_cache(store: CheckpointStore) -> ScanCache:
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        layout, fields = marshal.loads(store.read("memory")[_DIGEST:])
        if layout == _LAYOUT:
            return ScanCache(*fields)
    return ScanCache({})


def size_of_scan_cache(state_folder: str, workspace: str) -> int:
    """Returns 0 if there is none."""
    with contextlib.suppress(OSError):
        return fs.stat(f"{CheckpointStore(state_folder, workspace).folder}/memory").st_size
    return 0


def save_scan_cache(store: CheckpointStore, root: bytes, cache: ScanCache) -> None:
    """`root` is the digest of the workspace's listing."""
    # Renaming over a file makes ext4 write the new one out, and wait for that.
    store.remove("memory")
    store.write("memory", root + marshal.dumps((_LAYOUT, tuple(cache))))  # type: ignore[arg-type, unused-ignore]


def cached_root(store: CheckpointStore) -> bytes:
    """Returns the digest of the cached tree, nothing of which may be pruned."""
    with contextlib.suppress(FileNotFoundError):
        return store.read("memory", _DIGEST)
    return b""
