"""Which repository a workspace belongs to: the one above a subfolder, or a worktree's own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from cerco.core.git import gitconfig
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of, root_of
from cerco.core.host.text import quoted
from cerco.errors import PolicyError


def tops_above(workspace: str, host: Host, disk: Disk) -> list[str]:
    """The top of each work tree that holds the workspace or is it, nearest first.

    A repository of dotfiles does not make the home folder a project. Nor does one count that
    belongs to someone else, as git has it: anybody can make a `.git` in a shared folder.
    """
    homes = [disk.resolve(each.home).path for each in host.all_folders]
    found = [workspace] if disk.entry(f"{workspace}/.git").exists else []
    for folder in ancestors(workspace):
        if folder == root_of(folder) or any(is_within(home, folder) for home in homes):
            break
        if disk.entry(f"{folder}/.git").exists and _is_own(folder) and _is_own(f"{folder}/.git"):
            found.append(folder)
    return found


def nearest_top(folder: str, disk: Disk) -> str | None:
    """The folder itself or the first above it that has a `.git`, whoever owns that."""
    tops = (top for top in (folder, *ancestors(folder)) if disk.entry(f"{top}/.git").exists)
    return next(tops, None)


def _is_own(path: str) -> bool:
    try:
        return sys.platform == "win32" or fs.lstat(path).st_uid == fs.geteuid()
    except OSError:
        return False


def tracks(top: str, folder: str, disk: Disk) -> bool:
    """Whether the index names a file in this folder. A compressed index may hide that it does."""
    try:
        index = read_small(f"{git_folder_of(top, disk)}/index", LARGEST_INDEX)
    except OSError:
        return False
    return os.fsencode(folder[len(top) + 1 :]) + b"/" in index


def other_work_trees(top: str, disk: Disk) -> list[str]:
    """The repository's other work trees. Each link between them is checked from both ends."""
    data = shared_data(top, disk) or f"{top}/.git"
    named = [
        parent_of(disk.resolve(joined(folder, back)).path)
        for folder in _worktree_folders(data, disk)
        if (back := read_pointer(f"{folder}/gitdir"))
    ]
    linked = [each for each in named if shared_data(each, disk) == data]
    main = [parent_of(data)] if name_of(data) == ".git" else []
    return [each for each in (*main, *linked) if each != top]


def pointer_to(git_folder: str, disk: Disk) -> str | None:
    """The `.git` file of the linked worktree that has this git folder, if it points back."""
    if not (named := read_pointer(f"{git_folder}/gitdir")):
        return None
    pointer = disk.resolve(joined(git_folder, named)).path
    is_linked = (
        name_of(pointer) == ".git" and _named_by_git_file(parent_of(pointer), disk) == git_folder
    )
    return pointer if is_linked else None


def worktree_pointers(git_roots: Iterable[str], disk: Disk) -> list[str]:
    """The `.git` file of each linked worktree. Git prunes the index of one that lacks its file."""
    folders = (folder for root in git_roots for folder in _worktree_folders(root, disk))
    return [pointer for folder in folders if (pointer := pointer_to(folder, disk))]


def _worktree_folders(data: str, disk: Disk) -> list[str]:
    return [f"{data}/worktrees/{name}" for name in disk.names(f"{data}/worktrees")]


def git_folder_of(top: str, disk: Disk) -> str | None:
    folder = _named_by_git_file(top, disk) or disk.resolve(f"{top}/.git").path
    return folder if disk.entry(folder).kind == "folder" else None


def data_of(git_folder: str) -> str:
    """The folder with the objects, references and config that this one's work tree uses."""
    return joined(git_folder, read_pointer(f"{git_folder}/commondir") or ".")


def shared_data(top: str, disk: Disk) -> str | None:
    """The git data of a linked worktree or a submodule, if that data points back here.

    The pointer in the work tree proves nothing, as an agent may have written it.
    """
    folder = _named_by_git_file(top, disk)
    if folder is None or is_within(folder, top):
        return None

    def leads_to(relative: str, expected: str) -> bool:
        return bool(relative) and disk.resolve(joined(folder, relative)).path == expected

    common = parent_of(parent_of(folder))
    if (
        name_of(parent_of(folder)) == "worktrees"
        and leads_to(read_pointer(f"{folder}/gitdir"), f"{top}/.git")
        and leads_to(read_pointer(f"{folder}/commondir"), common)
        and disk.entry(f"{common}/HEAD").exists
        and disk.entry(f"{common}/objects").exists
    ):
        return common
    if "/modules/" in folder:
        # `git sparse-checkout` moves the setting from one file to the other.
        settings = [*read_config(f"{folder}/config"), *read_config(f"{folder}/config.worktree")]
        if any(leads_to(tree, top) for tree in work_trees_in(settings)):
            return folder
    return None


def _named_by_git_file(top: str, disk: Disk) -> str | None:
    line = read_pointer(f"{top}/.git")
    if not line.startswith("gitdir: "):
        return None
    return disk.resolve(joined(top, line.removeprefix("gitdir: "))).path


def read_config(path: str) -> list[gitconfig.Setting]:
    try:
        return gitconfig.parse_leniently(read_small(path, gitconfig.LARGEST_CONFIG))
    except (OSError, ValueError):
        return []


def work_trees_in(settings: list[gitconfig.Setting]) -> list[str]:
    return [each.value for each in settings if each.value and each.name == "core.worktree"]


def joined(folder: str, written: str) -> str:
    """Where a path in one of git's files leads."""
    if sys.platform == "win32":
        refuse_other_share(written, folder)
    return fs.path.join(folder, written)


def refuse_other_share(written: str, folder: str) -> None:
    """On Windows, merely resolving a path on a share would log in to that server."""
    from cerco.windows_host import winpaths

    if winpaths.names_another_share(written, folder):
        raise PolicyError(
            f"git's files in {quoted(folder)} lead to {quoted(written)}, a network share. If you "
            "know that server, give the share a drive letter and name it by that."
        )


def read_pointer(path: str) -> str:
    """The content of a file such as `.git` or `commondir`, which holds one path. Empty if none."""
    try:
        line = os.fsdecode(read_small(path, 8192)).rstrip("\r\n")
    except OSError:
        return ""
    return "" if "\0" in line else line
