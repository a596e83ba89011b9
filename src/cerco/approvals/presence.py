"""Whether the sandbox that asked is still there. A lock tells, even after SIGKILL."""

import contextlib
import fcntl
import os

from cerco.approvals import places
from cerco.host.files import Descriptor
from cerco.host.folders import Host


class Presence:
    def __init__(self, host: Host, run: str) -> None:
        self._path = places.presence(host, run)
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def close(self) -> None:
        with Descriptor(self._fd), contextlib.suppress(OSError):
            os.unlink(self._path)


def is_present(host: Host, run: str) -> bool:
    path = places.presence(host, run)
    try:
        with Descriptor(os.open(path, os.O_RDONLY)) as fd:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)  # its owner was killed
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
