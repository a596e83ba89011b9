"""The edits that an overlay's upper folder stands for.

There, a character device 0:0 (a whiteout) is a deleted name, and an opaque folder replaces the
workspace's instead of adding to it. With `userxattr` the kernel writes neither redirects nor
files without their data, so every other entry is complete.
"""

import contextlib
from collections.abc import Iterable, Mapping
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


class _Above(NamedTuple):
    """What holds for the folder that a path is in."""

    hides_lower: bool = False
    is_written: bool = False  # in the workspace, since the run began
    has_moved: bool = False  # it may have, which changes no time of what it holds


def read_overlay(
    store: CheckpointStore,
    run: RunRecord,
    boundary: Boundary,
    applied: Mapping[bytes, Edit],
    *,
    stores: bool,
) -> list[Edit]:
    """`applied` is what was put into the workspace while the overlay was still mounted.

    Unless it `stores` the contents, it only notes where they are.
    """
    upper = upper_of(store, run)
    installed: dict[bytes, list[bytes]] = {}
    for path in filter(None, applied):
        installed.setdefault(folder_of(path), []).append(path.rpartition(b"/")[2])
    disturbed = {folder for path in applied for folder in folders_above(path)}
    edits, retries, review_start = [], _RETRIES, ReviewStart(store, run.id)
    with (
        ProgressBar("reading the changes") as progress,
        store.cursor() as below,
        store.cursor(upper) as above,
    ):
        old, new = (
            Reader(
                cursor, store.objects if stores else None, lambda size: progress.advance(0, size)
            )
            for cursor in (below, above)
        )
        pending = [(b"", _Above())]
        while pending:
            path, outer = pending.pop()
            progress.advance()
            if boundary.is_hidden(path):
                continue
            after, status = new.observe(path)
            if status and is_whiteout(status):
                after = None
            before, status = old.observe(path)
            if LEFT_OUT in (before, after):
                continue
            if not stores:
                _note_place(store, below, store.workspace, path, before)
                _note_place(store, above, upper, path, after)
            # The kernel leaves no whiteout for a name that it never saw in the workspace.
            names = set(installed.get(path, ()))
            try:
                if is_folder(after):
                    names.update(above.names(path))
                hides_lower = (
                    outer.hides_lower or not is_folder(after) or system.is_opaque(above.go(path))
                )
                if hides_lower and is_folder(before):
                    names.update(below.names(path))
            except PermissionError:
                # A command closed the folder just now. Entering it anew opens it up.
                if (retries := retries - 1) < 0:
                    raise
                above.close()
                below.close()
                pending.append((path, outer))
                continue
            is_ours = path in applied and _is_as_applied(store, before, applied[path])
            is_written = status is not None and last_edited(status) > run.started
            listing, name = review_start.listings.get(folder_of(path)), path.rpartition(b"/")[2]
            if status is None:
                has_moved = outer.has_moved
                if listing is not None:
                    is_foreign = name in listing
                else:
                    is_near = outer.is_written or outer.has_moved
                    is_foreign = is_near and _was_copied_up(above, path, after)
                is_written = is_foreign
            else:
                is_foreign = outer.has_moved or is_written
                if listing is not None:
                    has_moved = listing.get(name) != status.st_ino
                else:
                    has_moved = outer.is_written and path not in disturbed
                has_moved = outer.has_moved or bool(
                    path and is_written and has_moved and not is_ours
                )
                if is_folder(before) and path in disturbed:
                    is_foreign = has_moved
            is_contested, is_needless = is_foreign and not is_ours, is_same(before, after)
            # For the review, going back from a held version to its stand-in is a change.
            is_needless = is_needless and not (after and path in review_start.shown)
            if is_contested and name == b"index" and (staged := review_start.staged(path)):
                is_contested = staged != staged_by(before, store.objects)
                is_needless = is_needless or staged == staged_by(after, store.objects)
            if not is_needless:
                edits.append(Edit(path, before, after, is_contested))
            inner = _Above(hides_lower, is_written, has_moved)
            pending += [(joined(path, each), inner) for each in sorted(names, reverse=True)]
    return in_order(edits)


def _is_as_applied(store: CheckpointStore, entry: Entry | None, applied: Edit) -> bool:
    """An index is refreshed and marked once it is in place."""
    if is_same(entry, applied.after):
        return True
    staged = applied.path.endswith(b"/index") and staged_by(entry, store.objects)
    return bool(staged) and staged == staged_by(applied.after, store.objects)


def _note_place(
    store: CheckpointStore, cursor: TreeCursor, root: str, path: bytes, entry: Entry | None
) -> None:
    folder, _, name = path.rpartition(b"/")

    def opener() -> int:
        with store.cursor(root) as own:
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
        with Descriptor(upper.open_file(path.rpartition(b"/")[2])) as fd:
            return system.has_origin(fd)
    except OSError:
        return True
