"""One changed path, as a person or a program sees it."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from cerco.undo.boundary import Boundary
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, is_link
from cerco.undo.objects import Objects
from cerco.undo.protected import EditOrigin, held_back
from cerco.undo.risks import risk_of
from cerco.undo.runs import RunRecord

Status = Literal["added", "modified", "deleted"]
Kind = Literal["file", "folder", "link", "fifo", "socket", "device"]
_STATUSES: tuple[Status, ...] = ("added", "modified", "deleted")
_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
}
_GIT_DATA = re.compile(
    r"(^|/)\.git(/(modules|worktrees)/[^/]+)?"
    r"(/(objects|refs|logs|branches|info|rr-cache)(/.*)?|/hooks(/[^/]*\.sample)?"
    r"|/([A-Z_]+|index|packed-refs|description|shallow))?\Z"
)


class Change(NamedTuple):
    """One changed path, relative to the workspace."""

    path: str
    status: Status
    kind: Kind  # what it is now, or was until deleted
    warning: str | None  # why the host may later execute it
    protected: bool  # `apply` and `undo` do not make this change


def kind_of(entry: Entry) -> Kind:
    return _KINDS[stat.S_IFMT(entry.mode)]


def describe(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, run: RunRecord
) -> list[Change]:
    return list(describe_each(edits, boundary, objects, run))


def describe_each(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, run: RunRecord
) -> Iterator[Change]:
    next_edits = edits if run.kind == "review" else Edits.of(edits).backward()
    origin = EditOrigin(run.is_original, run.vouched, notes_judged=run.notes_judged)
    protected = held_back(next_edits, boundary, objects, origin)
    del next_edits
    for edit in edits:
        path, before, after, _ = edit
        entry = after or before
        assert entry is not None
        status: Status = "deleted" if after is None else "added" if before is None else "modified"
        risk = risk_of(edit, objects.get(entry.digest) if is_link(after) else b"")
        name = os.fsdecode(path) or "."
        yield Change(name, status, kind_of(entry), risk, path in protected)


def tally(changes: Iterable[Change], words: Sequence[str] = _STATUSES) -> str:
    """For example "2 added, 1 deleted, 9 in .git"."""
    counts = Counter("git" if is_git_data(each) else each.status for each in unimplied(changes))
    named = zip(_STATUSES, words, strict=True)
    parts = [f"{counts[status]:,} {word}" for status, word in named if counts[status]]
    if in_git := counts["git"]:
        parts.append(f"{in_git:,} in .git")
    return ", ".join(parts)


def unimplied(changes: Iterable[Change]) -> Iterator[Change]:
    """Without the `implied_folders`. Each of those comes right before something that it holds."""
    for change, following in pairwise(chain(changes, [None])):
        is_parent = change and following and following.path.rpartition("/")[0] == change.path
        if change and (change.status == "modified" or not is_parent):
            yield change


def implied_folders(changes: Sequence[Change]) -> set[str]:
    """Those that only come or go with what they hold."""
    parents = {each.path.rpartition("/")[0] for each in changes}
    return {each.path for each in changes if each.status != "modified" and each.path in parents}


def is_git_data(change: Change) -> bool:
    """Git's own bookkeeping, which would bury the rest."""
    return bool(_GIT_DATA.search(change.path)) and not change.warning and not change.protected
