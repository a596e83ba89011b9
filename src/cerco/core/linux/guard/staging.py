"""Stopping git from taking a stand-in for the version that it stands in for.

Where commands see the stand-in, the held version is only in the index. `git add --renormalize` or
`git reset HEAD~` would drop it there, and the next commit would revert it without a word.

A checkout of the earlier version writes just the same index, and need not touch the stand-in. Only
the command line tells the two apart. The command could lie about that, but it could also commit
whatever it likes, so no protection rests on it.
"""

import os
from collections.abc import Mapping

from cerco.core.index_marks import differences
from cerco.core.linux.guard.partial import read_index

_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


def dropped_by(pid: int, git_folder: str, blobs: Mapping[bytes, set[bytes]]) -> bytes | None:
    """The name of an entry whose blob the next index loses, while its file stays as it is."""
    try:
        # `git stash` runs such commands on its way, and then puts the work tree right.
        if not leaves_work_tree(_argv_of(pid)) or _words(_argv_of(_parent_of(pid)))[0] == "stash":
            return None
    except OSError:
        return None
    indexes = read_index(git_folder), read_index(git_folder, "index.lock")
    for name, earlier, later in differences(git_folder, *indexes):
        held = blobs.get(name, ())
        if earlier and earlier.blob in held and not (later and later.blob in held):
            return name
    return None


def leaves_work_tree(argv: list[str]) -> bool:
    """Whether this is a git command that changes the index alone."""
    command, *words = _words(argv)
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


def _words(argv: list[str]) -> list[str]:
    """From git's command on. The first is empty if there is none."""
    at = 1 if os.path.basename(argv[0]) == "git" else len(argv)
    while at < len(argv) and argv[at].startswith("-"):
        at += 2 if argv[at] in _OPTIONS_WITH_VALUES else 1
    return argv[at:] or [""]


def _argv_of(pid: int) -> list[str]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])
