"""A command's events, for backends that learn of them in a thread."""

import contextlib
import queue
import socket

from cerco.core.backend import Event
from cerco.errors import SandboxError


class EventQueue:
    """A queue that `select` can wait for, on Windows too."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Event | SandboxError] = queue.SimpleQueue()
        self._bell, self._rope = socket.socketpair()

    def fileno(self) -> int:
        return self._bell.fileno()

    def put(self, event: Event | SandboxError) -> None:
        self._queue.put(event)
        with contextlib.suppress(OSError):  # nobody is listening any more
            self._rope.send(b"!")

    def take(self) -> Event:
        event = self._queue.get()
        with contextlib.suppress(OSError):
            self._bell.recv(1)
        if isinstance(event, SandboxError):
            raise event
        return event

    def close(self) -> None:
        self._rope.close()
        self._bell.close()
