"""Stores a new request, merges it with a duplicate, and keeps the queue short enough to read."""

import time
from collections.abc import Callable

from cerco.errors import CercoError
from cerco.requests.places import is_present
from cerco.requests.request import Request
from cerco.requests.store import RequestStore

PENDING_SECONDS = 24 * 3600
MOST_PER_RUN = 20
MOST_PER_WORKSPACE = 50
MOST_PENDING = 500
# Blocked connections are counted apart, so that they never use up the room for asking.
MOST_AUTOMATIC_PER_RUN = 10
MOST_AUTOMATIC = 30
QUIET_SECONDS = 60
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


def submit(store: RequestStore, draft: Request, record: Callable[[Request], None]) -> Request:
    """Returns the stored request. `record` is told if that is new to this run, or has only now
    been given a reason, and can veto by raising."""
    with store.transaction():
        twin = _duplicate_of(store, draft)
        gains_reason = bool(twin and twin.status == "pending" and twin.is_automatic and draft.why)
        if twin and gains_reason:
            _check_room(store, draft)
            twin = twin._replace(why=draft.why)
        elif twin and (twin.run == draft.run or twin.status == "rejected"):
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


def withdraw(store: RequestStore, identifier: str, note: str) -> None:
    """Call this within a transaction. A request that has been answered keeps its answer."""
    request = store.get(identifier)
    if request and request.status == "pending":
        store.put(request._replace(expires=time.time(), note=note))


def is_worth_notifying(store: RequestStore, request: Request) -> bool:
    """Whether a person should be interrupted for it. Programs try many hosts that they do not need,
    so of the blocked connections only one that is new, and follows a quiet minute, counts."""
    if not request.is_automatic:
        return True
    return request.times == 1 and not any(
        other.id != request.id and 0 <= request.created - other.created < QUIET_SECONDS
        for other in store.pending()
    )


def _duplicate_of(store: RequestStore, draft: Request) -> Request | None:
    same = store.find(workspace=draft.workspace, operation=draft.operation, target=draft.target)
    for other in reversed(same):
        if other.run == draft.run and _still_answers(other, draft):
            return other
    # Whoever has said no to a host is not asked again merely because a later run tries it.
    if draft.is_automatic and same and same[-1].status == "rejected":
        return same[-1]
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


def _check_room(store: RequestStore, draft: Request) -> None:
    pending = [e for e in store.pending() if e.is_automatic == draft.is_automatic]
    of_run = sum(each.run == draft.run for each in pending)
    if draft.is_automatic:
        is_full = of_run >= MOST_AUTOMATIC_PER_RUN or (
            len(pending) >= MOST_AUTOMATIC and not _withdraw_stale(store, pending)
        )
    else:
        is_full = (
            len(pending) >= MOST_PENDING
            or sum(each.workspace == draft.workspace for each in pending) >= MOST_PER_WORKSPACE
            or of_run >= MOST_PER_RUN
        )
    if is_full:
        raise TooManyError(
            "too many requests are waiting. A person must answer some: see `cerco requests`."
        )


def _withdraw_stale(store: RequestStore, pending: list[Request]) -> bool:
    """Makes room by withdrawing the oldest whose sandbox has ended, if there is one."""
    stale = next((each for each in pending if not is_present(store.host, each.run)), None)
    if stale:
        withdraw(store, stale.id, "it made room for a newer one")
    return stale is not None
