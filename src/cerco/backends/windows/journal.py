"""The record of every change that Cerco has made to this machine, written before the change.

A change is `begun` until it is known to be whole. Making and undoing are both repeatable, so after
a crash at any point the next start redoes what was begun, and `cerco setup --remove` undoes it.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

from cerco.backends.windows.durable import write_durably
from cerco.backends.windows.entries import OWN_SID, VERBS, AccessEntry
from cerco.backends.windows.leftover_sids import LeftoverSids
from cerco.core.host.text import printable
from cerco.errors import SandboxError

VERSION = 1
KINDS = ("account", "firewall", "namespace", "container")
_NAME = re.compile(r"cerco-[0-9a-f]{8,32}")


class NamedChange(NamedTuple):
    kind: str  # one of KINDS
    name: str


Change = AccessEntry | NamedChange


class MachineChanges(Protocol):
    def has(self, change: Change) -> bool: ...

    def make(self, change: Change) -> None:
        """Also finishes one that was half made."""

    def undo(self, change: Change) -> None:
        """Succeeds too if it was never made, or only half."""


class SetupJournal:
    """Makes and undoes the recorded changes. The caller must hold the lock of `WindowsState`."""

    def __init__(self, file: str, machine: MachineChanges) -> None:
        self._file, self._machine = file, machine
        #: Oldest first, each with whether it is whole.
        self.changes = _read(file)
        self.leftover_sids = LeftoverSids(os.path.dirname(file))

    def lacking(self, wanted: Iterable[Change]) -> list[Change]:
        return [
            change
            for change in dict.fromkeys(wanted)
            if not (self.changes.get(change) and self._machine.has(change))
        ]

    def make(self, wanted: Iterable[Change]) -> dict[Change, OSError]:
        """Returns those that failed, which stay on record as begun."""
        return self._carry_out(self.lacking(wanted), self._machine.make, "whole")

    def undo(self, unwanted: Iterable[Change]) -> dict[Change, OSError]:
        """Undoes the newest first. Returns those that failed, which stay on record."""
        chosen = set(unwanted)
        changes = [change for change in reversed(self.changes) if change in chosen]
        self.leftover_sids.add(each for each in changes if isinstance(each, AccessEntry))
        return self._carry_out(changes, self._machine.undo, "gone")

    def suspend(self, unwanted: Iterable[Change]) -> dict[Change, OSError]:
        """Undoes them, but keeps them on record as begun, to be made again."""
        changes = [each for each in unwanted if self.changes[each] or self._machine.has(each)]
        return self._carry_out(changes, self._machine.undo, "begun")

    def forget(self, is_gone: Callable[[AccessEntry], bool]) -> None:
        if gone := [
            each for each in self.changes if isinstance(each, AccessEntry) and is_gone(each)
        ]:
            self.leftover_sids.add(gone)  # it may only have been moved
            for entry in gone:
                del self.changes[entry]
            self._save()

    def _carry_out(
        self,
        changes: list[Change],
        act: Callable[[Change], None],
        afterwards: Literal["whole", "begun", "gone"],
    ) -> dict[Change, OSError]:
        failed: dict[Change, OSError] = {}
        if not changes:
            return failed
        self.changes |= dict.fromkeys(changes, False)
        self._save()
        try:
            for change in changes:
                try:
                    act(change)
                except OSError as error:
                    failed[change] = error
                else:
                    if afterwards == "gone":
                        del self.changes[change]
                    else:
                        self.changes[change] = afterwards == "whole"
        finally:
            self._save()
        return failed

    def _save(self) -> None:
        rows = [
            {"kind": "entry", **change._asdict(), "state": "whole" if is_whole else "begun"}
            for change, is_whole in self.changes.items()
        ]
        write_durably(self._file, json.dumps({"version": VERSION, "changes": rows}).encode())


def _read(file: str) -> dict[Change, bool]:
    try:
        with open(file, "rb") as source:
            document = json.load(source)
        if document["version"] > VERSION:
            raise SandboxError(
                f"{printable(file)} was written by a newer Cerco. Upgrade this one to use it."
            )
        return {_change(row): row["state"] == "whole" for row in document["changes"]}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise SandboxError(
            f"{printable(file)}, the record of what Cerco changed on this machine, is damaged. "
            "Restore it, or move it away and remove what it lists by hand."
        ) from None


def _change(row: dict[str, object]) -> Change:
    """Checks every field, because an elevated `cerco setup --remove` acts on the row."""
    match row:
        case {"kind": str(kind), "name": str(name)} if kind in KINDS and _NAME.fullmatch(name):
            return NamedChange(kind, name)
        case {"kind": "entry", "path": str(path), "sid": str(sid), "mask": int(mask)} if (
            OWN_SID.fullmatch(sid)
            and all(int(part) < 1 << 32 for part in sid.split("-")[1:])
            and mask in VERBS
            and row["effect"] in ("allow", "deny")
        ):
            is_grant = row["effect"] == "allow"
            return AccessEntry(
                path, sid, "allow" if is_grant else "deny", mask, bool(row["inherits"])
            )
    raise ValueError(row)
