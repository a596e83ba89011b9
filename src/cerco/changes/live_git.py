"""What git's present configuration makes executable, which may be more than when a run began."""

import os
from typing import NamedTuple

from cerco.changes.boundary import Boundary
from cerco.changes.errors import ChangesError
from cerco.errors import PolicyError
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import is_within, name_of
from cerco.policy.loader.git import GUARDED_NAMES, discover


class LiveGit(NamedTuple):
    """Only what the run's boundary does not name."""

    roots: list[bytes]
    executed: list[bytes]


def live_git(boundary: Boundary, disk: Disk) -> LiveGit:
    workspace = boundary.workspace
    try:
        layout = discover(workspace, Host.current(), disk)
    except PolicyError as error:
        raise ChangesError(f"cannot tell what git would run: {error}") from None

    def inside(paths: list[str]) -> list[bytes]:
        found = (path for path in paths if path != workspace and is_within(path, workspace))
        return [os.fsencode(path[len(workspace) + 1 :]) for path in found]

    def is_judged_anyway(path: str) -> bool:
        is_in_git = any(is_within(path, root) for root in layout.roots)
        return name_of(path) == ".git" or (is_in_git and name_of(path) in GUARDED_NAMES)

    steps = [step for real, links in map(disk.resolve, layout.executed) for step in (real, *links)]
    executed = inside([step for step in steps if not is_judged_anyway(step)])
    return LiveGit(
        [root for root in inside(layout.roots) if root not in boundary.git_roots],
        [path for path in executed if path not in boundary.levels],
    )
