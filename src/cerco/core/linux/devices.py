"""Keeping a sandbox that root has started from changing the host's device files.

Its commands own those files, and so need no capability to take `/dev/null` from every other program
with a `chmod`. They get files of their own for the same devices. Where none can be made, the
host's are mounted read-only, through which a device can still be written to.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Sequence

from cerco.core.linux.mounter import Step, steps_to_make_read_only
from cerco.core.linux.mounts import Mount

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_USUAL = ("null", "zero", "full", "random", "urandom", "tty")


def steps_to_protect_devices(mounts: Sequence[Mount], run_folder: str) -> list[Step]:
    """The steps that follow those of `mounts`."""
    granted = steps_to_make_read_only([each.path for each in mounts if each.action == "device"])
    if not os.statvfs(run_folder).f_flag & os.ST_NODEV:
        with contextlib.suppress(OSError):  # a container may forbid it
            return [*(_own(name, run_folder) for name in _USUAL), *granted]
    return [*steps_to_make_read_only([f"/dev/{name}" for name in _USUAL]), *granted]


def _own(name: str, run_folder: str) -> Step:
    path, node = f"/dev/{name}", f"{run_folder}/device-{name}"
    if not os.path.lexists(node):  # an earlier attempt to start may have made it
        os.mknod(node, stat.S_IFCHR, os.stat(path).st_rdev)
        os.chmod(node, 0o666)
    return ("device", path, (node,), False, None, "")
