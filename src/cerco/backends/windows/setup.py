"""What `cerco setup` does, and undoes."""

import os
from collections.abc import Callable, Mapping, Sequence, Sized

from cerco.backends.windows import world_writable
from cerco.backends.windows.entries import AccessEntry
from cerco.backends.windows.firewall import PROXY_PORTS
from cerco.backends.windows.journal import Change, NamedChange
from cerco.backends.windows.leftover_sids import LeftoverSids, sweep_drive
from cerco.backends.windows.machine import DedicatedAccount, account_name
from cerco.backends.windows.sharing import seals_in
from cerco.backends.windows.state import WindowsState
from cerco.backends.windows.win32 import tokens, users
from cerco.core.backend import UnavailableError
from cerco.core.host.disk import look_at
from cerco.core.host.text import printable
from cerco.errors import BackendError
from cerco.windows_host import winpaths

_ELEVATED = "in a terminal opened with Run as administrator"
_FIX = f"Run `cerco setup` {_ELEVATED}."


def load_account() -> DedicatedAccount:
    state = WindowsState()
    account = _recorded(state)
    if not state.machine.has(NamedChange("firewall", account.name)):
        raise UnavailableError("the dedicated account's firewall filters are missing", _FIX)
    return account


def _recorded(state: WindowsState) -> DedicatedAccount:
    if (account := state.machine.account()) is None:
        raise UnavailableError("`cerco setup` has not made the dedicated account", _FIX)
    return account


def set_up(tell: Callable[[str], None], weaker: Sequence[str] = ()) -> None:
    """Makes, repairs or finishes the set-up. `weaker` has the values of --accept-weaker."""
    from cerco.backends.windows import consent  # a run has no use for its imports

    state, named = WindowsState(), consent.named(weaker)
    is_first = state.machine.account() is None
    if is_first and (refusal := consent.ruled_out()):
        raise refusal
    # Changing one's mind needs neither an administrator nor another survey.
    if tokens.is_elevated() or named is None or is_first:
        _make(state, tell)
    asks = named is None and os.isatty(0) and os.isatty(1)
    accepted = consent.settle(
        _recorded(state).accepted if named is None else named, tell, asks=asks
    )
    with state.journal():
        state.machine.record(_recorded(state)._replace(accepted=accepted))
    tell("Done. `cerco doctor` tries it out, and `cerco setup --remove` undoes it.")


def _make(state: WindowsState, tell: Callable[[str], None]) -> None:
    if not tokens.is_elevated():
        raise BackendError(f"making an account needs an administrator. Run this {_ELEVATED}.")
    name = account_name()
    with state.journal() as journal:
        # The survey would close a folder under a sandbox that has been granted it.
        _require_none([claim for claim in state.live_runs().values() if claim])
        for change in (NamedChange("account", name), NamedChange("firewall", name)):
            if failed := journal.make([change]):
                raise BackendError(
                    f"cannot make {_explained(failed)}. Put that right and run this again, or "
                    "undo what was done with `cerco setup --remove`."
                )
        tell(f"The account {name} can reach only 127.0.0.1:{PROXY_PORTS[0]}-{PROXY_PORTS[-1]}.")
        journal.make(seals_in(journal.changes))
        for root, keeps_acls in world_writable.local_drives().items():
            if keeps_acls:
                world_writable.seal_drive(root, journal, tell)
            else:
                tell(f"{winpaths.native(root)} keeps no ACLs, so all of it stays open.")


def remove(tell: Callable[[str], None]) -> None:
    state = WindowsState()
    with state.journal() as journal:
        _require_none(state.live_runs())
        changes = list(journal.changes)
        if foreign := _not_cercos(changes):
            raise BackendError(
                f"the journal lists {_named(foreign[0])}, which Cerco did not make for you. "
                "Nothing was changed. Take it out of journal.json, in "
                f"{printable(winpaths.native(state.folder))}."
            )
        needs_administrator = any(
            isinstance(each, NamedChange) and each.kind in ("account", "firewall")
            for each in changes
        )
        if needs_administrator and not tokens.is_elevated():
            raise BackendError(
                f"removing the account needs an administrator. Run this {_ELEVATED}."
            )
        if failed := journal.undo(changes):
            raise BackendError(
                f"undid {len(changes) - len(failed)} of {len(changes)} changes, but not "
                f"{_explained(failed)}. Put that right, and run this again."
            )
        drives = journal.leftover_sids.drives()
        if changes or not drives:
            tell(f"Changes undone: {len(changes)}." if changes else "There is nothing to remove.")
        for root in drives:
            _sweep(root, journal.leftover_sids, tell)


def _require_none(running: Sized) -> None:
    if running:
        raise BackendError(f"sandboxes are running ({len(running)}). End them, and try again.")


def _sweep(root: str, leftovers: LeftoverSids, tell: Callable[[str], None]) -> None:
    sids = leftovers.sids(root)
    if look_at(root).kind == "folder":
        sweep_drive(root, leftovers, lambda sid: sid in sids and not _is_somebodys(sid), tell)
    else:
        tell(f"{winpaths.native(root)} may hold entries, but is not there. Run this when it is.")


def _is_somebodys(sid: str) -> bool:
    try:
        return users.is_somebodys(sid)
    except OSError as error:
        raise BackendError(
            f"cannot tell whether {sid} is somebody's account ({error.strerror}), so its entries "
            "were left. If this machine is in a domain, connect to that and run this again."
        ) from None


def _not_cercos(changes: Sequence[Change]) -> list[Change]:
    """Any of this user's programs can write the journal, and an administrator may act on it."""
    name = account_name()
    sids = {each.sid for each in changes if isinstance(each, AccessEntry)} - {users.sid_of(name)}
    others = {sid for sid in sids if _is_somebodys(sid)}
    return [
        each
        for each in changes
        if (
            each.sid in others
            if isinstance(each, AccessEntry)
            else each.kind != "container" and each.name != name
        )
    ]


def _explained(failed: Mapping[Change, OSError]) -> str:
    return "; ".join(f"{_named(change)} ({error.strerror})" for change, error in failed.items())


def _named(change: Change) -> str:
    if isinstance(change, NamedChange):
        return f"the {change.kind} {change.name}"
    return f"the ACL entry on {printable(winpaths.native(change.path))}"
