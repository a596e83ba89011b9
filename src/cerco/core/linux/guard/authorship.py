"""Proves that a new file was made by the host, even though a command is running in the sandbox.

Inotify does not say who made a file, and fanotify tells only root. But the observer's listener
gets every call by which a sandbox can make a name or open a file for writing. What such a call
says its path is proves nothing, since the caller can change that. That there was no such call does:
a name that appears while none is under way was made outside, and so was whatever is written to it
until the next one.

So the sandbox is *still* once every thread that made such a call has left it, and stays so until
the next. The events that are read after a first read in that state can only be the host's.
"""

import os
import sys
import time

from cerco.core.host.files import Descriptor
from cerco.core.host.paths import ancestors
from cerco.core.linux.guard.watch import IN_CREATE, IN_MOVED_TO, Events, Watch
from cerco.core.linux.supervisor import CallTracker

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_WRITING_SECONDS = 1  # for so long after its name, a file's content counts as its maker's
_MOST_CALLERS = 256


class Authorship:
    def __init__(self, calls: CallTracker, watch: Watch, init: int | None) -> None:
        """The `init` cannot be looked into, and makes no file in a workspace."""
        self._calls, self._watch, self._init = calls, watch, init
        self._numbers = {b"%d" % number for number in calls.numbers}
        self._callers: set[int] = set()  # the threads that may still be in such a call
        self._last_turn = self._still_since = -1
        self._made: dict[str, float] = {}
        self._unread: Events = []

    def events(self) -> Events:
        """The watch's events. Once this object exists, they must be read only through it."""
        self._read()
        events, self._unread = self._unread, []
        return events

    def is_made_outside(self, path: str) -> bool:
        """Ask after reading the file, since the answer holds only up to now."""
        self._read()
        return any(each in self._made for each in (path, *ancestors(path)))

    def forget(self) -> None:
        """Forget what was proved, as the guard may have put a file of the sandbox's in place."""
        self._made, self._still_since = {}, -1

    def _read(self) -> None:
        turn = self._calls.turn
        is_still = turn == self._still_since or self._has_become_still(turn)
        events, now = self._watch.events(), time.monotonic()
        if turn == self._still_since and not (events or self._made):
            return  # nothing has happened, as is usual between two commands
        self._unread += events
        is_whole = all(path for path, _ in events)
        if is_whole and self._calls.turn == self._still_since:
            recent = (each for each in self._made.items() if now - each[1] < _WRITING_SECONDS)
            made = (path for path, mask in events if mask & (IN_CREATE | IN_MOVED_TO))
            self._made = dict(recent) | dict.fromkeys(made, now)
        else:
            self._made = {}
            self._still_since = turn if is_still and is_whole else -1

    def _has_become_still(self, turn: int) -> bool:
        while self._calls.callers:
            self._callers.add(self._calls.callers.popleft())
        is_calm = turn == self._last_turn
        self._last_turn = turn
        if is_calm or len(self._callers) > _MOST_CALLERS:  # a build must not pay for the looks
            self._callers = set(filter(self._may_be_in_call, self._callers - {self._init}))
        return is_calm and not self._callers and turn % 2 == 0 and self._calls.is_whole

    def _may_be_in_call(self, thread: int) -> bool:
        """By /proc/PID/syscall, which names the call in which a thread sleeps. See proc(5)."""
        try:
            with Descriptor(os.open(f"/proc/{thread}/syscall", os.O_RDONLY)) as fd:
                word = os.read(fd, 32).partition(b" ")[0].strip()
        except OSError:
            return _is_alive(thread)
        return word == b"running" or word in self._numbers


def _is_alive(thread: int) -> bool:
    """/proc may hide a process that has made itself unreadable."""
    try:
        os.kill(thread, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
