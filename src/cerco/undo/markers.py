"""The file that says that work on a workspace is under way, and when it was last alive."""

from __future__ import annotations

import contextlib
import os
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

from cerco.core.host import fs, locks
from cerco.core.host.files import write_all
from cerco.core.host.folders import make_own_folder
from cerco.undo import UNFINISHED
from cerco.undo.store import CheckpointStore

_BEAT_SECONDS = 0.25


def _prefix(store: CheckpointStore) -> str:
    return f"{store.state_folder}/{UNFINISHED}/{fs.path.basename(store.folder)}."


class Marker:
    """A file that its process keeps locked, and whose time a checkpoint's "beat" keeps fresh."""

    def __init__(self, store: CheckpointStore, run_id: str) -> None:
        """The store must be locked."""
        self._path = _prefix(store) + run_id
        make_own_folder(fs.path.dirname(self._path), "XDG_STATE_HOME")
        draft = f"{store.folder}/scratch/{run_id}"
        self._fd = fs.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self.on_beat: Callable[[], None] = lambda: None
        self._ended = allocate_lock()
        self._ended.acquire()
        try:
            locks.flock(self._fd, locks.LOCK_EX)
            write_all(self._fd, os.fsencode(store.workspace))
            fs.rename(draft, self._path)
        except OSError:
            self.release(is_done=True)
            raise

    def keep_beating(self) -> None:
        start_new_thread(self._beat, ())

    def _beat(self) -> None:
        while not self._ended.acquire(timeout=_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                fs.utime(self._path)
            self.on_beat()

    def release(self, *, is_done: bool) -> None:
        """Unless the work is done, the next command takes it up."""
        if self._fd >= 0:
            self._ended.release()
            with contextlib.suppress(OSError):
                (fs.unlink if is_done else fs.utime)(self._path)
            locks.flock(self._fd, locks.LOCK_UN)
            os.close(self._fd)
            self._fd = -1


def abandoned(store: CheckpointStore) -> dict[str, int]:
    """Each run whose process is gone, with the time of its last beat."""
    folder, prefix = fs.path.split(_prefix(store))
    names = fs.listdir(folder) if fs.path.isdir(folder) else []
    return {
        name.removeprefix(prefix): fs.stat(f"{folder}/{name}").st_mtime_ns
        for name in names
        if name.startswith(prefix) and abandoned_workspace(f"{folder}/{name}") is not None
    }


def clear(store: CheckpointStore, run_id: str) -> None:
    fs.unlink(_prefix(store) + run_id)


def abandoned_workspace(marker: str) -> str | None:
    """None while the marker's process lives."""
    try:
        with open(marker, "rb", opener=fs.open) as file:
            locks.flock(file.fileno(), locks.LOCK_SH | locks.LOCK_NB)
            return os.fsdecode(file.read())
    except OSError:
        return None
