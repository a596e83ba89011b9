"""A command in the background, as `popen` returns it. A thread of its own watches it."""

import contextlib
import io
import math
import os
import signal
import socket
import threading
import time
import weakref
from concurrent.futures import Future
from typing import IO, Any, Self

from cerco.api import call
from cerco.api.call import Spawner, StartedCommand, TextEncoding
from cerco.api.exchange import MAX_OUTPUT, PipeExchange
from cerco.api.relay import seconds_until
from cerco.api.result import TimeoutExpired
from cerco.api.status import KILLED_STATUS, TIMEOUT_STATUS, exit_status
from cerco.core.backend import Event
from cerco.core.denials import Denial
from cerco.core.host import waiting
from cerco.errors import SandboxError, UsageError


class BackgroundCommand:
    """What `Process` and `AsyncProcess` have in common."""

    def __init__(
        self, sandbox: object, session: Spawner, args: object, started: StartedCommand
    ) -> None:
        self.args, self._session = args, session
        self._sandbox = sandbox  # which would be closed if it were collected
        #: These three are as in `Result`, once the command has ended.
        self.limit_hit: str | None = None
        self.cpu_time, self.peak_memory = 0.0, 0
        self.denials: list[Denial] = []
        self._command, self._started = started.command, started
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()
        try:
            first = self._command.next_event()
        except BaseException as error:
            self._release(0)
            call.close_all(started.pipes)
            if isinstance(error, SandboxError):
                call.require_running(session, error)
            raise
        #: The process's number on the host; None if it ended at once.
        self.pid = self._command.pid
        threading.Thread(
            target=self._watch, args=(first, started.timeout), name="cerco-job", daemon=True
        ).start()

    @property
    def returncode(self) -> int | None:
        """As in `Result`; None while it runs. Closing the sandbox kills it, which gives 137."""
        return self._status.result() if self._status.done() else None

    def send_signal(self, number: int) -> None:
        """Signal the command alone."""
        if not isinstance(number, int) or not 0 <= number < signal.NSIG:
            raise UsageError(f"{number!r} is not a signal's number.")
        self._command.send_signal(number)

    def interrupt(self) -> None:
        """As Ctrl-C does: SIGINT for its process group, or for its terminal's foreground job."""
        if not self._started.terminal:
            self._command.send_signal(signal.SIGINT, group=True)
        elif self.returncode is None:
            self._started.terminal.interrupt()

    def resize(self, rows: int, columns: int) -> None:
        """Give its terminal another size."""
        if not self._started.terminal:
            raise UsageError("this command has no terminal. Start it with tty=True.")
        self._started.terminal.resize(*call.checked_size((rows, columns)))

    def terminate(self) -> None:
        """Send SIGTERM to the command's process group."""
        self._command.send_signal(signal.SIGTERM, group=True)

    def kill(self) -> None:
        """End the command and everything it started."""
        self._command.kill()

    def _watch(self, event: Event, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        poll = waiting.poll()
        poll.register(self._command.fileno(), waiting.POLLIN)
        status = KILLED_STATUS
        try:
            while event.kind != "exited":
                left = 3600 if deadline is None else min(3600, deadline - time.monotonic())
                if poll.poll(max(0, left) * 1000):
                    event = self._command.next_event()
                elif left <= 0:
                    self.limit_hit, deadline = "timeout", None
                    self.kill()
            self.denials += event.denials
            status = TIMEOUT_STATUS if self.limit_hit else exit_status(event.number)
            self.limit_hit = self.limit_hit or event.limit_hit
            self.cpu_time, self.peak_memory = event.cpu_time, event.peak_memory
        except SandboxError:
            pass  # the sandbox has gone, and the command with it
        finally:
            try:
                # A destination that has stalled must not hold up a kill or a timeout.
                is_killed = self.limit_hit == "timeout" or status == KILLED_STATUS
                self._release(1 if is_killed else seconds_until(deadline))
            finally:
                self._status.set_result(status)

    def _release(self, seconds: float | None) -> None:
        self._command.close()
        self._started.finish_streams(seconds)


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
        self._output: tuple[Any, Any] | None = None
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
        if self._output is None:
            adopt, has_terminal = self._session.adopt_output, bool(self._started.terminal)
            stdout, stderr = exchange.drain(adopt, to_the_end=has_terminal)
            self._output = self._read_on(self.stdout, stdout), self._read_on(self.stderr, stderr)
            self._close_exchange()
            self.truncated = any(exchange.cut)
        return self._output

    def _read_on(self, file: IO[Any] | None, rest: bytes) -> Any:
        """What an earlier `readline` took from the pipe and did not return, and then the `rest`."""
        if file is None or file.closed:
            return file and self._coding.decode(rest)
        with file:
            if isinstance(file, _TextOutput):
                return file.read_with(rest)
            return file.read() + rest

    def _take_pipes(self, input: str | bytes | None) -> PipeExchange:
        data = self._coding.encode(input)
        files = (self.stdin, self.stdout, self.stderr)
        pipes = [os.dup(file.fileno()) if file and not file.closed else None for file in files]
        if self.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.stdin.close()
        # The others keep what they have buffered, but read no more from the pipes.
        with open(os.devnull, "rb", buffering=0) as empty:
            for file in (each for each in files[1:] if each and not each.closed):
                os.dup2(empty.fileno(), file.fileno(), inheritable=False)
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


def _close(exchange: PipeExchange, ended: socket.socket) -> None:
    exchange.close()
    ended.close()


def _open(fd: int, mode: str, coding: TextEncoding, bufsize: int) -> IO[Any]:
    if not coding.is_text:
        return open(fd, mode + "b", -1 if bufsize == 1 else bufsize)
    if mode == "r":
        return _TextOutput(fd, coding)
    return open(fd, mode, bufsize or 1, coding.encoding, coding.errors)


class _Pipe(io.FileIO):
    rest = b""  # what has been read from it through another descriptor

    def readall(self) -> bytes:
        return super().readall() + self.rest


class _TextOutput(io.TextIOWrapper):
    """A read may have stopped in the middle of a character, so one decoder must see all bytes."""

    mode = "r"  # as `open` would set it

    def __init__(self, fd: int, coding: TextEncoding) -> None:
        self._pipe = _Pipe(fd)
        super().__init__(io.BufferedReader(self._pipe), coding.encoding, coding.errors)

    def read_with(self, rest: bytes) -> str:
        self._pipe.rest = rest
        return self.read()
