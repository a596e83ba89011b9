"""The multiplexer's wire format: messages and many byte streams over one connection.

The microvm has one virtio port, and WSL one pair of pipes. This has no I/O, since the first is
polled by one thread, and a pipe on Windows cannot be polled. It runs in the guest too, where it can
import nothing, and it trusts nothing that it reads.

A frame is a kind, the number of a stream or a command, a length, and then that many bytes. A stream
sends only as much as the other end has room for, so a stalled reader holds up no other stream.
"""

DATA = 0
ROOM = 1  # the receiver has written out as many bytes as this says
END = 2
RESET = 3  # stands for END where a socket's data may have been cut
ENOUGH = 4  # the receiver wants no more
FIRST_MESSAGE = 5  # the kinds from here on are each backend's own

PIECE = 1 << 16  # the most in one DATA frame
WINDOW = 1 << 17  # the most that a stream may have sent without hearing of ROOM
FULL_PIPE = 1 << 20  # /proc/sys/fs/pipe-max-size
FIRST_OF_GUEST = 1 << 31  # the host numbers its streams below this
_HEADER = 9


class BrokenLinkError(Exception):
    """The other end has gone or, if there are words, has broken the protocol."""


def frame(kind: int, number: int, data: bytes = b"") -> bytes:
    return bytes([kind]) + as_count(number) + as_count(len(data)) + data


def as_count(number: int) -> bytes:
    return number.to_bytes(4, "little")


def count_in(data: bytes | bytearray) -> int:
    return int.from_bytes(data[:4], "little")


class FrameReader:
    def __init__(self, longest: int) -> None:
        self._longest, self._unread = longest, bytearray()

    def feed(self, data: bytes) -> None:
        self._unread += data

    def next_frame(self) -> tuple[int, int, bytes] | None:
        """Returns the frame's kind, number and bytes, or None until all of it has been fed."""
        unread = self._unread
        if len(unread) < _HEADER:
            return None
        kind, number, length = unread[0], count_in(unread[1:5]), count_in(unread[5:_HEADER])
        if length > self._longest:
            raise BrokenLinkError("a message is too long")
        if len(unread) < _HEADER + length:
            return None
        data = bytes(unread[_HEADER : _HEADER + length])
        del unread[: _HEADER + length]
        return kind, number, data
