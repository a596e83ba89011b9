"""Walks a tree that an agent wrote. It follows no link, and copes with any depth and any file mode.

What its owner cannot read or write is opened up for as long as it is needed. Each such loan is
noted first, so that `restore_modes` can put the mode back after a kill.
"""

import contextlib
import errno
import os
import stat
import struct

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, open_folder, write_all
from cerco.core.host.paths import IGNORES_CASE
from cerco.undo import system
from cerco.undo.entries import basename, folder_of, joined

_FOLDER = os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW
_FILE = os.O_RDONLY | fs.O_NOFOLLOW | fs.O_NONBLOCK | fs.O_NOCTTY
_MOST_OPEN = 32
# The inode, its own mode and the one it was given, then the lengths of the root and of the path.
_LOAN = struct.Struct("<QIIII")

# Why a path is not a folder. A link gives ELOOP on some systems, and ENOTDIR on others.
NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class _Level:
    __slots__ = ("fd", "mode", "path", "status")

    def __init__(self, path: bytes, fd: int, status: os.stat_result) -> None:
        self.path, self.fd, self.status = path, fd, status
        self.mode: int | None = None  # to set on the way out


class TreeCursor:
    def __init__(self, root: str, loans: str | None) -> None:
        """`root` is a resolved path. Without a file to note `loans` in, none is made."""
        self.root, self._loans = root, loans
        self._levels: list[_Level] = []
        self._uid = fs.geteuid()

    def __enter__(self) -> "TreeCursor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._levels:
            self._leave()

    @property
    def status(self) -> os.stat_result:
        """The status of the current folder, as it was when entered."""
        return self._levels[-1].status

    def go(self, path: bytes, *, writing: bool = False) -> int:
        """Enters this folder, and returns a descriptor that is good until the next call."""
        levels = self._levels
        while levels and not _leads_to(levels[-1].path, path):
            self._leave()
        if not levels:
            above, name = fs.path.split(self.root)
            with open_folder(above) as parent:
                self._enter(parent, os.fsencode(name), b"")
        if rest := path[len(levels[-1].path) :].lstrip(b"/"):
            for part in rest.split(b"/"):
                self._enter(levels[-1].fd, part, joined(levels[-1].path, part))
        if writing:
            self._borrow(levels[-1], 0o700)
        return levels[-1].fd

    def find(self, path: bytes, *, writing: bool = False) -> int | None:
        """Like `go`, but None if there is no folder there."""
        try:
            return self.go(path, writing=writing)
        except OSError as error:
            if error.errno in NO_FOLDER:
                return None
            raise

    def names(self, path: bytes) -> list[bytes]:
        return sorted(map(os.fsencode, fs.listdir(self.go(path))))

    def look(self, path: bytes) -> os.stat_result | None:
        if not path:
            self.close()
            return fs.lstat(self.root)
        folder, _, name = path.rpartition(b"/")
        fd = self.find(folder)
        try:
            if fd is not None and IGNORES_CASE and not system.holds_exactly(fd, name):
                return None  # or undoing a rename from "a" to "A" would delete the one file
            return None if fd is None else fs.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            return None

    def set_mode(self, folder: bytes, mode: int) -> None:
        self.go(folder)
        self._levels[-1].mode = stat.S_IMODE(mode)
        self._leave()

    def open_file(self, name: bytes) -> int:
        """Open what is in the current folder, without waiting for a FIFO's writer."""
        level = self._levels[-1]
        try:
            return fs.open(name, _FILE, dir_fd=level.fd)
        except PermissionError:
            fd, status = self._force_open(level.fd, name, joined(level.path, name), _FILE, 0o400)
        fs.fchmod(fd, stat.S_IMODE(status.st_mode))
        return fd

    def _enter(self, parent: int, name: bytes, path: bytes) -> None:
        if name in (b"", b".", b".."):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
        if IGNORES_CASE and path and not system.holds_exactly(parent, name):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        try:
            fd = fs.open(name, _FOLDER, dir_fd=parent)
            level = _Level(path, fd, fs.fstat(fd))
        except PermissionError:
            level = _Level(path, *self._force_open(parent, name, path, _FOLDER, 0o700))
            level.mode = stat.S_IMODE(level.status.st_mode)
        self._levels.append(level)
        if len(self._levels) > _MOST_OPEN and (far := self._levels[-_MOST_OPEN - 1]).fd >= 0:
            os.close(far.fd)
            far.fd = -1
        try:
            self._borrow(level, 0o500)
        except OSError:
            self._leave()
            raise

    def _leave(self) -> None:
        level = self._levels.pop()
        try:
            if self._levels and self._levels[-1].fd < 0:
                self._reopen(self._levels[-1], level.fd)
            if level.mode is not None:
                fs.fchmod(level.fd, level.mode)
        finally:
            os.close(level.fd)

    def _reopen(self, parent: _Level, child: int) -> None:
        with contextlib.suppress(OSError):
            parent.fd = fs.open("..", _FOLDER, dir_fd=child)
            if fs.path.samestat(fs.fstat(parent.fd), parent.status):
                return
            os.close(parent.fd)
        self._levels.clear()  # it was moved meanwhile, so the next `go` starts from the top

    def _borrow(self, level: _Level, needed: int) -> None:
        status = level.status
        is_open = level.mode is not None or status.st_mode & needed == needed
        if not is_open and self._loans and self._uid and status.st_uid == self._uid:
            level.mode = stat.S_IMODE(status.st_mode)
            fs.fchmod(level.fd, self._note(level.path, status, 0o700))

    def _force_open(
        self, folder: int, name: bytes, path: bytes, flags: int, needed: int
    ) -> tuple[int, os.stat_result]:
        status = fs.lstat(name, dir_fd=folder)
        if not self._loans or status.st_uid != self._uid or status.st_mode & 0o400:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        _chmod(folder, name, self._note(path, status, needed))
        try:
            return fs.open(name, flags, dir_fd=folder), status
        except OSError:
            _chmod(folder, name, stat.S_IMODE(status.st_mode))
            raise

    def _note(self, path: bytes, status: os.stat_result, needed: int) -> int:
        mode, root = stat.S_IMODE(status.st_mode), os.fsencode(self.root)
        note = _LOAN.pack(status.st_ino, mode, mode | needed, len(root), len(path)) + root + path
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        assert self._loans
        # On a full disk, going on without the note is what lets a half-made change be taken back.
        with contextlib.suppress(OSError), Descriptor(fs.open(self._loans, flags, 0o600)) as fd:
            write_all(fd, note)
        return mode | needed


