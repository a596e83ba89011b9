"""The judge's inputs: the files on the disk, and the records of which versions are the person's."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable, Collection, Sequence

from cerco.core.git import gitconfig
from cerco.core.git.gitconfig import Setting
from cerco.core.host import fs
from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.files import open_folder, open_regular
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within, name_of, named_by, parent_of
from cerco.core.judge import git_history
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.judge.inventory import (
    Item,
    UserSettings,
    expand,
    includes_in,
    places_of,
)
from cerco.core.judge.places import Tree, is_private_place
from cerco.core.judge.settings import folder_named_by, names_files
from cerco.core.judge.verdict import LARGEST_JUDGED, Version

_MOST_INCLUDES = 100


class DiskTree:
    """The judge's `Tree`. It reads each file once, so that all answers are about one version."""

    def __init__(self, disk: Disk | None = None, *, is_contested: bool = True) -> None:
        """`is_contested` says that a command may be swapping folders for links meanwhile."""
        self.disk, self._is_contested = disk or Disk(), is_contested
        self._versions: dict[str, Version | None] = {}
        self.has_other_names: set[str] = set()  # the files that are hard links

    def kind(self, path: str) -> str:
        return self.disk.entry(path).kind

    def resolve(self, path: str) -> Resolved:
        return self.disk.resolve(path)

    def names(self, folder: str) -> Sequence[str]:
        return self.disk.names(folder)

    def present(self, folder: str, names: frozenset[str]) -> Collection[str]:
        listed = self.disk.names(folder)
        if not listed:  # git needs no right to list a folder
            return [name for name in names if self.disk.entry(f"{folder}/{name}").exists]
        return names.intersection(in_any_case(listed))

    def read(self, path: str) -> bytes | None:
        version = self.version(path)
        return version.content if version and version.kind == "file" else None

    def version(self, path: str, limit: int = LARGEST_JUDGED) -> Version | None:
        """None if nothing is there, or a folder."""
        if path not in self._versions:
            self._versions[path] = self._read(path, limit)
        return self._versions[path]

    def _read(self, path: str, limit: int) -> Version | None:
        entry = self.disk.entry(path)
        if entry.kind == "link":
            return Version("link", os.fsencode(entry.target))
        if not entry.exists or entry.kind == "folder":
            return None
        try:
            if entry.kind == "file" and self._is_contested:
                with open_folder(parent_of(path)) as folder:
                    return self._content(path, name_of(path), folder, limit)
            if entry.kind == "file":
                return self._content(path, path, None, limit)
        except FileNotFoundError:
            return None
        except OSError:
            pass
        try:
            status = fs.lstat(path)
        except OSError:
            return None
        return Version("other", b"%d %d" % (status.st_ino, status.st_ctime_ns))

    def _content(self, path: str, name: str, folder: int | None, limit: int) -> Version:
        with open_regular(name, dir_fd=folder) as fd:
            status = fs.fstat(fd)
            if status.st_size > limit:
                raise OSError("too large to judge")
            if status.st_nlink > 1:
                self.has_other_names.add(path)
            return Version("file", os.read(fd, status.st_size + 1), stat.S_IMODE(status.st_mode))


def in_any_case(names: Collection[str]) -> set[str]:
    """With the spelling that git looks for: some file systems ignore case, also under Linux."""
    found = set(map(str.lower, names))
    return found | {"HEAD"} if "head" in found else found


