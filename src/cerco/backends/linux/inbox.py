"""How a command asks for more access: a named pipe, and a launcher for `cerco request`."""

import _thread
import os
import select
from collections.abc import Callable

from cerco.host import runtime
from cerco.policy.perimeter import Perimeter

PIPE_NAME = "requests"
LAUNCHER_NAME = "cerco"
_LONGEST_LINE = 4096  # PIPE_BUF, up to which writes do not interleave

# The folder above the package may be hidden, so the package is loaded by its own path.
_LAUNCH = """
import sys
from importlib import util
spec = util.spec_from_file_location("cerco", sys.argv.pop(1) + "/__init__.py")
spec.loader.exec_module(sys.modules.setdefault("cerco", util.module_from_spec(spec)))
from cerco.cli import main
main()
"""


def launcher() -> bytes:
    words = (runtime.interpreter(), "-I", "-S", "-c", _LAUNCH, runtime.PACKAGE_FOLDER)
    quoted = " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)
    return os.fsencode(f'#!/bin/sh\nexec {quoted} "$@"\n')


def lacks_cerco(perimeter: Perimeter) -> bool:
    """Whether the sandbox's PATH leads to no `cerco` that can start there."""
    if "strict" in perimeter.presets:
        return True
    paths = (f"{folder}/{LAUNCHER_NAME}" for folder in perimeter.env["PATH"].split(":"))
    found = next((path for path in paths if os.access(path, os.X_OK)), None)
    return found is None or not perimeter.rules.governing(found).is_readable


class Inbox:
    def __init__(self, folder: str, on_line: Callable[[bytes], None]) -> None:
        self._pipe = os.open(f"{folder}/{PIPE_NAME}", os.O_RDWR | os.O_NONBLOCK)  # type: ignore[attr-defined, unused-ignore]
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)  # type: ignore[attr-defined, unused-ignore]
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._read, (on_line,))

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)  # type: ignore[attr-defined, unused-ignore]
        self._running.acquire()
        os.close(self._stop)

    def _read(self, on_line: Callable[[bytes], None]) -> None:
        poll, partial = select.poll(), b""  # type: ignore[attr-defined, unused-ignore]
        poll.register(self._pipe, select.POLLIN)  # type: ignore[attr-defined, unused-ignore]
        poll.register(self._stop, select.POLLIN)  # type: ignore[attr-defined, unused-ignore]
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
