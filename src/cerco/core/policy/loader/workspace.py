"""Reads the paths that a caller gives, and checks that a folder may be a workspace."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.disk import Disk, working_folder
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within, named_by, root_of, typed
from cerco.core.host.text import native, printable
from cerco.errors import UsageError

_SHELL_FILES = """
    .profile .bash_profile .bash_login .bashrc .bash_aliases .zshenv .zprofile .zshrc .zlogin
    .config/fish/config.fish
"""


def current_folder() -> str:
    try:
        return working_folder()
    except OSError:
        raise UsageError("the current folder no longer exists. Change to another.") from None


def is_current_folder(path: str) -> bool:
    try:
        return working_folder() == path
    except OSError:
        return False


def checked_path(path: str) -> str:
    """A path from the command line or a caller, in Cerco's form."""
    try:
        return typed(path)
    except ValueError as error:
        raise UsageError(f"cannot use the path {printable(path)}: {error}.") from None


def absolute(path: str) -> str:
    """Unlike `os.path.abspath`, this leaves ".." alone: after a link it means something else."""
    if "\0" in path:
        raise UsageError(f"the path {printable(path)} holds a NUL character.")
    path = checked_path(native(path))
    if sys.platform == "win32":
        return fs.absolute(path)
    return path if path.startswith("/") else f"{current_folder()}/{path}"


def resolve_workspace(named: str, host: Host, disk: Disk) -> str:
    named = checked_path(named)
    if named == "~" or named.startswith("~/"):
        named = host.folders.home + named[1:]
    workspace = disk.resolve(absolute(named)).path
    if not named or disk.entry(workspace).kind != "folder":
        raise UsageError(
            f'the workspace "{printable(named)}" is not a folder that you can open. '
            "Check the path, or create it."
        )
    if any(is_within(disk.resolve(each.home).path, workspace) for each in host.all_folders):
        raise UsageError(
            f"{printable(workspace)} cannot be the workspace: your whole home folder would be "
            "writable. Change to a project's folder, or pass --workspace DIR."
        )
    if workspace == root_of(workspace):
        raise UsageError(
            f"{printable(workspace)} cannot be the workspace: it is a whole drive or share. "
            "Change to a project's folder, or pass --workspace DIR."
        )
    return workspace


def links_on_the_way_in(workspace: str, host: Host, disk: Disk) -> Sequence[str]:
    """The links in the path by which the person's shell knows the workspace, as in `$PWD`."""
    named = named_by(host.environ.get("PWD", ""))
    if sys.platform == "win32" or not named:
        return ()
    folder, links = disk.resolve(named)
    return links if is_within(folder, workspace) or is_within(workspace, folder) else ()


def is_entered_as_settings(workspace: str, top: str, host: Host, disk: Disk) -> bool:
    """Whether a link such as ~/.config/nvim has led the person into a part of the repository `top`.

    They may not know of the rest, which holds their other dotfiles, with the secrets in those.
    """
    home = disk.resolve(host.folders.home).path
    return any(
        is_within(disk.resolve(link).path, top) and disk.resolve(link).path != top
        for link in links_on_the_way_in(workspace, host, disk)
        if (link.startswith(f"{home}/.") or link == f"{home}/bin") and not is_within(link, top)
    )


def shell_files_in(workspace: str, home: str, disk: Disk) -> list[str]:
    """The start-up files of the person's shells that lead into the workspace."""
    paths = (f"{home}/{name}" for name in _SHELL_FILES.split())
    return [path for path in paths if is_within(disk.resolve(path).path, workspace)]
