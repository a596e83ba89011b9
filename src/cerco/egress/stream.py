"""A connection whose first bytes can be looked at and put back, in the clear or under TLS."""

import contextlib
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cerco.host import waiting

if TYPE_CHECKING:
    import ssl

CHUNK = 1 << 16
_LOOPBACK_BUFFER = 1 << 18
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

Value = TypeVar("Value")


def tune_for_loopback(connection: socket.socket) -> None:
    """With no distance to cover, large buffers only spill the CPU's cache, and pacing only waits.

    Call it before the socket connects or listens.
    """
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LOOPBACK_BUFFER)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOOPBACK_BUFFER)
        if hasattr(socket, "TCP_CONGESTION"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = b""

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are the socket's, so that the kernel can move them."""
        return True

    def holds_data(self) -> bool:
        """Whether `receive` has something to give that polling the socket would not show."""
        return bool(self.unread)

    def receive(self, deadline: float | None = None) -> bytes:
        """Empty at the end. Raises TimeoutError once `time.monotonic` passes the deadline."""
        if self.unread:
            data, self.unread = self.unread, b""
            return data
        return self._receive(deadline)

    def _receive(self, deadline: float | None) -> bytes:
        if deadline is not None and not _poll([self], deadline):
            raise TimeoutError
        return self.socket.recv(CHUNK)

    def peek(self, size: int, deadline: float | None) -> bytes:
        """At least `size` bytes, unless the stream ends first. They stay unread."""
        while len(self.unread) < size and (data := self._receive(deadline)):
            self.unread += data
        return self.unread

    def exactly(self, size: int, deadline: float) -> bytes:
        if len(self.peek(size, deadline)) < size:
            raise EOFError
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    def send(self, data: bytes) -> None:
        if data:
            self.socket.sendall(data, _NO_SIGNAL)

    def stop_receiving(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)
        self._wake()

    def end_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        """Wakes every thread that waits on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._wake()

    def _wake(self) -> None:
        if sys.platform == "win32":  # where `shutdown` leaves a thread blocked in `recv`
            from cerco.host.windows.nt import cancel_waits

            cancel_waits(self.socket.fileno())


class TlsStream(Stream):
    """TLS over any stream. One thread may receive while another sends."""

    def __init__(
        self, inner: Stream, context: "ssl.SSLContext", server_name: str | None, deadline: float
    ) -> None:
        """Shakes hands: as the client if there is a `server_name`, else as the server."""
        import ssl

        super().__init__(inner.socket)
        self._inner, self._incoming, self._outgoing = inner, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._state, self._sending = threading.Lock(), threading.Lock()
        self._has_ended = False
        self._drive(self._tls.do_handshake, deadline)

    @property
    def is_plain(self) -> bool:
        return False

    def holds_data(self) -> bool:
        """Decrypts what has arrived, which may be only part of a record, or a session ticket."""
        try:
            self.peek(1, 0)
        except TimeoutError:
            return False
        except OSError:
            self._has_ended = True
        return True

    def _receive(self, deadline: float | None) -> bytes:
        import ssl

        data = b""
        if not self._has_ended:
            with contextlib.suppress(ssl.SSLZeroReturnError, ssl.SSLEOFError):
                data = self._drive(lambda: self._tls.read(CHUNK), deadline)
        self._has_ended = not data
        return data

    def send(self, data: bytes) -> None:
        with self._state:
            self._tls.write(data)
        self._flush()

    def end_sending(self) -> None:
        with self._state:
            # `unwrap` also reads, and would fail on data that the other direction still needs.
            arrived = self._incoming.read()
            with contextlib.suppress(OSError):
                self._tls.unwrap()
            if arrived:
                self._incoming.write(arrived)
        with contextlib.suppress(OSError):
            self._flush()
        self._inner.end_sending()

    def _drive(self, step: Callable[[], Value], deadline: float | None) -> Value:
        import ssl

        while True:
            is_ours = False
            try:
                with self._state:
                    before = self._outgoing.pending
                    try:
                        return step()
                    finally:
                        is_ours = self._outgoing.pending > before
            except ssl.SSLWantReadError:
                pass
            finally:
                if is_ours:  # to wait on the sender's data could stall both directions
                    self._flush()
            data = self._inner.receive(deadline)
            with self._state:
                self._incoming.write(data) if data else self._incoming.write_eof()

    def _flush(self) -> None:
        if self._outgoing.pending:
            with self._sending:
                with self._state:
                    data = self._outgoing.read()
                self._inner.send(data)


def first_readable(streams: list[Stream], deadline: float | None) -> Stream | None:
    """The first of them that has data or has ended; None once the deadline has passed."""
    while True:
        holding = [stream for stream in streams if stream.holds_data()]
        ready = _poll(streams, 0 if holding else deadline)
        for stream in streams:
            if stream in holding or (stream.is_plain and stream in ready):
                return stream
        if not ready:
            return None


def _poll(streams: list[Stream], deadline: float | None) -> list[Stream]:
    poll = waiting.poll()
    for stream in streams:
        poll.register(stream.socket.fileno(), waiting.POLLIN)
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    ready = dict(poll.poll(None if seconds is None else seconds * 1000))
    return [stream for stream in streams if stream.socket.fileno() in ready]
