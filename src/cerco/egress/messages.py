"""HTTP messages on a stream, by h11."""

from collections.abc import Iterable
from http import HTTPStatus

import h11

from cerco.egress.refusal import RefusedError
from cerco.egress.stream import Stream
from cerco.host.text import printable

Headers = list[tuple[bytes, bytes]]

LARGEST_HEAD = 1 << 16
# Whatever `Connection` lists is dropped too, except what frames the message.
_PER_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization upgrade expect".split()
)
_FRAMING = frozenset(b"host content-length transfer-encoding".split())


def next_event(parser: h11.Connection, stream: Stream, deadline: float | None) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(stream.receive(deadline))
    return event


def value_of(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes | None:
    values = [value for key, value in headers if key.lower() == name]
    return b",".join(values) if values else None


def without(headers: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    dropped = set(names)
    return [(key, value) for key, value in headers if key.lower() not in dropped]


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    listed = (value_of(message.headers, b"connection") or b"").lower().split(b",")
    per_hop = (_PER_HOP | {name.strip() for name in listed}) - _FRAMING
    return without(message.headers.raw_items(), per_hop)


def refusal_response(error: RefusedError) -> bytes:
    """Whatever state the exchange is in, this is the last thing sent."""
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
