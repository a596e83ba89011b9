"""Run a command inside the perimeter.

The exit status is the command's own; 128+N for signal N; 124 on timeout; 125 when Cerco
refuses or fails; 126 or 127 when the command cannot be started."""

import argparse

from cerco.api.options import Options
from cerco.backends.registry import ALL_NAMES
from cerco.cli.parser import Parser, add_policy_flags, add_report, command_of, flags_of
from cerco.cli.run_main import run

_MODES = "enforce (default), learn (also record) or permissive (allow and record)"


def configure(parser: Parser) -> None:
    parser.usage = "cerco run [OPTIONS] -- COMMAND [ARG...]"
    add_run_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_run_flags(parser: Parser, modes: str = _MODES) -> None:
    add_policy_flags(parser)
    parser.add_argument(
        "--backend", metavar="NAME", help=f"{', '.join(ALL_NAMES)}; default: the best that works"
    )
    parser.add_argument(
        "--accept-weaker",
        metavar="RULE,...",
        action="append",
        default=[],
        help="run although the backend cannot enforce these",
    )
    parser.add_argument("--mode", metavar="MODE", default="enforce", help=modes)
    add_report(parser)
    parser.add_argument(
        "--ask", action="store_true", help="a blocked connection waits for `cerco approve`"
    )
    parser.add_argument("--agent", metavar="LABEL", help="a name for this agent in the audit log")
    add_undoing = parser.add_one_of()
    add_undoing(
        "--checkpoint",
        action="store_true",
        default=None,
        help="let `cerco undo` cover even what is large or can be made again",
    )
    add_undoing(
        "--no-checkpoint",
        dest="checkpoint",
        action="store_false",
        help="record nothing, so that this run cannot be undone",
    )
    add_undoing(
        "--review", action="store_true", help="hold changes to the workspace until `cerco apply`"
    )


def execute(arguments: argparse.Namespace) -> int:
    return run(command_of(arguments, "cerco run"), options_of(arguments), arguments.report)


def options_of(arguments: argparse.Namespace) -> Options:
    weaker = [name.strip() for names in arguments.accept_weaker for name in names.split(",")]
    chosen = {name: value for name, value in vars(arguments).items() if name in Options._fields}
    return Options(**chosen)._replace(flags=flags_of(arguments), accept_weaker=weaker)
