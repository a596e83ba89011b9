"""Moving bytes between two streams. Bulk goes through the kernel, with `splice`."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from cerco.proxy.stream import CHUNK, Stream

_PIPE_SIZE = 1 << 18
# A pipe costs two descriptors, so a connection gets one only after it has moved this much.
_BULK_FROM = 4 * CHUNK
# Pipes count against a quota of the user's, past which all their new pipes are tiny.
MOST_PIPES = 32
_pipes = threading.BoundedSemaphore(MOST_PIPES)
_ENDLESS = 1 << 62


def tunnel(one: Stream, other: Stream) -> None:
    """Returns when both directions have ended. Each end is passed on as what it was."""

    def direction(source: Stream, destination: Stream) -> None:
        try:
            copy(source, destination)
            destination.end_sending(like=source)
        except OSError:
            # If it is the destination that has gone, the other direction finds that out, once
            # it has passed on what the destination said before.
            if source.is_broken:
                destination.break_off()

    back = threading.Thread(target=direction, args=(other, one), name="cerco-egress", daemon=True)
    back.start()
    direction(one, other)
    back.join()


def copy(source: Stream, destination: Stream, size: int = _ENDLESS) -> int:
    """Copies `size` bytes, or fewer if the source ends. Returns how many it copied."""
    left = size
    can_splice = source.is_plain and destination.is_plain and hasattr(os, "splice")
    while left:
        if (
            sys.platform == "linux"
            and can_splice
            and size - left >= _BULK_FROM
            and _pipes.acquire(blocking=False)
        ):
            try:
                with _pipe() as pipe:
                    return size - _splice(source, destination, pipe, left)
            finally:
                _pipes.release()
        data = source.receive()
        if not data:
            break
        data, source.unread = data[:left], data[left:]
        destination.send(data)
        left -= len(data)
    return size - left


if sys.platform == "linux":
    import fcntl

    def _splice(source: Stream, destination: Stream, pipe: tuple[int, int], left: int) -> int:
        def fill() -> int:
            return os.splice(source.socket.fileno(), pipe[1], min(left, _PIPE_SIZE))

        while left and (held := source.receive_with(fill)):
            left -= held
            with destination.sending():
                while held:
                    held -= os.splice(pipe[0], destination.socket.fileno(), held)
        return left

    @contextlib.contextmanager
    def _pipe() -> Iterator[tuple[int, int]]:
        read, write = os.pipe()
        try:
            with contextlib.suppress(OSError):  # past the user's quota it stays small
                fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            yield read, write
        finally:
            os.close(read)
            os.close(write)
