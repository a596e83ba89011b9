"""The host's end of the supervisor, and of each command that the supervisor has started."""

import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cerco.backends.macos.supervisor import wire
from cerco.backends.remote.client import RemoteCommand
from cerco.backends.remote.messages import Message, checked
from cerco.core.backend import Event
from cerco.core.host import runtime
from cerco.core.host.text import printable
from cerco.errors import SandboxError

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

LOAD_CERCO = runtime.loading_cerco("from cerco.backends.macos.supervisor import marks, serve")
PROGRAM = LOAD_CERCO + "serve.main(marks.has_mark)"
_PATIENCE = 60


class SupervisorClient:
    def __init__(self, orders: wire.Orders) -> None:
        self._orders = orders
        self._end_reason: str | None = None
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        argv = [runtime.interpreter(), "-I", "-S", "-c", PROGRAM]
        with theirs:
            try:
                self._process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env=runtime.interpreter_env(),
                    start_new_session=True,
                )
            except OSError as error:
                self._control.close()
                raise SandboxError(f"the sandbox could not start: {error.strerror}.") from None
        wire.StreamLine(self._control).send(self._orders._asdict())

    def request(
        self, verb: bytes, message: Message, fds: Sequence[int] = ()
    ) -> tuple[wire.StreamLine, Message]:
        """Sends a request on a new line, and returns that line with the first answer on it."""
        channel, theirs = socket.socketpair()
        line, answer = wire.StreamLine(channel), Message()
        try:
            # macOS may discard a socket on its way to another process once the sender closes it.
            with theirs, contextlib.suppress(OSError):
                socket.send_fds(self._control, [verb], [theirs.fileno(), *fds])
                self._await_receipt(channel)
                theirs.close()
                line.send(message)
                answer = line.receive()
            checked(answer, self.gone)
        except BaseException:
            line.close()
            raise
        channel.settimeout(None)
        return line, answer

    def _await_receipt(self, channel: socket.socket) -> None:
        channel.settimeout(0.1)
        for _ in range(_PATIENCE * 10):
            with contextlib.suppress(TimeoutError):
                channel.recv(1)
                channel.settimeout(_PATIENCE)
                return
            if self.why_ended():
                break
        raise TimeoutError

    def ask(self, question: str) -> Any:
        line, answer = self.request(wire.ASK, {"question": question})
        line.close()
        return answer["answer"]

    def why_ended(self) -> str | None:
        is_dead = self._process.poll() is not None
        return self._end_reason or ("the sandbox's supervisor was killed" if is_dead else None)

    def gone(self) -> SandboxError:
        return SandboxError(f"{self.why_ended() or 'the sandbox was killed'}. Start a new one.")

    def close(self) -> str:
        """Returns once every process has ended, with the supervisor's last words if it failed."""
        self._end_reason = "the sandbox was closed"
        complaint = self._finish()
        if self._process.returncode:
            self._start()  # the marks outlive a supervisor, so a new one can clear up after it
            self._finish()
        return complaint

    def _finish(self) -> str:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        try:
            said = self._process.communicate(timeout=_PATIENCE)[1]
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            return "it stopped answering"
        return printable(said.decode(errors="replace").strip().rpartition("\n")[2])


class MacosCommand(RemoteCommand):
    def __init__(
        self,
        line: wire.StreamLine,
        pid: int,
        supervisor: SupervisorClient,
        limits: Mapping[str, float],
        hits_before: Mapping[str, int],
        on_end: Callable[[], object],
    ) -> None:
        super().__init__(line, lambda: checked(line.receive(), supervisor.gone))
        self.pid, self._supervisor, self._on_end = pid, supervisor, on_end
        self._limits, self._hits_before = limits, hits_before

    def next_event(self) -> Event:
        event = super().next_event()
        if event.kind == "exited":
            self._on_end()
            return event._replace(limit_hit=self._limit_hit(event.number, event.peak_memory))
        # Cerco's own pause looks the same to the leader, and is nothing to report.
        may_be_pause = (event.kind, event.number) == ("stopped", signal.SIGSTOP)
        if may_be_pause and self.pid not in self._supervisor.ask("stopped"):
            return Event("started")
        return event

    def _limit_hit(self, status: int, peak: int) -> str | None:
        if "file_size" in self._limits and status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
            return "file_size"
        if peak > self._limits.get("memory", peak):
            return "memory"  # it came and went between two looks
        hits = self._supervisor.ask("hits") if status and self._hits_before else {}
        return next((name for name, count in hits.items() if count > self._hits_before[name]), None)
