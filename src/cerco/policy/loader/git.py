"""Everything that git on the host would execute, or be redirected by. Git itself is never run."""

import os
import sys
from collections.abc import Container, Iterator
from typing import NamedTuple

from cerco.errors import PolicyError
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import ancestors, child_of, name_of, named_by, parent_of
from cerco.host.text import printable
from cerco.policy.gitconfig import Setting
from cerco.policy.loader.checkouts import LARGEST_CONFIG as LARGEST_CONFIG
from cerco.policy.loader.checkouts import (
    first_line,
    git_folder_of,
    joined,
    read_config,
    shared_data,
    tops_above,
    tracks,
    work_trees_in,
)
from cerco.policy.loader.workspace import is_current_folder

CONFIG_NAMES = ("config", "config.worktree")
GUARDED_NAMES = (*CONFIG_NAMES, "commondir", "hooks")

_MOST_FOLDERS = 5000
_HOOK_NAMES = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-auto-gc post-rewrite
    reference-transaction post-index-change sendemail-validate
"""


class GitLayout(NamedTuple):
    shared: str | None  # git data outside the workspace that belongs to it
    roots: list[str]
    configs: list[str]  # the repository's own config files
    executed: list[str]  # hooks, pointers and included files; they need not exist
    passed_through: list[str]  # paths whose links must stay as they are
    top: str | None = None  # of the work tree, if the workspace is a subfolder of it


def discover(
    workspace: str, host: Host, disk: Disk, known: Container[str] | None = None
) -> GitLayout:
    """With `known`, a worktree or submodule counts only if its pointer file is in there."""
    dot_git = f"{workspace}/.git"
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
    user_configs = _user_configs(host)
    layout.executed.extend(user_configs)
    everywhere = [setting for path in user_configs for setting in _settings(path, host, layout)]
    hook_paths = [(top, setting) for top in tops for setting in everywhere]
    settings_of: dict[str, list[Setting]] = {}
    for root in layout.roots:
        for folder in git_folders(root, disk):
            own, trees = _add_folder(folder, host, disk, layout, known)
            settings_of[folder] = own
            # A linked worktree also obeys the config of the repository that it belongs to.
            is_linked = name_of(parent_of(folder)) == "worktrees"
            common = settings_of.get(parent_of(parent_of(folder)), []) if is_linked else []
            hook_paths += [(top, setting) for top in tops for setting in own]
            applied = (*everywhere, *common, *own)
            hook_paths += [(tree, setting) for tree in trees - tops for setting in applied]
    for tree, setting in hook_paths:
        _add_programs(tree, setting, workspace, host, disk, layout)
    return layout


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
    pending, seen = [(root, True)], {root}
    while pending:
        folder, is_git = pending.pop()
        if disk.entry(folder).kind != "folder":
            continue
        yield folder, is_git
        for name in ("worktrees", "modules") if is_git else disk.names(folder):
            path = disk.resolve(child_of(folder, name)).path
            if path not in seen:
                seen.add(path)
                pending.append((path, not is_git and disk.entry(f"{path}/HEAD").exists))
        if len(seen) > _MOST_FOLDERS:
            raise PolicyError(
                f"{printable(root)} holds more than {_MOST_FOLDERS} submodule and worktree "
                "entries, too many to protect. Remove the stale ones."
            )


def _add_folder(
    folder: str, host: Host, disk: Disk, layout: GitLayout, known: Container[str] | None
) -> tuple[list[Setting], set[str]]:
    """Notes what a git folder holds. Returns its settings, and the work trees that it names."""
    configs = [f"{folder}/{name}" for name in CONFIG_NAMES]
    layout.configs.extend(configs)
    layout.executed.append(f"{folder}/commondir")
    layout.passed_through.extend((f"{folder}/modules", f"{folder}/worktrees"))
    _add_hooks(f"{folder}/hooks", disk, layout)
    settings = [setting for path in configs for setting in _settings(path, host, layout)]
    pointers = [joined(joined(folder, tree), ".git") for tree in work_trees_in(settings)]
    if back := first_line(f"{folder}/gitdir"):
        pointers.append(joined(folder, back))
    pointers = [path for path in pointers if disk.entry(disk.resolve(path).path).kind == "file"]
    if known is not None:
        pointers = [path for path in pointers if disk.resolve(path).path in known]
    layout.executed.extend(pointers)
    return settings, {parent_of(pointer) for pointer in pointers}


def _add_hooks(folder: str, disk: Disk, layout: GitLayout) -> None:
    layout.executed.append(folder)
    real = disk.resolve(folder).path
    if disk.entry(real).kind == "folder":
        hooks = [child_of(real, name) for name in disk.names(real) if not name.endswith(".sample")]
        layout.executed.extend(hook for hook in hooks if disk.entry(hook).kind == "link")


def _add_programs(
    top: str, setting: Setting, workspace: str, host: Host, disk: Disk, layout: GitLayout
) -> None:
    if not setting.value or setting.name not in ("core.hookspath", "core.fsmonitor"):
        return
    path = _expand(setting.value, top, host)
    if setting.key == "fsmonitor":
        if "/" in setting.value or os.sep in setting.value:
            layout.executed.append(path)
    elif disk.resolve(path).path == workspace:
        layout.executed.extend(f"{path}/{name}" for name in _HOOK_NAMES.split())
    else:
        _add_hooks(path, disk, layout)


def _user_configs(host: Host) -> list[str]:
    named = named_by(host.environ.get("GIT_CONFIG_GLOBAL", ""))
    usual = [f"{host.folders.home}/.gitconfig", f"{host.folders.config}/git/config"]
    if sys.platform == "win32":  # git keeps to its Linux folders there, and prefers $HOME
        homes = dict.fromkeys(each.home for each in host.all_folders)
        usual += [
            f"{home}/{name}" for home in homes for name in (".gitconfig", ".config/git/config")
        ]
    else:
        usual.append("/etc/gitconfig")
    return [*usual, *([named] if named else [])]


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
    return host.folders.home + path[1:] if path.startswith("~/") else joined(folder, path)
