"""`windows-account`: a dedicated account behind the firewall, made by `cerco setup`."""

import sys

from cerco.backends.windows import firewall, gaps, grants
from cerco.backends.windows.plan import (
    WindowsPlan,
    assemble,
    own_programs,
    refuse_review,
    require_windows,
)
from cerco.core.backend import Backend, Overlay
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter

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
    if sys.platform == "win32":
        from cerco.backends.windows import world_writable
        from cerco.backends.windows.state import WindowsState

        open_places, state = world_writable.open_drives_and_top_folders(), WindowsState()
        if state.machine.account():
            open_places = world_writable.left_open(open_places, state)
    entries = grants.write_entries(perimeter, disk)
    entries += grants.account_entries(perimeter, disk, own_programs(disk))
    found = gaps.for_account(perimeter, disk, open_places)
    return assemble("windows-account", perimeter, disk, entries, found)


def accepted_once() -> tuple[str, ...]:
    if sys.platform == "win32":
        from cerco.backends.windows.state import WindowsState

        if account := WindowsState().machine.account():
            return account.accepted
    return ()


BACKEND = Backend(
    examine,
    compile_plan,
    confines_to_proxy=lambda: True,
    proxy_ports=firewall.PROXY_PORTS,
    accepted_once=accepted_once,
    must_hold=_MUST_HOLD,
    needs=gaps.RESTRICTED_NEEDS,
    identity=identity,
)
