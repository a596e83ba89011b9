"""What can go wrong in recording, applying or undoing changes."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence

from cerco.core.host.text import printable, shell_word
from cerco.core.policy.loader.workspace import is_current_folder
from cerco.errors import ChangesError

VANISHED = "the run may have moved or removed something that is not in the checkpoint"

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_MOST_NAMED = 50
_MOST_LISTED = 5


class BusyError(ChangesError):
    """Another process has held the store's lock for too long."""


class ConflictError(ChangesError):
    """Some paths were edited since the run, so nothing was changed. `paths` names them."""

    def __init__(self, paths: Sequence[str], may_be_left_out: bool = False) -> None:
        super().__init__(paths, may_be_left_out)
        self.paths, self._may_be_left_out = tuple(paths), may_be_left_out

    def __str__(self) -> str:
        names = [printable(path) for path in self.paths[:_MOST_NAMED]]
        if rest := len(self.paths) - len(names):
            names.append(f"and {rest} more")
        reason = "these were edited since"
        if self._may_be_left_out:
            reason = f"{VANISHED}, and these may be its only copy, or were edited since"
        return "\n  ".join([f"nothing was changed, because {reason}:", *names])


class OtherBranchError(ConflictError):
    """The changes include git's index, and another branch has been checked out since."""

    def __init__(self, paths: Sequence[str], git_folder: str, head: str) -> None:
        super().__init__(paths)
        self.args = (paths, git_folder, head)
        self._git_folder, self._head = git_folder, head

    def __str__(self) -> str:
        branch = self._head.removeprefix("refs/heads/")
        option = "--detach " if branch == self._head else "-- " if branch.startswith("-") else ""
        top = self._git_folder.removesuffix("/.git")
        git = "git" if is_current_folder(top) else f"git -C {shell_word(top)}"
        return (
            f"nothing was changed, because the run was on {printable(branch)}, which is no longer "
            "checked out. If you renamed it, rename it back for now. Otherwise switch back first: "
            f"{git} switch {option}{shell_word(branch)}"
        )


def shown(path: bytes) -> str:
    return printable(os.fsdecode(path)) or "."


def listed(names: Sequence[str]) -> str:
    """Puts the first few names on one line, and counts the rest."""
    rest = len(names) - _MOST_LISTED
    few = ", ".join(printable(name[:200]) for name in names[:_MOST_LISTED])
    return f"{few} and {rest:,} more" if rest > 0 else few


def explain(error: OSError) -> str:
    """The system's reason, with the usual fix."""
    where = f": {printable(os.fsdecode(error.filename))}" if _names_a_path(error) else ""
    fix = "Free some space" if error.errno in NO_ROOM else "Put that right"
    return f"({error.strerror or error}{where}). {fix}"


def _names_a_path(error: OSError) -> bool:
    return isinstance(error.filename, str | bytes) and bool(error.filename)
