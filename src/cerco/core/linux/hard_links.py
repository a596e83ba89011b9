"""Breaking the hard links that tools make between the workspace and the rest of the host.

pnpm, Bun, uv and conda install a file as a hard link to their store, and a local `git clone` links
its objects to those of its origin. The workspace is writable, so through such a link a command
could change the store or the other repository. No mount can forbid that and still let the tools
work. So before any command runs, each such file is replaced by a copy of itself. A tree is looked
at again only when a tool may have linked something in it.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
import stat
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from cerco.core.host.files import (
    Descriptor,
    draft_name,
    open_folder,
    open_regular,
    read_small,
    replace_file,
)
from cerco.core.host.light_typing import Any, NamedTuple
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import printable, say, shell_word
from cerco.core.linux.guard.discovery import have_changed, stamp_of
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_PACKAGE_MARKS = ("/node_modules", "/site-packages", "/conda-meta")
_LINKING_LAYOUTS = (".pnpm", ".bun")
_WORTH_TELLING = 1_000_000  # bytes

Stamp = list[tuple[str, int, int]]  # folders, each with its inode and change time


class LinkedFile(NamedTuple):
    folder: str
    name: str
    status: os.stat_result


def copy_linked_packages(perimeter: Perimeter, folders: Collection[str]) -> None:
    """`folders` are all of the workspace's. An installation is known by the name of one."""
    if not (marks := {each for each in folders if each.endswith(_PACKAGE_MARKS)}):
        return
    outermost = {mark for mark in marks if not any(each in marks for each in ancestors(mark))}
    trees = {mark: _tree_of(mark) for mark in outermost if perimeter.rules.is_writable(mark)}
    record = f"{perimeter.kept_folder}/unlinked"
    seen, stamps = _read_record(record), {mark: _stamp(mark) for mark in trees}
    if stamps == seen:
        return
    for mark, tree in trees.items():
        if stamps[mark] != seen.get(mark) and _may_have_links(mark):
            inside = [each for each in folders if is_within(each, tree)]
            is_done = _copy_trees({tree: inside}, perimeter)
            stamps[mark] = _stamp(mark) if is_done else []
    replace_file(record, marshal.dumps(stamps))


def copy_linked_objects(perimeter: Perimeter, git_folders: Collection[str]) -> None:
    """A clone, of the workspace or into it, links every file under `objects`.

    That changes each one's stamp, so one of them tells whether the rest need a look. Git LFS links
    only what a checkout needs, and more at each pull, so all of its files are looked at every time.
    """
    if not git_folders:
        return
    record = f"{perimeter.kept_folder}/unlinked-objects"
    seen, is_writable = _read_record(record), perimeter.rules.is_writable
    trees = [tree for each in git_folders if is_writable(tree := f"{each}/objects")]
    stamps = {tree: seen[tree] for tree in trees if tree in seen and not have_changed(seen[tree])}
    changed = {tree: _folders_in(tree) for tree in trees if tree not in stamps}
    large = {tree: _folders_in(tree) for tree in (f"{each}/lfs/objects" for each in git_folders)}
    is_done = True
    if any(any(_linked_in(each)) for folders in (changed | large).values() for each in folders):
        # The other names may be in another repository of the workspace, where they do no harm.
        is_done = _copy_trees({tree: _folders_in(tree) for tree in trees} | large, perimeter)
    for tree, folders in changed.items() if is_done else ():
        samples = _one_object(tree, folders) or folders or [tree]
        stamps[tree] = [(path, stamp_of(path)) for path in samples]
    if stamps != seen:
        replace_file(record, marshal.dumps(stamps))


def _read_record(path: str) -> Any:
    try:
        return marshal.loads(read_small(path, 1 << 26))
    except (OSError, ValueError, EOFError):
        return {}


def _folders_in(tree: str) -> list[str]:
    """The tree and its folders; none if a symbolic link is on the way, as it may lead anywhere."""
    if not os.path.isdir(tree) or os.path.realpath(tree) != tree:
        return []
    found = [tree]
    for folder in found:  # which grows meanwhile
        found += [entry.path for entry in _entries(folder) if entry.is_dir(follow_symlinks=False)]
    return found


def _one_object(tree: str, folders: list[str]) -> list[str]:
    """Picks one file to stand for all, if there is any. Git touches a pack's index least."""
    with_objects = [each for each in folders if parent_of(each) == tree and name_of(each) != "info"]
    for folder in sorted(with_objects, key=lambda each: name_of(each) != "pack"):
        if files := [e.path for e in _entries(folder) if e.is_file(follow_symlinks=False)]:
            return [min(files, key=lambda path: not path.endswith(".idx"))]
    return []


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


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


def _copy_trees(trees: Mapping[str, list[str]], perimeter: Perimeter) -> bool:
    """Copy the linked files in each tree's folders, unless all their names are writable and here.

    Returns False if links were left that are read-only now, but may be writable in a later run.
    """
    is_done, linked = True, defaultdict[str, list[LinkedFile]](list)
    for tree, folders in trees.items():
        for each in (file for folder in folders for file in _linked_in(folder)):
            if perimeter.rules.is_writable(f"{each.folder}/{each.name}"):
                linked[tree].append(each)
            else:
                is_done = False
    names_here = Counter(each.status.st_ino for files in linked.values() for each in files)
    for tree, files in linked.items():
        if shared := [f for f in files if f.status.st_nlink > names_here[f.status.st_ino]]:
            _copy_all(shared, tree, printable(perimeter.short(tree)))
    return is_done


def _copy_all(files: list[LinkedFile], tree: str, shown: str) -> None:
    size = sum(each.status.st_size for each in files)
    what = f"{size / 1e6:,.0f} MB of hard-linked files in {shown}"
    try:
        room = os.statvfs(tree)
        if 2 * size > room.f_bavail * room.f_frsize:
            raise OSError(0, "that would take over half of the free space")
        if size >= _WORTH_TELLING:
            say(
                f"copying {what}, so that no command can change the store or clone that shares them"
            )
        for folder, name, _ in files:
            with contextlib.suppress(FileNotFoundError), open_folder(folder) as fd:
                _replace_by_copy(name, fd)
    except OSError as error:
        raise SandboxError(
            f"cannot copy {what} ({error.strerror}), and a command could change the store or clone "
            f"that shares them. Mend that, or make the folder read-only: --read {shell_word(shown)}"
        ) from None


def _linked_in(folder: str) -> Iterator[LinkedFile]:
    """Yields only the files that a command could write, or could make writable."""
    user = os.geteuid()
    for entry in _entries(folder):
        with contextlib.suppress(OSError):  # it has gone meanwhile
            status = entry.stat(follow_symlinks=False)
            is_open = status.st_uid == user or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and is_open:
                yield LinkedFile(folder, entry.name, status)


def _replace_by_copy(name: str, folder: int) -> None:
    """Another sandbox may be at work here, so both files are reached by their descriptors."""
    import shutil

    draft = draft_name()
    try:
        with open_regular(name, dir_fd=folder) as source, _new_file(draft, folder) as copy:
            shutil.copy2(f"/proc/self/fd/{source}", f"/proc/self/fd/{copy}")
            if name.startswith("pack-"):  # git syncs a pack too, before it gives it its name
                os.fsync(copy)
            if not os.fstat(copy).st_nlink:
                os.link(f"/proc/self/fd/{copy}", draft, dst_dir_fd=folder)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        raise


def _new_file(name: str, folder: int) -> Descriptor:
    """The file gets no name unless the file system needs one (NFS), so a kill leaves nothing."""
    try:
        return Descriptor(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
    return Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
