"""The hash chain under a sandbox's audit log and the gateway's audit trail.

A chain has a state after each entry, and each entry names the state before it. The first and the
last state are stored apart from the entries, so that neither end can be cut off. How an entry is
hashed and stored is its format's affair: `entry_format.py` here, or `gateway/audit_chain.py`.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

_ALTERED = "altered or inserted; it does not match its hash"


class Link(NamedTuple):
    seq: int
    prev: str  # the state before the entry, as the entry stores it
    hash: str  # the state after it, or empty if retention has removed the entry
    is_intact: bool = True


class Walk:
    """Verifies a chain one entry at a time, from the link before its oldest.

    If entries are numbered without gaps, `present` has the numbers of all that can be read, and a
    finding can then say which are missing.
    """

    def __init__(self, start: Link, present: Container[int] | None = None) -> None:
        self.last, self._present = start, present
        self._unreadable = 0  # since `last`; each of them may have been an entry

    def step(self, link: Link | None, as_stored: Callable[[str], str] = str) -> str | None:
        """Says what is wrong with the next entry, which is None if it cannot be read.

        `as_stored` gives the `prev` that this entry must have if it follows a given state.
        """
        if link is None:
            self._unreadable += 1
            return _ALTERED
        follows = not self.last.hash or link.prev == as_stored(self.last.hash)
        problem = self._misfit(link, follows) if link.is_intact else _ALTERED
        if self._present is None or link.seq > self.last.seq:
            self.last, self._unreadable = link, 0
        return problem

    def finish(self, state: str, seq: int = 0) -> str | None:
        """Says what is missing, given the stored state and number of the newest entry."""
        if self._present is None:
            return None if self.last.hash == state else "the newest entries were removed"
        if self.last.seq + self._unreadable < seq:
            return f"{_span(self.last.seq + 1, seq)} removed from the end"
        return None

    def _misfit(self, link: Link, follows: bool) -> str | None:
        last = self.last
        if self._present is None:
            return None if follows else "entries before it were removed, or its time was altered"
        if link.seq <= last.seq:
            return f"entry {link.seq} is out of order or inserted; it follows entry {last.seq}"
        if link.seq > last.seq + 1 + self._unreadable:
            if last.seq + 1 in self._present:
                return f"entry {link.seq} is out of order; entry {last.seq + 1} belongs here"
            where = "before this line" if last.prev else "from the start, and not by retention"
            return f"{_span(last.seq + 1, link.seq - 1)} removed {where}"
        if link.seq == last.seq + 1 and not follows:
            return (
                f"entry {link.seq} does not follow from entry {last.seq}; one of them was altered"
            )
        return None


def _span(first: int, last: int) -> str:
    return f"entry {first} was" if first == last else f"entries {first} to {last} were"
