"""Whether the sandbox that asked is still there. A lock tells, even after SIGKILL."""

import contextlib
import os

from cerco.core.host import fs, locks
from cerco.core.host.files import Descriptor
from cerco.core.host.folders import Host
from cerco.requests import places


class Presence:
    def __init__(self, host: Host, run: str) -> None:
        self._path = places.presence(host, run)
        self._fd = fs.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        locks.flock(self._fd, locks.LOCK_EX)

    def close(self) -> None:
        with Descriptor(self._fd), contextlib.suppress(OSError):
            fs.unlink(self._path)


def is_present(host: Host, run: str) -> bool:
    path = places.presence(host, run)
    if locks.is_held(path):
        return True
    with contextlib.suppress(FileNotFoundError):
        fs.unlink(path)  # its owner was killed
    return False
