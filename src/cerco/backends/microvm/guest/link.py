"""The multiplexer of `remote/frames.py` over the one virtio port, in a thread that never blocks.

Both ends run this. It trusts nothing that it reads: every length and every buffer has a bound.
"""

import _socket
import posix
import select
import sys

from cerco.backends.remote.frames import (
    DATA,
    END,
    ENOUGH,
    FIRST_MESSAGE,
    FULL_PIPE,
    PIECE,
    RESET,
    ROOM,
    WINDOW,
    BrokenLinkError,
    FrameReader,
    as_count,
    count_in,
    frame,
)

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# The kinds of message. An order is the host's, and marshalled; the others are the guest's.
ORDER, READY, ALIVE, ANSWER, CONNECTION, DATAGRAM, FILES_SIZE = range(FIRST_MESSAGE, 12)

PAGE = 1 << 12
_TCP_NOTSENT_LOWAT = 25  # linux/tcp.h
_BUSY, _MOST_UNSENT = 1 << 20, 1 << 26


class VirtioLink:
    def __init__(
        self, fd: int, on_message: "Callable[[int, int, bytes], None]", longest: int
    ) -> None:
        posix.set_blocking(fd, False)
        self._fd, self._on_message = fd, on_message
        self._reader, self._unsent = FrameReader(longest), bytearray()
        self.streams: dict[int, LinkStream] = {}
        self.watched: dict[int, Callable[[], None]] = {}  # called when readable

    def send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        self._unsent += frame(kind, number, data)

    def turn(self, seconds: float) -> None:
        """Wait at most this long, then do whatever can be done."""
        self._write()
        if len(self._unsent) > _MOST_UNSENT:
            raise BrokenLinkError("it does not read what it is sent")
        poll, may_read = select.poll(), len(self._unsent) < _BUSY
        poll.register(self._fd, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        watched, streams = dict(self.watched), {each.fd: each for each in self.streams.values()}
        for fd in watched:
            poll.register(fd, select.POLLIN)
        for fd, stream in streams.items():
            if (events := stream.interest(may_read)) is not None:
                poll.register(fd, events)
        ready = dict(poll.poll(seconds * 1000))
        for fd, events in ready.items():
            if fd in streams:
                streams[fd].pump(events)
        for fd in ready:
            if fd in watched and self.watched.get(fd) is watched[fd]:
                watched[fd]()
        if ready.get(self._fd, 0) & ~select.POLLOUT:
            self._read()

    def close(self) -> None:
        for stream in list(self.streams.values()):
            stream.close()

    def _write(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: posix.write(self._fd, self._unsent[:PIECE])]
        except BlockingIOError:
            return
        except OSError:
            self._unsent.clear()  # reading will tell

    def _read(self) -> None:
        for _ in range(32):  # the guest's driver gives a page at a time
            try:
                data = posix.read(self._fd, PIECE)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                raise BrokenLinkError
            self._reader.feed(data)
            for kind, number, content in iter(self._reader.next_frame, None):
                if kind >= FIRST_MESSAGE:
                    self._on_message(kind, number, content)
                elif stream := self.streams.get(number):
                    stream.take(kind, content)


class LinkStream:
    """A descriptor, which it now owns, joined to the one with the same number at the other end.

    Its `shape` is "source" or "sink" for one direction, or "socket" or "terminal" for both.
    """

    def __init__(self, link: VirtioLink, number: int, fd: int, shape: str, slack: int = 0) -> None:
        """`slack` is how far past the window the other end may go, with `empty_out`."""
        posix.set_blocking(fd, False)
        self._link, self._number, self.fd, self.shape = link, number, fd, shape
        self.is_reading, self._is_writing = shape != "sink", shape != "source"
        self._room, self._most_held = WINDOW, WINDOW + slack
        self._held, self._is_ending = bytearray(), False
        self._was_reset = self._owes_reset = False
        self.received = self._written = self._told = 0
        self.on_room: Callable[[], None] | None = None  # once, when it can be written
        link.streams[number] = self

    def has_written(self, count: int) -> bool:
        return self._written >= count or not self._is_writing

    def interest(self, may_read: bool) -> int | None:
        """Returns the events to poll for, or None if the descriptor is not to be polled."""
        events = select.POLLIN if self.is_reading and may_read and self._room > 0 else 0
        events |= select.POLLOUT if self._held or self.on_room or self._owes_reset else 0
        # With no events, a pipe still reports that its reader has gone.
        return events if events or self.shape == "sink" else None

    def report_room(self) -> None:
        on_room, self.on_room = self.on_room, None
        if on_room:
            on_room()

    def pump(self, events: int) -> None:
        if self.on_room:
            self.report_room()
        elif self._held:
            self._write()
        elif self.shape == "sink":
            self._stop_writing()
        elif self._owes_reset and events & ~select.POLLIN:
            self._reset()
        if self.is_reading and self._room > 0 and events & ~select.POLLOUT:
            self._read(min(self._room, PIECE))

    def empty_out(self) -> None:
        """Send what a command has left in its pipe, whether or not there is room."""
        while self.is_reading and (most := min(PIECE, self._room + FULL_PIPE)) and self._read(most):
            pass

    def take(self, kind: int, data: bytes) -> None:
        if kind == ROOM:
            self._room += count_in(data)
            if self._room > WINDOW:
                raise BrokenLinkError("it confirmed bytes that were never sent")
        elif kind == ENOUGH:
            self.is_reading = False
            self._close_if_done()
        elif self._is_writing and not self._is_ending:
            self._is_ending = kind in (END, RESET)
            if kind == RESET and self.shape == "socket":
                # A reset discards what is unsent. With this, there is room only once nothing is.
                _set_option(self.fd, _socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 1)
                self._owes_reset = True
            self._held += data
            self.received += len(data)
            if len(self._held) > self._most_held:
                raise BrokenLinkError("a stream went past its window")
            self._write()

    def close(self) -> None:
        self.is_reading = self._is_writing = False
        self._held.clear()
        if self._link.streams.get(self._number) is self:
            del self._link.streams[self._number]
            posix.close(self.fd)

    def _read(self, most: int) -> bool:
        try:
            data = posix.read(self.fd, most)
        except BlockingIOError:
            return False
        except OSError:
            data, self._was_reset = b"", self.shape == "socket"
        self._room -= len(data)
        self._link.send(DATA if data else RESET if self._was_reset else END, self._number, data)
        if not data:
            self.is_reading = False
            self._close_if_done()
        return bool(data)

    def _write(self) -> None:
        try:
            count = posix.write(self.fd, self._held) if self._held else 0
        except BlockingIOError:
            return
        except OSError as error:
            # The kernel reports a reset once, so reading will now find a plain end.
            self._was_reset |= isinstance(error, ConnectionResetError)
            self._stop_writing()
            return
        del self._held[:count]
        self._written += count
        if self._written - self._told >= WINDOW // 4:
            self._link.send(ROOM, self._number, as_count(self._written - self._told))
            self._told = self._written
        if self._is_ending and not self._held and not self._owes_reset:
            self._is_writing = False
            if self.shape == "socket":
                _shut_for_writing(self.fd)
            elif self.shape == "terminal":
                self.is_reading = False
            self._close_if_done()

    def _reset(self) -> None:
        _set_option(self.fd, _socket.SOL_SOCKET, _socket.SO_LINGER, 1, 0)
        refuse_stream(self._link, self._number)
        self.close()

    def _stop_writing(self) -> None:
        self._is_writing = self._owes_reset = False
        self._held.clear()
        self._link.send(ENOUGH, self._number)
        self._close_if_done()

    def _close_if_done(self) -> None:
        if not self.is_reading and (not self._is_writing or self.shape == "terminal"):
            self.close()


def refuse_stream(link: VirtioLink, number: int) -> None:
    link.send(RESET, number)
    link.send(ENOUGH, number)


def _set_option(fd: int, level: int, option: int, *values: int) -> None:
    connection = _socket.socket(fileno=fd)
    try:
        packed = b"".join([value.to_bytes(4, sys.byteorder) for value in values])
        connection.setsockopt(level, option, packed)
    except OSError:
        return
    finally:
        connection.detach()


def _shut_for_writing(fd: int) -> None:
    connection = _socket.socket(fileno=fd)
    try:
        connection.shutdown(_socket.SHUT_WR)
    except OSError:
        return
    finally:
        connection.detach()
