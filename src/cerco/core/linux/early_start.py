"""Starts bubblewrap and the init early, while the host is still loading the policy.

Their arguments do not depend on it, and the init waits for the host's orders. Booting takes as long
as all that the host has to do, so the two go side by side. This module imports almost nothing, so
that `cerco run` can call it first.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.linux import bundle
from cerco.core.linux.bwrap_arguments import FOR_INIT, NAMESPACES

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Each init that is booting, with its bubblewrap and whether it is root's. The key is the process
# and the thread that began it, since one thread makes the whole of a start.
_booting: dict[tuple[int, int], tuple[str, bool, bundle.Helper]] = {}


def begin(*, as_root: bool = False) -> None:
    """Start an init, but only under the system's own bubblewrap, which any run would start."""
    if _this_thread() in _booting or os.environ.get("CERCO_BWRAP"):
        return
    if path := next(filter(os.path.isfile, (f"{each}/bwrap" for each in SYSTEM_FOLDERS)), None):
        try:
            program = os.path.realpath(path)
            _booting[_this_thread()] = (program, as_root, _boot(program, as_root))
        except OSError:
            return  # `take` tries again, and the backend explains


def take(program: str, *, as_root: bool = False) -> bundle.Helper:
    """Returns an init under this bubblewrap: the one from `begin` if that suits, or a new one."""
    if _booting.get(_this_thread(), ())[:2] == (program, as_root):
        return _booting.pop(_this_thread())[2]
    return _boot(program, as_root)


def abandon() -> None:
    """End the init that `begin` started, unless it was taken."""
    if booting := _booting.pop(_this_thread(), None):
        booting[2].close()


def _boot(program: str, as_root: bool) -> bundle.Helper:
    user = ("--uid", "0", "--gid", "0") if as_root else ()
    return bundle.Helper(bundle.SERVER, wrapper=[program, *NAMESPACES, *user, *FOR_INIT, "--"])


def _this_thread() -> tuple[int, int]:
    return os.getpid(), get_ident()
