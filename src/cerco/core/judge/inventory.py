"""Which files the host would act on, if git or an editor opened a folder.

The places are those of gitrepository-layout(5) and githooks(5).
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import work_trees_in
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
from cerco.core.judge.settings import addresses_in, folder_named_by, scripts_named_by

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
SIGNS_OF_REPOSITORY = ("HEAD", "objects", "refs", "commondir", ".git")  # among a folder's names
_AT_TOP = frozenset((*SIGNS_OF_REPOSITORY, "config", "hooks", PROJECT_FILE, *_USUAL_REMOTES))

# Git reads each of these as one file. Some pass by their content, which a hook must never do.
_SINGLE_FILES = ("config", "include", "pointer", "todo", "index")
_NO_FILE = ("folder", "missing", "locked")  # among the answers of `Tree.kind`

_MOST_ELSEWHERE = 20_000  # entries of the folders outside a repository that its links lead to
MOST_INCLUDES = 100
MOST_CONFLICTS = 1000


class Item(NamedTuple):
    """A file or link that the host would act on."""

    path: str
    role: Role
    grant: str  # granting this very path lifts the protection; it is `path` or a folder above
    top: str  # where git starts programs: the work tree, or else the git folder
    data: str  # the git folder that holds the commits of that work tree, if there is one


def merged(earlier: Item | None, later: Item) -> Item:
    """One item for a path that two ways lead to. An agent can add a way, so the stricter counts."""
    if earlier is None:
        return later
    # A file with two roles gets one in which no change is inert.
    item = earlier if earlier.role == later.role else later._replace(role="program")
    wider, narrower = sorted((earlier.grant, later.grant), key=len)
    # Husky generates git's hooks in `.husky/_`, and a grant of `.husky` means those too.
    is_huskys = name_of(wider) == ".husky" and narrower == f"{wider}/_" != item.path
    return item._replace(grant=wider if is_huskys else narrower)


def exempting_paths(path: str, grant: str) -> list[str]:
    """The paths whose grant exempts the item with this `path` and `grant` from the judge."""
    return [path, *(each for each in ancestors(path) if grant and is_within(each, grant))]


class _Context(NamedTuple):
    """The fields of an `Item` that depend on how the search came to its path."""

    role: Role
    top: str
    data: str = ""
    grant: str = ""  # empty if it is the item's own path


class UserSettings(NamedTuple):
    home: str
    settings: Sequence[Setting]  # from the person's and the system's config, which apply everywhere
    startup: str = STARTUP_FILES  # with the files of the agents that the policy names
    places: SearchedFolders = SearchedFolders()


def names_of_interest(person: UserSettings) -> set[str]:
    """In lower case, the entries of a folder that `inventory` may ask `Tree.present` about."""
    names = (*_names_at_top(person.startup), *_IN_GIT_FOLDER, *HOOK_NAMES.split())
    return set(map(str.lower, names))


@cache
def _names_at_top(startup: str) -> frozenset[str]:
    return _AT_TOP.union(name.partition("/")[0].lower() for name in startup.split())


def inventory(
    folder: str, tree: Tree, person: UserSettings, *, is_opened: bool = False
) -> list[Item]:
    """The existing files that the host would act on from `folder`, which may be a link or a file.

    `is_opened` marks a workspace, which an editor opens even if it is no repository.
    """
    search = _Search(tree, person)
    if tree.kind(folder) == "link":
        search.check_link(folder)
    elif tree.kind(folder) == "file" and is_risky_reference(folder, tree):
        return [Item(folder, "link", folder, parent_of(folder), "")]
    else:
        search.start_from(folder, is_opened)
    return list(search.items.values())


def inventory_of_all(
    folders: Iterable[str], tree: Tree, person: UserSettings, workspace: str
) -> dict[str, Item]:
    """One inventory for several folders, by path."""
    items: dict[str, Item] = {}
    for folder in folders:
        for item in inventory(folder, tree, person, is_opened=folder == workspace):
            items[item.path] = merged(items.get(item.path), item)
    return items


def path_in_pointer(content: bytes | None, prefix: str = "") -> str | None:
    """The path in a `.git` or `commondir` file."""
    line = os.fsdecode(content or b"").rstrip("\r\n").partition("\0")[0]
    if not line.startswith(prefix):
        return None
    return line.removeprefix(prefix) or None


def conflicts_in(merge_rr: bytes) -> list[tuple[str, str]]:
    """The conflicts in a MERGE_RR file: each one's number in `rr-cache`, and its path."""
    records = filter(None, os.fsdecode(merge_rr).split("\0"))
    return [(number, path) for number, _, path in (each.partition("\t") for each in records)]


