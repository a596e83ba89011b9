"""What `cerco setup` does, and undoes."""

from collections.abc import Callable, Mapping, Sequence

from cerco.backends.protocol import UnavailableError
from cerco.backends.windows import survey
from cerco.backends.windows.entries import Entry
from cerco.backends.windows.firewall import PROXY_PORTS
from cerco.backends.windows.journal import Change, Named
from cerco.backends.windows.machine import Account, account_name
from cerco.backends.windows.store import Store
from cerco.backends.windows.win32 import tokens, users
from cerco.errors import BackendError
from cerco.host import winpaths
from cerco.host.text import printable

_ELEVATED = "in a terminal opened with Run as administrator"


def load_account() -> Account:
    machine, fix = Store().machine, f"Run `cerco setup` {_ELEVATED}."
    if (account := machine.account()) is None:
        raise UnavailableError("`cerco setup` has not made the dedicated account", fix)
    if not machine.has(Named("firewall", account.name)):
        raise UnavailableError("the dedicated account's firewall filters are missing", fix)
    return account


def set_up(tell: Callable[[str], None]) -> None:
    """Also repairs, and finishes one that was cut short."""
    if not tokens.is_elevated():
        raise BackendError(f"making an account needs an administrator. Run this {_ELEVATED}.")
    name = account_name()
    with Store().journal() as journal:
        for change in (Named("account", name), Named("firewall", name)):
            if failed := journal.make([change]):
                raise BackendError(
                    f"cannot make {_explained(failed)}. Put that right and run this again, or "
                    "undo what was done with `cerco setup --remove`."
                )
        tell(f"The account {name} can reach only 127.0.0.1:{PROXY_PORTS[0]}-{PROXY_PORTS[-1]}.")
        tell("Looking for system folders that Everyone may write...")
        entries = [each for each in journal.changes if isinstance(each, Entry)]
        begun = [each for each in entries if each == survey.seal_for(each.path)]
        failed = journal.make([*begun, *map(survey.seal_for, survey.open_system_folders())])
        for seal, error in failed.items():
            tell(f"Still open: {_explained({seal: error})}")
    tell("Done. `cerco doctor` tries it out, and `cerco setup --remove` undoes it.")


def remove(tell: Callable[[str], None]) -> None:
    store = Store()
    with store.journal() as journal:
        if running := store.live_runs():
            raise BackendError(f"sandboxes are running ({len(running)}). End them, and try again.")
        changes = list(journal.changes)
        if foreign := _not_cercos(changes):
            raise BackendError(
                f"the journal lists {_named(foreign[0])}, which Cerco did not make for you. "
                "Nothing was changed. Take it out of journal.json, in "
                f"{printable(winpaths.native(store.folder))}."
            )
        needs_administrator = any(
            isinstance(each, Named) and each.kind in ("account", "firewall") for each in changes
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
    tell(f"Changes undone: {len(changes)}." if changes else "There is nothing to remove.")


def _not_cercos(changes: Sequence[Change]) -> list[Change]:
    """Any of this user's programs can write the journal, and an administrator may act on it."""
    name = account_name()
    sids = {each.sid for each in changes if isinstance(each, Entry)} - {users.sid_of(name)}
    others = {sid for sid in sids if users.is_somebodys(sid)}
    return [
        each
        for each in changes
        if (
            each.sid in others
            if isinstance(each, Entry)
            else each.kind != "container" and each.name != name
        )
    ]


def _explained(failed: Mapping[Change, OSError]) -> str:
    return "; ".join(f"{_named(change)} ({error.strerror})" for change, error in failed.items())


def _named(change: Change) -> str:
    if isinstance(change, Named):
        return f"the {change.kind} {change.name}"
    return f"the ACL entry on {printable(winpaths.native(change.path))}"
