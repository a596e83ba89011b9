"""Turning deny globs into rules, with one bounded walk for all of them."""

import os
import time
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, child_of, is_within, top_down
from cerco.core.host.text import printable, quoted
from cerco.core.policy import globs
from cerco.core.policy.globs import Glob, States
from cerco.core.policy.rules import Rule, RuleTable
from cerco.errors import PolicyError

MOST_ENTRIES = 2_000_000
MOST_SECONDS = 30
# A folder with this many entries, all of them matches, is denied whole: each rule costs a mount.
COLLAPSE_FROM = 16

_Live = list[tuple[Glob, States]]  # the globs that may still match in a folder


def expand(patterns: Sequence[Glob], table: RuleTable, disk: Disk) -> list[Rule]:
    """A deny rule for everything that matches now."""
    walk = _Walk(patterns, table, disk)
    for base in sorted({glob.base for glob in patterns}, key=top_down):
        walk.start_at(base)
    return list(walk.matches.values())


def make_read_only(patterns: Sequence[Glob], table: RuleTable, disk: Disk) -> None:
    """Take write away from everything that matches now. Nothing is shown that was not."""
    writable = [rule.path for rule in table if rule.level == "write"]
    for glob in patterns:
        is_literal = any(rule.written == glob.written for rule in table)
        is_above_grant = any(is_within(path, glob.base) for path in writable)
        if not (table.is_writable(glob.base) or is_above_grant or is_literal):
            raise PolicyError(
                f"{glob.source}: files.read has {quoted(glob.written)}, but a glob only takes "
                "write away, and nothing there is writable. To grant reading, name the folder."
            )
    whole = [
        Rule(glob.base, "read", glob.name, glob.source, glob.written)
        for glob in patterns
        if not glob.parts
    ]
    found = expand([glob for glob in patterns if glob.parts], table, disk)
    matches = {r.path: r._replace(level="read", name="files.read") for r in (*found, *whole)}
    for path in writable:
        if above := next((each for each in ancestors(path) if each in matches), None):
            matches[path] = matches[above]._replace(path=path)
    for rule in [each for each in matches.values() if table.is_writable(each.path)]:
        table.put(rule)


class _Walk:
    def __init__(self, patterns: Sequence[Glob], table: RuleTable, disk: Disk) -> None:
        self.matches: dict[str, Rule] = {}
        self._table, self._disk = table, disk
        self._waiting: dict[str, _Live] = {}
        for glob in patterns:
            self._waiting.setdefault(glob.base, []).append((glob, globs.start(glob.parts)))
        grants = [rule.path for rule in table if rule.is_readable]
        self._above_grants = {folder for path in grants for folder in ancestors(path)}
        self._entries_left = MOST_ENTRIES
        self._deadline = time.monotonic() + MOST_SECONDS

    def start_at(self, base: str) -> None:
        pending: list[tuple[str, _Live]] = [(base, [])]
        while pending:
            folder, live = pending.pop()
            live = live + self._waiting.pop(folder, [])
            if live and self._is_worth_entering(folder):
                pending += self._scan(folder, live)

    def _is_worth_entering(self, folder: str) -> bool:
        return self._table.governing(folder).is_readable or folder in self._above_grants

    def _scan(self, folder: str, live: _Live) -> list[tuple[str, _Live]]:
        try:
            with fs.scandir(folder) as listing:
                entries = list(listing)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            # What cannot be searched is hidden whole; an agent could unlock it later.
            if self._table.is_writable(folder) or fs.access(folder, os.X_OK):
                self._deny(folder, live[0][0])
            return []
        except OSError as error:
            raise self._cut_short(live, f"{printable(folder)}: {error.strerror}") from None
        self._entries_left -= len(entries)
        if self._entries_left < 0 or time.monotonic() > self._deadline:
            raise self._cut_short(live, f"over {MOST_ENTRIES:,} entries or {MOST_SECONDS} seconds")

        finishers = [(glob, globs.quick_matcher(states)) for glob, states in live]
        matched, deeper = [], []
        for entry in entries:
            for glob, finishes in finishers:
                if finishes(entry.name):
                    matched.append((entry, glob))
                    break
            else:
                if entry.is_dir(follow_symlinks=False):
                    steps = [(glob, globs.advance(states, entry.name)) for glob, states in live]
                    deeper.append((child_of(folder, entry.name), [s for s in steps if s[1]]))
        collapses = len(matched) == len(entries) >= COLLAPSE_FROM and not (
            folder in self._above_grants or self._table.at(folder)
        )
        if collapses:
            self._deny(folder, matched[0][1])
        for entry, glob in matched:
            if entry.is_symlink() or not collapses:
                self._deny(child_of(folder, entry.name), glob)
        return deeper

    def _deny(self, path: str, glob: Glob) -> None:
        target, links = self._disk.resolve(path)
        if links and (is_within(target, "/dev") or is_within(target, "/proc")):
            return
        self.matches[target] = Rule(target, "deny", "files.globs", glob.source, glob.written, links)

    @staticmethod
    def _cut_short(live: _Live, why: str) -> PolicyError:
        glob = live[0][0]
        return PolicyError(
            f"{glob.source}: the search for {quoted(glob.written)} could not finish ({why}), so "
            "files would be left visible. Start the pattern in a narrower folder."
        )
