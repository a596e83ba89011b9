"""The ceiling's file rules: a table of their own, and its intersection with the policy's."""

from collections.abc import Iterator
from typing import NamedTuple

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within, parent_of, top_down, typed
from cerco.core.host.text import printable
from cerco.core.policy.ceiling import Ceiling, cut_warning
from cerco.core.policy.globs import Glob
from cerco.core.policy.loader.ceiling import CeilingFile, is_guarded
from cerco.core.policy.loader.git import GitLayout
from cerco.core.policy.loader.table import TableBuilder, hold_locked_folders, override_grants
from cerco.core.policy.loader.walk import expand
from cerco.core.policy.loader.written_rules import resolve_written
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import presets_in_force
from cerco.core.policy.rules import CEILING, SOCKETS, Level, Rule, RuleTable, strictness
from cerco.errors import PolicyError

_OUTCOMES = {"read": "it is read-only", "private": "it stays private", "deny": "it is hidden"}


class OwnRules(NamedTuple):
    """The file rules that the ceiling's own file holds, with their paths resolved."""

    rules: list[Rule]
    doubtful: list[Rule]  # grants through a link that an agent could have aimed
    globs: list[Glob]
    whole_folders: list[Rule]
    warnings: list[str]


def resolve_own(
    file: CeilingFile, perimeter: Perimeter, layout: GitLayout, host: Host, disk: Disk
) -> OwnRules:
    """`~` is also the account's home, so that setting $HOME does not uncover it."""
    homes = dict.fromkeys(disk.resolve(each.home).path for each in host.all_folders)
    found = [
        resolve_written(file.source, perimeter.workspace, home, disk, layout.top)
        for home in homes
        if home == perimeter.home or disk.entry(home).exists
    ]
    rules = list(dict.fromkeys(rule for each in found for rule in each.rules))
    writable = [perimeter.workspace, *(rule.path for rule in rules if rule.level == "write")]

    def is_movable(link: str) -> bool:
        """Whether an agent could replace it in this run, or could have in any other workspace."""
        if perimeter.rules.is_writable(link) or any(is_within(link, top) for top in writable):
            return True
        return not all(map(is_guarded, (link, parent_of(link))))

    doubtful = [rule for rule in rules if rule.is_readable and any(map(is_movable, rule.links))]
    return OwnRules(
        [rule for rule in rules if rule not in doubtful],
        doubtful,
        list(dict.fromkeys(glob._replace(name=CEILING) for each in found for glob in each.globs)),
        [rule for each in found for rule in each.whole_folders],
        [warning for each in found for warning in each.warnings],
    )


def ceiling_table(
    file: CeilingFile,
    own: OwnRules,
    perimeter: Perimeter,
    layout: GitLayout,
    host: Host,
    disk: Disk,
) -> RuleTable | None:
    """The most that may be done to each path. None if the ceiling does not limit files."""
    if "files" not in file.named:
        return None
    workspace, presets = perimeter.workspace, presets_in_force(set(file.source.settings.extends))
    is_strict = "strict" in presets
    builder = TableBuilder(workspace, presets, [], layout, host, disk, by_variable=not is_strict)
    elsewhere: Level = "read" if "files.write" in file.named else "write"
    root = Rule("/", "deny", "strict") if is_strict else Rule("/", elsewhere, "default")
    stores = builder.credential_stores()
    rules = _fixed_before_relative(root, own.rules, stores, workspace, file.source.label)

    # The builder would grant the workspace and its git data, unless they have rules of their own.
    in_workspace = rules.governing(workspace)
    if in_workspace is root:
        in_workspace = Rule(workspace, elsewhere, "workspace")
    rules.put(in_workspace._replace(path=workspace))
    if layout.shared and rules.at(layout.shared) is None:
        above = rules.governing(layout.shared)
        shared = Rule(layout.shared, in_workspace.level, "git")
        rules.put(shared if above is root else above._replace(path=layout.shared))

    table = builder.build(rules)
    for rule in own.doubtful:
        if rule.name == "files.read":  # it still takes write away, but shows nothing
            inner = [each.path for each in table.granted_within(rule.path)]
            for path in filter(table.is_writable, [rule.path, *inner]):
                table.put(rule._replace(path=path))
    override_grants(own.whole_folders, table)
    return table


