"""One thread that waits on every listener, and starts a thread for each connection."""

import contextlib
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from cerco.core.host.text import say
from cerco.core.policy.addresses import Address
from cerco.proxy.stream import tune_for_loopback

MOST_CONNECTIONS = 4096
_DESCRIPTORS_EACH = 2
_RESERVED_DESCRIPTORS = 768  # listeners, pipes, and the rest of the process
_FINAL_DATA_SECONDS = 0.5
_STOP, _LOOK_AGAIN = b".", b"+"
_IP_FREEBIND = 15  # linux/in.h

# Makes a socket of a family and a type in the sandbox's network namespace.
MakeSocket = Callable[[int, int], socket.socket]

# In a connection's thread, `client_port` is the port from which it came.
served = threading.local()


class Connection(Protocol):
    def serve(self) -> None: ...

    def abort(self, deadline: float) -> None:
        """Reset it. Until the deadline, what the sandbox said last may still be passed on."""


class Listeners:
    """Whatever stops the thread also closes the listeners, and so the network."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._stop, self._stopper = socket.socketpair()
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="cerco-egress", daemon=True)
        self._connections: dict[Connection, threading.Thread] = {}
        self._capacity = _make_room()

    def watch(self, source: socket.socket, on_readable: Callable[[], None]) -> None:
        source.setblocking(False)
        self._selector.register(source, selectors.EVENT_READ, on_readable)
        if isinstance(self._selector, selectors.SelectSelector):
            self._stopper.send(_LOOK_AGAIN)  # a `select` under way knows nothing of this one

    def accept(self, listener: socket.socket, wrap: Callable[[socket.socket], Connection]) -> None:
        tune_for_loopback(listener)
        try:
            listener.listen(MOST_CONNECTIONS)
        except OSError:
            listener.close()
            raise
        self.watch(listener, lambda: self._accept(listener, wrap))

    def start(self) -> None:
        self._thread.start()

    def abort_each(self, kind: type) -> None:
        """Reset the open connections of this kind, at once."""
        for connection in self._connections.copy():
            if isinstance(connection, kind):
                connection.abort(0)

    def close(self) -> None:
        self._stopper.send(_STOP)  # a forked copy of this process may hold it open
        if self._thread.ident is None:
            self._shut()
        else:
            self._thread.join()
        self._stop.close()
        self._stopper.close()

    def _run(self) -> None:
        # `splice` has no MSG_NOSIGNAL, and the program around us may let SIGPIPE kill it.
        # The connections' threads inherit the mask.
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            while True:
                for key, _ in self._selector.select():
                    if key.data:
                        key.data()
                    elif _STOP in self._stop.recv(4096):
                        return
        except Exception as error:
            say(f"the proxy failed ({type(error).__name__}), so the network is now closed")
        finally:
            self._shut()

    def _shut(self) -> None:
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket) and key.data:
                with contextlib.suppress(OSError):
                    key.fileobj.shutdown(socket.SHUT_RDWR)
                key.fileobj.close()
        self._selector.close()
        connections = self._connections.copy()
        deadline = time.monotonic() + _FINAL_DATA_SECONDS
        for connection in connections:
            connection.abort(deadline)
        deadline = time.monotonic() + 1  # one that is still dialling ends by itself
        for thread in connections.values():
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, listener: socket.socket, wrap: Callable[[socket.socket], Connection]) -> None:
        if len(self._connections) >= self._capacity:
            time.sleep(0.005)  # it waits in the backlog until another has ended
            return
        try:
            client, peer = listener.accept()
        except OSError:
            time.sleep(0.005)
            return
        try:
            client.setblocking(True)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = wrap(client)
        except OSError:
            client.close()
            return
        thread = threading.Thread(
            target=self._serve, args=(connection, peer[1]), name="cerco-egress", daemon=True
        )
        self._connections[connection] = thread
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare
            del self._connections[connection]
            client.close()

    def _serve(self, connection: Connection, client_port: int) -> None:
        served.client_port = client_port
        try:
            connection.serve()
        except Exception as error:
            # Only the type: the message might quote a request, secret and all.
            say(f"the proxy dropped a connection ({type(error).__name__})")
        finally:
            del self._connections[connection]


def bound(listener: socket.socket, address: Address, port: int) -> socket.socket:
    """Binds the socket and returns it. A socket that cannot be bound is closed."""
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


def _make_room() -> int:
    """Raises this process's limit on open files, and returns how many connections then fit."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_CONNECTIONS * _DESCRIPTORS_EACH + _RESERVED_DESCRIPTORS
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    affordable = (soft - _RESERVED_DESCRIPTORS) // _DESCRIPTORS_EACH
    return MOST_CONNECTIONS if soft < 0 else max(8, min(MOST_CONNECTIONS, affordable))
