"""Finds the paths, present or not, that git on the host would act on, for the policy's rules.

Rules let the kernel refuse a change. What they do not cover is left to `judge`.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from cerco.core.git.checkouts import (
    first_line,
    git_folder_of,
    joined,
    read_config,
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
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.rules import RuleTable
from cerco.errors import PolicyError

_MOST_FOLDERS = 5000
# A mount for every submodule would slow each start, so on Linux the guard alone keeps the rest.
MOST_WITH_RULES = 32 if sys.platform == "linux" else _MOST_FOLDERS
_PATTERN_FILES = ("exclude", "attributes")
_MOST_NAMES = 200  # of a workspace, among which projects are looked for
# The sections whose programs decide what a commit holds, or what a diff shows.
_SHAPING = ("filter", "diff", "merge", "hook")


class UsedPath(NamedTuple):
    """A path that git would use, and that the sandbox may hide; see `git_outside`."""

    kind: Literal[
        "hooks", "program", "include", "text", "templates", "alternates", "patterns", "data", "tree"
    ]
    path: str
    git_folder: str  # whose config or hooks name it; empty for the person's own config


class GitLayout(NamedTuple):
    shared: str | None  # git data outside the workspace that belongs to it
    roots: list[str]
    configs: list[str]  # the repository's own config files
    executed: list[str]  # hooks, pointers and included files; they need not exist
    passed_through: list[str]  # paths whose links must stay as they are
    top: str | None = None  # of the work tree, if the workspace is a subfolder of it
    own_configs: Sequence[str] = ()  # the person's, with the files that they include
    signs_commits: bool = False
    own_hooks: Sequence[str] = ()  # the folders that the person's config gives every repository
    used: Sequence[UsedPath] = ()
    read_at: int = 0  # in nanoseconds, before any of this was read


def discover(workspace: str, host: Host, disk: Disk) -> GitLayout:
    dot_git, read_at = f"{workspace}/.git", time.time_ns()
    top = _top_to_show(workspace, host, disk)
    shared = shared_data(top or workspace, disk)
    if top and not shared and disk.entry(f"{top}/.git").kind == "folder":
        shared = f"{top}/.git"
    layout = GitLayout(shared, [disk.resolve(dot_git).path], [], [], [], top)
    if layout.shared:
        layout.roots.append(layout.shared)
    if looks_bare(workspace, disk):
        layout.roots.append(workspace)

    tops = {workspace}
    above = next((top for top in ancestors(workspace) if disk.entry(f"{top}/.git").exists), None)
    pointed = [git_folder_of(top, disk) for top in (workspace, above) if top]
    # A pointer may lead to any folder, and an enclosing repository may keep its hooks here.
    for folder in filter(None, pointed):
        if folder not in layout.roots and parent_of(parent_of(folder)) not in layout.roots:
            layout.roots.append(folder)
    if above:
        tops.add(above)

    layout.passed_through.append(dot_git)
    if disk.entry(layout.roots[0]).kind == "file":
        layout.executed.append(dot_git)
    user_configs, start = own_configs(host), len(layout.executed)
    layout.executed.extend(user_configs)
    everywhere = [setting for path in user_configs for setting in _settings(path, host, layout)]
    hooks = [file_named_by(s.value or "") for s in everywhere if s.name == "core.hookspath"]
    hooks = [host.folders.home + each[1:] if each.startswith("~/") else each for each in hooks]
    layout = layout._replace(own_configs=layout.executed[start:], own_hooks=hooks)
    hook_paths = [(top, setting) for top in tops for setting in everywhere]
    settings_of: dict[str, list[Setting]] = {}
    work_tree = top or workspace
    used = list(_used_by_person(everywhere, work_tree, host))
    # Only these choose what is shown, since an agent can make others look like a submodule's.
    own_folders = (shared, git_folder_of(work_tree, disk))
    for root in layout.roots:
        for folder in islice(git_folders(root, disk), MOST_WITH_RULES):
            own, includes, trees = _add_folder(folder, host, disk, layout)
            if folder in own_folders:
                used += _used_by(folder, own, includes, work_tree, host, disk)
            if folder == own_folders[1]:  # a linked worktree ignores the shared config's
                used += [
                    UsedPath("tree", joined(folder, each), folder) for each in work_trees_in(own)
                ]
            if disk.entry(alternates := f"{folder}/objects/info/alternates").exists:
                used.append(UsedPath("alternates", alternates, folder))
            settings_of[folder] = own
            # A linked worktree also obeys the config of the repository that it belongs to.
            is_linked = name_of(parent_of(folder)) == "worktrees"
            common = settings_of.get(parent_of(parent_of(folder)), []) if is_linked else []
            hook_paths += [(top, setting) for top in tops for setting in own]
            applied = (*everywhere, *common, *own)
            hook_paths += [(tree, setting) for tree in trees - tops for setting in applied]
    if (data := own_folders[1]) and not shared:
        used.append(UsedPath("data", data, ""))
    if not above and not pointed[0] and sys.platform == "linux":  # only there are they judged
        used += _used_by_projects_in(workspace, host, disk)
    for root in layout.roots:
        _add_hook_managers(f"{root}/hooks", workspace, disk, layout)
    for tree, setting in hook_paths:
        _add_programs(tree, setting, workspace, host, disk, layout)
    signing = ("commit.gpgsign", "tag.gpgsign", "user.signingkey", "gpg.ssh.defaultkeycommand")
    signs_commits = any(each.name in signing for _, each in hook_paths)
    return layout._replace(signs_commits=signs_commits, used=used, read_at=read_at)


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
    for name in (name for each in perimeter.presets for name in PRESETS[each].protects.split()):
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
        judged += [path] if name == "protected" and path not in steps else []
    return tuple(judged)


def denied_in_work_tree(perimeter: Perimeter, disk: Disk) -> list[str]:
    """What git would stumble over, in the workspace and the rest of its repository."""
    rules, workspace = perimeter.rules, perimeter.workspace
    tops = (top for top in (workspace, *ancestors(workspace)) if disk.entry(f"{top}/.git").exists)
    inside = f"{next(tops, workspace)}/"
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


def looks_bare(folder: str, disk: Disk) -> bool:
    """Whether git could take the folder itself for a repository's data."""
    has_data = any(disk.entry(f"{folder}/{name}").exists for name in ("objects", "commondir"))
    return has_data and disk.entry(f"{folder}/HEAD").kind in ("file", "link")


