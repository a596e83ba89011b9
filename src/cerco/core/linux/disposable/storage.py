"""The host folder that takes all of a disposable sandbox's writes, and its removal.

It lies in the run's folder, so whatever finishes a run that was killed removes it too.
"""

import contextlib
import os
import sys
from collections.abc import Sequence

from cerco.core.denials import Denial
from cerco.core.host import locks
from cerco.core.host.folders import digest
from cerco.core.linux.guard.baseline import Baseline
from cerco.core.linux.guard.journal import GuardJournal, RecoveryProcess
from cerco.core.linux.guard.mounted import MountView
from cerco.core.linux.overlay_calls import OverlayCalls

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


class Storage:
    """It is used in place of the guard, since such a sandbox cannot change a file of the host's."""

    is_busy = True  # it does not follow the commands, and its folders are mounted until the end

    def __init__(
        self, state_folder: str, run: str, layers: Sequence[str], *, has_accounts: bool
    ) -> None:
        self._run_folder = f"{state_folder}/runs/{run}"
        self.written = f"{self._run_folder}/written"  # all that a fork copies
        self._journal = GuardJournal(state_folder, run, self.written, "")
        try:
            self._journal.write(Baseline(self.written, [], [], [], {}))
            self._recovery = RecoveryProcess(state_folder, run)
        except BaseException:
            self._journal.discard()
            raise
        self.alive_fd = self._journal.alive
        self.replacer = OverlayCalls(layers, has_accounts=has_accounts)
        self.view: MountView | None = None
        self._image: int | None = None
        self._is_finished = False

    def hold_image(self, root: str) -> None:
        """The store removes no image whose root is locked."""
        self._image = os.open(root, os.O_RDONLY)
        locks.flock(self._image, locks.LOCK_SH)

    def upper(self, path: str) -> str:
        """The upper folder of the layer at `path`."""
        return f"{self.written}/{digest(path)}"

    def make_folders(self, path: str) -> tuple[str, str]:
        """The layer's work folder and upper folder."""
        work = f"{self._run_folder}/work-{digest(path)}"
        os.mkdir(work, 0o700)
        with contextlib.suppress(FileExistsError):  # a fork has its origin's
            os.mkdir(self.upper(path))
            os.chmod(self.upper(path), 0o755)  # whatever the caller's umask
        return work, self.upper(path)

    def start(self, _controls: object, view: MountView | None, _on_held: object) -> None:
        assert view is not None
        self.view = view
        self.replacer.use_root(view.root)

    def remove_at_end(self, cgroups: Sequence[str]) -> None:
        self._journal.note_cgroups(cgroups)

    def follow_calls(self, _calls: object, _init: int | None) -> None:
        return

    def command_begins(self) -> None:
        return None

    def command_ends(self, _ticket: int | None, *, others_remain: bool) -> Sequence[Denial]:
        return ()

    def settle(self) -> None:
        return

    def stop_watching(self) -> None:
        return

    def finish(self) -> Sequence[Denial]:
        """Call once every process has ended."""
        with self.replacer.lock:  # a fork or a patch may be reading
            if not self._is_finished:
                self._is_finished = True
                if self.view:
                    self.view.close()
                if self._image is not None:
                    os.close(self._image)
                self._journal.discard()
                self._recovery.dismiss()
        return ()
