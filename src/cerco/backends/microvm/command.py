"""Carries one command's messages and streams over the link.

To `LinuxCommand` it looks like the init's own socket.
"""

import contextlib
import fcntl
import os
import sys
import termios
import time
import tty

from cerco.backends.microvm.guest.link import LinkStream
from cerco.backends.microvm.guest.relay import TCGETS, Twins
from cerco.backends.microvm.host_link import HostLink
from cerco.backends.microvm.stdin_preview import StdinPreview
from cerco.backends.remote.frames import FULL_PIPE
from cerco.core.backend import SpawnRequest
from cerco.core.host.waiting import POLLOUT, is_ready
from cerco.core.linux.command import for_init
from cerco.core.linux.init import wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_TWIN_OF = {"source": "sink", "sink": "source", "terminal": "terminal"}


class GuestCommand:
    """It copies the request's descriptors at once. `begin` is for the thread of `HostLink`."""

    def __init__(self, host_link: HostLink, request: SpawnRequest, terminal: int | None) -> None:
        self._host_link, self._number = host_link, host_link.next_number()
        self._details = for_init(request)
        self._twins: Twins = []
        self._copies: dict[int, tuple[int, str]] = {}
        self._streams: list[LinkStream] = []
        self._input: StdinPreview | None = None
        self._ending: tuple[bytes, list[int]] | None = None
        self._is_killed = False
        self.channel, self._ours = wire.pair()
        try:
            self._copy(request, terminal)
        except BaseException:
            self.abandon()
            raise

    def begin(self) -> None:
        host_link = self._host_link
        for number, (fd, shape) in self._copies.items():
            if shape == "source":
                self._input = StdinPreview(host_link, number, fd)
                continue
            self._streams.append(LinkStream(host_link.link, number, fd, shape, FULL_PIPE))
            if shape == "terminal":
                _follow_size(host_link, number, fd)
        host_link.answers[self._number] = self._hear
        host_link.link.watched[self._ours.fileno()] = self._pass_on
        # The guest's clock drifts, and `make` compares it with the times of the host's files.
        host_link.order(0, "clock", time.time())
        host_link.order(self._number, "request", b"spawn", self._twins, self._details)

    def abandon(self) -> None:
        for fd, _ in self._copies.values():
            os.close(fd)
        self.channel.close()
        self._ours.close()

    def _copy(self, request: SpawnRequest, terminal: int | None) -> None:
        """Two outputs into one pipe share a stream, which keeps their order."""
        numbers: dict[tuple[int, int, str], int] = {}
        for fd, shape in zip(request.stdio, ("source", "sink", "sink"), strict=True):
            if fd is not None:
                status = os.fstat(fd)
                if (key := (status.st_dev, status.st_ino, shape)) not in numbers:
                    numbers[key] = self._host_link.next_number()
                    self._copies[numbers[key]] = (os.dup(fd), shape)
                self._twins.append((numbers[key], _TWIN_OF[shape], b""))
        if terminal is not None:
            number = self._host_link.next_number()
            self._copies[number] = (os.dup(terminal), "terminal")
            settings = _size_of(terminal) + fcntl.ioctl(terminal, TCGETS, bytes(64))
            self._twins.append((number, "terminal", settings))
            tty.setraw(terminal, termios.TCSANOW)  # its twin does the echoing and the signals

    def _pass_on(self) -> None:
        message = wire.receive(self._ours)[0]
        self._is_killed |= message in (b"", b"kill")
        self._host_link.order(self._number, "tell", message)
        if not message:
            self._finish()

    def _hear(self, message: bytes) -> None:
        if not message:
            self._finish()
        elif self._ending:
            return
        elif message.startswith((b"started", b"stopped")):
            if is_ready(self._ours.fileno(), 0, POLLOUT):  # which leaves room for the last one
                wire.send(self._ours, message)
        else:
            self._ending = (message, [stream.received for stream in self._streams])
            self._host_link.each_turn.append(self._end_once_written)

    def _end_once_written(self) -> None:
        """The end is told after the output, unless a kill is waiting on a stalled reader."""
        assert self._ending is not None
        message, counts = self._ending
        if self._is_killed or all(map(LinkStream.has_written, self._streams, counts)):
            wire.send(self._ours, message)
            self._finish()

    def _finish(self) -> None:
        if self._host_link.answers.pop(self._number, None):
            with contextlib.suppress(ValueError):
                self._host_link.each_turn.remove(self._end_once_written)
            del self._host_link.link.watched[self._ours.fileno()]
            self._ours.close()
            if self._input:
                self._input.withdraw()


def _size_of(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))


def _follow_size(host_link: HostLink, number: int, terminal: int) -> None:
    """Only a terminal's foreground job is told of a new size, so it has to be looked for."""
    known = b""

    def look() -> None:
        nonlocal known
        if number not in host_link.link.streams:
            host_link.each_turn.remove(look)
            return
        with contextlib.suppress(OSError):
            if (size := _size_of(terminal)) != known:
                known = size
                host_link.order(number, "resize", size)

    host_link.each_turn.append(look)
