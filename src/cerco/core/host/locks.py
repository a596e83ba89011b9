"""Advisory locks on whole files, which last no longer than the process that holds them."""

from __future__ import annotations

import sys

from cerco.core.host import fs

if sys.platform == "win32":
    from cerco.windows_host.locking import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock
else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

__all__ = ["LOCK_EX", "LOCK_NB", "LOCK_SH", "LOCK_UN", "flock", "is_held", "try_lock"]


def try_lock(fd: int, kind: int = LOCK_EX) -> bool:
    """False if another holder stands in the way."""
    try:
        flock(fd, kind | LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: str) -> bool:
    """Whether a process has the file's exclusive lock, and so is alive."""
    try:
        with open(path, "rb", opener=fs.open) as file:
            flock(file.fileno(), LOCK_SH | LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
