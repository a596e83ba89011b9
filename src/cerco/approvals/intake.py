"""Storing a new request: merging it with its twin, and keeping the queue short enough to read."""

import time
from collections.abc import Callable

from cerco.approvals.presence import is_present
from cerco.approvals.request import Request
from cerco.approvals.store import Store
from cerco.errors import CercoError

PENDING_SECONDS = 24 * 3600
MOST_PER_RUN = 20
MOST_PER_WORKSPACE = 50
MOST_PENDING = 500
BURST = 30
SECONDS_PER_REQUEST = 2


class TooManyError(CercoError):
    """A limit on requests was reached."""


class RateLimit:
    """A token bucket."""

    def __init__(self) -> None:
        self._tokens, self._counted = float(BURST), time.monotonic()

    def take(self) -> None:
        now = time.monotonic()
        self._tokens = min(BURST, self._tokens + (now - self._counted) / SECONDS_PER_REQUEST)
        self._counted = now
        if self._tokens < 1:
            raise TooManyError("too many requests in a short time. Wait a minute.")
        self._tokens -= 1


def submit(store: Store, draft: Request, record: Callable[[Request], None]) -> Request:
    """The stored request. `record` is told if it is new to this run, and can veto by raising."""
    with store.transaction():
        twin = _twin_of(store, draft)
        if twin and twin.run == draft.run:
            return store.put(twin._replace(times=twin.times + 1))
        if twin:
            request = twin._replace(run=draft.run, expires=draft.expires, times=twin.times + 1)
        else:
            if draft.status == "pending":
                _check_room(store, draft)
            request = draft._replace(id=store.new_id())
        store.put(request)
        store.prune()
        record(request)
        return request


def _twin_of(store: Store, draft: Request) -> Request | None:
    same = store.find(workspace=draft.workspace, operation=draft.operation, target=draft.target)
    for other in reversed(same):
        if other.run == draft.run and _still_answers(other, draft):
            return other
    for other in same:
        # A later run takes over what an ended one left, if a person would see no difference.
        is_alike = all(
            getattr(other, name) == getattr(draft, name)
            for name in ("agent", "policy", "policy_file", "keeps_running", "warnings")
        )
        is_open = other.status == draft.status == "pending"
        if is_open and is_alike and not is_present(store.host, other.run):
            return other
    return None


def _still_answers(earlier: Request, draft: Request) -> bool:
    """A no stands for the whole run: a request is not a negotiation."""
    if "refused" in (earlier.status, draft.status):
        return (earlier.status, earlier.asked_as) == (draft.status, draft.asked_as)
    if earlier.status == "approved":
        return earlier.effect in (None, "next run") and earlier.expires > draft.created
    return earlier.status in ("pending", "rejected")


def _check_room(store: Store, draft: Request) -> None:
    pending = store.find(status="pending")
    if (
        len(pending) >= MOST_PENDING
        or sum(each.workspace == draft.workspace for each in pending) >= MOST_PER_WORKSPACE
        or sum(each.run == draft.run for each in pending) >= MOST_PER_RUN
    ):
        raise TooManyError(
            "too many requests are waiting. A person must answer some: see `cerco requests`."
        )
