"""Messages between the host, the supervisor and its leaders. All three are outside the sandbox."""

import marshal
import socket
from typing import Any, NamedTuple

# One byte on the control socket. With it come a socket for the rest, and a command's descriptors.
SPAWN, ASSIST, ASK = b"s", b"a", b"q"
MOST_DESCRIPTORS = 5


class Orders(NamedTuple):
    """The first message to the supervisor."""

    mark: str
    folders: list[str]  # to remove at the end
    scratch: str
    limits: dict[str, float]


class Start(NamedTuple):
    """The first message to a leader. A descriptor after the three streams is the terminal."""

    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    foreground: bool
    mark: str
    announces: bool = False  # whether the host waits for a "started" event


def send(channel: socket.socket, *words: Any) -> bool:
    """False if the other side has gone."""
    body = marshal.dumps(words)
    try:
        channel.sendall(len(body).to_bytes(4, "little") + body)
    except OSError:
        return False
    return True


def receive(channel: socket.socket) -> tuple[Any, ...]:
    """Empty if the other side has gone. It reads no further, so that `select` stays true."""
    size = _read(channel, 4)
    body = size and _read(channel, int.from_bytes(size, "little"))
    return tuple(marshal.loads(body)) if body else ()


def _read(channel: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        try:
            part = channel.recv(count - len(data))
        except OSError:
            return b""
        if not part:
            return b""
        data += part
    return data
