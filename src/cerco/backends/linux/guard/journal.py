"""One run's baseline on disk, so that the next start can finish its guard's job after a crash.

A run's folder holds `journal.json`; `copies`, for the landlock backend; `owner`, locked by the
host process; `alive`, locked until the sandbox's last process has ended; `busy-WORKSPACE`,
locked while anything runs in it; and `cgroups`, which lists those made for it.
"""

import contextlib
import fcntl
import json
import os
import sys
import time
from collections.abc import Sequence

from cerco.activity.denials import Denial
from cerco.backends.linux.guard.baseline import Baseline, Expectation
from cerco.backends.linux.guard.enforce import put_right
from cerco.backends.linux.guard.sweep import Difference
from cerco.host.files import Descriptor, open_folder, read_small, remove_tree, replace_file
from cerco.host.folders import digest, make_own_folder
from cerco.host.paths import ancestors

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


JOURNAL_VERSION = 1
_JOURNAL = "journal.json"
_CGROUPS = "cgroups"
_ABANDONED_SECONDS = 600
_DYING_SECONDS = 5
_CLOCK_TICK_NS = 10_000_000  # file times lag the clock by up to this
_BEAT_SLACK_NS = 3_000_000_000


class _NewerError(ValueError):
    """A later release wrote it, and will deal with it."""


class Journal:
    def __init__(self, state_folder: str, run: str, workspace: str, scratch: str) -> None:
        """With a `scratch` folder, which this makes, the run also keeps copies."""
        self.quarantine = f"{state_folder}/quarantine/{run}"
        self.folder, self.workspace, self._scratch = (
            f"{state_folder}/runs/{run}",
            workspace,
            scratch,
        )
        make_own_folder(self.folder, "XDG_STATE_HOME")
        self._busy = self._create(busy_name(workspace))
        self._owner, self.alive = self._create("owner"), self._create("alive")
        self.store = self._create("copies") if scratch else None
        for fd in (self._owner, self.alive):
            fcntl.flock(fd, fcntl.LOCK_EX)
        if scratch:
            os.mkdir(scratch, 0o700)

    def _create(self, name: str) -> int:
        return os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, baseline: Baseline) -> None:
        record = {"version": JOURNAL_VERSION, "scratch": self._scratch, **baseline._asdict()}
        with open_folder(self.folder) as folder:
            replace_file(_JOURNAL, json.dumps(record).encode(), dir_fd=folder)

    def note_cgroups(self, folders: Sequence[str]) -> None:
        with open_folder(self.folder) as folder:
            replace_file(_CGROUPS, os.fsencode("\0".join(folders)), dir_fd=folder)

    def set_busy(self, is_busy: bool) -> None:
        fcntl.flock(self._busy, fcntl.LOCK_EX if is_busy else fcntl.LOCK_UN)

    def beat(self) -> None:
        """If the init dies too, as in a reboot, this is all that tells when."""
        os.utime(self._owner)

    def discard(self) -> None:
        _remove(self.folder, self._scratch)
        for fd in (self._owner, self.alive, self._busy, self.store):
            if fd is not None:
                os.close(fd)


def busy_name(workspace: str) -> str:
    return f"busy-{digest(workspace)}"


def read_journal(folder: str) -> tuple[Baseline, str]:
    """The baseline and the scratch folder. Raises ValueError if it cannot be understood."""
    try:
        record = json.loads(read_small(f"{folder}/{_JOURNAL}", 1 << 28))
        if record["version"] > JOURNAL_VERSION:
            raise _NewerError
        expected = {path: Expectation(*fields) for path, fields in record["expected"].items()}
        baseline = Baseline(**{name: record[name] for name in Baseline._fields})
        return baseline._replace(expected=expected), record["scratch"]
    except (KeyError, TypeError) as error:
        raise ValueError from error


def _remove(folder: str, scratch: str) -> None:
    with contextlib.suppress(OSError):
        listed = os.fsdecode(read_small(f"{folder}/{_CGROUPS}", 1 << 16))
        from cerco.backends.linux import cgroups

        cgroups.remove(listed.split("\0"))
    for path in filter(None, (scratch, folder)):
        try:
            remove_tree(path)
        except OSError:
            continue  # it holds no decision any more; a later start tries again


def recover(state_folder: str, names: list[str]) -> list[Denial]:
    """Finish for each of these runs whose host process died."""
    runs, denials = f"{state_folder}/runs", []
    for run in names:
        try:
            denials += _recover_run(f"{runs}/{run}", f"{state_folder}/quarantine/{run}")
        except FileNotFoundError:
            _remove_if_abandoned(f"{runs}/{run}")
        except NotADirectoryError:
            continue
    return denials


def _recover_run(folder: str, quarantine: str) -> list[Denial]:
    with Descriptor(os.open(f"{folder}/owner", os.O_RDONLY)) as owner:
        os.stat(f"{folder}/{_JOURNAL}")  # once it exists, so do the locks
        if not try_lock(owner, fcntl.LOCK_SH):
            return []
        with Descriptor(os.open(f"{folder}/alive", os.O_RDONLY)) as alive:
            # Other starts wait here too, so that none of them reads what is being put right.
            deadline = time.monotonic() + _DYING_SECONDS
            while not try_lock(alive, fcntl.LOCK_EX) and time.monotonic() < deadline:
                time.sleep(0.005)
            status = os.fstat(alive)
            last_beat = os.fstat(owner).st_mtime_ns + _BEAT_SLACK_NS
            try:
                baseline, scratch = read_journal(folder)
            except _NewerError:
                return []
            except ValueError:
                _remove(folder, "")  # cut short by a power failure
                return []
            copies = f"{folder}/copies" if scratch else os.devnull
            with Descriptor(os.open(copies, os.O_RDONLY)) as store:
                ended = status.st_mtime_ns if status.st_size else last_beat
                denials = _finish(baseline, store, quarantine, ended)
            _remove(folder, scratch)
            return denials


def _finish(baseline: Baseline, store: int, quarantine: str, ended: int) -> list[Denial]:
    def is_hosts(difference: Difference) -> bool:
        """What changed after the sandbox's last process had ended is a person's work."""
        path = difference.path
        if not os.path.lexists(path):
            # A removal has only its folder's time, which is too little to lose a policy on.
            if difference.expected.rule.startswith(("policy", "files.")):
                return False
            path = next(filter(os.path.lexists, ancestors(path)))
        return ended < os.lstat(path).st_ctime_ns < began

    began = time.time_ns() - _CLOCK_TICK_NS
    if not os.path.isdir(baseline.workspace):
        return []
    return put_right(baseline, store, quarantine, is_final=True, is_hosts=is_hosts)[0]


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_if_abandoned(folder: str) -> None:
    """Without a journal, the run is either starting now or never started."""
    try:
        if time.time() - os.stat(folder).st_mtime > _ABANDONED_SECONDS:
            _remove(folder, "")
    except OSError:
        return
