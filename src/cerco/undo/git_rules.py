"""Which paths of a disposable sandbox's workspace git tracks or ignores, decided without git.

Each repository exists twice: the host's, which the patch is for, and the sandbox's copy, where a
command may have added files or patterns. The copy is read through the sandbox's own root, so that
its `.git` files lead where they lead for git inside, and never to a file that the sandbox cannot
see. No link is followed there, and every read is bounded.
"""

import bisect
import contextlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from cerco.core.git.checkouts import data_of, git_folder_of, read_config, tops_above
from cerco.core.git.index import HASH_LENGTHS, end_of, extensions_in, index_entries
from cerco.core.git.index_marks import entries_of
from cerco.core.host.disk import Disk
from cerco.core.host.files import BY_DESCRIPTOR, open_folder, read_small
from cerco.core.host.folders import Host
from cerco.core.policy.loader.git_ignores import own_ignore_patterns
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import ChangesError
from cerco.undo import gitignore
from cerco.undo.entries import joined
from cerco.undo.git_index import paths_in
from cerco.undo.gitignore import Pattern

LARGEST_IGNORE_FILE = 1 << 20
_LARGEST_POINTER = 8192
_MOST_INDEX_BYTES = 256 << 20  # of all the repositories together


class Places(NamedTuple):
    top: str  # on the host: the top of the workspace's repository, or else the workspace
    workspace: str  # on the host
    root: int  # a descriptor of the sandbox's root folder
    inside: str  # the workspace's path beneath that root
    excludes: bytes  # the person's own patterns, which hold in every repository


def places_of(perimeter: Perimeter, host: Host, root: int, inside: str) -> Places:
    workspace, disk = perimeter.workspace, Disk()
    top = next(iter(tops_above(workspace, host, disk)), workspace)
    # The patterns hold only where git inside has them too. An image gets none of the person's.
    has_image = perimeter.disposable and perimeter.disposable.image
    excludes = b"" if has_image else own_ignore_patterns(top, perimeter, host, disk)
    return Places(top, workspace, root, inside, excludes)


class _IndexReader:
    """Reads indexes within one limit, since a command can make any number of repositories."""

    def __init__(self) -> None:
        self._room = _MOST_INDEX_BYTES

    def paths(self, git_folder: str) -> list[bytes]:
        with contextlib.suppress(OSError), open_folder(git_folder) as folder:
            self._take(os.lstat("index", dir_fd=folder).st_size)
            index = read_small("index", _MOST_INDEX_BYTES, dir_fd=folder)
            shared_parts = list(_shared_parts_of(index))
            for name in shared_parts:
                self._take(os.lstat(name, dir_fd=folder).st_size)
            if shared_parts:
                paths = [entry.name for entry in entries_of(git_folder, index) or ()]
            else:
                paths = paths_in(index) or []
            self._take(sum(map(len, paths)))  # a compressed index spells more than it holds
            return paths
        return []

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ChangesError(
                "git's indexes in the workspace need more than 256 MiB, so what is tracked cannot "
                "be told. Remove the repositories that you do not need in the sandbox."
            )


class _Repository:
    def __init__(self, top: bytes, git_folders: Sequence[str], reader: _IndexReader) -> None:
        self._top, self._git_folders, self._reader = top, git_folders, reader

    @cached_property
    def _paths(self) -> list[bytes]:
        return sorted({path for each in self._git_folders for path in self._reader.paths(each)})

    def lists(self, path: bytes) -> bool:
        name = self._name_of(path)
        return self._first_from(name) == name

    def lists_within(self, folder: bytes) -> bool:
        start = self._name_of(folder) + b"/"
        return self._first_from(start).startswith(start)

    def _name_of(self, path: bytes) -> bytes:
        return path[len(self._top) :].removeprefix(b"/")

    def _first_from(self, name: bytes) -> bytes:
        at = bisect.bisect_left(self._paths, name)
        return self._paths[at] if at < len(self._paths) else b""


class FolderRules(NamedTuple):
    """What holds for the entries of one folder."""

    path: bytes  # from the outermost repository's top, which may lie above the workspace
    repositories: tuple[_Repository, ...] = ()
    on_host: Sequence[Pattern] | None = ()  # these two are None within an ignored folder
    inside: Sequence[Pattern] | None = ()
    has_modes: bool = True  # core.fileMode

    def is_tracked(self, name: bytes) -> bool:
        """Tells whether an index lists this entry, or something in it."""
        path = joined(self.path, name)
        return any(each.lists(path) or each.lists_within(path) for each in self.repositories)

    def counts(self, name: bytes, *, is_folder: bool, is_gone: bool) -> bool:
        """What the host ignores was never git's, so its removal is no change either."""
        path = joined(self.path, name)
        sides = (self.inside, self.on_host) if is_gone else (self.inside,)
        return not any(_ignores(each, path, is_folder) for each in sides) or self.is_tracked(name)

    def of_subfolder(self, name: bytes) -> "FolderRules":
        path = joined(self.path, name)
        return self._replace(
            path=path,
            on_host=None if _ignores(self.on_host, path, True) else self.on_host,
            inside=None if _ignores(self.inside, path, True) else self.inside,
        )

    def with_patterns(self, on_host: bytes, inside: bytes) -> "FolderRules":
        """Adds the content of an ignore file of this folder, as each side has it."""
        depth = self.path.count(b"/") + bool(self.path)
        parsed = {text: gitignore.parse(text, depth) for text in {on_host, inside}}
        return self._replace(
            on_host=None if self.on_host is None else [*self.on_host, *parsed[on_host]],
            inside=None if self.inside is None else [*self.inside, *parsed[inside]],
        )


