"""Run a command in a sandbox that `cerco start` made.

The terminal, signals and exit status are as for `cerco run`. What the command leaves running
stays. The status is 125 if that sandbox is not running."""

import argparse
import os
from fnmatch import fnmatchcase

from cerco.cli.exec_main import run_in_named_sandbox
from cerco.cli.parser import Parser, duration_of, variables_of
from cerco.errors import UsageError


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
    parser.add_argument(
        "--report", metavar="FILE", help="write the outcome as JSON, or as a page if FILE is .html"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.command and arguments.command[0].startswith("-"):
        # All that follows the name was taken for the command.
        _configure_after_name(rest := Parser(prog="cerco exec", description=__doc__))
        rest.parse_args(arguments.command, arguments)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UsageError("there is no command to run. For example: cerco exec NAME -- ls -l")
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
