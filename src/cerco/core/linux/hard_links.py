"""Parting the workspace's installed packages from the host's stores.

pnpm, Bun, uv and conda install a file as a hard link to their store. The workspace is writable, so
a command could change the store through that link, and with it every other project of the person's.
No mount can forbid that and still let the tools work. So before any command runs, each such file is
replaced by a copy of itself. A tree is looked at again only when a tool has installed into it.
"""

import contextlib
import marshal
import os
import stat
import sys
from collections import Counter
from collections.abc import Collection, Iterator

from cerco.core.host.files import Descriptor, open_folder, open_regular, read_small, replace_file
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import printable, say, shell_word
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_RECORD = "unlinked"
_LINKING_LAYOUTS = (".pnpm", ".bun")

Stamp = list[tuple[str, int, int]]  # folders, each with its inode and change time
Linked = tuple[str, str, os.stat_result]  # a folder, and the name and status of a file in it


def copy_linked_packages(
    perimeter: Perimeter, marks: Collection[str], folders: Collection[str]
) -> None:
    """`marks` are those of the workspace's `folders` by which an installation is known."""
    outermost = {mark for mark in marks if not any(each in marks for each in ancestors(mark))}
    trees = {mark: _tree_of(mark) for mark in outermost if perimeter.rules.is_writable(mark)}
    try:
        seen = marshal.loads(read_small(f"{perimeter.kept_folder}/{_RECORD}", 1 << 26))
    except (OSError, ValueError, EOFError):
        seen = {}
    stamps = {mark: _stamp(mark) for mark in trees}
    if stamps == seen:
        return
    for mark, tree in trees.items():
        if stamps[mark] != seen.get(mark) and _may_have_links(mark):
            _copy_tree(tree, [each for each in folders if is_within(each, tree)], perimeter)
            stamps[mark] = _stamp(mark)
    replace_file(f"{perimeter.kept_folder}/{_RECORD}", marshal.dumps(stamps))


def _tree_of(mark: str) -> str:
    return parent_of(mark) if name_of(mark) == "conda-meta" else mark


def _stamp(mark: str) -> Stamp:
    """An install adds an entry to the folder itself, to a scope in it, or to pnpm's own."""
    stamp = []
    with contextlib.suppress(OSError):
        inner = os.listdir(mark) if name_of(mark) == "node_modules" else []
        for name in ["", *sorted(n for n in inner if n[0] == "@" or n in _LINKING_LAYOUTS)]:
            status = os.lstat(f"{mark}/{name}")
            stamp.append((name, status.st_ino, status.st_ctime_ns))
    return stamp


def _may_have_links(mark: str) -> bool:
    """npm, Yarn and pip make copies. One file of each package tells, which spares the walk."""
    with contextlib.suppress(OSError):
        names = os.listdir(mark)
        if name_of(mark) == "conda-meta" or any(name in _LINKING_LAYOUTS for name in names):
            return True
        if name_of(mark) == "site-packages":
            return any(_is_linked(f"{mark}/{n}/METADATA") for n in names if n.endswith("-info"))
        for scope in [name for name in names if name[0] == "@"]:
            with contextlib.suppress(OSError):
                names += [f"{scope}/{name}" for name in os.listdir(f"{mark}/{scope}")]
        return any(_is_linked(f"{mark}/{name}/package.json") for name in names)
    return False


def _is_linked(path: str) -> bool:
    try:
        return os.lstat(path).st_nlink > 1
    except OSError:
        return False


def _copy_tree(tree: str, folders: list[str], perimeter: Perimeter) -> None:
    linked = [each for folder in folders for each in _linked_in(folder)]
    names_here = Counter(status.st_ino for _, _, status in linked)
    shared = [
        (folder, name, status)
        for folder, name, status in linked
        if status.st_nlink > names_here[status.st_ino]
        and perimeter.rules.is_writable(f"{folder}/{name}")
    ]
    if not shared:
        return
    short, size = printable(perimeter.short(tree)), sum(status.st_size for *_, status in shared)
    what = f"{len(shared):,} files ({size / 1e6:,.0f} MB) in {short} that are hard links to a store"
    try:
        room = os.statvfs(tree)
        if 2 * size > room.f_bavail * room.f_frsize:
            raise OSError(0, "that would take over half of the free space")
        say(f"copying {what}, so that no command can change the store")
        for folder, name, _ in shared:
            with contextlib.suppress(FileNotFoundError), open_folder(folder) as fd:
                _replace_by_copy(name, fd)
    except OSError as error:
        raise SandboxError(
            f"cannot copy {what} ({error.strerror}), and a command could change the store through "
            f"them. Mend that, or make the folder read-only: --read {shell_word(short)}"
        ) from None


def _linked_in(folder: str) -> Iterator[Linked]:
    """Only files that a command could write, or could make writable."""
    user = os.geteuid()
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            is_open = status.st_uid == user or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and is_open:
                yield folder, entry.name, status


def _replace_by_copy(name: str, folder: int) -> None:
    """Another sandbox may be at work here, so both files are reached by their descriptors."""
    import shutil

    scratch = f".cerco-{os.urandom(6).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        open_regular(name, dir_fd=folder) as source,
        Descriptor(os.open(scratch, flags, 0o600, dir_fd=folder)) as copy,
    ):
        try:
            shutil.copy2(f"/proc/self/fd/{source}", f"/proc/self/fd/{copy}")
            os.rename(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(scratch, dir_fd=folder)
            raise
