"""Pipes on Windows.

No call there waits for a pipe together with anything else, so pipes are polled in turn, and fed by
threads.
"""

import _winapi
import contextlib
import ctypes
import errno
import msvcrt
import os
import select
import stat
import sys
import threading
import time

from cerco.core.host import fs
from cerco.core.host.files import Descriptor, write_all
from cerco.windows_host import console, nt

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

# Large, so that a fast writer seldom waits for the next look.
_CAPACITY = 1 << 20
_CHUNK = 1 << 16
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02
_CANCEL_ATTEMPTS = 20
_ERROR_ACCESS_DENIED = 5

_kernelbase = ctypes.WinDLL("kernelbase")


def make_pipe() -> tuple[int, int]:
    read, write = _winapi.CreatePipe(None, _CAPACITY)
    return msvcrt.open_osfhandle(read, os.O_NOINHERIT), msvcrt.open_osfhandle(write, os.O_NOINHERIT)


def is_null(fd: int) -> bool:
    """NUL is the one character device in use that is not a console."""
    if not stat.S_ISCHR(os.fstat(fd).st_mode) or console.mode_of(fd) is not None:
        return False
    return ctypes.get_last_error() != _ERROR_ACCESS_DENIED  # a console open only for writing


def is_open_for(fd: int, *, writing: bool) -> bool:
    """The C runtime does not tell, so a descriptor of the wrong kind fails when it is used."""
    return bool(os.fstat(fd))


def is_same_file(one: int, other: int) -> bool:
    """Every pipe has the same device and number here, so the handles are compared."""
    handles = [ctypes.c_void_p(msvcrt.get_osfhandle(fd)) for fd in (one, other)]
    return bool(_kernelbase.CompareObjectHandles(*handles))


def _peek(pipe: int) -> int | None:
    """How much can be read; None once it is empty and has no writer."""
    try:
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[0])
    except BrokenPipeError:
        return None


def unread(pipe: int) -> int:
    return _peek(pipe) or 0


def stop_blocking(pipe: int) -> None:
    """Nothing need be set, as `read_now` looks before it reads."""


def read_now(pipe: int, size: int) -> bytes:
    if (waiting := _peek(pipe)) == 0:
        raise BlockingIOError(errno.EAGAIN, "The pipe is empty")
    return os.read(pipe, min(size, waiting)) if waiting else b""


class PipePoll:
    def __init__(self) -> None:
        self._pipes: list[int] = []

    def add_readable(self, pipe: int) -> None:
        self._pipes.append(pipe)

    def remove(self, pipe: int) -> None:
        self._pipes.remove(pipe)

    def wait(self, seconds: float, socket: int | None = None) -> tuple[list[int], bool]:
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while True:
            ready = [pipe for pipe in self._pipes if _peek(pipe) != 0]
            left = 0 if ready else max(0, min(pause, deadline - time.monotonic()))
            if socket is None:
                time.sleep(left)
            elif select.select([socket], [], [], left)[0]:
                return ready, True
            if not left:
                return ready, False
            pause = min(2 * pause, _LONGEST_PAUSE)


def feed(pipe: int, data: bytes) -> None:
    """Write `data` and close the pipe, in the background. A reader that has gone is no error."""

    def write() -> None:
        with Descriptor(pipe), contextlib.suppress(OSError):
            write_all(pipe, data)

    threading.Thread(target=write, name="cerco-stdin", daemon=True).start()


class InputRelay:
    """Feeds a pipe from `source`. Only a file gets back what the command left unread."""

    def __init__(self, source: int) -> None:
        self._source = os.dup(source)
        self.pipe, feeding = make_pipe()
        is_file = stat.S_ISREG(os.fstat(source).st_mode)
        self._start = os.lseek(source, 0, os.SEEK_CUR) if is_file else None
        self._sent, self._is_closed = 0, False
        self._thread = threading.Thread(
            target=self._copy, args=(feeding, os.dup(source)), name="cerco-stdin", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        if self._start is not None:
            # Emptying the pipe lets the thread finish its write, and the pipe ends once it has.
            left = sum(map(len, iter(lambda: os.read(self.pipe, _CHUNK), b"")))
            os.lseek(self._source, self._start + max(0, self._sent - left), os.SEEK_SET)
        os.close(self.pipe)
        # The thread may be just about to read. If it cannot be woken, it ends with the next input.
        for _ in range(_CANCEL_ATTEMPTS):
            if self._thread.is_alive():
                nt.cancel_waits(msvcrt.get_osfhandle(self._source))
                self._thread.join(0.005)
        os.close(self._source)

    def _copy(self, feeding: int, source: int) -> None:
        with Descriptor(feeding), Descriptor(source), contextlib.suppress(OSError):
            if self._start is not None:
                self._copy_file(feeding, source, self._start)
                return
            while not self._is_closed and (chunk := os.read(source, _CHUNK)):
                write_all(feeding, chunk)

    def _copy_file(self, feeding: int, source: int, start: int) -> None:
        """It must not peek at the pipe: that would wait behind the command's own read, for ever."""
        while not self._is_closed and (chunk := fs.pread(source, _CHUNK, start + self._sent)):
            write_all(feeding, chunk)
            self._sent += len(chunk)
