"""A connection whose first bytes can be looked at and put back, in the clear or under TLS.

How a stream ends is part of what it says: a clean end means that the data is whole, and a reset
that it may be cut. So a stream remembers that it broke, and can be ended in either way.
"""

import contextlib
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from cerco.core.host import waiting

if TYPE_CHECKING:
    import ssl

CHUNK = 1 << 16
_LOOPBACK_BUFFER = 1 << 18
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_TCP_NOTSENT_LOWAT = {"linux": 25, "darwin": 0x201}.get(sys.platform)  # netinet/tcp.h
_DELIVERY_SECONDS = 120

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
        self.is_broken = False  # what it receives has ended, and not cleanly
        self.lacks_close_notify = False  # its TLS ended without the closing alert
        self.is_done_sending = False
        self._was_reset = False  # as the thread that sends found out
        self._in_send = threading.Lock()

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are the socket's, so that the kernel can move them."""
        return True

    def holds_data(self) -> bool:
        """Whether `receive` has something to give that polling the socket would not show."""
        return bool(self.unread)

    def receive(self, deadline: float | None = None) -> bytes:
        """Returns b"" at the end. Raises TimeoutError once `time.monotonic` passes the deadline."""
        if self.unread:
            data, self.unread = self.unread, b""
            return data
        return self._receive(deadline)

    def _receive(self, deadline: float | None) -> bytes:
        if deadline is not None and not _poll([self], deadline):
            raise TimeoutError
        return self.receive_with(lambda: self.socket.recv(CHUNK))

    def receive_with(self, read: Callable[[], Value]) -> Value:
        """Call `read` on the socket, and raise OSError for an end that is not a clean one."""
        try:
            if not self.is_broken:
                received = read()
                if received or self._has_ended_cleanly():
                    return received
        except OSError:
            self.is_broken = True
            raise
        self.is_broken = True
        raise ConnectionResetError

    def _has_ended_cleanly(self) -> bool:
        """The kernel reports a reset once. If a sender was told, a receiver sees a plain end."""
        try:
            self.socket.getpeername()
        except OSError:
            with self._in_send:  # nothing can block on a dead connection, so this is brief
                return not (self._was_reset or self.is_broken)
        return not self.is_broken

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Every write to the socket is made within this."""
        with self._in_send:
            try:
                yield
            except OSError as error:
                # EPIPE follows a clean end, after which the peer's data is whole.
                self._was_reset |= not isinstance(error, BrokenPipeError)
                raise

    def peek(self, size: int, deadline: float | None) -> bytes:
        """Returns at least `size` bytes, unless the stream ends first. They stay unread."""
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
            with self.sending():
                self.socket.sendall(data, _NO_SIGNAL)

    def stop_receiving(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)
        self._wake()

    def end_sending(self, like: "Stream | None" = None) -> None:
        """Sends a clean end. `like` is the stream whose end this passes on."""
        self.is_done_sending = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def break_off(self) -> None:
        """Sends a reset. It waits for queued data to leave, which the reset would discard."""
        if _TCP_NOTSENT_LOWAT and not self.is_broken:
            with contextlib.suppress(OSError, ValueError):
                self.socket.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 1)
                poll = waiting.poll()
                poll.register(self.socket.fileno(), waiting.POLLOUT)
                poll.poll(_DELIVERY_SECONDS * 1000)
        self.abort()

    def abort(self) -> None:
        """Sends a reset at once, and wakes every thread that waits. Any thread may call this."""
        self.is_broken = True
        # After a clean end there is nothing to take back, and what is queued must still go out.
        if not self.is_done_sending:
            with contextlib.suppress(OSError):  # closing then sends the reset
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
            if _disconnect(self.socket):
                return
        # Only SHUT_WR wakes a blocked sender. The end that it queues waits behind unsent data.
        how = socket.SHUT_RDWR if self._in_send.locked() else socket.SHUT_RD
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)
        self._wake()

    def _wake(self) -> None:
        if sys.platform == "win32":  # where `shutdown` leaves a thread blocked in `recv`
            from cerco.windows_host.nt import cancel_waits

            cancel_waits(self.socket.fileno())


def _disconnect(connection: socket.socket) -> bool:
    """Reset it now, even if a forked copy of this process holds it too. Only Linux can."""
    if sys.platform != "linux":
        return False
    import ctypes

    unspecified = bytes(16)  # AF_UNSPEC, which the socket module cannot spell; see connect(2)
    return not ctypes.CDLL(None).connect(connection.fileno(), unspecified, len(unspecified))


class TlsStream(Stream):
    """TLS over any stream. One thread may receive while another sends."""

    def __init__(
        self, inner: Stream, context: "ssl.SSLContext", server_name: str | None, deadline: float
    ) -> None:
        """Shakes hands: as the client if there is a `server_name`, else as the server."""
        import ssl

        super().__init__(inner.socket)
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._state = threading.Lock()  # guards the TLS object and its two buffers
        self._sending = threading.Lock()  # keeps the records in order on the way out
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
            pass  # `receive` raises it again
        return True

    def _receive(self, deadline: float | None) -> bytes:
        import ssl

        if self.is_broken:
            raise ConnectionResetError
        data = b""
        try:
            if not self._has_ended:
                data = self._drive(lambda: self._tls.read(CHUNK), deadline)
        except ssl.SSLZeroReturnError:
            pass
        except ssl.SSLEOFError:
            self.lacks_close_notify = True
        except OSError as error:
            self.is_broken = self._inner.is_broken or isinstance(error, ssl.SSLError)
            raise
        self._has_ended = not data
        return data

    def send(self, data: bytes) -> None:
        with self._state:
            self._tls.write(data)
        self._flush()

    def end_sending(self, like: Stream | None = None) -> None:
        # Whether data is whole without the closing alert is for the peer to judge, not for us.
        if not (like and like.lacks_close_notify):
            self._send_close_notify()
        self.is_done_sending = True
        self._inner.end_sending()

    def break_off(self) -> None:
        self._inner.break_off()
        self.is_broken = True

    def abort(self) -> None:
        self.is_broken = True
        self._inner.abort()

    def _send_close_notify(self) -> None:
        with self._state:
            # `unwrap` also reads, and would fail on data that the other direction still needs.
            arrived = self._incoming.read()
            with contextlib.suppress(OSError):
                self._tls.unwrap()
            if arrived:
                self._incoming.write(arrived)
        with contextlib.suppress(OSError):
            self._flush()

    def _drive(self, step: Callable[[], Value], deadline: float | None) -> Value:
        """Repeats a TLS operation, and feeds it from the peer, until it completes."""
        import ssl

        while True:
            has_output = False
            try:
                with self._state:
                    before = self._outgoing.pending
                    try:
                        return step()
                    finally:
                        has_output = self._outgoing.pending > before
            except ssl.SSLWantReadError:
                pass
            finally:
                if has_output:  # to wait on the sender's data could stall both directions
                    self._flush()
            data = self._inner.receive(deadline)
            if not data:  # some versions of Python would have OpenSSL take this for the alert
                raise ssl.SSLEOFError
            with self._state:
                self._incoming.write(data)

    def _flush(self) -> None:
        if self._outgoing.pending:
            with self._sending:
                with self._state:
                    data = self._outgoing.read()
                self._inner.send(data)


def first_readable(streams: list[Stream], deadline: float | None) -> Stream | None:
    """Returns the first stream that has data or has ended, or None after the deadline."""
    while True:
        holding = [stream for stream in streams if stream.holds_data()]
        ready = _poll(streams, 0 if holding else deadline)
        for stream in streams:
            if stream in holding or (stream.is_plain and stream in ready):
                return stream
        if not ready:
            return None


def await_final_data(inside: Stream, outside: Stream, deadline: float) -> None:
    """As the sandbox closes, give what it said last, and its clean end, time to be passed on."""
    with contextlib.suppress(OSError, ValueError):  # its own thread has closed it meanwhile
        while not (outside.is_done_sending or outside.is_broken) and _poll([inside], 0):
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)


def _poll(streams: list[Stream], deadline: float | None) -> list[Stream]:
    poll = waiting.poll()
    for stream in streams:
        poll.register(stream.socket.fileno(), waiting.POLLIN)
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    ready = dict(poll.poll(None if seconds is None else seconds * 1000))
    return [stream for stream in streams if stream.socket.fileno() in ready]
