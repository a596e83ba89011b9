"""Token buckets, one for each sender or address."""

import time
from collections.abc import Hashable

_MOST_BUCKETS = 10_000
_BURST_SECONDS = 2


class Rates:
    def __init__(self, per_second: float) -> None:
        self._rate = per_second
        self._buckets: dict[Hashable, tuple[float, float]] = {}  # least recently used first

    def allows(self, who: Hashable) -> bool:
        now, full = time.monotonic(), self._rate * _BURST_SECONDS
        left, then = self._buckets.pop(who, (full, now))
        left = min(full, left + (now - then) * self._rate)
        self._buckets[who] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        return left >= 1
