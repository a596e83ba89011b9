"""`appcontainer`: no network, and no file that the policy does not name."""

from cerco.backends.windows import gaps, grants
from cerco.backends.windows.entries import ADD_FILES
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

_MUST_HOLD = ("cleanup", "files.globs", "process.deny_exec", "process.memory", "process.cpu")
_NEEDS = {"user32": "", "named pipes": gaps.CONTAINED_PIPES, "process pools": gaps.CONTAINED_PIPES}


def examine() -> str:
    require_windows("appcontainer")
    from cerco.backends.windows.win32.containers import require_containers

    require_containers()
    return "AppContainer"


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> WindowsPlan:
    refuse_review("appcontainer", overlay)
    entries = grants.container_entries(perimeter, disk, own_programs(disk))
    split = [each.path for each in entries if each.mask == ADD_FILES]
    warning = gaps.split_problem(perimeter, split[0]) if split else None
    found = gaps.for_container(perimeter, disk, split)
    return assemble("appcontainer", perimeter, disk, entries, found, warning)


BACKEND = Backend(examine, compile_plan, must_hold=_MUST_HOLD, needs=_NEEDS)
