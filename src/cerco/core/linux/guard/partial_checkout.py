"""Detects a `git checkout` that could not write every file, and rolls back those that it wrote.

If a file is read-only, as those above a subfolder are, `git checkout` prints an error and succeeds
all the same. The file then looks modified, and the next `commit -a` reverts the branch's change. So
such an index is refused, and git fails before it moves HEAD. The same goes for a read-only file
that Landlock lets git write, and that the guard puts back. `git stash` saves first and resets
afterwards, so it is stopped while it is still saving.

Git does not take a failed checkout back, and the next `commit -a` would record half of it. Its
index is still the old one, though, and its lock tells when it began. So a file that has changed
since then, and holds something that git has stored, gets what that index has. No work can be lost
by this, as git has every version that is replaced.
"""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from cerco.core.git.checkouts import data_of
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.git.index_marks import IndexEntry, differences, entries_of
from cerco.core.git.objects import GitObjects
from cerco.core.git.refs import head_of
from cerco.core.host.files import read_small
from cerco.core.host.paths import ancestors, is_within
from cerco.core.judge.git_history import is_stored
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import Version
from cerco.core.linux.git_command import git_command_of, parent_of_process
from cerco.core.linux.init.kernel import AT_FDCWD, AT_SYMLINK_NOFOLLOW, libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

UNKNOWN = b"unknown"  # for the blob of a commit that cannot be read
_NO_STATUS = bytes(24)  # how an entry begins if git has not seen its file
STATX_BTIME = 0x800  # linux/stat.h
_BTIME_AT = 80  # in struct statx
_ODD_NAMES = frozenset((b"", b".", b"..", b".git"))  # only an index that was made by hand has them


class CheckoutState(NamedTuple):
    """What a repository had checked out."""

    index_file: bytes
    head: bytes | None


def snapshot_of(git_folder: str) -> CheckoutState:
    return CheckoutState(read_index(git_folder), head_of(git_folder, data_of(git_folder)))


def read_index(git_folder: str, name: str = "index") -> bytes:
    try:
        return read_small(f"{git_folder}/{name}", LARGEST_INDEX)
    except OSError:
        return b""


def unwritten_files(
    top: str,
    git_folder: str,
    before: CheckoutState,
    new: bytes,
    may_change: Callable[[str], bool],
    undone: Collection[str],
) -> Iterator[str]:
    """The files that a new index changes, and that git could not change.

    `undone` has the files and folders that git could change, and that have been put back since.
    """
    old = before.index_file
    is_alike = _NO_STATUS not in new and (old[:12], len(old)) == (new[:12], len(new))
    if not old or not new or (is_alike and not undone and not _may_be_split(git_folder)):
        return  # the usual refresh must stay cheap
    for name, earlier, later in differences(git_folder, old, new):
        path, blob = f"{top}/{os.fsdecode(name)}", later and later.blob
        if may_change(path) or blob == (earlier and earlier.blob):
            continue
        is_undone = any(each in undone for each in (path, *ancestors(path)))
        is_behind = is_undone or _is_unwritten(path, earlier, later)
        if is_behind and blob != committed(git_folder, before.head, name):  # or it is unstaged
            yield path


def to_be_stashed(top: str, git_folder: str, index: str, pid: int) -> Iterator[str]:
    """The files that `git stash` has read into an index of its own, and is going to reset."""
    if ["stash", "create"] in (git_command_of(pid)[:2], git_command_of(parent_of_process(pid))[:2]):
        return
    own = read_index(git_folder)
    changes = list(differences(git_folder, own, read_index(git_folder, index)))
    # The untracked files get an index to themselves, which lacks all that is tracked.
    has_tracked = sum(later is None for _, _, later in changes) < int.from_bytes(own[8:12])
    for name, earlier, later in changes:
        path = f"{top}/{os.fsdecode(name)}"
        if later is None:
            if has_tracked and earlier and not earlier.is_skipped and not os.path.lexists(path):
                yield path
        elif not later.is_submodule and (earlier is None or earlier.blob != later.blob):
            yield path


