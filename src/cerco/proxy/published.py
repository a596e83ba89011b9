"""Published ports, by which the host's loopback reaches a server inside the sandbox."""

import contextlib
import errno
import socket

from cerco.core.policy.addresses import Address
from cerco.core.policy.network import LOCALHOST
from cerco.errors import SandboxError
from cerco.proxy.dialler import connect_socket, family_of
from cerco.proxy.listeners import Listeners, MakeSocket, bound
from cerco.proxy.stream import Stream, await_final_data
from cerco.proxy.tunnel import tunnel


def publish_port(listeners: Listeners, make_socket: MakeSocket, port: int, wanted: int) -> int:
    """Returns the port on the host, which is a free one if `wanted` is 0 or is taken."""

    def listen(address: Address, on_host: int) -> int:
        listener = bound(socket.socket(family_of(address)), address, on_host)
        listeners.accept(listener, lambda visitor: PublishedConnection(visitor, port, make_socket))
        return int(listener.getsockname()[1])

    try:
        try:
            on_host = listen(LOCALHOST[0], wanted)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            on_host = listen(LOCALHOST[0], 0)
    except OSError as error:
        raise SandboxError(
            f"cannot publish port {port} on the host ({error.strerror}). Publish another."
        ) from None
    with contextlib.suppress(OSError):  # the host may have no IPv6
        listen(LOCALHOST[1], on_host)
    return on_host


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
