"""The changes of a finished command, when they could not be read."""

from typing import NoReturn

from cerco.errors import CercoError
from cerco.undo.handles import Changes, Conflicts, Path


class UnreadableChanges(Changes):
    """Raises the error at each use, so that a `Result` still gives the status and the output."""

    def __init__(self, run: str, error: CercoError) -> None:
        self.run, self.remarks, self._error = run, (), error

    def __repr__(self) -> str:
        return f"<Changes of {self.run}: unreadable>"

    def __len__(self) -> NoReturn:
        raise self._error

    def __iter__(self) -> NoReturn:
        raise self._error

    def patch(self) -> NoReturn:
        raise self._error

    def apply(self, *paths: Path, conflicts: Conflicts = "stop") -> NoReturn:
        raise self._error

    def undo(self, *paths: Path, conflicts: Conflicts = "stop") -> NoReturn:
        raise self._error

    def discard(self, *paths: Path) -> NoReturn:
        raise self._error
