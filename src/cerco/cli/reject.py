"""Refuse a request. The same sandbox gets the same answer if it asks again."""

import argparse
import functools

from cerco.approvals import decisions, wire
from cerco.cli import printing
from cerco.cli.requests import record_decision, store_with
from cerco.host.folders import user_name
from cerco.host.paths import as_written
from cerco.host.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="from `cerco requests`")
    parser.add_argument("--why", metavar="TEXT", default="", help="a reason, which the agent sees")


def execute(arguments: argparse.Namespace) -> int:
    with store_with(arguments.id) as store:
        record = functools.partial(record_decision, store.host)
        note = printable(arguments.why[: wire.LONGEST_WHY])
        request = decisions.reject(store, arguments.id, note, user_name(), record)
    printing.line(f"Rejected {request.id}: {request.operation} {as_written(request.target)}")
    return 0
