"""What `cerco setup` does, and undoes."""

from collections.abc import Callable, Mapping

from cerco.backends.protocol import UnavailableError
from cerco.backends.windows import survey
from cerco.backends.windows.entries import SEAL, Entry
from cerco.backends.windows.firewall import PROXY_PORTS
from cerco.backends.windows.journal import Change, Named
from cerco.backends.windows.machine import Account
from cerco.backends.windows.store import Store
from cerco.backends.windows.win32 import tokens
from cerco.errors import BackendError
from cerco.host import winpaths
from cerco.host.folders import digest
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
    name = f"cerco-{digest(tokens.user_sid())[:12]}"
    with Store().journal() as journal:
        for change in (Named("account", name), Named("firewall", name)):
            if failed := journal.make([change]):
                raise BackendError(
                    f"cannot make {_explained(failed)}. Put that right and run this again, or "
                    "undo what was done with `cerco setup --remove`."
                )
        tell(f"The account {name} can reach only 127.0.0.1:{PROXY_PORTS[0]}-{PROXY_PORTS[-1]}.")
        tell("Looking for system folders that Everyone may write...")
        begun = [each for each in journal.changes if isinstance(each, Entry) and each.sid == SEAL]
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
        needs_administrator = any(isinstance(c, Named) and c.kind != "container" for c in changes)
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


def _explained(failed: Mapping[Change, OSError]) -> str:
    return "; ".join(f"{_named(change)} ({error.strerror})" for change, error in failed.items())


def _named(change: Change) -> str:
    if isinstance(change, Named):
        return f"the {change.kind} {change.name}"
    return f"the ACL entry on {printable(winpaths.native(change.path))}"
