"""Where requests are kept, beneath the state folder, and whether their sandbox is still there."""

from __future__ import annotations

import contextlib
import os

from cerco.core.host import fs, locks
from cerco.core.host.files import Descriptor
from cerco.core.host.folders import Host, digest


def folder(host: Host) -> str:
    return f"{host.state_folder}/requests"


def database(host: Host) -> str:
    return f"{folder(host)}/requests.sqlite3"


def marker(host: Host, workspace: str) -> str:
    """Exists while an approval may be waiting for this workspace's next run."""
    return f"{folder(host)}/{digest(workspace)}.next"


def _lock_path(host: Host, run: str) -> str:
    """Locked for as long as this run listens for answers."""
    return f"{folder(host)}/{digest(run)}.live"


class LivenessLock:
    def __init__(self, host: Host, run: str) -> None:
        self._path = _lock_path(host, run)
        self._fd = fs.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        locks.flock(self._fd, locks.LOCK_EX)

    def close(self) -> None:
        with Descriptor(self._fd), contextlib.suppress(OSError):
            fs.unlink(self._path)


def is_present(host: Host, run: str) -> bool:
    path = _lock_path(host, run)
    if locks.is_held(path):
        return True
    with contextlib.suppress(FileNotFoundError):
        fs.unlink(path)  # its owner was killed
    return False
