"""From one of Cerco's paths, or a name beneath a folder, to a handle and a POSIX status."""

import contextlib
import errno
import msvcrt
import os
import posixpath
import stat
import sys
from collections.abc import Iterator

from cerco.windows_host import nt, reparse, winpaths

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

Name = str | bytes

# Windows has three kinds of link and no permission bits, so those bits tell which kind it is.
JUNCTION, FOLDER_LINK, FILE_LINK = (stat.S_IFLNK | bits for bits in (0o755, 0o775, 0o777))


def current_folder() -> str:
    return winpaths.internal(os.getcwd())


def absolute(path: str) -> str:
    """Raises ValueError, as `winpaths.internal` does."""
    path = winpaths.internal(path)
    if path != "/" and not winpaths.is_internal(path):
        here = current_folder()
        path = winpaths.root_of(here) + path if path.startswith("/") else f"{here}/{path}"
    return path


def place_of(name: Name, dir_fd: int | None) -> tuple[int | None, str]:
    """A folder's handle or None, and the name as the kernel wants it."""
    text = os.fsdecode(name)
    if dir_fd is not None:
        # A backslash would pass through whatever is there, and a colon names a stream.
        if text in ("", "..") or any(char in text for char in "\\/:"):
            raise OSError(errno.EINVAL, "Not a file's name")
        return msvcrt.get_osfhandle(dir_fd), "" if text == "." else text
    with contextlib.suppress(ValueError):
        if text and winpaths.is_internal(path := absolute(text)):
            root = winpaths.root_of(path)  # which ".." must not leave
            path = root + posixpath.normpath("/" + path[len(root) :].lstrip("/")).rstrip("/")
            return None, "\\??" + winpaths.literal(path)[3:]
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))


@contextlib.contextmanager
def naming(name: Name) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = name
        raise


@contextlib.contextmanager
def opened(
    name: Name | int,
    dir_fd: int | None = None,
    access: int = 0,
    options: int = nt.FILE_OPEN_REPARSE_POINT,
    disposition: int = nt.FILE_OPEN,
) -> Iterator[int]:
    """A handle for the block; by default of a link itself. A descriptor lends its own."""
    if isinstance(name, int):
        yield msvcrt.get_osfhandle(name)
        return
    with naming(name):
        handle = nt.create(*place_of(name, dir_fd), access, disposition, options)
        try:
            yield handle
        finally:
            nt.close(handle)


def mode_of(facts: nt.FileInformation) -> int:
    is_folder = facts.attributes & nt.FILE_ATTRIBUTE_DIRECTORY
    if facts.tag == reparse.IO_REPARSE_TAG_MOUNT_POINT:
        return JUNCTION
    if reparse.is_link(facts.tag):
        return FOLDER_LINK if is_folder else FILE_LINK
    if is_folder:
        return stat.S_IFDIR | 0o755
    return stat.S_IFREG | (0o444 if facts.attributes & nt.FILE_ATTRIBUTE_READONLY else 0o644)


def status_of(handle: int) -> os.stat_result:
    """Unlike Python's own, its `st_ctime` is the time of the last change, not of creation."""
    facts = nt.information_of(handle)
    times = {"st_atime": facts.written, "st_mtime": facts.written, "st_ctime": facts.changed}
    fields = (mode_of(facts), facts.number, facts.volume, facts.links, 0, 0, facts.size)
    exact: dict[str, float] = {name: time / 1e9 for name, time in times.items()}
    exact |= {f"{name}_ns": time for name, time in times.items()}
    return os.stat_result((*fields, *(time // 10**9 for time in times.values())), exact)
