"""What `Sandbox.popen` returns."""

import contextlib
import math
import os
import socket
import threading
import time
import weakref
from typing import IO, Any, Self

from cerco.api.background import BackgroundCommand
from cerco.api.call import Spawner, StartedCommand, TextEncoding
from cerco.api.exchange import MAX_OUTPUT, PipeExchange
from cerco.api.result import TimeoutExpired
from cerco.errors import UsageError


class Process(BackgroundCommand):
    """A running command, used like `subprocess.Popen`."""

    def __init__(
        self,
        sandbox: object,
        session: Spawner,
        args: object,
        started: StartedCommand,
        coding: TextEncoding,
        bufsize: int = -1,
    ) -> None:
        super().__init__(sandbox, session, args, started)
        self._coding = coding
        self._exchange: PipeExchange | None = None
        self._ended = -1  # readable once the command has ended
        self._buffered: list[Any] = []
        #: Whether `communicate` cut a stream at its cap.
        self.truncated = False
        self.stdin, self.stdout, self.stderr = (
            None if fd is None else _open(fd, mode, coding, bufsize)
            for fd, mode in zip(started.pipes, "wrr", strict=True)
        )

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        try:
            return self._status.result(_seconds(timeout))
        except TimeoutError:
            raise TimeoutExpired(self.args, timeout or 0) from None

    def communicate(
        self, input: str | bytes | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """Send `input`, then wait for the end and return the output. It may be called again."""
        seconds = _seconds(timeout)
        deadline = None if seconds is None else time.monotonic() + seconds
        if input is not None and (self._exchange or not self.stdin or self.stdin.closed):
            raise UsageError("input needs stdin=PIPE, and can be sent once.")
        self._exchange = exchange = self._exchange or self._take_pipes(input)
        if self.returncode is None and not exchange.pump_until(self._ended, deadline):
            raise TimeoutExpired(self.args, timeout or 0)
        drained = exchange.drain(
            self._session.adopt_output, to_the_end=bool(self._started.terminal)
        )
        stdout, stderr = (
            start + self._coding.decode(rest)
            for start, rest in zip(self._buffered, drained, strict=True)
        )
        self._close_exchange()
        self.truncated = any(exchange.cut)
        return (stdout if self.stdout else None, stderr if self.stderr else None)

    def _take_pipes(self, input: str | bytes | None) -> PipeExchange:
        data = self._coding.encode(input)
        files = (self.stdin, self.stdout, self.stderr)
        pipes = [os.dup(file.fileno()) if file and not file.closed else None for file in files]
        self._buffered = [_take_buffered(file) or self._coding.decode(b"") for file in files[1:]]
        self._close_files()
        exchange = PipeExchange(pipes, data, MAX_OUTPUT)
        ended, writer = socket.socketpair()
        self._ended = ended.fileno()
        self._status.add_done_callback(lambda _: writer.close())
        self._close_exchange = weakref.finalize(self, _close, exchange, ended)
        return exchange

    def _close_files(self) -> None:
        for file in filter(None, (self.stdin, self.stdout, self.stderr)):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Waits for the command; if the block raised, kills it first."""
        if error:
            self.kill()
        self._close_files()
        if self._exchange:
            self._close_exchange()
        try:
            self.wait()
        except KeyboardInterrupt:
            self.kill()
            raise


def _seconds(timeout: float | None) -> float | None:
    if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
        raise UsageError(f"timeout must be a number of seconds, not {timeout!r}.")
    return None if timeout is None else min(timeout, threading.TIMEOUT_MAX)


def _take_buffered(file: IO[Any] | None) -> Any:
    """What an earlier `readline` took from the pipe and did not return."""
    if file is None or file.closed:
        return None
    with open(os.devnull, "rb", buffering=0) as empty:
        os.dup2(empty.fileno(), file.fileno(), inheritable=False)
    return file.read()


def _close(exchange: PipeExchange, ended: socket.socket) -> None:
    exchange.close()
    ended.close()


def _open(fd: int, mode: str, coding: TextEncoding, bufsize: int) -> IO[Any]:
    if not coding.is_text:
        return open(fd, mode + "b", -1 if bufsize == 1 else bufsize)
    return open(fd, mode, bufsize or 1, coding.encoding, coding.errors)
