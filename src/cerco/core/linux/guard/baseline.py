"""Records the state in which the guard must keep each fixed path, and which paths are mounted."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.files import list_folder, open_folder, open_regular, read_small, write_all
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError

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
    """With a `store`, existing paths that Landlock leaves open are copied to it. Without one they
    are mounted."""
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
        expect_as_is(baseline, rule.path, Expectation("absent", rule.name, rule.level), disk, store)
    for link, name in perimeter.protected_links.items():
        if link not in judged:
            baseline.expected[link] = Expectation("link", name, text=disk.entry(link).target)
    return baseline


def expect_as_is(
    baseline: Baseline, path: str, like: Expectation, disk: Disk, store: int | None
) -> None:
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
        if path in baseline.lifted or is_bytecode_cache(path, blank):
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
    return blank._replace(kind="file", mode=mode, offset=offset, size=size, stamp=stamp_of(status))


def _too_large(path: str) -> BackendError:
    return BackendError(
        f"the landlock backend keeps {printable(path)} read-only by restoring it from a copy, and "
        f"copies at most {MOST_COPIED_FILES:,} files and {MOST_COPIED_BYTES >> 20} MiB. Narrow the "
        "rule, or run `cerco doctor` for how to get the bubblewrap backend."
    )


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_ino, status.st_ctime_ns)


def is_bytecode_cache(path: str, expectation: Expectation) -> bool:
    return expectation.rule == "code" and name_of(path) == "__pycache__"


def read_beneath(path: str, limit: int) -> bytes | None:
    """None unless it is a readable, regular file of a sane size, reached through no link."""
    try:
        with open_folder(parent_of(path)) as folder:
            return read_small(name_of(path), limit, dir_fd=folder)
    except OSError:
        return None
