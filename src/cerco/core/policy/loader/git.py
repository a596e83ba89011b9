"""Finds the paths, present or not, that git on the host would act on, for the policy's rules.

Rules let the kernel refuse a change. What they do not cover is left to `judge`.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from cerco.core.git.checkouts import (
    git_folder_of,
    joined,
    nearest_top,
    read_config,
    read_pointer,
    shared_data,
    tops_above,
    tracks,
    work_trees_in,
)
from cerco.core.git.gitconfig import TEXT_FILES, Setting, file_named_by
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.paths import ancestors, child_of, name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.judge.editors import HOOK_MANAGERS
from cerco.core.judge.inputs import DiskTree, own_configs
from cerco.core.judge.inventory import CONFIG_NAMES, HOOK_NAMES, expand
from cerco.core.judge.settings import scripts_named_by
from cerco.core.policy.loader.workspace import is_current_folder
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import combined
from cerco.core.policy.rules import RuleTable
from cerco.errors import PolicyError

_MOST_FOLDERS = 5000
# A mount for every submodule would slow each start, so on Linux the guard alone keeps the rest.
MOST_WITH_RULES = 32 if sys.platform == "linux" else _MOST_FOLDERS
_PATTERN_FILES = ("exclude", "attributes")
_MOST_NAMES = 200  # of a workspace, among which projects are looked for
# The sections whose programs decide what a commit holds, or what a diff shows.
_SHAPING = ("filter", "diff", "merge", "hook")
_SIGNING = ("commit.gpgsign", "tag.gpgsign", "user.signingkey", "gpg.ssh.defaultkeycommand")
_MOST_INCLUDES = 99  # files that are read for one config, with that one itself


class UsedPath(NamedTuple):
    """A path that git would use, and that the sandbox may hide; see `git_outside`."""

    kind: Literal[
        "hooks", "program", "include", "text", "templates", "alternates", "patterns", "data", "tree"
    ]
    path: str
    git_folder: str  # whose config or hooks name it; empty for the person's own config


class GitLayout(NamedTuple):
    """Where the git data, settings and hooks that concern a workspace lie."""

    shared: str | None  # git data outside the workspace that belongs to it
    roots: list[str]  # git folders, existing or not; the workspace's own is the first
    configs: list[str]  # the repository's own config files
    executed: list[str]  # hooks, pointers and included files; they need not exist
    passed_through: list[str]  # paths whose links must stay as they are
    top: str | None = None  # of the work tree, if the workspace is a subfolder of it
    own_configs: Sequence[str] = ()  # the person's, with the files that they include
    signs_commits: bool = False
    own_hooks: Sequence[str] = ()  # the folders that the person's config gives every repository
    used: Sequence[UsedPath] = ()
    read_at: int = 0  # in nanoseconds, before any of this was read


class _Config(NamedTuple):
    """The settings of some config files and of all that they include, whatever the conditions."""

    settings: list[Setting]
    includes: list[str]


class _GitFolder(NamedTuple):
    """The git folder of a repository, a linked worktree or a submodule."""

    path: str
    config: _Config
    pointers: list[str]  # the `.git` files of its work trees


def discover(workspace: str, host: Host, disk: Disk) -> GitLayout:
    read_at = time.time_ns()
    top = _top_to_show(workspace, host, disk)
    shared = shared_data(top or workspace, disk)
    if top and not shared and disk.entry(f"{top}/.git").kind == "folder":
        shared = f"{top}/.git"
    above = next((each for each in ancestors(workspace) if disk.entry(f"{each}/.git").exists), None)
    tops = {workspace, above} if above else {workspace}
    roots = _roots(workspace, shared, above, disk)

    user_files = own_configs(host)
    user = _read_config(user_files, host)
    folders = [
        _read_git_folder(folder, host, disk)
        for root in roots
        for folder in islice(git_folders(root, disk), MOST_WITH_RULES)
    ]
    applied = _settings_by_work_tree(user.settings, folders, tops)

    dot_git = f"{workspace}/.git"
    executed = [dot_git] if disk.entry(roots[0]).kind == "file" else []
    executed += [*user_files, *user.includes]
    for folder in folders:
        executed += [f"{folder.path}/commondir", *_hooks_in(f"{folder.path}/hooks", disk)]
        executed += [*folder.config.includes, *folder.pointers]
    for root in roots:
        executed += _hook_manager_files(f"{root}/hooks", workspace, disk)
    for tree, setting in applied:
        executed += _programs_named_by(setting, tree, workspace, host, disk)

    used = list(_used_by_person(user.settings, top or workspace, host))
    used += _used_by_repository(folders, top or workspace, shared, host, disk)
    # Only on Linux are the repositories in a plain folder judged.
    if not above and not git_folder_of(workspace, disk) and sys.platform == "linux":
        used += _used_by_projects_in(workspace, host, disk)

    nested = [f"{each.path}/{name}" for each in folders for name in ("modules", "worktrees")]
    return GitLayout(
        shared=shared,
        roots=roots,
        configs=[f"{each.path}/{name}" for each in folders for name in CONFIG_NAMES],
        executed=executed,
        passed_through=[dot_git, *nested],
        top=top,
        own_configs=[*user_files, *user.includes],
        signs_commits=any(setting.name in _SIGNING for _, setting in applied),
        own_hooks=_hook_folders(user.settings, host.folders.home),
        used=used,
        read_at=read_at,
    )


def standing_alone(layout: GitLayout) -> GitLayout:
    """A task's repository must not choose what is shown, nor bring the one that it lies in."""
    layout = layout._replace(used=[each for each in layout.used if each.kind == "alternates"])
    return layout._replace(top=None, shared=None) if layout.top else layout


