"""`os.path`, for Cerco's paths."""

import contextlib
import os
import posixpath
import stat
import sys
from posixpath import basename, dirname, normpath, relpath, split

from cerco.windows_host import handles, nt, winpaths

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

__all__ = ["basename", "dirname", "normpath", "relpath", "split"]

samestat = os.path.samestat


def join(folder: str, *paths: str) -> str:
    """Those after the first may be written in any of Windows' ways."""
    for path in paths:
        with contextlib.suppress(ValueError):  # what names no file is then a name that is not there
            path = winpaths.internal(path)
        if path.startswith("/") and not winpaths.is_internal(path):
            path = winpaths.root_of(folder) + path.rstrip("/")
        folder = posixpath.join(folder, path)
    return folder


def expanduser(path: str) -> str:
    return os.path.expanduser(path)


def _mode(path: str, options: int = 0) -> int:
    try:
        with handles.opened(path, None, 0, options) as handle:
            return handles.mode_of(nt.information_of(handle))
    except OSError:
        return stat.S_IFDIR if path == "/" else 0


def exists(path: str) -> bool:
    return bool(_mode(path))


def lexists(path: str) -> bool:
    return bool(_mode(path, nt.FILE_OPEN_REPARSE_POINT))


def isdir(path: str) -> bool:
    return stat.S_ISDIR(_mode(path))


def isfile(path: str) -> bool:
    return stat.S_ISREG(_mode(path))


def islink(path: str) -> bool:
    return stat.S_ISLNK(_mode(path, nt.FILE_OPEN_REPARSE_POINT))