class Repositories:
    def __init__(self, places: Places) -> None:
        self._places, self._reader, self._disk = places, _IndexReader(), Disk()

    def around_workspace(self) -> FolderRules:
        """Returns the rules that reach the workspace from outside it."""
        top, workspace = self._places.top, self._places.workspace
        alone = FolderRules(b"").with_patterns(self._places.excludes, self._places.excludes)
        if top == workspace:
            return alone
        rules = self._with_repository(alone, git_folder_of(top, self._disk), None)
        for name in workspace[len(top) + 1 :].split("/"):
            text = _read(f"{top}/{os.fsdecode(rules.path)}", ".gitignore", LARGEST_IGNORE_FILE)
            rules = rules.with_patterns(text, text).of_subfolder(os.fsencode(name))
        # A scratch folder may lie in a repository that ignores all of it, without being a part.
        return rules if _has_tracked_files(rules) else alone

    def at(self, path: bytes, rules: FolderRules, *, is_on_host: bool) -> FolderRules:
        """Returns the rules for a folder of the workspace that has a `.git`."""
        top = os.fsdecode(b"/" + path if path else b"")
        on_host = git_folder_of(self._places.workspace + top, self._disk) if is_on_host else None
        return self._with_repository(rules, on_host, self._git_folder(self._places.inside + top))

    def _with_repository(
        self, rules: FolderRules, on_host: str | None, inside: str | None
    ) -> FolderRules:
        folders = [each for each in (on_host, inside and self._beneath_root(inside)) if each]
        if not folders:
            return rules
        repositories = (*rules.repositories, _Repository(rules.path, folders, self._reader))
        if _has_tracked_files(rules):  # to the outer repository it is then a folder like any other
            return rules._replace(repositories=repositories)
        hosts, has_modes = b"", True
        if on_host:
            data = data_of(on_host)
            hosts = _read(self._disk.resolve(f"{data}/info").path, "exclude", LARGEST_IGNORE_FILE)
            has_modes = _has_modes(f"{data}/config")
        own = self._excludes(inside) if inside else None
        return (
            FolderRules(rules.path, repositories, has_modes=has_modes)
            .with_patterns(self._places.excludes, self._places.excludes)
            .with_patterns(hosts, hosts if own is None else own)
        )

    def _git_folder(self, top: str) -> str | None:
        """Returns the path, in the sandbox, of this work tree's git folder."""
        pointer = self._pointer(top, ".git").removeprefix("gitdir: ")
        folder = posixpath.join(top, pointer or ".git")
        with contextlib.suppress(OSError), open_folder(self._beneath_root(folder)):
            return folder
        return None

    def _excludes(self, git_folder: str) -> bytes | None:
        """Returns None if a link leads to the file. The host's copy then stands in for it."""
        info = posixpath.join(git_folder, self._pointer(git_folder, "commondir"), "info")
        try:
            with open_folder(self._beneath_root(info)) as folder:
                return read_small("exclude", LARGEST_IGNORE_FILE, dir_fd=folder)
        except OSError as error:
            return b"" if isinstance(error, FileNotFoundError) else None

    def _pointer(self, folder: str, name: str) -> str:
        line = _read(self._beneath_root(folder), name, _LARGEST_POINTER).rstrip(b"\r\n")
        return "" if b"\0" in line else os.fsdecode(line)

    def _beneath_root(self, path: str) -> str:
        # An absolute path that is normalised has no "..", so it cannot climb out of the root.
        return f"{BY_DESCRIPTOR}{self._places.root}{posixpath.normpath(path)}"


def _ignores(patterns: Sequence[Pattern] | None, path: bytes, is_folder: bool) -> bool:
    return patterns is None or gitignore.is_ignored(patterns, path, is_folder=is_folder)


def _has_tracked_files(rules: FolderRules) -> bool:
    return any(each.lists_within(rules.path) for each in rules.repositories)


def _has_modes(config: str) -> bool:
    values = [each.value for each in read_config(config) if each.name == "core.filemode"]
    return not values or str(values[-1]).lower() not in ("false", "no", "off", "0", "")


def _shared_parts_of(index: bytes) -> Iterator[str]:
    """Yields the name of a split index's shared part.

    An index that was made by hand can make sense with either hash function, so both are tried.
    """
    for hash_length in HASH_LENGTHS if b"link" in index else ():
        with contextlib.suppress(ValueError, IndexError):
            end = end_of(list(index_entries(index, hash_length)))
            link = extensions_in(index[end:-hash_length]).get(b"link", b"")
            if any(link[:hash_length]):
                yield f"sharedindex.{link[:hash_length].hex()}"


def _read(folder: str, name: str, limit: int) -> bytes:
    with contextlib.suppress(OSError), open_folder(folder) as fd:
        return read_small(name, limit, dir_fd=fd)
    return b""
