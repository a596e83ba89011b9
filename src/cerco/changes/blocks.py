"""Large files, one block at a time, so that neither their size nor their holes cost memory."""

import errno
import os
import struct
from collections.abc import Callable, Iterator
from hashlib import sha256

# Part of the store's format: a file of this size or more is hashed in blocks, and kept on its own.
BLOCK = 256 << 10

_ZEROS = bytes(BLOCK)
_OFFSET = struct.Struct("<Q")


def digest_blocks(source: int, size: int, copy: int | None, tick: Callable[[int], None]) -> bytes:
    """Hash `size` bytes, and write them to `copy`. Blocks of zeros count as holes for both."""
    state = sha256(_OFFSET.pack(size))
    for offset, block in _filled_blocks(source, size):
        state.update(_OFFSET.pack(offset))
        state.update(block)
        if copy is not None:
            _write_at(copy, block, offset)
        tick(len(block))
    if copy is not None:
        os.ftruncate(copy, size)
    return state.digest()


def _filled_blocks(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < size:
        length = min(BLOCK, size - offset)
        # A file that shrinks meanwhile reads as zeros, so that the copy still fits its digest.
        block = os.pread(fd, length, offset).ljust(length, b"\0")
        if _ZEROS.startswith(block):
            offset = max(offset + BLOCK, _next_data(fd, offset, size) // BLOCK * BLOCK)
        else:
            yield offset, block
            offset += BLOCK


def _next_data(fd: int, offset: int, size: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return size + BLOCK if error.errno == errno.ENXIO else offset


def _write_at(fd: int, block: bytes, offset: int) -> None:
    while block:
        written = os.pwrite(fd, block, offset)
        block, offset = block[written:], offset + written
