"""The other names by which Windows reaches a file."""

import contextlib
import errno
import os
import sys

from cerco.host import winpaths
from cerco.host.windows import fs, handles, nt

assert sys.platform == "win32"


def is_above_shares(path: str) -> bool:
    """Whether it is "/", or a step on the way from there to a share. No call can look at those."""
    return path == "/" or (winpaths.is_share(path + "/") and path.count("/") < 3)


def link_target(path: str) -> str:
    try:
        return winpaths.internal(os.fsdecode(fs.readlink(os.fsencode(path))))
    except ValueError:
        raise PermissionError(errno.EACCES, "It leads to a volume with no letter", path) from None


def drive_target(drive: str) -> str:
    """The folder or share that `subst` or `net use` gave this letter; empty for a real drive."""
    with contextlib.suppress(OSError, ValueError), handles.opened(drive, None, 0, 0) as handle:
        real = winpaths.internal(nt.final_path(handle))
        return "" if real == drive else real
    return ""


def long_name(folder: str, name: str) -> str | None:
    """The name on disk, for one in another case or in its 8.3 form."""
    if not winpaths.is_internal(folder) or is_above_shares(folder):
        return None
    if any(char in name for char in '*?<>"'):  # wildcards to the kernel, and in no file's name
        return None
    with (
        contextlib.suppress(OSError),
        handles.opened(folder, None, nt.FILE_LIST_DIRECTORY, nt.FILE_DIRECTORY_FILE) as handle,
    ):
        found = nt.names_in(handle, name)
        return name if name in found else next(iter(found), None)
    return None
