"""From policies and flags to a `Perimeter`: precedence, trust, then globs."""

from cerco.errors import PolicyError, TrustError
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import ancestors
from cerco.host.text import printable
from cerco.policy.environment import cache_variables, environment
from cerco.policy.loader import git
from cerco.policy.loader.sources import gather
from cerco.policy.loader.table import TableBuilder
from cerco.policy.loader.trust import TrustStore, first_grant, review
from cerco.policy.loader.written import Written, resolve_written
from cerco.policy.perimeter import Perimeter
from cerco.policy.presets import in_force
from cerco.policy.rules import SOCKETS, Rule, RuleTable
from cerco.policy.settings import Source


def load_perimeter(
    workspace: str,
    policy: Source | str | None,
    flags: Source | None,
    host: Host,
    disk: Disk,
    *,
    as_if_trusted: bool = False,
) -> Perimeter:
    """`workspace` is resolved. `policy` stands in for the project's file.

    `as_if_trusted` is for showing a policy to the person who is about to trust it.
    """
    home = disk.resolve(host.folders.home).path
    trust = TrustStore(workspace, host, disk)
    sources = [*gather(workspace, policy, host, disk, trust), *([flags] if flags else [])]
    written = [resolve_written(source, workspace, home, disk) for source in sources]
    presets = in_force({name for source in sources for name in source.settings.extends})
    files = [(each.file, trust.is_in_workspace(each.file)) for each in sources if each.file]
    layout = git.discover(workspace, host, disk)
    builder = TableBuilder(workspace, presets, files, layout, host, disk)

    inside = [each for each in written if trust.is_in_workspace(each.source.file)]
    if not as_if_trusted:
        untrusted = [each for each in inside if not trust.is_trusted(each.source, each.rules)]
        _check_only_tightens(untrusted, written, builder, workspace)
    table = builder.build(rule for each in written for rule in each.rules)
    _check_links([each for each in written if each not in inside], written, table, builder)
    _beat_every_grant([rule for each in written for rule in each.whole_folders], table)
    globs = tuple(glob for each in written for glob in each.globs)
    if globs:
        from cerco.policy.loader.walk import expand

        _beat_every_grant(expand(globs, table, disk), table)
    _hold_locked_folders(table, disk)
    if not (rule := table.governing(workspace)).is_readable:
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
        protected_links=builder.protected_links(table),
        shown_links=builder.shown_links(),
        git_roots=tuple(root for root in layout.roots if table.is_writable(root)),
        state_folder=disk.resolve(host.state_folder).path,
        cache_path=disk.resolve(host.folders.cache).path,
        private_cache=disk.resolve(host.private_cache(workspace)).path,
        cache_variables=cache_variables(presets),
        env=environment(presets, settings, host.environ, host.folders.home),
        timeout=_timeout(written),
        network=None,
        sockets=tuple(rule for rule in table if rule.name == SOCKETS),
        cache_files={},
    )
    if any(each.opens_network for each in settings):
        from cerco.policy.loader.network import with_network

        return with_network(perimeter, sources, host, disk)
    return perimeter


def _timeout(written: list[Written]) -> float | None:
    timeouts = [each.source.settings.timeout for each in written]
    return next(filter(None, reversed(timeouts)), None)


def _check_only_tightens(
    untrusted: list[Written], written: list[Written], builder: TableBuilder, workspace: str
) -> None:
    if not untrusted:
        return
    without = builder.build(r for each in written if each not in untrusted for r in each.rules)
    for each in untrusted:
        timeout = _timeout(written[: written.index(each)])
        if grant := first_grant(each.source, each.rules, without, workspace, timeout):
            raise TrustError(
                f"{each.source.label} is not trusted, and it grants {grant}. An agent could have "
                f"written it. {review(each.source, workspace)}"
            )


def _check_links(
    unrecorded: list[Written], written: list[Written], table: RuleTable, builder: TableBuilder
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


def _beat_every_grant(matches: list[Rule], table: RuleTable) -> None:
    denied = {rule.path for rule in matches}
    if not denied:
        return
    for rule in list(table):
        if rule.name not in ("runtime", "system") and not denied.isdisjoint(ancestors(rule.path)):
            table.remove(rule.path)
    for rule in matches:
        table.put(rule)


def _hold_locked_folders(table: RuleTable, disk: Disk) -> None:
    """A rule behind a folder that cannot be searched applies to that whole folder.

    Otherwise an agent could `chmod 0` the folder in one run, and open it in the next.
    """
    held = []
    for rule in table:
        if rule.level in ("read", "deny") and disk.entry(rule.path).kind == "locked":
            folder = next(path for path in ancestors(rule.path) if disk.entry(path).exists)
            if table.is_writable(folder):
                held.append(rule._replace(path=folder))
    for rule in sorted(held, key=lambda rule: rule.level == "deny"):
        table.put(rule)
