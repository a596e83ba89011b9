"""What `Sandbox.popen` returns."""

import contextlib
import os
import time
from typing import IO, Any, Self

from cerco.errors import UsageError
from cerco.host.files import Descriptor
from cerco.sandbox.call import Coding, Started
from cerco.sandbox.exchange import MAX_OUTPUT, Exchange
from cerco.sandbox.job import Job
from cerco.sandbox.result import TimeoutExpired


class Process(Job):
    """A running command, used like `subprocess.Popen`."""

    def __init__(self, args: object, started: Started, coding: Coding, bufsize: int) -> None:
        super().__init__(args, started)
        self._coding = coding
        self._exchange: Exchange | None = None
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
            return self._status.result(timeout)
        except TimeoutError:
            raise TimeoutExpired(self.args, timeout or 0) from None

    def communicate(
        self, input: str | bytes | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """Send `input`, then wait for the end and return the output. It may be called again."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if input is not None and (self._exchange or not self.stdin or self.stdin.closed):
            raise UsageError("input needs stdin=PIPE, and can be sent once.")
        self._exchange = exchange = self._exchange or self._take_pipes(input)
        ended, writer = os.pipe()
        self._status.add_done_callback(lambda _: os.close(writer))
        with Descriptor(ended):
            if not exchange.pump_until(ended, deadline):
                raise TimeoutExpired(self.args, timeout or 0)
        stdout, stderr = map(self._coding.decode, exchange.drain())
        self.truncated = exchange.truncated
        return (stdout if self.stdout else None, stderr if self.stderr else None)

    def _take_pipes(self, input: str | bytes | None) -> Exchange:
        data = self._coding.encode(input)
        files = (self.stdin, self.stdout, self.stderr)
        pipes = [os.dup(file.fileno()) if file and not file.closed else None for file in files]
        self._close_files()
        return Exchange(pipes, data, MAX_OUTPUT)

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
            self._exchange.close()
        self.wait()


def _open(fd: int, mode: str, coding: Coding, bufsize: int) -> IO[Any]:
    if not coding.is_text:
        return open(fd, mode + "b", -1 if bufsize == 1 else bufsize)
    return open(fd, mode, bufsize or 1, coding.encoding, coding.errors)
