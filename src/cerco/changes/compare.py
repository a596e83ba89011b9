"""The edits between two recorded trees."""

from cerco.changes.entries import LEFT_OUT, Edit, Entry, in_order, is_folder, is_same, joined
from cerco.changes.objects import Objects


def compare(objects: Objects, old: Entry, new: Entry) -> list[Edit]:
    """What the old tree left out has no edit. What only the new one did counts as deleted."""
    edits, pending = [], [Edit(b"", old, new)]
    while pending:
        path, before, after, _ = pending.pop()
        if before == LEFT_OUT:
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
    return in_order(edits)


def _listing(objects: Objects, entry: Entry | None) -> dict[bytes, Entry]:
    return objects.listing(entry) if entry and is_folder(entry) else {}
