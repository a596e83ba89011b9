"""Which edits belong to one git folder, whose files make sense only together."""

import stat
from collections.abc import Container, Iterator, Sequence

from cerco.undo.boundary import Boundary
from cerco.undo.cursor import TreeCursor
from cerco.undo.entries import Edit, basename, folder_of, folders_above, joined
from cerco.undo.reader import LONGEST_PATH, last_edited

_SIGNS = (b"HEAD", b"objects", b"refs")
_NAMED_FREELY = frozenset((b"refs", b"logs"))


class Repositories:
    def __init__(self, edits: Sequence[Edit], boundary: Boundary, cursor: TreeCursor) -> None:
        self._cursor, self._boundary = cursor, boundary
        self._edited = {edit.path for edit in edits if edit.path.endswith(_SIGNS)}
        self._homes: dict[bytes, bytes | None] = {}

    def home_of(self, path: bytes) -> bytes | None:
        """The outermost git folder that holds it or is it, so submodules go with their parent."""
        return path if (home := self._home(folder_of(path))) is None and _is_dot_git(path) else home

    def _home(self, folder: bytes) -> bytes | None:
        if folder not in self._homes:
            home = None
            for each in reversed([folder, *folders_above(folder)]):
                if each not in self._homes:
                    self._homes[each] = each if home is None and self._is_git(each) else home
                home = self._homes[each]
        return self._homes[folder]

    def _is_git(self, folder: bytes) -> bool:
        if _is_dot_git(folder) or folder in self._boundary.git_roots:
            return True
        signs = (joined(folder, name) for name in _SIGNS)
        try:
            return all(path in self._edited or self._cursor.look(path) for path in signs)
        except PermissionError:
            return False

    def written_since(self, home: bytes, moment: int) -> Iterator[bytes]:
        """The files there that may name objects. What cannot be seen counts too."""
        pending = [home]
        while pending:
            path = pending.pop()
            try:
                if (status := self._cursor.look(path)) is None:
                    continue
                if not stat.S_ISDIR(status.st_mode) or len(path) > LONGEST_PATH:
                    if last_edited(status) > moment:
                        yield path
                elif not _is_object_folder(home, path):
                    pending += (joined(path, name) for name in self._cursor.names(path))
            except (PermissionError, FileNotFoundError):
                yield path


def loses_an_object(edit: Edit, home: bytes, removed: Container[bytes]) -> bool:
    """Whether it takes something from an `objects` folder that itself stays."""
    folders = (each for each in folders_above(edit.path) if len(each) > len(home))
    store = next((each for each in folders if _is_object_folder(home, each)), None)
    return edit.after is None and store is not None and store not in removed


def _is_dot_git(path: bytes) -> bool:
    return basename(path) == b".git"


def _is_object_folder(home: bytes, path: bytes) -> bool:
    *above, name = path[len(home) :].lstrip(b"/").split(b"/")
    return name == b"objects" and above[-1:] != [b"modules"] and _NAMED_FREELY.isdisjoint(above)
