"""What the `git-sign` and `git-push` presets cover: the person's signing keys and their remotes.

All of it comes from settings that the judge never lets an agent write, but for a remote's address.
The guard therefore lists each address that a sandbox adds, and those are left out.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import data_of, git_folder_of, tops_above
from cerco.core.git.gitconfig import Setting
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import parent_of
from cerco.core.judge import git_history
from cerco.core.judge.inputs import DiskTree, own_configs
from cerco.core.judge.inventory import includes_in
from cerco.core.judge.settings import folder_named_by
from cerco.core.policy.settings import Settings, Source

LOGIN_VARIABLE = "CERCO_GIT_LOGIN_"
_MOST_FILES = 100
_MOST_REMOTES = 8


class GitRemote(NamedTuple):
    url: str
    scheme: str  # "ssh", "https" or "http"
    host: str  # for ssh, with the user
    port: int | None
    path: str
    is_pushed_to: bool = True


class _Config(NamedTuple):
    path: str
    is_certain: bool = True  # no condition leads to it
    may_apply: bool = True  # no `gitdir` condition on the way rules this repository out


class GitSettings:
    """The person's settings and their repository's. Conditional includes are read, but marked."""

    def __init__(self, workspace: str, host: Host, disk: Disk) -> None:
        self._state = disk.resolve(host.state_folder).path
        tree = DiskTree(disk)
        top = next(iter(tops_above(workspace, host, disk)), workspace)
        self._config = ""
        if folder := git_folder_of(top, disk):
            self._config = disk.resolve(f"{data_of(folder)}/config").path
        self._settings: list[tuple[Setting, _Config]] = []
        home = host.folders.home
        pending = [_Config(each) for each in (*own_configs(host), self._config) if each][::-1]
        for _ in range(_MOST_FILES):
            if not pending:
                break
            named = pending.pop()
            config = named._replace(path=disk.resolve(named.path).path)
            settings = gitconfig.parse_leniently(tree.read(config.path) or b"")
            self._settings += [(each, config) for each in settings]
            for each in reversed(settings):
                for path in includes_in([each], parent_of(named.path), home):
                    is_certain = config.is_certain and each.subsection is None
                    holds = _may_hold(each.subsection or "", folder, config.path, home, disk)
                    pending.append(_Config(path, is_certain, config.may_apply and holds))

    def values(self, *names: str) -> list[str]:
        """The values of these settings in git's order, in which the last one counts."""
        return [each.value for each, _ in self._settings if each.value and each.name in names]

    def value_here(self, name: str) -> str:
        """The last value that is not meant for repositories in other folders, or else empty."""
        here = (each for each, config in reversed(self._settings) if config.may_apply)
        return next((each.value or "" for each in here if each.name == name), "")

    def is_certain(self, name: str) -> bool:
        """Whether it is set whichever conditions hold."""
        return any(each.name == name and config.is_certain for each, config in self._settings)

    def own_remotes(self) -> list[GitRemote]:
        """The addresses of `origin`, and any that the person has named under `cerco.push`."""
        urls, push_urls = map(self._own_addresses, ("remote.origin.url", "remote.origin.pushurl"))
        added = self.values("cerco.push")
        pushed = self._pushed_to(urls, push_urls)
        pushed += [url for each in added for url in self._pushed_to([each], [])]
        fetched = [self._rewritten(each, "insteadof") or each for each in (*urls, *added)]
        remotes = filter(None, map(_remote, dict.fromkeys((*fetched, *pushed))))
        return [each._replace(is_pushed_to=each.url in pushed) for each in remotes][:_MOST_REMOTES]

    def _own_addresses(self, name: str) -> list[str]:
        return [
            each.value
            for each, config in self._settings
            if each.value and each.name == name
            if not git_history.is_agents_address(self._state, config.path, each.value)
        ]

    def _pushed_to(self, urls: list[str], push_urls: list[str]) -> list[str]:
        """As in git, a `pushurl` outweighs `pushInsteadOf`, which outweighs the plain `url`."""
        aliases = list(filter(None, (self._rewritten(each, "pushinsteadof") for each in urls)))
        if aliases and not push_urls:
            return aliases
        return [self._rewritten(each, "insteadof") or each for each in push_urls or urls]

    def _rewritten(self, url: str, key: str) -> str | None:
        """As in git, the longest prefix that fits is replaced. Of equals, the first is taken."""
        matching = [
            (len(each.value), each.subsection + url[len(each.value) :])
            for each, config in self._settings
            if each.value and each.subsection and each.pattern == f"url.*.{key}"
            if config.may_apply and url.startswith(each.value)
        ]
        return max(matching, key=lambda each: each[0])[1] if matching else None


def _may_hold(condition: str, git_folder: str | None, config: str, home: str, disk: Disk) -> bool:
    """Only `gitdir` is tested. The other conditions depend on what an agent can change."""
    kind, _, pattern = condition.partition(":")
    if kind not in ("gitdir", "gitdir/i") or not git_folder:
        return True
    starts = {"~/": home, "./": parent_of(config)}
    if pattern[:2] in starts:
        pattern = starts[pattern[:2]] + pattern[1:]
    if pattern.endswith("/"):
        pattern += "**"
    # Git also tries the path by which it was reached, so a pattern may lead through a link.
    pattern = disk.resolve(pattern).path if pattern.startswith("/") else f"*/{pattern}"
    pattern, real = pattern.replace("**/", "*"), disk.resolve(git_folder).path
    if kind == "gitdir/i":
        pattern, real = pattern.lower(), real.lower()
    return fnmatchcase(real, pattern)


def _remote(url: str) -> GitRemote | None:
    if folder_named_by(url) or url.startswith("-") or not url.isprintable() or "'" in url:
        return None
    if "://" not in url:
        host, _, path = url.partition(":")
        return None if path.startswith((":", "-")) else GitRemote(url, "ssh", host, None, path)
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("ssh", "https", "http") or not parts.hostname:
        return None
    if parts.scheme != "ssh":
        return GitRemote(url, parts.scheme, parts.hostname, port, parts.path.rstrip("/"))
    host = parts.netloc.removesuffix(f":{port}")
    path = parts.path[1:] if parts.path.startswith("/~") else parts.path
    return None if host.startswith("-") else GitRemote(url, "ssh", host, port, path)


def over_http(remotes: Sequence[GitRemote]) -> dict[str, GitRemote]:
    """The remotes that use HTTP, each under the variable that stands for its password."""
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
        entry = {"env": variable, "host": f"{name}:{port}", "allow": allow}
        credentials.append({**entry, "header": None, "username": ""})
    return Source("the git-push preset", Settings(credentials=credentials))
