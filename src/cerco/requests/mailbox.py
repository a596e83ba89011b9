"""Requests on a system with no FIFO: a plain file, to which a command appends its line.

The host holds the file's lock for as long as it listens.
"""

import contextlib
import os
import threading
from collections.abc import Callable

from cerco.core.host import fs, locks
from cerco.requests import wire

_POLL_SECONDS = 0.05
# Past this the file is emptied, so that asking cannot fill the host's disk.
_LARGEST = 1 << 20


class Mailbox:
    def __init__(self, folder: str, on_line: Callable[[bytes], None]) -> None:
        self._fd = fs.open(f"{folder}/{wire.FIFO}", os.O_RDWR | os.O_CREAT | fs.O_NOFOLLOW, 0o600)
        locks.flock(self._fd, locks.LOCK_EX)
        self._on_line, self._offset, self._partial = on_line, 0, b""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="cerco-requests", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _listen(self) -> None:
        try:
            is_last = False
            while not is_last:
                is_last = self._closing.wait(_POLL_SECONDS)
                for line in self._new_lines():
                    if 0 < len(line) <= wire.LONGEST_LINE:
                        self._on_line(line)
        finally:
            locks.flock(self._fd, locks.LOCK_UN)
            os.close(self._fd)

    def _new_lines(self) -> list[bytes]:
        data = b""
        with contextlib.suppress(OSError):  # a command can lock the bytes, and so go unheard
            size = os.fstat(self._fd).st_size
            self._offset = 0 if size < self._offset else self._offset
            data = fs.pread(self._fd, min(size - self._offset, _LARGEST), self._offset)
            self._offset += len(data)
            if size > _LARGEST:
                os.ftruncate(self._fd, 0)
                self._offset = 0
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[: wire.LONGEST_LINE + 1]
        return lines
