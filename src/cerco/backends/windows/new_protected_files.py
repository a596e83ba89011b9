"""Protected names that did not exist at the start, and so have no ACL to guard them."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache

from cerco.backends.windows.grants import lies_in_write
from cerco.core.denials import Denial
from cerco.core.held import Held, HeldChanges, fingerprint_of, install
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.host.text import shell_word
from cerco.core.judge.git_history import note_tips
from cerco.core.judge.indirect import first_to_undo
from cerco.core.judge.inputs import (
    DiskTree,
    RecordedScope,
    in_any_case,
    own_configs,
    read_user_settings,
)
from cerco.core.judge.inventory import Item, exempting_paths, inventory_of_all
from cerco.core.judge.places import SearchedFolders, Tree, is_git_folder
from cerco.core.judge.verdict import PASSES, Verdict, Version, verdict
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import CercoError


class NewProtectedFiles:
    def __init__(self, perimeter: Perimeter, run: str) -> None:
        disk, rules = Disk(), perimeter.rules
        self._perimeter = perimeter
        self._state = perimeter.state_folder
        self._quarantine = f"{self._state}/quarantine/{run}"
        absent = [
            rule
            for rule in rules
            if rule.level == "read" and lies_in_write(rule.path, rules)
            if not disk.entry(rule.path).exists
        ]
        self._absent = {
            rule.path: rule.name for rule in absent if rule.path not in perimeter.judged
        }
        self._unguarded = {rule.path for rule in absent}
        own = [self._state, parent_of(perimeter.private_cache)]
        self._records = RecordedScope(self._state, self._is_writable, own)
        self._records.denied = [rule.path for rule in rules if rule.name == "files.deny"]
        self._known: dict[str, Version] = {}
        self.accept_present()

    def accept_present(self) -> None:
        """No command has run since the last sweep, so whatever has appeared is the host's."""
        tree = DiskTree()
        self._absent = {
            p: rule for p, rule in self._absent.items() if not tree.disk.entry(p).exists
        }
        found = self._inventory(tree, list(self._sites(tree)), is_busy=False)
        self._known = {item.path: version for item, version in found}
        for item, version in found:
            self._records.remember(item, version)

    def sweep(self) -> list[Denial]:
        """Moves to quarantine the protected files that commands have made or changed."""
        tree, rules = DiskTree(), self._perimeter.rules
        found = {}
        for path, rule in self._absent.items():
            ways = [each for each in ancestors(path) if rules.is_writable(each)]
            if link := next((p for p in reversed(ways) if tree.kind(p) == "link"), None):
                found[link] = rule
            elif tree.disk.entry(path).exists:
                found[path] = rule
        denials = [self._remove(path, rule)[0] for path, rule in found.items()]
        # Once a link or a setting is undone, what it led to is nobody's concern.
        return [*denials, *self._judge_all(is_last=False), *self._judge_all(is_last=True)]

    def _judge_all(self, *, is_last: bool) -> list[Denial]:
        tree = DiskTree()
        sites = list(self._sites(tree))
        versions = dict(self._inventory(tree, sites, is_busy=True))

        @cache
        def judge(item: Item) -> Verdict:
            version, before = tree.version(item.path), self._known.get(item.path)
            return verdict(item, before, version, tree, self._records) if version else PASSES

        refused = {item.path: item for item in versions if judge(item).reason}
        if is_last:
            self._known |= {i.path: new for i, new in versions.items() if i.path not in refused}
        else:
            first = first_to_undo(refused, judge, tree, lambda view: self._all_items(view, sites))
            refused = {path: item for path, item in refused.items() if path in first}
        return [self._hold(item, versions[item], judge(item)) for item in refused.values()]

    def _hold(self, item: Item, version: Version, found: Verdict) -> Denial:
        path = item.path
        denial, kept = self._remove(path, "policy" if item.role == "policy" else "protected")
        instead = found.instead if found.instead and found.instead.kind == "file" else None
        with contextlib.suppress(OSError, CercoError):
            if kept and instead:
                install(path, instead)
                self._known[path] = instead
            if kept:
                left = instead and os.fsdecode(instead.content)
                held = Held(path, item.role, found.reason, kept, fingerprint_of(version), left)
                HeldChanges(self._state, self._perimeter.workspace).add(held)
        return denial

    def _is_writable(self, path: str) -> bool:
        rule = self._perimeter.rules.governing(path)
        return rule.level == "write" or rule.path in self._unguarded

    def _all_items(self, tree: Tree, sites: list[str]) -> dict[str, Item]:
        return inventory_of_all(sites, tree, self._records.person, self._perimeter.workspace)

    def _inventory(
        self, tree: DiskTree, sites: list[str], *, is_busy: bool
    ) -> list[tuple[Item, Version]]:
        """Lists the judged files that a command can write, but no index: only Linux reads those."""
        perimeter, host = self._perimeter, Host.current()
        person = read_user_settings(own_configs(host), perimeter.home, tree)
        self._records.person = person._replace(places=SearchedFolders([perimeter.workspace]))
        items = self._all_items(tree, sites)
        for data in {item.data for item in items.values() if self._is_writable(item.data or "/")}:
            note_tips(self._state, data, is_agents=is_busy)
        lifted = {rule.path for rule in perimeter.rules if rule.name == "files.write"}
        return [
            (item, version)
            for path, item in items.items()
            if item.role != "index" and self._is_writable(path)
            if lifted.isdisjoint(exempting_paths(path, item.grant))
            and (version := tree.version(path))
        ]

    def _sites(self, tree: DiskTree) -> Iterator[str]:
        workspace = self._perimeter.workspace
        pending = list(dict.fromkeys((*self._perimeter.git_roots, workspace)))
        seen = set(pending)
        while pending:
            folder = pending.pop()
            names = tree.names(folder) if tree.kind(folder) == "folder" else []
            signs = in_any_case(names)
            if is_git_folder(folder, signs) or ".git" in signs or folder == workspace:
                yield folder
            for path in {f"{folder}/{name}" for name in names} - seen:
                if tree.kind(path) == "folder":
                    pending.append(path)
                elif tree.kind(path) == "link":
                    yield path

    def _remove(self, path: str, rule: str) -> tuple[Denial, str]:
        """Moves it to quarantine. Returns the denial, and where it now is, or "" on failure."""
        name, mark = name_of(path), os.urandom(4).hex()
        try:
            make_own_folder(self._quarantine, "LOCALAPPDATA")
            with open_folder(parent_of(path)) as here, open_folder(self._quarantine) as away:
                try:
                    kept = f"{self._quarantine}/{mark}-{name}"
                    fs.rename(name, name_of(kept), src_dir_fd=here, dst_dir_fd=away)
                except OSError:  # it is on another drive
                    kept = f"{path}.quarantined-{mark}"
                    fs.rename(name, name_of(kept), src_dir_fd=here, dst_dir_fd=here)
        except (OSError, CercoError) as error:
            why = getattr(error, "strerror", error)
            advice = f"it could not be undone ({why}); check it before you use it"
            return _denial(path, rule, False, advice), ""
        short = self._perimeter.short
        fix = f"--write {shell_word(short(path))}"
        if rule.startswith("files."):
            fix = "remove that rule"
        advice = f"{fix} (the changed version is kept as {short(kept)})"
        return _denial(path, rule, True, advice), kept


def _denial(path: str, rule: str, is_undone: bool, advice: str) -> Denial:
    return Denial("file", "write", path, rule, is_undone, 1, None, advice)
