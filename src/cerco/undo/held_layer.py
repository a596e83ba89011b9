"""Showing a review the held versions, as a direct run is shown them.

Git's index may have a held version while the disk has its stand-in. If a review read the stand-in,
a reset or a rename there would take it for the file, and the applied history would lose the held
version. So a read-only layer of the overlay has those versions. A file that no command touches
stays out of the upper folder, and so is no change.
"""

import contextlib
import os
import re
import stat
from collections.abc import Mapping
from functools import partial

from cerco.core.git import index_marks
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.git.index_marks import IndexEntry
from cerco.core.held import Held, HeldChanges, install, version_of
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, read_small, replace_file
from cerco.core.host.paths import is_within, parent_of
from cerco.core.judge.inputs import DiskTree
from cerco.undo import attributes
from cerco.undo.store import CheckpointStore

_INDEX = re.compile(r"index|sharedindex\.[0-9a-f]+")


def make(store: CheckpointStore, layer: str, upper: str) -> list[str]:
    """Returns the paths, from the workspace, at which the layer has a version."""
    workspace, shown = store.workspace, list[str]()
    files_by_index: dict[str, dict[bytes, str]] = {}
    for held in HeldChanges(store.state_folder, workspace).all():
        indexes = list(index_marks.indexes_of(held.path, Disk()))
        # Git data outside the workspace is read-only in a review, and so comes to no harm.
        is_inside = all(is_within(path, workspace) for path in (held.path, *dict(indexes[:1])))
        if is_inside and _is_to_be_shown(held) and (version := version_of(held)):
            path = held.path.removeprefix(f"{workspace}/")
            install(f"{layer}/{path}", version)
            shown.append(path)
            for git_folder, name in indexes[:1]:
                files_by_index.setdefault(git_folder, {})[name] = f"{layer}/{path}"
    for git_folder, files in files_by_index.items():
        inner = git_folder.removeprefix(workspace)
        for added in _copy_index(git_folder, layer + inner, files):
            # The index that is applied will name this, so it must be one of the review's changes.
            os.makedirs(upper + inner, exist_ok=True)
            os.rename(f"{layer}{inner}/{added}", f"{upper}{inner}/{added}")
    for each in (layer, upper):
        _copy_attributes_of_folders(workspace, each)
    return shown


def _is_to_be_shown(held: Held) -> bool:
    """Tells whether its stand-in is unchanged. A blank that no index lists is off the disk."""
    if not held.is_shown or not os.path.isdir(parent_of(held.path)):
        return False
    present = DiskTree().version(held.path)
    return os.fsdecode(present.content) == held.left if present else held.left is None


def _copy_index(git_folder: str, copy: str, files: Mapping[bytes, str]) -> set[str]:
    """Copies the index without its marks, by which git would take held versions for modified.

    Returns the names of the files that this has added, as it does to a split index.
    """

    def describe(file: str | None, entry: IndexEntry) -> None:
        if entry.is_marked and not entry.is_skipped:
            entry.compare_again()
            if file:
                entry.refresh(os.lstat(file))

    names = {each for each in Disk().names(git_folder) if _INDEX.fullmatch(each)}
    os.makedirs(copy, exist_ok=True)
    for name in names:
        # A sandbox can have left anything under that name, which git then refuses too.
        with contextlib.suppress(OSError), open_folder(git_folder) as folder:
            status = os.lstat(name, dir_fd=folder)
            content = read_small(name, LARGEST_INDEX, dir_fd=folder)
            replace_file(f"{copy}/{name}", content, mode=stat.S_IMODE(status.st_mode))
            os.utime(f"{copy}/{name}", ns=(status.st_atime_ns, status.st_mtime_ns))
    changes = {name: partial(describe, files.get(name)) for name in (*files, b"")}
    index_marks.edit_next(copy, changes.get, "index")
    return set(filter(_INDEX.fullmatch, os.listdir(copy))) - names


def _copy_attributes_of_folders(workspace: str, top: str) -> None:
    for above, folders, _ in os.walk(top, topdown=False):
        for copy in (f"{above}/{name}" for name in folders):
            if not os.path.islink(copy):
                attributes.make_like(workspace + copy.removeprefix(top), copy)
