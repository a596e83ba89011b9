"""Carries out `cerco run`. It is apart from `run.py`, so that a plain run loads no argparse."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

from cerco.api.options import Options
from cerco.api.relay import Stdio
from cerco.api.session import Session
from cerco.cli.outcome import conclude, report_path
from cerco.core.backend import Command, SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.core.host.text import say
from cerco.core.policy.presets import AGENT_COMMANDS

if sys.platform == "win32":
    from cerco.api.windows.attached import run_attached
else:
    from cerco.api.attached import run_attached


def run(
    command: list[str],
    options: Options,
    report_name: str | None = None,
    complete: Callable[[list[str], Session], list[str]] | None = None,
) -> int:
    """`complete` adds to the command what is known only once the sandbox has started."""
    report = report_path(report_name)
    if os.path.basename(command[0]).lower().partition(".")[0] in AGENT_COMMANDS:
        from cerco.cli.agent_start import prepared

        options = prepared(command, options)
    program = os.path.abspath(command[0]) if "/" in command[0] else ""
    options = options._replace(is_attached=True, has_terminal=any(map(os.isatty, range(3))))
    session = Session(options, Host.current()._replace(named_program=program))
    for warning in session.warnings:
        say(warning)
    command = complete(command, session) if complete else command
    facts = session.facts()
    argv = [os.fsencode(word) for word in command]
    outcome = run_attached(_OwnSandbox(session, argv, facts.start_folder()))
    # The changes are recorded first, so that the report is not among them.
    about_changes = session.record_changes()
    return conclude(outcome, facts, report, about_changes)


class _OwnSandbox:
    """The `AttachTarget` for a sandbox that lasts for one command."""

    def __init__(self, session: Session, argv: Sequence[bytes], cwd: str) -> None:
        self._session, self._argv, self._cwd = session, argv, cwd
        self.timeout = session.perimeter.timeout
        self.terminal = session.instance.terminal
        self.terminal_grants = session.terminal_grants

    def spawn(self, stdio: Sequence[int | None], *, foreground: bool) -> Command:
        cwd = os.fsencode(self._cwd)
        return self._session.spawn(SpawnRequest(self._argv, {}, cwd, stdio, foreground))

    def pause(self) -> None:
        self._session.pause()

    def resume(self) -> None:
        self._session.resume()

    def leave(self, stdio: Stdio) -> Sequence[Denial]:
        return self._session.close()

    def explain(self, outputs: Sequence[bytes]) -> Sequence[Denial]:
        return self._session.explain_failure(outputs, self._cwd)

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        self._session.note_exit(status, limit_hit)
