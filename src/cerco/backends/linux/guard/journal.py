"""One run's baseline on disk, so that the next start can finish its guard's job after a crash.

A run's folder holds `journal.json`; `copies`, for the landlock backend; `owner`, locked by the
host process; and `alive`, locked until the sandbox's last process has ended.
"""

import fcntl
import json
import os
import time
from typing import Any

from cerco.activity.denials import Denial
from cerco.backends.linux.guard.baseline import Baseline, Expectation
from cerco.backends.linux.guard.enforce import put_right
from cerco.backends.linux.guard.sweep import Difference
from cerco.host.files import Descriptor, open_folder, read_small, remove_tree, replace_file
from cerco.host.folders import make_own_folder

JOURNAL_VERSION = 1
_JOURNAL = "journal.json"
_ABANDONED_SECONDS = 600
_DYING_SECONDS = 5


class Journal:
    def __init__(self, state_folder: str, run: str, scratch: str) -> None:
        """With a `scratch` folder, which this makes, the run also keeps copies."""
        self.quarantine = f"{state_folder}/quarantine/{run}"
        self._folder, self._scratch = f"{state_folder}/runs/{run}", scratch
        make_own_folder(self._folder, "XDG_STATE_HOME")
        self._owner, self.alive = self._create("owner"), self._create("alive")
        self.store = self._create("copies") if scratch else None
        for fd in (self._owner, self.alive):
            fcntl.flock(fd, fcntl.LOCK_EX)
        if scratch:
            os.mkdir(scratch, 0o700)

    def _create(self, name: str) -> int:
        return os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, baseline: Baseline) -> None:
        record = {"version": JOURNAL_VERSION, "scratch": self._scratch, **baseline._asdict()}
        with open_folder(self._folder) as folder:
            replace_file(_JOURNAL, json.dumps(record).encode(), dir_fd=folder)

    def discard(self) -> None:
        _remove(self._folder, self._scratch)
        for fd in (self._owner, self.alive, self.store):
            if fd is not None:
                os.close(fd)


def _remove(folder: str, scratch: str) -> None:
    for path in filter(None, (scratch, folder)):
        try:
            remove_tree(path)
        except OSError:
            continue  # it holds no decision any more; a later start tries again


def recover(state_folder: str) -> list[Denial]:
    """Finish for every run whose host process died. It must precede the reading of a policy."""
    runs = f"{state_folder}/runs"
    try:
        names = os.listdir(runs)
    except OSError:
        return []
    denials = []
    for run in names:
        try:
            denials += _recover_run(f"{runs}/{run}", f"{state_folder}/quarantine/{run}")
        except FileNotFoundError:
            _remove_if_abandoned(f"{runs}/{run}")
        except OSError:
            continue
    return denials


def _recover_run(folder: str, quarantine: str) -> list[Denial]:
    with Descriptor(os.open(f"{folder}/owner", os.O_RDONLY)) as owner:
        os.stat(f"{folder}/{_JOURNAL}")  # once it exists, so do the locks
        if not _try_lock(owner, fcntl.LOCK_SH):
            return []
        with Descriptor(os.open(f"{folder}/alive", os.O_RDONLY)) as alive:
            # Other starts wait here too, so that none of them reads what is being put right.
            deadline = time.monotonic() + _DYING_SECONDS
            while not _try_lock(alive, fcntl.LOCK_EX) and time.monotonic() < deadline:
                time.sleep(0.005)
            status = os.fstat(alive)
            try:
                record = json.loads(read_small(f"{folder}/{_JOURNAL}", 1 << 28))
                if record["version"] > JOURNAL_VERSION:
                    return []
                ended = status.st_mtime_ns if status.st_size else None
                denials = _finish(record, folder, quarantine, ended)
            except (ValueError, KeyError, TypeError):
                record, denials = {"scratch": ""}, []  # cut short by a power failure
            _remove(folder, record["scratch"])
            return denials


def _finish(
    record: dict[str, Any], folder: str, quarantine: str, ended: int | None
) -> list[Denial]:
    def is_hosts(difference: Difference) -> bool:
        """What changed after the sandbox's last process had ended is a person's work."""
        try:
            changed = os.lstat(difference.path).st_ctime_ns
        except OSError:
            return False
        return ended is not None and ended < changed < began

    began = time.time_ns()
    expected = {path: Expectation(*fields) for path, fields in record["expected"].items()}
    baseline = Baseline(**{name: record[name] for name in Baseline._fields})
    if not os.path.isdir(baseline.workspace):
        return []
    with Descriptor(
        os.open(f"{folder}/copies" if record["scratch"] else os.devnull, os.O_RDONLY)
    ) as store:
        baseline = baseline._replace(expected=expected)
        return put_right(baseline, store, quarantine, is_final=True, is_hosts=is_hosts)[0]


def _try_lock(fd: int, kind: int) -> bool:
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
