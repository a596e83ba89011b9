"""The visitor's handle on a command in a named sandbox."""

import sys
from _thread import allocate_lock

from cerco.api.named import client
from cerco.api.named.line import Line, Message
from cerco.core.backend import Event
from cerco.core.denials import Denial

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class RemoteCommand:
    def __init__(self, line: Line, name: str) -> None:
        self.pid: int | None = None
        self._line, self._name = line, name
        self._sending = allocate_lock()

    def fileno(self) -> int:
        return self._line.fileno()

    def next_event(self) -> Event:
        message = client.answer(self._line, self._name)[0]
        self.pid = message.get("pid", self.pid)
        event = Event(*message.get("event", ["started"]))
        return event._replace(denials=tuple(Denial(*each) for each in event.denials))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        self._send({"order": "signal", "number": number, "group": group})

    def bring_to_foreground(self) -> None:
        self._send({"order": "bring_to_foreground"})

    def pause(self) -> None:
        self._send({"order": "pause"})

    def resume(self) -> None:
        self._send({"order": "resume"})

    def kill(self) -> None:
        self._send({"order": "kill"})

    def close(self) -> None:
        self._send({"order": "leave"})
        with self._sending:
            self._line.close()

    def _send(self, order: Message) -> None:
        with self._sending:
            if self._line.fileno() >= 0:
                self._line.send(order)
