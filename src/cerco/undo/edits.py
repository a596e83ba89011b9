"""A list of edits that takes little memory, however long it is.

As Python objects an edit takes about 400 bytes, and an undo needs several lists of them at once.
So a list is held in compressed chunks, of which only the last two that were used are unpacked.
"""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import overload

from cerco.undo.entries import Edit, order_of, pack_edits, unpack_edits

# Part of the store's format: the start of a list, and how many edits a full chunk has.
_SIGNATURE = b"CHUNKED\xff"
_CHUNK = 512
# How many edits a chunk has, and the lengths of its first path and of its data, which follow.
_HEADER = struct.Struct("<III")


class Edits(Sequence[Edit]):
    """A sequence of edits, which must be given in the order of `entries.in_order`."""

    def __init__(self, edits: Iterable[Edit] = ()) -> None:
        self._chunks: list[bytes] = []
        self._firsts: list[bytes] = []  # the `order_of` each chunk's first path
        self._length = 0
        self._unpacked: dict[int, list[Edit]] = {}
        rest = iter(edits)
        while chunk := list(islice(rest, _CHUNK)):
            self._unpacked = {len(self._chunks): chunk}
            self._chunks.append(zlib.compress(pack_edits(chunk), 1))
            self._firsts.append(order_of(chunk[0].path))
            self._length += len(chunk)

    @classmethod
    def of(cls, edits: Iterable[Edit]) -> "Edits":
        return edits if isinstance(edits, Edits) else cls(edits)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Edits":
        if not data.startswith(_SIGNATURE):
            return cls(unpack_edits(data))  # format 1 has one plain table
        edits, at = cls(), len(_SIGNATURE)
        while at < len(data):
            count, first_length, data_length = _HEADER.unpack_from(data, at)
            split = at + _HEADER.size + first_length
            edits._firsts.append(data[at + _HEADER.size : split])
            at = split + data_length
            edits._chunks.append(data[split:at])
            edits._length += count
        return edits

    def as_bytes(self) -> bytes:
        parts = [_SIGNATURE]
        for number, (first, chunk) in enumerate(zip(self._firsts, self._chunks, strict=True)):
            count = min(_CHUNK, self._length - number * _CHUNK)
            parts += (_HEADER.pack(count, len(first), len(chunk)), first, chunk)
        return b"".join(parts)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Edit]:
        for number in range(len(self._chunks)):
            yield from self._chunk(number)

    def __reversed__(self) -> Iterator[Edit]:
        for number in reversed(range(len(self._chunks))):
            yield from reversed(self._chunk(number))

    @overload
    def __getitem__(self, index: int) -> Edit: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Edit]: ...
    def __getitem__(self, index: int | slice) -> Edit | Sequence[Edit]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._length)[index]]
        number, offset = divmod(range(self._length)[index], _CHUNK)
        return self._chunk(number)[offset]

    def at(self, path: bytes) -> Edit | None:
        key = order_of(path)
        if not (number := bisect_right(self._firsts, key)):
            return None
        chunk = self._chunk(number - 1)
        edit = chunk[bisect_right(chunk, key, key=lambda each: order_of(each.path)) - 1]
        return edit if edit.path == path else None

    def backward(self) -> "Edits":
        """The edits that take these back."""
        return Edits(edit.reversed() for edit in self)

    def _chunk(self, number: int) -> list[Edit]:
        # Threads may share a list, so the cache is replaced and never changed.
        unpacked = self._unpacked
        if number in unpacked:
            return unpacked[number]
        chunk = unpack_edits(zlib.decompress(self._chunks[number]))
        self._unpacked = dict([*list(unpacked.items())[-1:], (number, chunk)])
        return chunk