def own_configs(host: Host) -> list[str]:
    """The configs that git reads for every repository."""
    named = [host.environ.get(name, "") for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")]
    usual = [f"{host.folders.home}/.gitconfig", f"{host.folders.config}/git/config"]
    if sys.platform == "win32":  # git keeps to its Linux folders there, and prefers $HOME
        homes = dict.fromkeys(each.home for each in host.all_folders)
        usual += [
            f"{home}/{name}" for home in homes for name in (".gitconfig", ".config/git/config")
        ]
    else:
        usual.insert(0, "/etc/gitconfig")
    return [*usual, *filter(None, map(named_by, named))]


def read_person(
    configs: Sequence[str], home: str, tree: Tree, startup: str = STARTUP_FILES
) -> tuple[UserSettings, list[str]]:
    """Also every file that was looked for, with those that the configs include."""
    files, settings = list(configs), []
    for path in files:
        own = gitconfig.parse_leniently(tree.read(tree.resolve(path).path) or b"")
        settings += own
        if len(files) < _MOST_INCLUDES:
            files += includes_in(own, parent_of(path), home)
    return UserSettings(home, list(filter(names_files, settings)), startup), files


class RecordedScope:
    """The judge's `Scope`, from the lists in Cerco's state."""

    def __init__(
        self, state_folder: str, is_writable: Callable[[str], bool], cercos_own: Sequence[str]
    ) -> None:
        """A sandbox writes to folders in `cercos_own` under other names, as to its private home."""
        self._state, self._is_writable, self._cercos_own = state_folder, is_writable, cercos_own
        self._elsewhere: set[tuple[str, str, Version]] = set()
        self.person = UserSettings("", ())
        # By its top, the git folder of the workspace, which may track a nested repository's files.
        self.outer: dict[str, str] = {}
        self.denied: Sequence[str] = ()
        self.patience = 10.0  # seconds for one search of the history
        self.ran_out_of_time = False

    def is_judged(self, path: str) -> bool:
        return self._is_writable(path)

    def is_out_of_reach(self, path: str) -> bool:
        return not self.is_private(path) and not self._is_writable(path)

    def is_private(self, path: str) -> bool:
        """Whether a sandbox can write there although no rule says so, and nothing judges it."""
        return is_private_place(path, self._cercos_own) and not self._is_writable(path)

    def is_denied(self, path: str) -> bool:
        return any(is_within(path, each) for each in self.denied)

    def was_there(self, path: str, version: Version) -> bool:
        return git_history.was_there(self._state, path, version)

    def remember(self, item: Item, version: Version) -> None:
        """A file of the person's, which stays theirs when its repository is moved or copied."""
        if not self.is_private(item.path):
            self._elsewhere.add((item.role, item.path.removeprefix(item.top), version))

    def is_persons(self, item: Item, version: Version) -> bool:
        place = item.path.removeprefix(item.top)
        if (item.role, place, version) in self._elsewhere or self._is_template(item, version):
            return True
        is_in_tree = item.data and place.startswith("/") and place != item.path
        origins = self.origins_of(item.data, item.top) if is_in_tree else ()
        histories = [(data, place) for data in (item.data, *origins) if is_in_tree]
        histories += [
            (data, item.path.removeprefix(top))
            for top, data in self.outer.items()
            if top != item.top and is_within(item.path, top)
        ]
        deadline = time.monotonic() + self.patience
        try:
            return any(
                git_history.is_committed(
                    self._state, data, path[1:], version, deadline - time.monotonic()
                )
                for data, path in histories
            )
        except TimeoutError:
            self.ran_out_of_time = True
            return False

    def configs_like(self, item: Item) -> list[Version]:
        like = (item.role, name_of(item.path))
        return [each for role, place, each in self._elsewhere if (role, name_of(place)) == like]

    def _is_template(self, item: Item, version: Version) -> bool:
        """`git init` and `git clone` copy the hooks that the person keeps for that purpose."""
        tree = DiskTree()
        for setting in self.person.settings if item.role == "hook" else ():
            if setting.value and setting.name == "init.templatedir":
                folder = expand(setting.value, "/", self.person.home)
                path = tree.resolve(f"{folder}/hooks/{name_of(item.path)}").path
                if self.is_out_of_reach(path) and tree.read(path) == version.content:
                    return True
        return False

    def origins_of(self, clone: str, top: str) -> list[str]:
        """The git folders on this machine from which this one may have been cloned.

        Their commits are the person's, but for the agent's own, which the person may have pushed.
        """
        tree, found = DiskTree(), []
        for address in _local_remotes(tree.read(f"{clone}/config") or b"")[:8]:
            for place in places_of(address, top):
                for data in (tree.resolve(place + suffix).path for suffix in ("/.git", "")):
                    if tree.kind(f"{data}/objects") == "folder":
                        if self.is_out_of_reach(data):
                            for each in (clone, *self.outer.values()):
                                git_history.share_agents_commits(self._state, each, data)
                            git_history.note_tips(self._state, data, is_agents=False)
                        found.append(data)
        return found


def _local_remotes(config: bytes) -> list[str]:
    settings: list[Setting] = gitconfig.parse_leniently(config)
    urls = (each.value or "" for each in settings if each.pattern == "remote.*.url")
    return list(filter(None, map(folder_named_by, urls)))
