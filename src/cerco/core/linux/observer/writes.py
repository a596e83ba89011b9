"""Reports a write that the policy refuses only if it really fails inside the sandbox.

The policy speaks of the host's files, but with mounts a write to the home folder or /tmp succeeds
in a private one. If the folder is missing there, many programs make it and try again. So such a
failure is held back for a moment, and counts only if nobody has made the folder meanwhile.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cerco.core.host.files import Descriptor
from cerco.core.host.paths import ancestors, is_within, parent_of
from cerco.core.linux.init.kernel import open_inside

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_SECONDS_IN_DOUBT = 0.5
_SECONDS_IF_ASKED = 0.05
_MOST_IN_DOUBT = 256


class _PendingFailure(NamedTuple):
    since: float
    path: str
    tell: Callable[[], None]


class FailedWrites:
    def __init__(self, root: int | None) -> None:
        """`root` is the sandbox's root folder. Without one, whatever is refused fails."""
        self._root = root
        self._doubts: list[_PendingFailure] = []  # the oldest first
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    @property
    def are_in_doubt(self) -> bool:
        return bool(self._doubts)

    def report(self, path: str, tell: Callable[[], None]) -> None:
        """Calls `tell`, now or soon, unless the write succeeds inside."""
        is_writable = self._is_writable(path)
        if is_writable is False:
            tell()
        elif is_writable is None:
            with self._lock:
                self._doubts.append(_PendingFailure(time.monotonic(), path, tell))
                if len(self._doubts) > _MOST_IN_DOUBT:
                    self._decide(self._doubts.pop(0))
                self._set_timer()

    def excuse(self, folder: str) -> None:
        """Drop the failures in a folder that is being made, as it may be gone when they are due."""
        with self._lock:
            self._doubts = [
                each for each in self._doubts if not is_within(parent_of(each.path), folder)
            ]

    def settle(self) -> None:
        """Decide all that has been reported so far, after a moment for the latest."""
        if latest := self._doubts[-1:]:
            time.sleep(max(0, latest[0].since + _SECONDS_IF_ASKED - time.monotonic()))
            self._decide_until(latest[0].since)

    def _decide_until(self, moment: float) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            while self._doubts and self._doubts[0].since <= moment:
                self._decide(self._doubts[0])
                del self._doubts[0]  # only now, so that `settle` cannot miss it
            self._set_timer()

    def _decide(self, doubt: _PendingFailure) -> None:
        if not self._is_writable(doubt.path):
            doubt.tell()

    def _set_timer(self) -> None:
        if self._doubts and self._timer is None:
            self._timer = threading.Timer(
                self._doubts[0].since + _SECONDS_IN_DOUBT - time.monotonic(),
                lambda: self._decide_until(time.monotonic() - _SECONDS_IN_DOUBT),
            )
            self._timer.daemon = True
            self._timer.start()

    def could_be_made(self, path: str) -> bool:
        """Whether a command could make the path, with the folders that are missing on the way."""
        return bool(self._first_takes_writes([path, *ancestors(path)]))

    def _is_writable(self, path: str) -> bool | None:
        """Whether a command can write the path, or None if its folder is missing inside."""
        return self._first_takes_writes([path, parent_of(path)])

    def _first_takes_writes(self, places: list[str]) -> bool | None:
        """Whether the first of these that exists inside is writable, or None if none exists."""
        if self._root is None:
            return False
        for place in places:
            try:
                with Descriptor(open_inside(self._root, os.fsencode(place))) as fd:
                    return not os.fstatvfs(fd).f_flag & os.ST_RDONLY
            except FileNotFoundError:
                continue
            except OSError:
                return False
        return None
