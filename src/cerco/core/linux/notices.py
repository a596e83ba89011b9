"""Seccomp's user notifications, and a look at the process behind one. See linux/seccomp.h."""

import _ctypes
import contextlib
import fcntl
import os
import struct
import sys

from cerco.core.linux.init.kernel import AT_FDCWD, Library, Word

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
SECCOMP_IOCTL_NOTIF_ID_VALID = 0x40082102
SECCOMP_IOCTL_NOTIF_ADDFD = 0x40182103
SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
SECCOMP_ADDFD_FLAG_SETFD = 1
CURRENT_FOLDER = AT_FDCWD & 0xFFFFFFFF  # as the lower half of an argument has it
PATH_MAX = 4096

_NOTICE = struct.Struct("=QI4xi12x6Q")  # id, pid, number and arguments
_RESPONSE = struct.Struct("=QqiI")
_ADDFD = struct.Struct("=QIIII")
_VECTOR = struct.Struct("=2Q")
_BLANK = bytes(_NOTICE.size)
_USUAL_PATH = 256


class Notices:
    """Receives and answers notices, each of which is a system call that waits for the host."""

    def __init__(self, listener: int) -> None:
        self.fd = listener
        # Caller and observer then share a core, which halves the cost of a call. Linux 6.6 has it.
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

    def receive(self) -> tuple[int, ...]:
        """Raises FileNotFoundError if the call was interrupted, or no process is left."""
        return _NOTICE.unpack(fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_RECV, _BLANK))

    def confirm(self, notice: int) -> None:
        """Raises FileNotFoundError unless the caller is still waiting."""
        fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_ID_VALID, notice.to_bytes(8, "little"))

    def let_continue(self, notice: int) -> None:
        self._respond(notice, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE)

    def succeed(self, notice: int) -> None:
        self._respond(notice, 0, 0, 0)

    def fail(self, notice: int, error: int) -> None:
        self._respond(notice, 0, -error, 0)

    def return_descriptor(self, notice: int, fd: int, flags: int) -> None:
        request = bytearray(_ADDFD.pack(notice, 0, fd, 0, flags))
        self._respond(notice, fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_ADDFD, request), 0, 0)

    def replace_descriptor(self, notice: int, fd: int, theirs: int, flags: int) -> None:
        """Replace the caller's `theirs` by a copy of `fd`. This does not answer the call."""
        request = bytearray(_ADDFD.pack(notice, SECCOMP_ADDFD_FLAG_SETFD, fd, theirs, flags))
        fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_ADDFD, request)

    def _respond(self, notice: int, value: int, error: int, flags: int) -> None:
        response = _RESPONSE.pack(notice, value, error, flags)
        try:
            fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_SEND, response)
        except FileNotFoundError:
            return  # the caller was killed meanwhile


class ProcessMemory:
    """Reads the memory of other processes. Only one thread may use it."""

    def __init__(self) -> None:
        self._buffer = bytearray(PATH_MAX)
        self._address = _ctypes.addressof(Word.from_buffer(self._buffer))
        self._read = Library(None).function("process_vm_readv")
        self._one, self._zero = Word(1), Word(0)
        self._usual = _VECTOR.pack(self._address, _USUAL_PATH)

    def read(self, pid: int, address: int, size: int) -> bytes:
        """Empty if the process is gone, or has made itself unreadable."""
        here, there = _VECTOR.pack(self._address, size), _VECTOR.pack(address, size)
        got = self._read(pid, here, self._one, there, self._one, self._zero)
        return bytes(self._buffer[: max(got, 0)])

    def raw_text(self, pid: int, address: int) -> bytes:
        there = _VECTOR.pack(address, _USUAL_PATH)
        got = self._read(pid, self._usual, self._one, there, self._one, self._zero)
        if got > 0 and (end := self._buffer.find(0, 0, got)) >= 0:
            return bytes(self._buffer[:end])
        text, terminator, _ = self.read(pid, address, PATH_MAX).partition(b"\0")
        return text if terminator else b""

    def text(self, pid: int, address: int) -> str:
        return os.fsdecode(self.raw_text(pid, address))


def absolute(pid: int, path: str, folder: int = AT_FDCWD) -> str:
    """The path as the host can follow it. Raises OSError if the process or descriptor is gone."""
    if path[0] != "/":
        folder &= 0xFFFFFFFF
        start = os.readlink(
            f"/proc/{pid}/cwd" if folder == CURRENT_FOLDER else f"/proc/{pid}/fd/{folder}"
        )
        return f"{start}/{path}"
    if path.startswith(("/proc/", "/dev/fd/")):
        found = path.replace("/dev/fd/", "/proc/self/fd/", 1).split("/", 5)
        is_own = found[2] in ("self", "thread-self")
        if is_own and found[3:4] == ["cwd"]:
            return absolute(pid, "/".join(found[4:]) or ".")
        if is_own and found[3:4] == ["fd"] and found[5:] and found[4].isdecimal():
            return absolute(pid, found[5] or ".", int(found[4]))
    return path


def program_of(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return None


def is_init(pid: int) -> bool:
    """Whether it is the init, or a child of that which has not yet called `exec`."""
    with open(f"/proc/{pid}/comm", "rb") as name:
        return name.read() == b"cerco-init\n"
