"""What the `git-sign` and `git-push` presets cover: the person's signing keys and their remotes.

All of it comes from settings that the judge never lets an agent write, but for a remote's address.
The guard therefore lists each address that a sandbox adds, and those are left out.
"""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import parent_of
from cerco.core.policy import gitconfig
from cerco.core.policy.gitconfig import Setting
from cerco.core.policy.judge.inventory import includes_in, pointed_at
from cerco.core.policy.judge.settings import folder_named_by
from cerco.core.policy.loader import git_history
from cerco.core.policy.loader.checkouts import git_folder_of, joined, tops_above
from cerco.core.policy.loader.judging import DiskTree, own_configs
from cerco.core.policy.settings import Settings, Source

LOGIN_VARIABLE = "CERCO_GIT_LOGIN_"
_MOST_FILES = 100
_MOST_REMOTES = 8


class Remote(NamedTuple):
    url: str
    scheme: str  # "ssh", "https" or "http"
    host: str  # for ssh, with the user
    port: int | None
    path: str


class GitSettings:
    """The person's own and their repository's. A conditional include is read too, but marked."""

    def __init__(self, workspace: str, host: Host, disk: Disk) -> None:
        self._state = disk.resolve(host.state_folder).path
        tree, top = DiskTree(disk), next(iter(tops_above(workspace, host, disk)), workspace)
        self._config = ""
        if folder := git_folder_of(top, disk):
            common = pointed_at(tree.read(f"{folder}/commondir")) or "."
            self._config = disk.resolve(joined(folder, f"{common}/config")).path
        self._settings: list[tuple[Setting, str]] = []
        pending = [*own_configs(host), *filter(None, [self._config])][::-1]
        for _ in range(_MOST_FILES):
            if not pending:
                break
            path = disk.resolve(named := pending.pop()).path
            settings = gitconfig.parse_leniently(tree.read(path) or b"")
            self._settings += [(each, path) for each in settings]
            pending += includes_in(settings, parent_of(named), host.folders.home)[::-1]

    def values(self, *names: str) -> list[str]:
        """In git's order, in which the last one counts."""
        return [each.value for each, _ in self._settings if each.value and each.name in names]

    def own_remotes(self) -> list[Remote]:
        """Those of `origin`, and any that the person has named under `cerco.push`."""
        named = [
            each.value
            for each, file in self._settings
            if each.value and each.name in ("remote.origin.url", "remote.origin.pushurl")
            if not git_history.is_agents_address(self._state, file, each.value)
        ]
        urls = [url for each in (*named, *self.values("cerco.push")) for url in self._forms(each)]
        return list(filter(None, map(_remote, dict.fromkeys(urls))))[:_MOST_REMOTES]

    def _forms(self, url: str) -> list[str]:
        """What git makes of it for fetching and for pushing."""

        def rewritten(key: str) -> str | None:
            fitting = [
                (len(each.value), each.subsection + url[len(each.value) :])
                for each, _ in self._settings
                if each.value and each.subsection and each.pattern == f"url.*.{key}"
                if url.startswith(each.value)
            ]
            return max(fitting)[1] if fitting else None

        return [rewritten("insteadof") or url, *filter(None, [rewritten("pushinsteadof")])]


def _remote(url: str) -> Remote | None:
    if folder_named_by(url) or url.startswith("-") or not url.isprintable() or "'" in url:
        return None
    if "://" not in url:
        host, _, path = url.partition(":")
        return None if path.startswith((":", "-")) else Remote(url, "ssh", host, None, path)
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("ssh", "https", "http") or not parts.hostname:
        return None
    if parts.scheme != "ssh":
        return Remote(url, parts.scheme, parts.hostname, port, parts.path.rstrip("/"))
    host = parts.netloc.removesuffix(f":{port}")
    path = parts.path[1:] if parts.path.startswith("/~") else parts.path
    return None if host.startswith("-") else Remote(url, "ssh", host, port, path)


def over_http(remotes: Sequence[Remote]) -> dict[str, Remote]:
    """By the variable that stands for each one's password."""
    found = (each for each in remotes if each.scheme != "ssh")
    return {f"{LOGIN_VARIABLE}{number}": each for number, each in enumerate(found, 1)}


def push_grants(workspace: str, host: Host, disk: Disk) -> Source:
    """Credentials that serve git's three requests to those remotes, and no other."""
    credentials = []
    for variable, remote in over_http(GitSettings(workspace, host, disk).own_remotes()).items():
        path = "".join(f"[{char}]" if char in "*?[" else char for char in remote.path)
        requests = ("GET {}/info/refs", "POST {}/git-upload-pack", "POST {}/git-receive-pack")
        name = f"[{remote.host}]" if ":" in remote.host else remote.host
        port = remote.port or (443 if remote.scheme == "https" else 80)
        allow = [each.format(path) for each in requests]
        credentials.append(
            {
                "env": variable,
                "host": f"{name}:{port}",
                "allow": allow,
                "header": None,
                "username": "",
            }
        )
    return Source("the git-push preset", Settings(credentials=credentials))
