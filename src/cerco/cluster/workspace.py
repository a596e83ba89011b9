"""Filling a job's workspace, and finding what the job changed there.

Afterwards its content is the job's choice, so no link is followed and every amount has a limit.
"""

import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Literal

from cerco.cluster.inputs import LONGEST_PATH, MOST_INPUTS
from cerco.cluster.result import FileChange
from cerco.cluster.wire import Input
from cerco.core.host import fs
from cerco.core.host.files import Descriptor, open_folder, write_all
from cerco.undo.cursor import TreeCursor

MOST_CHANGES = 10_000
_MOST_VISITED = 2 * MOST_INPUTS


def fill(workspace: str, files: Sequence[Input]) -> None:
    os.mkdir(workspace, 0o700)
    with open_folder(workspace) as top:
        for each in files:
            path = os.fsdecode(each.name)
            above, name = (path, "") if each.type == "folder" else os.path.split(path)
            with open_folder(above, root=top, create=True) as folder:
                if each.type == "link":
                    os.symlink(each.content, name, dir_fd=folder)
                elif each.type == "file":
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with Descriptor(os.open(name, flags, 0o600, dir_fd=folder)) as fd:
                        write_all(fd, each.content)
                        fs.fchmod(fd, each.mode)


def changes_in(
    workspace: str, files: Sequence[Input], max_files: int
) -> tuple[tuple[FileChange, ...], bool]:
    """Call once no process of the job is left. Also says whether anything was left out."""
    with TreeCursor(workspace, f"{workspace}.loans") as cursor:
        survey = _Survey(cursor, max_files)
        given = {each.name: each for each in files if each.type != "folder"}
        found = itertools.chain(survey.altered(given), survey.added(given))
        changes = list(itertools.islice(found, MOST_CHANGES + 1))
    is_cut = survey.is_cut or len(changes) > MOST_CHANGES
    return tuple(sorted(changes[:MOST_CHANGES], key=lambda each: each.path)), is_cut


class _Survey:
    """Compares a workspace with the job's inputs, and keeps `room` bytes of content at most."""

    def __init__(self, cursor: TreeCursor, room: int) -> None:
        self._cursor, self._room, self.is_cut = cursor, room, False

    def altered(self, given: dict[bytes, Input]) -> Iterator[FileChange]:
        for path, before in given.items():
            status = self._cursor.look(path)
            if status is None or stat.S_ISDIR(status.st_mode):
                kind: Literal["file", "link"] = "link" if before.type == "link" else "file"
                yield FileChange(os.fsdecode(path), "deleted", kind)
            elif not self._is_same(before, status):
                yield self._change(path, "modified", status)

    def added(self, given: dict[bytes, Input]) -> Iterator[FileChange]:
        pending, left = [b""], _MOST_VISITED
        while pending:
            folder = pending.pop()
            with os.scandir(self._cursor.go(folder)) as entries:
                names = sorted(os.fsencode(each.name) for each in itertools.islice(entries, left))
            left -= len(names)
            if not left:
                self.is_cut = True
                pending.clear()
            for path in (os.path.join(folder, name) for name in names):
                if len(path) > LONGEST_PATH or (status := self._cursor.look(path)) is None:
                    self.is_cut = True
                elif stat.S_ISDIR(status.st_mode):
                    pending += [path] if left else []
                elif path not in given:
                    yield self._change(path, "added", status)

    def _is_same(self, before: Input, status: os.stat_result) -> bool:
        if before.type == "link":
            return stat.S_ISLNK(status.st_mode) and self._target(before.name) == before.content
        size = len(before.content)
        is_alike = (status.st_mode, status.st_size) == (stat.S_IFREG | before.mode, size)
        return is_alike and self._content(before.name, size) == before.content

    def _change(
        self, path: bytes, change: Literal["added", "modified"], status: os.stat_result
    ) -> FileChange:
        name, size, mode = os.fsdecode(path), status.st_size, stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            return FileChange(name, change, "link", size, mode, os.fsdecode(self._target(path)))
        if not stat.S_ISREG(status.st_mode):
            return FileChange(name, change, "other", 0, mode)
        if size > self._room:
            self.is_cut = True
            return FileChange(name, change, "file", size, mode)
        self._room -= size
        return FileChange(name, change, "file", size, mode, None, self._content(path, size))

    def _content(self, path: bytes, size: int) -> bytes:
        folder, name = os.path.split(path)
        self._cursor.go(folder)
        with open(self._cursor.open_file(name), "rb") as file:
            return file.read(size)

    def _target(self, path: bytes) -> bytes:
        folder, name = os.path.split(path)
        return os.readlink(name, dir_fd=self._cursor.go(folder))
