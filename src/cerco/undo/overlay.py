"""The edits that an overlay's upper folder stands for.

There, a character device 0:0 (a whiteout) is a deleted name, and an opaque folder replaces the
workspace's instead of adding to it. With `userxattr` the kernel writes neither redirects nor
files without their data, so every other entry is complete.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.files import Descriptor
from cerco.undo import system
from cerco.undo.boundary import Boundary
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import (
    LEFT_OUT,
    Edit,
    Entry,
    basename,
    folder_of,
    folders_above,
    in_order,
    is_file,
    is_folder,
    is_same,
    joined,
)
from cerco.undo.git_index import staged_by
from cerco.undo.progress import ProgressBar
from cerco.undo.reader import Reader, is_whiteout, last_edited
from cerco.undo.review_start import ReviewStart, upper_of
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

_RETRIES = 100


class _Activity(NamedTuple):
    """What has happened to a path in the workspace itself since the review began."""

    is_foreign: bool = False  # something other than the review has changed it
    is_written: bool = False
    has_moved: bool = False  # it may have, which changes no time of what it holds


def read_overlay(store: CheckpointStore, run: RunRecord, *, stores: bool) -> list[Edit]:
    """Unless it `stores` the contents, it only notes where they are."""
    with (
        ProgressBar("reading the changes") as progress,
        store.cursor() as lower,
        store.cursor(upper_of(store, run)) as upper,
    ):
        return in_order(_OverlayWalk(store, run, lower, upper).edits(progress, stores=stores))


class _OverlayWalk:
    """Walks the upper folder and the workspace, which is the lower folder, side by side."""

    def __init__(
        self, store: CheckpointStore, run: RunRecord, lower: TreeCursor, upper: TreeCursor
    ) -> None:
        self._store, self._run, self._lower, self._upper = store, run, lower, upper
        self._boundary = Boundary(store.workspace, run.boundary)
        self._start = ReviewStart(store, run.id)
        # These were put into the workspace while the overlay was still mounted.
        self._applied = {edit.path: edit for edit in store.objects.edits(run.applied)}
        self._above_applied = {folder for path in self._applied for folder in folders_above(path)}
        self._applied_names: dict[bytes, list[bytes]] = {}
        for path in filter(None, self._applied):
            self._applied_names.setdefault(folder_of(path), []).append(basename(path))

    def edits(self, progress: ProgressBar, *, stores: bool) -> Iterator[Edit]:
        objects = self._store.objects if stores else None
        old = Reader(self._lower, objects, progress.add_bytes)
        new = Reader(self._upper, objects, progress.add_bytes)
        retries = _RETRIES
        # With each path goes what holds for its folder: whether that hides the lower one, and what
        # has happened to it.
        pending = [(b"", False, _Activity())]
        while pending:
            path, is_covered, outer = pending.pop()
            progress.advance()
            if self._boundary.is_hidden(path):
                continue
            after, status = new.observe(path)
            if status and is_whiteout(status):
                after = None
            before, status = old.observe(path)
            if LEFT_OUT in (before, after):
                continue
            if not stores:
                _note_place(self._store, self._lower, path, before)
                _note_place(self._store, self._upper, path, after)
            edit = Edit(path, before, after)
            try:
                names, hides_lower = self._names_within(edit, is_covered)
            except PermissionError:
                # A command closed the folder just now. Entering it anew opens it up.
                if not retries:
                    raise
                retries -= 1
                self._upper.close()
                self._lower.close()
                pending.append((path, is_covered, outer))
                continue
            is_ours = path in self._applied and _is_as_applied(
                self._store, before, self._applied[path]
            )
            if status is None:
                activity = self._activity_at_absent(edit, outer)
            else:
                activity = self._activity_at_present(edit, status, outer, is_ours)
            if needed := self._if_needed(edit, is_contested=activity.is_foreign and not is_ours):
                yield needed
            pending += [(joined(path, name), hides_lower, activity) for name in reversed(names)]

    def _names_within(self, edit: Edit, is_covered: bool) -> tuple[list[bytes], bool]:
        """Returns the names that may have changed, and whether the lower folder is hidden."""
        path, before, after, _ = edit
        # The kernel leaves no whiteout for a name that it never saw in the workspace.
        names = set(self._applied_names.get(path, ()))
        if is_folder(after):
            names.update(self._upper.names(path))
        hides_lower = is_covered or not is_folder(after) or system.is_opaque(self._upper.go(path))
        if hides_lower and is_folder(before):
            names.update(self._lower.names(path))
        return sorted(names), hides_lower

    def _activity_at_absent(self, edit: Edit, outer: _Activity) -> _Activity:
        """The workspace lacks this path, either all along or because it has been removed."""
        if (listing := self._start.listings.get(folder_of(edit.path))) is not None:
            is_removed = basename(edit.path) in listing
        else:
            is_possible = outer.is_written or outer.has_moved
            is_removed = is_possible and _was_copied_up(self._upper, edit.path, edit.after)
        return _Activity(is_foreign=is_removed, is_written=is_removed, has_moved=outer.has_moved)

    def _activity_at_present(
        self, edit: Edit, status: os.stat_result, outer: _Activity, is_ours: bool
    ) -> _Activity:
        path = edit.path
        is_written = last_edited(status) > self._run.started
        if (listing := self._start.listings.get(folder_of(path))) is not None:
            may_be_another = listing.get(basename(path)) != status.st_ino
        else:
            may_be_another = outer.is_written and path not in self._above_applied
        has_moved = outer.has_moved or bool(path and is_written and may_be_another and not is_ours)
        if is_folder(edit.before) and path in self._above_applied:
            return _Activity(has_moved, is_written, has_moved)  # an apply has written in it
        return _Activity(outer.has_moved or is_written, is_written, has_moved)

    def _if_needed(self, edit: Edit, *, is_contested: bool) -> Edit | None:
        """Returns the edit as it is to be recorded, or None if it changes nothing."""
        path, before, after, _ = edit
        # For the review, going back from a held version to its stand-in is a change.
        is_needless = is_same(before, after) and not (after and path in self._start.shown)
        if is_contested and basename(path) == b"index" and (staged := self._start.staged(path)):
            is_contested = staged != staged_by(before, self._store.objects)
            is_needless = is_needless or staged == staged_by(after, self._store.objects)
        return None if is_needless else Edit(path, before, after, is_contested)


def _is_as_applied(store: CheckpointStore, entry: Entry | None, applied: Edit) -> bool:
    """An index is refreshed and marked once it is in place."""
    if is_same(entry, applied.after):
        return True
    staged = applied.path.endswith(b"/index") and staged_by(entry, store.objects)
    return bool(staged) and staged == staged_by(applied.after, store.objects)


def _note_place(
    store: CheckpointStore, cursor: TreeCursor, path: bytes, entry: Entry | None
) -> None:
    folder, _, name = path.rpartition(b"/")

    def opener() -> int:
        with store.cursor(cursor.root) as own:
            own.go(folder)
            return own.open_file(name)

    if entry and is_file(entry):
        store.objects.elsewhere[entry.digest] = opener
    elif entry and entry.has_content:
        store.objects.elsewhere[entry.digest] = fs.readlink(name, dir_fd=cursor.go(folder))


def take_out(store: CheckpointStore, run: RunRecord, edits: Iterable[Edit]) -> None:
    """Delete these files from the upper folder of a review that has ended, to free their space."""
    with store.cursor(upper_of(store, run)) as upper:
        for edit in edits:
            folder, _, name = edit.path.rpartition(b"/")
            with contextlib.suppress(FileNotFoundError):
                fs.unlink(name, dir_fd=upper.go(folder, writing=True))


def _was_copied_up(upper: TreeCursor, path: bytes, entry: Entry | None) -> bool:
    """Whether it began as something in the workspace, if perhaps under another name."""
    try:
        if is_folder(entry):
            return system.has_origin(upper.go(path))
        if not is_file(entry):
            return False
        upper.go(folder_of(path))
        with Descriptor(upper.open_file(basename(path))) as fd:
            return system.has_origin(fd)
    except OSError:
        return True
