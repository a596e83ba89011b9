"""Detects a git command that would replace a held version with its stand-in in the index.

Where commands see the stand-in, the held version is only in the index. `git add --renormalize` or
`git reset HEAD~` would drop it there, and the next commit would revert it without a word.

A checkout of the earlier version writes just the same index, and need not touch the stand-in. Only
the command line tells the two apart.
"""

from collections.abc import Mapping

from cerco.core.git.index_marks import differences
from cerco.core.linux.git_command import git_command_of
from cerco.core.linux.guard.partial_checkout import read_index


def dropped_by(pid: int, git_folder: str, blobs: Mapping[bytes, set[bytes]]) -> bytes | None:
    """The name of an entry whose blob the next index loses, while its file stays as it is."""
    try:
        # `git stash` runs such commands on its way, and then puts the work tree right.
        is_stashing = git_command_of(_parent_of(pid))[0] == "stash"
        if is_stashing or not leaves_work_tree(git_command_of(pid)):
            return None
    except OSError:
        return None
    indexes = read_index(git_folder), read_index(git_folder, "index.lock")
    for name, earlier, later in differences(git_folder, *indexes):
        held = blobs.get(name, ())
        if earlier and earlier.blob in held and not (later and later.blob in held):
            return name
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


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])
