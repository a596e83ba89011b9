"""The other names by which Windows reaches a file."""

import contextlib
import errno
import os
import sys

from cerco.windows_host import fs, handles, nt, winpaths

if sys.platform != "win32":
    raise ImportError("this module needs Windows")


def is_above_shares(path: str) -> bool:
    """Whether it is "/", or a step on the way from there to a share. No call can look at those."""
    return path == "/" or (winpaths.is_share(path + "/") and path.count("/") < 3)


def link_target(path: str) -> str:
    try:
        target = winpaths.internal(os.fsdecode(fs.readlink(os.fsencode(path))))
    except ValueError:
        raise PermissionError(errno.EACCES, "It leads to a volume with no letter", path) from None
    return fs.path.join(path, target) if target.startswith("/") else target  # it may lack a drive


def drive_target(drive: str) -> str:
    """The folder or share that `subst` or `net use` gave this letter; empty for a real drive."""
    with contextlib.suppress(OSError, ValueError), handles.opened(drive, None, 0, 0) as handle:
        real = winpaths.internal(nt.final_path(handle))
        return "" if real == drive else real
    return ""


def long_name(folder: str, name: str) -> str | None:
    if winpaths.is_internal(folder) and not is_above_shares(folder):
        with contextlib.suppress(OSError):
            return fs.spelling_of(f"{folder}/{name}")
    return None
