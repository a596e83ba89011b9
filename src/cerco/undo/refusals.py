"""What an apply does with the versions that the judge refuses: the same as a direct run.

Each is held for the person. If git brought it, the index and the history that are being applied
have it too, so the file gets a stand-in, as in `core.linux.guard.holding`. A stand-in is one of the
apply's edits, so that it comes and goes with the rest. This only plans; `holding` acts.
"""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from cerco.core.git.index import LARGEST_INDEX
from cerco.core.git.index_marks import indexes_of
from cerco.core.held import HeldChanges, version_of
from cerco.core.host.paths import is_within
from cerco.core.judge import git_history
from cerco.core.judge.inventory import Item
from cerco.core.judge.verdict import Version, verdict
from cerco.undo.blocks import BLOCK
from cerco.undo.edited_tree import EditedTree
from cerco.undo.entries import Edit, Entry, folders_above
from cerco.undo.git_index import paths_in
from cerco.undo.protected import EditJudge, HeldBack
from cerco.undo.store import CheckpointStore

if TYPE_CHECKING or sys.platform == "linux":  # no other system has reviews
    from cerco.core.linux.guard.histories import is_in_work_tree
    from cerco.core.linux.guard.holding import Holder


class Hold(NamedTuple):
    """A refused version that is to be held for the person."""

    path: bytes
    item: Item
    version: Version
    reason: str
    left: Version | None  # what the workspace has in its place
    is_from_git: bool
    is_new: bool  # the workspace had no such file, so `left` is Cerco's own


class Replacement(NamedTuple):
    """A version in a work tree that an edit replaces or removes, and git may bring back."""

    path: bytes
    item: Item
    old: Version | None
    new: Version | None


class Refusals:
    def __init__(self, store: CheckpointStore, edit_judge: EditJudge) -> None:
        self._store, self._edit_judge = store, edit_judge
        self.holds: list[Hold] = []
        self.stand_ins: dict[bytes, Version] = {}

    def plan(self, held: HeldBack, is_edited: Callable[[bytes], bool]) -> None:
        """Corrects `held` in place. `is_edited` tells whether the person has changed a path."""
        if sys.platform != "linux":
            return
        store, edit_judge = self._store, self._edit_judge
        holder = Holder(store.state_folder, store.workspace, "")
        tree, whole = edit_judge.after(held), edit_judge.after_whole()
        refused = dict(edit_judge.refused)
        for path in self._edited_stand_ins(holder.changes, tree):
            held[path] = None
            refused.pop(path, None)
        for path, (item, version, found) in refused.items():
            if version.kind == "other":
                continue  # it could be neither shown nor let in
            before, milder = edit_judge.before.version(item.path), held[path]
            left = before if milder is None else Version("file", milder)
            # The part of the review that has git's data may be applied later.
            is_from_git = any(_is_from_git(item, version, each) for each in (tree, whole))
            if is_from_git:
                # A mark would hide the person's edit from git, so that is never the stand-in.
                is_usable = found.instead and found.instead.kind != "other" and not is_edited(path)
                stand_in = holder.stand_in(item, version, found.instead if is_usable else None)
                if stand_in != before and self._make_way(path, item, stand_in, held):
                    self.stand_ins[path] = left = stand_in
            is_new = before is None and path in self.stand_ins
            self.holds.append(Hold(path, item, version, found.reason, left, is_from_git, is_new))

    def plan_for_undo(self) -> None:
        """What an undo may not bring back is held, since it may well be the person's."""
        for path, (item, version, found) in self._edit_judge.refused.items():
            if sys.platform == "linux" and version.kind != "other":
                left = self._edit_judge.before.version(item.path)
                self.holds.append(Hold(path, item, version, found.reason, left, False, False))

    def with_stand_in(self, edit: Edit) -> Edit:
        version = self.stand_ins.get(edit.path)
        if version is None or edit.after is None:
            return edit
        mode = stat.S_IFLNK | 0o777 if version.kind == "link" else stat.S_IFREG | version.mode
        digest, like = self._store.objects.put(version.content), edit.after
        entry = Entry(mode, len(version.content), digest, like.mtime, like.uid, like.gid)
        return edit._replace(after=entry)

    def replacements(self) -> list[Replacement]:
        if sys.platform != "linux":
            return []
        edit_judge, found = self._edit_judge, []
        after = edit_judge.after({})
        for path, item in edit_judge.edited_items.items():
            if is_in_work_tree(item) and not self._is_inert_include(item):
                new = self.stand_ins.get(path) or after.version(item.path)
                found.append(Replacement(path, item, edit_judge.before.version(item.path), new))
        return found

    def _is_inert_include(self, item: Item) -> bool:
        """What passes as settings would do so again, and must not in another role."""
        tree = self._edit_judge.before
        if item.role != "include" or (old := tree.version(item.path)) is None:
            return False
        return not verdict(item, None, old, tree, self._edit_judge.records).reason

    def _make_way(self, path: bytes, item: Item, stand_in: Version, held: HeldBack) -> bool:
        """A new folder of hooks is left out with its hooks, unless their stand-ins need it."""
        unmade = [folder for folder in folders_above(path) if folder in held]
        workspace = self._store.workspace
        if len(stand_in.content) >= BLOCK or not all(
            is_within(f"{workspace}/{os.fsdecode(folder)}", item.grant) for folder in unmade
        ):
            return False
        for each in (path, *unmade):
            del held[each]
        return True

    def _edited_stand_ins(self, changes: HeldChanges, tree: EditedTree) -> list[bytes]:
        """Finds stand-ins that were edited, and not by git. A commit would revert what is held."""
        edit_judge, found = self._edit_judge, []
        by_path = {held.path: held for held in changes.all()}
        after = edit_judge.after({})
        for path, item in edit_judge.edited_items.items():
            if (held := by_path.get(item.path)) is None or edit_judge.is_lifted(item):
                continue
            old, new = edit_judge.before.version(item.path), after.version(item.path)
            if old and new and os.fsdecode(old.content) == held.left:
                version = version_of(held)
                is_stand_in = version and _is_staged(item.path, version, tree)
                if is_stand_in and not _is_from_git(item, new, tree):
                    found.append(path)
        return found


def _is_from_git(item: Item, version: Version, tree: EditedTree) -> bool:
    """Tells whether git has this version. One that the review packed shows only in the index."""
    if sys.platform != "linux" or not (item.data and is_in_work_tree(item)):
        return False
    if not any(name in (paths_in(index) or ()) for index, name in _indexes(item.path, tree)):
        return False  # git would list the stand-in as a new file
    names = (blob.hex() for blob in git_history.blob_names(version))
    return (
        any(tree.kind(f"{item.data}/objects/{name[:2]}/{name[2:]}") == "file" for name in names)
        or git_history.is_stored(item.data, version)
        or _is_staged(item.path, version, tree)
    )


def _is_staged(path: str, version: Version, tree: EditedTree) -> bool:
    blobs = git_history.blob_names(version)
    return any(blob in index for index, _ in _indexes(path, tree) for blob in blobs)


def _indexes(path: str, tree: EditedTree) -> Iterator[tuple[bytes, bytes]]:
    """Each index that may list it, or shared part of one, with the name that it has there."""
    for folder, name in indexes_of(path, tree.disk):
        for file in tree.names(folder):
            is_index = file == "index" or file.startswith("sharedindex.")
            if is_index and (index := tree.version(f"{folder}/{file}", LARGEST_INDEX)):
                yield index.content, name
