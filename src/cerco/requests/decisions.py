"""Answering a request. Each answer is one transaction, so that of two at once only one counts."""

import os
import time
from collections.abc import Callable

from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.folders import Host
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import printable, quoted
from cerco.errors import CercoError, PolicyError
from cerco.requests import places
from cerco.requests.assessment import has_moved
from cerco.requests.grant import Scope
from cerco.requests.request import Request
from cerco.requests.store import RequestStore

# How long an approval waits for the run that will use it.
UNUSED_SECONDS = 3600

# Writes to the audit log. If it raises, the answer is not given.
Record = Callable[[Request], None]


class DecisionError(CercoError):
    """The request cannot be answered that way."""


def approve(store: RequestStore, identifier: str, scope: Scope, by: str, record: Record) -> Request:
    with store.transaction():
        request = pending_request(store, identifier)
        if has_moved(request.target):
            raise DecisionError(
                f"{printable(request.target)} has become a link, or lies beneath one, since it was "
                f"asked for. Nothing was granted. Run `cerco reject {request.id}`."
            )
        expires = time.time() + UNUSED_SECONDS
        request = request._replace(status="approved", scope=scope, decided_by=by, expires=expires)
        if scope == "once":
            mark_for_next_run(store, request)  # in case its sandbox ends before acting on it
        store.put(request)
        if scope == "policy":
            _record_and_save(store.host, request, record)
        else:
            record(request)
        return request


def reject(store: RequestStore, identifier: str, note: str, by: str, record: Record) -> Request:
    with store.transaction():
        request = pending_request(store, identifier)
        request = store.put(request._replace(status="rejected", decided_by=by, note=note))
        record(request)
        return request


def pending_request(store: RequestStore, identifier: str) -> Request:
    request = store.get(identifier)
    if request is None:
        raise DecisionError(f"there is no request {quoted(identifier)}. See `cerco requests`.")
    if request.status != "pending":
        state = "has expired" if request.status == "expired" else f"was already {request.status}"
        raise DecisionError(f"request {request.id} {state}. See `cerco requests --all`.")
    return request


def mark_for_next_run(store: RequestStore, request: Request) -> None:
    """Call this within a transaction, since a starting run removes the marker within one."""
    path = places.marker(store.host, request.workspace)
    os.close(fs.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def request_fields(request: Request) -> dict[str, object]:
    """Returns the fields of the audit log's "request" entry."""
    return {**_subject(request), "why": request.why, "warnings": list(request.warnings)}


def decision_fields(request: Request) -> dict[str, object]:
    """Returns the fields of the audit log's "decision" entry."""
    answer = {"decision": request.status, "scope": request.scope, "by": request.decided_by}
    return {**_subject(request), **answer, "reason": request.note}


def _subject(request: Request) -> dict[str, object]:
    return {"id": request.id, "operation": request.operation, "target": request.target}


def _record_and_save(host: Host, request: Request, record: Record) -> None:
    """No transaction can take a saved rule back, so the log must have the approval first."""
    from cerco.learn.saving import save_rules

    if request.policy_file is None:
        raise PolicyError(
            "that sandbox's policy was built in code, so there is no file to save into. "
            "Approve it once, or for the sandbox."
        )
    grant, home = request.grant, real_path(host.folders.home)
    value = grant.target if grant.is_network else abbreviate(grant.target, request.workspace, home)
    comment = printable(f"request {request.id}: {request.why[:100] or 'it was blocked'}")
    rules = [(grant.policy_key, value, comment)]
    save_rules(
        request.policy_file, rules, request.workspace, host, before_writing=lambda: record(request)
    )
