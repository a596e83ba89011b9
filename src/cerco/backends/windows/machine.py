"""Making, checking and undoing each kind of change that the journal records."""

import contextlib
import json
import os
from typing import NamedTuple

from cerco.backends.windows import acl
from cerco.backends.windows.durable import write_durably
from cerco.backends.windows.entries import SEAL, AccessEntry
from cerco.backends.windows.gaps import ACCOUNT_SIDE_DOORS
from cerco.backends.windows.journal import Change, NamedChange
from cerco.backends.windows.win32 import (
    containers,
    filtering,
    namespace,
    permissions,
    tokens,
    users,
)
from cerco.core.host.folders import digest

_VERSION = 1


class DedicatedAccount(NamedTuple):
    name: str
    sid: str
    sealed_password: str  # hexadecimal
    accepted: tuple[str, ...] = ()  # the gaps that its user has accepted for every run


def account_name() -> str:
    """It is never read from a file, since any of this user's programs could have written that."""
    return f"cerco-{digest(tokens.user_sid())[:12]}"


class ThisMachine:
    def __init__(self, account_file: str) -> None:
        self._account_file = account_file

    def account(self) -> DedicatedAccount | None:
        """Returns None unless the account is on record, and the system has that very account."""
        try:
            with open(self._account_file, "rb") as file:
                record = json.load(file)
            name, sid, sealed = (str(record[field]) for field in ("name", "sid", "sealed_password"))
            accepted = tuple(filter(ACCOUNT_SIDE_DOORS.__contains__, record.get("accepted", ())))
            account = DedicatedAccount(name, sid, sealed, accepted)
            is_ours = record["version"] == _VERSION and account.name == account_name()
            is_current = is_ours and users.sid_of(account.name) == account.sid
            return account if is_current and password_of(account) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def record(self, account: DedicatedAccount) -> None:
        document = {"version": _VERSION, **account._asdict()}
        write_durably(self._account_file, json.dumps(document).encode())

    def has(self, change: Change) -> bool:
        try:
            if isinstance(change, AccessEntry):
                current = permissions.read(change.path)
                return current is not None and acl.ace_for(change) in acl.split(current)
            if change.kind == "container":
                return True
            if change.kind == "namespace":
                return namespace.admits(_command_sids(change.name))
            if (account := self.account()) is None:
                return False
            return change.kind == "account" or filtering.is_installed(account.name, account.sid)
        except OSError:
            return False

    def make(self, change: Change) -> None:
        if isinstance(change, AccessEntry):
            permissions.edit(change.path, lambda old: _with(old, change), spreads=change.inherits)
        elif change.kind == "container":
            containers.create_profile(change.name)
        elif change.kind == "namespace":
            namespace.admit(_command_sids(change.name))
        elif change.kind == "account":
            sid, password = users.create(change.name)
            self.record(DedicatedAccount(change.name, sid, users.seal(password).hex()))
        elif account := self.account():
            filtering.install(account.name, account.sid, tokens.user_sid())
        else:
            raise OSError(0, "there is no account for it")

    def undo(self, change: Change) -> None:
        if isinstance(change, AccessEntry):
            self._remove(change)
        elif change.kind == "container":
            containers.delete_profile(change.name)
        elif change.kind == "namespace":
            self._shut_out(change)
        elif change.kind == "firewall":
            filtering.remove(change.name)
        else:
            users.delete(change.name)
            for file in (self._account_file, f"{self._account_file}.new"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file)

    def _shut_out(self, change: NamedChange) -> None:
        try:
            namespace.shut_out(_command_sids(change.name))
        except OSError:
            if self.has(change):
                raise

    def _remove(self, entry: AccessEntry) -> None:
        try:
            permissions.edit(
                entry.path,
                lambda old: old and acl.without_entry(old, entry),
                spreads=entry.inherits,
            )
        except FileNotFoundError:
            pass
        except OSError:
            # Where Cerco may not write an ACL, it never made the entry either.
            if self.has(entry):
                raise


def _command_sids(name: str) -> list[str]:
    """Returns a SID for each of the two checks that a write-restricted token must pass."""
    return [*filter(None, [users.sid_of(name)]), SEAL]


def _with(old: bytes | None, entry: AccessEntry) -> bytes:
    if old is None:
        raise OSError(0, "it has no ACL")
    return acl.with_entry(old, entry)


def password_of(account: DedicatedAccount) -> str:
    return users.unseal(bytes.fromhex(account.sealed_password))
