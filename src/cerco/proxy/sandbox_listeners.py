"""The listeners in a sandbox's network namespace, for clients that know of no proxy.

The init makes each socket, and this process binds it: as the owner of the namespace it may use
any port there.
"""

import contextlib
import errno
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from ipaddress import ip_network

from cerco.core.host.text import say
from cerco.core.policy.addresses import Address, Endpoint, parse_host
from cerco.core.policy.network import ANY, LOCALHOST, WEB_PORTS, Block, HostRule, Network
from cerco.errors import SandboxError
from cerco.proxy.client_connection import ClientConnection
from cerco.proxy.dialler import connect_socket
from cerco.proxy.dns import DnsResponder
from cerco.proxy.listeners import Listeners
from cerco.proxy.routes import add_local_route
from cerco.proxy.services import Services
from cerco.proxy.stream import Stream, await_final_data
from cerco.proxy.tunnel import tunnel

DNS_ADDRESS = ("127.0.0.1", 53)
_FIRST_UNPRIVILEGED_PORT = 1024
_AF_NETLINK = 16  # linux/socket.h
_IP_FREEBIND = 15  # linux/in.h
_SSH_PORT = 22  # listened on like the web's ports, so that a refusal there is explained
_MOST_LISTENERS = 512
_EVERYTHING = (ip_network("0.0.0.0/0"), ip_network("::/0"))
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.ENODEV, errno.EOPNOTSUPP)

MakeSocket = Callable[[int, int], socket.socket]


def family_of(address: Address | Block) -> int:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def bound(listener: socket.socket, address: Address, port: int) -> socket.socket:
    try:
        if sys.platform == "win32":  # there SO_REUSEADDR would let another program share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if address.version == 6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            listener.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)  # for an address of a local route
        listener.bind((str(address), port))
    except OSError:
        listener.close()
        raise
    return listener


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
        """`resolver` is a socket that is bound to the resolver's address already."""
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
        """Whether a connection there arrives at a listener for every address."""
        is_local = address.is_loopback or any(address in block for block in self._routed.copy())
        return is_local and (_EVERYTHING[address.version == 6].network_address, port) in self._open

    def name_at(self, address: Address) -> str | None:
        return self._names.name_at(address)

    def expect(self, address: Address, port: int) -> None:
        """Have a listener there, so that a connection is judged rather than lost."""
        if not address.is_loopback:
            with self._make_socket(_AF_NETLINK, socket.SOCK_RAW) as netlink:
                add_local_route(netlink, _EVERYTHING[address.version == 6])
        self._listen(address, port)

    def _open_for(self, rules: Sequence[HostRule]) -> None:
        # No server inside can have these ports, so one listener serves every name.
        low = {port for rule in rules for port in rule.ports if port < _FIRST_UNPRIVILEGED_PORT}
        wanted = {
            (block.network_address, port)
            for port in (*low, *WEB_PORTS, _SSH_PORT)
            for block in _EVERYTHING
        }
        with self._make_socket(_AF_NETLINK, socket.SOCK_RAW) as netlink:
            for rule in rules:
                for block in _blocks(rule):
                    if not block.is_loopback:
                        with _unless_no_ipv6(block):
                            add_local_route(netlink, block)
                            self._routed.add(block)
                    is_one = block.num_addresses == 1
                    address = (
                        block.network_address if is_one else _EVERYTHING[block.version == 6][0]
                    )
                    wanted |= {(address, port) for port in rule.ports}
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
            self._listen_unless_open(address, port)

    def _listen_unless_open(self, address: Address, port: int) -> None:
        everywhere = _EVERYTHING[address.version == 6].network_address
        if self._open.isdisjoint({(address, port), (everywhere, port)}):
            if len(self._open) >= _MOST_LISTENERS:
                raise OSError(errno.EMFILE, "too many listeners")
            listener = bound(
                self._make_socket(family_of(address), socket.SOCK_STREAM), address, port
            )
            self._listeners.accept(listener, self._converse)
            self._open.add((address, port))

    def _converse(self, client: socket.socket) -> ClientConnection:
        written, port = client.getsockname()[:2]
        address = parse_host(written.partition("%")[0])
        # Programs inside find such a name at either loopback address, without asking.
        rules = self._network.allow if address in LOCALHOST else ()
        local = next(
            (rule.pattern for rule in rules if port in rule.ports and _is_local_name(rule)), None
        )
        host = str(local) if local else self._names.name_at(address) or address
        return ClientConnection(self._services, client, Endpoint(host, port))


class PublishedConnection:
    """A connection from the host to a published port."""

    def __init__(self, visitor: socket.socket, port: int, make_socket: MakeSocket) -> None:
        self._port, self._make_socket = port, make_socket
        self._streams = [Stream(visitor)]

    def serve(self) -> None:
        try:
            for address in LOCALHOST:
                with contextlib.suppress(OSError, SandboxError):
                    inside = self._make_socket(family_of(address), socket.SOCK_STREAM)
                    self._streams.append(Stream(connect_socket(inside, address, self._port, 10)))
                    tunnel(*self._streams)
                    return
            self._streams[0].abort()  # nothing listens inside, which is not an empty answer
        finally:
            for stream in self._streams:
                stream.socket.close()

    def abort(self, deadline: float) -> None:
        visitor, *inside = self._streams
        for stream in inside:
            await_final_data(stream, visitor, deadline)
            stream.abort()
        visitor.abort()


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
    return _EVERYTHING if rule.pattern == ANY else ()


@contextlib.contextmanager
def _unless_no_ipv6(subject: Address | Block) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if subject.version == 4 or error.errno not in _NO_IPV6:
            raise
