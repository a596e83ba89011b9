"""Checks that a client keeps to the host name that was allowed, as one address may serve many."""

from cerco.core.policy.addresses import Endpoint, parse_endpoint, parse_host
from cerco.core.policy.network import WEB_PORTS, Network, denial_of
from cerco.core.policy.rules import BUILT_IN, Decision
from cerco.proxy import client_hello
from cerco.proxy.refusal import RefusedError, blocked
from cerco.proxy.stream import Stream


def is_strict(network: Network, endpoint: Endpoint) -> bool:
    """Whether traffic whose name cannot be checked is refused."""
    is_web = endpoint.port in WEB_PORTS and not _is_by_address(endpoint)
    return is_web or bool(network.credentials_for(endpoint))


def check_hello(network: Network, endpoint: Endpoint, client: Stream, deadline: float) -> None:
    try:
        name = client_hello.peek_server_name(client, deadline)
        if name is not None:
            parse_host(name)  # unlike a Host header, it has no port
    except ValueError:
        raise mismatch(endpoint, "its TLS handshake is malformed") from None
    if name is not None:
        check_name(network, endpoint, name.encode(), "TLS server name")
    elif is_strict(network, endpoint) and not _is_by_address(endpoint):
        raise mismatch(endpoint, "its TLS handshake names no server")


def check_name(network: Network, endpoint: Endpoint, written: bytes, what: str) -> None:
    """Refuses a name that is not the endpoint's. `what` says where the client wrote it."""
    try:
        # ASCII only: the server gets these bytes, and would not fold them as IDNA does.
        named, port = parse_endpoint(written.decode("ascii"), endpoint.port)
    except ValueError:
        raise mismatch(endpoint, f"its {what} is malformed") from None
    if port != endpoint.port and network.credentials_for(endpoint):
        raise mismatch(endpoint, f"its {what} names port {port}")
    if named == endpoint.host:
        return
    if refusal := denial_of(network, named, endpoint.port):
        raise blocked(Endpoint(named, endpoint.port), refusal)
    if not _is_by_address(endpoint) or network.credentials_for(endpoint):
        raise mismatch(endpoint, f"its {what} is {named}")


def mismatch(endpoint: Endpoint, reason: str) -> RefusedError:
    fix = "connect to the host that you ask for by name"
    return blocked(endpoint, Decision(False, "network.names", BUILT_IN, reason, fix))


def _is_by_address(endpoint: Endpoint) -> bool:
    """A client that connects by address may ask the server for any name that no rule denies."""
    return not isinstance(endpoint.host, str) or endpoint.host == "localhost"
