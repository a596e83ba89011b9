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
_MOST_EARLIER_ATTEMPTS = 7

Resolver = Callable[[str], Sequence[Address]]
# It is told of a refusal, and of the address if that was the cause. It returns wider rules for this
# one connection, as when the person approves it, or None.
Appeal = Callable[[Endpoint, Decision, Address | None], Network | None]
Connector = Callable[[Address, int, float], socket.socket]


class DialPlan(NamedTuple):
    """An endpoint that the policy has allowed, and how to reach it."""

    endpoint: Endpoint
    addresses: Sequence[Address]  # only those that the policy allows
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


def family_of(address: Address) -> int:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def connect(address: Address, port: int, seconds: float) -> socket.socket:
    return connect_socket(socket.socket(family_of(address)), address, port, seconds)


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
        """Returns a dialler for a request of Cerco's own, to a host that the sandbox may not reach.

        The host needs no rule in the policy or the ceiling, but a deny still holds.
        """
        wider = _allowing(self.network, endpoint)
        if wider.ceiling is not None:
            wider = wider._replace(ceiling=_allowing(wider.ceiling, endpoint))
        return self._with_rules(wider)

    def redirected_to(self, endpoint: Endpoint) -> DialPlan:
        """Judges the host to which a registry redirects a download. It needs no rule if it has a
        public name, but denies and the ceiling hold."""
        network = self.network
        if isinstance(endpoint.host, str) and endpoint.host != "localhost":
            network = _allowing(network, endpoint)
        return self._with_rules(network).plan_for(endpoint)

    def _with_rules(self, network: Network) -> "Dialler":
        """The copy has no appeal, so its refusals are final."""
        return Dialler(network, self._proxies, self._roots, self._resolve, self._connect)

    def plan_for(self, endpoint: Endpoint, *, is_plain_http: bool = False) -> DialPlan:
        """Judges the endpoint, or raises RefusedError. A refused name is never looked up."""
        network, host = self._judge_name(endpoint), endpoint.host
        fixed = network.fixed_addresses(host)
        addresses = fixed or self._resolve(str(host))
        decisions = self._judge_addresses(network, endpoint, addresses)
        refusals = [each for each in decisions.values() if not each.allowed]
        allowed = [address for address in addresses if decisions[address].allowed]
        is_local = any(class_of(address) == "loopback" for address in allowed)
        is_direct = is_local or (bool(fixed) and isinstance(host, str))
        proxy = None if is_direct else self._proxies.choose(endpoint, is_plain_http=is_plain_http)
        # A company's proxy picks an address for itself, so there every one must be allowed.
        if refusals and (proxy or not allowed):
            raise blocked(endpoint, refusals[0])
        if not addresses and not proxy:
            raise RefusedError(502, f"cannot find the host {host}")
        return DialPlan(endpoint, allowed, proxy)

    def _judge_name(self, endpoint: Endpoint) -> Network:
        """Returns the rules that allow the endpoint, which an appeal may have widened."""
        network = self.network
        decision = decide_connect(network, endpoint)
        if not decision.allowed:
            network = self._appeal(endpoint, decision, None) or network
            decision = decide_connect(network, endpoint)
        if not decision.allowed:
            raise blocked(endpoint, decision)
        return network

    def _judge_addresses(
        self, network: Network, endpoint: Endpoint, addresses: Sequence[Address]
    ) -> dict[Address, Decision]:
        decisions = {each: decide_address(network, endpoint, each) for each in addresses}
        if decisions and not any(each.allowed for each in decisions.values()):
            first = addresses[0]
            if wider := self._appeal(endpoint, decisions[first], first):
                return {each: decide_address(wider, endpoint, each) for each in addresses}
        return decisions

    def dial(
        self, plan: DialPlan, keep: Callable[[socket.socket], Stream], *, tunnel: bool
    ) -> Stream:
        """`keep` takes charge of the socket. Without `tunnel`, the stream ends at a company's
        proxy, if there is one."""
        proxy = plan.proxy
        if proxy is None:
            return keep(self._connect_any(plan.addresses, plan.endpoint))
        host = proxy.endpoint.host
        addresses = self._resolve(host) if isinstance(host, str) else [host]
        stream = keep(self._connect_any(addresses, proxy.endpoint))
        stream = self.secure(stream, proxy.endpoint) if proxy.is_tls else stream
        if tunnel:
            _ask_for_tunnel(stream, proxy, plan.endpoint)
        return stream

    def secure(self, stream: Stream, endpoint: Endpoint) -> Stream:
        deadline = time.monotonic() + CONNECT_SECONDS
        try:
            return TlsStream(stream, self._roots.client_context(), str(endpoint.host), deadline)
        except OSError as error:
            reason = getattr(error, "reason", "it failed")
            problem = getattr(error, "verify_message", None) or reason
            raise RefusedError(
                502,
                f"no verified TLS connection to {endpoint} ({problem}). If a company CA signs it, "
                "name that in SSL_CERT_FILE or NODE_EXTRA_CA_CERTS on the host",
            ) from None

    def _connect_any(self, addresses: Sequence[Address], endpoint: Endpoint) -> socket.socket:
        if not addresses:
            raise RefusedError(502, f"cannot find the host {endpoint.host}")
        for address in addresses[:-1][:_MOST_EARLIER_ATTEMPTS]:
            with contextlib.suppress(OSError):
                return self._connect(address, endpoint.port, _EARLIER_ATTEMPT_SECONDS)
        try:
            return self._connect(addresses[-1], endpoint.port, CONNECT_SECONDS)
        except OSError as error:
            status = 504 if isinstance(error, TimeoutError) else 502
            raise RefusedError(
                status, f"cannot connect to {endpoint} ({error.strerror or error})"
            ) from None


def _allowing(network: Network, endpoint: Endpoint) -> Network:
    return network._replace(allow=(*network.allow, parse_host_rule(str(endpoint))))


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
