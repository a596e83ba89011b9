"""Detects a `git checkout` that could not write every file, so that it can be stopped.

If a file is read-only, as those above a subfolder are, `git checkout` prints an error and succeeds
all the same. The file then looks modified, and the next `commit -a` reverts the branch's change. So
such an index is refused, and git fails before it moves HEAD. The same goes for a read-only file
that Landlock lets git write, and that the guard puts back. `checkout_rollback` then restores the
others.

`git stash` saves first and resets afterwards, so it is stopped while it is still saving.
"""

import os
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from cerco.core.git.checkouts import data_of
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.git.index_marks import IndexEntry, differences
from cerco.core.git.objects import GitObjects
from cerco.core.git.refs import head_of
from cerco.core.host.files import read_small
from cerco.core.host.paths import ancestors
from cerco.core.linux.git_command import git_command_of, parent_of_process

UNKNOWN = b"unknown"  # for the blob of a commit that cannot be read
_NO_STATUS = bytes(24)  # how an entry begins if git has not seen its file


class CheckoutState(NamedTuple):
    """What a repository had checked out."""

    index_file: bytes
    head: bytes | None


def snapshot_of(git_folder: str) -> CheckoutState:
    return CheckoutState(read_index(git_folder), head_of(git_folder, data_of(git_folder)))


def read_index(git_folder: str, name: str = "index") -> bytes:
    try:
        return read_small(f"{git_folder}/{name}", LARGEST_INDEX)
    except OSError:
        return b""


def unwritten_files(
    top: str,
    git_folder: str,
    before: CheckoutState,
    new: bytes,
    may_change: Callable[[str], bool],
    undone: Collection[str] = (),
) -> Iterator[str]:
    """The files that a new index changes, and that git could not change.

    `undone` has the files and folders that git could change, and that have been put back since.
    """
    old = before.index_file
    is_alike = _NO_STATUS not in new and (old[:12], len(old)) == (new[:12], len(new))
    if not old or not new or (is_alike and not undone and not _may_be_split(git_folder)):
        return  # the usual refresh must stay cheap
    for name, earlier, later in differences(git_folder, old, new):
        path, blob = f"{top}/{os.fsdecode(name)}", later and later.blob
        if may_change(path) or blob == (earlier and earlier.blob):
            continue
        is_undone = any(each in undone for each in (path, *ancestors(path)))
        is_behind = is_undone or _is_unwritten(path, earlier, later)
        if is_behind and blob != committed(git_folder, before.head, name):  # or it is unstaged
            yield path


def to_be_stashed(top: str, git_folder: str, index: str, pid: int) -> Iterator[str]:
    """The files that `git stash` has read into an index of its own, and is going to reset."""
    if ["stash", "create"] in (git_command_of(pid)[:2], git_command_of(parent_of_process(pid))[:2]):
        return
    own = read_index(git_folder)
    changes = list(differences(git_folder, own, read_index(git_folder, index)))
    # The untracked files get an index to themselves, which lacks all that is tracked.
    has_tracked = sum(later is None for _, _, later in changes) < int.from_bytes(own[8:12])
    for name, earlier, later in changes:
        path = f"{top}/{os.fsdecode(name)}"
        if later is None:
            if has_tracked and earlier and not earlier.is_skipped and not os.path.lexists(path):
                yield path
        elif not later.is_submodule and (earlier is None or earlier.blob != later.blob):
            yield path


def _may_be_split(git_folder: str) -> bool:
    return any(name.startswith("sharedindex.") for name in os.listdir(git_folder))


def _is_unwritten(path: str, earlier: IndexEntry | None, later: IndexEntry | None) -> bool:
    if any(each and (each.is_skipped or each.is_submodule) for each in (earlier, later)):
        return False
    if later is None or earlier is None:
        return os.path.lexists(path) == (later is None)
    return not later.has_status


def committed(git_folder: str, head: bytes | None, name: bytes) -> bytes | None:
    objects = GitObjects(data_of(git_folder))
    try:
        commit = head and objects.commit(head)
        entry = objects.entry(commit[0], name) if commit else (0, UNKNOWN)
    except LookupError:
        return UNKNOWN
    return entry and entry[1]
