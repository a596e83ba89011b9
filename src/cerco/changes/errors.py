"""What can go wrong in recording, applying or undoing changes."""

import errno
import os
from collections.abc import Sequence

from cerco.errors import CercoError
from cerco.host.text import printable

_MOST_NAMED = 50
_MOST_LISTED = 5


class ChangesError(CercoError):
    """Changes could not be recorded, applied or undone."""


class ConflictError(ChangesError):
    """Some paths were edited since the run, so nothing was changed. `paths` names them."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(paths)
        self.paths = tuple(paths)

    def __str__(self) -> str:
        names = [printable(path) for path in self.paths[:_MOST_NAMED]]
        if rest := len(self.paths) - len(names):
            names.append(f"and {rest} more")
        return "\n  ".join(["nothing was changed, because these were edited since:", *names])


def shown(path: bytes) -> str:
    return printable(os.fsdecode(path)) or "."


def listed(names: Sequence[str]) -> str:
    """The first few, on one line."""
    rest = len(names) - _MOST_LISTED
    few = ", ".join(printable(name[:200]) for name in names[:_MOST_LISTED])
    return f"{few} and {rest:,} more" if rest > 0 else few


def explain(error: OSError) -> str:
    """The system's reason, with the usual fix."""
    where = f": {printable(os.fsdecode(error.filename))}" if _names_a_path(error) else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space" if is_full else "Put that right"
    return f"({error.strerror or error}{where}). {fix}"


def _names_a_path(error: OSError) -> bool:
    return isinstance(error.filename, str | bytes) and bool(error.filename)
