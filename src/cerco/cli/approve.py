"""Grant a request. The command that uses the grant still runs confined.

It applies at once; a backend with no mounts gives a file from the sandbox's next command. If the
sandbox cannot use the grant, it goes to the next run in that workspace."""

import argparse
import functools
import time

from cerco.approvals import decisions
from cerco.approvals.grant import Scope
from cerco.approvals.presence import is_present
from cerco.approvals.replies import effect_of
from cerco.approvals.request import Request
from cerco.approvals.store import Store
from cerco.cli import printing
from cerco.cli.requests import record_decision, show, store_with
from cerco.errors import UsageError
from cerco.host.folders import user_name

_PATIENCE_SECONDS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="from `cerco requests`")
    scopes = parser.add_mutually_exclusive_group()
    for flag, scope, meaning in (
        ("--once", "once", "for one use (the default)"),
        ("--sandbox", "sandbox", "until that sandbox closes"),
        ("--save", "policy", "for good: add the rule to the policy file"),
    ):
        scopes.add_argument(flag, dest="scope", action="store_const", const=scope, help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    with store_with(arguments.id) as store:
        if arguments.scope == "sandbox":
            _check_sandbox_can_use(decisions.pending_request(store, arguments.id), store)
        record = functools.partial(record_decision, store.host)
        scope: Scope = arguments.scope or "once"
        request = decisions.approve(store, arguments.id, scope, user_name(), record)
        request = _once_acted_on(request, store)
    show(request, store.host)
    if request.scope == "policy":
        place = f"{request.grant.policy_key} in {request.policy_file}"
        printing.line(f"Added to {place}.")
    if request.effect is None and is_present(store.host, request.run):
        printing.line("Approved. The sandbox has not acted on it yet; it may be suspended.")
    else:
        printing.line(f"Approved. {effect_of(request)}")
    return 1 if request.effect == "never" else 0


def _check_sandbox_can_use(request: Request, store: Store) -> None:
    if not is_present(store.host, request.run):
        raise UsageError(
            "that sandbox has ended. Use --once for the workspace's next run, or --save."
        )


def _once_acted_on(request: Request, store: Store) -> Request:
    """Waits, so that what is printed is what happened and the grant is in force on return."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        was_present = is_present(store.host, request.run)
        request = store.get(request.id) or request
        if request.effect is None and not was_present and request.scope == "sandbox":
            return request._replace(effect="never", note="the sandbox has just ended")
        if request.effect or not was_present:
            break
        time.sleep(0.02)
    return request
