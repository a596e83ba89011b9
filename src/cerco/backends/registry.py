"""The backends by name, in order of preference."""

import os
import sys

from cerco.activity.denials import Denial
from cerco.backends.protocol import Backend
from cerco.errors import UsageError
from cerco.host.text import did_you_mean, quoted

NAMES = ("bubblewrap", "landlock")


def backend_named(name: str) -> Backend:
    if name == "bubblewrap":
        from cerco.backends.linux import bubblewrap

        return bubblewrap
    if name == "landlock":
        from cerco.backends.linux import landlock

        return landlock
    raise UsageError(f"there is no backend {quoted(name)}. {did_you_mean(name, list(NAMES))}")


def recover(state_folder: str) -> list[Denial]:
    """Undo what a sandbox did to protected files before its host process died."""
    try:
        if sys.platform != "linux" or not os.listdir(f"{state_folder}/runs"):
            return []
    except OSError:
        return []
    from cerco.backends.linux.guard import journal

    return journal.recover(state_folder)
