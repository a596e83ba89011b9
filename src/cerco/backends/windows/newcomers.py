"""Protected names that did not exist at the start, and so have no ACL to guard them."""

import os
from collections.abc import Iterator

from cerco.activity.denials import Denial
from cerco.backends.windows.grants import lies_in_write
from cerco.errors import CercoError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.files import open_folder, read_small
from cerco.host.folders import make_own_folder
from cerco.host.paths import ancestors, name_of, parent_of
from cerco.host.text import shell_word
from cerco.policy import gitconfig
from cerco.policy.loader.git import GUARDED_NAMES, LARGEST_CONFIG, looks_bare, walk_git_folders
from cerco.policy.perimeter import Perimeter


class Newcomers:
    def __init__(self, perimeter: Perimeter, run: str) -> None:
        self._perimeter, disk, rules = perimeter, Disk(), perimeter.rules
        self._quarantine = f"{perimeter.state_folder}/quarantine/{run}"
        self._absent = {
            rule.path: rule.name
            for rule in rules
            if rule.level == "read" and lies_in_write(rule.path, rules)
            if not disk.entry(rule.path).exists
        }
        self._old = {path for path in self._git_names(disk) if disk.entry(path).exists}
        self._old |= {*self._misleading_git(disk)}

    def accept_present(self) -> None:
        """No command has run since the last sweep, so whatever has appeared is the host's."""
        disk = Disk()
        judged = {*self._git_names(disk)}
        for path in [path for path in self._absent if path not in judged]:
            if disk.entry(path).exists:
                del self._absent[path]

    def sweep(self) -> list[Denial]:
        disk, rules, found = Disk(), self._perimeter.rules, {}
        try:
            git_names = [*self._git_names(disk)]
        except CercoError as error:
            return [_denial(self._perimeter.workspace, "protected", False, str(error))]
        for path, rule in self._absent.items():
            ways = [each for each in ancestors(path) if rules.is_writable(each)]
            if link := next((p for p in reversed(ways) if disk.entry(p).kind == "link"), None):
                found[link] = rule
            elif disk.entry(path).exists and path not in git_names:
                found[path] = rule
        for path in git_names:
            is_lifted = (exact := rules.at(path)) and exact.level == "write"
            if path not in self._old and not is_lifted and disk.entry(path).exists:
                found |= dict.fromkeys(_harmful(path, disk), "protected")
        found |= {path: "protected" for path in self._misleading_git(disk) if path not in self._old}
        return [self._remove(path, rule) for path, rule in found.items()]

    def _git_names(self, disk: Disk) -> Iterator[str]:
        """These are judged by content, so that `git init` and `git worktree add` work."""
        for root in self._perimeter.git_roots:
            for folder, is_git in walk_git_folders(root, disk):
                if is_git and self._perimeter.rules.is_writable(folder):
                    yield from (f"{folder}/{name}" for name in GUARDED_NAMES)

    def _misleading_git(self, disk: Disk) -> Iterator[str]:
        """What would send git to a repository that nothing here has checked."""
        workspace = self._perimeter.workspace
        yield from (r for r in self._perimeter.git_roots if disk.entry(r).kind in ("file", "link"))
        if self._perimeter.rules.is_writable(workspace) and looks_bare(workspace, disk):
            yield f"{workspace}/HEAD"

    def _remove(self, path: str, rule: str) -> Denial:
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
            return _denial(
                path, rule, False, f"it could not be undone ({why}); check it before you use it"
            )
        short = self._perimeter.short
        fix = (
            "remove that rule"
            if rule.startswith("files.")
            else f"--write {shell_word(short(path))}"
        )
        return _denial(path, rule, True, f"{fix} (the changed version is kept as {short(kept)})")


def _denial(path: str, rule: str, is_undone: bool, advice: str) -> Denial:
    return Denial("file", "write", path, rule, is_undone, 1, None, advice)


def _harmful(path: str, disk: Disk) -> list[str]:
    if name_of(path) == "hooks" and disk.entry(path).kind == "folder":
        return [f"{path}/{name}" for name in disk.names(path) if not name.endswith(".sample")]
    try:
        with open_folder(parent_of(path)) as folder:
            text = read_small(name_of(path), LARGEST_CONFIG, dir_fd=folder).decode()
        if name_of(path) == "commondir":
            is_harmless = (
                text.strip() == "../.." and name_of(parent_of(parent_of(path))) == "worktrees"
            )
        else:
            settings = gitconfig.parse(text)
            remotes = {each.subsection or "" for each in settings if each.name.endswith(".url")}
            is_harmless = all(
                gitconfig.is_inert(each, remotes, lambda _: False) for each in settings
            )
    except (OSError, ValueError):
        is_harmless = False
    return [] if is_harmless else [path]
