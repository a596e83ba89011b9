"""The interface that `run_attached` needs of a sandbox, and the outcome that it returns."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cerco.api.relay import Stdio
from cerco.core.backend import Command
from cerco.core.denials import Denial
from cerco.core.host.light_typing import NamedTuple, Protocol
from cerco.errors import SandboxError


class AttachTarget(Protocol):
    """Where the command runs: a sandbox made for it, or one that was running already."""

    timeout: float | None
    terminal: int | None  # the master side of the command's
    terminal_grants: Sequence[str]

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> Command: ...

    def pause(self) -> None:
        """This process is about to stop."""

    def resume(self) -> None: ...

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        """The command has ended, or is to be ended now."""

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        """The hidden paths for want of which the command failed, by the ends of its streams."""

    def note_exit(self, status: int, limit_hit: str | None) -> None: ...


class Outcome(NamedTuple):
    status: int
    limit_hit: str | None
    denials: Sequence[Denial]
    error: SandboxError | None
    #: Who has yet to hear of the Ctrl-C that ended the command, as `kill` names them.
    interrupt: int | None = None
    cpu_time: float = 0
    peak_memory: int = 0


def pass_on_interrupt(outcome: Outcome) -> None:
    """Die of the person's Ctrl-C, as the command did: a shell leaves a loop only for that."""
    if outcome.interrupt is not None and not outcome.error:
        import signal

        os.kill(outcome.interrupt, signal.SIGINT)
