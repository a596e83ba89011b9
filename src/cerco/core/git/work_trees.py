"""Finding a work tree again after it has been moved, so that what is held in it can follow.

A linked worktree's or a submodule's git folder says where git has moved it. A nested repository
takes its git folder along, and `mv` tells git nothing, so those are known by their folder's inode.
"""

import contextlib
import os
import struct
import sys
from collections.abc import Iterator

from cerco.core.git.checkouts import git_folder_of, joined, pointer_to, read_config, work_trees_in
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor
from cerco.core.host.paths import ancestors, is_within, parent_of

if sys.platform == "linux":
    import fcntl

FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16  # linux/fs.h


def top_around(path: str, workspace: str) -> str | None:
    """The top of the nearest work tree around a path, unless that is the workspace's own."""
    inner = (each for each in ancestors(path) if each != workspace and is_within(each, workspace))
    return next((each for each in inner if os.path.lexists(f"{each}/.git")), None)


def identity_of(folder: str) -> str:
    """A folder's inode, with its generation, since a new folder often gets a removed one's inode.

    It is empty if the folder is gone, and on other systems than Linux.
    """
    if sys.platform == "linux":
        generation = bytearray(8)
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with contextlib.suppress(OSError), Descriptor(os.open(folder, flags)) as fd:
            with contextlib.suppress(OSError):  # not every file system counts them
                fcntl.ioctl(fd, FS_IOC_GETVERSION, generation)
            return f"{os.fstat(fd).st_ino} {generation.hex()}"
    return ""


def is_in_place(top: str, identity: str) -> bool:
    return not is_gone(top) and identity_of(top) in (identity, "")


def is_gone(top: str) -> bool:
    """An empty folder is gone, as after `git submodule deinit`. An unreadable one is not."""
    try:
        return not os.listdir(top)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def top_named_by(git_folder: str) -> str | None:
    """The work tree of a linked worktree's or a submodule's git folder, if it points back."""
    disk = Disk()
    if pointer := pointer_to(git_folder, disk):
        return parent_of(pointer)
    for name in ("config.worktree", "config"):
        for written in work_trees_in(read_config(f"{git_folder}/{name}")):
            top = disk.resolve(joined(git_folder, written)).path
            if git_folder_of(top, disk) == git_folder:
                return top
    return None


def tops_in(workspace: str) -> Iterator[str]:
    pending = [workspace]
    while pending:
        folder = pending.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == ".git":
                    yield folder
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
