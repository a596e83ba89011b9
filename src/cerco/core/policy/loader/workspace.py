"""Reads the paths that a caller gives, and checks that a folder may be a workspace."""

from __future__ import annotations

import sys

from cerco.core.host import fs
from cerco.core.host.disk import Disk, working_folder
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import is_within, named_by, root_of, typed
from cerco.core.host.text import native, printable
from cerco.errors import UsageError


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


class WayIn(NamedTuple):
    """The links by which the person has reached the workspace.

    It is found once for a sandbox, since the agent or the person may change those links later.
    """

    links: tuple[str, ...] = ()
    # Those that stand for a tool's settings, as ~/.config/nvim does, each with where it leads.
    settings: tuple[tuple[str, str], ...] = ()

    def leads_to_settings_in(self, top: str) -> bool:
        """Whether such a link has led from outside this work tree into a part of it."""
        into = (link for link, target in self.settings if target.startswith(f"{top}/"))
        return any(not is_within(link, top) for link in into)


def way_in(workspace: str, host: Host, disk: Disk, named: str = "") -> WayIn:
    """Goes by the shell's `$PWD`, and by the path with which the workspace was `named`."""
    if sys.platform == "win32":
        return WayIn()
    shells = named_by(host.environ.get("PWD", ""))
    if named.startswith("~/"):
        named = host.folders.home + named[1:]
    ways = [shells, named and absolute(named)]
    if shells and named and not named.startswith("/"):
        ways.append(f"{shells}/{named}")
    links: dict[str, None] = {}
    for folder, on_the_way in map(disk.resolve, filter(None, ways)):
        if is_within(folder, workspace) or is_within(workspace, folder):
            links |= dict.fromkeys(on_the_way)
    home = disk.resolve(host.folders.home).path
    of_tools = (link for link in links if link.startswith(f"{home}/.") or link == f"{home}/bin")
    return WayIn(tuple(links), tuple((link, disk.resolve(link).path) for link in of_tools))
