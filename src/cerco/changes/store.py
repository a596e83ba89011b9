"""One workspace's folder in Cerco's state.

store.json      the format's version, and the workspace
runs/           a record for each run
packs/, large/  contents, listings and lists of edits
overlays/       the upper and work folders of reviewed runs that have not ended
journal/        the apply or undo under way
memory          what the last scan saw; losing it costs only time
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator

from cerco.changes.cursor import Cursor, forget_loans, return_loans
from cerco.changes.errors import ChangesError
from cerco.changes.objects import Objects
from cerco.changes.runs import Run
from cerco.host import fs, locks
from cerco.host.files import Descriptor, write_all
from cerco.host.folders import digest, make_own_folder
from cerco.host.text import printable, quoted

VERSION = 1
_PARTS = ("runs", "packs", "large", "overlays", "journal", "scratch")


class Store:
    def __init__(self, state_folder: str, workspace: str) -> None:
        self.state_folder, self.workspace = fs.path.realpath(state_folder), workspace
        self.folder = f"{self.state_folder}/changes/{digest(workspace)}"
        self.objects = Objects(self.folder)
        self._loans = f"{self.folder}/loans"

    def another(self) -> "Store":
        """The same store, for another thread."""
        return Store(self.state_folder, self.workspace)

    def exists(self) -> bool:
        """Raises if it does, but cannot be read by this version."""
        return workspace_of(self.folder) is not None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For whoever writes to the store or to the workspace. Creates the store."""
        make_own_folder(self.folder, "XDG_STATE_HOME")
        # Windows cannot lock a folder.
        name, flags = ("/lock", os.O_CREAT) if sys.platform == "win32" else ("", 0)
        with Descriptor(fs.open(self.folder + name, os.O_RDONLY | flags)) as lock:
            locks.flock(lock, locks.LOCK_EX)
            try:
                is_new = not self.exists()
                for part in set(_PARTS).difference(fs.listdir(self.folder)):
                    fs.mkdir(f"{self.folder}/{part}", 0o700)
                if is_new:
                    facts = {"version": VERSION, "workspace": self.workspace}
                    self.write("store.json", json.dumps(facts).encode(), durably=True)
                for name in fs.listdir(f"{self.folder}/scratch"):
                    fs.unlink(f"{self.folder}/scratch/{name}")
                return_loans(self._loans)
                try:
                    yield
                finally:
                    self.forget_loans()
            finally:
                self.objects.close()
                locks.flock(lock, locks.LOCK_UN)  # a child forked meanwhile shares the lock

    def cursor(self, root: str | None = None) -> Cursor:
        return Cursor(root or self.workspace, self._loans)

    def forget_loans(self) -> None:
        forget_loans(self._loans)

    def overlay(self, run_id: str) -> str:
        return f"{self.folder}/overlays/{run_id}"

    def read(self, name: str) -> bytes:
        with open(f"{self.folder}/{name}", "rb", opener=fs.open) as file:
            return file.read()

    def write(self, name: str, data: bytes, *, durably: bool = False) -> None:
        scratch = f"{self.folder}/scratch/{os.urandom(8).hex()}"
        with Descriptor(fs.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
            write_all(fd, data)
            if durably:
                os.fsync(fd)
        fs.rename(scratch, f"{self.folder}/{name}")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            fs.unlink(f"{self.folder}/{name}")

    def read_memory(self) -> bytes:
        """It starts with the digest of the root's listing."""
        with contextlib.suppress(FileNotFoundError):
            return self.read("memory")
        return b""

    def write_memory(self, data: bytes) -> None:
        # Renaming over a file makes ext4 write the new one out, and wait for that.
        self.remove("memory")
        self.write("memory", data)

    def save(self, run: Run) -> None:
        self.objects.seal()
        self.write(f"runs/{run.id}.json", run.as_json())

    def find(self, run_id: str) -> Run | None:
        """A record that a power cut left unreadable counts as gone."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return Run.from_json(self.read(f"runs/{run_id}.json"))
        return None

    def load(self, run_id: str) -> Run:
        if run := self.find(run_id):
            return run
        raise ChangesError(
            f"the run {quoted(run_id)} has been pruned. To keep more runs, raise keep or max_size "
            "under [changes] in the policy."
        )

    def runs(self) -> list[Run]:
        """Newest first. One that has ended counts from then."""
        names = fs.listdir(f"{self.folder}/runs")
        found = (self.find(name.removesuffix(".json")) for name in names)
        return sorted(filter(None, found), key=lambda run: run.ended or run.started, reverse=True)


def workspace_of(folder: str) -> str | None:
    """The workspace that a store is for, or None if there is no store."""
    try:
        with open(f"{folder}/store.json", "rb", opener=fs.open) as file:
            facts = json.load(file)
        if facts["version"] == VERSION:
            return str(facts["workspace"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise ChangesError(
            f"{printable(folder)}/store.json is damaged. To start afresh, delete that folder."
        ) from None
    raise ChangesError(
        f"the checkpoints in {printable(folder)} have format {printable(str(facts['version']))}, "
        f"and this Cerco reads only format {VERSION}. Upgrade Cerco, or delete that folder."
    )


def every_store(state_folder: str) -> list[Store]:
    top = f"{state_folder}/changes"
    names = sorted(fs.listdir(top)) if fs.path.isdir(top) else []
    workspaces = filter(None, (workspace_of(f"{top}/{name}") for name in names))
    return [Store(state_folder, workspace) for workspace in workspaces]
