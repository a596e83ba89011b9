"""TCP among a sandbox's own processes, on the host's loopback.

The sandbox cannot make, bind or connect a TCP socket: seccomp refuses the first, and Landlock the
others. The host makes each one, ties it to the loopback device, which only a privileged process
can undo, and keeps a copy until it listens or connects. It connects the copy only to a server that
it bound for this sandbox, or to a port of the host's that the policy opens.

A server that asks for a fixed port gets a random one, unless the port is published. It then neither
collides with the host's servers and other sandboxes', nor receives what the host's programs meant
for those. Inside, `connect`, `getsockname` and `getpeername` keep to the port that was asked for.
"""

import contextlib
import errno
import os
import select
import socket
import sys
from typing import NamedTuple, TypeVar

from cerco.core.backend import DECOY_PROXY, ConnectAttempt, Observation
from cerco.core.linux.emulation import tcp_table
from cerco.core.linux.emulation.call import EmulatedCall, failure
from cerco.core.linux.emulation.plan import Emulation
from cerco.core.linux.init import kernel
from cerco.core.linux.notices import program_of
from cerco.core.linux.observer import sockets

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_SOCKET_KIND = 0xF
_MAPPED = bytes(10) + b"\xff\xff"
_LOCALHOST = {4: bytes([127, 0, 0, 1]), 16: bytes(15) + b"\1"}
_MOST_HELD = 256
_MOST_REMEMBERED = 1 << 14
# A full backlog would leave a connection pending, to reach whoever has the port by its next try.
# So backlogs are large, and a handshake is given up before its first repeat, a second later.
_BACKLOG = 4096
_HANDSHAKE_MILLISECONDS = 900

Value = TypeVar("Value")


class _Place(NamedTuple):
    address: bytes  # packed: 4 bytes or 16
    port: int

    @property
    def plain(self) -> bytes:
        """An IPv4 address as such, even if an IPv6 socket names it."""
        return self.address.removeprefix(_MAPPED) if len(self.address) == 16 else self.address

    @property
    def is_wildcard(self) -> bool:
        return not any(self.plain)

    @property
    def is_loopback(self) -> bool:
        return self.plain[0] == 127 if len(self.plain) == 4 else self.plain == _LOCALHOST[16]

    @property
    def host(self) -> str:
        family = socket.AF_INET if len(self.plain) == 4 else socket.AF_INET6
        return socket.inet_ntop(family, self.plain)

    def takes(self, target: "_Place") -> bool:
        """Whether a server at this address may get a connection to that one."""
        is_wide_enough = len(self.plain) >= len(target.plain)
        return self.plain == target.plain or (self.is_wildcard and is_wide_enough)

    def packed(self) -> bytes:
        """As a sockaddr_in or a sockaddr_in6."""
        port = self.port.to_bytes(2, "big")
        if len(self.address) == 4:
            return kernel.words(socket.AF_INET, size=2) + port + self.address + bytes(8)
        return kernel.words(socket.AF_INET6, size=2) + port + bytes(4) + self.address + bytes(4)


