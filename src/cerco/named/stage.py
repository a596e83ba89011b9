"""The visitor's side of one `cerco exec`: a named sandbox as a stage for `run_attached`."""

import contextlib
import os
from collections.abc import Sequence

from cerco.activity.denials import Denial
from cerco.backends.protocol import Event
from cerco.errors import SandboxError
from cerco.host.folders import Host
from cerco.named import client
from cerco.named.line import Message
from cerco.sandbox.facts import Facts
from cerco.sandbox.relay import Stdio

# These describe the visitor's terminal, not the one from which the sandbox was started.
_TERMINAL_VARIABLES = "TERM COLORTERM TERM_PROGRAM COLUMNS LINES NO_COLOR FORCE_COLOR"
_ANSWER_SECONDS = 60


class NamedStage:
    """It is also the command that it spawns."""

    pid: int | None = None

    def __init__(self, host: Host, name: str, argv: Sequence[bytes], *, terminal: bool) -> None:
        self._name, self._argv, self._environ = name, argv, host.environ
        self._line = client.call(host, name, "exec", terminal=terminal)
        facts: Message = {}
        while "run" not in facts:  # the keeper may have something to say first
            facts, fds = client.answer(self._line, name, _ANSWER_SECONDS)
        self.facts = Facts(**facts)
        self.timeout = self.facts.limits.get("timeout")
        self.terminal = fds[0] if fds else None
        self.terminal_grants = self.facts.terminal_grants

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> "NamedStage":
        order = {
            "argv": [word.decode("latin-1") for word in self._argv],  # whatever the two locales
            "cwd": self.facts.start_folder(),
            "env": {name: self._environ.get(name) for name in _TERMINAL_VARIABLES.split()},
            "on_terminal": [fd is None for fd in stdio],
            "foreground": foreground,
        }
        self._line.send(order, [fd for fd in stdio if fd is not None])
        return self

    def fileno(self) -> int:
        return self._line.fileno()

    def next_event(self) -> Event:
        event = Event(*client.answer(self._line, self._name)[0].get("event", ["started"]))
        return event._replace(denials=tuple(Denial(*each) for each in event.denials))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        self._line.send({"order": "signal", "number": number, "group": group})

    def bring_to_foreground(self) -> None:
        self._line.send({"order": "bring_to_foreground"})

    def pause(self) -> None:
        self._line.send({"order": "pause"})

    def resume(self) -> None:
        self._line.send({"order": "resume"})

    def kill(self) -> None:
        self._line.send({"order": "kill"})

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        outputs = stdio.open_outputs()
        self._line.send({"order": "leave"}, outputs)
        for fd in outputs:
            os.close(fd)
        return ()

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        if not any(outputs):
            return ()
        texts = [each.decode("latin-1") for each in outputs]
        self._line.send({"order": "explain", "outputs": texts, "cwd": self.facts.start_folder()})
        answer: Message = {}
        with contextlib.suppress(SandboxError):
            while "denials" not in answer:
                answer = client.answer(self._line, self._name, 5)[0]
        return [Denial(*each) for each in answer.get("denials", ())]

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        """Returns once it is in the audit log."""
        self._line.send({"order": "exit", "status": status, "limit_hit": limit_hit})
        with contextlib.suppress(SandboxError):
            while True:
                client.answer(self._line, self._name, 5)

    def close(self) -> None:
        self._line.close()
