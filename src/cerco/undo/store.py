"""One workspace's folder in Cerco's state.

store.json      the format's version, and the workspace
runs/           a record for each run
logs/           a run's restore points, the periods in which it had no process, and git's
                references at its start if those lie outside the workspace
packs/, large/  contents, listings and lists of edits
overlays/       the upper and work folders of reviewed runs that have not ended
journal/        the apply or undo under way
memory, heavy   what the last scan saw, and found too large; losing them costs only time
told            what the person has been told is left out

Format 2 adds `logs/`, attributes in tables, and chunked lists of edits. All that format 1 wrote is
read as it is, so a store is upgraded by changing its number.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator

from cerco.core.host import fs, light_json, locks
from cerco.core.host.disk import real_path
from cerco.core.host.files import Descriptor, Draft, draft_name, remove_tree, write_all
from cerco.core.host.folders import digest, make_own_folder
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.text import printable, quoted
from cerco.errors import ChangesError
from cerco.undo.errors import BusyError
from cerco.undo.runs import RunRecord

if TYPE_CHECKING:
    from cerco.undo.cursor import TreeCursor
    from cerco.undo.objects import Elsewhere, Objects

VERSION = 2
# In a review's folder, space that is set aside in case the agent fills the disk.
RESERVE = "reserve"
# In the state folder. It holds how long the last search for workspaces that are gone took.
SWEPT = "changes/swept"

_PARTS = ("runs", "logs", "packs", "large", "overlays", "journal", "scratch")
_LOGS = ("points", "idle", "refs")
_SWEEP_SECONDS = 3600
_SWEEP_SHARE = 0.02  # of the time, at most


class CheckpointStore:
    def __init__(self, state_folder: str, workspace: str) -> None:
        self.state_folder, self.workspace = real_path(state_folder), workspace
        self.folder = f"{self.state_folder}/changes/{digest(workspace)}"
        self.is_new = False  # whether `locked` has created it
        self._loans = f"{self.folder}/loans"
        self._elsewhere: Elsewhere = {}

    @functools.cached_property
    def objects(self) -> Objects:
        from cerco.undo.objects import Objects

        return Objects(self.folder, self._elsewhere)

    def another(self) -> CheckpointStore:
        """The same store, for another thread."""
        other = CheckpointStore(self.state_folder, self.workspace)
        other._elsewhere = self._elsewhere
        return other

    def exists(self) -> bool:
        """Raises if it does, but cannot be read by this version."""
        return _facts_of(self.folder) is not None

    @contextlib.contextmanager
    def locked(self, patience: float | None = None) -> Iterator[None]:
        """Whoever writes to the store or the workspace holds this lock. It creates the store."""
        with self._lock(patience) as lock:
            try:
                self._prepare()
                try:
                    yield
                finally:
                    self.forget_loans()
            finally:
                if "objects" in vars(self):
                    self.objects.close()
                locks.flock(lock, locks.LOCK_UN)  # a child forked meanwhile shares the lock

    def _lock(self, patience: float | None) -> Descriptor:
        # Windows cannot lock a folder.
        name, flags = ("/lock", os.O_CREAT) if sys.platform == "win32" else ("", 0)
        while True:
            make_own_folder(self.folder, "XDG_STATE_HOME")
            with contextlib.ExitStack() as stack:
                lock = stack.enter_context(Descriptor(fs.open(self.folder + name, flags)))
                _wait_for(lock, patience)
                if fs.fstat(lock).st_nlink:  # or else it was swept away meanwhile
                    stack.pop_all()
                    return Descriptor(lock)

    def _prepare(self) -> None:
        facts, names = _facts_of(self.folder), fs.listdir(self.folder)
        self.is_new = "packs" not in names
        for part in set(_PARTS).difference(names):
            fs.mkdir(f"{self.folder}/{part}", 0o700)
        if facts is None or facts[0] != VERSION:
            present = {"version": VERSION, "workspace": self.workspace}
            self.write("store.json", light_json.dumps(present))
        for name in fs.listdir(f"{self.folder}/scratch"):
            fs.unlink(f"{self.folder}/scratch/{name}")
        if "loans" in names:
            from cerco.undo.cursor import restore_modes

            restore_modes(self._loans)

    def destroy(self) -> None:
        """It must be locked. What refers to contents goes first, in case this is cut short."""
        for name in ("memory", *_PARTS, "store.json"):
            remove_tree(f"{self.folder}/{name}")
        remove_tree(self.folder)

    def is_sweep_due(self, *, is_first: bool) -> bool:
        """Stores pile up only as new ones are made, so a workspace's first run looks sooner."""
        try:
            with open(f"{self.state_folder}/{SWEPT}", "rb", opener=fs.open) as file:
                age, cost = time.time() - fs.fstat(file.fileno()).st_mtime, float(file.read())
        except (OSError, ValueError):
            return True
        return abs(age) > (cost / _SWEEP_SHARE if is_first else _SWEEP_SECONDS)

    def cursor(self, root: str | None = None, *, lends: bool = True) -> TreeCursor:
        from cerco.undo.cursor import TreeCursor

        return TreeCursor(root or self.workspace, self._loans if lends else None)

    def forget_loans(self) -> None:
        self.remove("loans")

    def log(self, run_id: str, kind: str) -> str:
        return f"{self.folder}/logs/{run_id}.{kind}"

    def overlay(self, run_id: str) -> str:
        return f"{self.folder}/overlays/{run_id}"

    def read(self, name: str, most: int = -1) -> bytes:
        with open(f"{self.folder}/{name}", "rb", opener=fs.open) as file:
            return file.read(most)

    def write(self, name: str, data: bytes) -> None:
        """The draft lies in `scratch/`, so that a kill leaves no stray record."""
        with Draft(f"{self.folder}/{name}", at=f"{self.folder}/scratch/{draft_name()}") as fd:
            write_all(fd, data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            fs.unlink(f"{self.folder}/{name}")

    def save(self, run: RunRecord) -> None:
        if "objects" in vars(self):
            self.objects.seal()
        self.write(f"runs/{run.id}.json", run.as_json())

    def name_command(self, run: RunRecord) -> None:
        """This needs no lock, so the command that has just started waits for nothing."""
        with Descriptor(
            fs.open(f"{self.folder}/runs/{run.id}.json", os.O_WRONLY | os.O_APPEND)
        ) as fd:
            write_all(fd, b"\n" + light_json.dumps(run.command))

    def close_record(self, run: RunRecord) -> None:
        """Saves a run that has ended, or forgets it if it is empty and nobody asked for it."""
        if run.is_default and run.is_empty and not fs.path.exists(self.log(run.id, "points")):
            self.forget(run.id)
        else:
            self.save(run)
            self.remove(f"logs/{run.id}.refs")

    def forget(self, run_id: str) -> None:
        self.remove(f"runs/{run_id}.json")
        for kind in _LOGS:
            self.remove(f"logs/{run_id}.{kind}")

    def find(self, run_id: str) -> RunRecord | None:
        """A record that a power cut left unreadable counts as gone."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return RunRecord.from_json(self.read(f"runs/{run_id}.json"))
        return None

    def load(self, run_id: str) -> RunRecord:
        if run := self.find(run_id):
            return run
        raise ChangesError(
            f"the run {quoted(run_id)} has been pruned. To keep more runs, raise keep or max_size "
            "under [changes] in the policy."
        )

    def runs(self) -> list[RunRecord]:
        """Returns the records newest first, by their end or else by their start."""
        names = fs.listdir(f"{self.folder}/runs")
        found = (self.find(name.removesuffix(".json")) for name in names)
        return sorted(filter(None, found), key=lambda run: run.ended or run.started, reverse=True)


def _wait_for(lock: int, patience: float | None) -> None:
    if patience is None:
        locks.flock(lock, locks.LOCK_EX)
        return
    deadline, pause = time.monotonic() + patience, 0.0005
    while True:
        with contextlib.suppress(BlockingIOError):
            locks.flock(lock, locks.LOCK_EX | locks.LOCK_NB)
            return
        if time.monotonic() >= deadline:
            raise BusyError("another Cerco holds this workspace's history. Let it finish.")
        pause = min(2 * pause, 0.02)
        time.sleep(pause)


def _facts_of(folder: str) -> tuple[int, str] | None:
    """A store's format and workspace, or None if there is no store."""
    try:
        with open(f"{folder}/store.json", "rb", opener=fs.open) as file:
            text = file.read().strip(b"\0")
        if not text:
            return None  # a power cut has emptied it, and the next run writes it again
        facts = light_json.loads(text)
        if facts["version"] in (1, VERSION):
            return facts["version"], str(facts["workspace"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise ChangesError(
            f"{printable(folder)}/store.json is damaged. To start afresh, delete that folder."
        ) from None
    raise ChangesError(
        f"the checkpoints in {printable(folder)} have format {printable(str(facts['version']))}, "
        f"and this Cerco reads only up to format {VERSION}. Upgrade Cerco, or delete that folder."
    )


def every_store(state_folder: str, *, skips_unreadable: bool = False) -> list[CheckpointStore]:
    top, stores = f"{state_folder}/changes", []
    for name in sorted(fs.listdir(top)) if fs.path.isdir(top) else []:
        try:
            if facts := _facts_of(f"{top}/{name}"):
                stores.append(CheckpointStore(state_folder, facts[1]))
        except ChangesError:
            if not skips_unreadable:
                raise
    return stores