def _fixed_before_relative(
    root: Rule, rules: list[Rule], credential_stores: list[str], workspace: str, label: str
) -> RuleTable:
    """The user chooses the workspace, so a rule that is relative to it must not outweigh one with
    a fixed path, nor open a credential store."""
    by_strictness = sorted(rules, key=strictness)
    fixed = [rule for rule in by_strictness if typed(rule.written).startswith(("/", "~"))]
    fixed_table = RuleTable([root, *fixed])
    closed = [s for s in credential_stores if not is_within(fixed_table.governing(s).path, s)]
    for store in closed:
        if is_within(workspace, store):
            raise PolicyError(
                f"the workspace lies in {printable(store)}, which holds credentials, and the "
                f"ceiling, {label}, does not grant it. Choose another workspace."
            )
    relative = []
    for rule in by_strictness:
        opens_store = rule.is_readable and any(is_within(rule.path, store) for store in closed)
        if rule in fixed or opens_store:
            continue
        above = fixed_table.governing(rule.path)
        is_outweighed = above is not root and strictness(above) > strictness(rule)
        relative.append(above._replace(path=rule.path) if is_outweighed else rule)
    return RuleTable([root, *sorted([*fixed, *relative], key=strictness)])


def intersect(perimeter: Perimeter, ceiling: Ceiling, own: OwnRules, disk: Disk) -> Perimeter:
    """Gives each path the stricter of the policy's rule and the ceiling's."""
    policy = perimeter.rules
    table = RuleTable([])
    for path in sorted({rule.path for rule in (*policy, *(ceiling.files or ()))}, key=top_down):
        asked = policy.governing(path)
        rule = _stricter(path, asked, ceiling)
        if path == "/" or asked.path == path or _adds_to(rule, table):
            table.put(rule)
    if own.globs:
        matches = expand(own.globs, policy, disk)
        override_grants([rule._replace(name=CEILING) for rule in matches], table)
    hold_locked_folders(table, disk)

    limiting = (rule for rule in (*own.rules, *own.doubtful, *table) if rule.level != "write")
    links = {
        link: CEILING
        for rule in limiting
        if rule.source == ceiling.file and rule.name != SOCKETS
        for link in rule.links
    }
    links |= perimeter.protected_links
    return perimeter._replace(
        rules=table,
        globs=(*own.globs, *perimeter.globs),
        protected_links={link: name for link, name in links.items() if table.is_writable(link)},
        git_roots=tuple(filter(table.is_writable, perimeter.git_roots)),
        sockets=tuple(rule for rule in table if rule.name == SOCKETS),
        warnings=(*perimeter.warnings, *_warnings(policy, table, own, ceiling.file)),
    )


def _warnings(asked: RuleTable, given: RuleTable, own: OwnRules, file: str) -> Iterator[str]:
    yield from own.warnings
    for rule in own.doubtful:
        if rule.name != "files.read":
            yield (
                f"the ceiling's {rule} grants nothing, because it goes through {rule.links[0]}, a "
                "link that an agent could have made"
            )
    for rule in asked:
        is_grant = rule.is_readable and (not rule.is_built_in or rule.name in ("workspace", "git"))
        level = given.governing(rule.path).level
        if is_grant and level != rule.level:
            grant = f"writing {rule.path} ({rule.name})" if rule.is_built_in else str(rule)
            outcome = "it is out of reach" if rule.name == SOCKETS else _OUTCOMES[level]
            yield cut_warning(grant, file, outcome)


def _stricter(path: str, asked: Rule, ceiling: Ceiling) -> Rule:
    if asked.name == SOCKETS and asked.path == path:
        return ceiling.socket_limit(path) or asked
    kept = asked if asked.path == path else asked._replace(path=path, links=())
    limit = ceiling.file_limit(path)
    if limit is None or asked.level == "private" or asked.name == "runtime":
        return kept
    if limit.level == "private":
        return limit if asked.is_readable else kept
    margin = strictness(limit) - strictness(asked)
    # A person's own deny can be waived with --accept-weaker, so it does not stand in for this one.
    is_tie = margin == 0 and asked.level == "deny" and not asked.is_built_in
    return ceiling.rule_at(path, limit) if margin > 0 or is_tie else kept


def _adds_to(rule: Rule, table: RuleTable) -> bool:
    above = table.governing(rule.path)
    return above.level != rule.level or (rule.name == CEILING and not above.is_built_in)
