"""The ceiling's file rules: a table of their own, and its intersection with the policy's."""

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
from cerco.core.policy.presets import in_force
from cerco.core.policy.rules import CEILING, SOCKETS, Level, Rule, RuleTable
from cerco.errors import PolicyError

_STRICTNESS = {"write": 0, "read": 1, "private": 2, "deny": 3}
_OUTCOMES = {"read": "it is read-only", "private": "it stays private", "deny": "it is hidden"}


class OwnRules(NamedTuple):
    rules: list[Rule]
    doubtful: list[Rule]  # grants through a link that an agent could have aimed
    globs: list[Glob]
    whole_folders: list[Rule]


def resolve_own(file: CeilingFile, perimeter: Perimeter, host: Host, disk: Disk) -> OwnRules:
    """`~` is also the account's home, so that setting $HOME does not uncover it."""
    homes = dict.fromkeys(disk.resolve(each.home).path for each in host.all_folders)
    found = [
        resolve_written(file.source, perimeter.workspace, home, disk)
        for home in homes
        if home == perimeter.home or disk.entry(home).exists
    ]
    rules = list(dict.fromkeys(rule for each in found for rule in each.rules))
    writable = [perimeter.workspace, *(rule.path for rule in rules if rule.level == "write")]

    def is_movable(link: str) -> bool:
        """In this run or in an earlier one, whose workspace could have been any of the user's."""
        if perimeter.rules.is_writable(link) or any(is_within(link, top) for top in writable):
            return True
        return not all(map(is_guarded, (link, parent_of(link))))

    doubtful = [rule for rule in rules if rule.is_readable and any(map(is_movable, rule.links))]
    return OwnRules(
        [rule for rule in rules if rule not in doubtful],
        doubtful,
        list(dict.fromkeys(glob._replace(name=CEILING) for each in found for glob in each.globs)),
        [rule for each in found for rule in each.whole_folders],
    )


def limits(
    file: CeilingFile,
    own: OwnRules,
    perimeter: Perimeter,
    layout: GitLayout,
    host: Host,
    disk: Disk,
) -> RuleTable | None:
    """The most that may be done to each path."""
    if "files" not in file.named:
        return None
    workspace, presets = perimeter.workspace, in_force(set(file.source.settings.extends))
    is_strict = "strict" in presets
    builder = TableBuilder(workspace, presets, [], layout, host, disk, by_variable=not is_strict)
    elsewhere: Level = "read" if "files.write" in file.named else "write"
    root = Rule("/", "deny", "strict") if is_strict else Rule("/", elsewhere, "default")

    # The user chooses the workspace, so nothing that moves with it may outweigh a fixed rule.
    by_strictness = sorted(own.rules, key=lambda rule: _STRICTNESS[rule.level])
    fixed = [rule for rule in by_strictness if typed(rule.written).startswith(("/", "~"))]
    fixed_table = RuleTable([root, *fixed])

    def under_fixed(rule: Rule) -> Rule:
        above = fixed_table.governing(rule.path)
        is_stricter = _STRICTNESS[above.level] > _STRICTNESS[rule.level]
        return above._replace(path=rule.path) if is_stricter and above is not root else rule

    stores = [
        store
        for store in builder.credential_stores()
        if not is_within(fixed_table.governing(store).path, store)
    ]
    if store := next((store for store in stores if is_within(workspace, store)), None):
        raise PolicyError(
            f"the workspace lies in {printable(store)}, which holds credentials, and the ceiling, "
            f"{file.source.label}, does not grant it. Choose another workspace."
        )
    moving = [
        under_fixed(rule)
        for rule in by_strictness
        if rule not in fixed
        and not (rule.is_readable and any(is_within(rule.path, store) for store in stores))
    ]
    rules = RuleTable([root, *sorted([*fixed, *moving], key=lambda r: _STRICTNESS[r.level])])
    in_workspace = rules.governing(workspace)
    if in_workspace is root:
        in_workspace = Rule(workspace, elsewhere, "workspace")
    rules.put(in_workspace._replace(path=workspace))
    if layout.shared and rules.at(layout.shared) is None:
        # A linked worktree's git data goes with the workspace.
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


def intersect(perimeter: Perimeter, ceiling: Ceiling, own: OwnRules, disk: Disk) -> Perimeter:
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

    warnings = [
        f"the ceiling's {rule} grants nothing, because it goes through {rule.links[0]}, a link "
        "that an agent could have made"
        for rule in own.doubtful
        if rule.name != "files.read"
    ]
    for rule in policy:
        is_grant = rule.is_readable and (not rule.is_built_in or rule.name in ("workspace", "git"))
        if is_grant and (now := table.governing(rule.path)).level != rule.level:
            grant = f"writing {rule.path} ({rule.name})" if rule.is_built_in else str(rule)
            outcome = "it is out of reach" if rule.name == SOCKETS else _OUTCOMES[now.level]
            warnings.append(cut_warning(grant, ceiling.file, outcome))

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
        warnings=(*perimeter.warnings, *warnings),
    )


def _stricter(path: str, asked: Rule, ceiling: Ceiling) -> Rule:
    if asked.name == SOCKETS and asked.path == path:
        return ceiling.socket_limit(path) or asked
    kept = asked if asked.path == path else asked._replace(path=path, links=())
    limit = ceiling.file_limit(path)
    if limit is None or asked.level == "private" or asked.name == "runtime":
        return kept
    if limit.level == "private":
        return limit if asked.is_readable else kept
    margin = _STRICTNESS[limit.level] - _STRICTNESS[asked.level]
    # A person's own deny can be waived with --accept-weaker, so it does not stand in for this one.
    is_tie = margin == 0 and asked.level == "deny" and not asked.is_built_in
    return ceiling.rule_at(path, limit) if margin > 0 or is_tie else kept


def _adds_to(rule: Rule, table: RuleTable) -> bool:
    above = table.governing(rule.path)
    return above.level != rule.level or (rule.name == CEILING and not above.is_built_in)
