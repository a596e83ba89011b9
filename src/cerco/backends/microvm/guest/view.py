"""The guest's mounts. None of them is a protection: the file server sees only the policy's view.

The root is a cached, read-only share of that view. Whatever can change is covered with the same
path from a second share, which caches nothing.
"""

import posix
import sys
import time

from cerco.core.linux.init.kernel import SYS_MOVE_MOUNT, SYS_OPEN_TREE, libc

# The fields of the host's `GuestLayout`, which cannot be imported here.
Layout = tuple[list[str], list[str], dict[str, list[str]], int, str]

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


SHARE_OPTIONS = "trans=virtio,version=9p2000.L,msize=512000,access=any"

# From linux/mount.h and linux/fcntl.h.
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND = 1, 2, 4, 32, 4096
MNT_DETACH, OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH, AT_FDCWD = 2, 1, 4, -100
_S_IFMT, _S_IFCHR, _S_IFDIR, _S_IFLNK = 0o170000, 0o020000, 0o040000, 0o120000

_STAGE = "/dev/stage"
_DEVICES = {"null": 0x103, "zero": 0x105, "full": 0x107, "random": 0x108, "urandom": 0x109}
_DEVICES["tty"] = 0x500
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd"} | {
    name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))
}


def mount(kind: str, path: str, options: str = "", flags: int = 0, source: str = "") -> None:
    names = (source or kind, path, kind)
    libc("mount", *map(_encoded, names), flags | MS_NOSUID, options.encode())


def unmount(path: str) -> None:
    libc("umount2", _encoded(path), MNT_DETACH)


def open_port() -> int:
    """Opens the virtio port to the host, which appears a moment after its driver has loaded."""
    mount("devtmpfs", "/dev")
    while not (ports := [name for name in posix.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.005)
    port = posix.open(f"/dev/{ports[0]}", posix.O_RDWR)
    unmount("/dev")
    return port


def build(layout: Layout) -> None:
    live, cached, private, size, shared = layout
    kept = {path: _copy_of(path) for path in cached}
    mount("tmpfs", "/dev", "mode=755")
    for folder in (_STAGE, "/dev/pts", "/dev/shm", shared):
        posix.mkdir(folder)
    mount("9p", _STAGE, f"{SHARE_OPTIONS},cache=mmap", MS_NODEV, "live")
    for path in (*live, shared):
        _show(path)
    for folder, names in private.items():
        mount("tmpfs", folder, f"size={size}" if size else "", MS_NODEV)
        for name in names:
            _show(f"{folder}/{name}", is_new=True)
    for path, tree in kept.items():
        _attach(tree, path)
    unmount(_STAGE)
    posix.rmdir(_STAGE)
    for name, number in _DEVICES.items():
        posix.mknod(f"/dev/{name}", _S_IFCHR | 0o666, number)
    for name, target in _LINKS.items():
        posix.symlink(target, f"/dev/{name}")
    mount("devpts", "/dev/pts", "ptmxmode=666,mode=620")
    _seal("/dev")
    if posix.access("/sys", posix.F_OK):
        mount("sysfs", "/sys", flags=MS_RDONLY)


def mount_proc() -> None:
    """The kernel's settings are made read-only, since root needs no capability to write them."""
    mount("proc", "/proc")
    for path in ("/proc/sys", "/proc/sysrq-trigger"):
        if posix.access(path, posix.F_OK):
            _attach(_copy_of(path), path)
            _seal(path)


def _show(path: str, *, is_new: bool = False) -> None:
    source = _STAGE + path
    try:
        kind = posix.lstat(source).st_mode & _S_IFMT
    except (FileNotFoundError, PermissionError):
        return  # the policy hides it
    if kind == _S_IFLNK:
        if is_new:
            posix.symlink(posix.readlink(source), path)
        return
    if is_new and kind == _S_IFDIR:
        posix.mkdir(path)
    elif is_new:
        posix.mknod(path)
    _attach(_copy_of(source), path)


def _copy_of(path: str) -> int:
    flags = OPEN_TREE_CLONE | posix.O_CLOEXEC
    return libc("syscall", SYS_OPEN_TREE, AT_FDCWD, _encoded(path), flags)


def _attach(tree: int, path: str) -> None:
    libc("syscall", SYS_MOVE_MOUNT, tree, b"", AT_FDCWD, _encoded(path), MOVE_MOUNT_F_EMPTY_PATH)
    posix.close(tree)


def _seal(path: str) -> None:
    mount("none", path, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")
