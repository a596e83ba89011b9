"""A queue that `select` can wait for, on Windows too."""

import contextlib
import queue
import socket
from typing import Generic, TypeVar

Item = TypeVar("Item")


class SelectableQueue(Generic[Item]):
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._readable, self._writable = socket.socketpair()  # they carry a byte for each item

    def fileno(self) -> int:
        return self._readable.fileno()

    def put(self, item: Item) -> None:
        self._queue.put(item)
        with contextlib.suppress(OSError):  # nobody is listening any more
            self._writable.send(b"!")

    def take(self) -> Item:
        item = self._queue.get()
        with contextlib.suppress(OSError):
            self._readable.recv(1)
        return item

    def close(self) -> None:
        self._writable.close()
        self._readable.close()
