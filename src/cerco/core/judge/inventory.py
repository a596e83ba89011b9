"""Which files the host would act on, if git or an editor opened a folder.

The places are those of gitrepository-layout(5) and githooks(5).
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import cache

from cerco.core.git import gitconfig
from cerco.core.git.gitconfig import Setting
from cerco.core.host import fs
from cerco.core.host.folders import PROJECT_FILE
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import ancestors, child_of, is_within, name_of, parent_of
from cerco.core.judge.editors import HOOK_MANAGERS, STARTUP_FILES, is_agents_scratch
from cerco.core.judge.places import (
    SearchedFolders,
    Tree,
    is_git_folder,
    is_risky_link,
    is_risky_reference,
    may_become_git_folder,
)
from cerco.core.judge.settings import (
    addresses_in,
    folder_named_by,
    scripts_named_by,
)

Role = Literal[
    "config",  # a git folder's own
    "include",  # a file that a config includes
    "hook",  # in a git folder's `hooks`
    "program",  # named by a setting: a filter's script, or a file in `core.hooksPath`
    "startup",
    "policy",  # Cerco's own file
    "pointer",  # a `.git` file, or `commondir`
    "remote",  # in `remotes` or `branches`, where git kept addresses before it had a config
    "link",  # a symbolic link on the way to any of these, or a reference that leaves `refs`
    "todo",  # a note for a later git, such as the list and the options of an unfinished rebase
    "index",
    "deep",  # a folder that the guard cannot look into by its path
]

CONFIG_NAMES = ("config", "config.worktree")
HOOK_NAMES = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update
    proc-receive post-receive post-update reference-transaction push-to-checkout pre-auto-gc
    post-rewrite sendemail-validate fsmonitor-watchman p4-changelist p4-prepare-changelist
    p4-post-changelist p4-pre-submit post-index-change
"""
_BY_NAME: dict[str, tuple[str, Role]] = {
    "remotes": ("remotes", "remote"),
    "branches": ("branches", "remote"),
    "index": ("index", "index"),
    "rebase-merge": ("rebase-merge/git-rebase-todo rebase-merge/strategy", "todo"),
    "rebase-apply": ("rebase-apply/apply-opt rebase-apply/strategy", "todo"),
    "sequencer": ("sequencer/opts", "todo"),
    "gitdir": ("gitdir", "todo"),
}
_NESTING = ("modules", "worktrees")
_IN_GIT_FOLDER = frozenset((*CONFIG_NAMES, "commondir", "hooks", *_BY_NAME, *_NESTING))
# Git takes the name of a remote that it does not know for a path, and people type these by habit.
_USUAL_REMOTES = ("origin", "origin.git", "upstream", "upstream.git")
_AT_TOP = frozenset(
    (".git", "HEAD", "objects", "commondir", "config", "hooks", PROJECT_FILE, *_USUAL_REMOTES)
)

# Git reads each of these as one file. Some pass by their content, which a hook must never do.
_SINGLE_FILES = ("config", "include", "pointer", "todo", "index")

_MOST_ELSEWHERE = 20_000  # entries of the folders outside a repository that its links lead to
_MOST_INCLUDES = 100
MOST_CONFLICTS = 1000


class Item(NamedTuple):
    path: str
    role: Role
    grant: str  # granting this very path lifts the protection; it is `path` or a folder above
    top: str  # where git starts programs: the work tree, or else the git folder
    data: str  # the git folder that holds the commits of that work tree, if there is one


class UserSettings(NamedTuple):
    home: str
    settings: Sequence[Setting]  # of their own and the system's config, which apply everywhere
    startup: str = STARTUP_FILES  # with the files of the agents that the policy names
    places: SearchedFolders = SearchedFolders()


def names_of_interest(person: UserSettings) -> set[str]:
    """In lower case, the entries of a folder that `inventory` may ask `Tree.present` about."""
    names = (*_by_first_name(person.startup)[1], *_IN_GIT_FOLDER, *HOOK_NAMES.split())
    return set(map(str.lower, names))


@cache
def _by_first_name(startup: str) -> tuple[list[tuple[str, str]], frozenset[str]]:
    pairs = [(name.partition("/")[0], name) for name in startup.split()]
    return pairs, _AT_TOP.union(dict(pairs))


