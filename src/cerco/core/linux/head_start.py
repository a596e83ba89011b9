"""Starting bubblewrap and the init before the policy is known.

Their arguments do not depend on it, and the init waits for the host's orders. Booting takes as long
as all that the host has to do, so the two go side by side. This module imports almost nothing, so
that `cerco run` can call it first.
"""

import os
import sys

from cerco.core.linux import bundle
from cerco.core.linux.bwrap_arguments import FOR_INIT, NAMESPACES, SYSTEM_FOLDERS

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def boot(program: str, *, as_root: bool = False) -> bundle.Helper:
    """The init, under this bubblewrap."""
    user = ("--uid", "0", "--gid", "0") if as_root else ()
    return bundle.Helper(bundle.SERVER, wrapper=[program, *NAMESPACES, *user, *FOR_INIT, "--"])


class HeadStart:
    """It uses only the system's own bubblewrap, which a run under any policy would start too."""

    def __init__(self, *, as_root: bool = False) -> None:
        self._program, self._init = "", None
        path = next(filter(os.path.isfile, (f"{folder}/bwrap" for folder in SYSTEM_FOLDERS)), None)
        if path and not os.environ.get("CERCO_BWRAP"):
            try:
                self._program = os.path.realpath(path)
                self._init = boot(self._program, as_root=as_root)
            except OSError:
                return  # the backend tries again, and explains

    def take(self, program: str) -> bundle.Helper | None:
        if program != self._program:
            return None
        init, self._init = self._init, None
        return init

    def abandon(self) -> None:
        """End the init, unless it was taken."""
        if init := self.take(self._program):
            init.close()