def git_folders(root: str, disk: Disk) -> Iterator[str]:
    """A git folder, and those of its worktrees and submodules."""
    return (folder for folder, is_git in walk_git_folders(root, disk) if is_git)


def walk_git_folders(root: str, disk: Disk) -> Iterator[tuple[str, bool]]:
    """Also the folders on the way to them, each with whether it is a git folder."""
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
        yield folder, is_git
        names = ("modules", "worktrees") if is_git else disk.names(folder)
        pending += ((child_of(folder, name), is_git) for name in names)
        if len(seen) > _MOST_FOLDERS:
            raise PolicyError(
                f"{printable(root)} holds more than {_MOST_FOLDERS} submodule and worktree "
                "entries, too many to protect. Remove the stale ones."
            )


def _add_folder(
    folder: str, host: Host, disk: Disk, layout: GitLayout
) -> tuple[list[Setting], list[str], set[str]]:
    """Notes what a git folder holds. Returns its settings, the files that those include, and the
    work trees that it names."""
    configs = [f"{folder}/{name}" for name in CONFIG_NAMES]
    layout.configs.extend(configs)
    layout.executed.append(f"{folder}/commondir")
    layout.passed_through.extend((f"{folder}/modules", f"{folder}/worktrees"))
    _add_hooks(f"{folder}/hooks", disk, layout)
    start = len(layout.executed)
    settings = [setting for path in configs for setting in _settings(path, host, layout)]
    includes = layout.executed[start:]
    pointers = [joined(joined(folder, tree), ".git") for tree in work_trees_in(settings)]
    if back := first_line(f"{folder}/gitdir"):
        pointers.append(joined(folder, back))
    pointers = [path for path in pointers if disk.entry(disk.resolve(path).path).kind == "file"]
    layout.executed.extend(pointers)
    return settings, includes, {parent_of(pointer) for pointer in pointers}


def _add_hooks(folder: str, disk: Disk, layout: GitLayout) -> None:
    layout.executed.extend((folder, *_linked_hooks(folder, disk)))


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


def _used_by_projects_in(workspace: str, host: Host, disk: Disk) -> Iterator[UsedPath]:
    """For a workspace that is no repository, but a folder of them."""
    names = (name for name in disk.names(workspace)[:_MOST_NAMES] if not name.startswith("."))
    tops = (f"{workspace}/{name}" for name in names)
    real = (top for top in tops if disk.entry(top).kind == "folder")
    projects = (top for top in real if disk.entry(f"{top}/.git").kind == "folder")
    projects = (top for top in projects if ".git" in disk.names(top))  # or it was never judged
    for top in islice(projects, MOST_WITH_RULES):
        found = GitLayout(None, [], [], [], [])  # they get no rules, since the guard keeps them
        settings = _settings(f"{top}/.git/config", host, found)
        yield from _used_by(f"{top}/.git", settings, found.executed, top, host, disk)


def _used_by(
    folder: str, settings: list[Setting], includes: list[str], top: str, host: Host, disk: Disk
) -> Iterator[UsedPath]:
    hooks, home = [f"{folder}/hooks"], host.folders.home
    yield from (UsedPath("include", path, folder) for path in includes)
    yield from (UsedPath("patterns", f"{folder}/info/{name}", folder) for name in _PATTERN_FILES)
    for setting in settings:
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


def _add_programs(
    top: str, setting: Setting, workspace: str, host: Host, disk: Disk, layout: GitLayout
) -> None:
    for word in scripts_named_by(setting):
        if disk.entry(disk.resolve(path := _expand(word, top, host)).path).kind != "folder":
            layout.executed.append(path)
    if setting.value and setting.name == "core.hookspath":
        path = _expand(setting.value, top, host)
        if disk.resolve(path).path == workspace:
            layout.executed.extend(f"{path}/{name}" for name in HOOK_NAMES.split())
        else:
            _add_hooks(path, disk, layout)


def _add_hook_managers(hooks: str, top: str, disk: Disk, layout: GitLayout) -> None:
    tree = DiskTree(disk, is_contested=False)
    for name in (name for name in disk.names(hooks) if not name.endswith(".sample")):
        hook = tree.read(disk.resolve(f"{hooks}/{name}").path) or b""
        for files in (files for word, files in HOOK_MANAGERS.items() if word in hook):
            layout.executed.extend(f"{top}/{file}" for file in files.split())


def _settings(path: str, host: Host, layout: GitLayout) -> list[Setting]:
    """A config's settings with those it includes, whatever their conditions."""
    found: list[Setting] = []
    pending, budget = [path], 100
    while pending and (budget := budget - 1):
        path = pending.pop()
        settings = read_config(path)
        found += settings
        for setting in settings:
            if setting.value and setting.key == "path" and setting.section.startswith("include"):
                pending.append(_expand(setting.value, parent_of(path), host))
                layout.executed.append(pending[-1])
    return found


def _expand(path: str, folder: str, host: Host) -> str:
    path = file_named_by(path)
    return host.folders.home + path[1:] if path.startswith("~/") else joined(folder, path)
