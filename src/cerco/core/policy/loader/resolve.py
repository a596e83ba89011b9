"""Turns policies, flags and presets into a `Perimeter`.

Every run loads this module, so the code for an optional feature is imported only where a policy
uses that feature.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.environment import cache_variables, environment, toolchain_caches
from cerco.core.policy.loader import git
from cerco.core.policy.loader.sources import displaced_warnings, find_ceiling, gather_sources
from cerco.core.policy.loader.table import TableBuilder, hold_locked_folders, override_grants
from cerco.core.policy.loader.tool_settings import find_dotfiles, moved_variables
from cerco.core.policy.loader.trust import TrustStore, first_grant, how_to_trust
from cerco.core.policy.loader.view import hidden_editables, links_to_workspace, refuse_stray_writes
from cerco.core.policy.loader.workspace import WayIn, way_in
from cerco.core.policy.loader.written_rules import WrittenRules, resolve_written
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import AGENT_PRESETS, presets_in_force
from cerco.core.policy.rules import SOCKETS, Rule, RuleTable
from cerco.core.policy.settings import Source, last_value
from cerco.errors import PolicyError, TrustError

if TYPE_CHECKING:
    from cerco.core.policy.loader.ceiling import CeilingFile
    from cerco.core.policy.loader.desktop import Display


def load_perimeter(
    workspace: str,
    policy: Source | str | None,
    flags: Source | None,
    host: Host,
    disk: Disk,
    *,
    as_if_trusted: bool = False,
    permissive: bool = False,
    extra: Sequence[Source] = (),
    stands_alone: bool = False,
    way: WayIn | None = None,
) -> Perimeter:
    """`workspace` is a resolved path. A `policy` is used in place of the project's file.

    `as_if_trusted` is for showing a policy to the person who is about to trust it.
    `permissive` gives the little that this mode still enforces. `extra` sources follow the flags.
    A workspace that `stands_alone` does not bring the repository that it lies in.
    `way` is how the person reached it, which by default goes by `$PWD`.
    """
    ceiling = _load_ceiling(disk)
    trust = TrustStore(workspace, host, disk)
    sources = gather_sources(workspace, policy, host, disk, trust, as_given=as_if_trusted)
    sources += [flags, *extra] if flags else extra
    if sys.platform == "win32":
        from cerco.core.policy.environment import in_upper_case
        from cerco.core.policy.loader.shares import refuse_other_shares

        for source in filter(trust.is_needed_for, sources):
            refuse_other_shares(source, workspace)
        sources = list(map(in_upper_case, sources))
        ceiling = ceiling and ceiling._replace(source=in_upper_case(ceiling.source))
    display = _choose_display(sources, ceiling, host, disk)
    sources += display.grants if display else []
    sources += _push_grants(sources, workspace, host, disk)

    way = WayIn() if stands_alone else way or way_in(workspace, host, disk)
    loader = _Loader(workspace, sources, ceiling, trust, host, disk, way, stands_alone=stands_alone)
    if not as_if_trusted:
        loader.check_trust()
    table = loader.file_rules()
    if not permissive:
        _check_workspace_shown(workspace, table)

    as_written = loader.with_network(loader.base_perimeter(table))
    perimeter = loader.made_permissive(as_written) if permissive else as_written
    perimeter = loader.under_ceiling(perimeter, as_written)
    perimeter = loader.with_git(perimeter)
    perimeter = loader.with_desktop(perimeter, display)
    return loader.with_process(perimeter, permissive=permissive)


class _Loader:
    """The steps of `load_perimeter` once all sources are known, in the order of their use."""

    def __init__(
        self,
        workspace: str,
        sources: Sequence[Source],
        ceiling: CeilingFile | None,
        trust: TrustStore,
        host: Host,
        disk: Disk,
        way: WayIn,
        *,
        stands_alone: bool,
    ) -> None:
        self._workspace, self._host, self._disk = workspace, host, disk
        self._sources, self._ceiling, self._trust = sources, ceiling, trust
        self._home = disk.resolve(host.folders.home).path
        self._settings = [source.settings for source in sources]
        self._extends = {name for each in self._settings for name in each.extends}
        self._presets = presets_in_force(self._extends)
        layout = git.discover(workspace, host, disk)
        self._git = git.standing_alone(layout) if stands_alone else layout
        self._way, self._top = way, self._git.top
        # Somebody whom a link such as ~/.config/nvim has led into a part of a repository may not
        # know of the rest. That holds their other dotfiles, with the secrets in those.
        if self._top and way.leads_to_settings_in(self._top):
            self._git = layout._replace(top=None, shared=None)
        self._written = [self._resolve(each) for each in sources]
        self._builder = self._builder_for(self._presets)

    def _resolve(self, source: Source) -> WrittenRules:
        is_users = source.file == f"{self._host.config_folder}/{PROJECT_FILE}"
        top = self._top if is_users else None
        return resolve_written(source, self._workspace, self._home, self._disk, top)

    def _builder_for(self, presets: Sequence[str]) -> TableBuilder:
        files = [(s.file, self._trust.is_needed_for(s)) for s in self._sources if s.file]
        if self._ceiling and self._ceiling.source.file:
            files.append((self._ceiling.source.file, False))
        return TableBuilder(self._workspace, presets, files, self._git, self._host, self._disk)

    def check_trust(self) -> None:
        """An agent can write a policy in the workspace, so without trust it may only tighten."""
        untrusted = [each for each in self._written if self._is_untrusted(each)]
        if not untrusted:
            return
        others = [each for each in self._written if each not in untrusted]
        without = self._builder.build(_rules_of(others))
        for each in untrusted:
            earlier = self._settings[: self._written.index(each)]
            folder = each.source.folder or self._workspace
            if grant := first_grant(each.source, each.rules, without, folder, earlier):
                raise TrustError(
                    f"{each.source.label} is not trusted, and it grants {grant}. An agent could "
                    f"have written it. {how_to_trust(each.source, folder)}"
                )

    def _is_untrusted(self, written: WrittenRules) -> bool:
        source, store = written.source, self._trust.for_source(written.source)
        return store.is_in_workspace(source.file) and not store.is_trusted(source, written.rules)

    def file_rules(self) -> RuleTable:
        written, disk = self._written, self._disk
        table = self._builder.build(_rules_of(written))
        self._check_links(table)
        override_grants([rule for each in written for rule in each.whole_folders], table)
        if any(each.globs or each.read_globs for each in written):
            from cerco.core.policy.loader.walk import expand, make_read_only

            deny_globs = [glob for each in written for glob in each.globs]
            override_grants(expand(deny_globs, table, disk), table)
            make_read_only([glob for each in written for glob in each.read_globs], table, disk)
        hold_locked_folders(table, disk)
        refuse_stray_writes(table, self._workspace, self._host, disk)
        return table

    def _check_links(self, table: RuleTable) -> None:
        """Refuses a grant that a link made by an agent, in an earlier run, could have aimed.

        A policy in the workspace is exempt, since its trust record says where each grant leads.
        """

        def writable_link(rule: Rule) -> str:
            return next(filter(table.is_writable, rule.links), "")

        outside = [each for each in self._written if not self._trust.is_needed_for(each.source)]
        doubtful = [rule for rule in _rules_of(outside) if rule.is_readable and writable_link(rule)]
        if not doubtful:
            return
        without = self._builder.build(r for r in _rules_of(self._written) if r not in doubtful)
        for rule in doubtful:
            is_granted_anyway = without.governing(rule.path).level in (rule.level, "write")
            if not is_granted_anyway or rule.name == SOCKETS:
                raise PolicyError(
                    f"{printable(str(rule))} goes through {printable(writable_link(rule))}, a "
                    f"link that an agent could have made. If you mean {printable(rule.path)}, "
                    "grant that path."
                )

    def base_perimeter(self, table: RuleTable) -> Perimeter:
        """The perimeter with its files and variables, and no network yet."""
        workspace, host, disk = self._workspace, self._host, self._disk
        presets, settings = self._presets, self._settings
        registries = {name for each in settings for name in each.registries}
        moved = moved_variables(table, presets, host, disk)
        perimeter = Perimeter(
            workspace=workspace,
            home=self._home,
            presets=presets,
            sources=tuple(source.label for source in self._sources),
            rules=table,
            globs=tuple(glob for each in self._written for glob in each.globs),
            read_globs=tuple(glob for each in self._written for glob in each.read_globs),
            protected_links=self._builder.protected_links(table),
            shown_links=self._shown_links(self._builder, table),
            git_roots=tuple(filter(table.is_writable, self._git.roots)),
            state_folder=disk.resolve(host.state_folder).path,
            cache_path=disk.resolve(host.folders.cache).path,
            private_cache=_private_cache(host, workspace, disk),
            kept_folder=disk.resolve(host.kept_folder(workspace)).path,
            dotfiles=tuple(find_dotfiles(table, workspace, presets, registries, host, disk)),
            home_variables=dict.fromkeys(toolchain_caches(presets), "") | moved,
            cache_variables=cache_variables(presets),
            env=environment(presets, settings, host.environ, host.folders.home),
            timeout=last_value(settings, "timeout"),
            network=None,
            sockets=tuple(rule for rule in table if rule.name == SOCKETS),
            cache_files={},
            plain={name: value for each in settings for name, value in each.plain.items()},
            is_screen_set=any(each.screen for each in settings),
            set_variables=tuple(name for each in settings for name in each.env_set),
            passed_variables=tuple(name for each in settings for name in each.env_pass),
        )
        warnings = [warning for each in self._written for warning in each.warnings]
        warnings += hidden_editables(perimeter, disk)
        if self._top and not self._git.top and not table.governing(self._top).is_readable:
            warnings.append(
                f"a link has led here into {perimeter.short(self._top)}, whose other files "
                "and git data stay hidden. To show them, use the real path, as after `cd -P .`"
            )
        if missing := git.missing_from(table, self._git, disk):
            from cerco.core.policy.loader.git_outside import still_hidden

            warnings += still_hidden(missing, perimeter, disk)
        return perimeter.with_warnings(warnings)

    def _shown_links(self, builder: TableBuilder, table: RuleTable) -> tuple[str, ...]:
        own = links_to_workspace(self._way, table, self._host, self._disk)
        return (*builder.shown_links(), *own)

    def with_network(self, perimeter: Perimeter) -> Perimeter:
        """Adds the hosts and credentials, including those of the presets for coding agents."""
        if not self._extends.isdisjoint(AGENT_PRESETS):
            from cerco.core.policy.loader.agents import with_agents

            perimeter = with_agents(perimeter, self._sources, self._host, self._disk)
        elif any(each.opens_network for each in self._settings):
            from cerco.core.policy.loader.network import with_network

            perimeter = with_network(perimeter, self._sources, self._host, self._disk)
        if not perimeter.network and any(each.deny_hosts or each.hosts for each in self._settings):
            from cerco.core.policy.loader.network import written_network

            perimeter = perimeter._replace(closed_network=written_network(self._sources))
        return perimeter

    def made_permissive(self, perimeter: Perimeter) -> Perimeter:
        from cerco.core.policy.loader.permissive import permissive_table

        presets = presets_in_force(self._extends - {"strict"})
        builder = self._builder_for(presets)
        table = permissive_table(perimeter.rules, builder, self._host.environ, self._disk)
        return perimeter._replace(
            presets=presets,
            rules=table,
            globs=(),
            protected_links=builder.protected_links(table),
            shown_links=self._shown_links(builder, table),
            git_roots=tuple(filter(table.is_writable, self._git.roots)),
            cache_variables={**cache_variables(presets), **perimeter.cache_variables},
        )

    def under_ceiling(self, perimeter: Perimeter, as_written: Perimeter) -> Perimeter:
        if not self._ceiling:
            return perimeter
        from cerco.core.policy.loader.apply_ceiling import apply_ceiling

        return apply_ceiling(
            perimeter, self._ceiling, self._sources, as_written, self._git, self._host, self._disk
        )

    def with_git(self, perimeter: Perimeter) -> Perimeter:
        """What the judge decides depends on the final rules, so this follows the ceiling."""
        shells = (path.removeprefix(f"{self._workspace}/") for path in self._builder.shell_files)
        perimeter = perimeter._replace(shell_files=tuple(shells))
        judged = git.judged_in(perimeter, self._git, self._disk)
        perimeter = perimeter._replace(judged=judged, signs_commits=self._git.signs_commits)
        return perimeter.with_warnings(displaced_warnings(self._sources))

    def with_desktop(self, perimeter: Perimeter, display: Display | None) -> Perimeter:
        if display:
            screen = last_value(self._settings, "screen") or perimeter.screen
            perimeter = perimeter._replace(display=display.kind, screen=screen)
            perimeter = perimeter.with_warnings(display.warnings)
        if any(each.terminal or each.services for each in self._settings):
            from cerco.core.policy.loader.desktop import with_services, with_terminal

            perimeter = with_terminal(perimeter, self._sources, self._ceiling)
            perimeter = with_services(perimeter, self._sources, self._ceiling)
        return perimeter

    def with_process(self, perimeter: Perimeter, *, permissive: bool) -> Perimeter:
        if not (self._ceiling or any(each.has_process_or_changes_keys for each in self._settings)):
            return perimeter
        from cerco.core.policy.loader.process import with_process

        return with_process(
            perimeter, self._sources, self._ceiling, self._disk, permissive=permissive
        )


def _load_ceiling(disk: Disk) -> CeilingFile | None:
    path = find_ceiling(disk)
    if not path:
        return None
    from cerco.core.policy.loader.ceiling import read_ceiling

    return read_ceiling(path, disk)


def _choose_display(
    sources: Sequence[Source], ceiling: CeilingFile | None, host: Host, disk: Disk
) -> Display | None:
    if not any(source.settings.display for source in sources):
        return None
    from cerco.core.policy.loader.desktop import choose_display

    return choose_display(sources, ceiling, host, disk)


def _push_grants(sources: Sequence[Source], workspace: str, host: Host, disk: Disk) -> list[Source]:
    if not any("git-push" in source.settings.extends for source in sources):
        return []
    from cerco.core.policy.loader.git_keys import push_grants

    return [push_grants(workspace, host, disk)]


def _rules_of(written: Sequence[WrittenRules]) -> list[Rule]:
    return [rule for each in written for rule in each.rules]


def _check_workspace_shown(workspace: str, table: RuleTable) -> None:
    rule = table.governing(workspace)
    if not rule.is_readable:
        raise PolicyError(
            f"{printable(str(rule))} hides the whole workspace, so nothing could run. "
            "Deny the paths in it that matter instead."
        )


def _private_cache(host: Host, workspace: str, disk: Disk) -> str:
    """`disk` must not look into the kept folder, or it would remember a part of it as closed."""
    cache, kept = host.private_cache(workspace), host.kept_folder(workspace)
    if is_within(cache, kept):
        return disk.resolve(kept).path + cache.removeprefix(kept)
    return disk.resolve(cache).path