def missing_from(rules: RuleTable, layout: GitLayout, disk: Disk) -> list[UsedPath]:
    """What git would use, but the rules hide. Every list of alternates is included."""

    def is_hidden(path: str) -> bool:
        return disk.entry(path).exists and not rules.governing(path).is_readable

    return [
        each
        for each in dict.fromkeys(layout.used)
        if each.kind == "alternates" or is_hidden(disk.resolve(each.path).path)
    ]


def judged_in(perimeter: Perimeter, layout: GitLayout, disk: Disk) -> tuple[str, ...]:
    """The protected paths and links whose changes go before the judge. The rest are fixed."""
    workspace = perimeter.workspace
    fixed = list(layout.own_configs)
    # The judge's list of start-up files has spaces between the names.
    fixed += [f"{workspace}/{name}" for name in perimeter.shell_files if name.split() != [name]]
    for name in combined(perimeter.presets, "protects").split():
        path = f"{workspace}/{name}"
        # An agent's folder changes with a checkout only if git tracks it.
        is_untracked = disk.entry(path).exists and not tracks(layout.top or workspace, path, disk)
        # No read-only mount can cover a folder in which the agent must write to do its work.
        is_in_use = perimeter.rules.is_writable(f"{path}/worktrees") or (
            name == ".opencode" and not disk.entry(f"{path}/.gitignore").exists
        )
        if (is_untracked and not is_in_use) or name.startswith((".env", ".aider")):
            fixed.append(path)
    steps = {step for real, links in map(disk.resolve, fixed) for step in (real, *links)}
    named = {rule.path: rule.name for rule in perimeter.rules if rule.level == "read"}
    policy = f"{workspace}/{PROJECT_FILE}"
    judged = [policy] if named.get(policy) == "policy" else []
    for path, name in (*named.items(), *perimeter.protected_links.items()):
        if name == "protected" and path not in steps:
            judged.append(path)
    return tuple(judged)


def denied_in_work_tree(perimeter: Perimeter, disk: Disk) -> list[str]:
    """The hidden paths in the workspace and the rest of its work tree, which git would miss."""
    rules, workspace = perimeter.rules, perimeter.workspace
    inside = f"{nearest_top(workspace, disk) or workspace}/"
    return [
        rule.path
        for rule in rules
        if rule.level == "deny" and rule.path.startswith(inside)
        if rules.above(rule.path).is_readable and disk.entry(rule.path).exists
    ]


def _top_to_show(workspace: str, host: Host, disk: Disk) -> str | None:
    """A harness's scratch folder may lie in a repository without being a part of it."""
    top = next(iter(tops_above(workspace, host, disk)), workspace)
    is_part = top != workspace and (is_current_folder(workspace) or tracks(top, workspace, disk))
    return top if is_part else None


def _looks_bare(folder: str, disk: Disk) -> bool:
    """Whether git could take the folder itself for a repository's data."""
    has_data = any(disk.entry(f"{folder}/{name}").exists for name in ("objects", "commondir"))
    return has_data and disk.entry(f"{folder}/HEAD").kind in ("file", "link")


