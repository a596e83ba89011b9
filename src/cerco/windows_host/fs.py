"""The file calls of `os`, for Cerco's paths and with `dir_fd`, as far as Cerco uses them.

A folder's descriptor holds its handle, so renaming it or putting a junction in its place redirects
nothing. Junctions count as links. Open files can be renamed and deleted. Every file belongs to
user 0, and its only permission is whether it is read-only.
"""

import contextlib
import errno
import msvcrt
import os
import sys
import time
from collections.abc import Iterator
from stat import S_ISDIR, S_ISLNK

from cerco.windows_host import fspath, handles, nt, reparse, winpaths
from cerco.windows_host.handles import Name, opened

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

path = fspath
absolute = handles.absolute

# Bits that the C runtime leaves free. No name in a folder can stall an open, or be a terminal.
O_DIRECTORY, O_NOFOLLOW, O_PATH = 1 << 24, 1 << 25, 1 << 26
O_NONBLOCK = O_NOCTTY = 0

_READER_SECONDS = 1

_ACCESS = (
    nt.FILE_GENERIC_READ,
    nt.FILE_GENERIC_WRITE,
    nt.FILE_GENERIC_READ | nt.FILE_GENERIC_WRITE,
)
_ITSELF = nt.FILE_OPEN_REPARSE_POINT


