"""Copying what a sandbox has written: for its fork, or to rename a folder of an overlay.

A command made all of it, so no link is followed, and a file may be closed to its own owner. The
overlay's whiteouts and marks are copied like anything else.
"""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Generator, Iterator

from cerco.core.host.files import Descriptor, open_folder
from cerco.core.host.recursion import run_nested

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_AT_ONCE = 1 << 30


@contextlib.contextmanager
def opened_up(entry: int, rights: int) -> Iterator[int]:
    """Open an O_PATH descriptor's file for reading. Its owner has these rights meanwhile."""
    path, status = f"/proc/self/fd/{entry}", os.fstat(entry)
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise OSError(errno.ESTALE, "a file was replaced just now")
    mode = stat.S_IMODE(status.st_mode)
    if is_closed := mode & rights != rights:
        os.chmod(path, mode | rights)
    try:
        with Descriptor(os.open(path, os.O_RDONLY)) as fd:
            yield fd
    finally:
        if is_closed:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(path, mode)


def copy_owner(status: os.stat_result, name: str, folder: int) -> None:
    """Call this before setting the mode, since a change of owner clears the setuid bit."""
    made = os.stat(name, dir_fd=folder, follow_symlinks=False)
    if (made.st_uid, made.st_gid) != (status.st_uid, status.st_gid):
        os.chown(name, status.st_uid, status.st_gid, dir_fd=folder, follow_symlinks=False)


def copy_attributes(source: int, target: int, status: os.stat_result) -> None:
    # An ACL comes last, as it may take away the right to set the others.
    for name in sorted(os.listxattr(source), reverse=True):
        if name.startswith(("user.", "system.posix_acl")):
            os.setxattr(target, name, os.getxattr(source, name))
    os.fchmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_tree(source: int, target: int) -> None:
    """Copy the entries of one folder into another, leaving out whatever is mounted in it."""
    first_names: dict[int, str] = {}  # by inode, of the files that have several
    device = os.fstat(source).st_dev
    # Each folder's copying is a generator, so that depth costs no recursion.
    pending: list[Generator[None, None, None]] = []

    def copy_folder(entry: int, into: int, path: str) -> Generator[None, None, None]:
        status = os.fstat(entry)
        with opened_up(entry, stat.S_IRUSR | stat.S_IXUSR) as folder:
            for name in os.listdir(folder):
                with Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as child:
                    found = os.fstat(child)
                    if found.st_dev != device:
                        continue
                    if stat.S_ISDIR(found.st_mode):
                        with contextlib.suppress(FileExistsError):  # it leads to a mount point
                            os.mkdir(name, 0o700, dir_fd=into)
                        copy_owner(found, name, into)
                        with Descriptor(os.open(name, _FOLDER, dir_fd=into)) as made:
                            pending.append(copy_folder(child, made, f"{path}/{name}"))
                            yield
                    elif not _link(first_names.get(found.st_ino), target, name, into):
                        _copy_entry(child, found, name, into)
                        if found.st_nlink > 1:
                            first_names[found.st_ino] = f"{path}/{name}"
            copy_attributes(folder, into, status)

    with Descriptor(os.open(".", _FOLDER, dir_fd=target)) as top:
        pending.append(copy_folder(source, top, ""))
        run_nested(pending)


def _link(first: str | None, top: int, name: str, into: int) -> bool:
    if first is None:
        return False
    folder, _, old_name = first.rpartition("/")
    try:
        with open_folder(folder, root=top) as old:
            os.link(old_name, name, src_dir_fd=old, dst_dir_fd=into, follow_symlinks=False)
    except OSError:
        return False  # its folder is closed by now, so it gets a copy
    return True


def _copy_entry(entry: int, status: os.stat_result, name: str, into: int) -> None:
    if stat.S_ISREG(status.st_mode):
        made = Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=into))
        with made as target, opened_up(entry, stat.S_IRUSR) as source:
            _copy_content(source, target, status.st_size)
            copy_owner(status, name, into)
            copy_attributes(source, target, status)
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink("", dir_fd=entry), name, dir_fd=into)
    else:
        os.mknod(name, status.st_mode, status.st_rdev, dir_fd=into)
    copy_owner(status, name, into)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=into, follow_symlinks=False)


def _copy_content(source: int, target: int, size: int) -> None:
    """Holes stay holes, and a file system that can share blocks does so."""
    os.ftruncate(target, size)
    at = 0
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        count = min(os.lseek(source, at, os.SEEK_HOLE) - at, _AT_ONCE)
        try:
            done = os.copy_file_range(source, target, count, at, at)
        except (AttributeError, OSError):  # conda's Python lacks it, and two file systems refuse
            os.lseek(target, at, os.SEEK_SET)
            done = os.sendfile(target, source, at, count)
        if not done:
            return
        at += done
