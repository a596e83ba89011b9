"""Cerco's folder for these backends: the journal, the account's password, and the live runs.

It is found through the system and not through variables, because the ACLs and the account that it
describes are the same whatever home folder a run names.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import IO

from cerco.backends.windows.entries import AccessEntry
from cerco.backends.windows.journal import SetupJournal
from cerco.backends.windows.machine import ThisMachine
from cerco.backends.windows.sharing import Claim
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.core.host.locks import LOCK_UN, flock, try_lock
from cerco.core.host.text import say
from cerco.core.policy.rules import Rule, RuleTable
from cerco.windows_host import winpaths

_LEASE = "lease"
_TRIES_IN_SILENCE = 150


def local_data() -> str:
    """The shell's own answer would follow %USERPROFILE%."""
    if sys.platform == "win32":
        from cerco.windows_host.account import profile_folder

        if profile := profile_folder():
            return f"{profile}/AppData/Local"
    return Host.current().folders.state  # for a user with no profile


class WindowsState:
    def __init__(self) -> None:
        self.folder = Disk().resolve(f"{local_data()}/cerco/windows").path
        self.machine = ThisMachine(self._file("account.json"))

    @contextlib.contextmanager
    def journal(self) -> Iterator[SetupJournal]:
        """Nobody else changes the machine, or starts a run, until the block ends."""
        os.makedirs(self._file("runs"), exist_ok=True)
        with open(self._file("lock"), "ab") as lock:
            tries = 0
            while not try_lock(lock.fileno()):
                tries += 1
                if tries == _TRIES_IN_SILENCE:
                    say("waiting for another `cerco`, which is changing permissions")
                time.sleep(0.02)
            try:
                yield SetupJournal(self._file("journal.json"), self.machine)
            finally:
                flock(lock.fileno(), LOCK_UN)

    def run_folder(self, run: str) -> str:
        return f"{self.folder}/runs/{run}"

    def lease(self, run: str, claim: Claim | None) -> IO[bytes]:
        """While it is open nobody can delete it, which is how others know that the run lives."""
        os.mkdir(self._file(f"runs/{run}"))
        lease = open(self._file(f"runs/{run}/{_LEASE}"), "xb")  # noqa: SIM115
        held = claim and [claim.workspace, [rule[:4] for rule in claim.rules], list(claim.entries)]
        lease.write(json.dumps({"version": 1, "claim": held}).encode())
        lease.flush()
        return lease

    def live_runs(self) -> dict[str, Claim | None]:
        """Returns each live run with its claim on the account, and clears away crashed runs."""
        live = {}
        for run in os.listdir(self._file("runs")):
            lease = self._file(f"runs/{run}/{_LEASE}")
            try:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(lease)
            except PermissionError:
                with open(lease, "rb") as file:
                    held = json.load(file)["claim"]
                live[run] = held and Claim(
                    held[0],
                    RuleTable(Rule(*rule) for rule in held[1]),
                    {AccessEntry(*entry) for entry in held[2]},
                )
            else:
                self.remove_run(run)
        return live

    def remove_run(self, run: str) -> None:
        with contextlib.suppress(OSError):  # a scanner may hold a file; the next start tries again
            remove_tree(self.run_folder(run))

    def _file(self, name: str) -> str:
        return winpaths.literal(f"{self.folder}/{name}")


def is_gone(entry: AccessEntry) -> bool:
    """An entry goes with its file, but not with a drive that is only unplugged."""
    is_missing = look_at(entry.path).kind == "missing"
    return is_missing and look_at(winpaths.root_of(entry.path)).exists