def open(name: Name, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    """A new file takes its folder's access rules, whatever `mode` says."""
    access = 0 if flags & O_PATH else _ACCESS[flags & (os.O_WRONLY | os.O_RDWR)]
    if flags & os.O_APPEND and flags & os.O_WRONLY:
        access &= ~nt.FILE_WRITE_DATA  # then the kernel appends, and writers cannot collide
    disposition = nt.FILE_OPEN_IF if flags & os.O_CREAT else nt.FILE_OPEN
    if flags & os.O_EXCL:
        disposition, flags = nt.FILE_CREATE, flags | O_NOFOLLOW
    with handles.naming(name), contextlib.ExitStack() as undo:
        place = handles.place_of(name, dir_fd)
        handle = nt.create(*place, access, disposition, _ITSELF if flags & O_NOFOLLOW else 0)
        undo.callback(nt.close, handle)
        facts = nt.information_of(handle)
        if flags & O_DIRECTORY and not S_ISDIR(handles.mode_of(facts)):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if reparse.is_link(facts.tag):
            raise OSError(errno.ELOOP, "It is a link")
        if facts.tag and access:
            # Its content is with a filter, such as OneDrive's, which must see the open.
            handle = nt.create(handle, "", access, nt.FILE_OPEN, 0)
            undo.close()
            undo.callback(nt.close, handle)
            if nt.information_of(handle)[2:4] != facts[2:4]:
                raise OSError(errno.ELOOP, "It has become a link")
        if flags & os.O_TRUNC:
            raise OSError(errno.EINVAL, "Replace the file instead of truncating it")
        fd = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
        undo.pop_all()
    return fd


def stat(
    name: Name | int, *, dir_fd: int | None = None, follow_symlinks: bool = True
) -> os.stat_result:
    with opened(name, dir_fd, 0, 0 if follow_symlinks else _ITSELF) as handle:
        return handles.status_of(handle)


def lstat(name: Name, *, dir_fd: int | None = None) -> os.stat_result:
    return stat(name, dir_fd=dir_fd, follow_symlinks=False)


def fstat(fd: int) -> os.stat_result:
    return stat(fd)


def access(name: str, mode: int) -> bool:
    """Asks the kernel, since `os.access` ignores a file's access rules here."""
    wanted = (mode & os.R_OK and nt.FILE_GENERIC_READ) | (mode & os.W_OK and nt.FILE_WRITE_DATA)
    try:
        with opened(name, None, wanted, 0):
            return True
    except OSError:
        return False


def listdir(folder: str | int) -> list[str]:
    if folder == "/":
        drives = nt.kernel32.GetLogicalDrives()
        return [f"{chr(ord('A') + bit)}:" for bit in range(26) if drives >> bit & 1]
    name, dir_fd = (".", folder) if isinstance(folder, int) else (folder, None)
    options = nt.FILE_DIRECTORY_FILE | (0 if dir_fd is None else _ITSELF)
    with opened(name, dir_fd, nt.FILE_LIST_DIRECTORY, options) as handle:
        return nt.names_in(handle)


def spelling_of(name: Name, *, dir_fd: int | None = None) -> str | None:
    """Its name on disk, for one in another case or in its 8.3 form. None if there is none."""
    folder, _, last = os.fsdecode(name).rpartition("/")
    if any(char in last for char in '*?<>"'):  # wildcards to the kernel, and in no file's name
        return None
    options = nt.FILE_DIRECTORY_FILE | (0 if dir_fd is None else _ITSELF)
    with opened(folder or ".", dir_fd, nt.FILE_LIST_DIRECTORY, options) as handle:
        found = nt.names_in(handle, last)
    return last if last in found else next(iter(found), None)


class DirEntry:
    def __init__(self, entry: os.DirEntry[str]) -> None:
        self.name, self._entry = entry.name, entry

    def is_symlink(self) -> bool:
        return reparse.is_link(self._entry.stat(follow_symlinks=False).st_reparse_tag)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and self._entry.is_dir()


@contextlib.contextmanager
def scandir(folder: str) -> Iterator[Iterator[DirEntry]]:
    if not winpaths.is_internal(folder):
        raise OSError(errno.EINVAL, "It is not on one drive", folder)
    with os.scandir(winpaths.literal(folder)) as entries:
        yield map(DirEntry, entries)


def mkdir(name: Name, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    options = nt.FILE_DIRECTORY_FILE | _ITSELF
    with opened(name, dir_fd, nt.FILE_LIST_DIRECTORY, options, nt.FILE_CREATE):
        pass


def unlink(name: Name, *, dir_fd: int | None = None) -> None:
    _remove(name, dir_fd, is_folder=False)


def rmdir(name: Name, *, dir_fd: int | None = None) -> None:
    _remove(name, dir_fd, is_folder=True)


def _remove(name: Name, dir_fd: int | None, *, is_folder: bool) -> None:
    with opened(name, dir_fd, nt.DELETE) as handle:
        facts = nt.information_of(handle)
        if S_ISDIR(handles.mode_of(facts)) != is_folder:
            code = errno.ENOTDIR if is_folder else errno.EISDIR
            raise OSError(code, os.strerror(code))
        if nt.delete(handle):
            return
    if facts.attributes & nt.FILE_ATTRIBUTE_READONLY:
        with opened(name, dir_fd, nt.FILE_WRITE_ATTRIBUTES) as handle:
            nt.set_read_only(handle, False)
    with opened(name, dir_fd, nt.DELETE) as handle:
        nt.delete_when_closed(handle)


def rename(
    source: Name,
    name: Name,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    replaces: bool = True,
) -> None:
    """Without POSIX renames an open file cannot be replaced, so its reader gets a moment."""
    deadline = time.monotonic() + _READER_SECONDS
    with opened(source, src_dir_fd, nt.DELETE) as handle:
        while True:
            try:
                return nt.rename(handle, *handles.place_of(name, dst_dir_fd), replaces=replaces)
            except PermissionError:
                if time.monotonic() > deadline or not _is_file(name, dst_dir_fd):
                    raise
            time.sleep(0.01)


def _is_file(name: Name, dir_fd: int | None) -> bool:
    try:
        return not S_ISDIR(lstat(name, dir_fd=dir_fd).st_mode)
    except OSError:
        return False


def readlink(name: bytes, *, dir_fd: int | None = None) -> bytes:
    """The target as the kernel holds it."""
    with opened(name, dir_fd) as handle:
        if not S_ISLNK(handles.mode_of(nt.information_of(handle))):
            raise OSError(errno.EINVAL, "Not a link")
        room = reparse.MAXIMUM_REPARSE_DATA_BUFFER_SIZE
        target = reparse.target_in(nt.control(handle, nt.FSCTL_GET_REPARSE_POINT, room=room))
        if target is None:
            raise OSError(errno.EINVAL, "A kind of link that Windows does not follow")
    return os.fsencode(target)


def make_link(target: bytes, name: Name, mode: int, *, dir_fd: int) -> None:
    """`target` and `mode` are from `readlink` and `lstat`. Only a junction needs no privilege."""
    kind = nt.FILE_NON_DIRECTORY_FILE if mode == handles.FILE_LINK else nt.FILE_DIRECTORY_FILE
    is_junction = mode == handles.JUNCTION
    tag = reparse.IO_REPARSE_TAG_MOUNT_POINT if is_junction else reparse.IO_REPARSE_TAG_SYMLINK
    with opened(name, dir_fd, nt.FILE_GENERIC_WRITE, kind | _ITSELF, nt.FILE_CREATE) as handle:
        nt.control(handle, nt.FSCTL_SET_REPARSE_POINT, reparse.link_to(os.fsdecode(target), tag))


def chmod(
    name: Name | int, mode: int, *, dir_fd: int | None = None, follow_symlinks: bool = False
) -> None:
    with opened(name, dir_fd, nt.FILE_WRITE_ATTRIBUTES) as handle:
        # On a folder the attribute protects nothing, and marks it as customised.
        if not nt.information_of(handle).attributes & nt.FILE_ATTRIBUTE_DIRECTORY:
            nt.set_read_only(handle, not mode & 0o200)


def fchmod(fd: int, mode: int) -> None:
    chmod(fd, mode)


def utime(
    name: Name | int,
    *,
    ns: tuple[int, int] | None = None,
    dir_fd: int | None = None,
    follow_symlinks: bool = False,
) -> None:
    with opened(name, dir_fd, nt.FILE_WRITE_ATTRIBUTES) as handle:
        nt.set_written(handle, ns[1] if ns else time.time_ns())


def pread(fd: int, size: int, offset: int) -> bytes:
    with _at(fd, offset):
        return os.read(fd, size)


def pwrite(fd: int, data: bytes, offset: int) -> int:
    with _at(fd, offset):
        return os.write(fd, data)


@contextlib.contextmanager
def _at(fd: int, offset: int) -> Iterator[None]:
    """So two threads must not share the descriptor."""
    position = os.lseek(fd, 0, os.SEEK_CUR)
    os.lseek(fd, offset, os.SEEK_SET)
    try:
        yield
    finally:
        os.lseek(fd, position, os.SEEK_SET)


def geteuid() -> int:
    return 0


getegid = geteuid
