"""Finishing what a killed process left undone. Every sandbox calls this, so it imports little.

Work under way has a file in one folder, locked by its process and holding the workspace's path.
"""

from __future__ import annotations

from cerco.core.host import fs
from cerco.core.host.folders import Host
from cerco.undo import UNFINISHED


def finish_interrupted(host: Host) -> list[str]:
    """Returns lines for stderr."""
    folder = f"{host.state_folder}/{UNFINISHED}"
    try:
        names = fs.listdir(folder)
    except OSError:
        return []
    if not names:
        return []
    from cerco.undo.markers import abandoned_workspace

    workspaces = {abandoned_workspace(f"{folder}/{name}") for name in names}
    lines = []
    # One that is missing may be on a drive that will be back.
    for workspace in sorted(filter(fs.path.isdir, filter(None, workspaces))):
        from cerco.undo.locking import recover_workspace

        lines += recover_workspace(host.state_folder, workspace)
    return lines