class Loopback:
    def __init__(self, emulation: Emulation, observation: Observation) -> None:
        self._emulation, self._observation = emulation, observation
        # Sockets are known by their inodes.
        self._held: dict[int, socket.socket] = {}
        self._let_go: dict[int, None] = {}  # for want of room, before they were used
        self._bound: dict[int, _Place] = {}  # as the sandbox sees it
        self._peers: dict[int, _Place] = {}  # likewise
        self._moved: dict[int, int] = {}  # the real port of each that was asked for

    def perform(self, call: EmulatedCall) -> bool:
        if call.name == "socket":
            return self._make(call)
        try:
            path = call.descriptor(call.integer(0))
            inode, protocol = os.stat(path).st_ino, sockets.protocol_of(call.pid, call.integer(0))
        except OSError:
            return False
        if not protocol.startswith(b"TCP"):
            return False
        if call.name == "listen":
            return self._listen(call, inode)
        if call.name in ("getsockname", "getpeername"):
            return self._tell_name(call, inode)
        family = socket.AF_INET if protocol == b"TCP" else socket.AF_INET6
        if (place := _place_in(call, family)) is None:
            return False
        held = self._copy_of(call, inode, family)
        call.confirm()
        if call.name == "bind":
            self._bind(held, place)
        else:
            self._connect(call, held, place)
        return call.succeed()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _make(self, call: EmulatedCall) -> bool:
        family, kind, protocol = map(call.integer, range(3))
        if family == socket.AF_UNIX or kind & _SOCKET_KIND != socket.SOCK_STREAM:
            return False  # the observer refuses it, and says why
        if protocol not in (0, socket.IPPROTO_TCP):
            raise failure(errno.EPROTONOSUPPORT)
        return call.give(self._new_socket(family, kind).fileno(), kind)

    def _new_socket(self, family: int, flags: int) -> socket.socket:
        made = _on_loopback(family)
        os.set_blocking(made.fileno(), not flags & os.O_NONBLOCK)
        self._held[_inode_of(made)] = made
        # Nothing tells the host that the sandbox has closed a socket without using it.
        if len(self._held) > _MOST_HELD:
            oldest = next(iter(self._held))
            self._held.pop(oldest).close()
            _remember(self._let_go, oldest, None)
        return made

    def _copy_of(self, call: EmulatedCall, inode: int, family: int) -> socket.socket:
        if held := self._held.get(inode):
            return held
        if inode not in self._let_go:
            raise failure(errno.EINVAL if call.name == "bind" else errno.EISCONN)
        flags = sockets.flags_of(call.pid, call.integer(0))
        fresh = self._new_socket(family, flags)
        call.replace(call.integer(0), fresh.fileno(), flags)
        return fresh

    def _release(self, held: socket.socket) -> None:
        """A copy that was kept would keep the socket open after the sandbox has closed it."""
        self._held.pop(_inode_of(held)).close()

    def _bind(self, held: socket.socket, place: _Place) -> None:
        if not (place.is_loopback or place.is_wildcard):
            raise failure(errno.EADDRNOTAVAIL)
        if place.port in self._emulation.published:
            self._bind_published(held, place)
        elif place.port:
            self._bind_moved(held, place)
        else:
            _bind(held, place)
        self._note_bound(held, place.port)

    def _bind_published(self, held: socket.socket, place: _Place) -> None:
        # Programs bind a port and close it, to see whether it is free.
        for inode in [each for each in self._held if self._bound.get(each) == place]:
            self._held.pop(inode).close()
        _bind(held, place)

    def _bind_moved(self, held: socket.socket, place: _Place) -> None:
        """Bind beside the sandbox's other servers on that port, so the kernel finds conflicts."""
        serving = self._servers(tcp_table.entries(tcp_table.LISTENING), place.port)
        real = serving[0].port if serving else self._moved.get(place.port, 0)
        try:
            _bind(held, place._replace(port=real))
        except OSError as error:
            if serving or error.errno != errno.EADDRINUSE:
                raise
            _bind(held, place._replace(port=0))
        self._moved[place.port] = held.getsockname()[1]

    def _note_bound(self, held: socket.socket, asked: int) -> None:
        if len(self._bound) >= _MOST_REMEMBERED:
            alive = {*self._held, *(each.inode for each in tcp_table.entries(tcp_table.LISTENING))}
            self._bound = {inode: self._bound[inode] for inode in alive & self._bound.keys()}
        host, port = held.getsockname()[:2]
        self._bound[_inode_of(held)] = _Place(socket.inet_pton(held.family, host), asked or port)

    def _listen(self, call: EmulatedCall, inode: int) -> bool:
        if (held := self._held.get(inode)) is None:
            return False  # the kernel's own `listen` can choose neither a device nor a port
        call.confirm()
        held.listen(_BACKLOG)
        if inode not in self._bound:
            self._note_bound(held, 0)
        self._release(held)
        return call.succeed()

    def _servers(
        self, listening: list[tcp_table.TcpSocket], port: int
    ) -> list[tcp_table.TcpSocket]:
        """The sandbox's own servers that listen on what it knows as that port."""
        own = (each for each in listening if each.inode in self._bound)
        return [each for each in own if self._bound[each.inode].port == port]

    def _connect(self, call: EmulatedCall, held: socket.socket, target: _Place) -> None:
        if target.is_wildcard:
            prefix = target.address[: -len(target.plain)]
            target = target._replace(address=prefix + _LOCALHOST[len(target.plain)])
        listening = tcp_table.entries(tcp_table.LISTENING) if target.is_loopback else []
        takers = [each for each in listening if _Place(*each[:2]).takes(target)]
        foreign = {each.port for each in takers if each.inode not in self._bound}
        own = [each for each in self._servers(takers, target.port) if each.port not in foreign]
        if own:
            _connect(held, target._replace(port=own[0].port))
        else:
            inode, is_hosts = _inode_of(held), target.port in foreign
            program, fd = program_of(call.pid), call.integer(0)
            attempt = ConnectAttempt(
                target.host, target.port, call.pid, inode, program, lambda: is_hosts, fd
            )
            self._connect_to_host(held, target, attempt)
        _remember(self._peers, _inode_of(held), target)
        self._release(held)

    def _connect_to_host(
        self, held: socket.socket, target: _Place, attempt: ConnectAttempt
    ) -> None:
        if target.is_loopback and self._emulation.reaches_host(target.host, target.port):
            self._tell_of(attempt)
            _connect(held, target)
        elif attempt[:2] == DECOY_PROXY and (serve := self._observation.on_decoy_client):
            serve(_connect_to_cerco(held, target), attempt)
        else:
            self._tell_of(attempt)
            raise failure(errno.ECONNREFUSED if target.is_loopback else errno.EPERM)

    def _tell_of(self, attempt: ConnectAttempt) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._observation.on_connect(attempt)

    def _tell_name(self, call: EmulatedCall, inode: int) -> bool:
        if call.name == "getpeername":
            place = self._peers.get(inode)
        elif inode in self._peers or (inode in self._held and inode not in self._bound):
            place = None
        else:
            place = self._bound.get(inode) or self._place_of_accepted(inode)
        if place is None or (place.port not in self._moved and place.port != DECOY_PROXY[1]):
            return False
        room, name = int.from_bytes(call.data(2, 4), "little"), place.packed()
        call.write(1, name[:room])
        call.write(2, kernel.words(len(name), size=4))
        return call.succeed()

    def _place_of_accepted(self, inode: int) -> _Place | None:
        asked = {real: port for port, real in self._moved.items()}
        for each in tcp_table.entries(tcp_table.CONNECTED) if asked else ():
            if each.inode == inode and each.port in asked:
                return _Place(each.address, asked[each.port])
        return None


