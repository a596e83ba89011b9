"""File rules on resolved paths, the table in which the deepest one wins, and its answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import IGNORES_CASE, caseless, is_within, parent_of, top_down

# "private": the sandbox has its own, and does not see the host's.
Level = Literal["write", "read", "deny", "private"]

BUILT_IN = "built in"
APPROVED = "an approved request"
# A granted socket is also a file rule, so that it shows in a hidden folder.
SOCKETS = "network.sockets"
# A program that may not run is hidden like a denied file.
DENY_EXEC = "process.deny_exec"
# The name of every rule that the administrator's ceiling imposes. Its source is that file.
CEILING = "ceiling"

_STRICTNESS = {"write": 0, "read": 1, "private": 2, "deny": 3}


class Rule(NamedTuple):
    path: str
    level: Level
    name: str  # the policy key, or the built-in protection, as `explain` and coverage name it
    source: str = BUILT_IN
    written: str = ""
    links: tuple[str, ...] = ()  # the symbolic links through which `written` reaches `path`

    @property
    def is_built_in(self) -> bool:
        """Whether no person running Cerco wrote it, so that a backend may never leave it out."""
        return self.source == BUILT_IN or self.name == CEILING

    @property
    def is_readable(self) -> bool:
        return self.level in ("read", "write")

    @property
    def takes_writes(self) -> bool:
        """Where there are mounts, whether a write succeeds, even if only the sandbox sees it."""
        return self.level in ("write", "private") or self.name == "store"

    def __str__(self) -> str:
        return f'{self.name} "{self.written or self.path}" ({self.source})'


def strictness(rule: Rule) -> int:
    return _STRICTNESS[rule.level]


class _InAnyCase(dict[str, Rule]):
    """Finds a path's rule in any letter case, for Windows and macOS.

    The exact spelling is tried first, since some of their disks do tell cases apart.
    """

    def __init__(self, rules: dict[str, Rule]) -> None:
        super().__init__(rules)
        self._spellings = {caseless(path): path for path in rules}

    def __setitem__(self, path: str, rule: Rule) -> None:
        super().__setitem__(path, rule)
        self._spellings[caseless(path)] = path

    def get(self, path: str, _: object = None, /) -> Rule | None:  # type: ignore[override]
        return super().get(path) or super().get(self._spellings.get(caseless(path), ""))


class RuleTable:
    """Holds at most one rule per path, and always one for "/"."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_path = {rule.path: rule for rule in rules}
        if IGNORES_CASE:
            self._by_path = _InAnyCase(self._by_path)
        self._in_order: list[Rule] | None = None

    def __iter__(self) -> Iterator[Rule]:
        """Each rule comes after those above it."""
        if self._in_order is None:
            self._in_order = [self._by_path[path] for path in sorted(self._by_path, key=top_down)]
        return iter(self._in_order)

    def at(self, path: str) -> Rule | None:
        return self._by_path.get(path)

    def governing(self, path: str) -> Rule:
        """The rule at `path`, or else at the nearest folder above it."""
        while (rule := self._by_path.get(path)) is None:
            path = path[: path.rfind("/")] or "/"
        return rule

    def above(self, path: str) -> Rule:
        """The rule for the folder that holds `path`."""
        return self.governing(parent_of(path))

    def is_writable(self, path: str) -> bool:
        return self.governing(path).level == "write"

    def granted_within(self, folder: str) -> list[Rule]:
        return [
            rule
            for path, rule in self._by_path.items()
            if rule.is_readable and path.startswith(folder) and is_within(path, folder)
        ]

    def put(self, rule: Rule) -> None:
        self._by_path[rule.path] = rule
        self._in_order = None

    def remove(self, path: str) -> None:
        del self._by_path[path]
        self._in_order = None


class Decision(NamedTuple):
    allowed: bool
    rule: str
    source: str
    reason: str
    suggestion: str | None = None  # the smallest change that would allow it
