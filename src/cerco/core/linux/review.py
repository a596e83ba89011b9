"""Checks that a bubblewrap plan can run under `--review`, with an overlay on the workspace."""

from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.linux.mounts import Mount
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable
from cerco.errors import BackendError

INSTEAD = "Use --checkpoint, which lets you undo the changes afterwards."


def check_reviewable(perimeter: Perimeter, mounts: list[Mount]) -> None:
    for action, path, _ in mounts:
        # This comes from the host, and so would lead past the overlay.
        if action in ("write", "pin") and is_within(path, perimeter.workspace):
            raise BackendError(
                f"--review cannot hold back changes to {printable(perimeter.short(path))}, which "
                f"is writable within a folder that is not. {INSTEAD}"
            )


def not_mounted(error: Exception) -> BackendError:
    return BackendError(
        "--review cannot have its overlay here: that takes a state folder on a local "
        f"file system and no mounts in the workspace ({error}) {INSTEAD}"
    )


def left_to_guard(perimeter: Perimeter) -> Perimeter:
    """No change reaches the real workspace, so any change there is the person's own.

    A hidden name is still watched: if the host makes it, it shows through the overlay.
    """

    def is_outside(path: str) -> bool:
        return not is_within(path, perimeter.workspace)

    return perimeter._replace(
        rules=RuleTable(r for r in perimeter.rules if r.level != "read" or is_outside(r.path)),
        protected_links={p: name for p, name in perimeter.protected_links.items() if is_outside(p)},
        git_roots=tuple(filter(is_outside, perimeter.git_roots)),
        judged=tuple(filter(is_outside, perimeter.judged)),
    )
