"""Running one command in this process's place, with its streams and its Ctrl-C."""

import select
import signal
import socket
import sys
import time

from cerco.api.relay import Stdio
from cerco.api.status import FAILED_STATUS, KILL_SECONDS, TIMEOUT_STATUS, Outcome, exit_status
from cerco.core.backend import Command, Event
from cerco.core.denials import Denial
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.errors import SandboxError

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

if TYPE_CHECKING:
    from cerco.api.attached import AttachTarget

_HANDLED = (signal.SIGINT, signal.SIGBREAK)


def run_attached(target: "AttachTarget") -> Outcome:
    """Runs the target's command to its end. It takes over Ctrl-C, so needs the main thread."""
    stdio = Stdio(target.terminal_grants)
    event, watch = Event("exited"), _Watch(target.timeout)
    denials: list[Denial] = []
    error = None
    try:
        for fd in range(3):
            stdio.add_relayed(fd)
        command = target.spawn(stdio.fds, foreground=False)
        stdio.release()
        event = watch.wait_for(command)
    except SandboxError as failure:
        error = failure
    finally:
        denials += [*event.denials, *target.leave(stdio)]
        watch.close()
        if lost := stdio.finish(1 if error or watch.is_cut_short else None):
            error = error or SandboxError(f"the command's output was lost: {lost.strerror}.")
    status = TIMEOUT_STATUS if watch.timed_out else exit_status(event.number)
    status = FAILED_STATUS if error else status
    limit_hit = "timeout" if watch.timed_out else event.limit_hit
    stdio.tell_what_was_dropped()
    target.note_exit(status, limit_hit)
    return Outcome(status, denials, limit_hit, error, None, event.cpu_time, event.peak_memory)


class _Watch:
    """The first Ctrl-C is passed on. A second one, or Ctrl-Break, ends the command."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self.timed_out = self.is_cut_short = self._was_interrupted = False
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in _HANDLED:
            signal.signal(number, lambda *_: None)

    def close(self) -> None:
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)  # a reader that has stalled must not hold us
        signal.set_wakeup_fd(-1)
        self._wakeups.close()
        self._waker.close()

    def wait_for(self, command: Command) -> Event:
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while True:
            left = min(3600, max(0, deadline - time.monotonic()))
            ready = select.select([self._wakeups.fileno(), command.fileno()], [], [], left)[0]
            if command.fileno() in ready and (event := command.next_event()).kind == "exited":
                return event
            keys = self._wakeups.recv(64) if self._wakeups.fileno() in ready else b""
            is_late = time.monotonic() >= deadline
            if self.is_cut_short:
                if is_late:
                    raise SandboxError("the sandbox stopped answering, and was ended.")
            elif keys == bytes([signal.SIGINT]) and not self._was_interrupted:
                self._was_interrupted = True
                command.send_signal(signal.SIGINT, group=True)
            elif keys or is_late:
                self.timed_out, self.is_cut_short = not keys, True
                command.kill()
                deadline = time.monotonic() + KILL_SECONDS
