"""Finding the bubblewrap program, and what it can do on this machine."""

from __future__ import annotations

import os
import sys

from cerco.core.backend import UnavailableError
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.host.text import printable
from cerco.core.linux.bwrap_arguments import FOR_INIT, NAMESPACES
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError

_INSTALL = "Install it: `cerco setup`, or `sudo apt install bubblewrap` (or dnf, pacman, apk)."


def find_bubblewrap(perimeter: Perimeter | None = None) -> str:
    if sys.platform != "linux":
        raise UnavailableError("bubblewrap runs only on Linux", "Leave out --backend.")
    named = os.environ.get("CERCO_BWRAP")
    for path in [named] if named else [f"{folder}/bwrap" for folder in SYSTEM_FOLDERS]:
        if path.startswith("/") and os.path.isfile(path) and os.access(path, os.X_OK):
            real, links = Disk().resolve(path)
            if perimeter and any(map(perimeter.rules.is_writable, (real, *links))):
                raise BackendError(
                    f"{printable(path)} lies in a folder that the policy makes writable, so an "
                    "agent could replace it. Narrow that grant, or pass --backend landlock."
                )
            return real
    if named:
        raise UnavailableError(
            f"CERCO_BWRAP names {printable(named)}, which is not a program",
            "Set CERCO_BWRAP to the absolute path of bwrap, or unset it.",
        )
    raise UnavailableError("bubblewrap is not installed", _INSTALL)


def check_namespaces(program: str) -> str:
    """Returns its version. Raises UnavailableError if it cannot work here whatever the policy."""
    from cerco.core.linux import bundle
    from cerco.core.linux.remedies import namespace_remedy

    argv = [program, *NAMESPACES, *FOR_INIT]
    with Descriptor(bundle.error_log()) as log:
        if bundle.reap(bundle.start_program([*argv, "--", program, "--version"], [log, log])):
            words = bundle.last_error_line(log).removeprefix("bwrap: ").split(", likely")[0]
            problem = f"bubblewrap cannot make namespaces ({printable(words)})"
            raise UnavailableError(problem, str(namespace_remedy(program))) from None
        return bundle.last_error_line(log)
