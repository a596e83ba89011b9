"""The multiplexer of `remote/frames.py` over wsl.exe's pipes, with a thread for each stream."""

import contextlib
import json
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

from cerco.backends.remote.frames import (
    DATA,
    END,
    ENOUGH,
    FIRST_MESSAGE,
    PIECE,
    RESET,
    ROOM,
    WINDOW,
    BrokenLinkError,
    FrameReader,
    as_count,
    count_in,
    frame,
)
from cerco.backends.remote.messages import Message
from cerco.proxy.stream import NO_LINGER

SANDBOX = 0  # the number of the messages that are about no command

_LONGEST = 1 << 26


class PipeLink:
    def __init__(self, source: int, sink: IO[bytes]) -> None:
        self._source, self._sink, self._writing = source, sink, threading.Lock()
        self._incoming: dict[int, queue.SimpleQueue[tuple[int, bytes]]] = {}
        self._rooms: dict[int, queue.SimpleQueue[int]] = {}  # of outgoing streams; 0 for no more
        self._has_ended = False

    def send(self, message: Message, number: int = SANDBOX) -> None:
        self._write(FIRST_MESSAGE, number, json.dumps(message).encode())

    def messages(self) -> Iterator[tuple[int, Message]]:
        """Yields each message with its number. Streams flow only while this is being read."""
        reader = FrameReader(_LONGEST)
        try:
            while data := os.read(self._source, PIECE):
                reader.feed(data)
                for kind, number, content in iter(reader.next_frame, None):
                    if kind == FIRST_MESSAGE:
                        yield number, json.loads(content)
                    elif kind in (DATA, END, RESET) and (frames := self._incoming.get(number)):
                        frames.put((kind, content))
                    elif kind in (ROOM, ENOUGH) and (rooms := self._rooms.get(number)):
                        rooms.put(count_in(content))
        except (BrokenLinkError, OSError):
            return
        finally:
            self._has_ended = True
            for frames in self._incoming.copy().values():
                frames.put((RESET, b""))
            for rooms in self._rooms.copy().values():
                rooms.put(0)

    def hang_up(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._sink.close()

    def send_stream(
        self, number: int, read: Callable[[], bytes], done: Callable[[], object]
    ) -> None:
        """Send what `read` gives, until that is empty or fails, or the other end wants no more."""
        rooms = self._rooms[number] = queue.SimpleQueue()

        def work() -> None:
            room, ending = WINDOW, END
            try:
                while not self._has_ended and (data := read()):
                    self._write(DATA, number, data)
                    room -= len(data)
                    while room < PIECE or not rooms.empty():
                        if self._has_ended or not (freed := rooms.get()):
                            return
                        room += freed
            except OSError:
                ending = RESET
            finally:
                self._write(ending, number)
                del self._rooms[number]
                done()

        _in_background(work)

    def receive_stream(
        self, number: int, write: Callable[[bytes], object], done: Callable[[bool], object]
    ) -> None:
        """Call this before telling the other end of it. `done` is told whether it was cut."""
        frames = self._incoming[number] = queue.SimpleQueue()

        def work() -> None:
            kind = DATA
            try:
                while kind == DATA and (not self._has_ended or not frames.empty()):
                    kind, data = frames.get()
                    if data:
                        write(data)
                        self._write(ROOM, number, as_count(len(data)))
            except OSError:
                self._write(ENOUGH, number)
                kind = END
            del self._incoming[number]
            done(kind != END)

        _in_background(work)

    def join(self, number: int, connection: socket.socket, announce: Callable[[], None]) -> None:
        """Carry a connection both ways, and close it at the end. A reset arrives as a reset."""
        first, was_cut = threading.Lock(), threading.Event()

        def read() -> bytes:
            data = connection.recv(PIECE)
            if not data and was_cut.is_set():
                raise ConnectionResetError  # the kernel reports it once, and told the writer
            return data

        def write(data: bytes) -> None:
            try:
                connection.sendall(data)
            except ConnectionResetError:
                was_cut.set()
                raise

        def received(is_cut: bool) -> None:
            with contextlib.suppress(OSError):
                if is_cut:
                    was_cut.set()
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
                connection.shutdown(socket.SHUT_RD if is_cut else socket.SHUT_WR)
            half_done(is_last=is_cut and sys.platform == "win32")  # only closing wakes `read` there

        def half_done(is_last: bool = False) -> None:
            if not first.acquire(blocking=False) or is_last:
                connection.close()

        self.receive_stream(number, write, received)
        announce()
        self.send_stream(number, read, half_done)

    def _write(self, kind: int, number: int, data: bytes = b"") -> None:
        # If the other end has gone, `messages` is about to end.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._sink.write(frame(kind, number, data))
            self._sink.flush()


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="cerco-wsl", daemon=True).start()
