"""Checks a large workspace against the scan cache on a second core.

Threads would only fight over the interpreter's lock, so this forks, which only the command line may
do. The check before a run then overlaps the sandbox's start, and the one after it is halved.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable

from cerco.core.host import fs
from cerco.undo.scan_cache import LARGE_CACHE, ScanCache, load_scan_cache
from cerco.undo.store import CheckpointStore


class _Child:
    def __init__(self, check: Callable[[], bool]) -> None:
        self._pid = -1
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._pid = os.fork()
        if self._pid == 0:
            try:
                os._exit(0 if check() else 1)
            finally:
                os._exit(2)

    def answer(self) -> bool | None:
        """Waits for the child. Returns None if it failed, never started or was asked before."""
        pid, self._pid = self._pid, -1
        with contextlib.suppress(ChildProcessError):
            if pid > 0:
                return {0: True, 1: False}.get(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return None


class ParallelCheck:
    def __init__(self, state_folder: str, workspace: str) -> None:
        """Starts the first check at once."""
        store = CheckpointStore(state_folder, workspace)
        self._store, self._version = store, self._version_of(store)
        self._child = None
        if self._version:
            self._child = _Child(lambda: load_scan_cache(store).is_current(store.workspace))

    def is_current(self, cache: ScanCache) -> bool:
        """The store must be locked."""
        workspace, version = self._store.workspace, self._version_of(self._store)
        answer = self.dismiss()
        if answer is not None and version == self._version:
            return answer
        if version is None:
            return cache.is_current(workspace)
        odd, even = slice(1, None, 2), slice(0, None, 2)
        child = _Child(lambda: cache.is_current(workspace, odd))
        own, answer = cache.is_current(workspace, even), child.answer()
        return own and (cache.is_current(workspace, odd) if answer is None else answer)

    def dismiss(self) -> bool | None:
        """Waits for the first check, and returns its answer unless that was taken before."""
        return self._child.answer() if self._child else None

    @staticmethod
    def _version_of(store: CheckpointStore) -> tuple[int, int] | None:
        """Identifies the present scan cache, or returns None if that is not large."""
        with contextlib.suppress(OSError):
            status = fs.stat(f"{store.folder}/memory")
            return (status.st_ino, status.st_ctime_ns) if status.st_size > LARGE_CACHE else None
        return None
