"""Stopping a checkout that could not write every file.

If a file is read-only, as those above a subfolder are, `git checkout` prints an error and succeeds
all the same. The file then looks modified, and the next `commit -a` reverts the branch's change. So
such an index is refused, and git fails before it moves HEAD.
"""

import os
from collections.abc import Callable

from cerco.changes.index_marks import Entry, differences
from cerco.host.files import read_small
from cerco.policy.judge.inventory import pointed_at
from cerco.policy.loader.checkouts import first_line
from cerco.policy.loader.git_objects import Objects
from cerco.policy.loader.git_refs import head_of
from cerco.policy.loader.judging import LARGEST_INDEX

_NO_STATUS = bytes(24)  # how an entry begins if git has not seen its file


def left_behind(top: str, git_folder: str, may_change: Callable[[str], bool]) -> str | None:
    """A file that the next index changes, and that git could not change."""
    try:
        old, new = (
            read_small(f"{git_folder}/{name}", LARGEST_INDEX) for name in ("index", "index.lock")
        )
    except OSError:
        return None
    if _NO_STATUS not in new and (old[:12], len(old)) == (new[:12], len(new)):
        return None  # the usual refresh, which must stay cheap
    for name, earlier, later in differences(old, new):
        path = f"{top}/{os.fsdecode(name)}"
        if may_change(path) or not _is_unwritten(path, earlier, later):
            continue
        if (later and later.blob) != _committed(git_folder, name):  # unstaging needs no write
            return path
    return None


def _is_unwritten(path: str, earlier: Entry | None, later: Entry | None) -> bool:
    if any(each and (each.is_skipped or each.is_submodule) for each in (earlier, later)):
        return False
    if later is None or earlier is None:
        return os.path.lexists(path) == (later is None)
    return earlier.blob != later.blob and not later.has_status


def _committed(git_folder: str, name: bytes) -> bytes | None:
    common = pointed_at(os.fsencode(first_line(f"{git_folder}/commondir"))) or "."
    data = os.path.join(git_folder, common)
    objects, head = Objects(data), head_of(git_folder, data)
    try:
        commit = head and objects.commit(head)
        entry = objects.entry(commit[0], name) if commit else (0, b"unknown")
    except LookupError:
        return b"unknown"
    return entry and entry[1]
