"""One command: a process, and a job that holds all that it starts."""

import threading
from collections.abc import Callable, Sequence

from cerco.backends.remote.selectable_queue import SelectableQueue
from cerco.backends.windows.win32 import processes
from cerco.backends.windows.win32.calls import closing
from cerco.backends.windows.win32.jobs import JobObject
from cerco.backends.windows.win32.processes import StartedProcess
from cerco.core.backend import Command, Event, Order
from cerco.core.denials import Denial
from cerco.errors import CercoError, SandboxError

KILL = 9
DYING_SECONDS = 3
_CONSOLE_SECONDS = 0.05  # its console's host is in the job too, and ends just after it

# It is called as a command ends. It returns what was put right, and the limit that was reached.
OnEnd = Callable[[], tuple[Sequence[Denial], str | None]]


class WindowsCommand(Command):
    def __init__(self, job: JobObject, started: StartedProcess | int, on_end: OnEnd) -> None:
        """A number in place of a process is the status of a command that could not start."""
        self.pid = None if isinstance(started, int) else started.pid
        self._job, self._on_end = job, on_end
        self._events: SelectableQueue[Event | SandboxError] = SelectableQueue()
        self._lock = threading.Lock()  # so that the job's handle is not used once it is closed
        self._ended_by = 0  # the first signal that was sent to it
        self.is_running = not isinstance(started, int)
        self._watcher = threading.Thread(
            target=self._watch, args=(started,), name="cerco-command", daemon=True
        )
        self._watcher.start()

    def fileno(self) -> int:
        return self._events.fileno()

    def next_event(self) -> Event:
        if isinstance(event := self._events.take(), SandboxError):
            raise event
        return event

    def order(self, order: Order, number: int = 0) -> None:
        """Windows has no signals, so any but zero ends the command and all that it started."""
        number = KILL if order == "kill" else number
        with self._lock:
            if not self._job.handle:
                return
            if order == "pause":
                self._job.pause()
            elif order == "resume":
                self._job.resume()
            elif number:
                self._ended_by = self._ended_by or number
                self._job.kill(128 + number)

    def wait(self) -> None:
        self._watcher.join(2 * DYING_SECONDS)

    def close(self) -> None:
        """What it left in the background lives on until the sandbox closes."""
        if self.is_running:
            self.kill()
        self.wait()
        with self._lock:
            self._job.close()
        self._events.close()

    def _watch(self, started: StartedProcess | int) -> None:
        if isinstance(started, int):
            self._events.put(Event("exited", started))
            return
        self._events.put(Event("started"))
        try:
            with closing(started.handle):
                code = processes.wait_for(started.handle)
            with self._lock:
                self.is_running = False
                if self._ended_by and code == 128 + self._ended_by:
                    code = -self._ended_by
                self._job.wait_until_empty(DYING_SECONDS if code < 0 else _CONSOLE_SECONDS)
                used = (self._job.cpu_time(), self._job.peak_memory())
                own_hit = self._job.limit_hit()
            denials, limit_hit = self._on_end()
            self._events.put(Event("exited", code, tuple(denials), *used, own_hit or limit_hit))
        except OSError as error:
            self._events.put(SandboxError(f"lost track of the command: {error.strerror}."))
        except CercoError as error:  # or whoever waits for the command would wait for ever
            self._events.put(SandboxError(str(error)))
