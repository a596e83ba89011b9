"""An index of where each object lies in the packs.

A dictionary would take 200 bytes for an object, and time to build that a run which looks up three
objects cannot spare. So the packs' own indexes are searched as they are, and only when there are
many lookups are their rows sorted into buckets.
"""

import struct
from collections.abc import Iterable

ROW = struct.Struct("<32sQQ")  # in a pack's index: a digest, an offset and a length

_BUCKETED = struct.Struct("<32sQQI")  # the same, and the pack's number
_NUMBER = struct.Struct("<I")
_MOST_PLAIN_SEARCHES = 50

Place = tuple[str, int, int]  # a pack's name, an offset and a length


class PackIndex:
    def __init__(self, indexes: Iterable[tuple[str, bytes]]) -> None:
        """`indexes` has each pack's name, with its rows."""
        self._unsorted = dict(indexes)
        self._packs: list[str] = []
        self._buckets: dict[int, bytearray] = {}
        self._searches = 0

    def add(self, digest: bytes, place: Place) -> None:
        self._add_row(place[0], ROW.pack(digest, *place[1:]))

    def get(self, digest: bytes) -> Place | None:
        self._searches += 1
        if self._searches > _MOST_PLAIN_SEARCHES:
            self._sort()
        bucket = self._buckets.get(_bucket_of(digest), b"")
        if (at := _find(bucket, digest, _BUCKETED.size)) >= 0:
            _, offset, length, number = _BUCKETED.unpack_from(bucket, at)
            return self._packs[number], offset, length
        for pack, rows in self._unsorted.items():
            if (at := _find(rows, digest, ROW.size)) >= 0:
                _, offset, length = ROW.unpack_from(rows, at)
                return pack, offset, length
        return None

    def _sort(self) -> None:
        while self._unsorted:
            pack, rows = self._unsorted.popitem()
            for at in range(0, len(rows), ROW.size):
                self._add_row(pack, rows[at : at + ROW.size])

    def _add_row(self, pack: str, row: bytes) -> None:
        if not self._packs or self._packs[-1] != pack:
            self._packs.append(pack)
        bucket = self._buckets.setdefault(_bucket_of(row), bytearray())
        bucket += row + _NUMBER.pack(len(self._packs) - 1)


def _bucket_of(digest: bytes) -> int:
    return digest[0] << 4 | digest[1] >> 4


def _find(rows: bytes | bytearray, digest: bytes, width: int) -> int:
    at = rows.rfind(digest)
    while at > 0 and at % width:
        at = rows.rfind(digest, 0, at + len(digest) - 1)
    return at
