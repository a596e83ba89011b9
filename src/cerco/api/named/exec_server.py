"""The keeper's side of one `cerco exec`."""

import contextlib
import os
import select
import sys
import time

from cerco.api.named.keeper_socket import KeeperSocket
from cerco.api.session import Session
from cerco.api.status import KILLED_STATUS
from cerco.backends.remote.messages import Message, as_bytes, error_message, event_message, spawn_in
from cerco.core.backend import ORDERS, Command, OwnTerminal
from cerco.core.denials import DenialCounts
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_ORDER_SECONDS = 30  # other commands may be waiting meanwhile
# Discarding costs the keeper time that no limit counts, so a flood is slowed.
_DISCARD_PAUSE = 0.002


class ExecServer:
    """Starts a client's command, then passes its orders in and the command's events out."""

    def __init__(self, client: KeeperSocket, session: Session, denials: DenialCounts) -> None:
        self._client, self._session, self._denials = client, session, denials
        self._terminal: OwnTerminal | None = None
        self._command: Command | None = None
        self._left_open: list[int] = []
        self._is_library = False
        self._status: int | None = None  # logged at the end, if the client reports none

    def run(self, request: Message, listeners: set[KeeperSocket]) -> None:
        """Returns when the client has gone."""
        try:
            # The library notes a command's end by itself, and has no person to tell anything.
            self._is_library = request.get("is_library", False)
            if not self._is_library:
                listeners.add(self._client)
            self._start(request)
            while self._step():
                pass
        finally:
            listeners.discard(self._client)
            self._end_command()
            if self._status is not None:
                self._session.note_exit(self._status, None)

    def close(self) -> None:
        """Take over the output of what the command left running, or its next write would end it."""
        discard_output(self._left_open, self._terminal)

    def _start(self, request: Message) -> None:
        with contextlib.ExitStack() as theirs:
            if request["terminal"]:
                self._terminal = self._session.open_terminal()
                theirs.callback(os.close, self._terminal.slave)
            terminal = self._terminal
            if self._is_library:
                self._client.send({"ready": True}, terminal[:2] if terminal else [])
            else:
                facts = self._session.facts()._asdict()
                self._client.send(facts, [terminal.master] if terminal else [])
            if not self._client.is_ready(select.POLLIN, _ORDER_SECONDS if terminal else None):
                raise SandboxError("this command was stopped before it began. Run it again.")
            order, fds = self._client.receive()
            for fd in fds:
                theirs.callback(os.close, fd)
            if "argv" not in order:
                return
            asked = spawn_in(order, fds)._replace(terminal=terminal.slave if terminal else None)
            of_terminal = self._terminal_variables(order.get("terminal_env", {}))
            self._command = self._session.spawn(asked.with_defaults(of_terminal))
            self._status = KILLED_STATUS

    def _terminal_variables(self, given: dict[str, str | None]) -> dict[bytes, bytes | None]:
        """The client's terminal variables replace those passed at the start, not the policy's."""
        started_with = self._session.perimeter.env
        return {
            os.fsencode(name): None if value is None else os.fsencode(value)
            for name, value in given.items()
            if started_with.get(name) == os.environ.get(name)
        }

    def _step(self) -> bool:
        poll, command = select.poll(), self._command
        poll.register(self._client.fileno(), select.POLLIN)
        if command:
            poll.register(command.fileno(), select.POLLIN)
        ready = dict(poll.poll())
        if command and command.fileno() in ready:
            self._pass_on_event(command)
        if self._client.fileno() not in ready:
            return True
        order, fds = self._client.receive()
        self._left_open += fds
        self._obey(order)
        return bool(order) and order["order"] != "exit"

    def _pass_on_event(self, command: Command) -> None:
        try:
            event = command.next_event()
        except SandboxError as error:
            self._end_command()
            self._client.send(error_message(error))
            return
        if event.kind == "exited":
            self._end_command()
            self._denials.add(event.denials)
        self._client.send(event_message(event, command.pid))

    def _obey(self, message: Message) -> None:
        order, command = message.get("order"), self._command
        if order == "leave":
            if self._is_library:
                self._status = None
            self._end_command()
        elif order == "explain":
            outputs = [*map(as_bytes, message["outputs"])]
            found = self._session.explain_failure(outputs, message["cwd"])
            self._denials.add(found)
            self._client.send({"denials": found})
        elif order == "exit":
            self._status = None
            self._session.note_exit(message["status"], message["limit_hit"])
        elif command and order in ORDERS:
            command.order(message["order"], message["number"])

    def _end_command(self) -> None:
        command, self._command = self._command, None
        if command:
            command.close()


def discard_output(pipes: list[int], terminal: OwnTerminal | None = None) -> None:
    """Returns once nothing writes to them any more, and they are closed."""
    poll = select.poll()
    master = terminal.master if terminal else None
    waiting = {*pipes, *([master] if master else [])}
    for fd in waiting:
        poll.register(fd, select.POLLIN)
    while waiting:
        for fd, _ in poll.poll():
            if not _discard_from(fd):
                waiting.remove(fd)
                poll.unregister(fd)
                if terminal and fd == master:
                    terminal.release()
                else:
                    os.close(fd)
        if waiting:
            time.sleep(_DISCARD_PAUSE)


def _discard_from(fd: int) -> bool:
    """Whether more may come."""
    try:
        return bool(os.read(fd, 1 << 16))
    except BlockingIOError:
        return True
    except OSError:
        return False  # a terminal that nothing has open
