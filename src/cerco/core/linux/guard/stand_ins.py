"""Removes a stand-in from the disk for as long as git must not see it, and then puts it back.

- A blank stands in for a file that is new. Without an entry in the index it can have no mark, and
  `git add -A` would stage it. So it is then there only while a mount needs something to cover.
- `git am` keeps the index in memory from one patch to the next, so it never sees a mark, and finds
  that a stand-in "does not match index". A file that is missing, it checks out again. So a stand-in
  makes way for a patch that changes its file. So does a held version that is shown over it, since
  the move to the quarantine has changed that file's `stat` data too.

The host runs nothing from a missing file, so neither needs more than the command line for proof.
"""

import contextlib
import math
import os
import stat
import sys
import time
from collections.abc import Mapping

from cerco.core.held import Held, HeldChanges, install, remove_stand_in, version_of
from cerco.core.host.files import read_small
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import Version
from cerco.core.linux.git_command import git_command_of

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_LARGEST_PATCH = 16 << 20
_ENCODINGS = (b"base64", b"quoted-printable")


class StandIns:
    def __init__(self, changes: HeldChanges) -> None:
        self._changes = changes
        self.patcher: int | None = None  # the `git am` for which some have made way
        self._made_way: dict[str, Held] = {}
        self._last: dict[str, tuple[Version, float]] = {}  # each with the time of its return
        self._may_be_away = True  # a guard that was killed may have left one so

    def withdraw_blank(self, held: Held) -> None:
        if remove_stand_in(held):
            self._changes.add(held._replace(left=None))

    def make_way(self, pid: int, git_folder: str, by_name: Mapping[bytes, Held]) -> None:
        """Call as this process puts an index in place, with the stand-ins that it would see."""
        for held in next_to_be_patched(pid, git_folder, by_name):
            stand_in = DiskTree().version(held.path)
            if stand_in and stand_in.kind != "other" and os.fsdecode(stand_in.content) == held.left:
                kind = stat.S_IFLNK if stand_in.kind == "link" else stat.S_IFREG
                self._changes.add(held._replace(away_mode=kind | stand_in.mode))
                self.patcher = pid
                self._may_be_away = True
                self._made_way[held.path] = held
                self._last[held.path] = (stand_in, math.inf)
                remove_stand_in(held)

    def is_being_patched(self, path: str, version: Version) -> bool:
        """Whether `git am` has checked the held version out again, and is about to replace it."""
        held = self._made_way.get(path)
        return held is not None and self._is_patching and version_of(held) == version

    def put_back(self) -> bool:
        """Put back the stand-ins that made way, once git is done. Returns whether any had."""
        if not self._may_be_away or self._is_patching:
            return False
        had_any = bool(self._made_way)
        self.patcher = None
        self._may_be_away = False
        self._made_way = {}
        now = time.monotonic()
        self._last = {path: (each, min(at, now)) for path, (each, at) in self._last.items()}
        for held in self._changes.all():
            if stand_in := held.stand_in_that_is_away:
                had_any = True
                self._last[held.path] = (stand_in, now)
                self._return(held, stand_in)
        return had_any

    def last_at(self, path: str, seconds: float) -> Version | None:
        """The stand-in that has made way there, until so long after its return."""
        version, since = self._last.get(path, (None, 0.0))
        return version if time.monotonic() - since < seconds else None

    @property
    def _is_patching(self) -> bool:
        return self.patcher is not None and git_command_of(self.patcher)[0] == "am"

    def _return(self, held: Held, stand_in: Version) -> None:
        if not os.path.lexists(held.path):
            with contextlib.suppress(OSError):  # git then shows the file as removed
                install(held.path, stand_in)
        self._changes.add(held._replace(away_mode=0))


def next_to_be_patched(pid: int, git_folder: str, by_name: Mapping[bytes, Held]) -> list[Held]:
    """Those of the held files that this process is about to patch, if it is `git am`."""
    if not by_name or git_command_of(pid)[0] != "am":
        return []
    patch = _next_patch(git_folder)
    # An included config may hold a sandbox's inert settings, which must be judged anew.
    return [
        held
        for name, held in by_name.items()
        if held.role != "include" and _may_change(patch, name)
    ]


def _next_patch(git_folder: str) -> bytes:
    """The patch that `git am` will apply next. It is empty if there is none."""
    try:
        applied = int(read_small(f"{git_folder}/rebase-apply/next", 32))
        return read_small(f"{git_folder}/rebase-apply/{applied + 1:04}", _LARGEST_PATCH)
    except (FileNotFoundError, ValueError):
        return b""
    except OSError:
        return _ENCODINGS[0]  # it may change any file


def _may_change(patch: bytes, name: bytes) -> bool:
    """A mail may be encoded, git quotes unusual names, and `--directory` adds folders."""
    is_hidden = not name.isascii() or any(each in patch.lower() for each in _ENCODINGS)
    return bool(patch) and (is_hidden or name.rpartition(b"/")[2] in patch)
