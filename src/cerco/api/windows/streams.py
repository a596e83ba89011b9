"""Offers a command's pipes as asyncio streams.

The event loop cannot wait for such a pipe, so a thread copies between it and a socket.
"""

import asyncio
import contextlib
import io
import socket
import threading
from collections.abc import Callable

from cerco.core.host.files import write_all

_CHUNK = 1 << 16


async def reader_of(file: io.FileIO) -> asyncio.StreamReader:
    def copy(near: socket.socket) -> None:
        while chunk := file.read(_CHUNK):
            near.sendall(chunk)

    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().create_connection(
        lambda: _UntilTheEnd(reader), sock=_bridge(file, copy)
    )
    return reader


async def writer_of(file: io.FileIO) -> asyncio.StreamWriter:
    def copy(near: socket.socket) -> None:
        while chunk := near.recv(_CHUNK):
            write_all(file.fileno(), chunk)

    return (await asyncio.open_connection(sock=_bridge(file, copy)))[1]


class _UntilTheEnd(asyncio.StreamReaderProtocol):
    def eof_received(self) -> bool:
        super().eof_received()
        return False  # nothing is ever sent back, so the socket can close


def _bridge(file: io.FileIO, copy: Callable[[socket.socket], None]) -> socket.socket:
    near, far = socket.socketpair()

    def run() -> None:
        with file, near, contextlib.suppress(OSError):
            copy(near)

    threading.Thread(target=run, name="cerco-async", daemon=True).start()
    return far
