"""The edits between two recorded trees."""

from cerco.changes.entries import LEFT_OUT, Edit, Entry, in_order, is_folder, is_same, joined
from cerco.changes.objects import Objects
from cerco.changes.runs import Run

# File times come from a clock that lags by up to this, in nanoseconds.
_TICK = 20_000_000


def compare(objects: Objects, old: Entry, new: Entry, run: Run) -> list[Edit]:
    """What the old tree left out has no edit. What only the new one did counts as deleted."""
    edits, pending, has_vanished = [], [Edit(b"", old, new)], False
    while pending:
        path, before, after, _ = pending.pop()
        if before == LEFT_OUT:
            has_vanished = has_vanished or after is None
            continue
        after = None if after == LEFT_OUT else after
        if not is_same(before, after):
            edits.append(Edit(path, before, after))
        if before and after and before[:3] == after[:3]:
            continue
        was, now = _listing(objects, before), _listing(objects, after)
        pending += [
            Edit(joined(path, name), was.get(name), now.get(name))
            for name in was.keys() | now.keys()
            if was.get(name) != now.get(name)
        ]
    if has_vanished or run.boundary["exclude"]:
        edits = _contest_possible_copies(edits, run.started - _TICK, has_vanished)
    return in_order(edits)


def _contest_possible_copies(edits: list[Edit], started: int, has_vanished: bool) -> list[Edit]:
    """Content that the checkpoint lacks may be all that is left of something that it left out."""
    known = {edit.before.digest for edit in edits if edit.before}

    def may_be_a_copy(before: Entry | None, after: Entry | None) -> bool:
        if after is None or not after.size or after.digest in known:
            return False
        is_added = before is None or not before.has_content
        # A file keeps its time when it is moved, as out of an excluded folder that stays.
        return after.mtime < started or (has_vanished and is_added)

    return [edit._replace(is_contested=may_be_a_copy(edit.before, edit.after)) for edit in edits]


def _listing(objects: Objects, entry: Entry | None) -> dict[bytes, Entry]:
    return objects.listing(entry) if entry and is_folder(entry) else {}
