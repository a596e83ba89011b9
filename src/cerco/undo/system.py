"""The calls that differ between systems."""

from __future__ import annotations

import errno
import functools
import os
import sys
import time
from collections.abc import Callable, Container

from cerco.core.host import fs

if sys.platform == "win32":
    from cerco.core.host.paths import system_path

FICLONE = 0x40049409  # linux/fs.h
RENAME_NOREPLACE = 1  # linux/fs.h
RENAME_EXCL = 4  # macOS's sys/stdio.h

# In memory a write through a shared mapping moves no time, and FAT keeps no change time at all.
_WITHOUT_CHANGE_TIMES = (b"tmpfs", b"ramfs", b"hugetlbfs", b"vfat", b"msdos", b"exfat")


def clone(source: int, destination: int) -> bool:
    """Make an empty file share another's blocks, if the file system can."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.ioctl(destination, FICLONE, source)
    except OSError:
        os.ftruncate(destination, 0)
        return False
    return True


def rename_new(source_folder: int, source: bytes, folder: int, name: bytes) -> None:
    """Rename, or raise FileExistsError."""
    if sys.platform == "win32":
        fs.rename(source, name, src_dir_fd=source_folder, dst_dir_fd=folder, replaces=False)
        return
    rename = _renameat2()
    code = rename(source_folder, source, folder, name) if rename else errno.ENOSYS
    if code in (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP):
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

    is_linux = sys.platform == "linux"
    name, flag = ("renameat2", RENAME_NOREPLACE) if is_linux else ("renameatx_np", RENAME_EXCL)
    call = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if call is None:
        return None
    return lambda *names: ctypes.get_errno() if call(*names, flag) else 0


def holds_exactly(folder: int, name: bytes) -> bool:
    """Whether it has this very name, where opening would also find another case or a short name."""
    if sys.platform == "win32":
        return fs.spelling_of(name, dir_fd=folder) == os.fsdecode(name)
    status = os.fstat(folder)
    return os.fsdecode(name) in _names(folder, status.st_dev, status.st_ino, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _names(folder: int, *_version: int) -> frozenset[str]:
    return frozenset(fs.listdir(folder))


def is_opaque(folder: int) -> bool:
    """Whether this folder of an overlay's upper layer hides the one beneath it."""
    try:
        return sys.platform == "linux" and os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return False


def has_origin(fd: int) -> bool:
    """Whether this entry of an overlay's upper layer was copied from the one beneath it."""
    return sys.platform == "linux" and "user.overlay.origin" in os.listxattr(fd)


class _AllBut:
    def __init__(self, *devices: int) -> None:
        self._devices = devices

    def __contains__(self, device: object) -> bool:
        return device not in self._devices


def devices_without_change_times() -> Container[int]:
    """The file systems on which a file's times do not prove that it is unchanged."""
    if sys.platform == "win32":
        return _AllBut()  # whoever may write a file may set its change time
    if sys.platform == "darwin":
        return _AllBut(os.stat("/private/var").st_dev)  # the start-up disk, which is APFS
    devices = set()
    for line in _kernel_says("/proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(b" - ")
        if source.partition(b" ")[0] in _WITHOUT_CHANGE_TIMES:
            devices.add(os.makedev(*map(int, mount.split(b" ")[2].split(b":"))))
    return devices


def size_on_disk(status: os.stat_result) -> int:
    """Returns a file's size without its holes."""
    if sys.platform == "win32":
        return status.st_size
    return min(status.st_size, status.st_blocks * 512)


def free_space(folder: str) -> int:
    if sys.platform == "win32":
        import shutil

        return shutil.disk_usage(system_path(folder)).free
    status = os.statvfs(folder)
    # Some file systems give no size at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else sys.maxsize


def boot_id() -> str:
    if sys.platform != "linux":
        # When it started. If the clock is set this changes too, which costs only a check.
        return str(int(time.time() - time.monotonic()) // 10)
    return _kernel_says("/proc/sys/kernel/random/boot_id").decode().strip()


def _kernel_says(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
