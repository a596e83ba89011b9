"""The server name in a TLS ClientHello (RFC 8446, 4.1.2; RFC 6066, 3)."""

from cerco.proxy.stream import Stream

HANDSHAKE = b"\x16"
ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"

_CLIENT_HELLO = 1
_SERVER_NAME = 0
_RECORD_HEADER = 5
_LARGEST = 1 << 16


def peek_server_name(client: Stream, deadline: float) -> str | None:
    """Leaves the hello unread. Raises ValueError for one that a server might read differently."""
    message, at = b"", 0
    # A hello may be cut into any number of records.
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4], "big"):
        header = _Reader(client.peek(at + _RECORD_HEADER, deadline), at).take(_RECORD_HEADER)
        size = int.from_bytes(header[3:], "big")
        at += _RECORD_HEADER
        if header[:2] != HANDSHAKE + b"\x03" or not size or at + size > _LARGEST:
            raise ValueError("not a TLS handshake of a sane size")
        message += _Reader(client.peek(at + size, deadline), at).take(size)
        at += size
    return _server_name(_Reader(message))


def _server_name(message: "_Reader") -> str | None:
    if message.number(1) != _CLIENT_HELLO:
        raise ValueError("not a ClientHello")
    hello = message.vector(3)
    hello.take(2 + 32)  # version and random
    for width in (1, 2, 1):  # session, cipher suites and compression
        hello.vector(width)
    names = []
    extensions = hello.vector(2) if hello.has_more else _Reader(b"")
    while extensions.has_more:
        kind, body = extensions.number(2), extensions.vector(2)
        if kind == _SERVER_NAME:
            entries = body.vector(2)
            entries.take(1)  # host_name, the only type there is
            names.append(entries.take(entries.number(2)).decode("ascii"))
            if entries.has_more or body.has_more:
                raise ValueError("more than one server name")
    if len(names) > 1 or hello.has_more or message.has_more:
        raise ValueError("more than one server name, or bytes after the hello")
    return names[0] if names else None


class _Reader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data, self._at = data, at

    @property
    def has_more(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it is cut short")
        return self._data[self._at - size : self._at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "big")

    def vector(self, width: int) -> "_Reader":
        return _Reader(self.take(self.number(width)))
