"""Feeding and draining a command's pipes, with bounded memory."""

import os
import sys
import time
from collections.abc import Callable, Sequence

from cerco.api.relay import pipes
from cerco.core.host.text import without_split_end, without_split_start

MAX_OUTPUT = 64 << 20
# After a command ends, how long its background processes get to finish writing.
_LINGER_SECONDS = 0.1
_CHUNK = 1 << 16


class Capture:
    """Up to `limit` bytes of a stream, of which the last `tail` are from its end."""

    def __init__(self, limit: int, tail: int) -> None:
        self._head_size, self._tail_size = limit - tail, tail
        self._head, self._tail = bytearray(), bytearray()
        self.cut = 0

    def add(self, chunk: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += chunk[:room]
        if len(chunk) > room:
            self._tail += chunk[room:]
            over = max(0, len(self._tail) - self._tail_size)
            del self._tail[:over]
            self.cut += over

    def finish(self) -> bytes:
        """A line between a head and a tail says what is missing, and no character is split."""
        if not (self.cut and self._tail):
            return bytes(self._head + self._tail if self._tail else self._head)
        head, tail = without_split_end(bytes(self._head)), without_split_start(bytes(self._tail))
        self.cut += len(self._head) + len(self._tail) - len(head) - len(tail)
        self._head, self._tail = bytearray(head), bytearray(tail)
        return head + b"\n[... %d bytes cut ...]\n" % self.cut + tail if head else tail


class PipeExchange:
    """Owns the caller's ends of up to three pipes."""

    def __init__(self, ends: Sequence[int | None], data: bytes, limit: int, tail: int = 0) -> None:
        self._data = memoryview(data)
        self._stdin = ends[0]
        self._captured = (Capture(limit, tail), Capture(limit, tail))
        self._open = {
            fd: kept for fd, kept in zip(ends[1:], self._captured, strict=True) if fd is not None
        }
        self._poll = pipes.PipePoll()
        for fd in self._open:
            self._poll.add_readable(fd)
        if self._stdin is None:
            return
        if sys.platform == "win32":
            pipes.feed(self._stdin, data)
            self._stdin = None
        else:
            pipes.stop_blocking(self._stdin)
            self._poll.add_writable(self._stdin)

    def pump_until(self, socket: int, deadline: float | None) -> bool:
        """Whether `socket` became readable before the deadline."""
        while True:
            left = 3600 if deadline is None else min(3600, deadline - time.monotonic())
            if self._pump(left, socket):
                return True
            if left <= 0:
                return False

    @property
    def cut(self) -> tuple[int, int]:
        """How many bytes were left out of stdout and of stderr."""
        return self._captured[0].cut, self._captured[1].cut

    def drain(self, adopt: Callable[[int], None], *, to_the_end: bool) -> tuple[bytes, bytes]:
        """What was written, once the command has ended. `adopt` gets the pipes that stay open.

        A terminal's output is read `to_the_end`, as its relay closes the pipe.
        """
        self._close_stdin()
        while to_the_end and self._open:
            self._pump(3600)
        if self._open:
            self._linger()
        while self._open:
            adopt(self._open.popitem()[0])
        return self._captured[0].finish(), self._captured[1].finish()

    def _linger(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._open and (left := deadline - time.monotonic()) > 0:
            self._pump(left)
        for _ in range(16):  # a pipe holds at most this many chunks, however late we are
            if self._open:
                self._pump(0)

    def close(self) -> None:
        self._close_stdin()
        while self._open:
            os.close(self._open.popitem()[0])

    def _pump(self, seconds: float, socket: int | None = None) -> bool:
        ready, is_readable = self._poll.wait(seconds, socket)
        for fd in ready:
            if fd == self._stdin:
                self._feed(fd)
            elif fd in self._open:
                self._read(fd)
        return is_readable

    def _feed(self, fd: int) -> None:
        try:
            self._data = self._data[os.write(fd, self._data[:_CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._data = memoryview(b"")
        if not self._data:
            self._close_stdin()

    def _read(self, fd: int) -> None:
        self._open[fd].add(chunk := pipes.read_now(fd, _CHUNK))
        if not chunk:
            self._poll.remove(fd)
            del self._open[fd]
            os.close(fd)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            self._poll.remove(self._stdin)
            os.close(self._stdin)
            self._stdin = None
