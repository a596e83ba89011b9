"""Pipes on Linux and macOS: waiting for them, and feeding one from the caller's input."""

from __future__ import annotations

import _socket
import _thread
import fcntl
import os
import stat
import sys

from cerco.core.host.waiting import POLLIN, POLLOUT, poll

if sys.platform == "win32":
    raise ImportError("this module needs a POSIX system")

if sys.platform == "linux":
    from cerco.core.linux.init.kernel import libc, words

_CHUNK = 1 << 20
_PAGE = 4096
_FIONREAD = 0x541B if sys.platform == "linux" else 0x4004667F
_SPLICE_F_NONBLOCK = 2
_NULL_DEVICE = os.makedev(1, 3) if sys.platform == "linux" else os.stat(os.devnull).st_rdev

make_pipe, read_now = os.pipe, os.read
is_same_file = os.path.sameopenfile


def is_null(fd: int) -> bool:
    status = os.fstat(fd)
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == _NULL_DEVICE


def is_open_for(fd: int, *, writing: bool) -> bool:
    access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return access != (os.O_RDONLY if writing else os.O_WRONLY)


def unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, _FIONREAD, bytes(4)), sys.byteorder)


def stop_blocking(pipe: int) -> None:
    os.set_blocking(pipe, False)


class PipePoll:
    def __init__(self) -> None:
        self._poll = poll()
        self.remove = self._poll.unregister

    def add_readable(self, pipe: int) -> None:
        self._poll.register(pipe, POLLIN)

    def add_writable(self, pipe: int) -> None:
        self._poll.register(pipe, POLLOUT)

    def wait(self, seconds: float, socket: int | None = None) -> tuple[list[int], bool]:
        """The pipes that are ready, and whether `socket` is readable."""
        if socket is not None:
            self._poll.register(socket, POLLIN)
        try:
            ready = dict(self._poll.poll(max(0, seconds) * 1000))
        finally:
            if socket is not None:
                self._poll.unregister(socket)
        is_readable = socket is not None and ready.pop(socket, None) is not None
        return list(ready), is_readable


class InputRelay:
    """Feeds a pipe from `source`. A command that reads nothing takes nothing from it, so that
    `while read line; do cerco run ...; done` works. On macOS that holds only for a file."""

    def __init__(self, source: int) -> None:
        self._source = os.dup(source)
        self.pipe, self._feed = os.pipe()
        os.set_blocking(self._feed, False)
        self._mode = os.fstat(source).st_mode
        self._sent = self._peeked = 0
        self._start = os.lseek(source, 0, os.SEEK_CUR) if stat.S_ISREG(self._mode) else None
        self._stop, self._stopper = os.pipe()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._copy, ())

    def close(self) -> None:
        """Gives back what the command left unread, where the source allows it."""
        os.write(self._stopper, b".")
        self._running.acquire()
        left = unread(self.pipe)
        if self._start is not None:
            os.lseek(self._source, self._start + max(0, self._sent - left), os.SEEK_SET)
        elif self._peeked > left:
            self._drop_peeked(self._peeked - left)
        for fd in (self._source, self.pipe, self._stop, self._stopper):
            os.close(fd)

    def _copy(self) -> None:
        try:
            if sys.platform == "linux" and self._can_peek() and not self._wait_for_first_read():
                return
            while self._wait(self._source, POLLIN) and (chunk := self._next()):
                view = memoryview(chunk)
                while view:
                    if not self._wait(self._feed, POLLOUT):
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

    if sys.platform == "linux":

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
            """Offers a copy of the first bytes, in a pipe so small that poll tells of a read."""
            usual = fcntl.fcntl(self._feed, fcntl.F_GETPIPE_SZ)
            fcntl.fcntl(self._feed, fcntl.F_SETPIPE_SZ, _PAGE)
            if not self._wait(self._source, POLLIN):
                return False
            self._peeked = self._offer_copy()
            if not self._wait(self._feed, POLLOUT):
                return False
            self._drop_peeked(self._peeked)
            try:
                fcntl.fcntl(self._feed, fcntl.F_SETPIPE_SZ, usual)
            except PermissionError:
                return True  # the user has too many pipes; it is only slower
            return True

    def _drop_peeked(self, size: int) -> None:
        self._peeked = 0
        if size := min(size, unread(self._source)):
            os.read(self._source, size)

    def _wait(self, fd: int, event: int) -> bool:
        both = poll()
        both.register(fd, event)
        both.register(self._stop, POLLIN)
        return all(ready != self._stop for ready, _ in both.poll())
