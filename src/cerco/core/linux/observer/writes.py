"""Keeping, of the writes that the policy refuses, those that really fail.

The policy speaks of the host's files, but with mounts a write to the home folder or /tmp succeeds
in a private one. If the folder is missing there, many programs make it and try again. So such a
failure is held back for a moment, and counts only if the folder is still missing.
"""

import os
import sys
import threading
from collections.abc import Callable

from cerco.core.host.files import Descriptor
from cerco.core.host.paths import parent_of
from cerco.core.linux.observer.screen import open_inside

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_SECONDS_IN_DOUBT = 0.05
_MOST_IN_DOUBT = 256


class FailedWrites:
    def __init__(self, root: int | None) -> None:
        """`root` is the sandbox's root folder. Without one, whatever is refused fails."""
        self._root = root
        self._in_doubt: list[tuple[str, Callable[[], None]]] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def report(self, path: str, tell: Callable[[], None]) -> None:
        """Calls `tell`, now or soon, unless the write succeeds inside."""
        is_writable = self._is_writable(path)
        if is_writable is False:
            tell()
        elif is_writable is None:
            with self._lock:
                self._in_doubt.append((path, tell))
                if self._timer is None:
                    self._timer = threading.Timer(_SECONDS_IN_DOUBT, self.settle)
                    self._timer.daemon = True
                    self._timer.start()
            if len(self._in_doubt) >= _MOST_IN_DOUBT:
                self.settle()

    def settle(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            doubts, self._in_doubt, self._timer = self._in_doubt, [], None
            for path, tell in doubts:
                if not self._is_writable(path):
                    tell()

    def _is_writable(self, path: str) -> bool | None:
        """None if its folder is missing."""
        if self._root is None:
            return False
        for place in (path, parent_of(path)):
            try:
                with Descriptor(open_inside(self._root, os.fsencode(place))) as fd:
                    return not os.fstatvfs(fd).f_flag & os.ST_RDONLY
            except FileNotFoundError:
                continue
            except OSError:
                return False
        return None
