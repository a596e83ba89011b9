"""How a command asks for more access: a named pipe that `cerco request` writes to."""

from __future__ import annotations

import _thread
import os
import select
import sys
from collections.abc import Callable

from cerco.core.posix.run_setup import PIPE_NAME

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_LONGEST_LINE = 4096  # PIPE_BUF, up to which writes do not interleave


class RequestPipe:
    def __init__(self, folder: str, on_line: Callable[[bytes], None]) -> None:
        self._pipe = os.open(f"{folder}/{PIPE_NAME}", os.O_RDWR | os.O_NONBLOCK)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._read, (on_line,))

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._running.acquire()
        os.close(self._stop)

    def _read(self, on_line: Callable[[bytes], None]) -> None:
        poll, partial = select.poll(), b""
        poll.register(self._pipe, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        try:
            while True:
                is_last = self._stop in dict(poll.poll())
                try:
                    *lines, partial = (partial + os.read(self._pipe, 1 << 16)).split(b"\n")
                except BlockingIOError:
                    lines = []
                partial = partial[: _LONGEST_LINE + 1]
                for line in lines:
                    if 0 < len(line) <= _LONGEST_LINE:
                        on_line(line)
                if is_last:
                    return
        finally:
            os.close(self._pipe)  # a command that asks now learns that nobody listens
            self._running.release()
