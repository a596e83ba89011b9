"""What Cerco says, and reports, once a command has ended."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cerco.api.facts import SandboxFacts
from cerco.api.status import Outcome
from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.text import say
from cerco.core.policy.loader.workspace import checked_path

# These are the statuses after SIGHUP, SIGINT, SIGQUIT, SIGPIPE or SIGTERM.
_ENDED_FROM_OUTSIDE = (129, 130, 131, 141, 143)


def report_path(named: str | None) -> str | None:
    if named is None:
        return None
    from cerco.learn.report import check_report_path

    folder, name = fs.path.split(checked_path(named))
    path = fs.path.join(real_path(folder), name)
    check_report_path(path)
    return path


def conclude(
    outcome: Outcome, facts: SandboxFacts, report: str | None, about_changes: Sequence[str] = ()
) -> int:
    """Tells the person, writes the report, and returns the exit status."""
    tell(outcome, facts)
    for line in about_changes:
        say(line)
    if report:
        write_report(report, outcome, facts)
    if outcome.interrupt is not None and not outcome.error:
        import signal

        # A shell leaves a loop on Ctrl-C only if its child dies of the signal too.
        os.kill(outcome.interrupt, signal.SIGINT)
    return outcome.status


def tell(outcome: Outcome, facts: SandboxFacts) -> None:
    if outcome.denials:
        from cerco.learn.summary import summarise

        for line in summarise(outcome.denials, facts.short):
            say(line)
    if about_limit := facts.about_limit(outcome.limit_hit):
        say(about_limit)
    if outcome.error:
        say(str(outcome.error))
    if facts.mode == "enforce" and _may_have_been_refused(outcome) and os.isatty(2):
        say("if the sandbox caused this failure, --mode learn shows what it blocked")


def _may_have_been_refused(outcome: Outcome) -> bool:
    return outcome.status not in (0, *_ENDED_FROM_OUTSIDE) and not (
        outcome.limit_hit or outcome.error or outcome.denials
    )


def write_report(path: str, outcome: Outcome, facts: SandboxFacts) -> None:
    from cerco.core.host.folders import Host
    from cerco.core.policy.settings import Settings
    from cerco.learn import report
    from cerco.learn.origin import PolicyOrigin

    report.write_report(
        path,
        run=facts.run,
        backend=facts.backend,
        mode=facts.mode,
        exit_code=outcome.status,
        limit_hit=outcome.limit_hit,
        cpu_time=outcome.cpu_time,
        peak_memory=outcome.peak_memory,
        coverage={
            name: {"level": level, "gap": gap} for name, (level, gap) in facts.coverage.items()
        },
        observed=facts.observed,
        denials=outcome.denials,
        origin=PolicyOrigin(facts.workspace, facts.policy_file, Settings(**facts.flags)),
        host=Host.current(),
    )
