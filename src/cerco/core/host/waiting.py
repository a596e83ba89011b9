"""`select.poll` for every system. Windows can wait only for sockets."""

from __future__ import annotations

import select
import sys
import time

POLLIN, POLLOUT = 1, 4
_FD_SETSIZE = 1024


class SelectPoll:
    """Windows has no `poll`, and on macOS it cannot wait for a terminal."""

    def __init__(self) -> None:
        self._wanted: dict[int, int] = {}

    def register(self, fd: int, events: int) -> None:
        self._wanted[fd] = events

    def unregister(self, fd: int) -> None:
        del self._wanted[fd]

    def poll(self, milliseconds: float | None = None) -> list[tuple[int, int]]:
        if sys.platform != "win32" and max(self._wanted, default=0) >= _FD_SETSIZE:
            beyond_select = select.poll()
            for fd, events in self._wanted.items():
                beyond_select.register(fd, events)
            return beyond_select.poll(milliseconds)
        seconds = None if milliseconds is None else milliseconds / 1000
        readers = [fd for fd, events in self._wanted.items() if events & POLLIN]
        writers = [fd for fd, events in self._wanted.items() if events & POLLOUT]
        if not readers and not writers:  # which Windows takes for an error
            time.sleep(seconds or 0)
            return []
        readers, writers, _ = select.select(readers, writers, [], seconds)
        ready = dict.fromkeys((*readers, *writers))
        return [(fd, POLLIN * (fd in readers) | POLLOUT * (fd in writers)) for fd in ready]


if sys.platform == "linux":
    poll = select.poll
else:
    poll = SelectPoll


def is_ready(fd: int, seconds: float | None, event: int = POLLIN) -> bool:
    one = poll()
    one.register(fd, event)
    return bool(one.poll(None if seconds is None else seconds * 1000))
