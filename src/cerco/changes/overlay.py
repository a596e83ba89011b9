"""The edits that an overlay's upper folder stands for.

There, a character device 0:0 (a whiteout) is a deleted name, and an opaque folder replaces the
workspace's instead of adding to it. With `userxattr` the kernel writes neither redirects nor
files without their data, so every other entry is complete.
"""

from collections.abc import Mapping

from cerco.changes import system
from cerco.changes.boundary import Boundary
from cerco.changes.entries import (
    LEFT_OUT,
    Edit,
    folder_of,
    folders_above,
    in_order,
    is_folder,
    is_same,
    joined,
)
from cerco.changes.progress import Progress
from cerco.changes.reader import Reader, is_whiteout, last_edited
from cerco.changes.store import Store

_RETRIES = 100


def read_overlay(
    store: Store, upper: str, boundary: Boundary, started: int, applied: Mapping[bytes, Edit]
) -> list[Edit]:
    """`applied` is what was put into the workspace while the overlay was still mounted."""
    installed: dict[bytes, list[bytes]] = {}
    for path in filter(None, applied):
        installed.setdefault(folder_of(path), []).append(path.rpartition(b"/")[2])
    disturbed = {folder for path in applied for folder in folders_above(path)}
    edits, retries = [], _RETRIES
    with (
        Progress("reading the changes") as progress,
        store.cursor() as below,
        store.cursor(upper) as above,
    ):
        old, new = (
            Reader(cursor, store.objects, lambda size: progress.advance(0, size))
            for cursor in (below, above)
        )
        pending = [(b"", False)]
        while pending:
            path, hides_lower = pending.pop()
            progress.advance()
            if boundary.is_hidden(path):
                continue
            after, status = new.observe(path)
            if status and is_whiteout(status):
                after = None
            before, status = old.observe(path)
            if LEFT_OUT in (before, after):
                continue
            # The kernel leaves no whiteout for a name that it never saw in the workspace.
            names = set(installed.get(path, ()))
            try:
                if is_folder(after):
                    names.update(above.names(path))
                hides_lower = (
                    hides_lower or not is_folder(after) or system.is_opaque(above.go(path))
                )
                if hides_lower and is_folder(before):
                    names.update(below.names(path))
            except PermissionError:
                # A command closed the folder just now. Entering it anew opens it up.
                if (retries := retries - 1) < 0:
                    raise
                above.close()
                below.close()
                pending.append((path, hides_lower))
                continue
            if not is_same(before, after):
                is_ours = path in applied and is_same(before, applied[path].after)
                is_ours = is_ours or (is_folder(before) and path in disturbed)
                is_contested = not is_ours and status is not None and last_edited(status) > started
                edits.append(Edit(path, before, after, is_contested))
            pending += [(joined(path, name), hides_lower) for name in sorted(names, reverse=True)]
    return in_order(edits)
