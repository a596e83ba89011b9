"""What is recorded about a path, and how that is written in the store.

A path is bytes, relative to the workspace. The workspace itself is the empty path.
"""

from __future__ import annotations

import stat
import struct
from collections.abc import Iterable, Iterator, Mapping

from cerco.core.host.light_typing import NamedTuple

NO_CONTENT = bytes(32)


class Entry(NamedTuple):
    mode: int  # type and permissions; 0 for a path that was left out
    size: int = 0
    digest: bytes = NO_CONTENT  # of a file's content, a link's target or a folder's listing
    mtime: int = 0  # in nanoseconds; of files and links
    uid: int = 0
    gid: int = 0
    inode: int = 0  # of a file that has several names
    attributes: bytes | None = b""  # ACLs and extended attributes; format 1 does not know them

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)


LEFT_OUT = Entry(0)  # it is hidden, excluded or unreadable
# Only trees hold these: two for what the budget left out, and one for what is closed to its owner,
# which a point in the background does not open up.
REMAKEABLE = Entry(0, 0, b"\1" * 32)
TOO_LARGE = Entry(0, 0, b"\2" * 32)
CLOSED = Entry(0, 0, b"\3" * 32)


class Edit(NamedTuple):
    path: bytes
    before: Entry | None
    after: Entry | None
    # The workspace's copy changed at a time when the run cannot have changed it.
    is_contested: bool = False

    def reversed(self) -> Edit:
        return Edit(self.path, self.after, self.before, self.is_contested)

    @property
    def sides(self) -> list[Entry]:
        return [side for side in (self.before, self.after) if side]

    @property
    def makes_folder(self) -> bool:
        return is_folder(self.after) and not is_folder(self.before)

    @property
    def removes_folder(self) -> bool:
        return is_folder(self.before) and not is_folder(self.after)


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_link(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISLNK(entry.mode)


def is_file(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISREG(entry.mode)


def is_same(one: Entry | None, other: Entry | None) -> bool:
    """Compares mode, attributes and content, but not times, owners or what a folder holds."""
    if one is None or other is None:
        return one is other
    if one.attributes != other.attributes and None not in (one.attributes, other.attributes):
        return False
    return one.mode == other.mode and (stat.S_ISDIR(one.mode) or has_same_content(one, other))


def has_same_content(one: Entry, other: Entry) -> bool:
    return one.size == other.size and one.digest == other.digest


def joined(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def folder_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def basename(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def folders_above(path: bytes) -> Iterator[bytes]:
    """Nearest first, ending with the workspace."""
    while path:
        path = folder_of(path)
        yield path


def order_of(path: bytes) -> bytes:
    """A key by which each folder comes right before what is in it."""
    return path.replace(b"/", b"\0")


def in_order(edits: Iterable[Edit]) -> list[Edit]:
    return sorted(edits, key=lambda edit: order_of(edit.path))


# A table is the number of its rows, the rows, and their names. If the number has `_EXTENDED` set,
# as from format 2 on, the names have their length before them and attributes after them.
_ENTRY = struct.Struct("<IQ32sqIIQ")
_COUNT = struct.Struct("<Q")
_EXTENDED = 1 << 63
_ATTRIBUTES = struct.Struct("<Qi")  # whose they are, and their length; -1 if they are not known
_EDIT = struct.Struct("<???")


def _pack_table(rows: list[bytes], names: Iterable[bytes], entries: Iterable[Entry]) -> bytes:
    joined_names = b"\0".join(names)
    parts = [
        _COUNT.pack(len(rows) | _EXTENDED),
        *rows,
        _COUNT.pack(len(joined_names)),
        joined_names,
    ]
    for number, entry in enumerate(entries):
        if (packed := entry.attributes) != b"":
            parts += (_ATTRIBUTES.pack(number, len(packed) if packed else -1), packed or b"")
    return b"".join(parts)


def _unpack_table(
    data: bytes, width: int, entries_in_a_row: int
) -> tuple[Iterator[tuple[bytes, int]], Iterator[bytes | None]]:
    """Each name with the offset of its row, and each entry's attributes."""
    (header,) = _COUNT.unpack_from(data)
    count = header & ~_EXTENDED
    start = end = _COUNT.size + count * width
    attributes: list[bytes | None] = [None if header == count else b""] * count * entries_in_a_row
    stop = at = len(data)
    if header != count:
        start += _COUNT.size
        stop = at = start + _COUNT.unpack_from(data, end)[0]
    while at < len(data):
        number, length = _ATTRIBUTES.unpack_from(data, at)
        at += _ATTRIBUTES.size + max(length, 0)
        attributes[number] = data[at - length : at] if length > 0 else None
    names = data[start:stop].split(b"\0")
    return zip(names, range(_COUNT.size, end, width), strict=False), iter(attributes)


def pack_listing(listing: Mapping[bytes, Entry]) -> bytes:
    names = sorted(listing)
    entries = [listing[name] for name in names]
    return _pack_table([_ENTRY.pack(*entry[:-1]) for entry in entries], names, entries)


def unpack_listing(data: bytes) -> dict[bytes, Entry]:
    rows, attributes = _unpack_table(data, _ENTRY.size, 1)
    return {name: _entry_at(data, at, next(attributes)) for name, at in rows}


def pack_edits(edits: list[Edit]) -> bytes:
    rows = [
        _EDIT.pack(before is not None, after is not None, is_contested)
        + _ENTRY.pack(*(before or LEFT_OUT)[:-1])
        + _ENTRY.pack(*(after or LEFT_OUT)[:-1])
        for _, before, after, is_contested in edits
    ]
    sides = (side or LEFT_OUT for edit in edits for side in (edit.before, edit.after))
    return _pack_table(rows, (edit.path for edit in edits), sides)


def unpack_edits(data: bytes) -> list[Edit]:
    edits = []
    rows, attributes = _unpack_table(data, _EDIT.size + 2 * _ENTRY.size, 2)
    for path, at in rows:
        has_before, has_after, is_contested = _EDIT.unpack_from(data, at)
        old, new = next(attributes), next(attributes)
        before = _entry_at(data, at + _EDIT.size, old) if has_before else None
        after = _entry_at(data, at + _EDIT.size + _ENTRY.size, new) if has_after else None
        edits.append(Edit(path, before, after, is_contested))
    return edits


def _entry_at(data: bytes, offset: int, attributes: bytes | None) -> Entry:
    fields = _ENTRY.unpack_from(data, offset)
    return Entry._make((*fields, attributes if fields[0] else b""))


def name_of_tree(root: Entry) -> str:
    """Returns the text by which a record refers to a whole workspace."""
    name = _ENTRY.pack(*root[:-1]).hex()
    return name if root.attributes is None else f"{name}:{root.attributes.hex()}"


def tree_named(name: str) -> Entry:
    fields, has_attributes, attributes = name.partition(":")
    return _entry_at(
        bytes.fromhex(fields), 0, bytes.fromhex(attributes) if has_attributes else None
    )
