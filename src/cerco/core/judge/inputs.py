"""The judge's inputs: the files on the disk, and the records of which versions are the person's."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from cerco.core.git import gitconfig
from cerco.core.host import fs
from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.files import open_folder, open_regular
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within, name_of, named_by, parent_of
from cerco.core.judge import git_history
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.judge.inventory import (
    MOST_INCLUDES,
    Item,
    UserSettings,
    expand,
    includes_in,
    places_of,
)
from cerco.core.judge.places import Tree, is_git_folder, is_private_place
from cerco.core.judge.settings import folder_named_by, names_files
from cerco.core.judge.verdict import LARGEST_JUDGED, Version

_MOST_ORIGINS = 8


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
        """Returns None for a folder, or if nothing is there."""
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
            if entry.kind == "file":
                return self._read_file(path, limit)
        except FileNotFoundError:
            return None
        except OSError:
            pass  # it is unreadable or too large, and is known by its inode and time
        try:
            status = fs.lstat(path)
        except OSError:
            return None
        return Version("other", b"%d %d" % (status.st_ino, status.st_ctime_ns))

    def _read_file(self, path: str, limit: int) -> Version:
        if self._is_contested:
            with open_folder(parent_of(path)) as folder:
                file = open_regular(name_of(path), dir_fd=folder)
        else:
            file = open_regular(path)
        with file as fd:
            status = fs.fstat(fd)
            if status.st_size > limit:
                raise OSError("too large to judge")
            if status.st_nlink > 1:
                self.has_other_names.add(path)
            return Version("file", os.read(fd, status.st_size + 1), stat.S_IMODE(status.st_mode))


def in_any_case(names: Collection[str]) -> set[str]:
    """The names as git spells them, since some file systems ignore case, also under Linux."""
    found = set(map(str.lower, names))
    return found | {"HEAD"} if "head" in found else found


def repositories_in(folder: str) -> Iterator[str]:
    """Each work tree and bare repository at or beneath this folder. No link is followed."""
    pending = [folder]
    while pending:
        folder = pending.pop()
        try:
            with fs.scandir(folder) as listing:
                entries = list(listing)
        except OSError:
            continue
        names = in_any_case([entry.name for entry in entries])
        if ".git" in names or is_git_folder(folder, names):
            yield folder
        for entry in (each for each in entries if each.is_dir(follow_symlinks=False)):
            if entry.name != ".git":
                pending.append(f"{folder}/{entry.name}")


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


def read_user_settings(
    configs: Sequence[str], home: str, tree: Tree, startup: str = STARTUP_FILES
) -> UserSettings:
    """The person's settings in these configs, and in those that they include."""
    files = list(configs)
    settings = []
    for path in files:
        own = gitconfig.parse_leniently(tree.read(tree.resolve(path).path) or b"")
        settings += own
        if len(files) < MOST_INCLUDES:
            files += includes_in(own, parent_of(path), home)
    return UserSettings(home, list(filter(names_files, settings)), startup)


class RecordedScope:
    """The judge's `Scope`, from the lists in Cerco's state."""

    def __init__(
        self, state_folder: str, is_writable: Callable[[str], bool], cercos_own: Sequence[str]
    ) -> None:
        """`cercos_own` has the folders that a sandbox writes under another name, like its home."""
        self._state, self._is_writable, self._cercos_own = state_folder, is_writable, cercos_own
        # The person's versions, each with its role and its path from the top of its work tree.
        self._remembered: set[tuple[str, str, Version]] = set()
        self.person = UserSettings("", ())
        # The workspace's own git data, by its top. It may track a nested repository's files.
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
        """Note a file of the person's, so that it stays theirs if its repository is moved."""
        if not self.is_private(item.path):
            self._remembered.add((item.role, item.path.removeprefix(item.top), version))

    def is_persons(self, item: Item, version: Version) -> bool:
        place = item.path.removeprefix(item.top)
        if (item.role, place, version) in self._remembered or self._is_template(item, version):
            return True
        histories = []
        if item.data and place.startswith("/") and place != item.path:
            origins = self.origins_of(item.data, item.top)
            histories += [(data, place) for data in (item.data, *origins)]
        for top, data in self.outer.items():
            if top != item.top and is_within(item.path, top):
                histories.append((data, item.path.removeprefix(top)))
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
        return [each for role, place, each in self._remembered if (role, name_of(place)) == like]

    def _is_template(self, item: Item, version: Version) -> bool:
        """`git init` and `git clone` copy the hooks that the person keeps for that purpose."""
        if item.role != "hook":
            return False
        tree = DiskTree()
        for setting in self.person.settings:
            if setting.value and setting.name == "init.templatedir":
                folder = expand(setting.value, "/", self.person.home)
                path = tree.resolve(f"{folder}/hooks/{name_of(item.path)}").path
                if self.is_out_of_reach(path) and tree.read(path) == version.content:
                    return True
        return False

    def origins_of(self, clone: str, top: str) -> list[str]:
        """The git folders on this machine from which this one may have been cloned.

        It also notes their commits as the person's, except for the agent's own, which the person
        may have pushed there.
        """
        origins = _local_repositories(clone, top)
        for origin in filter(self.is_out_of_reach, origins):
            for data in (clone, *self.outer.values()):
                git_history.share_agents_commits(self._state, data, origin)
            git_history.note_tips(self._state, origin, is_agents=False)
        return origins


def _local_repositories(clone: str, top: str) -> list[str]:
    """The git folders of a repository's remotes on this machine."""
    tree = DiskTree()
    settings = gitconfig.parse_leniently(tree.read(f"{clone}/config") or b"")
    urls = (each.value or "" for each in settings if each.pattern == "remote.*.url")
    folders = list(filter(None, map(folder_named_by, urls)))[:_MOST_ORIGINS]
    places = [place for folder in folders for place in places_of(folder, top)]
    candidates = (tree.resolve(place + suffix).path for place in places for suffix in ("/.git", ""))
    return [data for data in candidates if tree.kind(f"{data}/objects") == "folder"]
