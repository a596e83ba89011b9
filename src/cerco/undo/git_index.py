"""What a git index stages, without the file statuses that every `git status` refreshes.

The layout is that of gitformat-index(5).
"""

import contextlib
import struct

from cerco.core.index_marks import SIGNATURE, differences
from cerco.undo.blocks import digest_of
from cerco.undo.entries import Entry, is_file
from cerco.undo.objects import Objects

LARGEST_INDEX = 64 << 20

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
_STATUS, _MODE = 40, 24  # the length of an entry's status, and where its mode is
_DEVICE = 16
_VALID, _EXTENDED = 0x80, 0x40
_HASH_LENGTHS = (20, 32)  # only the repository's config says which
_LONGEST_PATH = 4096
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")


def staged_by(entry: Entry | None, objects: Objects) -> bytes | None:
    if entry is None or not is_file(entry) or entry.size > LARGEST_INDEX:
        return None
    return staged_in(b"".join(objects.chunks(entry)))


def is_only_marked(git_folder: str, old: Entry | None, new: Entry | None, objects: Objects) -> bool:
    """Marking a split index renames its shared part, which `staged_by` takes for a change."""
    if old is None or new is None or max(old.size, new.size) > LARGEST_INDEX:
        return False
    contents = (b"".join(objects.chunks(each)) for each in (old, new))
    found = list(differences(git_folder, *contents))
    return bool(found) and all(
        earlier and later and later.is_marked and earlier.blob == later.blob
        for _, earlier, later in found
    )


def staged_in(data: bytes) -> bytes | None:
    """A digest of the entries. None if this is not an index that can be read."""
    for hash_length in _HASH_LENGTHS:
        try:
            return digest_of(_without_stat_data(data, hash_length))
        except (ValueError, IndexError, struct.error):
            continue
    return None


def paths_in(data: bytes) -> list[bytes] | None:
    """None if this is not an index that can be read."""
    for hash_length in _HASH_LENGTHS:
        paths: list[bytes] = []
        with contextlib.suppress(ValueError, IndexError, struct.error):
            _without_stat_data(data, hash_length, paths)
            return paths
    return None


def _without_stat_data(data: bytes, hash_length: int, paths: list[bytes] | None = None) -> bytes:
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    kept, at = bytearray(), _HEADER.size
    for _ in range(count):
        flags = at + _STATUS + hash_length
        name = flags + (4 if data[flags] & _EXTENDED else 2)
        shared = b""
        if version == 4:
            dropped, name = _number_at(data, name)
            shared = paths[-1][: len(paths[-1]) - dropped] if paths else b""
        end = data.index(b"\0", name) + 1
        if paths is not None:
            paths.append((shared + data[name : end - 1])[:_LONGEST_PATH])
        kept += data[at + _MODE : at + _MODE + 4]
        if int.from_bytes(data[at + _DEVICE : at + _DEVICE + 4]) == SIGNATURE:
            kept += data[at + _STATUS : flags]  # its flags are Cerco's, and come and go
            kept += bytes((data[flags] & ~(_VALID | _EXTENDED), data[flags + 1]))
            kept += data[flags + (4 if data[flags] & _EXTENDED else 2) : end]
        else:
            kept += data[at + _STATUS : end]
        at = end if version == 4 else end + (at - end) % 8
    while at < len(data) - hash_length:
        signature, length = _EXTENSION.unpack_from(data, at)
        if not signature.isalpha():
            raise ValueError
        start, at = at, at + _EXTENSION.size + length
        if signature not in _CACHES:
            kept += data[start:at]
    if at != len(data) - hash_length:
        raise ValueError
    return bytes(kept)


def _number_at(data: bytes, at: int) -> tuple[int, int]:
    """How much of the previous name to drop, and where the rest of this one starts."""
    number = -1
    for end in range(at, at + 4):
        number = (number + 1) << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return number, end + 1
    raise ValueError
