"""What is recorded about a path, and how that is written in the store.

A path is bytes, relative to the workspace. The workspace itself is the empty path.
"""

import stat
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

NO_CONTENT = bytes(32)


class Entry(NamedTuple):
    mode: int  # type and permissions; 0 for a path that was left out
    size: int = 0
    digest: bytes = NO_CONTENT  # of a file's content, a link's target or a folder's listing
    mtime: int = 0  # in nanoseconds; of files and links
    uid: int = 0
    gid: int = 0
    inode: int = 0  # of a file that has several names

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)


LEFT_OUT = Entry(0)


class Edit(NamedTuple):
    path: bytes
    before: Entry | None
    after: Entry | None
    # The workspace's copy changed at a time when the run cannot have changed it.
    is_contested: bool = False

    def reversed(self) -> "Edit":
        return self._replace(before=self.after, after=self.before)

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
    """Times and owners do not count, nor does what a folder holds."""
    if one is None or other is None:
        return one is other
    return one.mode == other.mode and (stat.S_ISDIR(one.mode) or one[1:3] == other[1:3])


def joined(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def folder_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def folders_above(path: bytes) -> Iterator[bytes]:
    """Nearest first, ending with the workspace."""
    while path:
        path = folder_of(path)
        yield path


def in_order(edits: Iterable[Edit]) -> list[Edit]:
    """Each folder right before what is in it."""
    return sorted(edits, key=lambda edit: edit.path.replace(b"/", b"\0"))


ENTRY = struct.Struct("<IQ32sqIIQ")
_COUNT = struct.Struct("<Q")
_EDIT = struct.Struct("<???")


def _pack_table(rows: list[bytes], names: Iterable[bytes]) -> bytes:
    return b"".join([_COUNT.pack(len(rows)), *rows, b"\0".join(names)])


def _unpack_table(data: bytes, width: int) -> Iterator[tuple[bytes, int]]:
    """Each name, with the offset of its row."""
    end = _COUNT.size + _COUNT.unpack_from(data)[0] * width
    return zip(data[end:].split(b"\0"), range(_COUNT.size, end, width), strict=False)


def pack_listing(listing: Mapping[bytes, Entry]) -> bytes:
    names = sorted(listing)
    return _pack_table([ENTRY.pack(*listing[name]) for name in names], names)


def unpack_listing(data: bytes) -> dict[bytes, Entry]:
    return {name: _entry_at(data, at) for name, at in _unpack_table(data, ENTRY.size)}


def pack_edits(edits: list[Edit]) -> bytes:
    rows = [
        _EDIT.pack(before is not None, after is not None, is_contested)
        + ENTRY.pack(*(before or LEFT_OUT))
        + ENTRY.pack(*(after or LEFT_OUT))
        for _, before, after, is_contested in edits
    ]
    return _pack_table(rows, (edit.path for edit in edits))


def unpack_edits(data: bytes) -> list[Edit]:
    edits = []
    for path, at in _unpack_table(data, _EDIT.size + 2 * ENTRY.size):
        has_before, has_after, is_contested = _EDIT.unpack_from(data, at)
        before = _entry_at(data, at + _EDIT.size) if has_before else None
        after = _entry_at(data, at + _EDIT.size + ENTRY.size) if has_after else None
        edits.append(Edit(path, before, after, is_contested))
    return edits


def _entry_at(data: bytes, offset: int) -> Entry:
    return Entry._make(ENTRY.unpack_from(data, offset))
