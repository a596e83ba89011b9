"""Detects a git command that would stage or commit a stand-in, in spite of the marks.

Where commands see the stand-in, the held version is only in the index. `git add --renormalize` or
`git reset HEAD~` would drop it there, and the next commit would revert it without a word.

A checkout of the earlier version writes just the same index, and need not touch the stand-in. Only
the command line tells the two apart.
"""

import os
import sys
from collections.abc import Collection

from cerco.core.git.index_marks import differences, indexes_of
from cerco.core.host.disk import Disk
from cerco.core.judge.git_history import blob_names
from cerco.core.judge.verdict import HELD_CONFLICT, Version
from cerco.core.linux.git_command import git_command_of, parent_of_process
from cerco.core.linux.guard.holding import is_blank
from cerco.core.linux.guard.marks import Marks
from cerco.core.linux.guard.partial_checkout import committed, read_index, snapshot_of

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_INDEX_OF_COMMIT = "next-index-"


def staged_conflict(marks: Marks) -> str | None:
    """A path at which a next index has the stand-in for a conflict."""
    blobs = blob_names(Version("file", HELD_CONFLICT))
    for folder, path in marks.conflicts.items():
        old, new = read_index(folder), read_index(folder, "index.lock")
        if any(new.count(blob) > old.count(blob) for blob in blobs):
            return path
    return None


def committed_stand_in(marks: Marks, shown: Collection[str], pid: int) -> str | None:
    """A path at which `git commit PATH` would change a file to its stand-in. It reads the files
    anew, into an index of its own that is never renamed, so the commit can only be refused."""
    if git_command_of(pid)[0] != "commit":
        return None
    for folder in set(marks.brought.values()):
        unshown = marks.unshown(folder, shown)
        if not unshown:
            continue
        for index in (each for each in Disk().names(folder) if each.startswith(_INDEX_OF_COMMIT)):
            now, new = snapshot_of(folder), read_index(folder, index)
            for name, staged, later in differences(folder, now.index_file, new):
                if name in unshown and later and later.has_status:
                    kept = (staged and staged.blob, committed(folder, now.head, name))
                    if later.blob not in kept:
                        return unshown[name][0].path
    return None


def lost_from_next_index(
    marks: Marks, shown: Collection[str], git_folder: str, pid: int
) -> str | None:
    """A path for which this process's next index drops the held version, or adds its blank."""
    if blank := _added_blank(marks, shown, git_folder, pid):
        return blank
    unshown = marks.unshown(git_folder, shown)
    # `git stash` runs such commands on its way, and then puts the work tree right.
    if not unshown or git_command_of(parent_of_process(pid))[0] == "stash":
        return None
    if not leaves_work_tree(git_command_of(pid)):
        return None
    old, new = read_index(git_folder), read_index(git_folder, "index.lock")
    for name, earlier, later in differences(git_folder, old, new):
        if name in unshown:
            held, version = unshown[name]
            blobs = blob_names(version)
            if earlier and earlier.blob in blobs and not (later and later.blob in blobs):
                return held.path
    return None


def _added_blank(marks: Marks, shown: Collection[str], git_folder: str, pid: int) -> str | None:
    """Git can come between a blank's arrival and its withdrawal."""
    blanks = [each for each in marks.changes.all() if is_blank(each) and each.path not in shown]
    if not blanks or git_command_of(pid)[0] not in ("add", "stage", "update-index"):
        return None
    old, new = read_index(git_folder), read_index(git_folder, "index.lock")
    for held in blanks:
        blobs = blob_names(Version("file", os.fsencode(held.left or "")))
        names = dict(indexes_of(held.path, Disk()))
        if git_folder in names and any(blob in new for blob in blobs):
            for name, earlier, later in differences(git_folder, old, new):
                is_added = later and later.blob in blobs - {earlier and earlier.blob}
                if name == names[git_folder] and is_added:
                    return held.path
    return None


def leaves_work_tree(git_command: list[str]) -> bool:
    """Whether this command changes the index alone."""
    command, *words = git_command
    given = words[: words.index("--")] if "--" in words else words

    def has(long: str, short: str = "-") -> bool:
        """Git also takes the start of a long option, and several short ones in a word."""
        return any(
            long.startswith(each) if each.startswith("--") else short in each[1:]
            for each in given
            if each.startswith("-")
        )

    match command:
        case "reset":
            return not any(map(has, ("--hard", "--merge", "--keep")))
        case "restore":
            return has("--staged", "S") and not has("--worktree", "W")
        case "rm":
            return has("--cached")
        case "read-tree":
            return not has("", "u")
    return command in ("add", "stage", "update-index")
