"""Rolls back the files that a checkout had already written when it failed on a protected one.

Git does not take such a checkout back, and the next `commit -a` would record half of it. Its index
is still the old one, though, and its lock tells when it began. So a file that has changed since
then, and holds something that git has stored, gets what that index has. No work can be lost by
this, as git has every version that is replaced.
"""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator

from cerco.core.git.checkouts import data_of
from cerco.core.git.index_marks import IndexEntry, entries_of
from cerco.core.git.objects import GitObjects
from cerco.core.host.paths import ancestors, is_within
from cerco.core.judge.git_history import is_stored
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.partial_checkout import read_index
from cerco.core.linux.init.kernel import AT_FDCWD, AT_SYMLINK_NOFOLLOW, libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

STATX_BTIME = 0x800  # linux/stat.h
_BTIME_AT = 80  # in struct statx
_ODD_NAMES = frozenset((b"", b".", b"..", b".git"))  # only an index that was made by hand has them


def files_to_roll_back(
    top: str, git_folder: str, changed_folders: Iterable[str], removed: Iterable[str]
) -> Iterator[tuple[str, Version | None]]:
    """Each file with its earlier version, or None if it is new. Git tried to remove `removed`."""
    since, data, tree = _birth_of(f"{git_folder}/index.lock"), data_of(git_folder), DiskTree()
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
    """Not among git's data, and not in a submodule."""
    between = (each for each in (folder, *ancestors(folder)) if len(each) > len(top))
    is_nested = any(os.path.lexists(f"{each}/.git") for each in between)
    return is_within(folder, top) and "/.git/" not in f"{folder}/" and not is_nested


def _birth_of(path: str) -> int:
    """In nanoseconds. Where the file system does not keep it, its change time stands in."""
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
    """None also if a filter had made the file differ from its blob."""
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
