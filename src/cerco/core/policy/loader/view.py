"""Adjusts what a sandbox sees: where writes must fail, which links it needs, and what is hidden."""

from __future__ import annotations

from collections.abc import Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, child_of, is_within, parent_of
from cerco.core.host.text import shell_word
from cerco.core.policy.loader.toolchains import editable_paths
from cerco.core.policy.loader.workspace import WayIn
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import SHELL_FILES, expand_paths
from cerco.core.policy.rules import CEILING, Rule, RuleTable

PROJECT_ENVIRONMENTS = (".venv", "venv")
_DEEPEST_LINKS = 3  # two folders can link to each other


def refuse_stray_writes(table: RuleTable, workspace: str, host: Host, disk: Disk) -> None:
    """A write that was meant for the host must not land in a private folder and seem to succeed.

    So the folders above the workspace and the home's ordinary folders are empty and read-only.
    """
    home = disk.resolve(host.folders.home).path
    bases = [as_seen(path, table, disk) for path in host.folders[1:]]
    of_tools = {folder for base in bases for folder in (base, *ancestors(base))}
    of_tools.add(child_of(home, "go"))  # Go's own, though its name has no dot
    folders = [*reversed(list(ancestors(workspace)))]
    if table.governing(home).name == "home":
        paths = (child_of(home, name) for name in disk.names(home) if not name.startswith("."))
        folders += [path for path in paths if disk.entry(disk.resolve(path).path).kind == "folder"]
    name = "strict" if table.governing("/").name == "strict" else "default"
    for folder in folders:
        rule = table.governing(folder)
        is_exempt = folder in of_tools and is_within(folder, home)
        if rule.level == "private" and rule.path != folder and not is_exempt:
            table.put(Rule(folder, "deny", name))


def refuses_writes(rule: Rule, rules: RuleTable, disk: Disk) -> bool:
    """Whether a private folder must have a read-only one at this rule's path."""
    if rule.level == "deny" and rule.name in ("default", "strict"):
        return True
    if rule.name not in ("files.deny", "files.write"):
        return False
    if rules.above(rule.path).name not in ("home", "cache", "tmp", "shm"):
        return False
    entry = disk.entry(rule.path)
    return entry.kind == "folder" if rule.level == "deny" else not entry.exists


def shell_files_in(workspace: str, host: Host, disk: Disk) -> list[str]:
    """The paths in the workspace by which the person's shells reach their start-up files."""
    paths = expand_paths(SHELL_FILES, host.folders, host.environ)
    for folder in [disk.resolve(path).path for path in paths]:
        if disk.entry(folder).kind == "folder" and not is_within(folder, workspace):
            paths += [child_of(folder, name) for name in disk.names(folder)]
    found: dict[str, None] = {}
    for real, links in map(disk.resolve, paths):
        # A link to a folder on the way would bring all that lies in the folder.
        to_itself = [link for link in links if disk.resolve(link).path == real]
        found |= {step: None for step in (real, *to_itself) if step.startswith(f"{workspace}/")}
    return list(found)


def links_to_workspace(way: WayIn, rules: RuleTable, host: Host, disk: Disk) -> list[str]:
    """The links to show, so that the workspace is there by the path that the person knows.

    One such as ~/.config must not take the place of the private home's own folder. If it leads to
    a hidden folder it does not, since `links_to_make` then links the entries that are shown.
    """
    home = disk.resolve(host.folders.home).path
    bases = [home + each.removeprefix(host.folders.home) for each in host.folders[1:]]

    def displaces(link: str) -> bool:
        is_tools = parent_of(link) == home and link.startswith(f"{home}/.")
        is_base = link.startswith(f"{home}/") and any(is_within(base, link) for base in bases)
        return (is_tools or is_base) and not _is_hidden(disk.resolve(link).path, rules)

    return [link for link in way.links if disk.entry(link).kind == "link" and not displaces(link)]


def as_seen(written: str, rules: RuleTable, disk: Disk) -> str:
    """The real path, unless a link in the home leads it to a hidden place.

    Dotfile managers make such links, and so do people who keep `~/.m2` on a larger disk. Inside,
    the private home has a folder of its own where the link would be.
    """
    real, links = disk.resolve(written)
    if links and _is_hidden(real, rules):
        for folder in reversed(list(ancestors(written))):
            home = rules.at(disk.resolve(folder).path)
            if home and home.name == "home":
                path = home.path + written[len(folder) :]
                return path if rules.governing(path) is home else real
    return real