def _may_be_split(git_folder: str) -> bool:
    return any(name.startswith("sharedindex.") for name in os.listdir(git_folder))


def _is_unwritten(path: str, earlier: IndexEntry | None, later: IndexEntry | None) -> bool:
    if any(each and (each.is_skipped or each.is_submodule) for each in (earlier, later)):
        return False
    if later is None or earlier is None:
        return os.path.lexists(path) == (later is None)
    return not later.has_status


def committed(git_folder: str, head: bytes | None, name: bytes) -> bytes | None:
    """The blob that the commit `head` has under this name, None if it has none, or `UNKNOWN`."""
    objects = GitObjects(data_of(git_folder))
    try:
        commit = head and objects.commit(head)
        entry = objects.entry(commit[0], name) if commit else (0, UNKNOWN)
    except LookupError:
        return UNKNOWN
    return entry and entry[1]


def files_to_roll_back(
    top: str, git_folder: str, changed_folders: Iterable[str], removed: Iterable[str]
) -> Iterator[tuple[str, Version | None]]:
    """Each file with its earlier version, or None if it is new. Git tried to remove `removed`."""
    since = _birth_of(f"{git_folder}/index.lock")
    data, tree = data_of(git_folder), DiskTree()
    if not (entries := entries_of(git_folder, read_index(git_folder))):
        return  # or every file would seem new
    plain = (each for each in entries if _ODD_NAMES.isdisjoint(each.name.lower().split(b"/")))
    tracked = {f"{top}/{os.fsdecode(each.name)}": each for each in plain}
    folders = {each for each in changed_folders if _belongs_to(each, top)}
    folders = {each for each in folders if _changed_at(each) >= since}
    written = [
        path
        for folder in folders
        for path in (f"{folder}/{name}" for name in tree.names(folder))
        if _changed_at(path) >= since and (now := tree.version(path)) and is_stored(data, now)
    ]
    # What is new goes first, since it may have taken the place of a folder.
    yield from ((path, None) for path in written if path not in tracked)
    objects = GitObjects(data)
    for path in (*written, *sorted(each for each in removed if not os.path.lexists(each))):
        if path in tracked and (version := _checked_out(tracked[path], objects)):
            yield path, version


def _belongs_to(folder: str, top: str) -> bool:
    """Whether the folder is in this work tree, and neither git's own nor in a submodule."""
    between = (each for each in (folder, *ancestors(folder)) if len(each) > len(top))
    is_nested = any(os.path.lexists(f"{each}/.git") for each in between)
    return is_within(folder, top) and "/.git/" not in f"{folder}/" and not is_nested


def _birth_of(path: str) -> int:
    """A file's time of birth in nanoseconds, or its change time where that is not kept."""
    status = bytearray(256)
    libc("statx", AT_FDCWD, os.fsencode(path), AT_SYMLINK_NOFOLLOW, STATX_BTIME, status)
    if not int.from_bytes(status[:4], "little") & STATX_BTIME:
        return os.lstat(path).st_ctime_ns
    seconds, nanoseconds = struct.unpack_from("<qI", status, _BTIME_AT)
    return int(seconds * 1_000_000_000 + nanoseconds)


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0


def _checked_out(entry: IndexEntry, objects: GitObjects) -> Version | None:
    """The file that git would write for this entry. None if unsure, as after a filter."""
    if entry.is_skipped or entry.is_submodule or not entry.is_merged:
        return None
    _, content = objects.read(entry.blob) or (b"", None)
    if content and entry.size == len(content) + content.count(b"\n"):
        content = content.replace(b"\n", b"\r\n")  # as `core.autocrlf` checks it out
    if content is None or entry.size not in (0, len(content)):
        return None
    if stat.S_ISLNK(entry.mode):
        return Version("link", content)
    return Version("file", content, entry.mode & 0o777)
