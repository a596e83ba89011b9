"""The record of every change that Cerco has made to this machine, written before the change.

A change is `begun` until it is known to be whole. Making and undoing are both repeatable, so after
a crash at any point the next start redoes what was begun, and `cerco setup --remove` undoes it.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from cerco.backends.windows.entries import VERBS, Entry
from cerco.errors import SandboxError
from cerco.host.text import printable

VERSION = 1
KINDS = ("account", "firewall", "namespace", "container")
_NAME = re.compile(r"cerco-[0-9a-f]{8,32}")
# Those of an account, and the two shapes that `entries` makes up. No built-in group has them.
_SID = re.compile(r"S-1-5-21(-[0-9]{1,10}){4}|S-1-15-3-1024(-[0-9]{1,10}){8}")


class Named(NamedTuple):
    kind: str  # one of KINDS
    name: str


Change = Entry | Named


class Machine(Protocol):
    def has(self, change: Change) -> bool: ...

    def make(self, change: Change) -> None:
        """Also finishes one that was half made."""

    def undo(self, change: Change) -> None:
        """Succeeds too if it was never made, or only half."""


class Journal:
    """The caller holds the store's lock."""

    def __init__(self, file: str, machine: Machine) -> None:
        self._file, self._machine = file, machine
        #: Oldest first, each with whether it is whole.
        self.changes = _read(file)

    def lacking(self, wanted: Iterable[Change]) -> list[Change]:
        return [
            change
            for change in dict.fromkeys(wanted)
            if not (self.changes.get(change) and self._machine.has(change))
        ]

    def make(self, wanted: Iterable[Change]) -> dict[Change, OSError]:
        """Returns those that failed, which stay on record as begun."""
        return self._carry_out(self.lacking(wanted), self._machine.make, is_undoing=False)

    def undo(self, unwanted: Iterable[Change]) -> dict[Change, OSError]:
        """Newest first. Those that failed stay on record, for another try."""
        chosen = set(unwanted)
        changes = [change for change in reversed(self.changes) if change in chosen]
        return self._carry_out(changes, self._machine.undo, is_undoing=True)

    def forget(self, is_gone: Callable[[Entry], bool]) -> None:
        if gone := [each for each in self.changes if isinstance(each, Entry) and is_gone(each)]:
            for entry in gone:
                del self.changes[entry]
            self._save()

    def _carry_out(
        self, changes: list[Change], act: Callable[[Change], None], *, is_undoing: bool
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
                    self.changes[change] = True
                    if is_undoing:
                        del self.changes[change]
        finally:
            self._save()
        return failed

    def _save(self) -> None:
        rows = [
            {"kind": "entry", **change._asdict(), "state": "whole" if is_whole else "begun"}
            for change, is_whole in self.changes.items()
        ]
        write_durably(self._file, json.dumps({"version": VERSION, "changes": rows}).encode())


def write_durably(file: str, content: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{file}.new")  # it may be a link, which an administrator must not write through
    with open(f"{file}.new", "xb") as scratch:
        scratch.write(content)
        scratch.flush()
        os.fsync(scratch.fileno())
    os.replace(f"{file}.new", file)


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
    """Checked, because an elevated `cerco setup --remove` acts on it."""
    match row:
        case {"kind": str(kind), "name": str(name)} if kind in KINDS and _NAME.fullmatch(name):
            return Named(kind, name)
        case {"kind": "entry", "path": str(path), "sid": str(sid), "mask": int(mask)} if (
            _SID.fullmatch(sid)
            and all(int(part) < 1 << 32 for part in sid.split("-")[1:])
            and mask in VERBS
            and row["effect"] in ("allow", "deny")
        ):
            is_grant = row["effect"] == "allow"
            return Entry(path, sid, "allow" if is_grant else "deny", mask, bool(row["inherits"]))
    raise ValueError(row)
