"""The host's handle on one command, through the leader of its session."""

import signal
import sys
from collections.abc import Callable, Mapping

from cerco.backends.macos.client import SupervisorClient
from cerco.backends.macos.supervisor import wire
from cerco.backends.remote.client import RemoteCommand
from cerco.backends.remote.messages import checked
from cerco.core.backend import Event

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")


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
