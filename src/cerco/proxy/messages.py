"""HTTP messages on a stream, by h11."""

import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus

import h11

from cerco.core.host.text import printable
from cerco.proxy.refusal import RefusedError
from cerco.proxy.stream import Stream

Headers = list[tuple[bytes, bytes]]

LARGEST_HEAD = 1 << 16
# Whatever `Connection` lists is dropped too, except what frames the message.
_PER_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization upgrade expect te".split()
)
_FRAMING = frozenset(b"host content-length transfer-encoding".split())


class Peer:
    """The other end of one HTTP exchange. One thread may receive while another sends."""

    def __init__(self, our_role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.stream, self.parser = stream, h11.Connection(our_role, LARGEST_HEAD)
        self._lock = threading.Lock()

    @property
    def has_more(self) -> bool:
        """Whether the parser holds bytes beyond what it has given."""
        return bool(self.parser.trailing_data[0])

    def receive(self, deadline: float | None, wait: Callable[[], None] | None = None) -> object:
        """Returns the next h11 event. `wait` is called before blocking on a plain socket."""
        while True:
            with self._lock:
                if (event := self.parser.next_event()) is not h11.NEED_DATA:
                    return event
            if wait and self.stream.is_plain and not self.stream.unread:
                wait()
            data = self.stream.receive(deadline)
            with self._lock:
                self.parser.receive_data(data)

    def send(self, event: h11.Event) -> None:
        with self._lock:
            data = self.parser.send(event)
        if data:
            self.stream.send(data)

    def release(self) -> Stream:
        """Ends the parsing, and puts back what was read ahead."""
        self.stream.unread = self.parser.trailing_data[0] + self.stream.unread
        return self.stream


def value_of(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes | None:
    values = [value for key, value in headers if key.lower() == name]
    return b",".join(values) if values else None


def without(headers: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    dropped = set(names)
    return [(key, value) for key, value in headers if key.lower() not in dropped]


def tokens_of(message: h11.Request | h11.Response, name: bytes) -> set[bytes]:
    listed = (value_of(message.headers, name) or b"").lower().split(b",")
    return {each.strip() for each in listed} - {b""}


def end_to_end(message: h11.Request | h11.Response) -> Headers:
    per_hop = (_PER_HOP | tokens_of(message, b"connection")) - _FRAMING
    return without(message.headers.raw_items(), per_hop)


def refusal_response(error: RefusedError) -> bytes:
    """Returns a whole response that ends the connection, so no parser's state matters to it."""
    body = f"cerco: {printable(str(error))}\n".encode()
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("X-Content-Type-Options", "nosniff"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    if error.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        headers.append(("Proxy-Authenticate", 'Basic realm="cerco"'))
    # Clients drop the body of a refused CONNECT, but many show its reason.
    reason = body.strip() if error.denial and body.isascii() else HTTPStatus(error.status).phrase
    response = h11.Response(status_code=error.status, reason=reason, headers=headers)
    return h11.Connection(h11.SERVER).send(response) + body
