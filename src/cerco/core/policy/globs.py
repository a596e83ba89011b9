"""Patterns under `deny`, matched one path component at a time so that a walk can prune."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import lru_cache

from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import IGNORES_CASE, caseless, is_within

ANY_DEPTH = "**"
_MOST_ALTERNATIVES = 256


class Glob(NamedTuple):
    base: str  # the resolved folder in which the pattern starts
    parts: tuple[str, ...]
    source: str
    written: str
    name: str = "files.globs"

    def covers(self, path: str) -> bool:
        """Whether `path`, or a folder above it, matches."""
        if not is_within(path, self.base):
            return False
        states = start(self.parts)
        for name in filter(None, path.split("/")[self.base.rstrip("/").count("/") + 1 :]):
            if () in states or not states:
                break
            states = advance(states, name)
        return () in states


# What is left to match. The empty tuple means that the path so far is a match.
States = frozenset[tuple[str, ...]]


def start(parts: tuple[str, ...]) -> States:
    return _with_skips([parts])


def advance(states: States, name: str) -> States:
    from fnmatch import fnmatchcase

    name = composed(name)
    return _with_skips(
        parts if parts[0] == ANY_DEPTH else parts[1:]
        for parts in states
        if parts and (parts[0] in (ANY_DEPTH, name) or fnmatchcase(name, parts[0]))
    )


@lru_cache(maxsize=256)
def quick_matcher(states: States) -> Callable[[str], object]:
    """A quick test for whether `advance` would make a name a match."""
    import fnmatch
    import re

    last = [parts[0] for parts in states if len(parts) == 1]
    choices = [*map(fnmatch.translate, last), *(re.escape(part) + r"\Z" for part in last)]
    match = re.compile("|".join(choices) or "(?!)").match
    return lambda name: match(composed(name))


def _with_skips(states: Iterable[tuple[str, ...]]) -> States:
    found = set()
    for parts in states:
        found.add(parts)
        while parts and parts[0] == ANY_DEPTH:
            parts = parts[1:]
            found.add(parts)
    return frozenset(found)


def composed(name: str) -> str:
    """The name with its accents in one form, as editors and file systems differ on that."""
    if IGNORES_CASE:
        return caseless(name)
    if name.isascii():
        return name
    import unicodedata

    # Outside a UTF-8 locale, a UTF-8 name is listed as its separate bytes.
    with contextlib.suppress(UnicodeError):
        name = os.fsencode(name).decode()
    return unicodedata.normalize("NFC", name)


def is_pattern(text: str) -> bool:
    return any(char in text for char in "*?[")


def names_contents(pattern: str) -> bool:
    """Whether a pattern that `split` turns into a plain folder was written as a glob."""
    return pattern.rstrip("/.").endswith("*")


def alternatives(pattern: str) -> list[str]:
    """The pattern with each `{a,b}` spelled out. Raises ValueError if there are too many."""
    if "{" not in pattern:
        return [pattern]
    import re

    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if group := re.search(r"\{([^{},]*,[^{}]*)\}", text):
            before, after = text[: group.start()], text[group.end() :]
            pending += [before + choice + after for choice in group[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(pending) > _MOST_ALTERNATIVES:
            raise ValueError(f"it has more than {_MOST_ALTERNATIVES} alternatives; use * instead")
    return done


def split(pattern: str) -> tuple[str, tuple[str, ...]]:
    """The literal folder that a pattern starts in, and the rest.

    Everything in a folder is the folder itself, so `keys/**` needs no walk and has no rest.
    """
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    tail = []
    while parts and not parts[-1].strip("*"):
        tail.append(parts.pop())
    # How far down the matches begin: `keys/*/*` leaves the files directly in `keys` alone.
    depth = tail.count("*") + (bool(tail) and tail[0] != "*")
    if depth > 1:
        parts += ["*"] * depth
    first = next((index for index, part in enumerate(parts) if is_pattern(part)), len(parts))
    if ".." in parts[first:]:
        raise ValueError('".." cannot follow a wildcard')
    base = ("/" if pattern.startswith("/") else "") + "/".join(parts[:first])
    rest: list[str] = []
    for part in parts[first:]:
        if part.startswith(ANY_DEPTH) and part != ANY_DEPTH:
            rest += [ANY_DEPTH, composed(part[1:])]  # "**.pem" is meant to reach any depth
        else:
            rest.append(composed(part))
    return base or ".", tuple(rest)
