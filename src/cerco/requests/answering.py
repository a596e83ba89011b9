"""A person's answer, from another process than the sandbox's: giving it, and what came of it."""

import contextlib
import functools
import time

from cerco.audit.log import AuditLog
from cerco.core.host.folders import Host, user_name
from cerco.core.host.text import printable
from cerco.errors import UsageError
from cerco.requests import decisions, wire
from cerco.requests.grant import Scope
from cerco.requests.places import is_present
from cerco.requests.replies import effect_of
from cerco.requests.request import Request
from cerco.requests.store import RequestStore

_PATIENCE_SECONDS = 10


def approve(store: RequestStore, identifier: str, scope: Scope) -> Request:
    """Waits for the sandbox to act, so that the grant is in force on return."""
    run = decisions.pending_request(store, identifier).run
    if scope == "sandbox" and not is_present(store.host, run):
        raise UsageError(
            "that sandbox has ended. Use --once for the workspace's next run, or --save."
        )
    record = functools.partial(_record, store.host)
    return _once_acted_on(decisions.approve(store, identifier, scope, user_name(), record), store)


def reject(store: RequestStore, identifier: str, why: str = "") -> Request:
    note = printable(why[: wire.LONGEST_WHY])
    record = functools.partial(_record, store.host)
    return decisions.reject(store, identifier, note, user_name(), record)


def outcome_of(request: Request, host: Host) -> list[str]:
    """Tells the person what came of a request that `approve` has returned."""
    lines = []
    if request.scope == "policy":
        lines.append(f"Added to {request.grant.policy_key} in {request.policy_file}.")
    if request.effect is None and is_present(host, request.run):
        return [*lines, "Approved. The sandbox has not acted on it yet; it may be suspended."]
    return [*lines, f"Approved. {effect_of(request)}"]


def _record(host: Host, request: Request) -> None:
    with contextlib.closing(AuditLog(host.state_folder)) as log:
        log.append(
            "decision",
            run=request.run,
            workspace=request.workspace,
            agent=request.agent,
            policy=request.policy,
            **decisions.decision_fields(request),
        )


def _once_acted_on(request: Request, store: RequestStore) -> Request:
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
