"""Run a command in a sandbox that `cerco start` made.

The terminal, signals and exit status are as for `cerco run`. What the command leaves running
stays. The status is 125 if that sandbox is not running."""

import argparse
import os
from fnmatch import fnmatchcase

from cerco.cli.exec_main import run_in_named_sandbox
from cerco.cli.parser import Parser, add_report, command_of, duration_of, variables_of


def configure(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="as given to `cerco start`")
    _configure_after_name(parser)


def _configure_after_name(parser: Parser) -> None:
    parser.usage = "cerco exec NAME [OPTIONS] -- COMMAND [ARG...]"
    parser.add_argument("--cwd", metavar="FOLDER", default="", help="start the command there")
    parser.add_argument(
        "--env",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="pass this variable in, or set it",
    )
    parser.add_argument("--timeout", metavar="30s", help="instead of the sandbox's own")
    add_report(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.command and arguments.command[0].startswith("-"):
        # All that follows the name was taken for the command.
        rest = Parser(prog="cerco exec", description=__doc__)
        _configure_after_name(rest)
        rest.parse_args(arguments.command, arguments)
    command = command_of(arguments, "cerco exec NAME")
    timeout = duration_of("--timeout", arguments.timeout)
    passed, values = variables_of(arguments.env)
    env = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in passed)
    }
    return run_in_named_sandbox(
        arguments.name, command, timeout, arguments.report, arguments.cwd, env | values
    )
