"""A perimeter's file rules as MXC's three lists, for this machine as it is now."""

import os
import re
import sys

from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, child_of, is_within, system_path, top_down
from cerco.core.policy.loader import git
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC, Level, Rule
from cerco.interchange.findings import Findings
from cerco.interchange.mxc import baseline
from cerco.interchange.mxc.keys import FILE_LISTS

NOT_UNICODE = re.compile("[\ud800-\udfff]")
# Cerco watches for these rather than mounting them. MXC has nothing like it.
_WATCHED = ("protected", "policy", "cache")
# Conveniences that MXC goes without, which opens nothing.
_NOT_KEPT = {
    "cache": "MXC does not keep the private cache between runs",
    "home": "MXC keeps no private home, and gets no copy of your settings, such as git's",
    "store": "in MXC, the toolchains' stores take no new entries",
}


class FileLists:
    def __init__(self, perimeter: Perimeter, disk: Disk, findings: Findings) -> None:
        self._perimeter, self._disk, self._findings = perimeter, disk, findings
        self._levels: dict[str, Level] = {}
        self._frozen: set[str] = set()  # folders in which nothing may be created

    def export(self, host: Host) -> dict[str, list[str]]:
        perimeter, findings = self._perimeter, self._findings
        self._add_root(perimeter.rules.governing("/"))
        for rule in perimeter.rules:
            if rule.path != "/" and rule.name != "system":
                self._add(rule)
        if "git-config" in perimeter.presets:
            self._protect_git_configs(host)
        for folder in sorted(self._frozen, key=top_down):
            self._freeze(folder)
        for path in list(filter(NOT_UNICODE.search, self._levels)):
            self._drop_unspellable(path)
        self._pin_folders()
        for glob in perimeter.globs:
            reason = "MXC has no globs, so only what matches now is denied"
            findings.lose("files.deny", reason, glob.written)
        for glob in perimeter.read_globs:
            reason = "MXC has no globs, so only what matches now is read-only"
            findings.lose("files.read", reason, glob.written)
        for link in perimeter.protected_links:
            reason = "MXC protects a link's target, but lets the link be replaced"
            findings.lose("files", reason, perimeter.short(link))
        findings.note(
            "files",
            "MXC gets the paths that exist now, so export again after a change. It lets a command "
            "reach the Unix sockets in readable folders, and on macOS a deny beats deeper grants",
        )
        paths = sorted(self._levels, key=top_down)
        return {
            name: [system_path(path) for path in paths if self._levels[path] == level]
            for level, name in FILE_LISTS.items()
        }

    def _above(self, path: str) -> Level | None:
        return next((self._levels[each] for each in ancestors(path) if each in self._levels), None)

    def _entries(self, folder: str) -> list[str]:
        paths = (child_of(folder, name) for name in self._disk.names(folder))
        return [path for path in paths if self._disk.entry(path).kind in ("folder", "file")]

    def _add_root(self, root: Rule) -> None:
        """A grant of / would cover the /dev, /proc and /tmp that MXC makes."""
        if not root.is_readable:
            return
        if sys.platform == "win32":
            reason = "MXC cannot grant a whole drive, so only the folders in rules are granted"
            self._findings.lose(root.name, reason)
            return
        if root.level == "write":
            self._findings.lose(root.name, "MXC gets only the entries that you can write now", "/")
        for path in self._entries("/"):
            if not self._perimeter.rules.at(path) and (level := _delegable(path, root.level)):
                self._levels[path] = level

    def _add(self, rule: Rule) -> None:
        path, above = rule.path, self._above(rule.path)
        # MXC hides a folder behind an empty one of the sandbox's own, which is what "private" is.
        level: Level = rule.level if rule.is_readable else "deny"
        if above is None and not (level == "deny" and _is_in_baseline(path)):
            above = "deny"
        if rule.name in _NOT_KEPT:
            self._findings.note(rule.name, _NOT_KEPT[rule.name])
        if level == above:
            return
        if rule.name == DENY_EXEC:
            self._findings.note(DENY_EXEC, "MXC hides the programs that were found now")
        if not self._disk.entry(path).exists:
            self._add_missing(rule, above)
            return
        granted = _delegable(path, level) or "deny"
        if granted != level and not rule.is_built_in:
            reason = "MXC grants only the access that you have to this very path, so it has less"
            self._findings.lose(rule.name, reason, self._perimeter.short(path))
        if granted != above:
            self._levels[path] = granted

    def _add_missing(self, rule: Rule, above: Level | None) -> None:
        """MXC fails on a missing path, unless it is denied and can be made, as an empty file."""
        findings, shown = self._findings, self._perimeter.short(rule.path)
        folder = next(each for each in ancestors(rule.path) if self._disk.entry(each).exists)
        if above != "write" or not fs.access(folder, os.W_OK):
            if not rule.is_built_in:
                findings.note(rule.name, "it does not exist now, so it is left out", shown)
        elif rule.name in _WATCHED:
            reason = "MXC cannot guard a name that does not exist, so a command could create it"
            findings.note("protected", reason, shown)
        elif rule.is_built_in:
            # An empty file in place of ~/.ssh would break the host's own tools.
            reason = "MXC cannot guard missing names in it, so only its entries are writable"
            findings.lose(rule.name, reason, self._perimeter.short(folder))
            self._frozen.add(folder)
        else:
            self._levels[rule.path] = "deny"
            report = findings.lose if rule.is_readable else findings.note
            report(rule.name, "it is missing, so MXC denies it, and leaves an empty file", shown)

    def _protect_git_configs(self, host: Host) -> None:
        reason = "MXC cannot judge a config's keys, so git's config is read-only"
        self._findings.lose("extends", reason, "git-config")
        for config in git.discover(self._perimeter.workspace, host, self._disk).configs:
            if self._disk.entry(config).kind == "file" and self._above(config) == "write":
                self._levels.setdefault(config, "read")

    def _freeze(self, folder: str) -> None:
        if self._levels.get(folder, self._above(folder)) == "write":
            self._levels[folder] = "read"
            for path in self._entries(folder):
                if _delegable(path, "write") == "write":
                    self._levels.setdefault(path, "write")

    def _drop_unspellable(self, path: str) -> None:
        reason = "JSON cannot spell it, so it is left out or its folder is denied"
        self._findings.lose("files", reason, path)
        level = self._levels.pop(path)
        if level == "deny" or (level == "read" and self._above(path) == "write"):
            folder = next(each for each in ancestors(path) if not NOT_UNICODE.search(each))
            self._levels[folder] = "deny"

    def _pin_folders(self) -> None:
        """A folder that is not a mount can be renamed, and a writable copy put in its place."""
        for path in [path for path, level in self._levels.items() if level != "write"]:
            for folder in ancestors(path):
                if self._above(folder) == _delegable(folder, "write") == "write":
                    self._levels.setdefault(folder, "write")


def _is_in_baseline(path: str) -> bool:
    return any(is_within(path, each) or is_within(each, path) for each in baseline.READABLE)


def _delegable(path: str, level: Level) -> Level | None:
    """MXC refuses a configuration that grants access which its user does not have."""
    if level == "deny":
        return level
    if not fs.access(path, os.R_OK):
        return None
    return level if fs.access(path, os.W_OK) else "read"
