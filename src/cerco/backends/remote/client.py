"""The client's end of the protocol in `messages.py`."""

from __future__ import annotations

from _thread import allocate_lock
from abc import abstractmethod
from collections.abc import Callable

from cerco.backends.remote.messages import Message, event_in
from cerco.core.backend import Command, Event, Instance, Order, ResourceUsage
from cerco.core.host.light_typing import Any, Protocol


class MessageLine(Protocol):
    """Whatever carries the messages about one command."""

    def fileno(self) -> int:
        """Readable when a message waits, and negative once it is closed."""

    def send(self, message: Message) -> None:
        """If the other end has gone, the next message that is received tells."""

    def close(self) -> None: ...


class RemoteCommand(Command):
    def __init__(self, line: MessageLine, receive: Callable[[], Message]) -> None:
        """`receive` gives the line's next message, once that has been `checked`."""
        self._connection, self._receive = line, receive
        self._sending = allocate_lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def next_event(self) -> Event:
        message = self._receive()
        self.pid = message.get("pid") or self.pid
        return event_in(message)

    def order(self, order: Order, number: int = 0) -> None:
        self._send({"order": order, "number": number})

    def close(self) -> None:
        self._send({"order": "leave"})
        with self._sending:
            self._connection.close()

    def _send(self, message: Message) -> None:
        with self._sending:
            if self._connection.fileno() >= 0:
                self._connection.send(message)


class RemoteInstance(Instance):
    """Each of these goes to the other process as a question, under the method's name."""

    @abstractmethod
    def ask(self, question: str) -> Any: ...

    def usage(self) -> ResourceUsage:
        return ResourceUsage(*self.ask("usage"))

    def terminate(self) -> None:
        self.ask("terminate")

    def is_empty(self) -> bool:
        return bool(self.ask("is_empty"))

    def pause(self) -> None:
        self.ask("pause")

    def resume(self) -> None:
        self.ask("resume")
