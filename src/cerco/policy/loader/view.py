"""The last touches to what a sandbox sees: where writes must fail, and what it will miss."""

from collections.abc import Iterator

from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import ancestors, child_of, is_within
from cerco.host.text import shell_word
from cerco.policy.loader.toolchains import editable_paths
from cerco.policy.perimeter import Perimeter
from cerco.policy.rules import Rule, RuleTable

PROJECT_ENVIRONMENTS = (".venv", "venv")
# In the home folder, these are the tools' own, though their names have no dot.
_OF_TOOLS = ("go", "sdk")


def refuse_stray_writes(table: RuleTable, workspace: str, host: Host, disk: Disk) -> None:
    """A write that was meant for the host must not land in a private folder and seem to succeed.

    So the folders above the workspace and the home's ordinary folders are empty and read-only.
    """
    home, *bases = (disk.resolve(path).path for path in host.folders)
    of_tools = {folder for base in bases for folder in (base, *ancestors(base))}
    of_tools |= {child_of(home, name) for name in _OF_TOOLS}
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
