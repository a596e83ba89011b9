"""The workspace as it would be with some edits made, or not made, for the judge to look at."""

import os
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator

from cerco.core.host import disk
from cerco.core.host.paths import IGNORES_CASE, caseless, parent_of
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import Version
from cerco.errors import CercoError
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, is_file, is_folder, is_link, order_of
from cerco.undo.objects import Objects

_MISSING = disk.DiskEntry("missing")


class EditsByPath:
    """Finds edits by absolute path, without unpacking a long list."""

    def __init__(self, edits: Edits, workspace: str) -> None:
        self._edits, self._prefix = edits, f"{workspace}/"
        in_any_case = edits if IGNORES_CASE else ()
        self._spellings = {caseless(os.fsdecode(edit.path)): edit.path for edit in in_any_case}

    def get(self, path: str) -> Edit | None:
        inside = self._inside(path)
        return self._edits.at(inside) if inside else None

    def names_in(self, folder: str) -> Iterator[str]:
        if (inside := self._inside(folder)) is None:
            return
        prefix = inside + b"/" if inside else b""
        at = self._first_from(order_of(prefix))
        while at < len(self._edits) and (path := self._edits[at].path).startswith(prefix):
            name = path[len(prefix) :].partition(b"/")[0]
            if name:
                yield os.fsdecode(name)
            at = self._first_from(order_of(prefix + name) + b"\1") if name else at + 1

    def _first_from(self, key: bytes) -> int:
        return bisect_left(self._edits, key, key=lambda edit: order_of(edit.path))

    def _inside(self, path: str) -> bytes | None:
        if not f"{path}/".startswith(self._prefix):
            return None
        relative = path[len(self._prefix) :]
        return (IGNORES_CASE and self._spellings.get(caseless(relative))) or os.fsencode(relative)


Side = Callable[[Edit], Entry | None]


class _EditedDisk(disk.Disk):
    def __init__(self, edits: EditsByPath, side: Side, objects: Objects) -> None:
        super().__init__()
        self._edits, self._side, self._objects = edits, side, objects

    def entry(self, path: str) -> disk.DiskEntry:
        if (edit := self._edits.get(path)) is None:
            return super().entry(path) if self._shows_disk(parent_of(path)) else _MISSING
        if (entry := self._side(edit)) is None:
            return _MISSING
        if is_link(entry):
            return disk.DiskEntry("link", (0, 0), os.fsdecode(self._objects.get(entry.digest)))
        return disk.DiskEntry(
            "folder" if is_folder(entry) else "file" if is_file(entry) else "special"
        )

    def names(self, folder: str) -> list[str]:
        present = super().names(folder) if self._shows_disk(folder) else []
        names = {*present, *self._edits.names_in(folder)}
        return sorted(name for name in names if self.entry(f"{folder}/{name}") != _MISSING)

    def _shows_disk(self, folder: str) -> bool:
        """Whether what the disk has in this folder is still there."""
        edit = self._edits.get(folder)
        return edit is None or (
            is_folder(self._side(edit)) and super().entry(folder).kind == "folder"
        )


class EditedTree(DiskTree):
    def __init__(self, edits: EditsByPath, side: Side, objects: Objects) -> None:
        self._edits, self._side, self._objects = edits, side, objects
        super().__init__(_EditedDisk(edits, side, objects))

    def take(self, path: str, content: bytes) -> None:
        """Give a file other content than its edit has."""
        self._versions[path] = Version("file", content)

    def _read(self, path: str, limit: int) -> Version | None:
        edit = self._edits.get(path)
        entry = edit and self._side(edit)
        if not entry or is_link(entry) or is_folder(entry):
            return super()._read(path, limit)
        if not is_file(entry) or entry.size > limit:
            return Version("other", entry.digest)
        try:
            content = b"".join(self._objects.chunks(entry))
        except (OSError, CercoError):  # it was too large to keep, or is only on the disk
            return Version("other", entry.digest)
        return Version("file", content, stat.S_IMODE(entry.mode))
