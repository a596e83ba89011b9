"""Carrying out `cerco run`, once its arguments are known."""

from __future__ import annotations

import os
from collections.abc import Callable

from cerco.api.options import Options
from cerco.api.session import Session
from cerco.api.single_command import SingleCommandSandbox, run_attached
from cerco.cli.outcome import conclude, report_path
from cerco.core.host.folders import Host
from cerco.core.host.text import say
from cerco.core.policy.presets import AGENT_COMMANDS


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
    facts, argv = session.facts(), [os.fsencode(word) for word in command]
    outcome = run_attached(SingleCommandSandbox(session, argv, facts.start_folder()))
    # Recorded first, so that the report is not among the changes.
    last_words = session.record_changes()
    return conclude(outcome, facts, report, last_words)
