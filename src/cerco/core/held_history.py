"""The earlier records of held versions, so that an undo can bring them back.

Before a record is written or dropped, what it was goes into a file that is named for the time and
the record. So a record, as it was at some moment, is in the first such file after that moment.
"""

import contextlib
import time
from typing import NamedTuple

from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import make_own_folder
from cerco.errors import CercoError

LARGEST_RECORD = 32 << 20
_MOST_FILES = 2000
_MOST_BYTES = 64 << 20


class _Entry(NamedTuple):
    moment: int
    size: int
    name: str  # of the record
    path: str


class HeldHistory:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def note(self, name: str, earlier: bytes, moment: int = 0) -> None:
        """`earlier` is empty if there was no such record. `moment` is now, unless it is given."""
        with contextlib.suppress(OSError, CercoError):  # an undo then leaves the record as it is
            make_own_folder(self._folder, "XDG_STATE_HOME")
            file = f"{moment or time.time_ns()}-{len(earlier)}-{name}"
            replace_file(f"{real_path(self._folder)}/{file}", earlier)
            room = _MOST_BYTES
            for count, entry in enumerate(reversed(self._entries())):
                room -= entry.size
                if room < 0 or count >= _MOST_FILES:
                    fs.unlink(entry.path)

    def note_one_change(self, name: str, earlier: bytes, moment: int) -> None:
        """Count all that has happened to this record since `moment` as one change, made then."""
        for entry in self._entries():
            if entry.name == name and entry.moment >= moment:
                with contextlib.suppress(OSError):
                    fs.unlink(entry.path)
        self.note(name, earlier, moment)

    def changed(self, since: int, until: int) -> set[str]:
        return {entry.name for entry in self._entries() if since < entry.moment <= until}

    def as_at(self, moment: int) -> dict[str, bytes]:
        """Each record that has changed since then, as it was."""
        first = {each.name: each.path for each in reversed(self._entries()) if each.moment > moment}
        found = {}
        for name, path in first.items():
            with contextlib.suppress(OSError):
                found[name] = read_small(path, LARGEST_RECORD)
        return found

    def _entries(self) -> list[_Entry]:
        """The files of the history, oldest first."""
        entries = []
        with contextlib.suppress(FileNotFoundError):
            for file in fs.listdir(self._folder):
                with contextlib.suppress(ValueError):
                    moment, size, name = file.split("-")
                    entries.append(_Entry(int(moment), int(size), name, f"{self._folder}/{file}"))
        return sorted(entries)
