"""Refuse a request. The same sandbox gets the same answer if it asks again."""

import argparse

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.cli.requests import store_with
from cerco.core.host.paths import as_written
from cerco.requests import answering


def configure(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="from `cerco requests`")
    parser.add_argument("--why", metavar="TEXT", default="", help="a reason, which the agent sees")


def execute(arguments: argparse.Namespace) -> int:
    with store_with(arguments.id) as store:
        request = answering.reject(store, arguments.id, arguments.why)
    printing.line(f"Rejected {request.id}: {request.operation} {as_written(request.target)}")
    return 0
