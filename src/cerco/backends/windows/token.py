"""`windows-token`: the user's own token, restricted in what it writes. No administrator."""

from cerco.backends.windows import gaps, grants
from cerco.backends.windows.plan import WindowsPlan, assemble, refuse_review, require_windows
from cerco.core.backend import Backend, Overlay
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter

_MUST_HOLD = ("cleanup", "files.read", "protected", "process.memory", "process.cpu", "ui.display")


def examine() -> str:
    require_windows("windows-token")
    return "a write-restricted token"


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> WindowsPlan:
    refuse_review("windows-token", overlay)
    entries = grants.write_entries(perimeter, disk)
    return assemble("windows-token", perimeter, disk, entries, gaps.for_token(perimeter, disk))


BACKEND = Backend(examine, compile_plan, must_hold=_MUST_HOLD, needs=gaps.RESTRICTED_NEEDS)
