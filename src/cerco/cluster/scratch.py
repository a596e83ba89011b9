"""Folders for Ray's files and for workspaces, which go when their process does.

Each is locked by the process that made it. A janitor, which is no child of that process, waits
for it to end and removes the folder. What a janitor missed, the next process to start removes.
"""

import contextlib
import os
import stat
import subprocess
import sys
import time
from collections.abc import Iterable

from cerco import CercoError
from cerco.cluster.errors import ClusterError
from cerco.core.host import fs, locks
from cerco.core.host.files import Descriptor, read_small, remove_tree
from cerco.core.host.folders import Host

_OUTSIDE = "outside"  # lists what else goes with the folder
# A shell does the waiting, since it takes a tenth of Python's memory.
_JANITOR = 'exec 3<&0; (read _ <&3; exec "$0" -P -m cerco.cluster.scratch "$1") &'
_TRIES = 50


def root() -> str:
    """One place for the account, whatever $TMPDIR says, so that each job can be kept from all
    the others. Under /tmp it is also out of sight of the account's other sandboxes."""
    return f"{os.path.realpath('/tmp')}/cerco-cluster-{fs.geteuid()}"


class Scratch:
    """A locked folder under `root()`, which is removed when this process ends."""

    def __init__(self) -> None:
        with _open_root() as above:
            locks.flock(above, locks.LOCK_EX)  # or a sweep could take the new folder for dead
            for name in os.listdir(above):
                with contextlib.suppress(OSError):
                    _remove_once_free(f"{root()}/{name}", locks.LOCK_NB)
            self.path = f"{root()}/{os.urandom(4).hex()}"  # short, for Ray's sockets
            os.mkdir(self.path, 0o700)
            self._lock = os.open(self.path, os.O_RDONLY)
            locks.flock(self._lock, locks.LOCK_EX)
        waiting, self._lifeline = os.pipe()
        with Descriptor(waiting):
            argv, null = ["/bin/sh", "-c", _JANITOR, sys.executable, self.path], subprocess.DEVNULL
            subprocess.run(
                argv, stdin=waiting, stdout=null, stderr=null, cwd="/", start_new_session=True
            )

    def also_remove(self, paths: Iterable[str]) -> None:
        with open(f"{self.path}/{_OUTSIDE}", "ab") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in paths))

    def empty(self) -> None:
        _empty(self.path)


def _open_root() -> Descriptor:
    with contextlib.suppress(FileExistsError):
        os.mkdir(root(), 0o700)
    status = os.lstat(root())
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != fs.geteuid() or status.st_mode & 0o77:
        raise ClusterError(f"{root()} is not a folder that only this account can open. Remove it.")
    return Descriptor(os.open(root(), os.O_RDONLY | fs.O_NOFOLLOW))


def _empty(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path in read_small(f"{folder}/{_OUTSIDE}", 1 << 20).split(b"\0")[:-1]:
            remove_tree(os.fsdecode(path))
    for name in os.listdir(folder):
        remove_tree(f"{folder}/{name}")


def _remove_once_free(folder: str, waiting: int) -> None:
    with Descriptor(os.open(folder, os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW)) as fd:
        locks.flock(fd, locks.LOCK_EX | waiting)
        if os.path.exists(f"{folder}/{_OUTSIDE}"):
            from cerco.api.hosting import finish_crashed_runs

            # First, since it may move what the job wrote into quarantine.
            with contextlib.suppress(CercoError):
                finish_crashed_runs(Host.current())
        _empty(folder)
        os.rmdir(folder)


def _clear_up(folder: str) -> None:
    for _ in range(_TRIES):
        with contextlib.suppress(OSError):  # processes that are about to end may still write there
            _remove_once_free(folder, 0)
        if not os.path.lexists(folder):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    _clear_up(sys.argv[1])
