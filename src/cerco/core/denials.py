"""The record of something that a sandbox refused or undid, and ways to collect such records."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Iterable

from cerco.core.host.light_typing import NamedTuple

# An agent chooses the targets, so there is a limit; the rest are counted in one last entry.
MOST_TARGETS = 1000
OTHERS = "other targets"

_ACTS = {
    ("file", "read"): "reading",
    ("file", "stat"): "looking at",
    ("file", "exec"): "running",
    ("file", "write"): "writing",
    ("file", "create"): "creating",
    ("file", "delete"): "deleting",
    ("file", "rename"): "renaming",
    ("network", "connect"): "connection to",
    ("network", "resolve"): "look-up of",
    ("network", "request"): "request",
    ("network", "socket"): "a network socket",
    ("socket", "connect"): "connection to the socket",
}
# Operations that change a folder's list of names.
NAMING = ("create", "delete", "rename")


class Denial(NamedTuple):
    kind: str  # "file", "network" or "socket"
    operation: str  # with the kind, a key of `_ACTS`
    target: str
    rule: str
    blocked: bool  # it has no lasting effect
    count: int  # type: ignore[assignment]  # the report's name for it hides tuple.count
    program: str | None  # when it is known
    suggestion: str | None  # the smallest change that would allow it
    reason: str = ""

    @property
    def is_from_guard(self) -> bool:
        """Whether it is a change to a protected file that was found afterwards."""
        return (self.kind, self.operation, self.reason) == ("file", "write", "")

    @property
    def act(self) -> str:
        """The words that go before the target."""
        return _ACTS.get((self.kind, self.operation), "access to")

    def describe(self, shown_target: str) -> str:
        fix = f" To allow it: {self.suggestion}" if self.suggestion else ""
        if self.is_from_guard:
            if not self.blocked:
                return f"WARNING: {shown_target} is protected, but {self.suggestion}"
            return f"undid a change to {shown_target} (rule: {self.rule}).{fix}"
        what = self.act if self.operation == "socket" else f"{self.act} {shown_target}"
        who = f" by {self.program.rpartition('/')[2]}" if self.program else ""
        times = f", {self.count} times" if self.count > 1 else ""
        verdict = "blocked" if self.blocked else "let through"
        return f"{verdict} {what}{who}{times} ({self.rule}: {self.reason}).{fix}"


def without_duplicates(inferred: Iterable[Denial], seen: Iterable[Denial]) -> list[Denial]:
    """Drop what was inferred from output about a target that has a denial already.

    A write to a hidden file fails with the same words as a read, and would be told twice.
    """
    known = {each.target for each in seen}
    return [each for each in inferred if each.target not in known]


class DenialCounts:
    """Denials with their repeats counted, in bounded memory. Safe from any thread."""

    def __init__(self) -> None:
        self._denials: dict[tuple[str, str, str, bool], Denial] = {}
        self._lock = allocate_lock()

    def add(self, denials: Iterable[Denial]) -> None:
        with self._lock:
            for denial in denials:
                key = (denial.operation, denial.target, denial.rule, denial.blocked)
                if key not in self._denials and len(self._denials) >= MOST_TARGETS:
                    denial = denial._replace(
                        target=OTHERS, suggestion=None, reason="too many to list"
                    )
                    key = (denial.operation, OTHERS, "", denial.blocked)
                earlier = self._denials.get(key)
                count = denial.count + (earlier.count if earlier else 0)
                self._denials[key] = denial._replace(count=count)

    def take(self) -> list[Denial]:
        if not self._denials:  # as it is for nearly every command
            return []
        with self._lock:
            denials, self._denials = self._denials, {}
        return list(denials.values())


class DenialsByCommand:
    """Collects denials for each running command.

    Every command that is running gets each denial, since nobody can tell which one caused it.
    """

    def __init__(self) -> None:
        self._running: set[DenialCounts] = set()
        self._unclaimed = DenialCounts()

    def record(self, denial: Denial) -> None:
        for counts in self._running.copy() or {self._unclaimed}:
            counts.add([denial])

    def open(self) -> DenialCounts:
        """Begin the count for a command. It also gets what happened since the last one ended."""
        counts = DenialCounts()
        self._running.add(counts)
        if earlier := self._unclaimed.take():
            counts.add(earlier)
        return counts

    def close(self, counts: DenialCounts) -> list[Denial]:
        self._running.discard(counts)
        return counts.take()

    def rest(self) -> list[Denial]:
        return self._unclaimed.take()
