"""Copying between the caller's descriptors and pipes of the command's own.

A command never gets the caller's descriptor. Through /proc/self/fd it could reopen a read-only
file for writing, or write into the pipe that feeds the caller's shell; it could aim a socket
elsewhere. Output is copied byte for byte, unless it goes to a terminal.
"""

from __future__ import annotations

import _thread
import errno
import os
import sys
import time
from collections.abc import Sequence

from cerco.core.host.files import write_all
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.text import say
from cerco.core.policy.settings import TERMINAL_GRANTS

if TYPE_CHECKING:
    from cerco.api.escapes import EscapeFilter

if sys.platform == "win32":
    from cerco.api.windows import pipes as pipes
else:
    from cerco.api import pipes as pipes

# This much of the end of a failed command's output is searched for hidden paths.
LAST_WORDS_BYTES = 1 << 15


def seconds_until(deadline: float | None) -> float | None:
    """How long to wait for output to be delivered: at least a second."""
    return None if deadline is None else max(1, deadline - time.monotonic())


def with_latest(earlier: bytes, chunk: bytes) -> bytes:
    """Returns the last words of a stream, after `chunk` has followed `earlier`."""
    return (earlier + chunk[-LAST_WORDS_BYTES:])[-LAST_WORDS_BYTES:]


class OutputRelay:
    """Copies a pipe to `destination`, or to nowhere, until its last writer closes it."""

    def __init__(
        self, pipe: int, destination: int | None, escapes: EscapeFilter | None = None
    ) -> None:
        self._pipe, self._escapes = pipe, escapes
        try:
            self._destination = None if destination is None else os.dup(destination)
        except OSError:
            os.close(pipe)
            raise
        pipes.stop_blocking(pipe)
        self._taken = self._copied = 0
        self.last_words = b""
        self.error: OSError | None = None
        self._state = _thread.allocate_lock()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._copy, ())

    def _copy(self) -> None:
        try:
            while chunk := self._take():
                self.last_words = with_latest(self.last_words, chunk)
                self._deliver(self._escapes.feed(chunk) if self._escapes else chunk)
                self._copied = self._taken
            if self._escapes:
                self._deliver(self._escapes.finish())
        except BrokenPipeError:
            pass  # closing our end passes the news on, as SIGPIPE
        except OSError as error:
            # That is how Windows says that a pipe's reader has gone.
            if sys.platform != "win32" or error.errno != errno.EINVAL:
                self.error = error
        finally:
            with self._state:
                os.close(self._pipe)
                if self._destination is not None:
                    os.close(self._destination)
                self._running.release()

    def _deliver(self, data: bytes) -> None:
        if self._destination is not None:
            write_all(self._destination, data)

    def _take(self) -> bytes:
        """Reads under the lock, so that `flush` finds every byte either in the pipe or counted."""
        while True:
            try:
                with self._state:
                    chunk = pipes.read_now(self._pipe, 1 << 16)
                    self._taken += len(chunk)
                return chunk
            except BlockingIOError:
                poll = pipes.PipePoll()
                poll.add_readable(self._pipe)
                poll.wait(3600)

    def flush(self, seconds: float | None = None) -> None:
        """Wait for what has been written so far. A background process may keep the pipe open."""
        with self._state:
            if not self._running.locked():
                return
            written = pipes.unread(self._pipe) + self._taken
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self._running.acquire(timeout=0.05):
            is_late = deadline is not None and time.monotonic() > deadline
            if is_late or self._copied >= min(written, self._taken + self._left()):
                return
        self._running.release()

    def copy_of_pipe(self) -> int | None:
        """Returns None once the relay has ended, for want of a writer or of a destination."""
        with self._state:
            return os.dup(self._pipe) if self._running.locked() else None

    def _left(self) -> int:
        with self._state:
            return pipes.unread(self._pipe) if self._running.locked() else 0


class Stdio:
    """A command's stdin, stdout and stderr, which are added in that order, and their relays."""

    def __init__(self, terminal_grants: Sequence[str]) -> None:
        self._terminal_grants = terminal_grants
        self._filters: list[EscapeFilter] = []
        self.fds: list[int | None] = []
        self._theirs: list[int] = []
        self._input: pipes.InputRelay | None = None
        self._outputs: dict[int, tuple[OutputRelay, int]] = {}  # by the caller's descriptor

    def add_terminal(self) -> None:
        self.fds.append(None)

    def add_null(self) -> None:
        self._hand_over(os.open(os.devnull, os.O_RDWR))

    def add_same_as_last(self) -> None:
        self.fds.append(self.fds[-1])

    def add_pipe(self) -> int:
        """Returns the caller's end."""
        read, write = pipes.make_pipe()
        ours, theirs = (read, write) if self.fds else (write, read)
        self._hand_over(theirs)
        return ours

    def add_relayed(self, fd: int) -> None:
        if pipes.is_null(fd):
            self.add_null()
        elif not self.fds:
            self._input = pipes.InputRelay(fd)
            self.fds.append(self._input.pipe)
        elif same := [each for each in self._outputs if pipes.is_same_file(each, fd)]:
            # One pipe for `2>&1` keeps the order of the lines.
            self.fds.append(self._outputs[same[0]][1])
        else:
            escapes = self.filter_for(fd) if os.isatty(fd) else None
            relay = OutputRelay(self.add_pipe(), fd, escapes)
            self._outputs[fd] = (relay, self._theirs[-1])

    def filter_for(self, terminal: int) -> EscapeFilter:
        from cerco.api.escapes import EscapeFilter

        self._filters.append(EscapeFilter(self._terminal_grants, os.device_encoding(terminal)))
        return self._filters[-1]

    def tell_what_was_dropped(self) -> None:
        """Tells the person of each kind of dropped escape sequence that a grant would allow."""
        for name in sorted({name for each in self._filters for name in each.lacked}):
            say(
                f"blocked an attempt to {TERMINAL_GRANTS[name]} through the terminal. To allow "
                f'it: terminal = ["{name}"] under [ui]'
            )

    def _hand_over(self, fd: int) -> None:
        self.fds.append(fd)
        self._theirs.append(fd)

    def release(self) -> None:
        """Close the command's ends, once it has its own copies."""
        while self._theirs:
            os.close(self._theirs.pop())

    def open_outputs(self) -> list[int]:
        """Copies of the pipes that something inside may still write to."""
        copies = (relay.copy_of_pipe() for relay, _ in self._outputs.values())
        return [fd for fd in copies if fd is not None]

    def last_words(self) -> list[bytes]:
        return [relay.last_words for relay, _ in self._outputs.values()]

    def finish(self, seconds: float | None = None) -> OSError | None:
        """Returns the error, if output could not be delivered."""
        self.release()
        if self._input:
            self._input.close()
            self._input = None
        error = None
        for relay, _ in self._outputs.values():
            relay.flush(seconds)
            error = error or relay.error
        return error
