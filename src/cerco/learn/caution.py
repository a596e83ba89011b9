"""What is never suggested, however often a program asks for it."""

import re
import sys
from collections.abc import Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of, search_path
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.policy.addresses import HostName, class_of
from cerco.core.policy.decide import reason_for
from cerco.core.policy.loader import git
from cerco.core.policy.loader.table import TableBuilder
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import BASE
from cerco.core.policy.rules import Rule

_HIDDEN = ("credentials", "state", "sockets", "system")
_READ_ONLY = ("protected", "policy", "policy.outside", "code", "kernel", "launcher")
_SHARED = ("/tmp", "/var", "/var/tmp", "/dev/shm", "/home", "/root", "/mnt", "/media", "/srv")
_SYSTEM = (*(path for path in BASE.shows.split() if path[0] == "/"), "/boot", "/var/spool")
# In the home folder: what a login, a shell or the desktop runs unasked.
_RUN_AT_LOGIN = """
    .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .bashrc.d .zshrc .zshenv
    .zprofile .zlogin .oh-my-zsh .xprofile .xinitrc .xsession .pam_environment .vimrc .vim .emacs
    .emacs.d .tmux.conf bin .local/bin .local/lib .local/share/applications .local/share/systemd
    .config/fish .config/nvim .config/autostart .config/systemd .config/environment.d
"""
if sys.platform in ("win32", "darwin"):
    from cerco.core.policy.systems import SYSTEMS

    _RUN_AT_LOGIN += SYSTEMS[sys.platform].run_at_login
_STARTUP_NAMES = {
    ".git",
    ".envrc",
    "cerco.toml",
    *(name.split("/")[0] for name in STARTUP_FILES.split()),
}
_METADATA_NAMES = re.compile(r"(metadata|instance-data)(\.(.+\.)?(internal|goog))?")
_POWERFUL_SOCKETS = re.compile(
    r"docker|podman|containerd|crio|libvirt|lxd|incus|agent|ssh|tmux|screen|x11|wayland|bus$", re.I
)


class Caution:
    """Each method gives the reason to leave a grant to a person, or None."""

    def __init__(self, perimeter: Perimeter, file: str | None, host: Host, disk: Disk) -> None:
        self._short = perimeter.short
        self._homes = {disk.resolve(each.home).path for each in host.all_folders}
        self._protections = list(_protections(perimeter, file, host, disk))
        names = [name.replace("%20", " ") for name in _RUN_AT_LOGIN.split()]
        started = [f"{home}/{name}" for home in self._homes for name in names]
        on_path = search_path(host.environ)
        self._started = {disk.resolve(path).path for path in started}
        self._on_path = {disk.resolve(path).path for path in on_path}

    def about_path(self, path: str, *, writing: bool) -> str | None:
        if path == "/":
            return "that takes the whole file system"
        if any(is_within(home, path) for home in self._homes):
            return "that takes the whole home folder"
        for rule in self._protections:
            if is_within(path, rule.path) and (writing or rule.name in _HIDDEN):
                return reason_for(rule)
        if path in _SHARED or parent_of(path) == "/home":
            return f"that takes all of {path}, which others use too"
        for rule in self._protections:
            if rule.name in _HIDDEN and is_within(rule.path, path):
                return f"that takes {self._short(path)}, which holds {self._short(rule.path)}"
        return self._about_writing(path) if writing else None

    def about_socket(self, path: str) -> str | None:
        if _POWERFUL_SOCKETS.search(f"{name_of(parent_of(path))}/{name_of(path)}"):
            return "such a socket can give control of the host"
        return self.about_path(path, writing=False)

    def _about_writing(self, path: str) -> str | None:
        is_in_home = any(is_within(path, home) for home in self._homes)
        if not is_in_home and any(is_within(path, folder) for folder in _SYSTEM):
            return "that changes the system's own files"
        if (
            any(is_within(path, each) or is_within(each, path) for each in self._started)
            or not self._on_path.isdisjoint((path, parent_of(path)))
            or not _STARTUP_NAMES.isdisjoint(path.split("/"))
        ):
            return "the host may run what is written there, unasked"
        return None


def about_host(host: HostName) -> str | None:
    if isinstance(host, str):
        is_metadata = _METADATA_NAMES.fullmatch(host) is not None
    elif host.is_unspecified or host.is_multicast:
        return "that is not the address of one machine"
    else:
        is_metadata = class_of(host) in ("metadata", "link-local")
    return "a cloud's metadata service there hands out credentials" if is_metadata else None


def _protections(perimeter: Perimeter, file: str | None, host: Host, disk: Disk) -> Iterator[Rule]:
    """A table has a read-only protection only beneath a write rule, so open everything."""
    workspace = perimeter.workspace
    layout = git.discover(workspace, host, disk)
    files = [(file, True)] if file else []
    builder = TableBuilder(workspace, perimeter.presets, files, layout, host, disk)
    opened = {"/", "/tmp", perimeter.home, *ancestors(workspace)} - {"/dev"}
    for rule in builder.build(Rule(path, "write", "files.write", "a trial") for path in opened):
        if rule.name in (*_HIDDEN, *_READ_ONLY):
            yield rule