def inventory(
    folder: str, tree: Tree, person: UserSettings, *, is_opened: bool = False
) -> list[Item]:
    """What exists of them. `is_opened` marks a workspace, which an editor opens, git or no git."""
    search = _Search(tree, person)
    if tree.kind(folder) == "link":
        search.check_link(folder)
    elif tree.kind(folder) == "file" and is_risky_reference(folder, tree):
        return [Item(folder, "link", folder, parent_of(folder), "")]
    else:
        search.open(folder, is_opened)
    return list(search.items.values())


def pointed_at(content: bytes | None, prefix: str = "") -> str | None:
    """The path in a `.git` or `commondir` file."""
    line = os.fsdecode(content or b"").rstrip("\r\n").partition("\0")[0]
    return line.removeprefix(prefix) or None if line.startswith(prefix) else None


def conflicts_in(merge_rr: bytes) -> list[tuple[str, str]]:
    """Each one's number in git's store of resolutions, and its path."""
    records = filter(None, os.fsdecode(merge_rr).split("\0"))
    return [(number, path) for number, _, path in (each.partition("\t") for each in records)]


def expand(path: str, folder: str, home: str) -> str:
    """Where a path in one of git's files leads."""
    path = gitconfig.file_named_by(path)
    return home + path[1:] if path.startswith("~/") else join(folder, path)


def readings_of(path: str, folder: str, home: str) -> list[str]:
    """An older git takes the mark of an optional path for a part of its name."""
    is_marked = gitconfig.file_named_by(path) != path
    return [expand(path, folder, home), *([join(folder, path)] if is_marked else ())]


def join(folder: str, path: str) -> str:
    if sys.platform == "win32":
        from cerco.windows_host import winpaths

        # Looking at a share logs in there, so another server's is taken for nothing at all.
        with contextlib.suppress(ValueError):
            if not winpaths.is_another_share(winpaths.internal(path), folder):
                return fs.path.join(folder, path)
        return f"{folder}/.git/elsewhere"
    return path if path.startswith("/") else f"{folder}/{path}"


def places_of(address: str, top: str) -> list[str]:
    """Where git looks for the repository at a local address."""
    return [join(top, (address.rstrip("/") or "/") + suffix) for suffix in ("", ".git")]


