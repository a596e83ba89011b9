"""From policies and flags to a `Perimeter`: precedence, trust, globs, then the ceiling."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.environment import (
    cache_variables,
    environment,
    in_upper_case,
    toolchain_caches,
)
from cerco.core.policy.loader import git
from cerco.core.policy.loader.sources import KEPT, find_ceiling, gather
from cerco.core.policy.loader.table import TableBuilder, hold_locked_folders, override_grants
from cerco.core.policy.loader.trust import TrustStore, first_grant, review
from cerco.core.policy.loader.view import hidden_editables, refuse_stray_writes
from cerco.core.policy.loader.written_rules import WrittenRules, resolve_written
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import AGENT_PRESETS, in_force
from cerco.core.policy.rules import SOCKETS, Rule, RuleTable
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError, TrustError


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
) -> Perimeter:
    """`workspace` is resolved. `policy` stands in for the project's file.

    `as_if_trusted` is for showing a policy to the person who is about to trust it.
    `permissive` gives the little that this mode still enforces. `extra` sources follow the flags.
    A workspace that `stands_alone` does not bring the repository that it lies in.
    """
    ceiling = None
    if ceiling_file := find_ceiling(disk):
        from cerco.core.policy.loader.ceiling import read_ceiling

        ceiling = read_ceiling(ceiling_file, disk)
    home = disk.resolve(host.folders.home).path
    trust = TrustStore(workspace, host, disk)
    sources = gather(workspace, policy, host, disk, trust, as_given=as_if_trusted)
    sources += [*([flags] if flags else []), *extra]
    if sys.platform == "win32":
        from cerco.core.policy.loader.shares import refuse_other_shares

        for source in (each for each in sources if trust.is_needed_for(each)):
            refuse_other_shares(source, workspace)
        sources = list(map(in_upper_case, sources))
        ceiling = ceiling and ceiling._replace(source=in_upper_case(ceiling.source))
    display = None
    if any(source.settings.display for source in sources):
        from cerco.core.policy.loader.desktop import choose_display

        display = choose_display(sources, ceiling, host, disk)
        sources += display.grants
    if any("git-push" in source.settings.extends for source in sources):
        from cerco.core.policy.loader.git_keys import push_grants

        sources.append(push_grants(workspace, host, disk))
    written = [resolve_written(source, workspace, home, disk) for source in sources]
    named = {name for source in sources for name in source.settings.extends}
    presets = in_force(named)
    files = [(each.file, trust.is_needed_for(each)) for each in sources if each.file]
    files += [(ceiling_file, False)] if ceiling_file else []
    layout = git.discover(workspace, host, disk)
    if stands_alone:  # a task's repository must not choose what is shown
        layout = layout._replace(used=[each for each in layout.used if each.kind == "alternates"])
    if stands_alone and layout.top:
        layout = layout._replace(top=None, shared=None)
    builder = TableBuilder(workspace, presets, files, layout, host, disk)

    inside = [each for each in written if trust.is_needed_for(each.source)]
    if not as_if_trusted:
        untrusted = [
            each
            for each in inside
            if not trust.for_source(each.source).is_trusted(each.source, each.rules)
        ]
        _check_only_tightens(untrusted, written, builder, workspace)
    table = builder.build(rule for each in written for rule in each.rules)
    _check_links([each for each in written if each not in inside], written, table, builder)
    override_grants([rule for each in written for rule in each.whole_folders], table)
    globs = tuple(glob for each in written for glob in each.globs)
    if globs:
        from cerco.core.policy.loader.walk import expand

        override_grants(expand(globs, table, disk), table)
    read_globs = tuple(glob for each in written for glob in each.read_globs)
    if read_globs:
        from cerco.core.policy.loader.walk import make_read_only

        make_read_only(read_globs, table, disk)
    hold_locked_folders(table, disk)
    refuse_stray_writes(table, workspace, host, disk)
    if not (rule := table.governing(workspace)).is_readable and not permissive:
        raise PolicyError(
            f"{printable(str(rule))} hides the whole workspace, so nothing could run. "
            "Deny the paths in it that matter instead."
        )

    settings = [source.settings for source in sources]
    perimeter = Perimeter(
        workspace=workspace,
        home=home,
        presets=presets,
        sources=tuple(source.label for source in sources),
        rules=table,
        globs=globs,
        read_globs=read_globs,
        protected_links=builder.protected_links(table),
        shown_links=builder.shown_links(),
        git_roots=tuple(root for root in layout.roots if table.is_writable(root)),
        state_folder=disk.resolve(host.state_folder).path,
        cache_path=disk.resolve(host.folders.cache).path,
        private_cache=_private_cache(host, workspace, disk),
        kept_folder=disk.resolve(host.kept_folder(workspace)).path,
        dotfiles=builder.dotfiles(table, {name for each in settings for name in each.registries}),
        home_variables=dict.fromkeys(toolchain_caches(presets), "")
        | builder.moved_variables(table),
        cache_variables=cache_variables(presets),
        env=environment(presets, settings, host.environ, host.folders.home),
        timeout=_timeout(written),
        network=None,
        sockets=tuple(rule for rule in table if rule.name == SOCKETS),
        cache_files={},
        plain={name: value for each in settings for name, value in each.plain.items()},
        is_screen_set=any(each.screen for each in settings),
        set_variables=tuple(name for each in settings for name in each.env_set),
        passed_variables=tuple(name for each in settings for name in each.env_pass),
    )
    hidden = list(hidden_editables(perimeter, disk))
    if missing := git.missing_from(table, layout, disk):
        from cerco.core.policy.loader.git_outside import still_hidden

        hidden += still_hidden(missing, perimeter, disk)
    perimeter = perimeter._replace(warnings=tuple(hidden))
    if not named.isdisjoint(AGENT_PRESETS):
        from cerco.core.policy.loader.agents import with_agents

        perimeter = with_agents(perimeter, sources, host, disk)
    elif any(each.opens_network for each in settings):
        from cerco.core.policy.loader.network import with_network

        perimeter = with_network(perimeter, sources, host, disk)
    if not perimeter.network and any(each.deny_hosts or each.hosts for each in settings):
        from cerco.core.policy.loader.network import written_network

        perimeter = perimeter._replace(closed_network=written_network(sources))
    as_written = perimeter
    if permissive:
        from cerco.core.policy.loader.permissive import permissive_table

        presets = in_force(named - {"strict"})
        builder = TableBuilder(workspace, presets, files, layout, host, disk)
        table = permissive_table(table, builder, host.environ, disk)
        perimeter = perimeter._replace(
            presets=presets,
            rules=table,
            globs=(),
            protected_links=builder.protected_links(table),
            shown_links=builder.shown_links(),
            git_roots=tuple(root for root in layout.roots if table.is_writable(root)),
            cache_variables={**cache_variables(presets), **perimeter.cache_variables},
        )
    if ceiling:
        from cerco.core.policy.loader.cap import cap

        perimeter = cap(perimeter, ceiling, sources, as_written, layout, host, disk)
    kept = [
        f"a checkout has replaced {label.removesuffix(KEPT)}, but your version stays in force. To "
        "use what is there now: cerco trust"
        for label in perimeter.sources
        if label.endswith(KEPT)
    ]
    judged = git.judged_in(perimeter, layout, disk)
    perimeter = perimeter._replace(
        judged=judged, signs_commits=layout.signs_commits, warnings=(*perimeter.warnings, *kept)
    )
    if display:
        screen = next(filter(None, (each.screen for each in reversed(settings))), perimeter.screen)
        warnings = (*perimeter.warnings, *display.warnings)
        perimeter = perimeter._replace(display=display.kind, screen=screen, warnings=warnings)
    if any(each.terminal for each in settings):
        from cerco.core.policy.loader.desktop import with_terminal

        perimeter = with_terminal(perimeter, sources, ceiling)
    if any(each.services for each in settings):
        from cerco.core.policy.loader.desktop import with_services

        perimeter = with_services(perimeter, sources, ceiling)
    if ceiling or any(each.has_process_or_changes_keys for each in settings):
        from cerco.core.policy.loader.process import with_process

        return with_process(perimeter, sources, ceiling, disk, permissive=permissive)
    return perimeter


def _timeout(written: list[WrittenRules]) -> float | None:
    timeouts = [each.source.settings.timeout for each in written]
    return next(filter(None, reversed(timeouts)), None)


def _check_only_tightens(
    untrusted: list[WrittenRules],
    written: list[WrittenRules],
    builder: TableBuilder,
    workspace: str,
) -> None:
    if not untrusted:
        return
    without = builder.build(r for each in written if each not in untrusted for r in each.rules)
    for each in untrusted:
        earlier = [before.source.settings for before in written[: written.index(each)]]
        folder = each.source.folder or workspace
        if grant := first_grant(each.source, each.rules, without, folder, earlier):
            raise TrustError(
                f"{each.source.label} is not trusted, and it grants {grant}. An agent could have "
                f"written it. {review(each.source, folder)}"
            )


def _check_links(
    unrecorded: list[WrittenRules],
    written: list[WrittenRules],
    table: RuleTable,
    builder: TableBuilder,
) -> None:
    """Refuses a grant that a link made by an agent, in an earlier run, could have aimed."""

    def writable_link(rule: Rule) -> str | None:
        return next((link for link in rule.links if table.is_writable(link)), None)

    doubtful = [r for each in unrecorded for r in each.rules if r.is_readable and writable_link(r)]
    if not doubtful:
        return
    without = builder.build(r for each in written for r in each.rules if r not in doubtful)
    for rule in doubtful:
        if without.governing(rule.path).level not in (rule.level, "write") or rule.name == SOCKETS:
            raise PolicyError(
                f"{printable(str(rule))} goes through {printable(writable_link(rule) or '')}, a "
                f"link that an agent could have made. If you mean {printable(rule.path)}, "
                "grant that path."
            )


def _private_cache(host: Host, workspace: str, disk: Disk) -> str:
    """`disk` must not look into the kept folder, or it would remember a part of it as closed."""
    cache, kept = host.private_cache(workspace), host.kept_folder(workspace)
    if is_within(cache, kept):
        return disk.resolve(kept).path + cache.removeprefix(kept)
    return disk.resolve(cache).path
