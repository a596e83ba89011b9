"""Run a command inside the perimeter.

The exit status is the command's own; 128+N for signal N; 124 on timeout; 125 when Cerco
refuses or fails; 126 or 127 when the command cannot be started."""

import argparse
import os

from cerco.backends.registry import NAMES
from cerco.cli.parser import add_policy_flags, flags_of
from cerco.errors import UsageError
from cerco.host.folders import Host
from cerco.host.paths import is_within
from cerco.host.text import say
from cerco.policy.loader.workspace import absolute
from cerco.policy.settings import Settings
from cerco.sandbox.attached import Outcome, pass_on_interrupt, run_attached, wants_terminal
from cerco.sandbox.session import Options, Session

# By SIGHUP, SIGINT, SIGQUIT, SIGPIPE or SIGTERM.
_ENDED_FROM_OUTSIDE = (129, 130, 131, 141, 143)
_UNSUPPORTED = ("--checkpoint", "--review")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "cerco run [OPTIONS] -- COMMAND [ARG...]"
    add_run_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_policy_flags(parser)
    parser.add_argument(
        "--backend", metavar="NAME", help=f"{' or '.join(NAMES)}; default: the best that works"
    )
    parser.add_argument(
        "--accept-weaker",
        metavar="RULE,...",
        action="append",
        default=[],
        help="run although the backend cannot enforce these",
    )
    parser.add_argument(
        "--mode",
        metavar="MODE",
        default="enforce",
        help="enforce (default), learn (also record) or permissive (allow and record)",
    )
    parser.add_argument(
        "--report", metavar="FILE", help="write the outcome as JSON, or as a page if FILE is .html"
    )
    parser.add_argument(
        "--ask", action="store_true", help="a blocked connection waits for `cerco approve`"
    )
    parser.add_argument("--agent", metavar="LABEL", help="a name for this agent in the audit log")
    for flag in _UNSUPPORTED:
        parser.add_argument(
            flag, dest="unsupported", action=_Refuse, nargs="?", help=argparse.SUPPRESS
        )


class _Refuse(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        raise UsageError(f"{self.option_strings[0]} is not supported by this version of Cerco.")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UsageError("there is no command to run. For example: cerco run -- ls -l")
    return run_command(command, arguments)


def run_command(command: list[str], arguments: argparse.Namespace) -> int:
    report = _report_path(arguments.report)
    weaker = [name.strip() for names in arguments.accept_weaker for name in names.split(",")]
    options = Options(
        arguments.workspace,
        arguments.policy,
        flags_of(arguments),
        arguments.backend,
        arguments.mode,
        weaker,
        ask=arguments.ask,
        agent=arguments.agent,
    )
    session = Session(options, terminal=wants_terminal())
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


def _may_have_been_refused(outcome: Outcome) -> bool:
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


def _write_report(path: str, session: Session, options: Options, outcome: Outcome) -> None:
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
