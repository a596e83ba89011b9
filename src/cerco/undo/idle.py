"""Records the periods in which a sandbox had no process. What changed in them is not its work.

The periods are kept in a file beside the run's record, for an undo in another process to read.
While commands follow each other too closely for a file time to fall between, nothing is written.
"""

import contextlib
import os
import struct
import sys
import time
from threading import Lock

from cerco.core.host import fs
from cerco.undo.scan_cache import TICK
from cerco.undo.store import CheckpointStore

OPEN_ENDED = 2**63 - 1

_PERIOD = struct.Struct("<qq")
_HURRIED = 2_000_000  # a period shorter than this, in nanoseconds, is not worth keeping
CLOCK_REALTIME_COARSE = 5  # linux/time.h


def _earliest_file_time() -> int:
    """No change from now on gets a time before this."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    return time.time_ns() - TICK


class IdlePeriods:
    def __init__(self, store: CheckpointStore, run_id: str) -> None:
        """The sandbox must not have run anything yet."""
        self._fd = fs.open(store.log(run_id, "idle"), os.O_WRONLY | os.O_CREAT, 0o600)
        self._lock = Lock()
        self._offset = self._running = self._begun = 0
        self._has_leftovers = self._is_published = self._is_hurried = False
        self.since: int | None = None  # None while a process may be alive
        self._rest()

    def command_begins(self) -> int | None:
        """Returns a ticket for `command_ends`."""
        with self._lock:
            if self.since is not None:
                end = _earliest_file_time()
                self._is_hurried = end < self.since + _HURRIED
                if self._is_published or not self._is_hurried:
                    self._write(self.since, end)
                if not self._is_hurried:
                    self._offset += _PERIOD.size
                self.since, self._is_published = None, False
            self._running += 1
            self._begun += 1
            return self._begun if self._running == 1 else None

    def command_ends(self, ticket: int | None, *, others_remain: bool) -> None:
        with self._lock:
            self._running -= 1
            # "None remain" is old news unless this command had the sandbox to itself.
            if others_remain or ticket == self._begun:
                self._has_leftovers = others_remain
            if not self._running and not self._has_leftovers:
                self._rest()

    def publish(self) -> None:
        """Write the present period, if that was put off."""
        with self._lock:
            self._publish()

    def close(self) -> None:
        self.publish()
        with self._lock:
            if self._fd >= 0:
                os.close(self._fd)
            self._fd = -1

    def _rest(self) -> None:
        self.since = time.time_ns()
        if not self._is_hurried:
            self._publish()

    def _publish(self) -> None:
        if self.since is not None and not self._is_published:
            self._write(self.since, OPEN_ENDED)
            self._is_published = True

    def _write(self, start: int, end: int) -> None:
        if self._fd < 0:
            return
        try:
            fs.pwrite(self._fd, _PERIOD.pack(start, end), self._offset)
        except OSError:
            # A period that stayed open would pass the agent's changes off as the person's.
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._offset)


def idle_periods(store: CheckpointStore, run_id: str) -> list[tuple[int, int]]:
    """Returns the start and end of each, oldest first."""
    try:
        with open(store.log(run_id, "idle"), "rb", opener=fs.open) as file:
            data = file.read()
    except FileNotFoundError:
        return []
    rows = _PERIOD.iter_unpack(data[: len(data) - len(data) % _PERIOD.size])
    return [(start, end) for start, end in rows if start < end]