def _leads_to(folder: bytes, path: bytes) -> bool:
    return not folder or path == folder or path.startswith(folder + b"/")


def _chmod(folder: int, name: bytes, mode: int) -> None:
    try:
        fs.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (NotImplementedError, ValueError):  # it has become a link
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name) from None


def restore_modes(loans: str) -> None:
    """Put back each mode that a killed process left opened up."""
    try:
        with open(loans, "rb", opener=fs.open) as file:
            data = file.read()
    except FileNotFoundError:
        return
    notes, at = [], 0
    while at + _LOAN.size <= len(data):
        inode, own, lent, root_length, path_length = _LOAN.unpack_from(data, at)
        split = at + _LOAN.size + root_length
        root, at = data[at + _LOAN.size : split], split + path_length
        notes.append((os.fsdecode(root), data[split:at], inode, own, lent))
    for folder, path, inode, own, lent in dict.fromkeys(reversed(notes)):
        with contextlib.suppress(OSError), TreeCursor(folder, loans) as cursor:
            status = cursor.look(path)
            if status is None or (status.st_ino, stat.S_IMODE(status.st_mode)) != (inode, lent):
                continue
            if stat.S_ISDIR(status.st_mode):
                cursor.set_mode(path, own)
            else:
                _chmod(cursor.go(folder_of(path)), basename(path), own)
    fs.unlink(loans)
