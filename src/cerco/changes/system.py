"""The calls that only Linux has, each with what to do without it."""

import errno
import fcntl
import functools
import os
import sys
from collections.abc import Callable

FICLONE = 0x40049409  # linux/fs.h
RENAME_NOREPLACE = 1  # linux/fs.h

# In memory a write through a shared mapping moves no time, and FAT keeps no change time at all.
_WITHOUT_CHANGE_TIMES = (b"tmpfs", b"ramfs", b"hugetlbfs", b"vfat", b"msdos", b"exfat")


def clone(source: int, destination: int) -> bool:
    """Make an empty file share another's blocks, if the file system can."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.ioctl(destination, FICLONE, source)
    except OSError:
        os.ftruncate(destination, 0)
        return False
    return True


def rename_new(source_folder: int, source: bytes, folder: int, name: bytes) -> None:
    """Rename, or raise FileExistsError."""
    rename = _renameat2()
    code = rename(source_folder, source, folder, name) if rename else errno.ENOSYS
    if code in (errno.ENOSYS, errno.EINVAL):
        try:
            os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            os.rename(source, name, src_dir_fd=source_folder, dst_dir_fd=folder)
            return
        code = errno.EEXIST
    if code:
        raise OSError(code, os.strerror(code), name)


@functools.cache
def _renameat2() -> Callable[[int, bytes, int, bytes], int] | None:
    import ctypes

    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return None
    return lambda *names: ctypes.get_errno() if call(*names, RENAME_NOREPLACE) else 0


def is_opaque(folder: int) -> bool:
    """Whether this folder of an overlay's upper layer hides the one beneath it."""
    try:
        return sys.platform == "linux" and os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return False


def devices_without_change_times() -> set[int]:
    """The file systems on which a file's times do not prove that it is unchanged."""
    devices = set()
    for line in _kernel_says("/proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(b" - ")
        if source.partition(b" ")[0] in _WITHOUT_CHANGE_TIMES:
            devices.add(os.makedev(*map(int, mount.split(b" ")[2].split(b":"))))
    return devices


def boot_id() -> str:
    return _kernel_says("/proc/sys/kernel/random/boot_id").decode().strip()


def _kernel_says(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
