"""Grant a request. The command that uses the grant still runs confined.

It applies at once; a backend with no mounts gives a file from the sandbox's next command. If the
sandbox cannot use the grant, it goes to the next run in that workspace."""

import argparse

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.cli.requests import show, store_with
from cerco.requests import answering


def configure(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="from `cerco requests`")
    add_scope = parser.add_one_of()
    for flag, scope, meaning in (
        ("--once", "once", "for one use (the default)"),
        ("--sandbox", "sandbox", "until that sandbox closes"),
        ("--save", "policy", "for good: add the rule to the policy file"),
    ):
        add_scope(flag, dest="scope", action="store_const", const=scope, help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    with store_with(arguments.id) as store:
        request = answering.approve(store, arguments.id, arguments.scope or "once")
    show(request, store.host)
    for line in answering.outcome_of(request, store.host):
        printing.line(line)
    return 1 if request.effect == "never" else 0
