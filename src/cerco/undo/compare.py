"""The edits between two recorded trees."""

from collections.abc import Iterator
from typing import NamedTuple

from cerco.undo.edits import Edits
from cerco.undo.entries import (
    LEFT_OUT,
    TOO_LARGE,
    Edit,
    Entry,
    has_same_content,
    is_folder,
    is_same,
    joined,
)
from cerco.undo.objects import Objects
from cerco.undo.runs import RunRecord
from cerco.undo.scan_cache import TICK


class TreeDifference(NamedTuple):
    edits: Edits
    gone: dict[bytes, Entry]  # what the old tree left out, and the new one lacks
    unrecorded: list[bytes]  # what is new, and too large


def compare(objects: Objects, old: Entry, new: Entry, run: RunRecord) -> TreeDifference:
    """What the old tree left out has no edit. What only the new one did counts as deleted."""
    gone: dict[bytes, Entry] = {}
    unrecorded: list[bytes] = []

    def walk() -> Iterator[Edit]:
        pending = [Edit(b"", old, new)]
        while pending:
            path, before, after, _ = pending.pop()
            if before and not before.mode:
                if after is None:
                    gone[path] = before
                continue
            if after == TOO_LARGE:
                unrecorded.append(path)
            after = after if after and after.mode else None
            if not is_same(before, after):
                yield Edit(path, before, after)
            if before and after and before.mode == after.mode and has_same_content(before, after):
                continue
            was, now = _listing(objects, before), _listing(objects, after)
            pending += [
                Edit(joined(path, name), was.get(name), now.get(name))
                for name in sorted(was.keys() | now.keys(), reverse=True)
                if was.get(name) != now.get(name)
            ]

    edits = Edits(walk())
    # A hidden or excluded path may have been copied. Copies of a large one would be left out too.
    has_vanished = LEFT_OUT in gone.values()
    if has_vanished or TOO_LARGE in gone.values() or run.boundary["exclude"]:
        edits = _contest_possible_copies(edits, run.started - TICK, has_vanished)
    return TreeDifference(edits, gone, unrecorded)


def _contest_possible_copies(edits: Edits, started: int, has_vanished: bool) -> Edits:
    """Content that the checkpoint lacks may be all that is left of something that it left out."""

    def is_suspect(before: Entry | None, after: Entry | None) -> bool:
        if after is None or not after.size:
            return False
        is_added = before is None or not before.has_content
        # A file keeps its time when it is moved, as out of an excluded folder that stays.
        return after.mtime < started or (has_vanished and is_added)

    unknown = {e.after.digest for e in edits if e.after and is_suspect(e.before, e.after)}
    if not unknown:
        return edits
    unknown.difference_update(edit.before.digest for edit in edits if edit.before)
    return Edits(
        Edit(path, before, after, is_suspect(before, after))
        if after and after.digest in unknown
        else Edit(path, before, after)
        for path, before, after, _ in edits
    )


def _listing(objects: Objects, entry: Entry | None) -> dict[bytes, Entry]:
    return objects.listing(entry) if entry and is_folder(entry) else {}
