"""Removes, replaces and moves mounted files on a command's behalf, when the supervisor asks.

It acts from the host, where they are no mount points. The kernel drops the mount of a file that
goes. A file that has lost its mount that way is judged like a new one until the sandbox is idle,
since a command may keep a descriptor that no later mount would cover.

With or without mounts, it also refuses a config that does not pass, has a new index marked, and
renames or removes a stand-in as if it were the version that git brought. And it keeps git from
acting on what is true only inside: that a hidden worktree is gone, or that files have no modes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from cerco.core.denials import Denial
from cerco.core.git import gitconfig
from cerco.core.git.checkouts import git_folder_of, pointer_to
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import Descriptor, open_folder, write_all
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import shell_word
from cerco.core.judge.git_history import is_stored
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.inventory import CONFIG_NAMES
from cerco.core.judge.verdict import Version
from cerco.core.linux.git_command import git_command_of
from cerco.core.linux.guard.judged import JudgedFiles
from cerco.core.linux.supervisor import GO_ON, REMOVING, RENAMING, CallHandler
from cerco.core.policy.rules import RuleTable

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.held import Held
    from cerco.core.linux.guard.in_place_writes import HookCopies
    from cerco.core.linux.guard.marks import Marks


RENAME_NOREPLACE = 1
_INDEX_OF_STASH = "index.stash."
# These write the index whenever they succeed in changing the work tree.
_CHECKING_OUT = ("switch", "checkout", "reset", "merge", "rebase", "cherry-pick", "revert", "stash")
_MOST_REMOVALS = 20_000  # that are remembered, for a checkout that has to be taken back
_NO_MODES = gitconfig.Setting("core", None, "filemode", "false")


class Replacer(CallHandler):
    calls = (*REMOVING, *RENAMING)

    def __init__(
        self,
        judged: JudgedFiles,
        rules: RuleTable,
        report: Callable[[Sequence[Denial]], None],
        acting: Callable[[bool], AbstractContextManager[object]],
        save: Callable[[], None],
    ) -> None:
        """`acting` keeps the guard still, and up to date: with True, whatever inotify has said.

        `save` writes its journal.
        """
        self._judged, self._report, self._acting, self._save = judged, report, acting, save
        self.rules = rules
        self.shown: dict[str, str] = {}  # by each path that is covered, the held version's file
        self.undone: set[str] = set()  # the fixed paths put back since their index was written
        self._has_stand_ins = False  # that commands see
        self._refused_git: int | None = None  # the process of a checkout that cannot finish
        self._removals: deque[tuple[int, str]] = deque(maxlen=_MOST_REMOVALS)
        self._copies: HookCopies | None = None
        self._covered: set[str] = set()
        self._pinned: set[str] = set()
        self._names = {*CONFIG_NAMES, "index"}

    def follow_mounts(self) -> None:
        """Call after each change to the mounts."""
        baseline = self._judged.baseline
        mounted = {path for path, each in baseline.expected.items() if each.kind == "mounted"}
        for path in mounted.union(self.shown) - self._covered:
            self._pinned.update(filter(baseline.is_writable, ancestors(path)))
            self._names.update(map(name_of, (path, *ancestors(path))))
        self._covered = mounted.union(self.shown)
        known = self._judged.known
        self._names.update(name_of(path) for path in known if parent_of(path) in mounted)

    def update_marks(self) -> None:
        if marks := self._judged.marks:
            marks.update(self.shown)
            self._follow_stand_ins(marks)

    def _follow_stand_ins(self, marks: Marks) -> None:
        for path in marks.brought:
            self._names.update(map(name_of, (path, *ancestors(path))))
        self._has_stand_ins = bool(marks.conflicts or marks.brought.keys() - self.shown)

    def uncover_what_is_not_held(self) -> bool:
        """The person has dropped or undone these versions. Returns whether there were any."""
        holder = self._judged.holder
        kept = {held.path: held.kept for held in holder.changes.all()}
        gone = [path for path, version in self.shown.items() if kept.get(path) != version]
        for path in gone:
            del self.shown[path]
            self._release(path)
            if (stand_in := DiskTree().version(path)) and stand_in.kind != "other":
                holder.give_own_inode(path, stand_in)  # which is rid of the mount
        return bool(gone)

    def take_resolutions(self) -> None:
        """Commands edit a held conflict in its copy. Once git has stored the result, it is a
        version like any other that git brings, and is put in its place to be judged."""
        from cerco.core.held import fingerprint_of, install
        from cerco.core.linux.guard.holding import has_conflict

        for held in self._conflicts():
            version, items = DiskTree().version(held.kept), self._judged.item_at(held.path)
            if not items or version is None or version.kind != "file":
                continue
            if not has_conflict(version) and is_stored(items[0].data, version):
                self._release(held.path)
                install(held.path, version)
            elif fingerprint_of(version) != held.mark:
                self._judged.holder.changes.add(held._replace(mark=fingerprint_of(version)))

    def _conflicts(self) -> list[Held]:
        if not self.shown:
            return []
        from cerco.core.linux.guard.holding import is_conflict

        all_held = self._judged.holder.changes.all()
        return [held for held in all_held if held.path in self.shown and is_conflict(held)]

    def may_concern(self, folder: str, name: str) -> bool:
        if "worktrees/" in folder or name == "index.lock":
            return True
        if (self._has_stand_ins and name.endswith(".lock")) or name.startswith(_INDEX_OF_STASH):
            return True
        return name in self._names or name.endswith(".sample")  # they lie among the hooks

    def remove(self, path: str, pid: int, *, is_folder: bool) -> bool | None:
        path = _real(path)
        if pid == self._refused_git and name_of(path) == "index.lock":
            with contextlib.suppress(OSError), self._acting(True):
                self._take_back(parent_of(path), pid)
        if "/worktrees/" in path:
            self._refuse_pruning(path, pid)
        marks = self._judged.marks
        if marks and pid == marks.stand_ins.patcher and name_of(path) == "index.lock":
            marks.stand_ins.patcher = None  # its patch has failed, so the stand-ins come back
            with self._acting(True):
                marks.update_locked(parent_of(path), self.shown)
        is_brought = marks is not None and path in marks.brought
        if not self._is_in_the_way(path) and not is_brought:
            return None
        with self._acting(False):
            if not self._may_go(path) or (look_at(path).kind == "folder") != is_folder:
                return None
            with _writable_folder(parent_of(path)) as folder:
                if is_folder:
                    os.rmdir(name_of(path), dir_fd=folder)
                    self._release(path)
                else:
                    self._release(path)
                    os.unlink(name_of(path), dir_fd=folder)
            self._pinned.discard(path)
            if marks and is_brought:  # or git would go on taking the file for unchanged
                self._judged.holder.changes.drop(path)
                marks.clear(path)
                self.update_marks()
            return True

    def rename(self, source: str, target: str, flags: int, pid: int) -> bool | None:
        if flags & ~RENAME_NOREPLACE:
            return None
        source, target = _real(source), _real(target)
        if source == f"{target}.lock" and self._has_stand_ins:
            # `git commit -a` moves the branch before it puts its index in place.
            with self._acting(False):
                self._refuse_staged_conflict()
                marks = self._judged.marks
                if marks and (path := marks.committed_stand_in(pid, self.shown)):
                    self._refuse_for_stand_in(path, "write", pid)
        if source == f"{target}.lock" and name_of(target) == "index":
            # Git has written the work tree by now, and no other git has seen this index.
            with self._acting(True):
                self._refuse_partial(parent_of(target), pid)
                self._mark_next(parent_of(target), pid)
        elif name_of(source).startswith(_INDEX_OF_STASH):
            with self._acting(False):
                self._refuse_partial_stash(parent_of(source), name_of(source), pid)
                if marks := self._judged.marks:
                    marks.mend_stash(parent_of(source), name_of(source), self.shown)
        elif name_of(source) in self._names and (marks := self._judged.marks):
            with self._acting(False):
                if paths := marks.moved_with(source):
                    if flags and look_at(target).exists:
                        return None
                    if not self._move_as_brought(source, target, paths, marks):
                        self._refuse_for_stand_in(paths[0], "rename", pid)
                    return True
                self._judged.will_move(source, target)
        is_blocked = self._is_in_the_way(source) or self._is_in_the_way(target)
        is_blocked = is_blocked or self._pin_above(source) != self._pin_above(target)
        if not is_blocked and name_of(target) not in CONFIG_NAMES:
            return None
        with self._acting(False):
            if not self._may_go(source) or (flags and look_at(target).exists):
                return None
            if self._judged.item_at(target) and self._may_change(target):
                if self._is_misled_about_modes(source, target, pid):
                    with _writable_folder(parent_of(source)) as folder:
                        os.unlink(name_of(source), dir_fd=folder)
                    return True
                return self._replace(source, target, is_blocked)
            if not is_blocked or not self._may_go(target) or self._is_frozen(parent_of(target)):
                return None
            return self._move(source, target)

    def open_to_write(self, path: str, flags: int) -> int | None:
        if not self._covered or not self._is_frozen(path := _real(path)):
            return None
        from cerco.core.linux.guard import in_place_writes

        with self._acting(False):
            items, version = self._judged.item_at(path), DiskTree().version(path)
            if not (items and version and version.kind == "file" and self._may_change(path)):
                return None
            if os.lstat(path).st_uid != os.geteuid() or not version.mode & stat.S_IWUSR:
                return None
            is_free = path in self._covered and self._may_go(path)
            is_free = is_free and in_place_writes.may_lose_its_mount(path)
            if path in self.shown:
                if any(held.path == path for held in self._conflicts()):
                    return None  # its mount is writable
                # Only a command's own version may go, and only for one that is written whole.
                marks = self._judged.marks
                is_whole = flags & os.O_TRUNC or flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY
                if not (is_free and is_whole) or (marks and path in marks.brought):
                    self._report([self._judged.holder.refuse_edit(items[0])])
                    raise OSError(errno.EROFS, "a version of it is held")
            if is_free:
                with _writable_folder(parent_of(path)):
                    self._release(path)
                    self._judged.holder.give_own_inode(path, version)
                return GO_ON
            self.judge_copies(is_final=False)
            self._copies = self._copies or in_place_writes.HookCopies(self._judged)
            return self._copies.open(items[0], version, flags)

    def has_mode(self, path: str, mode: int) -> bool:
        if not self._covered or not self._is_frozen(path := _real(path)):
            return False
        is_judged = path in self._judged.known and self._may_change(path)
        return is_judged and os.lstat(path).st_mode == stat.S_IFREG | mode

    @property
    def has_copies(self) -> bool:
        return bool(self._copies and self._copies.open_copies)

    def judge_copies(self, *, is_final: bool) -> None:
        """Of the hooks that commands have written in place."""
        passed, denials = self._copies.judge(is_final=is_final) if self._copies else ([], [])
        self._report(denials)
        for path, version in passed:
            self._judged.will_replace(path, version)
            _overwrite(path, version)

    def _refuse_pruning(self, path: str, pid: int) -> None:
        """Of a worktree that the host still has. It is hidden, or git could not delete it."""
        if git_command_of(pid)[:2] not in (["worktree", "prune"], ["worktree", "remove"]):
            return
        for folder in ancestors(path):
            if name_of(parent_of(folder)) == "worktrees" and (found := pointer_to(folder, Disk())):
                top = parent_of(found)
                reason = "that worktree is still there, outside the sandbox's reach"
                rule, fix = self.rules.governing(top).name, f"--write {shell_word(top)}"
                self._report([Denial("file", "delete", top, rule, True, 1, "git", fix, reason)])
                raise PermissionError(errno.EPERM, reason)

    def _is_misled_about_modes(self, source: str, target: str, pid: int) -> bool:
        """`git init` tries chmod on the config. Where that is protected it would switch off
        `core.filemode`, for the host too."""
        if name_of(target) != "config" or git_command_of(pid)[0] != "init":
            return False
        before, after = (
            gitconfig.parse_leniently(DiskTree().read(p) or b"") for p in (target, source)
        )
        return _NO_MODES in after and _NO_MODES._replace(value="true") in before

    def _move_as_brought(self, source: str, target: str, paths: list[str], marks: Marks) -> bool:
        """Rename stand-ins, and give each the version that git brought. Under its new name that is
        a file like any that a command writes, and is judged only if the host would run it."""
        from cerco.core.held import install, version_of

        judged = self._judged
        versions = {h.path: version_of(h) for h in judged.holder.changes.all() if h.path in paths}
        is_free = (
            self._may_go(target) and not self._is_frozen(target) and not judged.item_at(target)
        )
        if not (is_free and self._may_go(source) and all(versions.values())):
            return False
        if not self._move(source, target):
            return False
        for path, version in versions.items():
            assert version is not None
            install(moved := target + path[len(source) :], version)
            judged.will_replace(path, None)
            judged.holder.changes.drop(path)
            marks.clear(path, moved)
        self.update_marks()
        return True

    def _mark_next(self, git_folder: str, pid: int) -> None:
        if marks := self._judged.marks:
            if path := marks.dropped_by(pid, git_folder, self.shown):
                self._refuse_for_stand_in(path, "write", pid)
            marks.update_next(git_folder, self.shown, pid)
            self._follow_stand_ins(marks)

    def _refuse_staged_conflict(self) -> None:
        if (marks := self._judged.marks) and (path := marks.staged_conflict()):
            reason = "its conflict is held, and the markers on the disk are no resolution"
            fix = "take one side with `git checkout --ours` or `--theirs`, or resolve it outside"
            self._report([Denial("file", "write", path, "protected", True, 1, "git", fix, reason)])
            raise PermissionError(errno.EPERM, reason)

    def _refuse_for_stand_in(self, path: str, operation: str, pid: int) -> None:
        from cerco.core.linux.notices import program_of

        reason = "the version that git brought is held, and this would take its stand-in for it"
        fix = self._judged.holder.advice_for_stand_in(path)
        program = program_of(pid)
        self._report([Denial("file", operation, path, "protected", True, 1, program, fix, reason)])
        raise PermissionError(errno.EPERM, reason)

    def _refuse_partial(self, git_folder: str, pid: int) -> None:
        if not (top := self._partly_fixed_top(git_folder)):
            return
        from cerco.core.linux.guard import partial_checkout

        undone, self.undone = self.undone, set()
        before, new = (
            partial_checkout.snapshot_of(git_folder),
            partial_checkout.read_index(git_folder, "index.lock"),
        )
        for path in partial_checkout.unwritten_files(
            top, git_folder, before, new, self._may_change, undone
        ):
            self.note_refused(pid)  # git now removes its lock
            self._refuse_for_fixed(path, top)

    def note_removal(self, pid: int, named: str) -> None:
        self._removals.append((pid, named))

    def note_refused(self, pid: int) -> None:
        if git_command_of(pid)[0] in _CHECKING_OUT:
            self._refused_git = pid

    def _take_back(self, git_folder: str, pid: int) -> None:
        """Call as a git that was refused a write gives up its lock on the index."""
        from cerco.core.linux.guard.checkout_rollback import files_to_roll_back

        self._refused_git = None
        if top := self._partly_fixed_top(git_folder):
            removed = {f"{top}/{named}" for caller, named in self._removals if caller == pid}
            touched = self._judged.sites.finder.touched
            for path, version in files_to_roll_back(top, git_folder, touched, removed):
                if self.can_write(path):
                    _put_back(path, version)

    def _refuse_partial_stash(self, git_folder: str, index: str, pid: int) -> None:
        if top := self._partly_fixed_top(git_folder):
            from cerco.core.linux.guard import partial_checkout

            for path in partial_checkout.to_be_stashed(top, git_folder, index, pid):
                if not self._may_change(path):
                    self._refuse_for_fixed(path, top)

    def _partly_fixed_top(self, git_folder: str) -> str | None:
        """Its work tree, if commands cannot change all of that."""
        disk, judged = Disk(), set(self._judged.baseline.judged)
        for top in self._judged.judged_scope.tops:
            inner = (rule for rule in self.rules if is_within(rule.path, top))
            if self._may_change(top) and all(r.level == "write" or r.path in judged for r in inner):
                continue
            if git_folder_of(top, disk) == git_folder:
                return top
        return None

    def _refuse_for_fixed(self, path: str, top: str) -> None:
        rule = self.rules.governing(path).name
        fix = f"run Cerco in {top}" if rule == "repository" else f"--write {path}"
        reason = "git must change it to finish"
        self._report([Denial("file", "write", path, rule, True, 1, "git", fix, reason)])
        raise PermissionError(errno.EPERM, reason)

    def _replace(self, source: str, target: str, is_blocked: bool) -> bool | None:
        if (version := DiskTree().version(source)) is None:
            return None
        conflict = next((held for held in self._conflicts() if held.path == target), None)
        if conflict and version.kind == "file":
            with _writable_folder(parent_of(source)) as folder:
                _overwrite(conflict.kept, version)
                os.unlink(name_of(source), dir_fd=folder)
            return True
        if self._judged.keeps_inside(self._judged.item_at(target)[0], version):
            with _writable_folder(parent_of(source)) as folder:
                os.unlink(name_of(source), dir_fd=folder)
            return True
        is_gits_to_finish = self._judged.item_at(target)[0].role in ("index", "todo")
        if is_gits_to_finish:
            return self._move(source, target) if is_blocked else None
        verdict, denials = self._judged.offer(target, version)
        if verdict.reason:
            self._report(denials)
            raise PermissionError(errno.EPERM, verdict.reason)
        if not is_blocked:
            return None  # it is judged again once it is there
        is_in_place = version.kind == "file" and target not in self.shown
        if not is_in_place or not self._is_frozen(target) or self._is_frozen(source):
            was_shown = target in self.shown
            is_moved = self._move(source, target) if self._may_go(target) else None
            if was_shown:  # or git would go on taking the file for unchanged
                self.update_marks()
            return is_moved
        with _writable_folder(parent_of(source)) as folder:
            self._judged.will_replace(target, version)
            _overwrite(target, version)
            os.unlink(name_of(source), dir_fd=folder)
        return True

    def _move(self, source: str, target: str) -> bool | None:
        rules = self.rules
        if _root_of(source, rules) != _root_of(target, rules):
            return None  # two grants are two mounts for a reason
        with _writable_folder(parent_of(source)) as old, _writable_folder(parent_of(target)) as new:
            tree = DiskTree()
            carried = {
                target + path[len(source) :]: tree.version(path)
                for path in self._covered
                if is_within(path, source) and path not in self.shown
            }
            os.rename(name_of(source), name_of(target), src_dir_fd=old, dst_dir_fd=new)
            self._release(source)
            self._release(target)
        # The mounts have moved along. A new inode is rid of its mount.
        for path, version in carried.items():
            if version and version.kind == "file":
                self._judged.holder.give_own_inode(path, version)
        moved = {pin for pin in self._pinned if is_within(pin, source)}
        self._pinned = self._pinned - moved | {target + pin[len(source) :] for pin in moved}
        self._names.add(name_of(target))
        return True

    def _release(self, top: str) -> None:
        judged = self._judged
        for path in [path for path in self._covered if is_within(path, top)]:
            judged.baseline.expected.pop(path, None)
            judged.released.add(path)
            self._covered.discard(path)
            if path in self.shown:  # git has moved on from that version
                del self.shown[path]
                judged.holder.changes.drop(path)
            judged.will_replace(path, None)
        self._save()

    def _is_in_the_way(self, path: str) -> bool:
        return path in self._pinned or self._is_frozen(path)

    def _is_frozen(self, path: str) -> bool:
        return not self._covered.isdisjoint((path, *ancestors(path)))

    def _pin_above(self, path: str) -> str | None:
        return next((each for each in ancestors(path) if each in self._pinned), None)

    def _may_change(self, path: str) -> bool:
        """Whether only the judge stands between the sandbox and this path."""
        rule = self.rules.governing(path)
        return rule.level == "write" or rule.path in self._judged.baseline.judged

    def can_write(self, path: str) -> bool:
        """Whether a command can change it for good, with no help from the supervisor."""
        return self._may_change(path) and not self._is_frozen(path)

    def _may_go(self, path: str) -> bool:
        judged, exact = self._judged, self.rules.at(path)
        if not self._may_change(path) or (exact and exact.level == "write"):
            return False
        own_hooks = (f"{parent_of(each)}/hooks" for each in judged.anchored)
        if path in self._covered and path in own_hooks:
            return False
        inner = (rule.path for rule in self.rules if is_within(rule.path, path))
        return all(each in judged.baseline.judged for each in inner) and not any(
            is_within(each, path) for each in judged.anchored
        )


def _real(path: str) -> str:
    """With the links of its folder followed, but not the last name."""
    folder, name = parent_of(path), name_of(path)
    return f"{Disk().resolve(folder + '/').path}/{name}" if name not in (".", "..") else "/"


def _root_of(path: str, rules: RuleTable) -> str:
    found = (rules.at(each) for each in ancestors(path))
    return next((rule.path for rule in found if rule and rule.level == "write"), "")


def _writable_folder(path: str) -> Descriptor:
    """Root has no privileges inside, and must lend it none."""
    folder = open_folder(path)
    status = os.fstat(folder.fd)
    groups = (os.getegid(), *os.getgroups())
    shift = 6 if status.st_uid == os.geteuid() else 3 if status.st_gid in groups else 0
    is_others_sticky = shift != 6 and status.st_mode & stat.S_ISVTX
    if os.geteuid() == 0 and (status.st_mode >> shift & 3 != 3 or is_others_sticky):
        os.close(folder.fd)
        raise PermissionError(errno.EACCES, "Permission denied")
    return folder


def _put_back(path: str, version: Version | None) -> None:
    """None removes the file. What cannot be put back, `git status` shows as changed."""
    from cerco.core.held import install

    with contextlib.suppress(OSError):
        nearest = next(filter(os.path.lexists, ancestors(path)))
        with _writable_folder(nearest) as folder:
            if version:
                install(path, version)
            elif nearest == parent_of(path):
                os.unlink(name_of(path), dir_fd=folder)


def _overwrite(path: str, version: Version) -> None:
    """In place, or the mount would fall off. Blank lines cover the old text until it is cut."""
    with (
        open_folder(parent_of(path)) as folder,
        Descriptor(os.open(name_of(path), os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder)) as fd,
    ):
        size = os.fstat(fd).st_size
        if len(version.content) > size:  # a full disk must not leave half of it
            os.lseek(fd, size, os.SEEK_SET)
            write_all(fd, b"\n" * (len(version.content) - size))
        os.lseek(fd, 0, os.SEEK_SET)
        write_all(fd, version.content.ljust(size, b"\n"))
        os.ftruncate(fd, len(version.content))
        if stat.S_IMODE(os.fstat(fd).st_mode) != version.mode:
            os.fchmod(fd, version.mode & 0o777)
