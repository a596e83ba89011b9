"""A policy resolved against one workspace: what every backend compiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from cerco.core.host.folders import digest
from cerco.core.host.light_typing import TYPE_CHECKING, Any, NamedTuple
from cerco.core.host.paths import abbreviate, is_within, parent_of
from cerco.core.policy.dotfiles import Dotfile
from cerco.core.policy.globs import Glob
from cerco.core.policy.rules import Rule, RuleTable

if TYPE_CHECKING:
    from cerco.core.policy.ceiling import Ceiling
    from cerco.core.policy.disposable import DisposableSpec
    from cerco.core.policy.network import Network


class Retention(NamedTuple):
    """What checkpoints leave out, and how many are kept. None stands for the default."""

    exclude: tuple[str, ...] = ()
    keep: int | None = None
    max_size: int | None = None
    checkpoint: bool | None = None


class Perimeter(NamedTuple):
    workspace: str
    home: str
    presets: tuple[str, ...]
    sources: tuple[str, ...]
    rules: RuleTable
    globs: tuple[Glob, ...]
    # Links in writable folders that lead to something protected, with the rule's name.
    protected_links: Mapping[str, str]
    # Links by which programs reach what is granted, such as /bin to usr/bin.
    shown_links: tuple[str, ...]
    # Writable git folders, existing or not: the workspace's own first.
    git_roots: tuple[str, ...]
    state_folder: str
    cache_path: str  # where programs look for the user's cache
    private_cache: str  # the host folder that stands in for it
    kept_folder: str  # the host folder that holds the private home
    cache_variables: Mapping[str, str]  # each with its folder in the cache
    env: Mapping[str, str]
    timeout: float | None
    network: Network | None  # None unless something is allowed or published
    sockets: tuple[Rule, ...]  # the host's Unix sockets that may be reached
    cache_files: Mapping[str, bytes]  # package managers' settings, to put in the private cache
    # With `network` at None: the denies and fixed names that await a first allowed host.
    closed_network: Network | None = None
    warnings: tuple[str, ...] = ()  # such as one for each grant that the ceiling cut
    forbidden: tuple[str, ...] = ()  # by the ceiling: "permissive", "accept-weaker"
    network_ceiling: Network | None = None  # set even when `network` is not
    ceiling: Ceiling | None = None
    limits: Mapping[str, float] = {}  # those that are set, by the names in `limits.LIMITS`
    has_default_limits: bool = True  # for the others
    deny_exec: Mapping[str, str] = {}  # as written, with its source; what was found is in `rules`
    devices: tuple[Rule, ...] = ()
    display: str = "none"
    screen: str = "1280x800"
    changes: Retention = Retention()
    services: tuple[str, ...] = ()  # of macOS, that may be reached
    dotfiles: tuple[Dotfile, ...] = ()  # the person's settings, to copy into the private home
    # Where the private home is mounted, these take the place of the `cache_variables` of the same
    # names. One with no value is left unset.
    home_variables: Mapping[str, str] = {}
    read_globs: tuple[Glob, ...] = ()  # what matched them at the start is in `rules`
    is_screen_set: bool = False
    set_variables: tuple[str, ...] = ()  # those of `env` that a policy gave their value
    # Of the protected paths and links, those that may change if the judge lets the content pass.
    judged: tuple[str, ...] = ()
    shell_files: tuple[str, ...] = ()  # start-up files of the person's shells, from the workspace
    signs_commits: bool = False  # by git's settings
    registries: tuple[str, ...] = ()  # by name; their hosts are in `network`
    terminal: tuple[str, ...] = ()  # of `TERMINAL_GRANTS`
    agents: Mapping[str, str] = {}  # the presets of coding agents, each with the person's folder
    passed_variables: tuple[str, ...] = ()  # the names and patterns that a policy passes
    disposable: DisposableSpec | None = None
    plain: Mapping[str, Any] = {}  # the keys that the loader only passes on; see `keys.py`

    def with_warnings(self, warnings: Iterable[str]) -> Perimeter:
        return self._replace(warnings=(*self.warnings, *warnings))

    def private_home(self, *, has_mounts: bool) -> str:
        """The host folder that holds the sandbox's home; empty if the real home is shown instead.

        A strict sandbox has its own, since it must not find the settings copied for another.
        """
        rule = self.rules.at(self.home)
        if rule is None or rule.name != "home":
            return ""
        name = "strict" if "strict" in self.presets else "home"
        if has_mounts:
            return f"{parent_of(self.private_cache)}/{name}"
        return f"{self.kept_folder}/{name}-linked"

    def private_folders(self, *, has_mounts: bool) -> dict[str, str]:
        """The home and the tools' folders that were moved out of it, each with its host folder."""
        home = self.private_home(has_mounts=has_mounts)
        places = (rule.path for rule in self.rules if home and rule.name == "home")
        return {path: home if path == self.home else f"{home}-{digest(path)}" for path in places}

    def in_real_home(self, path: str) -> str:
        """The same place in the person's home, for a path in a home that has no mounts."""
        moved = self.private_home(has_mounts=False)
        return self.home + path[len(moved) :] if moved and is_within(path, moved) else path

    def short(self, path: str) -> str:
        return abbreviate(path, self.workspace, self.home)
