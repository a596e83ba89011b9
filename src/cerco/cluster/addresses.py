"""The addresses that a person gives for Ray, checked before Ray waits minutes on a wrong one."""

import os
import socket
from ipaddress import ip_address

from cerco import UsageError
from cerco.cluster.errors import ClusterError
from cerco.core.host.text import printable, quoted
from cerco.core.policy.addresses import Endpoint, parse_endpoint

DEFAULT_PORT = 6379
_CONNECT_SECONDS = 10
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\x04\0\0\0\0\0"  # RFC 9113, 3.4


def head_address(written: str) -> Endpoint:
    try:
        if not isinstance(written, str) or "/" in written or written == "auto":
            raise ValueError
        return parse_endpoint(written, DEFAULT_PORT)
    except ValueError:
        raise UsageError(
            f"{quoted(str(written))} is not the address of a head. Write HOST:PORT."
        ) from None


def check_reachable(head: Endpoint) -> None:
    try:
        line = socket.create_connection((str(head.host), head.port), _CONNECT_SECONDS)
    except OSError as error:
        raise ClusterError(
            f"no cluster answers at {head} ({error.strerror or error}). Check the address, or "
            "start its head with `cerco cluster node`."
        ) from None
    with line:
        if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true") and not _is_http2(line):
            raise ClusterError(
                f"what answers at {head} is not the head of a Ray cluster. Check the port."
            )


def _is_http2(line: socket.socket) -> bool:
    """Ray's usual port is also Redis's. A gRPC server's first frame is SETTINGS."""
    try:
        line.sendall(_HTTP2_GREETING)
        with line.makefile("rb") as answer:
            return answer.read(4)[3:] == b"\x04"
    except OSError:
        return False


def own_address(written: str, port: int) -> str:
    """Checks that this machine can listen on the address, and on `port` unless that is 0."""
    try:
        if (address := ip_address(written)).is_unspecified or not 0 <= port < 1 << 16:
            raise ValueError
    except ValueError:
        raise UsageError(
            f"cannot listen on {quoted(written)}, port {port}. Give the IP address by which the "
            "other nodes reach this machine, and a port up to 65535."
        ) from None
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        socket.create_server((str(address), port), family=family).close()
    except OSError as error:
        raise ClusterError(
            f"cannot listen on {printable(written)}, port {port} ({error.strerror}). Use an "
            "address of this machine, and a free port."
        ) from None
    return str(address)
