"""The listeners in a sandbox's network namespace, for clients that know of no proxy.

The init makes each socket, and this process binds it: as the owner of the namespace it may use
any port there.
"""

import contextlib
import errno
import socket
import threading
from collections.abc import Iterator, Sequence
from ipaddress import ip_network

from cerco.core.backend import DNS_ADDRESS
from cerco.core.host.text import say
from cerco.core.policy.addresses import Address, Endpoint, HostName, parse_host
from cerco.core.policy.network import ANY, LOCALHOST, WEB_PORTS, Block, HostRule, Network
from cerco.errors import SandboxError
from cerco.proxy.client_connection import ClientConnection
from cerco.proxy.dialler import family_of
from cerco.proxy.dns import DnsResponder
from cerco.proxy.listeners import Listeners, MakeSocket, bound
from cerco.proxy.routes import add_local_route
from cerco.proxy.services import Services

_FIRST_UNPRIVILEGED_PORT = 1024
_AF_NETLINK = 16  # linux/socket.h
_SSH_PORT = 22  # listened on like the web's ports, so that a refusal there is explained
_MOST_LISTENERS = 512
_EVERYTHING = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}  # by IP version
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.ENODEV, errno.EOPNOTSUPP)


class SandboxListeners:
    def __init__(
        self,
        services: Services,
        listeners: Listeners,
        make_socket: MakeSocket,
        *,
        answers_every_name: bool = False,
    ) -> None:
        self._services, self._listeners, self._make_socket = services, listeners, make_socket
        self._network = services.dialler.network
        self._names = DnsResponder(
            self._network,
            self._listen_for_name,
            services.record,
            answers_every_name=answers_every_name,
        )
        self._opening = threading.Lock()
        self._open: set[tuple[Address, int]] = set()
        self._routed: set[Block] = set()
        self._reported: set[int] = set()

    def open(self, resolver: socket.socket | None = None) -> None:
        """Listens for DNS and for all that is allowed. `resolver`, if given, is bound already."""
        responder = resolver or self._make_socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._listeners.watch(responder, lambda: self._answer(responder))
        if resolver is None:
            responder.bind(DNS_ADDRESS)
        self._open_for(self._network.allow)

    def widen(self, network: Network, rule: HostRule) -> None:
        self._network = self._names.network = network
        self._names.expected.append(rule)
        self._open_for([rule])

    def replace(self, network: Network) -> None:
        """A listener that is no longer needed stays, and refuses whoever comes."""
        self._network = self._names.network = network
        self._names.expected.clear()
        self._open_for(network.allow)

    def is_listening(self, address: Address, port: int) -> bool:
        return (address, port) in self._open

    def will_meet(self, address: Address, port: int) -> bool:
        """Whether a connection there arrives at a listener on the wildcard address."""
        is_local = address.is_loopback or any(address in block for block in self._routed.copy())
        return is_local and (_wildcard(address), port) in self._open

    def name_at(self, address: Address) -> str | None:
        return self._names.name_at(address)

    def expect(self, address: Address, port: int) -> None:
        """Have a listener there, so that a connection is judged rather than lost."""
        if not address.is_loopback:
            with self._make_socket(_AF_NETLINK, socket.SOCK_RAW) as netlink:
                add_local_route(netlink, _EVERYTHING[address.version])
        self._listen(address, port)

    def _open_for(self, rules: Sequence[HostRule]) -> None:
        # No server inside can have these ports, so one listener serves every name.
        low = {port for rule in rules for port in rule.ports if port < _FIRST_UNPRIVILEGED_PORT}
        wanted = {
            (block.network_address, port)
            for port in (*low, *WEB_PORTS, _SSH_PORT)
            for block in _EVERYTHING.values()
        }
        with self._make_socket(_AF_NETLINK, socket.SOCK_RAW) as netlink:
            for rule in rules:
                for block in _blocks(rule):
                    if not block.is_loopback:
                        with _unless_no_ipv6(block):
                            add_local_route(netlink, block)
                            self._routed.add(block)
                    is_one = block.num_addresses == 1
                    address = block.network_address if is_one else _wildcard(block)
                    wanted |= {(address, port) for port in rule.ports}
        # Wildcard listeners come first, because they make the others on their port needless.
        for address, port in sorted(wanted, key=lambda each: not each[0].is_unspecified):
            with _unless_no_ipv6(address):
                self._listen(address, port)

    def _answer(self, responder: socket.socket) -> None:
        with contextlib.suppress(OSError):
            packet, sender = responder.recvfrom(4096)
            if answer := self._names.answer(packet):
                responder.sendto(answer, sender)

    def _listen_for_name(self, address: Address, port: int) -> None:
        try:
            self._listen(address, port)
        except SandboxError:
            raise OSError("the sandbox has gone") from None
        except OSError as error:
            if error.errno == errno.EADDRINUSE and port not in self._reported:
                self._reported.add(port)
                say(
                    f"{self._names.name_at(address)}:{port} can be reached only through the proxy, "
                    "because a server inside has that port on every address; bind it to 127.0.0.1"
                )
            raise

    def _listen(self, address: Address, port: int) -> None:
        with self._opening:
            if (address, port) in self._open or (_wildcard(address), port) in self._open:
                return
            if len(self._open) >= _MOST_LISTENERS:
                raise OSError(errno.EMFILE, "too many listeners")
            listener = self._make_socket(family_of(address), socket.SOCK_STREAM)
            self._listeners.accept(bound(listener, address, port), self._connection_for)
            self._open.add((address, port))

    def _connection_for(self, client: socket.socket) -> ClientConnection:
        written, port = client.getsockname()[:2]
        host = self._host_at(parse_host(written.partition("%")[0]), port)
        return ClientConnection(self._services, client, Endpoint(host, port))

    def _host_at(self, address: HostName, port: int) -> HostName:
        """Returns the host that a client means when it connects to this address."""
        if address in LOCALHOST:
            # Programs find a local name at either loopback address, without asking the resolver.
            for rule in self._network.allow:
                if port in rule.ports and _is_local_name(rule):
                    return str(rule.pattern)
        return self._names.name_at(address) or address


def _wildcard(like: Address | Block) -> Address:
    return _EVERYTHING[like.version].network_address


def _is_local_name(rule: HostRule) -> bool:
    name = rule.pattern
    if not isinstance(name, str) or name.startswith("."):
        return False
    return name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost")


def _blocks(rule: HostRule) -> tuple[Block, ...]:
    if not isinstance(rule.pattern, str):
        return (rule.pattern,)
    if _is_local_name(rule):
        return tuple(map(ip_network, LOCALHOST))
    return tuple(_EVERYTHING.values()) if rule.pattern == ANY else ()


@contextlib.contextmanager
def _unless_no_ipv6(subject: Address | Block) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if subject.version == 4 or error.errno not in _NO_IPV6:
            raise
