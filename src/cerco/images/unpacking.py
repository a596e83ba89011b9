"""Writing a tree of layers out as a folder.

Everything belongs to the one user that a sandbox has, so nothing is setuid, and every folder is
open to its owner. Each path is made once, in a folder that was made here, so no link is followed.
"""

import filecmp
import os
import shutil
import stat
import sys
from collections.abc import Iterator

from cerco.images import room
from cerco.images.layers import ImageFile, ImageFolder

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_LOOK_EVERY = 1 << 20  # bytes, between looks at the free space
_BLOCK = 4096


def unpack(top: ImageFolder, root: str, similar: str | None = None) -> int:
    """Returns its size. A file that `similar`, another root, has too is shared with that."""
    os.mkdir(root, 0o755)
    folders, size, next_look = [(root, top)], 0, 0
    first_paths: dict[ImageFile, str] = {}
    for path, entry, twin in _walk(top, root, similar):
        taken = _BLOCK + (entry.member.size if isinstance(entry, ImageFile) else 0)
        size += taken
        if size > next_look:
            room.check_free_space(root, taken)
            next_look = size + _LOOK_EVERY
        if isinstance(entry, ImageFolder):
            os.mkdir(path, 0o700)
            folders.append((path, entry))
        elif entry in first_paths:
            os.link(first_paths[entry], path, follow_symlinks=False)
        else:
            first_paths[entry] = path
            _write(entry, path)
            if twin and entry.member.isreg():
                _share(twin, path)
    for path, folder in folders:
        os.chmod(path, folder.mode & 0o1777 | 0o700)
        _set_time(path, folder.modified)
    return size


def _walk(
    top: ImageFolder, root: str, similar: str | None
) -> Iterator[tuple[str, ImageFolder | ImageFile, str | None]]:
    """Each entry after its folder, with its path here and its path in the similar root."""
    pending = [(root, top, similar)]
    while pending:
        above, folder, other = pending.pop()
        if other and os.path.islink(other):
            other = None  # it could lead to the host's files
        for name, entry in folder.entries.items():
            path, twin = f"{above}/{name}", other and f"{other}/{name}"
            yield path, entry, twin
            if isinstance(entry, ImageFolder):
                pending.append((path, entry, twin))


def _write(leaf: ImageFile, path: str) -> None:
    member = leaf.member
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path, member.mode & 0o777)
    else:
        content = leaf.archive.extractfile(member)
        assert content is not None
        with content, open(path, "xb") as file:
            shutil.copyfileobj(content, file)
            os.fchmod(file.fileno(), member.mode & 0o777)
    _set_time(path, member.mtime)


def _set_time(path: str, seconds: float) -> None:
    seconds = seconds if 0 <= seconds < 1 << 34 else 0
    os.utime(path, (seconds, seconds), follow_symlinks=False)


def _share(twin: str, path: str) -> None:
    try:
        theirs, ours = os.lstat(twin), os.lstat(path)
    except OSError:
        return
    is_alike = (theirs.st_mode, theirs.st_mtime_ns) == (ours.st_mode, ours.st_mtime_ns)
    has_room = theirs.st_nlink < 30_000  # ext4 allows a file 65,000 names
    is_readable = ours.st_mode & stat.S_IRUSR
    if is_alike and has_room and is_readable and filecmp.cmp(twin, path, shallow=False):
        os.unlink(path)
        os.link(twin, path)
