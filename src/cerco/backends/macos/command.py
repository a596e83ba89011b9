"""The host's handle on one command, through the leader of its session."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping

from cerco.backends.macos.client import SupervisorClient
from cerco.backends.macos.supervisor import wire
from cerco.core.backend import Command, Event, Order

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")


class LedCommand(Command):
    def __init__(
        self,
        channel: socket.socket,
        pid: int,
        link: SupervisorClient,
        limits: Mapping[str, float],
        hits_before: Mapping[str, int],
        on_end: Callable[[], object],
    ) -> None:
        self.pid = pid
        self._channel, self._link, self._on_end = channel, link, on_end
        self._limits, self._hits_before = limits, hits_before
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._channel.fileno()

    def next_event(self) -> Event:
        match wire.receive(self._channel):
            case ("started",):
                return Event("started")
            case ("stopped", number):
                # Cerco's own pause looks the same to the leader, and is nothing to report.
                is_own = number != signal.SIGSTOP or self.pid in self._link.ask("stopped")
                return Event("stopped", number) if is_own else Event("started")
            case ("exited", status, seconds, peak):
                self._on_end()
                return Event("exited", status, (), seconds, peak, self._limit_hit(status, peak))
        raise self._link.gone()

    def _limit_hit(self, status: int, peak: int) -> str | None:
        if "file_size" in self._limits and status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
            return "file_size"
        if peak > self._limits.get("memory", peak):
            return "memory"  # it came and went between two looks
        hits = self._link.ask("hits") if status and self._hits_before else {}
        return next((name for name, count in hits.items() if count > self._hits_before[name]), None)

    def order(self, order: Order, number: int = 0) -> None:
        with self._sending:
            wire.send(self._channel, order, number)

    def close(self) -> None:
        with self._sending:
            self._channel.close()
