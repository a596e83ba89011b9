"""Mounts a held version over its stand-in, so that commands see it and the host does not.

`Replacer` knows which paths are covered so, since it takes the calls that would change them. The
person can drop or undo a version from another process, of which no event tells. So the records are
looked at again as each command begins, and now and then while one runs.
"""

from __future__ import annotations

import contextlib
import sys
import time

from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.linux.guard.discovery import MISSING, Stamp
from cerco.core.linux.guard.judged import JudgedFiles
from cerco.core.linux.guard.mounted import MountView
from cerco.core.linux.guard.replacing import Replacer
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.held import Held

_SECONDS_BETWEEN_LOOKS = 0.25


class ShownVersions:
    def __init__(self, judged: JudgedFiles, replacer: Replacer, view: MountView) -> None:
        self._judged, self._replacer, self._view = judged, replacer, view
        self._records_stamp: Stamp = MISSING
        self._next_look = 0.0

    def show(self, held: Held) -> None:
        """Mount one held version. If that fails, commands see the stand-in, which is safe."""
        from cerco.core.linux.guard.holding import is_conflict

        with contextlib.suppress(SandboxError, OSError):
            self._view.cover(held.path, held.kept, is_writable=is_conflict(held))
            if is_conflict(held):  # or it would be made read-only again
                self._judged.baseline.expected.pop(held.path, None)
            self._replacer.shown[held.path] = held.kept
            self._replacer.follow_mounts()

    def show_all(self) -> None:
        """Show what earlier sandboxes held. Call it only while the sandbox is idle."""
        self._records_stamp = self._judged.held_stamp
        for held in self._judged.still_to_show():
            if held.path not in self._replacer.shown:
                self.show(held)

    def show_what_is_back(self) -> None:
        """Show what an undo has brought back. Call it only while the sandbox is idle."""
        if self._records_stamp is None or self._records_stamp != self._judged.held_stamp:
            self.show_all()
            self._replacer.update_marks()

    def uncover_what_is_dropped(self, *, is_urgent: bool) -> None:
        if self._replacer.shown and (is_urgent or time.monotonic() >= self._next_look):
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if self._replacer.uncover_what_is_not_held():
                self._replacer.update_marks()
