"""The edits between two recorded trees."""

from cerco.changes.entries import LEFT_OUT, Edit, Entry, in_order, is_folder, is_same, joined
from cerco.changes.objects import Objects


def compare(objects: Objects, old: Entry, new: Entry) -> list[Edit]:
    """Nothing is known of a path that either tree left out, so it has no edit."""
    edits, pending = [], [Edit(b"", old, new)]
    while pending:
        path, before, after, _ = edit = pending.pop()
        if LEFT_OUT in (before, after):
            continue
        if not is_same(before, after):
            edits.append(edit)
        if before and after and before[:3] == after[:3]:
            continue
        was, now = _listing(objects, before), _listing(objects, after)
        pending += [
            Edit(joined(path, name), was.get(name), now.get(name))
            for name in was.keys() | now.keys()
            if was.get(name) != now.get(name)
        ]
    return in_order(edits)


def _listing(objects: Objects, entry: Entry | None) -> dict[bytes, Entry]:
    return objects.listing(entry) if entry and is_folder(entry) else {}
