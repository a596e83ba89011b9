"""Begins a review: it makes the overlay, and records what change times could not tell afterwards.

Change times do not say that a name is gone, whether a folder was moved or only written in, or what
git's index held. A review must start at once, so only the upper part of a large tree is listed.
"""

import contextlib
import marshal
import os
import sys
from collections import deque
from itertools import islice

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, read_small
from cerco.core.host.folders import kept_folder_in
from cerco.core.policy.loader.git import git_folders
from cerco.undo import attributes, system
from cerco.undo.blocks import digest_of
from cerco.undo.boundary import Boundary
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import joined
from cerco.undo.git_index import LARGEST_INDEX, staged_in
from cerco.undo.runs import RunRecord
from cerco.undo.store import RESERVE, CheckpointStore

MOST_FOLDERS = 50
MOST_NAMES = 1000
_RESERVE_SIZE = 32 << 20

Listing = dict[bytes, int]  # each name, with its inode if it is a folder


def make_overlay(store: CheckpointStore, run: RunRecord) -> tuple[str, str, str]:
    """Returns its upper and work folders, and its layer of held versions if it has one."""
    folder = store.overlay(run.id)
    # Nothing judges a repository in it, so no sandbox may be able to tell the host's git its path.
    upper, work = f"{folder}/upper-{os.urandom(8).hex()}", f"{folder}/work"
    for path in (folder, upper, work):
        fs.mkdir(path, 0o700)
    attributes.make_like(store.workspace, upper)
    if sys.platform == "linux":
        flags = os.O_WRONLY | os.O_CREAT
        with contextlib.suppress(OSError), Descriptor(os.open(f"{folder}/{RESERVE}", flags)) as fd:
            os.posix_fallocate(fd, 0, min(_RESERVE_SIZE, system.free_space(folder) // 8))
    _note_start(store, run.id, Boundary(store.workspace, run.boundary))
    if not os.path.isdir(f"{kept_folder_in(store.state_folder, store.workspace)}/held"):
        return upper, work, ""
    from cerco.undo import held_layer

    layer = f"{folder}/held"
    shown = held_layer.make(store, layer, upper)
    if not shown:
        return upper, work, ""
    store.write(f"overlays/{run.id}/shown", os.fsencode("\0".join(shown)))
    return upper, work, layer


def upper_of(store: CheckpointStore, run: RunRecord) -> str:
    folder = store.overlay(run.id)
    names = (name for name in fs.listdir(folder) if name.startswith("upper"))
    return f"{folder}/{next(names, 'upper')}"


def _note_start(store: CheckpointStore, run_id: str, boundary: Boundary) -> None:
    with store.cursor() as cursor:
        store.write(f"overlays/{run_id}/listings", marshal.dumps(_listings(cursor, boundary)))
    for root in boundary.git_roots:
        top = f"{store.workspace}/{os.fsdecode(root)}".rstrip("/")
        for index in (f"{folder}/index" for folder in git_folders(top, Disk())):
            path = os.fsencode(index.removeprefix(f"{store.workspace}/"))
            with contextlib.suppress(OSError):  # without it, any write to the index is a conflict
                if not boundary.is_hidden(path):
                    store.write(_copy_of(run_id, path), read_small(index, LARGEST_INDEX))


def _copy_of(run_id: str, index: bytes) -> str:
    return f"overlays/{run_id}/{digest_of(index).hex()}"


def _listings(cursor: TreeCursor, boundary: Boundary) -> dict[bytes, Listing]:
    listings: dict[bytes, Listing] = {}
    pending, room = deque([b""]), MOST_NAMES
    while pending and room > 0 and len(listings) < MOST_FOLDERS:
        folder = pending.popleft()
        with contextlib.suppress(OSError):
            most = min(room, MOST_NAMES // 2)  # so that one huge folder leaves room for others
            listing = _listing(cursor.go(folder), most + 1)
            room -= len(listing)
            if len(listing) <= most:
                listings[folder] = listing
                inner = (joined(folder, name) for name, inode in listing.items() if inode)
                pending += (path for path in sorted(inner) if _is_worth_listing(path, boundary))
    return listings


def _is_worth_listing(path: bytes, boundary: Boundary) -> bool:
    is_bulk = (b"/" + path).endswith((b"/.git/objects", b"/node_modules", b"/.venv"))
    return not is_bulk and not boundary.is_hidden(path)


def _listing(folder: int, most: int) -> Listing:
    if sys.platform != "linux":
        raise OSError("only Linux has overlays")
    with os.scandir(folder) as entries:
        return {
            os.fsencode(each.name): (
                each.is_dir(follow_symlinks=False) and fs.lstat(each.name, dir_fd=folder).st_ino
            )
            for each in islice(entries, most)
        }


class ReviewStart:
    """What `make_overlay` noted as the review began."""

    def __init__(self, store: CheckpointStore, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self.shown: set[bytes] = set()  # the paths in its layer of held versions
        with contextlib.suppress(FileNotFoundError):
            self.shown.update(store.read(f"overlays/{run_id}/shown").split(b"\0"))
        self.listings: dict[bytes, Listing] = {}
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError, TypeError):
            self.listings = marshal.loads(store.read(f"overlays/{run_id}/listings"))

    def staged(self, index: bytes) -> bytes | None:
        """Returns a digest of what this index staged then, or None if it was no index of git's."""
        try:
            return staged_in(self._store.read(_copy_of(self._run_id, index)))
        except FileNotFoundError:
            return None
