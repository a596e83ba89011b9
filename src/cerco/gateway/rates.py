"""Limits on rates: a token bucket for each sender or address."""

import time
from collections.abc import Hashable

from cerco.gateway.audit import Trail
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.refusal import Refusal

_MOST_BUCKETS = 10_000
_BURST_SECONDS = 2
_FAILURES_PER_SECOND = 25  # from one address


class _Buckets:
    def __init__(self) -> None:
        self._buckets: dict[Hashable, tuple[float, float]] = {}  # least recently used first

    def allows(self, who: Hashable, per_second: float) -> bool:
        now, full = time.monotonic(), per_second * _BURST_SECONDS
        left, then = self._buckets.pop(who, (full, now))
        left = min(full, left + (now - then) * per_second)
        self._buckets[who] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        return left >= 1


class Throttle:
    def __init__(self, current: CurrentConfig) -> None:
        self._current = current
        self._requests, self._failures, self._floods_logged = _Buckets(), _Buckets(), _Buckets()

    def count(self, trail: Trail) -> None:
        rate = self._current.limits.requests_per_second
        if not self._requests.allows(trail.caller, rate):
            raise self._flood(trail, trail.caller, f"the limit is {rate} requests a second")
        trail.passed.add("route")

    def count_failure(self, trail: Trail, address: Hashable) -> None:
        if not self._failures.allows(address, _FAILURES_PER_SECOND):
            raise self._flood(trail, address, "too many requests have failed") from None

    def _flood(self, trail: Trail, who: Hashable, why: str) -> Refusal:
        # Recording each would fill the audit trail.
        trail.records_refusal = self._floods_logged.allows(who, 0.5)
        return Refusal("route", "rate_limited", f"{why}. Slow down.", 429, retry_after=1)
