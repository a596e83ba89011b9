"""A system call that waits for the emulator, with copies of its arguments and ways to answer it."""

import _ctypes
import errno
import os
import sys

from cerco.core.linux.init import kernel
from cerco.core.linux.notices import PATH_MAX, Notices, ProcessMemory

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class EmulatedCall:
    """Whoever performs it answers with `succeed` or `give`, or raises OSError to fail it."""

    def __init__(
        self, notices: Notices, memory: ProcessMemory, name: str, notice: tuple[int, ...]
    ) -> None:
        self._notices, self._memory, self.name = notices, memory, name
        self._id, self.pid, _, *self.arguments = notice

    def integer(self, position: int) -> int:
        """The argument, as the kernel reads an `int`."""
        value = self.arguments[position] & 0xFFFFFFFF
        return value - (value >> 31 << 32)

    def data(self, position: int, size: int) -> bytes:
        address = self.arguments[position]
        starts = range(0, size, PATH_MAX)
        if address + size >= 1 << 63:
            raise failure(errno.EFAULT)
        data = b"".join(
            self._memory.read(self.pid, address + at, min(size - at, PATH_MAX)) for at in starts
        )
        if len(data) < size:
            raise failure(errno.EFAULT)
        return data

    def text(self, position: int) -> bytes:
        text = self._memory.raw_text(self.pid, self.arguments[position])
        if not text and self.data(position, 1) != b"\0":
            raise failure(errno.ENAMETOOLONG)
        return text

    def hint(self, position: int) -> bytes:
        """The text, or nothing if it cannot be read."""
        return self._memory.raw_text(self.pid, self.arguments[position])

    def write(self, position: int, data: bytes) -> None:
        buffer = bytearray(data.ljust(8))
        here = kernel.words(_ctypes.addressof(kernel.Word.from_buffer(buffer)), len(data))
        there = kernel.words(self.arguments[position], len(data))
        self.confirm()
        kernel.libc("process_vm_writev", self.pid, here, 1, there, 1, 0)

    def descriptor(self, fd: int) -> str:
        """A path that leads to whatever the caller has open as `fd`."""
        return f"/proc/{self.pid}/fd/{fd}"

    def umask(self) -> int:
        with open(f"/proc/{self.pid}/status", "rb") as rows:
            # A caller that has died has no such row.
            return next((int(row.split()[1], 8) for row in rows if row.startswith(b"Umask:")), 0o77)

    def confirm(self) -> None:
        """Raises OSError unless the caller still waits, and so its PID has meant it all along."""
        self._notices.confirm(self._id)

    def succeed(self) -> bool:
        self._notices.succeed(self._id)
        return True

    def give(self, fd: int, flags: int) -> bool:
        """Answer with a copy of `fd`. Of the flags, only O_CLOEXEC counts."""
        self._notices.return_descriptor(self._id, fd, flags & os.O_CLOEXEC)
        return True

    def replace(self, theirs: int, fd: int, flags: int) -> None:
        self._notices.replace_descriptor(self._id, fd, theirs, flags & os.O_CLOEXEC)
