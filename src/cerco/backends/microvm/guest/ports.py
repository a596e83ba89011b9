"""The guest's loopback: a twin of each of the proxy's listeners, and visits to published ports."""

import _socket
import sys

from cerco.backends.microvm.guest.link import (
    CONNECTION,
    DATAGRAM,
    LinkStream,
    VirtioLink,
    refuse_stream,
)
from cerco.backends.remote.frames import FIRST_OF_GUEST
from cerco.core.linux.init.kernel import libc, words

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1  # linux/sockios.h, linux/if.h
_IP_FREEBIND = 15  # linux/in.h
_MOST_QUESTIONS = 1024


def raise_loopback() -> None:
    any_socket = _socket.socket()
    libc("ioctl", any_socket.fileno(), _SIOCSIFFLAGS, b"lo".ljust(16, b"\0") + words(_IFF_UP, 0, 0))
    any_socket.close()


class GuestPorts:
    def __init__(self, link: VirtioLink) -> None:
        self._link, self._next = link, FIRST_OF_GUEST
        self._askers: dict[int, tuple[_socket.socket, tuple[str, int]]] = {}
        self._asked = 0

    def is_sending(self) -> bool:
        streams = self._link.streams.values()
        return any(each.is_reading and each.shape == "socket" for each in streams)

    def listen(self, family: int, kind: int, address: str, port: int) -> None:
        try:
            listener = _socket.socket(family, kind | _socket.SOCK_NONBLOCK)
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.setsockopt(_socket.SOL_IP, _IP_FREEBIND, 1)
            if family == _socket.AF_INET6:
                listener.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
            listener.bind((address, port))
            if kind == _socket.SOCK_STREAM:
                listener.listen(4096)
        except OSError:
            return  # a server inside has the port; the proxy's own still leads there
        take = self._accept if kind == _socket.SOCK_STREAM else self._ask
        self._link.watched[listener.fileno()] = lambda: take(listener)

    def route(self, message: bytes) -> None:
        netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
        netlink.send(message)
        netlink.close()

    def answer(self, number: int, packet: bytes) -> None:
        try:
            responder, asker = self._askers.pop(number)
            responder.sendto(packet, asker)
        except (KeyError, OSError):
            return

    def visit(self, number: int, port: int) -> None:
        for family, address in ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")):
            try:
                connection = _socket.socket(family)
                connection.settimeout(0.5)  # on loopback, only a full backlog makes it wait
                connection.connect((address, port))
            except OSError:
                continue
            self._join(number, connection)
            return
        refuse_stream(self._link, number)

    def _accept(self, listener: _socket.socket) -> None:
        try:
            connection = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined, unused-ignore]
        except OSError:
            return
        address, port = connection.getsockname()[:2]
        packed = _socket.inet_pton(listener.family, address.partition("%")[0])
        self._next = FIRST_OF_GUEST | (self._next + 1) % FIRST_OF_GUEST
        self._link.send(CONNECTION, self._next, words(port, size=2) + packed)
        self._join(self._next, connection)

    def _join(self, number: int, connection: _socket.socket) -> None:
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        LinkStream(self._link, number, connection.detach(), "socket")

    def _ask(self, responder: _socket.socket) -> None:
        try:
            packet, asker = responder.recvfrom(4096)
        except OSError:
            return
        self._asked = (self._asked + 1) % _MOST_QUESTIONS
        self._askers[self._asked] = (responder, asker)
        self._link.send(DATAGRAM, self._asked, packet)
