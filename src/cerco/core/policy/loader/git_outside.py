"""Showing what git's settings and hooks name outside the workspace.

Git skips a missing hook, included file or list of patterns without a word, so commits would differ
from the host's. Only the person's config and those of the workspace's own repositories are
believed, since the judge lets no agent write such settings there. But a repository can come from
anywhere, so a file is shown only if it looks like what the setting wants.

An agent can write the list of stores from which a repository borrows objects, and another project's
history would be a rich prize. So those are never shown unasked, and nor is git data or a work tree
that lies elsewhere. The person is told instead.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import read_pointer
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import CLOCK_TICK_NS, read_small
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.core.host.text import printable, shell_word
from cerco.core.judge.inventory import CONFIG_NAMES, HOOK_NAMES, join
from cerco.core.judge.settings import SCRIPT_ENDINGS
from cerco.core.policy.dotfiles.secrets import holds_secret, redacted
from cerco.core.policy.loader.git import GitLayout, UsedPath
from cerco.core.policy.loader.toolchains import Toolchains
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import RuleTable

_LARGEST = 1 << 20
_MOST_STORES = 20
_JUDGING_NS = 300_000_000  # by then a running guard has put back what must not stay
_NAME_OF_TEXT = re.compile(r"(?i)ignore|exclude|attributes|template|message|commit|mailmap|order")
# The rules that hide a path only because nothing shows it.
_BY_DEFAULT = ("default", "strict", "home", "cache", "tmp")
_WARNINGS = {
    **dict.fromkeys(
        ("include", "text", "program"), ("git's settings name", "For git to read it: --read")
    ),
    "alternates": ("the repository borrows objects from", "If you cloned it so: --read"),
    "patterns": ("a link in .git/info leads to", "If you made that link: --read"),
    "data": ("the repository's git data is in", "For git to work: --write"),
    "tree": ("git would take every file for deleted: the work tree is", "To work there: --write"),
}


def judged_by_now(
    missing: list[UsedPath], layout: GitLayout, state_folder: str, disk: Disk
) -> list[UsedPath]:
    """Leaves out the paths whose settings may not have been judged yet.

    Another sandbox may have written a setting a moment ago, which its guard has yet to hold.
    """

    def changed(path: str) -> int:
        try:
            return fs.lstat(path).st_ctime_ns
        except OSError:
            return 0

    def files_of(folder: str) -> list[str]:
        included = (u.path for u in layout.used if (u.kind, u.git_folder) == ("include", folder))
        return [*(f"{folder}/{name}" for name in (*CONFIG_NAMES, "hooks")), *included]

    folders = {each.git_folder for each in missing if each.kind != "alternates"} - {""}
    steps = (path for each in folders for path in (parent_of(each), each, *files_of(each)))
    is_fresh = max(map(changed, steps), default=0) > layout.read_at - _JUDGING_NS
    if not is_fresh or not disk.names(f"{state_folder}/runs"):
        return missing
    time.sleep(_JUDGING_NS / 1e9)
    read_at = layout.read_at - CLOCK_TICK_NS
    now = Disk()
    doubted = {
        folder
        for folder in folders
        if max(map(changed, files_of(folder))) > read_at
        or now.entry(folder) != disk.entry(folder)
        or not now.entry(f"{folder}/config").exists
    }
    return [u for u in missing if u.git_folder not in doubted and now.entry(u.path).exists]


def show_outside(
    missing: Sequence[UsedPath], table: RuleTable, found: Toolchains, disk: Disk
) -> None:
    for each in missing:
        path, links = disk.resolve(each.path)
        if not _is_persons_choice(each, table, disk):
            continue
        if each.kind == "program":
            found.add_program(path)
            if path.endswith(SCRIPT_ENDINGS) and _is_harmless(each.kind, path):
                found.show(path)  # for an interpreter, so it need not be executable
        elif each.kind == "hooks" and not set(HOOK_NAMES.split()).isdisjoint(disk.names(path)):
            found.add_hooks_in(path)
        elif each.kind == "templates" and disk.entry(f"{path}/hooks").exists:
            found.show(path)  # git copies them into each new repository, where they show anyway
        elif each.kind in ("include", "text") and _is_harmless(each.kind, path):
            found.show(path)
        else:
            continue
        found.links |= {link: None for link in links if not table.governing(link).is_readable}


def _is_persons_choice(used: UsedPath, rules: RuleTable, disk: Disk) -> bool:
    """False if an agent could have written the setting, or aimed a link on the way."""
    folder = used.git_folder
    config = rules.governing(f"{folder}/config")
    is_judged = config.level == "read" or (sys.platform == "linux" and config.name == "workspace")
    if folder and not is_judged:
        return False
    links = disk.resolve(used.path).links
    others = (link for link in links if not (folder and is_within(link, f"{folder}/hooks")))
    return not any(map(rules.is_writable, others))


def _is_harmless(kind: str, path: str) -> bool:
    try:
        text = os.fsdecode(read_small(path, _LARGEST))
        if kind == "program" or redacted(text) != text:  # a script may well speak of passwords
            return redacted(text) == text
        if any(map(holds_secret, text.splitlines())):
            return False
        if kind == "text":
            return bool(_NAME_OF_TEXT.search(name_of(path)))
        return all(each.section for each in gitconfig.parse(text))
    except (OSError, ValueError):
        return False


def still_hidden(missing: Sequence[UsedPath], perimeter: Perimeter, disk: Disk) -> Iterator[str]:
    """A warning for each path that git will miss, unless the policy asks for just that."""
    for each in missing:
        for path in _worth_naming(each, perimeter, disk):
            rule = perimeter.rules.governing(path)
            if rule.name in _BY_DEFAULT and not rule.is_readable and disk.entry(path).exists:
                short, (what, fix) = printable(perimeter.short(path)), _WARNINGS[each.kind]
                yield f"{what} {short}, which is hidden. {fix} {shell_word(short)}"


def _worth_naming(used: UsedPath, perimeter: Perimeter, disk: Disk) -> list[str]:
    """Where an agent could have chosen the path, it must not get advice to show just anything."""
    rules, path = perimeter.rules, disk.resolve(used.path).path
    if used.git_folder and not rules.governing(used.git_folder).is_readable:
        return []  # a repository further out, which is not shown
    match used.kind:
        case "alternates":
            return _stores_in(used.path, disk)
        case "data":
            is_named = disk.entry(f"{path}/HEAD").exists
        case "tree":
            is_named = _is_persons_choice(used, rules, disk)
        case "patterns":
            is_named = bool(_NAME_OF_TEXT.search(name_of(path)))
        case "include" | "text" | "program":
            is_file = disk.entry(path).kind == "file" and "default" in perimeter.presets
            is_named = is_file and _is_persons_choice(used, rules, disk)
        case _:
            is_named = False
    return [path] if is_named else []


def _stores_in(alternates: str, disk: Disk) -> list[str]:
    """The repository's object store, those that it borrows from, and theirs in turn."""
    stores = [alternates.removesuffix("/info/alternates")]
    for store in stores:  # which grows meanwhile
        for line in read_pointer(f"{store}/info/alternates").splitlines():
            if line and line[0] != "#" and len(stores) < _MOST_STORES:
                path = disk.resolve(join(store, line)).path
                is_store = name_of(path) == "objects" and disk.entry(f"{path}/info").exists
                if is_store and path not in stores:
                    stores.append(path)
    return stores
