"""Copying between the caller's descriptors and pipes of the command's own.

A command never gets the caller's descriptor. Through /proc/self/fd it could reopen a read-only
file for writing, or write into the pipe that feeds the caller's shell; it could aim a socket
elsewhere.
"""

import _socket
import _thread
import fcntl
import os
import select
import stat
import sys
import time

from cerco.backends.linux.init.kernel import libc, words
from cerco.host.files import write_all

_CHUNK = 1 << 20
_PAGE = 4096
_FIONREAD = 0x541B
_SPLICE_F_NONBLOCK = 2
_NULL_DEVICE = os.makedev(1, 3)


def is_null(fd: int) -> bool:
    status = os.fstat(fd)
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == _NULL_DEVICE


def seconds_until(deadline: float | None) -> float | None:
    """How long to wait for output to be delivered: at least a second."""
    return None if deadline is None else max(1, deadline - time.monotonic())


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, _FIONREAD, bytes(4)), sys.byteorder)


class OutputRelay:
    """Copies a pipe to `destination`, or to nowhere, until its last writer closes it."""

    def __init__(self, pipe: int, destination: int | None) -> None:
        self._pipe = pipe
        try:
            self._destination = None if destination is None else os.dup(destination)
        except OSError:
            os.close(pipe)
            raise
        os.set_blocking(pipe, False)
        self._taken = self._copied = 0
        self.error: OSError | None = None
        self._state = _thread.allocate_lock()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._copy, ())

    def _copy(self) -> None:
        try:
            while chunk := self._take():
                if self._destination is not None:
                    write_all(self._destination, chunk)
                self._copied = self._taken
        except BrokenPipeError:
            pass  # closing our end passes the news on, as SIGPIPE
        except OSError as error:
            self.error = error
        finally:
            with self._state:
                os.close(self._pipe)
                if self._destination is not None:
                    os.close(self._destination)
                self._running.release()

    def _take(self) -> bytes:
        """Under the lock, so that `flush` finds every byte either in the pipe or counted."""
        while True:
            try:
                with self._state:
                    chunk = os.read(self._pipe, 1 << 16)
                    self._taken += len(chunk)
                return chunk
            except BlockingIOError:
                poll = select.poll()
                poll.register(self._pipe, select.POLLIN)
                poll.poll()

    def flush(self, seconds: float | None = None) -> None:
        """Wait for what has been written so far. A background process may keep the pipe open."""
        with self._state:
            if not self._running.locked():
                return
            written = _unread(self._pipe) + self._taken
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self._running.acquire(timeout=0.05):
            is_late = deadline is not None and time.monotonic() > deadline
            if is_late or self._copied >= min(written, self._taken + self._left()):
                return
        self._running.release()

    def copy_of_pipe(self) -> int | None:
        """None once it has no writer, or nowhere to go."""
        with self._state:
            return os.dup(self._pipe) if self._running.locked() else None

    def _left(self) -> int:
        with self._state:
            return _unread(self._pipe) if self._running.locked() else 0