def git_folders(root: str, disk: Disk) -> Iterator[str]:
    """A git folder, and those of its worktrees and submodules."""
    # Each entry is a name that is yet to be resolved, and whether a git folder holds it.
    pending = [(root, False)]
    seen: set[str] = set()
    while pending:
        named, is_in_git = pending.pop()
        folder = disk.resolve(named).path
        if folder in seen or disk.entry(folder).kind != "folder":
            continue
        is_git = not seen or (not is_in_git and disk.entry(f"{folder}/HEAD").exists)
        seen.add(folder)
        if is_git:
            yield folder
        names = ("modules", "worktrees") if is_git else disk.names(folder)
        pending += ((child_of(folder, name), is_git) for name in names)
        if len(seen) > _MOST_FOLDERS:
            raise PolicyError(
                f"{printable(root)} holds more than {_MOST_FOLDERS} submodule and worktree "
                "entries, too many to protect. Remove the stale ones."
            )


def _roots(workspace: str, shared: str | None, above: str | None, disk: Disk) -> list[str]:
    roots = [disk.resolve(f"{workspace}/.git").path]
    if shared:
        roots.append(shared)
    if _looks_bare(workspace, disk):
        roots.append(workspace)
    # A pointer may lead to any folder, and an enclosing repository may keep its hooks here.
    for top in filter(None, (workspace, above)):
        folder = git_folder_of(top, disk)
        if folder and folder not in roots and parent_of(parent_of(folder)) not in roots:
            roots.append(folder)
    return roots


def _read_git_folder(folder: str, host: Host, disk: Disk) -> _GitFolder:
    config = _read_config([f"{folder}/{name}" for name in CONFIG_NAMES], host)
    pointers = [joined(joined(folder, tree), ".git") for tree in work_trees_in(config.settings)]
    if back := read_pointer(f"{folder}/gitdir"):
        pointers.append(joined(folder, back))
    pointers = [path for path in pointers if disk.entry(disk.resolve(path).path).kind == "file"]
    return _GitFolder(folder, config, pointers)


def _settings_by_work_tree(
    user: list[Setting], folders: list[_GitFolder], tops: set[str]
) -> list[tuple[str, Setting]]:
    """Pairs each setting with every work tree from which git may read its relative paths."""
    pairs = [(top, setting) for top in tops for setting in user]
    settings_of: dict[str, list[Setting]] = {}
    for folder in folders:
        own = settings_of[folder.path] = folder.config.settings
        # A linked worktree also obeys the config of the repository that it belongs to.
        is_linked = name_of(parent_of(folder.path)) == "worktrees"
        common = settings_of.get(parent_of(parent_of(folder.path)), []) if is_linked else []
        others = set(map(parent_of, folder.pointers)) - tops
        pairs += [(top, setting) for top in tops for setting in own]
        pairs += [(tree, setting) for tree in others for setting in (*user, *common, *own)]
    return pairs


def _hook_folders(settings: list[Setting], home: str) -> list[str]:
    named = (file_named_by(each.value or "") for each in settings if each.name == "core.hookspath")
    return [home + path[1:] if path.startswith("~/") else path for path in named]


def _hooks_in(folder: str, disk: Disk) -> list[str]:
    """A rule on the folder covers its hooks, but not the targets of those that are links."""
    return [folder, *_linked_hooks(folder, disk)]


def _linked_hooks(folder: str, disk: Disk) -> list[str]:
    real = disk.resolve(folder).path
    names = disk.names(real) if disk.entry(real).kind == "folder" else ()
    hooks = (child_of(real, name) for name in names if not name.endswith(".sample"))
    return [hook for hook in hooks if disk.entry(hook).kind == "link"]


def _used_by_person(settings: list[Setting], top: str, host: Host) -> Iterator[UsedPath]:
    """The rest of what their config names comes with its copy, or as `own_hooks`."""
    for setting in settings:
        yield from _shaping_programs(setting, top, "", host)
        if setting.value and setting.name == "init.templatedir":
            yield UsedPath("templates", expand(setting.value, "/", host.folders.home), "")


