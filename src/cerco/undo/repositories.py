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
        self._git_folders: dict[bytes, bytes | None] = {}

    def git_folder_of(self, path: bytes) -> bytes | None:
        """The outermost git folder that holds it or is it, so submodules go with their parent."""
        outer = self._outermost(folder_of(path))
        return path if outer is None and _is_dot_git(path) else outer

    def _outermost(self, folder: bytes) -> bytes | None:
        if folder not in self._git_folders:
            git_folder = None
            for each in reversed([folder, *folders_above(folder)]):
                if each not in self._git_folders:
                    self._git_folders[each] = (
                        each if git_folder is None and self._is_git(each) else git_folder
                    )
                git_folder = self._git_folders[each]
        return self._git_folders[folder]

    def _is_git(self, folder: bytes) -> bool:
        if _is_dot_git(folder) or folder in self._boundary.git_roots:
            return True
        signs = (joined(folder, name) for name in _SIGNS)
        try:
            return all(path in self._edited or self._cursor.look(path) for path in signs)
        except PermissionError:
            return False

    def written_since(self, git_folder: bytes, moment: int) -> Iterator[bytes]:
        """Yields the files outside `objects` that are newer, and whatever cannot be seen."""
        pending = [git_folder]
        while pending:
            path = pending.pop()
            try:
                if (status := self._cursor.look(path)) is None:
                    continue
                if not stat.S_ISDIR(status.st_mode) or len(path) > LONGEST_PATH:
                    if last_edited(status) > moment:
                        yield path
                elif not _is_object_folder(git_folder, path):
                    pending += (joined(path, name) for name in self._cursor.names(path))
            except (PermissionError, FileNotFoundError):
                yield path


def loses_an_object(edit: Edit, git_folder: bytes, removed: Container[bytes]) -> bool:
    """Whether it takes something from an `objects` folder that itself stays."""
    folders = (each for each in folders_above(edit.path) if len(each) > len(git_folder))
    store = next((each for each in folders if _is_object_folder(git_folder, each)), None)
    return edit.after is None and store is not None and store not in removed


def _is_dot_git(path: bytes) -> bool:
    return basename(path) == b".git"


def _is_object_folder(git_folder: bytes, path: bytes) -> bool:
    *above, name = path[len(git_folder) :].lstrip(b"/").split(b"/")
    return name == b"objects" and above[-1:] != [b"modules"] and _NAMED_FREELY.isdisjoint(above)
