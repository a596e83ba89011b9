"""Turning what is at a path into an `Entry`, while someone may be changing it."""

import errno
import os
import stat
import sys
from collections.abc import Callable

from cerco.core.host import fs
from cerco.undo import attributes
from cerco.undo.blocks import BLOCK, digest_blocks, digest_of
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import LEFT_OUT, NO_CONTENT, Entry
from cerco.undo.objects import Objects

# Four times what the kernel takes in one call. Without a limit, depth would cost its square.
LONGEST_PATH = 16384

_LATEST = 2**63 - 1
_ATTEMPTS = 4
# It was removed, or became something else, between two calls.
_CHANGED = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EINVAL, errno.EOPNOTSUPP, errno.ESTALE)


class Reader:
    def __init__(
        self, cursor: TreeCursor, objects: Objects | None, tick: Callable[[int], None]
    ) -> None:
        """Contents are kept in `objects`, or else only hashed. `tick` hears of each byte read."""
        self.cursor, self._objects, self._tick = cursor, objects, tick
        self._put = objects.put if objects else digest_of

    def observe(self, path: bytes) -> tuple[Entry | None, os.stat_result | None]:
        """Returns what is at the path and its status. A folder's entry has no digest."""
        try:
            status = self.cursor.look(path)
        except PermissionError:
            return LEFT_OUT, None
        if status is None:
            return None, None
        if stat.S_ISDIR(status.st_mode):
            if not self.can_enter(path):
                return LEFT_OUT, status
            return bare(status, attributes.read(self.cursor.go(path))), status
        folder, _, name = path.rpartition(b"/")
        return self.entry(self.cursor.go(folder), name, status), status

    def can_enter(self, path: bytes) -> bool:
        try:
            fd = self.cursor.find(path) if len(path) <= LONGEST_PATH else None
            return fd is not None and bool(fs.lstat(".", dir_fd=fd))
        except PermissionError:
            return False

    def entry(self, folder: int, name: bytes, status: os.stat_result) -> Entry | None:
        """Reads a name that is no folder, where the cursor is. Returns None if it has gone."""
        for _ in range(_ATTEMPTS):
            kind = stat.S_IFMT(status.st_mode)
            if kind in (stat.S_IFIFO, stat.S_IFSOCK) or is_whiteout(status):
                return bare(status, attributes.read(attributes.in_folder(folder, name)))
            if kind not in (stat.S_IFREG, stat.S_IFLNK):
                break
            try:
                found = self._file(name) if kind == stat.S_IFREG else self._link(folder, name)
                if found:
                    return found
                status = fs.lstat(name, dir_fd=folder)
            except _Unreadable:
                break
            except FileNotFoundError as error:
                if error.filename != name:
                    raise
                return None
        return LEFT_OUT

    def _file(self, name: bytes) -> Entry | None:
        try:
            fd = self.cursor.open_file(name)
        except OSError as error:
            if error.errno in _CHANGED:
                return None
            if isinstance(error, PermissionError | BlockingIOError):
                raise _Unreadable from None
            raise
        try:
            status = fs.fstat(fd)
            size = status.st_size
            if not stat.S_ISREG(status.st_mode):
                return None
            packed = _attributes_of(fd, status)
            if size < BLOCK:
                data = os.read(fd, size)
                while len(data) < size and (more := os.read(fd, size - len(data))):
                    data += more
                size, digest = len(data), self._put(data)
                self._tick(size)
            elif self._objects:
                digest = self._objects.put_large(fd, size, self._tick)
            else:
                digest = digest_blocks(fd, size, None, self._tick)
        finally:
            os.close(fd)
        return _with_content(status, size, digest, packed)

    def _link(self, folder: int, name: bytes) -> Entry | None:
        try:
            target, status = fs.readlink(name, dir_fd=folder), fs.lstat(name, dir_fd=folder)
        except OSError as error:
            if error.errno in _CHANGED:
                return None
            raise
        is_link = stat.S_ISLNK(status.st_mode)
        return _with_content(status, len(target), self._put(target), b"") if is_link else None


class _Unreadable(Exception):
    pass


def _attributes_of(fd: int, status: os.stat_result) -> bytes:
    try:
        return attributes.read(fd)
    except PermissionError:
        # Only a loan can have opened this file, so one is noted for exactly this mode.
        fs.fchmod(fd, stat.S_IMODE(status.st_mode) | 0o400)
        try:
            return attributes.read(fd)
        finally:
            fs.fchmod(fd, stat.S_IMODE(status.st_mode))


def is_whiteout(status: os.stat_result) -> bool:
    """An overlay marks a deleted name with the device 0:0, the one that anybody may make."""
    return sys.platform == "linux" and stat.S_ISCHR(status.st_mode) and not status.st_rdev


def bare(status: os.stat_result, packed: bytes, digest: bytes = NO_CONTENT) -> Entry:
    return Entry(status.st_mode, 0, digest, 0, status.st_uid, status.st_gid, 0, packed)


def _with_content(status: os.stat_result, size: int, digest: bytes, packed: bytes) -> Entry:
    mtime = status.st_mtime_ns
    if not -_LATEST < mtime < _LATEST:
        mtime = _LATEST if mtime > 0 else -_LATEST
    inode = status.st_ino if status.st_nlink > 1 else 0
    return Entry(status.st_mode, size, digest, mtime, status.st_uid, status.st_gid, inode, packed)


def last_edited(status: os.stat_result) -> int:
    """Returns the change time, unless it is closed to its owner: opening it up moves that time."""
    needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    is_closed = fs.geteuid() and status.st_mode & needed != needed
    return status.st_mtime_ns if is_closed else status.st_ctime_ns
