"""Decides whether a file access is a denial: the policy refuses it, and the host would not."""

import os
import stat
import sys
from collections.abc import Callable, Collection

from cerco.core.denials import NAMING, Denial
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import Descriptor, open_regular
from cerco.core.host.paths import ancestors, is_within, parent_of
from cerco.core.host.text import shell_word
from cerco.core.linux.git_command import git_command_of
from cerco.core.policy.decide import Access, Operation, decide
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_READING = ("read", "stat", "exec")
_O_TMPFILE = 0o20000000
_OWN_STREAMS = ("/proc/", "/dev/std", "/dev/fd/")


class FileJudge:
    """Each method takes one kind of access, and returns its denial if it is one."""

    def __init__(
        self,
        policy: Perimeter,
        enforced: Perimeter,
        *,
        has_mounts: bool,
        own_folders: Collection[str],
        is_writable: Callable[[str], bool],
    ) -> None:
        """`enforced` is wider than `policy` in permissive mode. `is_writable` says what the kernel
        allows, which the guard may still undo."""
        # A glob holds only for what it matched at the start, and those matches are rules.
        self._policy, self._enforced = policy._replace(globs=()), enforced
        self._governing = policy.rules.governing
        self._has_mounts, self._own, self._is_writable = has_mounts, own_folders, is_writable
        shown = [rule for rule in policy.rules if rule.level != "deny"]
        links = [*policy.shown_links, *(link for rule in shown for link in rule.links)]
        paths = (*links, *(rule.path for rule in shown))
        self._on_the_way = {*links, *(folder for path in paths for folder in ancestors(path))}

    def is_hidden(self, path: str) -> bool:
        """Whether the policy hides the path. With mounts, it does not look at the host's files."""
        rule = self._governing(path)
        if rule.is_readable or rule.name == "system":
            return False
        return self._has_mounts or not self._is_writable(os.path.realpath(path))

    def opened(self, pid: int, path: str, flags: int) -> Denial | None:
        follows = not flags & os.O_NOFOLLOW
        if flags & os.O_PATH:
            return self.existing(pid, "stat", path, follows=follows) if self._has_mounts else None
        if flags & _O_TMPFILE:
            return self.named(pid, "create", f"{path}/a temporary file")
        if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.exists(path)):
            is_dangling = follows and not flags & os.O_EXCL and os.path.islink(path)
            return self.named(pid, "create", Disk().resolve(path).path if is_dangling else path)
        is_writing = flags & (os.O_ACCMODE | os.O_TRUNC)
        return self.existing(pid, "write" if is_writing else "read", path, follows=follows)

    def executed(self, pid: int, path: str) -> Denial | None:
        """The kernel opens a script's interpreter itself, with no call to watch."""
        if denial := self.existing(pid, "exec", path):
            return denial
        with open_regular(path) as fd:
            first = os.read(fd, 256).partition(b"\n")[0]
        words = first[2:].partition(b"\0")[0].split() if first.startswith(b"#!") else []
        is_script = words and words[0].startswith(b"/") and os.access(path, os.X_OK)
        return self.existing(pid, "exec", os.fsdecode(words[0])) if is_script else None

    def existing(
        self, pid: int, operation: str, path: str, *, follows: bool = True
    ) -> Denial | None:
        """Raises OSError if the host has no such file."""
        if path.startswith(_OWN_STREAMS):
            return None
        if not self._has_mounts:
            meant = self._policy.in_real_home(path)
            path = path if meant == path or os.path.lexists(path) else meant
        fd = os.open(path, os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW)
        try:
            real = os.readlink(f"/proc/self/fd/{fd}")
            if not real.startswith("/") or real.startswith("/proc/"):
                return None  # a link such as /etc/mtab, which leads elsewhere for the command
            rule = self._governing(real)
            if rule.level == "write" or (rule.level == "read" and operation in _READING):
                return self._hidden_link(pid, path) if self._has_mounts and real != path else None
            status = os.fstat(fd)
        finally:
            os.close(fd)
        if operation == "stat":
            # Only a folder is masked, so a hidden file still shows itself to `stat`.
            is_shown = real in self._on_the_way or (rule.path == real and rule.level == "deny")
            return None if is_shown else self._denial(pid, operation, real, rule)
        if not _host_allows(operation, real, status):
            return None
        is_on_config = operation == "attributes" and real.endswith("/config")
        if is_on_config and git_command_of(pid)[0] == "init":
            return None  # it only tries whether files have modes
        return self._denial(pid, "write" if operation == "attributes" else operation, real, rule)

    def named(
        self, pid: int, operation: str, path: str, *, must_exist: bool | None = None
    ) -> Denial | None:
        """For making or removing a name. Raises OSError if the host has no such folder."""
        folder, _, name = path.rstrip("/").rpartition("/")
        if name in ("", ".", "..") or path.startswith(_OWN_STREAMS):
            return None
        with Descriptor(os.open(folder or "/", os.O_PATH | os.O_DIRECTORY)) as fd:
            real = f"{os.readlink(f'/proc/self/fd/{fd}').rstrip('/')}/{name}"
        rule = self._governing(real)
        if rule.path == real and rule.level == "write":
            rule = self._policy.rules.above(real)  # a granted file's name is still its folder's
        if rule.level == "write":
            return None
        exists = look_at(real).exists
        if operation == "create" and exists:
            # It fails anyway, unless only the sandbox lacks it.
            return self.existing(pid, "stat", real, follows=False) if self._has_mounts else None
        if (operation == "delete" or must_exist) and not exists:
            return None
        return self._denial(pid, operation, real, rule) if _host_allows_naming(real) else None

    def removed(self, pid: int, path: str, *, as_folder: bool) -> Denial | None:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
        denial = self.named(pid, "delete", path) if is_folder == as_folder else None
        return None if denial and is_folder and os.listdir(path) else denial

    def refused_write(self, pid: int, path: str) -> Denial | None:
        """For a write to a file, or in a folder, that the host has."""
        rule = self._governing(path)
        return self._denial(pid, "write", path, rule) if os.access(path, os.W_OK) else None

    def _hidden_link(self, pid: int, path: str) -> Denial | None:
        """A link in a hidden folder is not there, even if what it leads to is granted."""
        if self._governing(os.path.normpath(path)).is_readable:
            return None
        for link in Disk().resolve(path).links:
            rule = self._governing(link)
            if rule.level == "deny" and link not in self._on_the_way:
                return self._denial(pid, "stat", link, rule)
        return None

    def _denial(self, pid: int, operation: str, path: str, rule: Rule) -> Denial | None:
        if any(is_within(path, folder) for folder in self._own):
            return None
        if self._has_its_own(pid, operation, path, rule):
            return None
        enforced = self._enforced.rules.governing(path)
        if operation in _READING:
            is_open = enforced.is_readable or (not self._has_mounts and self._is_writable(path))
        else:
            is_folders = operation in NAMING and not self._has_mounts
            is_open = self._is_writable(parent_of(path) if is_folders else path)
            if is_open and enforced.level != "write":
                return None  # the guard undoes it, and says so itself
        name, reason, fix = self._explain(operation, path, rule)
        is_permitted = enforced.level == "write" and rule.level != "write"  # by permissive mode
        if is_permitted and not is_open and not self._has_mounts:
            reason += "; landlock allows no new name beside or above a hidden folder, in any mode"
        return Denial("file", operation, path, name, not is_open, 1, None, fix, reason)

    def _has_its_own(self, pid: int, operation: str, path: str, rule: Rule) -> bool:
        # A deny in a private folder is about the host's file. The sandbox may have its own.
        while self._has_mounts and rule.level == "deny" and rule.name not in ("default", "strict"):
            if rule.path == "/":
                return False
            rule = self._policy.rules.above(rule.path)
        if rule.level != "private":
            return self._has_mounts and rule.name == "store" and operation not in _READING
        if self._has_mounts:
            seen = f"/proc/{pid}/root{parent_of(path) if operation in NAMING else path}"
            if not os.path.lexists(seen):
                return rule.name == "cache"
            if operation == "write" and stat.S_ISCHR(os.stat(seen).st_mode):
                return True  # a read-only mount does not stop that
            # A hidden folder that leads to a shown one is there, but takes no writes.
            return operation in _READING or not os.statvfs(seen).f_flag & os.ST_RDONLY
        wanted = Access("read" if operation in _READING else "write", path)
        return rule.name == "system" and decide(self._policy, wanted).allowed and "ptmx" not in path

    def _explain(self, operation: str, path: str, rule: Rule) -> tuple[str, str, str | None]:
        """Returns the rule's name, the reason and the fix."""
        policy, folder = self._policy, parent_of(path)
        # A name belongs to its folder, so that is what a grant must cover.
        is_folders = (operation in NAMING and rule.path != path) or policy.rules.is_writable(path)
        wanted: Operation = "read" if operation in _READING else "write"
        decision = decide(policy, Access(wanted, folder if is_folders else path, on_host=True))
        if decision.allowed:
            shared = policy.short("/dev/pts" if rule.name == "system" else rule.path)
            fix = f"--write {shell_word(shared)}"
            return rule.name, "the landlock backend has no private one", fix
        if is_folders and decision.suggestion and is_within(policy.home, folder):
            return decision.rule, decision.reason, "do it on the host, as no narrow grant covers it"
        return decision.rule, decision.reason, decision.suggestion


def _host_allows(operation: str, path: str, status: os.stat_result) -> bool:
    mode = status.st_mode
    if operation == "attributes":
        return os.geteuid() in (0, status.st_uid)
    if stat.S_ISLNK(mode) or stat.S_ISSOCK(mode) or (operation == "write" and stat.S_ISDIR(mode)):
        return False
    if operation == "exec":
        return stat.S_ISREG(mode) and os.access(path, os.X_OK)
    return os.access(path, os.R_OK if operation == "read" else os.W_OK)


def _host_allows_naming(path: str) -> bool:
    folder = parent_of(path)
    if not os.access(folder, os.W_OK | os.X_OK):
        return False
    above = os.stat(folder)
    if not above.st_mode & stat.S_ISVTX or not os.path.lexists(path):
        return True
    return os.geteuid() in (0, above.st_uid, os.lstat(path).st_uid)
