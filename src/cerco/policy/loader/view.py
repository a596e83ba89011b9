"""The last touches to what a sandbox sees: where writes must fail, and what it will miss."""

from collections.abc import Iterator

from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import ancestors, child_of, is_within
from cerco.host.text import shell_word
from cerco.policy.loader.toolchains import editable_paths
from cerco.policy.perimeter import Perimeter
from cerco.policy.rules import CEILING, Rule, RuleTable

PROJECT_ENVIRONMENTS = (".venv", "venv")


def refuse_stray_writes(table: RuleTable, workspace: str, host: Host, disk: Disk) -> None:
    """A write that was meant for the host must not land in a private folder and seem to succeed.

    So the folders above the workspace and the home's ordinary folders are empty and read-only.
    """
    home, *bases = (disk.resolve(path).path for path in host.folders)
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


def may_copy(perimeter: Perimeter, path: str, *, is_source: bool) -> bool:
    """Whether a file of settings may be read for its copy. Only a source may be in a store."""
    real, links = Disk().resolve(path)
    if any(map(perimeter.rules.is_writable, (real, *links))):
        return False  # an agent could make it name any other file
    for step in (real, *links):
        rule = perimeter.rules.governing(step)
        is_secret = rule.name == "state" or (rule.name == "credentials" and not is_source)
        is_denied = rule.level == "deny" and (rule.name == CEILING or not rule.is_built_in)
        limit = perimeter.ceiling and perimeter.ceiling.file_limit(step)
        is_capped = limit and limit.level == "deny" and limit.name != "credentials"
        if is_secret or is_denied or is_capped or any(g.covers(step) for g in perimeter.globs):
            return False
    return True


def hidden_editables(perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """An agent can write the project's environment, so what that names is not shown unasked."""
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
