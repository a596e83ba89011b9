"""The backends by name, in order of preference."""

import os
import sys

from cerco.activity.denials import Denial
from cerco.backends.protocol import Backend
from cerco.errors import SandboxError, UsageError
from cerco.host.text import did_you_mean, printable, quoted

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
        runs = os.listdir(f"{state_folder}/runs") if sys.platform == "linux" else []
        if not runs:
            return []
        from cerco.backends.linux.guard import journal

        return journal.recover(state_folder, runs)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SandboxError(
            f"cannot read Cerco's state in {printable(state_folder)} ({error.strerror}). Check the "
            "owner and mode of its folders, or set XDG_STATE_HOME to a folder of your own."
        ) from None
