"""The visitor's handle on a command in a named sandbox."""

import sys
from _thread import allocate_lock

from cerco.api.named import client
from cerco.api.named.line import Line, Message
from cerco.core.backend import Command, Event, Order

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class RemoteCommand(Command):
    def __init__(self, line: Line, name: str) -> None:
        self._line, self._name = line, name
        self._sending = allocate_lock()

    def fileno(self) -> int:
        return self._line.fileno()

    def next_event(self) -> Event:
        message = client.answer(self._line, self._name)[0]
        self.pid = message.get("pid", self.pid)
        return Event.from_json(message.get("event", ["started"]))

    def order(self, order: Order, number: int = 0) -> None:
        self._send({"order": order, "number": number})

    def close(self) -> None:
        self._send({"order": "leave"})
        with self._sending:
            self._line.close()

    def _send(self, order: Message) -> None:
        with self._sending:
            if self._line.fileno() >= 0:
                self._line.send(order)
