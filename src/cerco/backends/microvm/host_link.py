"""The host's end of the link to the guest. One thread runs it, and checks every message."""

import collections
import contextlib
import itertools
import marshal
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from cerco.backends.microvm.guest.link import ALIVE, ANSWER, ORDER, READY, VirtioLink
from cerco.backends.remote.frames import PIECE, BrokenLinkError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


BOOT_SECONDS = 180
SILENCE_SECONDS = 60
_TICK_SECONDS, _STOPPED_TICK_SECONDS = 0.1, 5
_LONGEST_ANSWER = 200


class HostLink:
    """Other threads may use only `soon`, `close`, `next_number` and `settled`."""

    def __init__(
        self, fd: int, is_running: Callable[[], bool], on_end: Callable[[str], None]
    ) -> None:
        self.link = VirtioLink(fd, self._receive, PIECE)
        self.settled = threading.Event()  # the guest is ready, or never will be
        self.next_number = itertools.count(1).__next__
        self.answers: dict[int, Callable[[bytes], None]] = {}  # empty bytes mean that it has gone
        self.handlers: dict[int, Callable[[int, bytes], None]] = {}  # by kind
        self.each_turn: list[Callable[[], None]] = []
        self.each_tick: list[Callable[[], None]] = []
        self._is_running, self._on_end = is_running, on_end
        self._work: collections.deque[Callable[[], object]] = collections.deque()
        self._lock = threading.Lock()
        self._has_ended = False
        self._silence = 0.0  # seconds for which the guest has run without a sign of life
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self.link.watched[self._bell] = self._do_work
        self._thread = threading.Thread(target=self._run, name="cerco-microvm", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def soon(self, work: Callable[[], object]) -> bool:
        """Queues work for the link's thread. Returns False if that has ended."""
        with self._lock:
            if not self._has_ended:
                self._work.append(work)
                os.eventfd_write(self._bell, 1)
            return not self._has_ended

    def order(self, number: int, *details: object) -> None:
        self.link.send(ORDER, number, marshal.dumps(details))  # type: ignore[arg-type, unused-ignore]

    def close(self) -> None:
        def leave() -> None:
            raise BrokenLinkError

        self.soon(leave)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        # The program around us may let SIGPIPE kill it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            cause = self._serve()
        except BrokenLinkError as error:
            cause = f"the guest broke the protocol: {error}" if error.args else "QEMU ended"
        except Exception as error:
            cause = f"the link to the guest failed ({error!r})"
        try:
            self._on_end(cause)
        finally:
            self._wind_up()

    def _serve(self) -> str:
        ticked = time.monotonic()
        while True:
            self.link.turn(_TICK_SECONDS if self._is_running() else _STOPPED_TICK_SECONDS)
            for action in self.each_turn.copy():
                action()
            if (passed := time.monotonic() - ticked) < _TICK_SECONDS:
                continue
            ticked += passed
            for action in self.each_tick.copy():
                action()
            # A long gap means that this process was stopped or the machine was, not the guest.
            self._silence += min(passed, 3 * _TICK_SECONDS) if self._is_running() else 0
            if not self.settled.is_set() and self._silence > BOOT_SECONDS:
                return f"the guest did not boot within {BOOT_SECONDS} s"
            if self.settled.is_set() and self._silence > SILENCE_SECONDS:
                return f"the guest has hung: it said nothing for {SILENCE_SECONDS} s"

    def _wind_up(self) -> None:
        with self._lock:
            self._has_ended = True
            os.close(self._bell)
        while self._work:  # it may own descriptors, which are closed below
            with contextlib.suppress(Exception):
                self._work.popleft()()
        self.link.close()
        for action in self.each_turn.copy():
            action()
        for tell in list(self.answers.values()):
            tell(b"")
        self.settled.set()

    def _do_work(self) -> None:
        os.eventfd_read(self._bell)
        while self._work:
            self._work.popleft()()

    def _receive(self, kind: int, number: int, data: bytes) -> None:
        if kind in (READY, ALIVE):
            self._silence = 0
            self.settled.set()
        elif kind == ANSWER and 0 < len(data) <= _LONGEST_ANSWER:
            if tell := self.answers.get(number):
                tell(data)
        elif kind in self.handlers:
            self.handlers[kind](number, data)
        else:
            raise BrokenLinkError("a message is of no known form")
