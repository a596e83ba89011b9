"""A model of Windows' access check, to read a plan's entries as Windows is documented to.

It shows that a compiler says what the policy means. It shows nothing about Windows.
"""

import struct
from typing import NamedTuple

from cerco.backends.windows import acl
from cerco.backends.windows.entries import AccessEntry
from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.disk import DiskEntry as Found
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule, RuleTable

READ, WRITE, DELETE, DELETE_CHILD, SYNCHRONIZE, ALL = 1, 2, 0x10000, 0x40, 0x100000, 0x1F01FF
HOME = "/C:/Users/ana"
WORKSPACE = f"{HOME}/code/app"
USER, USERS, EVERYONE, ACCOUNT = (
    "S-1-5-21-1-2-3-1001",
    "S-1-5-32-545",
    "S-1-1-0",
    "S-1-5-21-1-2-3-1002",
)


class Tree(Disk):
    """These files, and the folders above them."""

    def __init__(self, files):
        self.files = set(files)
        self.folders = {folder for file in files for folder in ancestors(file)}
        self.generation = 0

    def entry(self, path):
        kind = "file" if path in self.files else "folder" if path in self.folders else "missing"
        return Found(kind, (self.generation, 1))

    def names(self, folder):
        paths = (self.files | self.folders) - {"/"}
        return sorted(name_of(path) for path in paths if parent_of(path) == folder)

    def resolve(self, path):
        return Resolved(path)


def perimeter_of(rules=(), *, strict=False, **fields):
    """The built-in rules of a small Windows profile, with `rules` as (level, path) over them."""
    rules = list(rules)
    table = RuleTable([Rule("/", "deny", "strict") if strict else Rule("/", "read", "default")])
    table.put(Rule(WORKSPACE, "write", "workspace"))
    if strict:
        table.put(Rule(HOME, "deny", "strict"))
    elif all(path != "/" for _, path in rules):
        table.put(Rule(HOME, "deny", "default"))
    for store in (".ssh", ".config/gh", ".npmrc"):
        table.put(Rule(f"{HOME}/{store}", "deny", "credentials"))
    for level, path in rules:
        table.put(Rule(path, level, f"files.{level}", "the test", path))
    for path in (f"{WORKSPACE}/.git/hooks", f"{WORKSPACE}/.mcp.json"):
        if table.is_writable(path) and not table.at(path):
            table.put(Rule(path, "read", "protected"))
    local = f"{HOME}/AppData/Local/cerco"
    plain = Perimeter(
        WORKSPACE, HOME, ("strict",) if strict else ("default",), (), table, (), {}, (),
        (f"{WORKSPACE}/.git",), local, f"{HOME}/.cache", f"{HOME}/.cache/cerco/0",
        f"{local}/homes/0", {}, {}, None, None, (), {},
    )  # fmt: skip
    return plain._replace(**fields)


class Token(NamedTuple):
    sids: set
    second: set | None = None  # restricting SIDs, or a container's capabilities
    is_container: bool = False


class Volume:
    """A profile is its user's alone, and all users may change the rest, as on a data drive."""

    def __init__(self):
        self.lists = {}
        self.add(AccessEntry("/C:", USERS, "allow", ALL & ~DELETE_CHILD, True))
        self.add(AccessEntry(HOME, USER, "allow", ALL, True))

    def add(self, entry):
        self.lists[entry.path] = acl.with_entry(self.lists.get(entry.path, acl.join([])), entry)

    def remove(self, entry):
        self.lists[entry.path] = acl.without_entry(self.lists[entry.path], entry)

    def allows(self, token, path, right):
        if right == DELETE and self._passes(token, parent_of(path), DELETE_CHILD):
            return True
        return self._passes(token, path, right)

    def _passes(self, token, path, right):
        if not self._walk(token.sids, path, right | SYNCHRONIZE):
            return False
        if token.is_container:
            return self._walk(token.second, path, right | SYNCHRONIZE, heeds_denials=False)
        return right == READ or self._walk(token.second, path, right)

    def _walk(self, sids, path, wanted, heeds_denials=True):
        for place in (path, *ancestors(path)):
            for ace in acl.split(self.lists.get(place, acl.join([]))):
                is_denial, flags, _, mask = struct.unpack_from("<BBHI", ace)
                if acl.sid_text(ace[8:]) in sids and (place == path or flags == 3):
                    if is_denial and heeds_denials and mask & wanted:
                        return False
                    wanted &= ~(0 if is_denial else mask)
                    if not wanted:
                        return True
            if place == HOME:
                break  # a profile inherits nothing
        return False
