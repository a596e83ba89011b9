"""What a git index stages, without the file statuses that every `git status` refreshes.

The layout is that of gitformat-index(5).
"""

import struct

from cerco.changes.blocks import digest_of
from cerco.changes.entries import Entry, is_file
from cerco.changes.objects import Objects

LARGEST_INDEX = 64 << 20

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
_STATUS, _MODE = 40, 24  # the length of an entry's status, and where its mode is
_EXTENDED = 0x40
_HASH_LENGTHS = (20, 32)  # only the repository's config says which
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")


def staged_by(entry: Entry | None, objects: Objects) -> bytes | None:
    if entry is None or not is_file(entry) or entry.size > LARGEST_INDEX:
        return None
    return staged_in(b"".join(objects.chunks(entry)))


def staged_in(data: bytes) -> bytes | None:
    """A digest of the entries. None if this is not an index that can be read."""
    for hash_length in _HASH_LENGTHS:
        try:
            return digest_of(_essence(data, hash_length))
        except (ValueError, IndexError, struct.error):
            continue
    return None


def _essence(data: bytes, hash_length: int) -> bytes:
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    kept, at = bytearray(data[: _HEADER.size]), _HEADER.size
    for _ in range(count):
        flags = at + _STATUS + hash_length
        name = flags + (4 if data[flags] & _EXTENDED else 2)
        if version == 4:
            # First, how much of the previous name to drop.
            name += next((n for n in range(4) if data[name + n] < 0x80), len(data)) + 1
        end = data.index(b"\0", name) + 1
        kept += data[at + _MODE : at + _MODE + 4] + data[at + _STATUS : end]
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
