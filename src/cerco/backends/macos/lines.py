"""A thread that hands over each line from a pipe, however long a writer makes them."""

import os
import selectors
import sys
import threading
from collections.abc import Callable

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")


class LineReader:
    def __init__(self, pipe: int, longest: int, on_line: Callable[[bytes], None]) -> None:
        """It takes over `pipe`. A line beyond `longest` is dropped."""
        self._pipe, self._longest, self._on_line = pipe, longest, on_line
        self._stopped, self._stop = os.pipe()
        os.set_blocking(pipe, False)
        self._thread = threading.Thread(target=self._read, name="cerco-lines", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """What has been written by now is still handed over."""
        os.write(self._stop, b".")
        self._thread.join()
        os.close(self._stop)
        os.close(self._stopped)

    def _read(self) -> None:
        unfinished, is_last = b"", False
        with open(self._pipe, "rb", buffering=0) as pipe, selectors.DefaultSelector() as waiting:
            for fd in (self._pipe, self._stopped):
                waiting.register(fd, selectors.EVENT_READ)
            while not is_last:
                # With a timeout, in case kqueue does not report a write to a named pipe.
                is_last = any(key.fd == self._stopped for key, _ in waiting.select(0.25))
                if (data := pipe.read(1 << 16)) == b"":
                    return
                *lines, unfinished = (unfinished + (data or b"")).split(b"\n")
                unfinished = unfinished[: self._longest + 1]
                for line in lines:
                    if 0 < len(line) <= self._longest:
                        self._on_line(line)
