"""Joining the guest's loopback to that of the sandbox around QEMU, where the proxy listens.

The guest may name any address, since each connection is made in that network namespace.
"""

import errno
import os
import resource
import socket
import sys
from collections.abc import Callable
from typing import Any

from cerco.backends.microvm.guest.link import CONNECTION, DATAGRAM, LinkStream, refuse_stream
from cerco.backends.microvm.host_link import HostLink
from cerco.backends.remote.frames import FIRST_OF_GUEST, BrokenLinkError
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


MOST_STREAMS = 1024
_MOST_QUESTIONS = 64
_LONGEST_DATAGRAM = 4096
_FAMILIES = {4: socket.AF_INET, 16: socket.AF_INET6}  # by the length of an address


class Bridge:
    """Makes the guest's connections and DNS queries for it, and carries visitors to its ports."""

    def __init__(
        self,
        host_link: HostLink,
        make_socket: Callable[[int, int], int],
        is_empty: Callable[[], bool],
    ) -> None:
        self._host_link, self._make_socket, self._is_empty = host_link, make_socket, is_empty
        self._responder: tuple[str, int] | None = None
        self._questions: dict[socket.socket, None] = {}  # oldest first
        host_link.handlers |= {CONNECTION: self._connect, DATAGRAM: self._ask}

    def mirrored(self, fd: int) -> socket.socket:
        made = _MirroredSocket(fileno=fd)
        made.bridge = self
        return made

    def listen(self, listener: socket.socket) -> None:
        address = listener.getsockname()[:2]
        if listener.type == socket.SOCK_DGRAM:
            self._responder = address
        self.order("listen", int(listener.family), int(listener.type), *address)

    def order(self, *details: object) -> None:
        """It needs no answer: it reaches the guest before the command or DNS reply that follows."""
        self._host_link.soon(lambda: self._host_link.order(0, *details))

    def visit(self, visitor: socket.socket, port: int) -> None:
        """Connect this socket to a port in the guest."""
        if self._is_empty() or self._is_full():
            raise ConnectionRefusedError(errno.ECONNREFUSED, "nothing listens there")
        with self._socket(visitor.family, socket.SOCK_STREAM) as meeting:
            meeting.bind(("127.0.0.1" if visitor.family == socket.AF_INET else "::1", 0))
            meeting.listen()
            socket.socket.connect(visitor, meeting.getsockname())
            inside = meeting.accept()[0]
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host_link, number = self._host_link, self._host_link.next_number()

        def join() -> None:
            LinkStream(host_link.link, number, inside.detach(), "socket")
            host_link.order(0, "visit", number, port)

        if not host_link.soon(join):
            inside.close()

    def close(self) -> None:
        for asker in self._questions:
            asker.close()

    def _is_full(self) -> bool:
        """Each stream is a descriptor here, and the guard must never be left without any."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return len(self._host_link.link.streams) >= min(MOST_STREAMS, descriptors // 4)

    def _socket(self, family: int, kind: int) -> socket.socket:
        return socket.socket(fileno=self._make_socket(family, kind))

    def _connect(self, number: int, data: bytes) -> None:
        link, family = self._host_link.link, _FAMILIES.get(len(data) - 2)
        if family is None or number < FIRST_OF_GUEST or number in link.streams:
            raise BrokenLinkError("a connection is of no known form")
        address = (socket.inet_ntop(family, data[2:]), int.from_bytes(data[:2], "little"))
        try:
            if self._responder is None or self._is_full():
                raise OSError("there is no proxy, or no room")
            with self._socket(family, socket.SOCK_STREAM) as connection:
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if (error := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
                    raise OSError(error, os.strerror(error))
                LinkStream(link, number, connection.detach(), "socket")
        except (OSError, SandboxError):
            refuse_stream(link, number)

    def _ask(self, number: int, packet: bytes) -> None:
        if self._responder is None or len(packet) > _LONGEST_DATAGRAM:
            raise BrokenLinkError("a datagram is of no known form")
        if len(self._questions) >= _MOST_QUESTIONS:
            self._forget(next(iter(self._questions)))
        try:
            with self._socket(socket.AF_INET, socket.SOCK_DGRAM) as made:
                made.connect(self._responder)
                made.send(packet)
                asker = made.dup()
        except (OSError, SandboxError):
            return  # as if it had been lost
        asker.setblocking(False)
        self._questions[asker] = None
        self._host_link.link.watched[asker.fileno()] = lambda: self._answer(number, asker)

    def _answer(self, number: int, asker: socket.socket) -> None:
        try:
            self._host_link.order(0, "answer", number, asker.recv(_LONGEST_DATAGRAM))
        except OSError:
            return
        finally:
            self._forget(asker)

    def _forget(self, asker: socket.socket) -> None:
        del self._questions[asker], self._host_link.link.watched[asker.fileno()]
        asker.close()


class _MirroredSocket(socket.socket):
    """What the proxy does with it, to listen or to set a route, is done in the guest as well."""

    bridge: Bridge

    def bind(self, address: Any) -> None:
        super().bind(address)
        if self.type == socket.SOCK_DGRAM:
            self.bridge.listen(self)

    def listen(self, backlog: int = socket.SOMAXCONN) -> None:
        super().listen(backlog)
        self.bridge.listen(self)

    def sendto(self, data: Any, *rest: Any) -> int:
        if self.family == socket.AF_NETLINK:
            self.bridge.order("route", bytes(data))
        return super().sendto(data, *rest)

    def connect(self, address: Any) -> None:
        self.bridge.visit(self, address[1])
