"""A proxy that cannot connect anywhere. It tells an HTTP client why, and Cerco which host."""

import contextlib
import socket
import threading
from collections.abc import Callable

from cerco.core.denials import Denial
from cerco.core.policy.addresses import Endpoint, parse_endpoint, parse_host, split_url
from cerco.core.policy.network import Network, decide_connect
from cerco.proxy.messages import refusal_response
from cerco.proxy.refusal import blocked

_PATIENCE_SECONDS = 5
_LONGEST_LINE = 1 << 13
_threads = threading.BoundedSemaphore(64)


def refuse(client: socket.socket, network: Network, record: Callable[[Denial], None]) -> None:
    """Answers the client in a thread. `network` allows nothing, and only supplies the reason."""
    if not _threads.acquire(blocking=False):
        client.close()
        return
    threading.Thread(
        target=_answer, args=(client, network, record), name="cerco-egress", daemon=True
    ).start()


def _answer(client: socket.socket, network: Network, record: Callable[[Denial], None]) -> None:
    try:
        client.settimeout(_PATIENCE_SECONDS)
        with client, client.makefile("rb") as request, contextlib.suppress(OSError, ValueError):
            endpoint = _endpoint_of(request.readline(_LONGEST_LINE).decode("ascii"))
            error = blocked(endpoint, decide_connect(network, endpoint))
            if error.denial:
                record(error.denial)
            client.sendall(refusal_response(error))
            # Closing on unread data would make the client lose the answer.
            client.shutdown(socket.SHUT_WR)
            request.read(1 << 20)
    finally:
        _threads.release()


def _endpoint_of(line: str) -> Endpoint:
    method, target, _ = line.split()
    if method == "CONNECT":
        return parse_endpoint(target, 443)
    host, port = split_url(target)
    return Endpoint(parse_host(host), port)