def expand(path: str, folder: str, home: str) -> str:
    """Where a path in one of git's files leads."""
    path = gitconfig.file_named_by(path)
    return home + path[1:] if path.startswith("~/") else join(folder, path)


def _readings_of(path: str, folder: str, home: str) -> list[str]:
    """Where a path may lead, since an older git takes ":(optional)" for a part of the name."""
    readings = [expand(path, folder, home)]
    if gitconfig.file_named_by(path) != path:
        readings.append(join(folder, path))
    return readings


def includes_in(settings: Sequence[Setting], folder: str, home: str) -> list[str]:
    return [
        path
        for each in settings
        if each.value and each.key == "path" and each.section.startswith("include")
        for path in _readings_of(each.value, folder, home)
    ]


def join(folder: str, path: str) -> str:
    if sys.platform == "win32":
        from cerco.windows_host import winpaths

        # Looking at a share logs in there, so a path on another one leads nowhere.
        with contextlib.suppress(ValueError):
            if not winpaths.is_another_share(winpaths.internal(path), folder):
                return fs.path.join(folder, path)
        return f"{folder}/.git/elsewhere"
    return path if path.startswith("/") else f"{folder}/{path}"


def places_of(address: str, top: str) -> list[str]:
    """Where git looks for the repository at a local address."""
    return [join(top, (address.rstrip("/") or "/") + suffix) for suffix in ("", ".git")]


