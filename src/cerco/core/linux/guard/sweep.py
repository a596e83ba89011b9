"""Comparing the disk with a baseline. A difference is accepted here, or undone by `repair`."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, unlock
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import is_within, name_of, parent_of, top_down
from cerco.core.linux.guard.baseline import (
    Baseline,
    Expectation,
    expect_as_is,
    is_bytecode_cache,
    read_beneath,
    stamp_of,
)

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class BaselineDifference(NamedTuple):
    path: str
    # "quarantine": move it away. "restore": also put the expected one back. "discard": delete it
    # without a word.
    remedy: Literal["quarantine", "restore", "discard"]
    expected: Expectation


class Sweep:
    """One pass. `watched` then holds each folder to watch, with the names that matter in it."""

    def __init__(self, baseline: Baseline, store: int | None, *, is_final: bool) -> None:
        """Until `is_final`, a missing file may only be on its way somewhere, and is left."""
        self.watched: dict[str, set[str] | None] = {}
        self._baseline, self._store, self._is_final = baseline, store, is_final
        self._disk = Disk()
        self._open_ways: dict[str, str | None] = {}

    def differences(self) -> list[BaselineDifference]:
        expected, judged = self._baseline.expected, set(self._baseline.judged)
        found: list[BaselineDifference] = []
        for path in sorted(expected, key=top_down):
            if path in judged:
                self._obstacle(path)  # the host may replace it, and its mount is then put back
            else:
                found += self._compare(path, expected[path])
        return list({difference.path: difference for difference in found}.values())

    def _obstacle(self, path: str) -> str | None:
        """A link or file where a folder above `path` should be. Also notes what to watch."""
        folder = parent_of(path)
        if path == "/" or not self._baseline.is_writable(folder):
            return None
        if folder not in self._open_ways:
            self._open_ways[folder] = self._obstacle(folder) or self._blocks(folder)
        if self._open_ways[folder] is None and self._disk.entry(folder).kind == "folder":
            names = self.watched.setdefault(folder, set())
            if names is not None:
                names.add(name_of(path))
        return self._open_ways[folder]

    def _blocks(self, folder: str) -> str | None:
        kind = self._disk.entry(folder).kind
        if kind == "folder" and not os.access(folder, os.R_OK | os.X_OK):
            try:
                with open_folder(folder) as fd:
                    unlock(fd)  # it could hide something until a later run opens it again
            except OSError:
                return None
        return folder if kind in ("link", "file", "special") else None

    def _compare(self, path: str, expected: Expectation) -> Iterator[BaselineDifference]:
        if obstacle := self._obstacle(path):
            is_link = self._disk.entry(obstacle).kind == "link"
            if obstacle not in self._baseline.expected and (is_link or expected.kind != "absent"):
                yield BaselineDifference(obstacle, "quarantine", expected._replace(kind="absent"))
            return
        entry = self._disk.entry(path)
        if expected.kind == "mounted":
            if entry.kind == "link":
                yield BaselineDifference(path, "quarantine", expected)
        elif not entry.exists:
            if expected.kind not in ("absent", "special") and self._is_final:
                yield BaselineDifference(path, "restore", expected)
        elif expected.kind == "absent":
            yield BaselineDifference(path, "quarantine", expected)
        elif expected.kind != entry.kind or not self._is_intact(path, expected):
            yield BaselineDifference(path, "restore", expected)
        elif expected.kind == "folder":
            self.watched[path] = None
            for child in (f"{path}/{name}" for name in self._disk.names(path)):
                if child not in self._baseline.expected and child not in self._baseline.lifted:
                    remedy = "discard" if is_bytecode_cache(child, expected) else "quarantine"
                    yield BaselineDifference(child, remedy, Expectation("absent", expected.rule))  # type: ignore[arg-type, unused-ignore]

    def _is_intact(self, path: str, expected: Expectation) -> bool:
        if expected.kind in ("link", "special"):
            return self._disk.entry(path).target == expected.text
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if stat.S_IMODE(status.st_mode) != expected.mode:
            return False
        if expected.kind == "folder":
            return True
        self.watched[path] = None  # a write through another hard link tells only the file itself
        if stamp_of(status) == tuple(expected.stamp):
            return True
        assert self._store is not None
        return read_beneath(path, expected.size) == os.pread(
            self._store, expected.size, expected.offset
        )


def accept(baseline: Baseline, difference: BaselineDifference, store: int | None) -> None:
    """Make what is on the disk now the baseline, for a change that is the person's."""
    if difference.remedy == "discard":
        return
    disk, expected = Disk(), baseline.expected
    affected = {path: like for path, like in expected.items() if is_within(path, difference.path)}
    for path in affected:
        del expected[path]
    # If it is a link now, what it leads to needs the protection too.
    for path, like in ({difference.path: difference.expected} | affected).items():
        real, links = disk.resolve(path)
        is_ancestor = bool(affected) and path not in affected
        for step in links if is_ancestor else (*links, real):
            if baseline.is_writable(step) and step not in (*baseline.writable, *expected):
                expect_as_is(baseline, step, like, disk, store)