def _used_by_repository(
    folders: list[_GitFolder], work_tree: str, shared: str | None, host: Host, disk: Disk
) -> Iterator[UsedPath]:
    own = git_folder_of(work_tree, disk)
    for folder, config, _ in folders:
        # Only these choose what is shown, since an agent can make others look like a submodule's.
        if folder in (shared, own):
            yield from _used_by(folder, config, work_tree, host, disk)
        if folder == own:  # a linked worktree ignores the shared config's
            for tree in work_trees_in(config.settings):
                yield UsedPath("tree", joined(folder, tree), folder)
        alternates = f"{folder}/objects/info/alternates"
        if disk.entry(alternates).exists:
            yield UsedPath("alternates", alternates, folder)
    if own and not shared:
        yield UsedPath("data", own, "")


def _used_by_projects_in(workspace: str, host: Host, disk: Disk) -> Iterator[UsedPath]:
    """The workspace may be a folder of repositories. The guard protects those, with no rules."""
    names = (name for name in disk.names(workspace)[:_MOST_NAMES] if not name.startswith("."))
    tops = (f"{workspace}/{name}" for name in names)
    real = (top for top in tops if disk.entry(top).kind == "folder")
    projects = (top for top in real if disk.entry(f"{top}/.git").kind == "folder")
    projects = (top for top in projects if ".git" in disk.names(top))  # or it was never judged
    for top in islice(projects, MOST_WITH_RULES):
        config = _read_config([f"{top}/.git/config"], host)
        yield from _used_by(f"{top}/.git", config, top, host, disk)


def _used_by(folder: str, config: _Config, top: str, host: Host, disk: Disk) -> Iterator[UsedPath]:
    hooks, home = [f"{folder}/hooks"], host.folders.home
    yield from (UsedPath("include", path, folder) for path in config.includes)
    yield from (UsedPath("patterns", f"{folder}/info/{name}", folder) for name in _PATTERN_FILES)
    for setting in config.settings:
        yield from _shaping_programs(setting, top, folder, host)
        if setting.value and setting.name == "core.hookspath":
            hooks.append(_expand(setting.value, top, host))
        elif setting.value and setting.name in TEXT_FILES:
            yield UsedPath("text", expand(setting.value, top, home), folder)
    for each in hooks:
        yield UsedPath("hooks", each, folder)
        links = (f"{each}/{name_of(link)}" for link in _linked_hooks(each, disk))
        yield from (UsedPath("program", link, folder) for link in links)


def _shaping_programs(setting: Setting, top: str, folder: str, host: Host) -> list[UsedPath]:
    words = scripts_named_by(setting) if setting.section in _SHAPING else ()
    return [UsedPath("program", _expand(word, top, host), folder) for word in words]


def _programs_named_by(
    setting: Setting, top: str, workspace: str, host: Host, disk: Disk
) -> Iterator[str]:
    for word in scripts_named_by(setting):
        path = _expand(word, top, host)
        if disk.entry(disk.resolve(path).path).kind != "folder":
            yield path
    if setting.value and setting.name == "core.hookspath":
        path = _expand(setting.value, top, host)
        if disk.resolve(path).path == workspace:
            yield from (f"{path}/{name}" for name in HOOK_NAMES.split())
        else:
            yield from _hooks_in(path, disk)


def _hook_manager_files(hooks: str, top: str, disk: Disk) -> Iterator[str]:
    """A hook that calls a manager, such as pre-commit, runs what that manager's files say."""
    tree = DiskTree(disk, is_contested=False)
    for name in disk.names(hooks):
        if name.endswith(".sample"):
            continue
        hook = tree.read(disk.resolve(f"{hooks}/{name}").path) or b""
        for word, files in HOOK_MANAGERS.items():
            if word in hook:
                yield from (f"{top}/{file}" for file in files.split())


def _read_config(files: Sequence[str], host: Host) -> _Config:
    config = _Config(settings=[], includes=[])
    for file in files:
        pending = [file]
        for _ in range(_MOST_INCLUDES):
            if not pending:
                break
            path = pending.pop()
            settings = read_config(path)
            config.settings.extend(settings)
            for each in settings:
                if each.value and each.key == "path" and each.section.startswith("include"):
                    pending.append(_expand(each.value, parent_of(path), host))
                    config.includes.append(pending[-1])
    return config


def _expand(path: str, folder: str, host: Host) -> str:
    path = file_named_by(path)
    return host.folders.home + path[1:] if path.startswith("~/") else joined(folder, path)
