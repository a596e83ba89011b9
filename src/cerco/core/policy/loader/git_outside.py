"""Showing what git's settings and hooks name outside the workspace.

Git skips a missing hook, included file or list of patterns without a word, so commits would differ
from the host's. The judge lets no agent write those settings. But a repository can come from
anywhere, so a file is shown only if it looks like what the setting wants.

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
from cerco.core.policy.judge.inventory import join
from cerco.core.policy.loader.checkouts import first_line
from cerco.core.policy.loader.git import Used
from cerco.core.policy.loader.toolchains import Toolchains
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable

_LARGEST = 1 << 20
_MOST_STORES = 20
_NAME_OF_TEXT = re.compile(r"(?i)ignore|exclude|attributes|template|message|commit|mailmap|order")


def show_outside(missing: Sequence[Used], table: RuleTable, found: Toolchains, disk: Disk) -> None:
    for each in missing:
        path, links = disk.resolve(each.path)
        # The judge looks after the links to what git runs, but not these.
        is_aimed = each.kind in ("text", "templates") and any(map(table.is_writable, links))
        is_protected = not each.config or table.governing(each.config).level == "read"
        if is_aimed or not is_protected:
            continue
        if each.kind == "hooks":
            found.add_programs_in(path)
        elif each.kind == "program":
            found.add_program(path)
        elif each.kind == "templates" and disk.entry(f"{path}/hooks").exists:
            found.show(path)  # git copies them into each new repository, where they show anyway
        elif each.kind in ("include", "text") and _is_harmless(each.kind, path):
            found.show(path)
        else:
            continue
        found.links |= {link: None for link in links if not table.governing(link).is_readable}


def _is_harmless(kind: str, path: str) -> bool:
    try:
        content = read_small(path, _LARGEST)
    except OSError:
        return False
    text = os.fsdecode(content)
    if any(map(holds_secret, text.splitlines())) or redacted(text) != text:
        return False
    if kind == "text":
        return bool(_NAME_OF_TEXT.search(name_of(path)))
    settings = gitconfig.parse_leniently(content)
    return not text.strip() or (bool(settings) and all(each.section for each in settings))


def still_hidden(missing: Sequence[Used], perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """A warning for each that git will miss, unless the policy asks for just that."""
    rules = perimeter.rules
    for each in missing:
        if each.config and not rules.governing(each.config).is_readable:
            continue  # a repository further out, which is not shown
        if each.kind == "alternates":
            paths, words = _stores_in(each.path, disk), "the repository borrows objects from"
        elif each.kind in ("include", "text") and "default" in perimeter.presets:
            paths, words = [disk.resolve(each.path).path], "the repository's config names"
        else:
            continue
        for path in paths:
            rule = rules.governing(path)
            if rule.is_built_in and not rule.is_readable and disk.entry(path).exists:
                short = printable(perimeter.short(path))
                fix = f"For git to read it: --read {shell_word(short)}"
                yield f"{words} {short}, which is hidden. {fix}"


def _stores_in(alternates: str, disk: Disk) -> list[str]:
    """With those that they borrow from in turn. The repository's own comes first."""
    stores = [disk.resolve(alternates.removesuffix("/info/alternates")).path]
    for store in stores:  # which grows meanwhile
        for line in first_line(f"{store}/info/alternates").splitlines():
            if line and line[0] != "#" and len(stores) < _MOST_STORES:
                path = disk.resolve(join(store, line)).path
                # An agent may have written the line, and must not get advice to show just anything.
                is_store = name_of(path) == "objects" and disk.entry(f"{path}/info").exists
                stores += [path] if is_store and path not in stores else []
    return stores
