"""Finishing a guard's job after its process was killed.

Each sandbox has a successor: a shell that waits on a pipe, and becomes a Python that runs `main`
if the pipe closes without a word. Should that die too, as in a reboot, the next start does it.
"""

import contextlib
import fcntl
import json
import os
import sys
import time

from cerco.core.denials import Denial
from cerco.core.host.files import CLOCK_TICK_NS, Descriptor, read_small, replace_file
from cerco.core.host.folders import kept_folder_in
from cerco.core.host.locks import try_lock
from cerco.core.host.paths import ancestors
from cerco.core.linux.guard.journal import (
    JOURNAL,
    JournalRecord,
    NewerJournalError,
    read_journal,
    remove_run,
)
from cerco.core.linux.guard.judged import JudgedFiles
from cerco.core.linux.guard.other_sandboxes import has_open_neighbour
from cerco.core.linux.guard.repair import sweep_and_repair
from cerco.core.posix import home_lock

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_FINISHED = "finished"  # what a successor did, for the next start to tell
_ABANDONED_SECONDS = 600
_DYING_SECONDS = 5
_BEAT_SLACK_NS = 3_000_000_000


def main(state_folder: str, run: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _recover_run(state_folder, run, can_tell=False)


def recover(state_folder: str, names: list[str]) -> list[Denial]:
    """Finish for each of these runs whose host process died."""
    denials = []
    for run in names:
        try:
            denials += _recover_run(state_folder, run, can_tell=True)
        except FileNotFoundError:
            _remove_if_abandoned(f"{state_folder}/runs/{run}")
        except NotADirectoryError:
            continue
    return denials


def _recover_run(state_folder: str, run: str, *, can_tell: bool) -> list[Denial]:
    folder = f"{state_folder}/runs/{run}"
    with Descriptor(os.open(f"{folder}/owner", os.O_RDONLY)) as owner:
        os.stat(f"{folder}/{JOURNAL}")  # once it exists, so do the locks
        if not try_lock(owner, fcntl.LOCK_SH):
            return []
        with Descriptor(os.open(f"{folder}/alive", os.O_RDONLY)) as alive:
            # Other starts wait here too, so that none of them reads what is being put right.
            deadline = time.monotonic() + _DYING_SECONDS
            while not try_lock(alive, fcntl.LOCK_EX) and time.monotonic() < deadline:
                time.sleep(0.002)
            status = os.fstat(alive)
            last_beat = os.fstat(owner).st_mtime_ns + _BEAT_SLACK_NS
            ended = status.st_mtime_ns if status.st_size else last_beat
            try:
                record = read_journal(folder)
                denials = _recorded_denials(folder)
            except NewerJournalError:
                return []
            except ValueError:
                remove_run(folder, "")  # cut short by a power failure
                return []
            if denials is None:
                denials = _finish(record, state_folder, run, ended)
                home_lock.secure(kept_folder_in(state_folder, record.baseline.workspace))
            if denials and not can_tell:
                replace_file(f"{folder}/{_FINISHED}", json.dumps(denials).encode())
            else:
                remove_run(folder, record.tmpdir)
            return denials


def _recorded_denials(folder: str) -> list[Denial] | None:
    try:
        return [Denial(*each) for each in json.loads(read_small(f"{folder}/{_FINISHED}", 1 << 28))]
    except FileNotFoundError:
        return None


def _finish(record: JournalRecord, state_folder: str, run: str, ended: int) -> list[Denial]:
    baseline, folder = record.baseline, f"{state_folder}/runs/{run}"
    quarantine = f"{state_folder}/quarantine/{run}"
    began = time.time_ns() - CLOCK_TICK_NS
    if not os.path.isdir(baseline.workspace):
        return []

    def is_hosts(path: str, rule: str = "protected") -> bool:
        """What changed after the sandbox's last process had ended is a person's work."""
        if not os.path.lexists(path):
            # A removal has only its folder's time, which is too little to lose a policy on.
            if rule.startswith(("policy", "files.")) or path.endswith("/cerco.toml"):
                return False
            path = next(filter(os.path.lexists, ancestors(path)))
        changed = os.lstat(path).st_ctime_ns
        return ended < changed < began or changed < record.known_since

    copies = f"{folder}/copies" if record.tmpdir else os.devnull
    with Descriptor(os.open(copies, os.O_RDONLY)) as store:
        denials, _ = sweep_and_repair(
            baseline,
            store,
            quarantine,
            is_final=True,
            is_hosts=lambda each: is_hosts(each.path, each.expected.rule),
        )
    if record.judged_scope is None:
        return denials
    judged = JudgedFiles(record.judged_scope, baseline, state_folder, quarantine)
    judged.begin(record.known, is_shared=True)
    judged.anchored = set(record.anchored)
    restored = baseline.expected if record.known_since else ()  # version 1 judged no file
    denials += judged.judge(
        contextlib.nullcontext, is_final=True, is_hosts=lambda p: p in restored or is_hosts(p)
    )
    if judged.marks and not has_open_neighbour(folder, baseline.workspace):
        judged.marks.release()
    return denials


def _remove_if_abandoned(folder: str) -> None:
    """Without a journal, the run is either starting now or never started."""
    try:
        if time.time() - os.stat(folder).st_mtime > _ABANDONED_SECONDS:
            remove_run(folder, "")
    except OSError:
        return
