"""Which of the files that the judge looks after are mounted read-only as well."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.core.judge.editors import AGENTS_WORKTREES, is_agents_scratch
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable

MOST_IN_A_FOLDER = 200


def for_mounts(perimeter: Perimeter, disk: Disk, *, is_review: bool) -> Perimeter:
    """The same perimeter, with rules that leave git able to do its work."""
    workspace, rules = perimeter.workspace, RuleTable(perimeter.rules)
    judged = list(perimeter.judged)
    for name in AGENTS_WORKTREES:
        # Its folder is left writable below, so it needs no mount, which would pin it.
        if (rule := rules.at(f"{workspace}/{name}")) and rule.name == "workspace":
            rules.remove(rule.path)
    for rule in filter(None, map(rules.at, perimeter.judged)):
        path = rule.path
        if is_review and is_within(path, workspace):
            rules.remove(path)  # nothing reaches the host until `cerco apply` has judged it
        elif name_of(path) == ".git" and parent_of(path) != workspace:
            rules.remove(path)  # git writes a submodule's or a worktree's pointer in place
        elif disk.entry(path).kind == "folder" and "/.git/" not in path:
            # A checkout may add a file, which no supervisor can do in a read-only folder.
            rules.remove(path)
            for file in islice(_files_in(path, disk), MOST_IN_A_FOLDER):
                is_granted = is_within(rules.governing(file).path, path)
                if rules.is_writable(file) and not rules.at(file) and not is_granted:
                    rules.put(rule._replace(path=file, links=()))
                    judged.append(file)
    if is_review and not disk.entry(f"{workspace}/.git").exists:
        # The overlay covers only the subfolder, and a commit could not be held back.
        for rule in [rule for rule in rules if rule.name == "git"]:
            rules.put(rule._replace(level="read"))
    return perimeter._replace(rules=rules, judged=tuple(judged))


def _files_in(top: str, disk: Disk) -> Iterator[str]:
    pending = [top]
    while pending:
        path = pending.pop()
        if disk.entry(path).kind == "file":
            yield path
        elif disk.entry(path).kind == "folder" and not is_agents_scratch(path):
            pending += (f"{path}/{name}" for name in disk.names(path))
