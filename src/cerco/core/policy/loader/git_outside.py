"""Showing what git's settings and hooks name outside the workspace.

Git skips a missing hook, included file or list of patterns without a word, so commits would differ
from the host's. Only the person's config and that of the workspace's own repository are believed,
since the judge lets no agent write such settings there. But a repository can come from anywhere,
so a file is shown only if it looks like what the setting wants.

An agent can write the list of stores from which a repository borrows objects, and another project's
history would be a rich prize. So those are never shown unasked, and the person is told instead.
"""

import os
import re
from collections.abc import Iterator, Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.paths import name_of
from cerco.core.host.text import printable, shell_word
from cerco.core.policy import gitconfig
from cerco.core.policy.dotfiles.secrets import holds_secret, redacted
from cerco.core.policy.judge.inventory import HOOK_NAMES, join
from cerco.core.policy.loader.checkouts import first_line
from cerco.core.policy.loader.git import Used
from cerco.core.policy.loader.toolchains import Toolchains
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable

_LARGEST = 1 << 20
_MOST_STORES = 20
_NAME_OF_TEXT = re.compile(r"(?i)ignore|exclude|attributes|template|message|commit|mailmap|order")
# The rules that hide a path only because nothing shows it.
_BY_DEFAULT = ("default", "strict", "home", "cache", "tmp")


def show_outside(missing: Sequence[Used], table: RuleTable, found: Toolchains, disk: Disk) -> None:
    for each in missing:
        path, links = disk.resolve(each.path)
        if each.kind == "alternates" or not _is_persons_choice(each, table, disk):
            continue
        if each.kind == "program":
            found.add_program(path)
        elif each.kind == "hooks" and not set(HOOK_NAMES.split()).isdisjoint(disk.names(path)):
            found.add_programs_in(path)
        elif each.kind == "templates" and disk.entry(f"{path}/hooks").exists:
            found.show(path)  # git copies them into each new repository, where they show anyway
        elif each.kind in ("include", "text") and _is_harmless(each.kind, path):
            found.show(path)
        else:
            continue
        found.links |= {link: None for link in links if not table.governing(link).is_readable}


def _is_persons_choice(used: Used, rules: RuleTable, disk: Disk) -> bool:
    """False if an agent could have written the setting, or aimed a link on the way."""
    if used.git_folder and rules.governing(f"{used.git_folder}/config").level != "read":
        return False
    links = set(disk.resolve(used.path).links) - {f"{used.git_folder}/hooks"}  # always judged
    return not any(map(rules.is_writable, links))


def _is_harmless(kind: str, path: str) -> bool:
    try:
        text = os.fsdecode(read_small(path, _LARGEST))
        if any(map(holds_secret, text.splitlines())) or redacted(text) != text:
            return False
        if kind == "text":
            return bool(_NAME_OF_TEXT.search(name_of(path)))
        return all(each.section for each in gitconfig.parse(text))
    except (OSError, ValueError):
        return False


def still_hidden(missing: Sequence[Used], perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """A warning for each that git will miss, unless the policy asks for just that."""
    rules, has_settings = perimeter.rules, "default" in perimeter.presets
    for each in missing:
        if each.kind == "alternates" and rules.governing(each.path).is_readable:
            paths, what = _stores_in(each.path, disk), "the repository borrows objects from"
            when = "If you cloned it so"
        elif each.kind in ("include", "text") and has_settings:
            paths = [disk.resolve(each.path).path] if _is_persons_choice(each, rules, disk) else []
            what, when = "the repository's config names", "For git to read it"
        else:
            continue
        for path in paths:
            rule = rules.governing(path)
            if rule.name in _BY_DEFAULT and not rule.is_readable and disk.entry(path).exists:
                short = printable(perimeter.short(path))
                yield f"{what} {short}, which is hidden. {when}: --read {shell_word(short)}"


def _stores_in(alternates: str, disk: Disk) -> list[str]:
    """With those that they borrow from in turn. The repository's own comes first."""
    stores = [alternates.removesuffix("/info/alternates")]
    for store in stores:  # which grows meanwhile
        for line in first_line(f"{store}/info/alternates").splitlines():
            if line and line[0] != "#" and len(stores) < _MOST_STORES:
                path = disk.resolve(join(store, line)).path
                # An agent may have written the line, and must not get advice to show just anything.
                is_store = name_of(path) == "objects" and disk.entry(f"{path}/info").exists
                stores += [path] if is_store and path not in stores else []
    return stores
