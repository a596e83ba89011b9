"""Start a sandbox that lasts between commands, with its background processes, /tmp and loopback.

Run commands in it with `cerco exec NAME -- COMMAND`, and end it with `cerco stop NAME`. A report
is written, and a checkpoint or review is closed, when it ends."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

from cerco.api.named import registry
from cerco.api.named.keeper import Keeper
from cerco.api.options import Options
from cerco.api.starting import start_session
from cerco.api.status import Outcome, exit_status
from cerco.cli import outcome, printing
from cerco.cli.parser import Parser, duration_of
from cerco.cli.run import add_run_flags, options_of
from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.core.host.text import say
from cerco.core.linux.init.kernel import close_all_but
from cerco.errors import CercoError, UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def configure(parser: Parser) -> None:
    parser.usage = "cerco start NAME [OPTIONS]"
    parser.add_argument("name", metavar="NAME", help="letters, digits, '.', '-' and '_'")
    parser.add_argument(
        "--idle",
        metavar="8h",
        default="8h",
        help='end it after this long without a command (default: 8h), or "never"',
    )
    add_run_flags(parser)
    parser.add_argument(
        "--disposable", action="store_true", help="change nothing on the host, and leave nothing"
    )
    parser.add_argument("--empty", action="store_true", help="with that: an empty workspace")
    parser.add_argument("--mount-at", metavar="DIR", help="with that: where the workspace is")
    parser.add_argument("--image", metavar="IMAGE", help="with that: the root file system")
    parser.add_argument("--user", metavar="root", help="with that: run commands as root")
    parser.add_argument("--accounts", action="store_true", help="with that: allow other users")


def execute(arguments: argparse.Namespace) -> int:
    host, name = registry.outside_host(), arguments.name
    idle = None if arguments.idle == "never" else duration_of("--idle", arguments.idle)
    options = options_of(arguments)._replace(keeps_running=True, opens_terminals=True)
    if options.lacks_disposable:
        raise UsageError(
            "--empty, --accounts, --mount-at, --image and --user need --disposable. Add that."
        )
    report = outcome.report_path(arguments.report)
    # Whoever waits for an inherited pipe to close would otherwise wait for the sandbox.
    close_all_but()
    ready, announce = os.pipe()
    keeper = os.fork()
    if keeper == 0:
        os.close(ready)
        _keep(host, name, options, idle, report, announce)
        return 0
    os.close(announce)
    if not os.read(ready, 1):
        return exit_status(os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1]))
    printing.line(f"{name} is running. Use it with: cerco exec {name} -- COMMAND")
    return 0


def _keep(
    host: Host, name: str, options: Options, idle: float | None, report: str | None, announce: int
) -> None:
    """Runs the keeper. Until the sandbox is ready, its messages go to its parent's terminal."""
    with registry.claim(host, name) as lock:
        session = start_session(options, host)
        try:
            facts = session.facts()
            keeper = Keeper(name, registry.folder_of(host, name), lock, session, idle)
            session.audit("start", name=name, mode=facts.mode, backend=facts.backend)
        except BaseException:
            session.close()
            session.record_changes()
            raise
        for warning in session.warnings:
            say(warning)

        def farewell(late: Sequence[Denial]) -> None:
            outcome.tell(Outcome(0, late), facts)
            for line in session.record_changes():
                say(line)
            keeper.denials.add(late)
            try:
                if report:
                    outcome.write_report(report, Outcome(0, keeper.denials.take()), facts)
            except CercoError as error:
                say(str(error))

        _detach(announce)
        keeper.keep(farewell)


def _detach(announce: int) -> None:
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nothing, fd)
    os.close(nothing)
    gc.set_threshold(700)  # the command line's own setting is for a short life
    try:
        os.write(announce, b"!")
    except BrokenPipeError:
        pass  # whoever started it has gone; it runs all the same
    finally:
        os.close(announce)
