"""What the sandbox refused or undid."""

from _thread import allocate_lock
from collections.abc import Iterable
from typing import NamedTuple

# An agent chooses the targets, so there is a limit; the rest are counted in one last entry.
MOST_TARGETS = 1000
_OTHERS = "other targets"


class Denial(NamedTuple):
    kind: str  # "file" or "network"
    operation: str  # "write"; "connect", "resolve" or "request"
    target: str
    rule: str
    blocked: bool  # it has no lasting effect
    count: int  # type: ignore[assignment]  # the report's name for it hides tuple.count
    program: str | None  # when it is known
    suggestion: str | None  # the smallest change that would allow it
    reason: str = ""

    def describe(self, shown_target: str) -> str:
        fix = f" To allow it: {self.suggestion}" if self.suggestion else ""
        if self.kind == "network":
            what = {"connect": "connection to", "resolve": "look-up of"}.get(
                self.operation, "request"
            )
            times = f", {self.count} times" if self.count > 1 else ""
            return f"blocked {what} {shown_target}{times} ({self.rule}: {self.reason}).{fix}"
        if not self.blocked:
            return f"WARNING: {shown_target} is protected, but {self.suggestion}"
        return f"undid a change to {shown_target} (rule: {self.rule}).{fix}"


class Tally:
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
                        target=_OTHERS, suggestion=None, reason="too many to list"
                    )
                    key = (denial.operation, _OTHERS, "", denial.blocked)
                earlier = self._denials.get(key)
                count = denial.count + (earlier.count if earlier else 0)
                self._denials[key] = denial._replace(count=count)

    def take(self) -> list[Denial]:
        with self._lock:
            denials, self._denials = self._denials, {}
        return list(denials.values())


class Ledger:
    """Gives each denial to every command that is running: nobody can tell whose it is."""

    def __init__(self) -> None:
        self._running: set[Tally] = set()
        self._unclaimed = Tally()

    def record(self, denial: Denial) -> None:
        for tally in self._running.copy() or {self._unclaimed}:
            tally.add([denial])

    def open(self) -> Tally:
        """For a command that starts now. It also gets what happened since the last one ended."""
        self._running.add(tally := Tally())
        tally.add(self._unclaimed.take())
        return tally

    def close(self, tally: Tally) -> list[Denial]:
        self._running.discard(tally)
        return tally.take()

    def rest(self) -> list[Denial]:
        return self._unclaimed.take()
