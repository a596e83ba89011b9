"""Records how each fixed path must look, and sweeps the disk for differences from that.

A difference that is the person's is accepted here. Any other is undone by `repair`.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.files import (
    list_folder,
    open_folder,
    open_regular,
    read_small,
    unlock,
    write_all,
)
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import is_within, name_of, parent_of, top_down
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


MOST_COPIED_FILES = 20_000
MOST_COPIED_BYTES = 256 << 20

Kind = Literal[
    "absent",
    "mounted",  # read-only or hidden by a mount
    "link",
    "file",  # copied
    "folder",  # copied, with an expectation for each entry
    "special",  # a socket or pipe, which cannot be copied
]


class Expectation(NamedTuple):
    """How one fixed path must look."""

    kind: Kind
    rule: str
    level: str = "read"  # or "deny"
    text: str = ""  # a link's target
    mode: int = 0
    offset: int = 0  # of a copied file, in the run's store
    size: int = 0
    stamp: tuple[int, ...] = ()  # inode and change time; while they hold, so does the content


class Baseline(NamedTuple):
    workspace: str
    writable: list[str]  # the roots of write rules
    lifted: list[str]  # granted by their exact path
    judged: list[str]  # the rules for files that may change if the judge lets them
    expected: dict[str, Expectation]

    def is_writable(self, path: str) -> bool:
        return any(is_within(path, root) for root in self.writable)


def take_baseline(
    perimeter: Perimeter, disk: Disk, store: int | None, is_open: Callable[[str], bool]
) -> Baseline:
    """Record how the fixed paths look now.

    Under Landlock there is a `store`, a file to which the paths that commands could write are
    copied. Without one, the paths that exist are mounted.
    """
    rules = perimeter.rules
    writable = [rule.path for rule in rules if rule.level == "write"]
    lifted = [rule.path for rule in rules if rule.name == "files.write"]
    baseline = Baseline(perimeter.workspace, writable, lifted, list(perimeter.judged), {})
    judged = set(perimeter.judged)
    for rule in rules:
        if rule.level not in ("read", "deny") or rules.above(rule.path).level != "write":
            continue
        if store is not None and not is_open(rule.path):
            continue
        is_mounted = store is None and disk.entry(rule.path).kind in ("file", "folder")
        if rule.path in judged and not is_mounted:
            continue
        _expect_as_is(
            baseline, rule.path, Expectation("absent", rule.name, rule.level), disk, store
        )
    for link, name in perimeter.protected_links.items():
        if link not in judged:
            baseline.expected[link] = Expectation("link", name, text=disk.entry(link).target)
    return baseline


def _expect_as_is(
    baseline: Baseline, path: str, like: Expectation, disk: Disk, store: int | None
) -> None:
    """Enter the path's present state in the baseline, with the rule and level of `like`."""
    blank = Expectation("absent", like.rule, like.level)
    entry = disk.entry(path)
    if not entry.exists:
        baseline.expected[path] = blank
    elif entry.kind == "link":
        baseline.expected[path] = blank._replace(kind="link", text=entry.target)
    elif store is None:
        baseline.expected[path] = blank._replace(kind="mounted")
    else:
        for each, expectation in _copy(path, blank, baseline, store):
            baseline.expected[each] = expectation
            if len(baseline.expected) > MOST_COPIED_FILES or expectation.offset > MOST_COPIED_BYTES:
                raise _too_large(path)


def _copy(
    top: str, blank: Expectation, baseline: Baseline, store: int
) -> Iterator[tuple[str, Expectation]]:
    pending = [top]
    while pending:
        path = pending.pop()
        if path in baseline.lifted or _is_bytecode_cache(path, blank):
            continue
        try:
            with open_folder(parent_of(path)) as folder:
                expectation = _copy_one(path, folder, blank, store)
            if expectation.kind == "folder":
                with open_folder(path) as folder:
                    pending += [f"{path}/{name}" for name in list_folder(folder)]
        except FileNotFoundError:
            continue
        except PermissionError:
            raise BackendError(
                f"{printable(path)} must stay as it is, but cannot be read, so the landlock "
                "backend could not restore it. Make it readable."
            ) from None
        yield path, expectation


def _copy_one(path: str, folder: int, blank: Expectation, store: int) -> Expectation:
    name = name_of(path)
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        return blank._replace(kind="folder", mode=mode)
    if stat.S_ISLNK(status.st_mode):
        return blank._replace(kind="link", text=os.readlink(name, dir_fd=folder))
    if not stat.S_ISREG(status.st_mode):
        return blank._replace(kind="special")
    offset = os.lseek(store, 0, os.SEEK_END)
    if offset + status.st_size > MOST_COPIED_BYTES:
        raise _too_large(path)
    with open_regular(name, dir_fd=folder) as fd:
        while chunk := os.read(fd, 1 << 20):
            write_all(store, chunk)
    size = os.lseek(store, 0, os.SEEK_END) - offset
    return blank._replace(
        kind="file", mode=mode, offset=offset, size=size, stamp=inode_and_ctime(status)
    )


def _too_large(path: str) -> BackendError:
    return BackendError(
        f"the landlock backend keeps {printable(path)} read-only by restoring it from a copy, and "
        f"copies at most {MOST_COPIED_FILES:,} files and {MOST_COPIED_BYTES >> 20} MiB. Narrow the "
        "rule, or run `cerco doctor` for how to get the bubblewrap backend."
    )


def inode_and_ctime(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_ino, status.st_ctime_ns)


def _is_bytecode_cache(path: str, expectation: Expectation) -> bool:
    return expectation.rule == "code" and name_of(path) == "__pycache__"


def read_beneath(path: str, limit: int) -> bytes | None:
    """Read a regular file of at most `limit` bytes, through no link. None if that fails."""
    try:
        with open_folder(parent_of(path)) as folder:
            return read_small(name_of(path), limit, dir_fd=folder)
    except OSError:
        return None


class BaselineDifference(NamedTuple):
    path: str
    # "quarantine": move it away. "restore": also put the expected one back. "discard": delete it
    # without a word.
    remedy: Literal["quarantine", "restore", "discard"]
    expected: Expectation


class Sweep:
    """One comparison of the disk with the baseline.

    Afterwards `watched` has each path to watch, with the names that matter in it, or None for all.
    """

    def __init__(self, baseline: Baseline, store: int | None, *, is_final: bool) -> None:
        """Until `is_final`, a missing file may only be on its way somewhere, and is left."""
        self.watched: dict[str, set[str] | None] = {}
        self._baseline, self._store, self._is_final = baseline, store, is_final
        self._disk = Disk()
        self._obstacles: dict[str, str | None] = {}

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
        if folder not in self._obstacles:
            self._obstacles[folder] = self._obstacle(folder) or self._blocks(folder)
        if self._obstacles[folder] is None and self._disk.entry(folder).kind == "folder":
            names = self.watched.setdefault(folder, set())
            if names is not None:
                names.add(name_of(path))
        return self._obstacles[folder]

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
                    is_cache = _is_bytecode_cache(child, expected)
                    absent = Expectation("absent", expected.rule)
                    yield BaselineDifference(child, "discard" if is_cache else "quarantine", absent)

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
        if inode_and_ctime(status) == tuple(expected.stamp):
            return True
        assert self._store is not None
        content = read_beneath(path, expected.size)
        return content == os.pread(self._store, expected.size, expected.offset)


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
                _expect_as_is(baseline, step, like, disk, store)
