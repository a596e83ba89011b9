"""Joining a sandbox to its proxy. Only a policy that opens the network imports this."""

import socket
import threading
from collections.abc import Callable, Mapping

from cerco.activity.denials import Denial, Ledger
from cerco.backends.protocol import Command, Event, Extras, Instance, Plan
from cerco.egress.proxy import Proxy
from cerco.policy.network import Network


class Networking:
    def __init__(self, network: Network, environ: Mapping[str, str], plan: Plan) -> None:
        self._ledger = Ledger()
        self._proxy = Proxy(network, environ, self._ledger.record)
        self._first_close = threading.Lock()
        self._is_own = plan.has_own_network
        self.extras = Extras(
            self._proxy.files, None if self._is_own else self._proxy.listen_on_host()
        )

    def attach(self, instance: Instance) -> dict[str, str]:
        """Returns the variables that lead programs to the proxy."""
        if self._is_own:
            self._proxy.listen_inside(
                lambda family, kind: socket.socket(fileno=instance.make_socket(family, kind))
            )
        self._proxy.start()
        return self._proxy.variables(instance.files_folder)

    def observe(self, start: Callable[[], Command]) -> Command:
        return _Observed(start, self._ledger)

    def close(self) -> list[Denial]:
        if self._first_close.acquire(blocking=False):
            self._proxy.close()
        return self._ledger.rest()


class _Observed:
    """A command whose end also reports what the proxy refused while it ran."""

    def __init__(self, start: Callable[[], Command], ledger: Ledger) -> None:
        self._ledger, self._tally = ledger, ledger.open()
        try:
            self._command = start()
        except BaseException:
            self._hand_back()
            raise
        self.pid = self._command.pid

    def fileno(self) -> int:
        return self._command.fileno()

    def next_event(self) -> Event:
        event = self._command.next_event()
        self.pid = self._command.pid
        if event.kind != "exited":
            return event
        return event._replace(denials=(*event.denials, *self._ledger.close(self._tally)))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        self._command.send_signal(number, group=group)

    def bring_to_foreground(self) -> None:
        self._command.bring_to_foreground()

    def kill(self) -> None:
        self._command.kill()

    def close(self) -> None:
        self._command.close()
        self._hand_back()

    def _hand_back(self) -> None:
        for denial in self._ledger.close(self._tally):
            self._ledger.record(denial)
