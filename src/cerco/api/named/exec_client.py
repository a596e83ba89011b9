"""The client's side of one `cerco exec`, by which `run_attached` uses a named sandbox."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence

from cerco.api.facts import SandboxFacts
from cerco.api.named import client
from cerco.api.relay import Stdio
from cerco.backends.remote.client import RemoteCommand
from cerco.backends.remote.messages import Message, as_text, spawn_message
from cerco.core.backend import SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

# These describe the client's terminal, not the one from which the sandbox was started.
_TERMINAL_VARIABLES = "TERM COLORTERM TERM_PROGRAM COLUMNS LINES NO_COLOR FORCE_COLOR"


class ExecClient(RemoteCommand):
    """An `AttachTarget` for a named sandbox. It is also the handle of the command it spawns."""

    def __init__(
        self,
        host: Host,
        name: str,
        argv: Sequence[bytes],
        *,
        terminal: bool,
        cwd: str = "",
        env: Mapping[bytes, bytes] = {},
    ) -> None:
        self._name = name
        self._keeper = client.call(host, name, "exec", terminal=terminal)
        super().__init__(self._keeper, lambda: client.answer(self._keeper, name)[0])
        self._argv, self._environ, self._env = argv, host.environ, env
        facts: Message = {}
        while "run" not in facts:  # the keeper may have something to say first
            facts, fds = client.answer(self._keeper, name, client.ANSWER_SECONDS)
        self.facts = SandboxFacts(**facts)
        self._folder = os.path.join(self.facts.start_folder(), cwd).rstrip("/") or "/"
        self.timeout = self.facts.limits.get("timeout")
        self.terminal = fds[0] if fds else None
        self.terminal_grants = self.facts.terminal_grants

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> "ExecClient":
        request = SpawnRequest(self._argv, self._env, os.fsencode(self._folder), stdio, foreground)
        terminal_env = {name: self._environ.get(name) for name in _TERMINAL_VARIABLES.split()}
        order = spawn_message(request) | {"terminal_env": terminal_env}
        self._keeper.send(order, [fd for fd in stdio if fd is not None])
        return self

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        outputs = stdio.open_outputs()
        self._keeper.send({"order": "leave"}, outputs)
        for fd in outputs:
            os.close(fd)
        return ()

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        if not any(outputs):
            return ()
        texts = [as_text(each) for each in outputs]
        self._keeper.send({"order": "explain", "outputs": texts, "cwd": self._folder})
        answer: Message = {}
        with contextlib.suppress(SandboxError):
            while "denials" not in answer:
                answer = client.answer(self._keeper, self._name, 5)[0]
        return [Denial(*each) for each in answer.get("denials", ())]

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        """Returns once it is in the audit log."""
        self._keeper.send({"order": "exit", "status": status, "limit_hit": limit_hit})
        with contextlib.suppress(SandboxError):
            while True:
                client.answer(self._keeper, self._name, 5)

    def close(self) -> None:
        self._keeper.close()