class _Search:
    def __init__(self, tree: Tree, person: UserSettings) -> None:
        self._tree, self._person = tree, person
        self._visited: set[str] = set()
        self._unfinished: set[str] = set()  # the person's own git could make repositories of them
        self._room_elsewhere = _MOST_ELSEWHERE
        self.items: dict[str, Item] = {}

    def check_link(self, link: str) -> None:
        if is_risky_link(link, self._tree, self._person.places):
            hooks = next((each for each in ancestors(link) if name_of(each) == "hooks"), "")
            self._note(link, Item("", "link", hooks, parent_of(link), ""))

    def open(self, folder: str, is_opened: bool) -> None:
        pending = [folder]
        while pending:
            each = pending.pop()
            if each not in self._visited and self._tree.kind(each) == "folder":
                self._visited.add(each)
                pending += self._look_in(each, is_opened and each == folder)

    def _look_in(self, folder: str, is_opened: bool) -> list[str]:
        """Returns the other folders that git can be sent to from here."""
        startup, firsts = _by_first_name(self._person.startup)
        names, data = self._tree.present(folder, firsts), ""
        others: list[str] = []
        if ".git" in names:
            data, others = self._work_tree(folder)
            for name in (name for name in _USUAL_REMOTES if name in names):
                file = self._tree.resolve(f"{folder}/{name}").path
                others += self._pointed_at_by(file, Item("", "pointer", "", folder, data))
        if is_opened and not data:  # the person may yet run `git init` here
            for setting in self._person.settings:
                self._programs(setting, Item("", "program", "", folder, ""))
        if is_git_folder(folder, names) or folder in self._unfinished:
            others += self._git_folder(folder, folder)[1]
        if is_opened or ".git" in names:
            for first, name in startup:
                if first in names:
                    self._add(f"{folder}/{name}", Item("", "startup", "", folder, data))
        if is_opened and PROJECT_FILE in names:
            self._add(f"{folder}/{PROJECT_FILE}", Item("", "policy", "", folder, data))
        return others

    def _work_tree(self, top: str) -> tuple[str, list[str]]:
        like = Item("", "pointer", "", top, "")
        git_folder = self._follow(f"{top}/.git", like)
        if self._tree.kind(git_folder) == "file":
            self._note(git_folder, like)
            named = pointed_at(self._tree.read(git_folder), "gitdir: ")
            git_folder = self._follow(join(top, named), like) if named else git_folder
        if self._tree.kind(git_folder) != "folder":
            return "", []
        return self._git_folder(git_folder, top)

    def _git_folder(self, folder: str, top: str) -> tuple[str, list[str]]:
        """Returns the folder with the shared data, and the others that its settings name."""
        tree, data = self._tree, folder
        like = Item("", "pointer", "", top, "")
        if "commondir" in tree.present(folder, _IN_GIT_FOLDER):
            pointer = self._add(f"{folder}/commondir", like)
            if named := pointed_at(tree.read(pointer)):
                data = self._follow(join(folder, named), like)
        like = like._replace(data=data)
        own: list[Setting] = []
        for each in dict.fromkeys((data, folder)):
            own += self._entries(each, like)
        trees = [each.value for each in own if each.name == "core.worktree"]
        tops = [self._follow(join(folder, path), like) for path in trees if path]
        if top != folder or not tops:
            tops.insert(0, top)
        # A relative path in a setting starts from whichever of these git takes for the work tree.
        for each in dict.fromkeys(tops):
            for setting in (*self._person.settings, *own):
                self._programs(setting, like._replace(role="program", top=each))
        for setting in (*self._person.settings, *own) if folder not in tops else ():
            if setting.value and setting.name == "core.hookspath":
                for hooks in readings_of(setting.value, folder, self._person.home):
                    if hooks.startswith(f"{folder}/"):  # a push to here starts in the git folder
                        self._hooks(hooks, like._replace(role="hook"), is_shared=True)
        self._conflicts(folder, like._replace(role="todo", top=tops[-1] if data == folder else top))
        likes = (like._replace(top=each) for each in dict.fromkeys((top, *tops)))
        return data, [path for each in likes for path in self._repositories(own, each)]

    def _conflicts(self, folder: str, like: Item) -> None:
        """The files that git-rerere(1) will read, and may write, at the next commit."""
        tree = self._tree
        if tree.kind(f"{folder}/MERGE_RR") == "missing":
            return
        is_dot_git = name_of(folder) == ".git"
        dot_git = folder if is_dot_git else pointed_at(tree.read(f"{folder}/gitdir"))
        if like.top == folder and dot_git:
            like = like._replace(top=parent_of(tree.resolve(join(folder, dot_git)).path))
        listed = tree.read(self._add(f"{folder}/MERGE_RR", like)) or b""
        for _, path in conflicts_in(listed)[:MOST_CONFLICTS]:
            self._follow(f"{like.top}/{path}", like)

    def _repositories(self, settings: list[Setting], like: Item) -> list[str]:
        """The folders to which settings send git."""
        folders = filter(None, map(folder_named_by, dict.fromkeys(addresses_in(settings))))
        places = [place for folder in folders for place in places_of(folder, like.top)]
        places += [
            join(like.top, each.value)
            for each in settings
            if each.value and each.pattern == "submodule.*.gitdir"
        ]
        found = [self._follow(place, like) for place in places]
        found += [each for path in found for each in self._pointed_at_by(path, like)]
        self._unfinished.update(path for path in found if may_become_git_folder(path, self._tree))
        return found

    def _pointed_at_by(self, remote: str, like: Item) -> list[str]:
        """A remote that is a file is a bundle, or is followed like a `.git` file."""
        is_file = self._tree.kind(remote) == "file"
        if not (named := is_file and pointed_at(self._tree.read(remote), "gitdir: ")):
            return []
        self._note(remote, like)
        return [self._follow(join(parent_of(remote), named), like)]

    def _entries(self, folder: str, like: Item) -> list[Setting]:
        own = []
        for name in self._tree.present(folder, _IN_GIT_FOLDER):
            path = f"{folder}/{name}"
            if name in CONFIG_NAMES:
                own += self._settings(path, like)
            elif name == "hooks":
                # Without a HEAD, this may only be the way to a submodule that is named "hooks".
                is_above = "/modules/" in folder and self._tree.kind(f"{folder}/HEAD") == "missing"
                self._hooks(path, like._replace(role="hook"), is_shared=is_above)
            elif name in _NESTING:
                self._follow(path, like)
            elif name in _BY_NAME:
                files, role = _BY_NAME[name]
                for file in files.split():
                    self._add(f"{folder}/{file}", like._replace(role=role))
        for name in self._tree.names(folder):
            if name.startswith("sharedindex."):
                self._add(f"{folder}/{name}", like._replace(role="index"))
            elif len(name) in (40, 64) and not name.strip("0123456789abcdef"):
                # If this lies among another's references, a fetch can write that into `commondir`.
                own += self._settings(f"{folder}/{name}/config", like)
                self._hooks(f"{folder}/{name}/hooks", like._replace(role="hook"))
        return own

    def _settings(self, path: str, like: Item) -> list[Setting]:
        """A config's settings with those that it includes, whatever their conditions."""
        found: list[Setting] = []
        pending, like = [path], like._replace(role="config")
        for _ in range(_MOST_INCLUDES):
            if not pending:
                break
            path = pending.pop()
            settings = gitconfig.parse_leniently(self._tree.read(self._add(path, like)) or b"")
            found += settings
            pending += includes_in(settings, parent_of(path), self._person.home)
            like = like._replace(role="include")
        return found

    def _programs(self, setting: Setting, like: Item) -> None:
        home = self._person.home
        if setting.value and setting.key == "hookspath" and setting.section == "core":
            for hooks in readings_of(setting.value, like.top, home):
                self._hooks(hooks, like)
        for word in scripts_named_by(setting):
            path = self._follow(expand(word, like.top, home), like)
            if self._tree.kind(path) not in ("folder", "missing", "locked"):
                self._note(path, like)

    def _hooks(self, named: str, like: Item, *, is_shared: bool = False) -> None:
        """`is_shared`: the folder may be there for other things, so only a hook's name counts."""
        tree, folder = self._tree, self._follow(named, like)
        if tree.kind(folder) != "folder":
            return
        is_shared = is_shared or folder == like.top
        if is_shared:
            names = list(tree.present(folder, frozenset(HOOK_NAMES.split())))
        else:
            names = [name for name in tree.names(folder) if not name.endswith(".sample")]
        for name in names:
            grant = "" if is_shared else folder
            hook = tree.read(self._add(child_of(folder, name), like._replace(grant=grant))) or b""
            for word, files in HOOK_MANAGERS.items():
                for file in files.split() if word in hook else ():
                    self._add(f"{like.top}/{file}", like._replace(role="program"))

    def _add(self, named: str, like: Item) -> str:
        """Notes a file, or everything in a folder. Returns where the name leads."""
        path = self._follow(named, like)
        pending, seen = [path], {path}
        while pending:
            each = pending.pop()
            # A link to a large folder must not delay the verdicts, nor a flood crowd out a hook.
            is_own = is_within(each, like.top) or (like.data and is_within(each, like.data))
            if each != path and not is_own:
                self._room_elsewhere -= 1
                if self._room_elsewhere < 0:
                    continue
            kind = self._tree.kind(each)
            if kind == "folder" and each != like.top and like.role not in _SINGLE_FILES:
                like = like._replace(grant=like.grant or path)
                entries = (child_of(each, name) for name in self._tree.names(each))
                if like.role == "startup" and each == named:
                    entries = (entry for entry in entries if not is_agents_scratch(entry))
                inner = {self._follow(entry, like) for entry in entries}
                pending += inner - seen
                seen |= inner
            elif kind not in ("missing", "locked", "folder"):
                self._note(each, like)
        return path

    def _follow(self, named: str, like: Item) -> str:
        path, links = self._tree.resolve(named)
        for link in links:
            self._note(link, like._replace(role="link"))
        return path

    def _note(self, path: str, like: Item) -> None:
        earlier = self.items.get(path)
        # A file with two roles gets the one that lets no change pass for being inert.
        is_twofold = earlier is not None and earlier.role != like.role
        item = like._replace(path=path, grant=like.grant or path)
        self.items[path] = item._replace(role="program") if is_twofold else earlier or item


def includes_in(settings: Sequence[Setting], folder: str, home: str) -> list[str]:
    return [
        path
        for each in settings
        if each.value and each.key == "path" and each.section.startswith("include")
        for path in readings_of(each.value, folder, home)
    ]
