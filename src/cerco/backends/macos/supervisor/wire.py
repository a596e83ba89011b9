"""The lines between the host, the supervisor and its leaders. All are outside the sandbox."""

import contextlib
import json
import socket
from typing import NamedTuple

from cerco.backends.remote.frames import as_count, count_in
from cerco.backends.remote.messages import Message

# One byte on the control socket. With it come a socket for the rest, and a command's descriptors:
# its three streams, and perhaps a terminal.
SPAWN, ASSIST, ASK = b"s", b"a", b"q"
MOST_DESCRIPTORS = 5


class Orders(NamedTuple):
    """The first message to the supervisor."""

    host: int  # its process
    mark: str
    folders: list[str]  # to remove at the end
    tmpdir: str
    limits: dict[str, float]


class StreamLine:
    """Each message follows its length, since macOS has no sockets that keep packets apart."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message) -> None:
        """If the other side has gone, the next `receive` tells."""
        body = json.dumps(message).encode()
        with contextlib.suppress(OSError):
            self.connection.sendall(as_count(len(body)) + body)

    def receive(self) -> Message:
        """Returns {} if the other side has gone. It never reads ahead, so `select` stays right."""
        size = self._read(4)
        body = size and self._read(count_in(size))
        return dict(json.loads(body)) if body else {}

    def close(self) -> None:
        self.connection.close()

    def _read(self, count: int) -> bytes:
        data = b""
        with contextlib.suppress(OSError):
            while len(data) < count and (part := self.connection.recv(count - len(data))):
                data += part
        return data if len(data) == count else b""
