"""Finishing what a killed process left undone. Every sandbox calls this, so it imports little.

Work under way has a file in one folder, locked by its process and holding the workspace's path.
"""

import os

from cerco.host import fs
from cerco.host.folders import Host

UNFINISHED = "changes/unfinished"


def finish_interrupted(host: Host) -> list[str]:
    """Returns lines for stderr."""
    folder = f"{host.state_folder}/{UNFINISHED}"
    try:
        names = fs.listdir(folder)
    except OSError:
        return []
    workspaces = {abandoned_workspace(f"{folder}/{name}") for name in names}
    lines = []
    # One that is missing may be on a drive that will be back.
    for workspace in sorted(filter(fs.path.isdir, filter(None, workspaces))):
        from cerco.changes.locking import recover_workspace

        lines += recover_workspace(host.state_folder, workspace)
    return lines


def abandoned_workspace(marker: str) -> str | None:
    """None while the marker's process lives."""
    from cerco.host import locks

    try:
        with open(marker, "rb", opener=fs.open) as file:
            locks.flock(file.fileno(), locks.LOCK_SH | locks.LOCK_NB)
            return os.fsdecode(file.read())
    except OSError:
        return None
