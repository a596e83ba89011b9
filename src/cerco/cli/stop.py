"""End a named sandbox. Its processes get SIGTERM, and three seconds before they are killed."""

import argparse

from cerco.api.named import client, registry
from cerco.cli import REFUSED, printing
from cerco.cli.parser import Parser
from cerco.core.host.text import say
from cerco.errors import CercoError


def configure(parser: Parser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="as given to `cerco start`")


def execute(arguments: argparse.Namespace) -> int:
    host = registry.outside_host()
    status = 0
    for name in dict.fromkeys(arguments.names):
        try:
            client.stop(host, name)
        except CercoError as error:
            say(str(error))
            status = REFUSED
        else:
            printing.line(f"{name} has stopped")
    return status
