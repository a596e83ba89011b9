"""`windows-account`: a dedicated account behind the firewall, made by `cerco setup`."""

import sys

from cerco.backends.protocol import Backend, Overlay
from cerco.backends.windows import gaps, grants
from cerco.backends.windows.plan import (
    WindowsPlan,
    assemble,
    own_programs,
    refuse_review,
    require_windows,
)
from cerco.host.disk import Disk
from cerco.policy.perimeter import Perimeter

_MUST_HOLD = ("cleanup", "files.deny", "files.globs", "process.deny_exec", "signals", "view")


def examine() -> str:
    return f"the account {identity()}"


def identity() -> str:
    require_windows("windows-account")
    from cerco.backends.windows.setup import load_account

    account = load_account()
    return f"{account.name} ({account.sid})"


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> WindowsPlan:
    refuse_review("windows-account", overlay)
    open_places: list[str] = []
    accepted: tuple[str, ...] = ()
    if sys.platform == "win32":
        from cerco.backends.windows import survey
        from cerco.backends.windows.store import Store

        open_places, store = survey.open_drives_and_top_folders(), Store()
        if account := store.machine.account():
            open_places, accepted = survey.left_open(open_places, store), account.accepted
    entries = grants.write_entries(perimeter, disk)
    entries += grants.account_entries(perimeter, disk, own_programs(disk))
    found = gaps.for_account(perimeter, disk, open_places)
    plan = assemble("windows-account", perimeter, disk, entries, found)
    return plan._replace(accepted_once=accepted)


BACKEND = Backend(
    examine,
    compile_plan,
    confines_to_proxy=lambda: True,
    must_hold=_MUST_HOLD,
    needs=gaps.RESTRICTED_NEEDS,
    identity=identity,
)
