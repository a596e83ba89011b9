"""The server's side of SOCKS5 (RFC 1928), with RFC 1929's password. Only CONNECT is offered."""

import hmac
from ipaddress import ip_address

from cerco.core.policy.addresses import Endpoint, parse_host
from cerco.proxy.refusal import RefusedError
from cerco.proxy.stream import Stream

VERSION = b"\x05"

_NO_PASSWORD, _PASSWORD, _NO_METHOD = 0, 2, 0xFF
_CONNECT = 1
_ADDRESS_SIZES = {1: 4, 4: 16}
_DOMAIN = 3
# By HTTP status: success, not allowed, unreachable, timed out, not supported.
_REPLIES = {200: 0, 403: 2, 502: 4, 504: 6, 501: 7}


def read_request(client: Stream, password: str | None, deadline: float) -> Endpoint:
    """Raises EOFError if there is nothing more to say, and RefusedError if a `reply` is due."""

    def counted() -> bytes:
        return client.exactly(client.exactly(1, deadline)[0], deadline)

    client.exactly(1, deadline)
    method = _PASSWORD if password else _NO_PASSWORD
    if method not in counted():
        client.send(VERSION + bytes([_NO_METHOD]))
        raise EOFError
    client.send(VERSION + bytes([method]))
    if password:
        _, _, given = client.exactly(1, deadline), counted(), counted()
        is_right = hmac.compare_digest(given, password.encode())
        client.send(bytes([1, not is_right]))
        if not is_right:
            raise EOFError

    version, command, _, kind = client.exactly(4, deadline)
    if version != VERSION[0] or (kind != _DOMAIN and kind not in _ADDRESS_SIZES):
        raise RefusedError(400, "a malformed SOCKS request")
    raw = counted() if kind == _DOMAIN else client.exactly(_ADDRESS_SIZES[kind], deadline)
    port = int.from_bytes(client.exactly(2, deadline), "big")
    if command != _CONNECT:
        raise RefusedError(501, "only TCP connections are proxied")
    try:
        host = parse_host(raw.decode() if kind == _DOMAIN else str(ip_address(raw)))
    except ValueError:
        raise RefusedError(400, "a malformed host name") from None
    if not port:
        raise RefusedError(400, "port 0")
    return Endpoint(host, port)


def reply(status: int) -> bytes:
    return VERSION + bytes([_REPLIES.get(status, 1), 0, 1]) + bytes(6)
