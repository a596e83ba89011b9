"""Hashing. A large file goes a block at a time, so that size costs no memory and holes no time."""

import errno
import os
import struct
import sys
from collections.abc import Callable, Iterator

from cerco.core.host import fs

# Part of the store's format: a file of this size or more is hashed in blocks, and kept on its own.
BLOCK = 256 << 10

_ZEROS = bytes(BLOCK)
_OFFSET = struct.Struct("<Q")


def digest_of(data: bytes) -> bytes:
    import hashlib  # it loads OpenSSL, which a run that changes nothing does not need

    return hashlib.sha256(data).digest()


def digest_blocks(source: int, size: int, copy: int | None, tick: Callable[[int], None]) -> bytes:
    """Hash `size` bytes, and write them to `copy`. Blocks of zeros count as holes for both."""
    import hashlib

    state = hashlib.sha256(_OFFSET.pack(size))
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
        block = fs.pread(fd, length, offset).ljust(length, b"\0")
        if _ZEROS.startswith(block):
            offset = max(offset + BLOCK, _next_data(fd, offset, size) // BLOCK * BLOCK)
        else:
            yield offset, block
            offset += BLOCK


def _next_data(fd: int, offset: int, size: int) -> int:
    if sys.platform == "win32":
        return offset
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return size + BLOCK if error.errno == errno.ENXIO else offset


def _write_at(fd: int, block: bytes, offset: int) -> None:
    while block:
        written = fs.pwrite(fd, block, offset)
        block, offset = block[written:], offset + written
