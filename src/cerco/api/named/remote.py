"""Offers the methods of a `Session` by asking a named sandbox's keeper. Each call connects anew."""

import contextlib
import os
import sys
from collections.abc import Sequence

from cerco.api.facts import SandboxFacts
from cerco.api.named import client
from cerco.api.named.keeper_socket import KeeperSocket
from cerco.api.relay import LAST_WORDS_BYTES
from cerco.backends.remote.client import RemoteCommand
from cerco.backends.remote.messages import Message, as_text, spawn_message
from cerco.core.backend import OwnTerminal, SpawnRequest
from cerco.core.coverage import Coverage
from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.errors import SandboxClosedError, SandboxError, UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class RemoteSession:
    def __init__(self, host: Host, name: str) -> None:
        self._host, self._name = host, name
        self._is_closed = False
        self._run: str | None = None  # a later sandbox of the same name is another
        # These connections have opened a terminal, and wait for its command. The key is its slave.
        self._with_terminal: dict[int, KeeperSocket] = {}
        answer = self._ask("facts")
        self._facts = SandboxFacts(**answer["facts"])
        self.folder = self._facts.folder or self._facts.workspace
        self._run = self.run_id = self._facts.run
        self.backend, self.terminal_grants = self._facts.backend, self._facts.terminal_grants
        self.coverage = {
            rule: Coverage(*each) for rule, each in answer["facts"]["coverage"].items()
        }

    def facts(self) -> SandboxFacts:
        return self._facts

    def timeout_for(self, given: float | None) -> float | None:
        timeout = given or self._facts.limits.get("timeout")
        return timeout and min(timeout, self._facts.ceilings_limits.get("timeout", timeout))

    def open_terminal(self) -> OwnTerminal:
        keeper, (master, slave) = self._begin_exec(terminal=True)
        # The keeper takes the terminal's output over once the socket closes, so this holds it open.
        held = os.dup(keeper.fileno())
        self._with_terminal[slave] = keeper

        def release() -> None:
            os.close(master)
            os.close(held)

        return OwnTerminal(master, slave, release)

    def spawn(self, request: SpawnRequest) -> RemoteCommand:
        terminal = request.terminal
        keeper = self._begin_exec()[0] if terminal is None else self._with_terminal.pop(terminal)
        keeper.send(spawn_message(request), [fd for fd in request.stdio if fd is not None])
        return RemoteCommand(keeper, lambda: client.answer(keeper, self._name)[0])

    def adopt_output(self, pipe: int) -> None:
        """What a command left running must outlive this process, so the keeper does the reading."""
        with contextlib.suppress(SandboxError), contextlib.closing(self._call("adopt")) as keeper:
            keeper.send({"order": "leave"}, [pipe])
        os.close(pipe)

    def explain_failure(self, outputs: Sequence[bytes], cwd: str | None) -> list[Denial]:
        if not any(outputs):
            return []
        texts = [as_text(each[-LAST_WORDS_BYTES:]) for each in outputs]
        with contextlib.suppress(SandboxError):
            return [Denial(*each) for each in self._ask("explain", texts, cwd)["denials"]]
        return []

    def keep_denials(self, denials: Sequence[Denial]) -> None:
        """The keeper has them for its report already."""

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        with contextlib.suppress(SandboxError):
            self._ask("note_exit", status, limit_hit)

    def publish(self, port: int) -> int:
        return int(self._ask("publish", port)["port"])

    def set_network(self, allow: Sequence[str] | None, deny: Sequence[str]) -> None:
        self._ask("set_network", allow, deny)

    def why_ended(self) -> str | None:
        try:
            ended: str | None = self._ask("why_ended")["reason"]
        except SandboxError as error:
            return str(error).partition(". ")[0]
        return ended

    def close(self) -> Sequence[Denial]:
        """Ends only this connection. The sandbox goes on."""
        self._is_closed = True
        return ()

    def _call(self, verb: str, **details: object) -> KeeperSocket:
        if self._is_closed:
            raise SandboxClosedError(f"this connection to {self._name} was closed. Connect again.")
        return client.call(self._host, self._name, verb, run=self._run, **details)

    def _begin_exec(self, *, terminal: bool = False) -> tuple[KeeperSocket, list[int]]:
        keeper = self._call("exec", terminal=terminal, is_library=True)
        try:
            return keeper, client.answer(keeper, self._name, client.ANSWER_SECONDS)[1]
        except BaseException:
            keeper.close()
            raise

    def _ask(self, question: str, *arguments: object) -> Message:
        with contextlib.closing(self._call("ask")) as keeper:
            try:
                keeper.send({"question": question, "arguments": arguments})
            except TypeError as error:
                raise UsageError(
                    f"{question} takes only numbers and lists of text: {error}."
                ) from None
            return client.answer(keeper, self._name, client.ANSWER_SECONDS)[0]