class _Search:
    """Goes wherever git would go from a folder, and collects `items` on the way."""

    def __init__(self, tree: Tree, person: UserSettings) -> None:
        self._tree, self._person = tree, person
        self._pending: list[str] = []  # the folders to which git can be sent
        self._unfinished: set[str] = set()  # the person's own git could make repositories of them
        self._room_elsewhere = _MOST_ELSEWHERE
        self.items: dict[str, Item] = {}

    def check_link(self, link: str) -> None:
        if is_risky_link(link, self._tree, self._person.places):
            in_git = (each for each in ancestors(link) if ".git/" in each)
            hooks = next((each for each in in_git if name_of(each) == "hooks"), "")
            self._note(link, _Context("link", parent_of(link), grant=hooks))

    def start_from(self, folder: str, is_opened: bool) -> None:
        visited = set()
        self._pending.append(folder)
        while self._pending:
            each = self._pending.pop()
            if each not in visited and self._tree.kind(each) == "folder":
                visited.add(each)
                self._look_in(each, is_opened and each == folder)

    def _look_in(self, folder: str, is_opened: bool) -> None:
        names = self._tree.present(folder, _names_at_top(self._person.startup))
        data = ""
        if ".git" in names:
            data = self._add_work_tree(folder)
            for name in _USUAL_REMOTES:
                if name in names:
                    remote = self._tree.resolve(f"{folder}/{name}").path
                    self._pending += self._follow_remote(remote, _Context("pointer", folder, data))
        if is_opened and not data:  # the person may yet run `git init` here
            for setting in self._person.settings:
                self._add_programs(setting, _Context("program", folder))
        if is_git_folder(folder, names) or folder in self._unfinished:
            self._add_git_folder(folder, folder)
        if is_opened or ".git" in names:
            for name in self._person.startup.split():
                if name.partition("/")[0].lower() in names:
                    self._add(f"{folder}/{name}", _Context("startup", folder, data))
        if is_opened and PROJECT_FILE in names:
            self._add(f"{folder}/{PROJECT_FILE}", _Context("policy", folder, data))

    def _add_work_tree(self, top: str) -> str:
        """Returns the repository's shared data, or "" if `.git` leads to no folder."""
        context = _Context("pointer", top)
        git_folder = self._follow(f"{top}/.git", context)
        if self._tree.kind(git_folder) == "file":
            self._note(git_folder, context)
            if named := path_in_pointer(self._tree.read(git_folder), "gitdir: "):
                git_folder = self._follow(join(top, named), context)
        if self._tree.kind(git_folder) != "folder":
            return ""
        return self._add_git_folder(git_folder, top)

    def _add_git_folder(self, folder: str, top: str) -> str:
        """Returns the repository's shared data. `top` is `folder` if no work tree led here."""
        data = self._follow_commondir(folder, _Context("pointer", top))
        context = _Context("pointer", top, data)
        own: list[Setting] = []
        for each in dict.fromkeys((data, folder)):
            own += self._add_entries(each, context)
        settings = (*self._person.settings, *own)

        # A relative path in a setting starts from whichever of these git takes for the work tree.
        tops = [self._follow(join(folder, path), context) for path in work_trees_in(own)]
        if top != folder or not tops:
            tops.insert(0, top)
        for each in dict.fromkeys(tops):
            for setting in settings:
                self._add_programs(setting, _Context("program", each, data))
        if folder not in tops:
            self._add_hooks_of_push(folder, settings, _Context("hook", top, data))
        self._add_conflicts(folder, _Context("todo", tops[-1] if data == folder else top, data))
        for each in dict.fromkeys((top, *tops)):
            self._queue_repositories(own, _Context("pointer", each, data))
        return data

    def _follow_commondir(self, folder: str, context: _Context) -> str:
        if "commondir" in self._tree.present(folder, _IN_GIT_FOLDER):
            pointer = self._add(f"{folder}/commondir", context)
            if named := path_in_pointer(self._tree.read(pointer)):
                return self._follow(join(folder, named), context)
        return folder

    def _add_hooks_of_push(
        self, folder: str, settings: Sequence[Setting], context: _Context
    ) -> None:
        """A push to this repository takes a relative `core.hooksPath` from the git folder."""
        for setting in settings:
            if setting.value and setting.name == "core.hookspath":
                absolute = expand(setting.value, "/", self._person.home)
                for hooks in _readings_of(setting.value, folder, self._person.home):
                    if hooks != absolute and hooks.startswith(f"{folder}/"):
                        self._add_hooks(hooks, context, is_shared=True)

    def _add_conflicts(self, folder: str, context: _Context) -> None:
        """Note the files that git-rerere(1) will read, and may write, at the next commit."""
        tree = self._tree
        if tree.kind(f"{folder}/MERGE_RR") == "missing":
            return
        is_dot_git = name_of(folder) == ".git"
        dot_git = folder if is_dot_git else path_in_pointer(tree.read(f"{folder}/gitdir"))
        if context.top == folder and dot_git:
            context = context._replace(top=parent_of(tree.resolve(join(folder, dot_git)).path))
        listed = tree.read(self._add(f"{folder}/MERGE_RR", context)) or b""
        for _, path in conflicts_in(listed)[:MOST_CONFLICTS]:
            self._follow(f"{context.top}/{path}", context)

    def _queue_repositories(self, settings: list[Setting], context: _Context) -> None:
        """Queue the folders to which these settings send git."""
        folders = filter(None, map(folder_named_by, dict.fromkeys(addresses_in(settings))))
        places = [place for folder in folders for place in places_of(folder, context.top)]
        places += [
            join(context.top, each.value)
            for each in settings
            if each.value and each.pattern == "submodule.*.gitdir"
        ]
        found = [self._follow(place, context) for place in places]
        found += [each for path in found for each in self._follow_remote(path, context)]
        self._unfinished.update(path for path in found if may_become_git_folder(path, self._tree))
        self._pending += found

    def _follow_remote(self, remote: str, context: _Context) -> list[str]:
        """A remote that is a file is a bundle, or is followed like a `.git` file."""
        if self._tree.kind(remote) != "file":
            return []
        named = path_in_pointer(self._tree.read(remote), "gitdir: ")
        if not named:
            return []
        self._note(remote, context)
        return [self._follow(join(parent_of(remote), named), context)]

    def _add_entries(self, folder: str, context: _Context) -> list[Setting]:
        """Note what a git folder holds. Returns the settings of its configs."""
        settings = []
        for name in self._tree.present(folder, _IN_GIT_FOLDER):
            path = f"{folder}/{name}"
            if name in CONFIG_NAMES:
                settings += self._add_config(path, context)
            elif name == "hooks":
                # Without a HEAD, this may only be the way to a submodule that is named "hooks".
                is_above = "/modules/" in folder and self._tree.kind(f"{folder}/HEAD") == "missing"
                self._add_hooks(path, context._replace(role="hook"), is_shared=is_above)
            elif name in _NESTING:
                self._follow(path, context)
            elif name in _BY_NAME:
                files, role = _BY_NAME[name]
                for file in files.split():
                    self._add(f"{folder}/{file}", context._replace(role=role))
        for name in self._tree.names(folder):
            if name.startswith("sharedindex."):
                self._add(f"{folder}/{name}", context._replace(role="index"))
            elif len(name) in (40, 64) and not name.strip("0123456789abcdef"):
                # If the folder lies among another repository's references, a fetch can write a
                # commit's name into its `commondir`, which then leads here.
                settings += self._add_config(f"{folder}/{name}/config", context)
                self._add_hooks(f"{folder}/{name}/hooks", context._replace(role="hook"))
        return settings

    def _add_config(self, path: str, context: _Context) -> list[Setting]:
        """Returns a config's settings with those that it includes, whatever their conditions."""
        found: list[Setting] = []
        pending = [path]
        context = context._replace(role="config")
        for _ in range(MOST_INCLUDES):
            if not pending:
                break
            path = pending.pop()
            settings = gitconfig.parse_leniently(self._tree.read(self._add(path, context)) or b"")
            found += settings
            pending += includes_in(settings, parent_of(path), self._person.home)
            context = context._replace(role="include")
        return found

    def _add_programs(self, setting: Setting, context: _Context) -> None:
        home = self._person.home
        if setting.value and setting.key == "hookspath" and setting.section == "core":
            for hooks in _readings_of(setting.value, context.top, home):
                self._add_hooks(hooks, context)
        for word in scripts_named_by(setting):
            path = self._follow(expand(word, context.top, home), context)
            if self._tree.kind(path) not in _NO_FILE:
                self._note(path, context)

    def _add_hooks(self, named: str, context: _Context, *, is_shared: bool = False) -> None:
        """A folder that `is_shared` may hold other things too, so only the names of hooks count."""
        tree = self._tree
        folder = self._follow(named, context)
        if tree.kind(folder) != "folder":
            return
        if is_shared or folder == context.top:
            names = list(tree.present(folder, frozenset(HOOK_NAMES.split())))
            of_hook = context._replace(grant="")
        else:
            names = [name for name in tree.names(folder) if not name.endswith(".sample")]
            is_ordinary = context.role == "hook" and self._may_be_ordinary(parent_of(named))
            of_hook = context._replace(grant="" if is_ordinary else folder)
        for name in names:
            hook = tree.read(self._add(child_of(folder, name), of_hook)) or b""
            for word, files in HOOK_MANAGERS.items():
                if word in hook:
                    for file in files.split():
                        self._add(f"{context.top}/{file}", context._replace(role="program"))

    def _may_be_ordinary(self, git_folder: str) -> bool:
        """Whether a grant of its `hooks` may have been meant for something other than git's hooks.

        An agent can make a bare repository of `src`, whose `hooks` held ordinary code until then.
        """
        workspace = next(iter(self._person.places.searched), None)
        if workspace and not is_within(git_folder, workspace):
            return False
        # The names above it count too, for a submodule's, but not those of the workspace's place.
        inside = git_folder.removeprefix(workspace or "") or name_of(git_folder)
        return not any(name.endswith((".git", ".bare")) for name in inside.lower().split("/"))

    def _add(self, named: str, context: _Context) -> str:
        """Note a file, or everything in a folder. Returns where the name leads."""
        path = self._follow(named, context)
        pending, seen = [path], {path}
        while pending:
            each = pending.pop()
            if each != path and not self._has_room_for(each, context):
                continue
            kind = self._tree.kind(each)
            if kind == "folder" and each != context.top and context.role not in _SINGLE_FILES:
                context = context._replace(grant=context.grant or path)
                entries = (child_of(each, name) for name in self._tree.names(each))
                if context.role == "startup" and each == named:
                    entries = (entry for entry in entries if not is_agents_scratch(entry))
                inner = {self._follow(entry, context) for entry in entries}
                pending += inner - seen
                seen |= inner
            elif kind not in _NO_FILE:
                self._note(each, context)
        return path

    def _has_room_for(self, path: str, context: _Context) -> bool:
        """Count a path against the limit, so that a link to a large folder cannot delay verdicts.

        Those within the repository are exempt, or a flood of files could crowd out a hook.
        """
        if is_within(path, context.top) or (context.data and is_within(path, context.data)):
            return True
        self._room_elsewhere -= 1
        return self._room_elsewhere >= 0

    def _follow(self, named: str, context: _Context) -> str:
        """Resolve a path, and note each link on the way."""
        path, links = self._tree.resolve(named)
        for link in links:
            self._note(link, context._replace(role="link"))
        return path

    def _note(self, path: str, context: _Context) -> None:
        # A link can lead out of the folder, and the folder's grant must not go along with it.
        is_covered = context.grant and is_within(path, context.grant)
        grant = context.grant if is_covered else path
        item = Item(path, context.role, grant, context.top, context.data)
        self.items[path] = merged(self.items.get(path), item)
