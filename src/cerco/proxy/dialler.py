"""From an endpoint to a connection: judge the name, resolve it once, dial what was judged."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import h11

from cerco.core.policy.addresses import Address, Endpoint, class_of, parse_host
from cerco.core.policy.network import Network, decide_address, decide_connect, parse_host_rule
from cerco.core.policy.rules import Decision
from cerco.proxy.certificates import Roots
from cerco.proxy.company import CompanyProxies, CompanyProxy
from cerco.proxy.messages import Peer
from cerco.proxy.refusal import RefusedError, blocked
from cerco.proxy.stream import Stream, TlsStream, tune_for_loopback

CONNECT_SECONDS = 30
# With another address to try, a silent one is not waited for as long.
_EARLIER_ATTEMPT_SECONDS = 3

Resolver = Callable[[str], Sequence[Address]]
# Given a refusal, and the address if that was its cause: rules for this one connection, or None.
Appeal = Callable[[Endpoint, Decision, Address | None], Network | None]
Connector = Callable[[Address, int, float], socket.socket]


class DialPlan(NamedTuple):
    endpoint: Endpoint
    addresses: Sequence[Address]  # each one allowed
    proxy: CompanyProxy | None

    @property
    def stays_on_this_machine(self) -> bool:
        return self.proxy is None and all(each.is_loopback for each in self.addresses)


def resolve(name: str) -> list[Address]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    hosts = dict.fromkeys(parse_host(str(each[4][0]).partition("%")[0]) for each in found)
    return [host for host in hosts if not isinstance(host, str)]


def connect(address: Address, port: int, seconds: float) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    return connect_socket(socket.socket(family), address, port, seconds)


def connect_socket(
    connection: socket.socket, address: Address, port: int, seconds: float
) -> socket.socket:
    if address.is_loopback:
        tune_for_loopback(connection)
    try:
        connection.settimeout(seconds)
        connection.connect((str(address), port))
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    except OSError:
        connection.close()
        raise
    return connection


class Dialler:
    def __init__(
        self,
        network: Network,
        proxies: CompanyProxies,
        roots: Roots,
        resolver: Resolver = resolve,
        connector: Connector = connect,
        *,
        appeal: Appeal = lambda *_: None,
    ) -> None:
        self.network, self._proxies, self._roots = network, proxies, roots
        self._resolve, self._connect, self._appeal = resolver, connector, appeal

    def only_for(self, endpoint: Endpoint) -> "Dialler":
        """For a request of Cerco's own, to a host that the sandbox may not reach. Denies hold."""
        network, ceiling = self.network, self.network.ceiling
        allow = (*network.allow, parse_host_rule(str(endpoint)))
        if ceiling is not None:
            ceiling = ceiling._replace(allow=(*ceiling.allow, allow[-1]))
        wider = network._replace(allow=allow, ceiling=ceiling)
        return Dialler(wider, self._proxies, self._roots, self._resolve, self._connect)

    def redirected_to(self, endpoint: Endpoint) -> DialPlan:
        """For the host to which a registry sends a download. It needs no rule if it has a public
        name; denies and the ceiling hold."""
        network = self.network
        if isinstance(endpoint.host, str) and endpoint.host != "localhost":
            network = network._replace(allow=(*network.allow, parse_host_rule(str(endpoint))))
        wider = Dialler(network, self._proxies, self._roots, self._resolve, self._connect)
        return wider.route(endpoint)

    def route(self, endpoint: Endpoint, *, is_plain_http: bool = False) -> DialPlan:
        """Raises RefusedError. A name that is not allowed is never looked up."""
        network, host = self.network, endpoint.host
        if not (decision := decide_connect(network, endpoint)).allowed:
            network = self._appeal(endpoint, decision, None) or network
            if not (decision := decide_connect(network, endpoint)).allowed:
                raise blocked(endpoint, decision)
        fixed = network.fixed_addresses(host)
        addresses = fixed or self._resolve(str(host))
        decisions = {address: decide_address(network, endpoint, address) for address in addresses}
        if decisions and not any(each.allowed for each in decisions.values()):
            first = addresses[0]
            if wider := self._appeal(endpoint, decisions[first], first):
                decisions = {each: decide_address(wider, endpoint, each) for each in addresses}
        allowed = [address for address in addresses if decisions[address].allowed]
        is_local = any(class_of(address) == "loopback" for address in allowed)
        is_direct = is_local or (bool(fixed) and isinstance(host, str))
        proxy = None if is_direct else self._proxies.choose(endpoint, is_plain_http=is_plain_http)
        # A company's proxy picks an address for itself, so there every one must be allowed.
        if len(allowed) < (len(addresses) if proxy else bool(addresses)):
            raise blocked(endpoint, next(each for each in decisions.values() if not each.allowed))
        if not addresses and not proxy:
            raise RefusedError(502, f"cannot find the host {host}")
        return DialPlan(endpoint, allowed, proxy)

    def dial(
        self, route: DialPlan, keep: Callable[[socket.socket], Stream], *, tunnel: bool = True
    ) -> Stream:
        """`keep` takes charge of the socket. Only with `tunnel` does it go beyond a proxy."""
        proxy = route.proxy
        if proxy is None:
            return keep(self._connect_any(route.addresses, route.endpoint))
        host = proxy.endpoint.host
        addresses = self._resolve(host) if isinstance(host, str) else [host]
        stream = keep(self._connect_any(addresses, proxy.endpoint))
        stream = self.secure(stream, proxy.endpoint) if proxy.is_tls else stream
        if tunnel:
            _ask_for_tunnel(stream, proxy, route.endpoint)
        return stream

    def secure(self, stream: Stream, endpoint: Endpoint) -> Stream:
        deadline = time.monotonic() + CONNECT_SECONDS
        try:
            return TlsStream(stream, self._roots.client_context(), str(endpoint.host), deadline)
        except OSError as error:
            problem = getattr(error, "verify_message", None) or getattr(
                error, "reason", "it failed"
            )
            raise RefusedError(
                502,
                f"no verified TLS connection to {endpoint} ({problem}). If a company CA signs it, "
                "name that in SSL_CERT_FILE or NODE_EXTRA_CA_CERTS on the host",
            ) from None

    def _connect_any(self, addresses: Sequence[Address], endpoint: Endpoint) -> socket.socket:
        if not addresses:
            raise RefusedError(502, f"cannot find the host {endpoint.host}")
        for address in addresses[:-1][:7]:
            with contextlib.suppress(OSError):
                return self._connect(address, endpoint.port, _EARLIER_ATTEMPT_SECONDS)
        try:
            return self._connect(addresses[-1], endpoint.port, CONNECT_SECONDS)
        except OSError as error:
            status = 504 if isinstance(error, TimeoutError) else 502
            raise RefusedError(
                status, f"cannot connect to {endpoint} ({error.strerror or error})"
            ) from None


def _ask_for_tunnel(stream: Stream, proxy: CompanyProxy, endpoint: Endpoint) -> None:
    target, peer = str(endpoint).encode(), Peer(h11.CLIENT, stream)
    request = h11.Request(
        method=b"CONNECT", target=target, headers=[(b"Host", target), *proxy.headers]
    )
    try:
        peer.send(request)
        peer.send(h11.EndOfMessage())
        answer = peer.receive(time.monotonic() + CONNECT_SECONDS)
    except (OSError, h11.ProtocolError):
        answer = None
    status = answer.status_code if isinstance(answer, h11.Response) else "no answer"
    if status != 200:
        raise RefusedError(
            502, f"the proxy {proxy.endpoint} refused a tunnel to {endpoint} ({status})"
        )
    peer.release()
