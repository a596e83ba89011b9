"""A helper that enters a running sandbox to protect a path again.

When the host replaces a file, the kernel drops every mount on it. This runs outside the sandbox,
as the owner of its namespaces. Constants are from include/uapi/linux/mount.h, nsfs.h and stat.h.
"""

import os
import stat
import sys

from cerco.backends.linux.init import kernel
from cerco.backends.linux.init.kernel import libc, words
from cerco.host.files import Descriptor, open_folder

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


NAMESPACE_FD = 3

NS_GET_USERNS = 0xB701
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH = 0x04
MOVE_MOUNT_T_EMPTY_PATH = 0x40
MOUNT_ATTR_SEALED = 0x1 | 0x2 | 0x4  # RDONLY, NOSUID, NODEV
FSCONFIG_CMD_CREATE = 6
STATX_ATTR_MOUNT_ROOT = 0x2000


def main() -> None:
    """The arguments are pairs of "read" or "deny", and a path."""
    libc("setns", libc("ioctl", NAMESPACE_FD, NS_GET_USERNS), 0)
    libc("setns", NAMESPACE_FD, 0)
    for level, path in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        folder, _, name = path.rpartition("/")
        try:
            with open_folder(folder) as above:
                fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=above)
        except FileNotFoundError:
            continue
        with Descriptor(fd):
            _attach(_seal(_clone(fd)) if level == "read" else _blank(fd), fd)
        _pin(folder)


def _pin(folder: str) -> None:
    """Deepest first, so that a process already inside a folder sees the new mounts too."""
    while folder:
        with open_folder(folder) as fd:
            if _is_mount_root(fd):
                return
            _attach(_clone(fd), fd)
        folder = folder.rpartition("/")[0]


def _is_mount_root(fd: int) -> bool:
    status = bytearray(256)
    libc("statx", fd, b"", AT_EMPTY_PATH, 0, status)
    return bool(int.from_bytes(status[8:16], "little") & STATX_ATTR_MOUNT_ROOT)


def _clone(fd: int) -> int:
    flags = OPEN_TREE_CLONE | AT_EMPTY_PATH | AT_RECURSIVE
    return libc("syscall", kernel.SYS_OPEN_TREE, fd, b"", flags)


def _seal(tree: int) -> int:
    attributes = words(MOUNT_ATTR_SEALED, 0, 0, 0)
    flags = AT_EMPTY_PATH | AT_RECURSIVE
    libc("syscall", kernel.SYS_MOUNT_SETATTR, tree, b"", flags, attributes, len(attributes))
    return tree


def _blank(fd: int) -> int:
    if not stat.S_ISDIR(os.fstat(fd).st_mode):
        return _seal(_clone(os.open("/dev/null", os.O_PATH)))
    context = libc("syscall", kernel.SYS_FSOPEN, b"tmpfs", 0)
    libc("syscall", kernel.SYS_FSCONFIG, context, FSCONFIG_CMD_CREATE, None, None, 0)
    return libc("syscall", kernel.SYS_FSMOUNT, context, 0, MOUNT_ATTR_SEALED)


def _attach(tree: int, fd: int) -> None:
    flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH
    with Descriptor(tree):
        libc("syscall", kernel.SYS_MOVE_MOUNT, tree, b"", fd, b"", flags)
