"""Terminals for commands under Landlock, opened before the sandbox starts.

A rule cannot be added later, and without one a command cannot reopen its terminal as /dev/stderr.
"""

import os
import sys
import termios
from threading import Lock

from cerco.core.backend import OwnTerminal
from cerco.core.host.files import Descriptor
from cerco.core.linux.grants import LandlockGrant

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_COUNT = 8
# A machine has about 3,000 terminals, and one program may hold hundreds of sandboxes.
_SANDBOXES_WITH_ALL = 16
_open: set[object] = set()


class SpareTerminals:
    def __init__(self) -> None:
        self._paths: dict[int, str] = {}  # by master
        self._lock = Lock()
        self._free: list[int] = []
        _open.add(self)
        try:
            for _ in range(_COUNT if len(_open) <= _SANDBOXES_WITH_ALL else 1):
                self._open_spare()
        except OSError:
            self.close()
            raise

    def _open_spare(self) -> None:
        master, slave = os.openpty()
        self._free.append(master)
        with Descriptor(slave):
            self._paths[master] = os.ttyname(slave)
            self._usual = termios.tcgetattr(slave)

    def grants(self) -> list[LandlockGrant]:
        return [LandlockGrant(path, "device") for path in self._paths.values()]

    def take(self) -> OwnTerminal:
        """If all the spare ones are in use, this opens one that has no Landlock rule."""
        with self._lock:
            if not self._free:
                master, slave = os.openpty()
            else:
                slave = os.open(self._paths[self._free[0]], os.O_RDWR | os.O_NOCTTY)
                master = self._free.pop(0)
                termios.tcflush(slave, termios.TCIOFLUSH)
                termios.tcsetattr(slave, termios.TCSANOW, self._usual)
        return OwnTerminal(master, slave, lambda: self._release(master))

    def _release(self, master: int) -> None:
        with self._lock:
            if master in self._paths:
                self._free.append(master)
            else:
                os.close(master)

    def close(self) -> None:
        """The terminals that are in use are closed as they are released."""
        _open.discard(self)
        with self._lock:
            self._paths = {}
            while self._free:
                os.close(self._free.pop())
