"""Messages and byte streams over the one pair of pipes that wsl.exe gives.

A stream sends its next piece only when the last has been written out, so a reader that stalls
holds up nothing but its own stream, and memory stays bounded.
"""

import contextlib
import json
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

PIECE = 1 << 16

_HEADER = struct.Struct("<BQI")  # kind, stream, length
_MESSAGE, _DATA, _MORE, _ENOUGH = range(4)
_LARGEST = 1 << 26


class PipeLink:
    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink, self._writing = source, sink, threading.Lock()
        self._incoming: dict[int, queue.SimpleQueue[bytes]] = {}
        self._outgoing: dict[int, queue.SimpleQueue[bool]] = {}
        self._has_ended = False

    def send(self, **message: object) -> None:
        self._write(_MESSAGE, 0, json.dumps(message).encode())

    def messages(self) -> Iterator[dict[str, Any]]:
        """Until the other side ends. Streams flow only while this is being read."""
        try:
            while len(header := self._source.read(_HEADER.size)) == _HEADER.size:
                kind, stream, length = _HEADER.unpack(header)
                if length > _LARGEST or len(data := self._source.read(length)) < length:
                    return
                if kind == _MESSAGE:
                    yield json.loads(data)
                elif kind == _DATA and (pieces := self._incoming.get(stream)):
                    pieces.put(data)
                elif kind != _DATA and (answers := self._outgoing.get(stream)):
                    answers.put(kind == _MORE)
        finally:
            self._has_ended = True
            for pieces in self._incoming.copy().values():
                pieces.put(b"")
            for answers in self._outgoing.copy().values():
                answers.put(False)

    def hang_up(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._sink.close()

    def pour(self, stream: int, read: Callable[[], bytes], done: Callable[[], object]) -> None:
        """Send what `read` gives, until that is empty or the other side wants no more."""
        answers = self._outgoing[stream] = queue.SimpleQueue()

        def work() -> None:
            with contextlib.suppress(OSError):
                while not self._has_ended and (data := read()):
                    self._write(_DATA, stream, data)
                    if self._has_ended or not answers.get():
                        break
            self._write(_DATA, stream, b"")
            del self._outgoing[stream]
            done()

        _in_background(work)

    def catch(
        self, stream: int, write: Callable[[bytes], object], done: Callable[[], object]
    ) -> None:
        """Call this before telling the other side of the stream."""
        pieces = self._incoming[stream] = queue.SimpleQueue()

        def work() -> None:
            try:
                while (not self._has_ended or not pieces.empty()) and (data := pieces.get()):
                    write(data)
                    self._write(_MORE, stream, b"")
            except OSError:
                self._write(_ENOUGH, stream, b"")
            del self._incoming[stream]
            done()

        _in_background(work)

    def join(self, stream: int, connection: socket.socket, announce: Callable[[], None]) -> None:
        """Carry a connection both ways, and close it at the end."""
        first = threading.Lock()

        def half_done(direction: int) -> None:
            with contextlib.suppress(OSError):
                connection.shutdown(direction)
            if not first.acquire(blocking=False):
                connection.close()

        self.catch(stream, connection.sendall, lambda: half_done(socket.SHUT_WR))
        announce()
        self.pour(stream, lambda: connection.recv(PIECE), lambda: half_done(socket.SHUT_RD))

    def _write(self, kind: int, stream: int, data: bytes) -> None:
        # If the other side has gone, `messages` is about to end.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._sink.write(_HEADER.pack(kind, stream, len(data)) + data)
            self._sink.flush()


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="cerco-wsl", daemon=True).start()
