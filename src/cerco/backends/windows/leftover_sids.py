"""Records the SIDs that ACLs on a drive may still name, after the journal has dropped them.

A file keeps its entries when it is moved within its drive, where undoing a folder's entry does not
reach it. Each SID is an empty file, so that a launch can add one without reading the others.
"""

import contextlib
import os
import string
from collections.abc import Iterable

from cerco.backends.windows.durable import write_durably
from cerco.backends.windows.entries import OWN_SID, AccessEntry
from cerco.windows_host import winpaths

_SWEPT_TO = "swept"


class LeftoverSids:
    def __init__(self, state_folder: str) -> None:
        self._folder = os.path.join(state_folder, "traces-v1")

    def add(self, entries: Iterable[AccessEntry]) -> None:
        for root, sid in {(winpaths.root_of(each.path), each.sid) for each in entries}:
            if winpaths.is_internal(root) and not winpaths.is_share(root):
                os.makedirs(self._file(root, ""), exist_ok=True)
                self.note_swept_to(root, "")
                with contextlib.suppress(FileExistsError):
                    open(self._file(root, sid), "xb").close()

    def drives(self) -> list[str]:
        roots = (f"/{letter}:" for letter in string.ascii_uppercase)
        return [root for root in roots if os.path.isdir(self._file(root, ""))]

    def sids(self, root: str) -> set[str]:
        return set(filter(OWN_SID.fullmatch, os.listdir(self._file(root, ""))))

    def swept_to(self, root: str) -> str:
        """Returns the path up to which an interrupted sweep had cleared everything, or ""."""
        try:
            with open(self._file(root, _SWEPT_TO), "rb") as file:
                path = file.read().decode("utf-8", "surrogatepass")
        except (FileNotFoundError, ValueError):
            return ""
        return path if winpaths.root_of(path) == root else ""

    def note_swept_to(self, root: str, path: str) -> None:
        if path:
            write_durably(self._file(root, _SWEPT_TO), path.encode("utf-8", "surrogatepass"))
        else:
            self._remove(root, _SWEPT_TO)

    def forget(self, root: str) -> None:
        for name in (*self.sids(root), _SWEPT_TO, f"{_SWEPT_TO}.new"):
            self._remove(root, name)
        with contextlib.suppress(OSError):  # it holds something that is not Cerco's
            os.rmdir(self._file(root, ""))

    def _remove(self, root: str, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(root, name))

    def _file(self, root: str, name: str) -> str:
        return os.path.join(self._folder, root[1].upper(), name)
