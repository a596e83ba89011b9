"""Finds the other sandboxes that are busy in the same workspace, and reads their baselines.

While one is, what is on the disk may be its agent's work, and must not become a baseline.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable, Iterator

from cerco.core.host.files import Descriptor, write_all
from cerco.core.host.locks import try_lock
from cerco.core.host.paths import ancestors, parent_of
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.baseline import Baseline
from cerco.core.linux.guard.journal import GuardJournal, busy_name, read_journal, using_name

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def busy_neighbours(journal: GuardJournal, repository: str = "") -> Iterator[str]:
    """The run folders of the other busy sandboxes in the workspace, or else in `repository`."""
    runs = parent_of(journal.folder)
    name = using_name(repository) if repository else busy_name(journal.workspace)
    for folder in (f"{runs}/{run}" for run in sorted(os.listdir(runs))):
        if folder == journal.folder:
            continue
        try:
            with Descriptor(os.open(f"{folder}/{name}", os.O_RDONLY)) as fd:
                is_busy = not try_lock(fd, fcntl.LOCK_SH)
        except OSError:
            continue
        if is_busy:
            yield folder


def has_open_neighbour(own: str, workspace: str) -> bool:
    """Whether another sandbox of the workspace, busy or idle, has a living owner."""
    runs = parent_of(own)
    for folder in (f"{runs}/{run}" for run in os.listdir(runs)):
        if folder != own and os.path.exists(f"{folder}/{busy_name(workspace)}"):
            owner = f"{folder}/owner"
            with contextlib.suppress(OSError), Descriptor(os.open(owner, os.O_RDONLY)) as fd:
                if not try_lock(fd, fcntl.LOCK_SH):
                    return True
    return False


def baseline_among_neighbours(take: Callable[[], Baseline], journal: GuardJournal) -> Baseline:
    """What `take` finds, but with a busy neighbour's word for the paths that both guard.

    They are asked before and after, since a command may end or begin while its work is recorded.
    """
    earlier = _baselines_of_neighbours(journal)
    baseline = take()
    for theirs, copies in (earlier | _baselines_of_neighbours(journal)).values():
        _merge(baseline, theirs, copies, journal.store)
    return baseline


def known_to_neighbours(journal: GuardJournal) -> dict[str, Version] | None:
    """The versions of the judged files that a busy neighbour knows, if there is one."""
    known = None
    for folder in busy_neighbours(journal):
        with contextlib.suppress(OSError, ValueError):  # it has just finished
            record = read_journal(folder)
            if record.judged_scope and not record.known_since:
                known = record.known
    return known


def _baselines_of_neighbours(journal: GuardJournal) -> dict[str, tuple[Baseline, bytes]]:
    """By its run folder, each busy neighbour's baseline and its store of copies."""
    found = {}
    for folder in busy_neighbours(journal):
        with contextlib.suppress(OSError, ValueError):  # it has just put everything right
            theirs, copies = read_journal(folder).baseline, b""
            if any(each.kind == "file" for each in theirs.expected.values()):
                with open(f"{folder}/copies", "rb") as file:
                    copies = file.read()
            found[folder] = (theirs, copies)
    return found


def _merge(ours: Baseline, theirs: Baseline, copies: bytes, store: int | None) -> None:
    guarded = {path: each for path, each in theirs.expected.items() if each.kind != "mounted"}
    mine = dict(ours.expected)
    for path, expected in mine.items():
        is_unknown = path not in theirs.expected and path not in theirs.lifted
        is_in_their_folder = not guarded.keys().isdisjoint(ancestors(path))
        if is_unknown and is_in_their_folder and expected.kind != "mounted":
            del ours.expected[path]  # their agent may have made it
    for path, expected in guarded.items():
        own = mine.get(path)
        if own is None and (path in ours.lifted or parent_of(path) not in mine):
            continue
        if own is not None and own.kind == "mounted":
            continue  # it is never restored, so it cannot bring anything back
        content = copies[expected.offset : expected.offset + expected.size]
        if expected.kind in ("file", "folder") and store is None:
            expected = expected._replace(kind="mounted")
        elif expected.kind == "file" and store is not None:
            expected = expected._replace(offset=os.lseek(store, 0, os.SEEK_END))
            write_all(store, content)
        ours.expected[path] = expected