class InputRelay:
    """Feeds a pipe from `source`. A command that reads nothing takes nothing from it, so that
    `while read line; do cerco run ...; done` works."""

    def __init__(self, source: int) -> None:
        self._source = os.dup(source)
        self.pipe, self._feed = os.pipe()
        os.set_blocking(self._feed, False)
        self._mode = os.fstat(source).st_mode
        self._sent = self._peeked = 0
        self._start = os.lseek(source, 0, os.SEEK_CUR) if stat.S_ISREG(self._mode) else None
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._copy, ())

    def close(self) -> None:
        """Gives back what the command left unread, where the source allows it."""
        os.eventfd_write(self._stop, 1)
        self._running.acquire()
        unread = _unread(self.pipe)
        if self._start is not None:
            os.lseek(self._source, self._start + max(0, self._sent - unread), os.SEEK_SET)
        elif self._peeked > unread:
            self._drop_peeked(self._peeked - unread)
        for fd in (self._source, self.pipe, self._stop):
            os.close(fd)

    def _copy(self) -> None:
        try:
            if self._can_peek() and not self._wait_for_first_read():
                return
            while self._wait(self._source, select.POLLIN) and (chunk := self._next()):
                view = memoryview(chunk)
                while view:
                    if not self._wait(self._feed, select.POLLOUT):
                        return
                    written = os.write(self._feed, view)
                    view, self._sent = view[written:], self._sent + written
        except OSError:
            return  # the command sees the end of its input
        finally:
            os.close(self._feed)
            self._running.release()

    def _next(self) -> bytes:
        if self._start is None:
            return os.read(self._source, 1 << 16)
        return os.pread(self._source, _CHUNK, self._start + self._sent)

    def _can_peek(self) -> bool:
        if not stat.S_ISSOCK(self._mode):
            return stat.S_ISFIFO(self._mode)
        kind, size = bytearray(8), bytearray(words(4, 0, size=4))
        libc("getsockopt", self._source, _socket.SOL_SOCKET, _socket.SO_TYPE, kind, size)
        return int.from_bytes(kind[:4], sys.byteorder) == _socket.SOCK_STREAM

    def _offer_copy(self) -> int:
        if stat.S_ISFIFO(self._mode):
            return libc("tee", self._source, self._feed, _PAGE, _SPLICE_F_NONBLOCK)
        page = bytearray(_PAGE)
        size = libc("recv", self._source, page, _PAGE, _socket.MSG_PEEK | _socket.MSG_DONTWAIT)
        return os.write(self._feed, page[:size])

    def _wait_for_first_read(self) -> bool:
        """Offers a copy of the first bytes, in a pipe so small that poll tells when it is read."""
        usual = fcntl.fcntl(self._feed, fcntl.F_GETPIPE_SZ)
        fcntl.fcntl(self._feed, fcntl.F_SETPIPE_SZ, _PAGE)
        if not self._wait(self._source, select.POLLIN):
            return False
        self._peeked = self._offer_copy()
        if not self._wait(self._feed, select.POLLOUT):
            return False
        self._drop_peeked(self._peeked)
        try:
            fcntl.fcntl(self._feed, fcntl.F_SETPIPE_SZ, usual)
        except PermissionError:
            return True  # the user has too many pipes; it is only slower
        return True

    def _drop_peeked(self, size: int) -> None:
        self._peeked = 0
        if size := min(size, _unread(self._source)):
            os.read(self._source, size)

    def _wait(self, fd: int, event: int) -> bool:
        poll = select.poll()
        poll.register(fd, event)
        poll.register(self._stop, select.POLLIN)
        return all(ready != self._stop for ready, _ in poll.poll())


class Stdio:
    """A command's three descriptors, and the relays behind them."""

    def __init__(self) -> None:
        self.fds: list[int | None] = []
        self._theirs: list[int] = []
        self._input: InputRelay | None = None
        self._outputs: dict[tuple[int, int], tuple[OutputRelay, int]] = {}

    def add_terminal(self) -> None:
        self.fds.append(None)

    def add_null(self) -> None:
        self._hand_over(os.open(os.devnull, os.O_RDWR))

    def add_same_as_last(self) -> None:
        self.fds.append(self.fds[-1])

    def add_pipe(self) -> int:
        """Returns the caller's end."""
        read, write = os.pipe()
        ours, theirs = (read, write) if self.fds else (write, read)
        self._hand_over(theirs)
        return ours

    def add_relayed(self, fd: int) -> None:
        if is_null(fd):
            self.add_null()
        elif not self.fds:
            self._input = InputRelay(fd)
            self.fds.append(self._input.pipe)
        else:
            status = os.fstat(fd)
            # One pipe for `2>&1` keeps the order of the lines.
            if shared := self._outputs.get((status.st_dev, status.st_ino)):
                self.fds.append(shared[1])
            else:
                relay = OutputRelay(self.add_pipe(), fd)
                self._outputs[status.st_dev, status.st_ino] = (relay, self._theirs[-1])

    def _hand_over(self, fd: int) -> None:
        self.fds.append(fd)
        self._theirs.append(fd)

    def release(self) -> None:
        """Close the command's ends, once it has its own copies."""
        while self._theirs:
            os.close(self._theirs.pop())

    def open_outputs(self) -> list[int]:
        """Copies of the pipes that something inside may still write to."""
        copies = (relay.copy_of_pipe() for relay, _ in self._outputs.values())
        return [fd for fd in copies if fd is not None]

    def finish(self, seconds: float | None = None) -> OSError | None:
        """Returns the error, if output could not be delivered."""
        self.release()
        if self._input:
            self._input.close()
            self._input = None
        for relay, _ in self._outputs.values():
            relay.flush(seconds)
        return next((relay.error for relay, _ in self._outputs.values() if relay.error), None)
