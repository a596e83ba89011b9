"""The socket between a named sandbox's keeper and a client, for messages with file descriptors."""

import _socket
import json
import os
import sys
from collections.abc import Sequence

from cerco.backends.remote.messages import Message
from cerco.core.host.files import write_all
from cerco.core.host.waiting import is_ready
from cerco.core.linux.init import kernel, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


PROTOCOL = 3

_IN_LAST_DESCRIPTOR = b"+"


class KeeperSocket:
    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def peer(self) -> tuple[int, int]:
        """Returns the PID and user ID of the other end, as the kernel reports them."""
        raw = self._connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return int.from_bytes(raw[:4], sys.byteorder), int.from_bytes(raw[4:8], sys.byteorder)

    def is_ready(self, event: int, seconds: float | None) -> bool:
        return is_ready(self.fileno(), seconds, event)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """If the other side has gone, the next `receive` tells."""
        data = json.dumps(message).encode()
        if len(data) <= wire.LONGEST_PACKET:
            wire.send(self._connection, data, list(fds))
            return
        bulk = kernel.memfd_create(b"cerco")
        try:
            write_all(bulk, data)
            wire.send(self._connection, _IN_LAST_DESCRIPTOR, [*fds, bulk])
        finally:
            os.close(bulk)

    def receive(self, *, may_be_long: bool = True) -> tuple[Message, list[int]]:
        """An empty message means that the other side has gone."""
        data, fds = wire.receive(self._connection)
        if data == _IN_LAST_DESCRIPTOR and fds and may_be_long:
            with open(fds.pop(), "rb") as bulk:
                bulk.seek(0)
                data = bulk.read()
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            message = {}
        return message if isinstance(message, dict) else {}, fds

    def close(self) -> None:
        self._connection.close()