def links_to_make(perimeter: Perimeter, disk: Disk) -> dict[str, str]:
    """The links by which programs reach what is shown, each with its target.

    One that leads from the private home to a hidden folder would leave a tool nowhere to write.
    So in its place there are links to whatever is shown in that folder.
    """
    rules = perimeter.rules
    shown = [rule for rule in rules if rule.level != "deny"]
    links = dict.fromkeys([*perimeter.shown_links, *(link for r in shown for link in r.links)])
    reachable = {*links, *(rule.path for rule in shown)}

    def entries_of(link: str, depth: int) -> dict[str, str] | None:
        """The links that replace this one, by their paths below it. None if it is to stay."""
        folder = disk.resolve(link).path
        if disk.entry(folder).kind != "folder" or not _is_hidden(folder, rules):
            return None
        if is_within(parent_of(link), folder) or depth > _DEEPEST_LINKS:
            return None
        found = {}
        for path in (each for each in reachable if each.startswith(f"{folder}/")):
            if reachable.isdisjoint(each for each in ancestors(path) if len(each) > len(folder)):
                inner = entries_of(path, depth + 1) if path in links else None
                for below, target in ({"": path} if inner is None else inner).items():
                    found[path[len(folder) :] + below] = target
        return found

    made = {}
    for link in links:
        entries = entries_of(link, 0) if rules.governing(link).name == "home" else None
        if entries is None:
            made[link] = disk.entry(link).target
        else:
            made |= {link + below: target for below, target in entries.items()}
    return made


def _is_hidden(path: str, rules: RuleTable) -> bool:
    rule = rules.governing(path)
    return rule.level == "deny" or (rule.name in ("home", "tmp") and rule.path != path)


def may_copy(perimeter: Perimeter, path: str, *, is_source: bool) -> bool:
    """Whether a file of settings may be read, in order to copy it into the sandbox.

    A `Dotfile`'s own source may lie in a credential store, but a file that it names may not.
    """
    real, links = Disk().resolve(path)
    if any(map(perimeter.rules.is_writable, (real, *links))):
        return False  # an agent could make it name any other file
    for step in (real, *links):
        rule = perimeter.rules.governing(step)
        is_secret = rule.name == "state" or (rule.name == "credentials" and not is_source)
        is_denied = rule.level == "deny" and (rule.name == CEILING or not rule.is_built_in)
        limit = perimeter.ceiling and perimeter.ceiling.file_limit(step)
        is_over_ceiling = limit and limit.level == "deny" and limit.name != "credentials"
        is_matched = any(glob.covers(step) for glob in perimeter.globs)
        if is_secret or is_denied or is_over_ceiling or is_matched:
            return False
    return True


def may_take(perimeter: Perimeter, path: str) -> bool:
    """Whether an agent's own file, a log-in or a setting, may be read on the sandbox's behalf."""
    real, links = Disk().resolve(path)
    for step in (real, *links):
        # The built-in rule for a credential store may lie beneath one that a person wrote.
        rule = perimeter.rules.governing(step)
        while rule.is_built_in and not rule.is_readable and rule.path != "/":
            rule = perimeter.rules.above(rule.path)
        if rule.level == "deny" and not rule.is_built_in:
            return False
    return may_copy(perimeter, path, is_source=True)


def hidden_editables(perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """Warns of each hidden editable install. An agent can write the project's environment, so what
    that names is not shown unasked."""
    for name in PROJECT_ENVIRONMENTS:
        for written in editable_paths(f"{perimeter.workspace}/{name}", disk):
            path = disk.resolve(written).path
            rule = perimeter.rules.governing(path)
            is_missed = rule.name in ("default", "home", "tmp") and not rule.is_readable
            if is_missed and disk.entry(path).exists and not perimeter.rules.granted_within(path):
                short = perimeter.short(path)
                yield (
                    f"{name} has an editable install from {short}, which is hidden. "
                    f"To import it: --read {shell_word(short)}"
                )