def _place_in(call: EmulatedCall, family: int) -> _Place | None:
    """The call's address, or None if it is not of the socket's family, which Landlock refuses."""
    raw = call.data(1, min(max(call.integer(2), 0), sockets.LONGEST_ADDRESS))
    start, size, shortest = (4, 4, 16) if family == socket.AF_INET else (8, 16, 24)
    if len(raw) < shortest or int.from_bytes(raw[:2], "little") != family:
        return None
    return _Place(raw[start : start + size], int.from_bytes(raw[2:4], "big"))


def _on_loopback(family: int) -> socket.socket:
    made = socket.socket(family)
    try:
        made.settimeout(None)  # whatever default the program around Cerco has set
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except OSError:
        made.close()
        raise
    return made


def _inode_of(held: socket.socket) -> int:
    return os.fstat(held.fileno()).st_ino


def _remember(known: dict[int, Value], inode: int, value: Value) -> None:
    known[inode] = value
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]


def _bind(held: socket.socket, place: _Place) -> None:
    name = place.packed()
    kernel.libc("bind", held.fileno(), name, len(name))


def _connect(held: socket.socket, target: _Place) -> None:
    """On loopback a handshake takes no time, so even a socket that never blocks gets the result."""
    fd, name = held.fileno(), target.packed()
    was_blocking = os.get_blocking(fd)
    os.set_blocking(fd, False)
    try:
        kernel.libc("connect", fd, name, len(name))
    except BlockingIOError:
        poll = select.poll()
        poll.register(fd, select.POLLOUT)
        is_over = poll.poll(_HANDSHAKE_MILLISECONDS)
        error = held.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if is_over else errno.ETIMEDOUT
        # A second `connect` would start anew if the sandbox had meanwhile broken this one off.
        if error:
            kernel.libc("connect", fd, bytes(16), 16)  # AF_UNSPEC, which breaks it off
            raise failure(error) from None
    finally:
        os.set_blocking(fd, was_blocking)


def _connect_to_cerco(held: socket.socket, target: _Place) -> int:
    """Connect the socket to this very process. Returns this process's end."""
    with _on_loopback(socket.AF_INET) as server:
        server.bind((target.host, 0))
        server.listen()
        server.settimeout(_HANDSHAKE_MILLISECONDS / 1000)
        _connect(held, target._replace(port=server.getsockname()[1]))
        client, (_, port) = server.accept()
    with client:
        if port != held.getsockname()[1]:  # another program was quicker
            raise failure(errno.ECONNRESET)
        return client.detach()
