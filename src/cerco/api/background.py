"""A command in the background, watched by a thread of its own."""

import signal
import threading
import time
from concurrent.futures import Future

from cerco.api.call import Spawner, StartedCommand, checked_size, close_all, require_running
from cerco.api.relay import seconds_until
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
            close_all(started.pipes)
            if isinstance(error, SandboxError):
                require_running(session, error)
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
        self._started.terminal.resize(*checked_size((rows, columns)))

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
