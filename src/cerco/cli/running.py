"""Carrying out `cerco run`, once its arguments are known."""

import os
from typing import TYPE_CHECKING

from cerco.host.folders import Host
from cerco.host.paths import is_within
from cerco.host.text import say
from cerco.policy.loader.workspace import absolute
from cerco.policy.settings import Settings
from cerco.sandbox.session import Options, Session

if TYPE_CHECKING:
    from cerco.sandbox.attached import Outcome

# By SIGHUP, SIGINT, SIGQUIT, SIGPIPE or SIGTERM.
_ENDED_FROM_OUTSIDE = (129, 130, 131, 141, 143)


def _import_the_rest() -> None:
    import cerco.sandbox.attached  # noqa: F401


def run(command: list[str], options: Options, report_name: str | None = None) -> int:
    report = _report_path(report_name)
    session = Session(
        options._replace(meanwhile=_import_the_rest), terminal=any(map(os.isatty, range(3)))
    )
    from cerco.sandbox.attached import pass_on_interrupt, run_attached

    for warning in session.warnings:
        say(warning)
    outcome = run_attached(session, [os.fsencode(word) for word in command], _start_folder(session))
    if outcome.denials:
        from cerco.activity.summary import summarise

        for line in summarise(outcome.denials, session.perimeter.short):
            say(line)
    if outcome.limit_hit:
        seconds, ceiling = session.perimeter.timeout, session.perimeter.ceiling
        is_ceilings = ceiling is not None and ceiling.timeout == seconds
        advice = "That is the ceiling's limit." if is_ceilings else "To allow more: --timeout"
        say(f"the command was ended after {seconds:g} s. {advice}")
    if outcome.error:
        say(str(outcome.error))
    if options.mode == "enforce" and _may_have_been_refused(outcome) and os.isatty(2):
        say("if the sandbox caused this failure, --mode learn shows what it blocked")
    if report:
        _write_report(report, session, options, outcome)
    pass_on_interrupt(outcome)
    return outcome.status


def _may_have_been_refused(outcome: "Outcome") -> bool:
    return outcome.status not in (0, *_ENDED_FROM_OUTSIDE) and not (
        outcome.limit_hit or outcome.error
    )


def _start_folder(session: Session) -> str:
    workspace = session.perimeter.workspace
    try:
        here = os.getcwd()
    except OSError:
        return workspace
    return here if is_within(here, workspace) else workspace


def _report_path(named: str | None) -> str | None:
    if named is None:
        return None
    from cerco.activity.report import check_report_path

    folder, name = os.path.split(named)
    path = os.path.join(os.path.realpath(folder), name)
    check_report_path(path)
    return path


def _write_report(path: str, session: Session, options: Options, outcome: "Outcome") -> None:
    from cerco.activity.origin import Origin
    from cerco.activity.report import write_report

    file = absolute(options.policy) if isinstance(options.policy, str) else None
    flags = options.flags.settings if options.flags else Settings()
    write_report(
        path,
        run=session.run_id,
        backend=session.backend,
        mode=options.mode,
        exit_code=outcome.status,
        limit_hit=outcome.limit_hit,
        coverage={name: each._asdict() for name, each in session.coverage.items()},
        observed=session.observed,
        denials=outcome.denials,
        origin=Origin(session.perimeter.workspace, file, flags),
        host=Host.current(),
    )
