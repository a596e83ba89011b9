"""Taking restore points while a run goes on, on a thread of its own and at a bounded cost."""

from __future__ import annotations

import contextlib
import time
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

from cerco.errors import CercoError

INTERVAL = 20.0
SHARE_OF_A_CORE = 0.02


def wait_after(cost: float) -> float:
    """`cost` is the processor time of the last look."""
    return max(INTERVAL, cost / SHARE_OF_A_CORE)


class PointTimer:
    def __init__(self, look: Callable[[], None]) -> None:
        self._look = look
        self._looking, self._ended = allocate_lock(), allocate_lock()
        self._ended.acquire()
        self._is_stopped = False
        start_new_thread(self._keep_looking, ())

    def pause(self) -> None:
        """Waits out any look, since a process that is to be stopped must not hold the lock."""
        self._looking.acquire()

    def resume(self) -> None:
        self._looking.release()

    def stop(self) -> None:
        """A look that is under way goes on to its end."""
        if not self._is_stopped:
            self._is_stopped = True
            self._ended.release()

    def _keep_looking(self) -> None:
        cost = 0.0
        while not self._ended.acquire(timeout=wait_after(cost)):
            start = time.thread_time()
            # If the store is busy or the disk is full, a later look may do better.
            with self._looking, contextlib.suppress(CercoError, OSError):
                self._look()
            cost = time.thread_time() - start
