"""Where a sandbox's denials go: to the commands that were running, and to the audit log."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Callable, Iterable

from cerco.audit.log import AuditLog
from cerco.core.backend import Command, Event, Instance, Order, SpawnRequest
from cerco.core.denials import Denial, DenialsByCommand
from cerco.core.host.disk import real_path
from cerco.core.host.folders import digest
from cerco.core.host.light_typing import Any
from cerco.core.host.text import say
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import CercoError

# One sandbox may log this many denials. More would let an agent push other runs out of the log.
_MOST_LOGGED = 2000
_MOST_RECENT = 100


class Recorder:
    """Writes one sandbox's entries in the audit log, and remembers its latest denials."""

    def __init__(self, state_folder: str, run: str, workspace: str, agent: str) -> None:
        self.run, self.workspace = run, workspace
        self.by_command = DenialsByCommand()
        self.policy = ""  # the policy's digest, once there is a launch
        self._log = AuditLog(real_path(state_folder))
        self._who = {"run": run, "workspace": workspace, "agent": agent}
        self._logged: set[tuple[str, str, str]] = set()
        # `cerco why` answers from these two. Each is a set that keeps its order.
        self._recent: dict[Denial, None] = {}
        self._hidden_writes: dict[str, None] = {}
        self._remembering = allocate_lock()

    def audit(self, event: str, **fields: object) -> None:
        self._log.append(event, **{**self._who, "policy": self.policy, **fields})

    def record(self, denial: Denial) -> None:
        self.by_command.record(denial)
        self.log([denial])

    def log(self, denials: Iterable[Denial]) -> None:
        """Logs each denial when it is first seen, so that a crash does not lose it."""
        for denial in denials:
            self._remember(self._recent, denial._replace(count=1))
            key = (denial.operation, denial.target, denial.rule)
            if key in self._logged or len(self._logged) > _MOST_LOGGED:
                continue
            self._logged.add(key)
            if len(self._logged) > _MOST_LOGGED:
                denial = denial._replace(target="other targets", reason="too many to log")
            try:
                self.audit("denial", **denial._asdict())
            except CercoError as error:
                say(str(error))

    def note_hidden_write(self, path: str) -> None:
        self._remember(self._hidden_writes, path)

    def recent(self) -> tuple[list[Denial], list[str]]:
        """Returns the denials, and the hidden paths where a write failed, the latest first."""
        with self._remembering:
            return [*reversed(self._recent)], [*reversed(self._hidden_writes)]

    def _remember(self, recent: dict[Any, None], entry: object) -> None:
        with self._remembering:
            recent.pop(entry, None)
            recent[entry] = None
            if len(recent) > _MOST_RECENT:
                del recent[next(iter(recent))]

    def close(self) -> None:
        self._log.close()


class RecordedCommand(Command):
    """A command whose end also reports what was refused while it ran."""

    def __init__(
        self,
        instance: Instance,
        request: SpawnRequest,
        recorder: Recorder,
        on_close: Callable[[], None] | None,
        on_end: Callable[[bool], None] | None,
    ) -> None:
        """Starts the command. `on_end` is told once whether other processes may remain."""
        self._recorder, self._on_close, self._on_end = recorder, on_close, on_end
        self._counts = recorder.by_command.open()
        try:
            self._command = command = instance.spawn(request)
        except BaseException:
            self._let_go()
            raise
        self.pid = command.pid

    def fileno(self) -> int:
        return self._command.fileno()

    def next_event(self) -> Event:
        event = self._command.next_event()
        self.pid = self._command.pid
        if event.kind != "exited":
            return event
        self._ended(event.others_remain)
        self._recorder.log(event.denials)
        seen = self._recorder.by_command.close(self._counts)
        return event._replace(denials=(*event.denials, *seen)) if seen else event

    def order(self, order: Order, number: int = 0) -> None:
        self._command.order(order, number)

    def close(self) -> None:
        self._command.close()
        self._let_go()

    def _ended(self, others_remain: bool) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(others_remain)

    def _let_go(self) -> None:
        self._ended(True)
        by_command = self._recorder.by_command
        for denial in by_command.close(self._counts):
            by_command.record(denial)
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close()


def policy_digest(perimeter: Perimeter) -> str:
    """Two runs have the same digest if their written rules are the same, and resolve alike."""
    written = [(rule.level, rule.path) for rule in perimeter.rules if not rule.is_built_in]
    globs = [glob.written for glob in perimeter.globs]
    parts = (perimeter.presets, written, globs, perimeter.network, perimeter.timeout)
    devices = [rule.path for rule in perimeter.devices]
    display = perimeter.display != "none" and perimeter.display
    banned, services = sorted(perimeter.deny_exec), perimeter.services
    rest = filter(None, (perimeter.limits, banned, devices, display, services, perimeter.terminal))
    return digest(ascii((*parts, sorted(perimeter.env), *rest, *sorted(perimeter.plain.items()))))
