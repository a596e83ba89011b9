"""Changing a file's mode, owner, times and extended attributes, only where it may be written.

The host opens the file, asks the kernel where that descriptor leads, and changes the file through
the descriptor. So neither a link nor a rename can make it change another file than it judged.
"""

import contextlib
import errno
import os
import re
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cerco.core.host.files import Descriptor
from cerco.core.linux.emulation.call import EmulatedCall, failure
from cerco.core.linux.init import kernel
from cerco.core.linux.init.kernel import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

XATTR_SIZE_MAX = 1 << 16
_CAPABILITY_HEADER = kernel.words(kernel.LINUX_CAPABILITY_VERSION_3, 0, size=4)
_OWN_DESCRIPTOR = re.compile(rb"/(?:dev|proc/self|proc/thread-self)/fd/(\d{1,9})(?:/+(.*))?", re.S)
_TIMES = struct.Struct("=4q")


class _Shape(NamedTuple):
    """Each number is an argument's position. The new values follow the path, or the descriptor."""

    change: str
    fd: int | None = None  # the file, or the folder from which the path starts
    path: int | None = 0
    flags: int | None = None
    follows: bool = True


_SHAPES = {
    "fchmodat": _Shape("chmod", 0, 1),
    "fchmodat2": _Shape("chmod", 0, 1, 3),
    "fchownat": _Shape("chown", 0, 1, 4),
    "utime": _Shape("utime"),
    "utimes": _Shape("utimes"),
    "futimesat": _Shape("utimes", 0, 1),
    "utimensat": _Shape("utimensat", 0, 1, 3),
}
for _name in ("chmod", "chown", "setxattr", "removexattr"):
    _SHAPES[_name] = _Shape(_name)
    _SHAPES[f"l{_name}"] = _Shape(_name, follows=False)
    _SHAPES[f"f{_name}"] = _Shape(_name, 0, None)


class Metadata:
    def __init__(
        self, may_change: Callable[[str], bool], on_refusal: Callable[[int, str], None]
    ) -> None:
        self._may_change, self._on_refusal = may_change, on_refusal
        capabilities = bytearray(24)
        kernel.libc("capget", bytearray(_CAPABILITY_HEADER), capabilities)
        self._capabilities = bytes(capabilities)
        # Two sets of effective, permitted and inheritable bits.
        capabilities[0:4] = capabilities[12:16] = bytes(4)
        self._none_effective = bytes(capabilities)

    def perform(self, call: EmulatedCall) -> bool:
        shape = _SHAPES[call.name]
        first = 1 if shape.path is None else shape.path + 1
        with self._without_capabilities(), Descriptor(_open_file(call, shape)) as fd:
            own = f"/proc/self/fd/{fd}"
            path, status = os.readlink(own), os.fstat(fd)
            is_touch = shape.change.startswith("utime") and not call.arguments[first]
            is_allowed = (
                self._may_change(path) if path.startswith("/") else _is_nameless_stream(status)
            )
            is_unlinked = stat.S_ISREG(status.st_mode) and not status.st_nlink  # or a memfd
            if is_allowed or is_unlinked or (is_touch and path == os.devnull):
                if shape.change == "chmod" and stat.S_ISLNK(status.st_mode):
                    raise failure(errno.EOPNOTSUPP)
                change = _change(call, shape.change, first)
                call.confirm()
                change(own)
                return call.succeed()
        with contextlib.suppress(OSError):
            self._on_refusal(call.pid, path)
        raise failure(errno.EACCES)

    @contextlib.contextmanager
    def _without_capabilities(self) -> Iterator[None]:
        """Root has none inside, and must not borrow the host's. They belong to the thread."""
        if self._capabilities == self._none_effective:
            yield
            return
        kernel.libc("capset", bytearray(_CAPABILITY_HEADER), self._none_effective)
        try:
            yield
        finally:
            kernel.libc("capset", bytearray(_CAPABILITY_HEADER), self._capabilities)


def _is_nameless_stream(status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)


def _open_file(call: EmulatedCall, shape: _Shape) -> int:
    """An O_PATH descriptor of the file that the caller means."""
    fd = AT_FDCWD if shape.fd is None else call.integer(shape.fd)
    flags = 0 if shape.flags is None else call.integer(shape.flags)
    if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
        raise failure(errno.EINVAL)
    takes_null = shape.change.startswith("utime") and fd != AT_FDCWD
    if shape.path is None or (takes_null and not call.arguments[shape.path]):
        return _open_descriptor(call, fd)
    path, follows = call.text(shape.path), shape.follows and not flags & AT_SYMLINK_NOFOLLOW
    if not path and not flags & AT_EMPTY_PATH:
        raise failure(errno.ENOENT)
    # For the host, /proc/self is another process. The C library's `lchmod` takes this way.
    if (found := _OWN_DESCRIPTOR.fullmatch(path)) and (follows or found[2]):
        fd, path = int(found[1]), found[2] or b""
    if path.startswith(b"/") or fd == AT_FDCWD:
        start = os.open(f"/proc/{call.pid}/cwd", os.O_PATH)
    else:
        start = _open_descriptor(call, fd)
    if not path:
        return start
    # A link in /proc could lead into other mounts, where the same path means another file.
    open_flags = os.O_PATH | os.O_CLOEXEC | (0 if follows else os.O_NOFOLLOW)
    with Descriptor(start):
        return kernel.openat2(start, path, open_flags, kernel.RESOLVE_NO_MAGICLINKS)


def _open_descriptor(call: EmulatedCall, fd: int) -> int:
    try:
        return os.open(call.descriptor(fd), os.O_PATH)
    except FileNotFoundError:
        raise failure(errno.EBADF) from None


def _change(call: EmulatedCall, kind: str, first: int) -> Callable[[str], object]:
    """Copies the new values, and returns what gives them to a file."""
    if kind == "chmod":
        return lambda file: os.chmod(file, call.integer(first) & 0o7777)
    if kind == "chown":
        owners = call.integer(first), call.integer(first + 1)
        return lambda file: kernel.libc("chown", file.encode(), *owners)
    if kind.startswith("utime"):
        times = _times(call, kind, first)
        return lambda file: kernel.libc("utimensat", AT_FDCWD, file.encode(), times, 0)
    name = call.text(first)
    if kind == "removexattr":
        return lambda file: os.removexattr(file, name)
    if (size := call.arguments[first + 2]) > XATTR_SIZE_MAX:
        raise failure(errno.E2BIG)
    value = call.data(first + 1, size)
    return lambda file: os.setxattr(file, name, value, call.integer(first + 3))


def _times(call: EmulatedCall, kind: str, position: int) -> bytes | None:
    """As `utimensat` takes them."""
    if not call.arguments[position]:
        return None
    if kind == "utime":
        accessed, modified = struct.unpack("=2q", call.data(position, 16))
        return _TIMES.pack(accessed, 0, modified, 0)
    raw = call.data(position, _TIMES.size)
    if kind == "utimensat":
        return raw
    accessed, accessed_micro, modified, modified_micro = _TIMES.unpack(raw)
    if not (0 <= accessed_micro < 10**6 and 0 <= modified_micro < 10**6):
        raise failure(errno.EINVAL)
    return _TIMES.pack(accessed, accessed_micro * 1000, modified, modified_micro * 1000)
