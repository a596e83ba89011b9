"""What the policy said about a workspace's paths, kept with a run for the commands that follow."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.light_typing import Any
from cerco.core.host.paths import IGNORES_CASE, caseless, is_within
from cerco.core.host.text import native, quoted
from cerco.core.policy import globs
from cerco.core.policy.globs import Glob, States
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import PolicyError
from cerco.undo.entries import folder_of, folders_above

# What a rule means for changes. A protected path is "vacant" if nothing was there at the start.
WRITABLE, LIFTED, FROZEN, VACANT, HIDDEN = "writable", "lifted", "frozen", "vacant", "hidden"


def describe_boundary(perimeter: Perimeter, exclude: Sequence[str]) -> dict[str, Any]:
    """Returns what `Boundary` reads, as JSON data. Paths in the workspace are relative to it."""
    workspace, rules = perimeter.workspace, perimeter.rules

    def relative(path: str) -> str:
        return _portable(path[len(workspace) + 1 :])

    levels = {"": WRITABLE if rules.is_writable(workspace) else FROZEN}
    for rule in rules:
        if rule.path == workspace or not is_within(rule.path, workspace):
            continue
        if rule.level == "write":
            level = LIFTED if rule.name == "files.write" else WRITABLE
        elif rule.level == "read":
            level = FROZEN if fs.path.lexists(rule.path) else VACANT
        else:
            level = HIDDEN
        levels[relative(rule.path)] = level
    for link in perimeter.protected_links:
        if is_within(link, workspace):
            levels.setdefault(relative(link), FROZEN)
    return {
        "levels": levels,
        "git_roots": [relative(each) for each in perimeter.git_roots if is_within(each, workspace)],
        "judged": [relative(each) for each in perimeter.judged if is_within(each, workspace)],
        "shell_files": list(map(_portable, perimeter.shell_files)),
        "exclude": [list(parts) for pattern in exclude for parts in _parts(pattern, workspace)],
        "secret": [[glob.base, *glob.parts] for glob in perimeter.globs],
        "writable": [rule.path for rule in rules if rule.level == "write"],
    }


def scope_of(data: dict[str, Any], *, has_budget: bool) -> object:
    """All that decides what a scan records, apart from the workspace itself."""
    levels = data["levels"]
    hidden = sorted(path for path, level in levels.items() if level == HIDDEN)
    granted = sorted(path for path, level in levels.items() if level in (WRITABLE, LIFTED))
    return [hidden, granted if hidden else [], data["exclude"], has_budget]


def _portable(path: str) -> str:
    """Spells a path so that the stored text is the same in any locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


def _raw(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def _parts(pattern: str, workspace: str) -> list[tuple[str, ...]]:
    found = []
    try:
        for choice in globs.alternatives(pattern.removeprefix(f"{workspace}/")):
            base, rest = globs.split(native(choice))
            parts = (*(globs.composed(part) for part in base.split("/") if part != "."), *rest)
            if choice.startswith(("/", "~/")) or ".." in parts or not parts:
                raise ValueError("it must name something inside the workspace")
            found.append(parts)
    except ValueError as error:
        raise PolicyError(f"changes.exclude {quoted(pattern)}: {error}.") from None
    return found


class Boundary:
    def __init__(self, workspace: str, data: dict[str, Any]) -> None:
        self.workspace, self._data = workspace, data
        self.levels = {_raw(path): str(level) for path, level in data["levels"].items()}
        self.git_roots = [_raw(path) for path in data["git_roots"]]
        # An older run has no such list. Only new git data could change in it.
        vacant = (path for path, level in self.levels.items() if level == VACANT)
        in_git = (p for p in vacant if any(p.startswith(root + b"/") for root in self.git_roots))
        self.judged = set(map(_raw, data["judged"]) if "judged" in data else in_git)
        self.shell_files = set(map(_raw, data.get("shell_files", ())))
        self.writable: list[str] = [workspace, *data["writable"]]
        self._secret = [Glob(base, tuple(parts), "", "") for base, *parts in data["secret"]]
        self._excluded = [Glob("/", tuple(parts), "", "") for parts in data["exclude"]]
        self.excluding: States = frozenset().union(*(globs.start(g.parts) for g in self._excluded))
        self._longest = max(map(len, self.levels))
        folded = ((caseless(os.fsdecode(path)), level) for path, level in self.levels.items())
        self._in_any_case = dict(folded) if IGNORES_CASE else {}
        # A hidden folder is entered all the same if something in it is granted.
        self._on_the_way = {
            folder
            for path, level in self.levels.items()
            if level in (WRITABLE, LIFTED)
            for folder in folders_above(path)
        }
        hidden = (path for path, level in self.levels.items() if level == HIDDEN)
        self._hiding = {*map(folder_of, hidden), *self._on_the_way}

    def level(self, path: bytes) -> str:
        if len(path) > self._longest:
            path = folder_of(path[: self._longest + 1])
        while path not in self.levels:
            if IGNORES_CASE and (level := self._in_any_case.get(caseless(os.fsdecode(path)))):
                return level
            path = folder_of(path)
        return self.levels[path]

    def scope(self, *, has_budget: bool) -> object:
        return scope_of(self._data, has_budget=has_budget)

    def is_judged(self, path: bytes) -> bool:
        """Whether the rule for a protected path leaves it to the judge."""
        return next(p for p in (path, *folders_above(path)) if p in self.levels) in self.judged

    def is_hidden(self, path: bytes) -> bool:
        return self.level(path) == HIDDEN and path not in self._on_the_way

    def is_left_out(self, path: bytes) -> bool:
        name = "/" + os.fsdecode(path)
        return self.is_hidden(path) or any(glob.covers(name) for glob in self._excluded)

    def is_secret(self, path: bytes) -> bool:
        """Whether a deny pattern covers it, although it did not exist when the run began."""
        return any(glob.covers(f"{self.workspace}/{os.fsdecode(path)}") for glob in self._secret)

    def inside(self, states: States, name: bytes) -> States:
        """Returns what remains of the exclusions within the folder `name`."""
        return globs.advance(states, os.fsdecode(name))

    def skipped(self, folder: bytes, states: States, names: list[bytes]) -> tuple[bytes, ...]:
        """Those of a folder's names that are hidden or excluded."""
        if not states and folder not in self._hiding:
            return ()
        found: set[bytes] = set()
        if folder in self._hiding:
            prefix = folder + b"/" if folder else b""
            found.update(name for name in names if self.is_hidden(prefix + name))
        if states and names:
            matches = globs.quick_matcher(states)
            texts = os.fsdecode(b"/".join(names)).split("/")
            found.update(name for name, text in zip(names, texts, strict=True) if matches(text))
        return tuple(sorted(found))
