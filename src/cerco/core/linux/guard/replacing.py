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
from cerco.core.host.light_typing import TYPE_CHECKING, Protocol
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import shell_word
from cerco.core.judge.git_history import is_stored
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.inventory import CONFIG_NAMES, Item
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


class Acting(Protocol):
    """Keeps the guard still and up to date during a block. See `Guard._acting`."""

    def __call__(self, *, must_poll: bool = False) -> AbstractContextManager[object]: ...


class Replacer(CallHandler):
    calls = (*REMOVING, *RENAMING)

    def __init__(
        self,
        judged: JudgedFiles,
        rules: RuleTable,
        report: Callable[[Sequence[Denial]], None],
        acting: Acting,
        write_journal: Callable[[], None],
    ) -> None:
        self._judged, self.rules = judged, rules
        self._report, self._acting, self._write_journal = report, acting, write_journal
        self.shown: dict[str, str] = {}  # for each path, the held version that is mounted on it
        self.undone: set[str] = set()  # the fixed paths put back since their index was written
        self._mounted: set[str] = set()  # the protected paths, and the shown ones
        self._pinned: set[str] = set()  # the folders above those, which are mount points too
        self._names = {*CONFIG_NAMES, "index"}  # a call with none of these is seldom of interest
        self._has_stand_ins = False  # whether commands see any
        self._refused_git: int | None = None  # the process of a checkout that cannot finish
        self._removals: deque[tuple[int, str]] = deque(maxlen=_MOST_REMOVALS)
        self._copies: HookCopies | None = None

    # What the guard asks.

    def follow_mounts(self) -> None:
        """Call after each change to the mounts."""
        baseline = self._judged.baseline
        mounted = {path for path, each in baseline.expected.items() if each.kind == "mounted"}
        for path in mounted.union(self.shown) - self._mounted:
            self._pinned.update(filter(baseline.is_writable, ancestors(path)))
            self._names.update(map(name_of, (path, *ancestors(path))))
        self._mounted = mounted.union(self.shown)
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
        """Stop showing what the person has dropped or undone. Returns whether there was any."""
        kept = {held.path: held.kept for held in self._judged.holder.changes.all()}
        gone = [path for path, version in self.shown.items() if kept.get(path) != version]
        self._uncover(gone)
        return bool(gone)

    def _uncover(self, paths: list[str]) -> None:
        """Let commands see the stand-ins at these paths, in place of the held versions."""
        for path in paths:
            del self.shown[path]
            self._release(path)
            if (stand_in := DiskTree().version(path)) and stand_in.kind != "other":
                self._judged.holder.give_own_inode(path, stand_in)  # which is rid of the mount

    def take_resolutions(self) -> None:
        """Commands edit a held conflict in its copy. Once git has stored the result, it is a
        version like any other that git brings, and is put in its place to be judged."""
        from cerco.core.held import fingerprint_of, install
        from cerco.core.linux.guard.holding import has_conflict

        for held in self._conflicts():
            version, items = DiskTree().version(held.kept), self._judged.items_at(held.path)
            if not items or version is None or version.kind != "file":
                continue
            if not has_conflict(version) and is_stored(items[0].data, version):
                self._release(held.path)
                install(held.path, version)
            elif fingerprint_of(version) != held.mark:
                self._judged.holder.changes.add(held._replace(mark=fingerprint_of(version)))

    @property
    def has_copies(self) -> bool:
        return bool(self._copies and self._copies.open_copies)

    def judge_copies(self, *, is_final: bool) -> None:
        """Judge the hooks that commands have written in place, and install those that pass."""
        if self._copies is None:
            return
        passed, denials = self._copies.judge(is_final=is_final)
        self._report(denials)
        for path, version in passed:
            self._judged.will_replace(path, version)
            _overwrite(path, version)

    def _conflicts(self) -> list[Held]:
        if not self.shown:
            return []
        from cerco.core.linux.guard.holding import is_conflict

        all_held = self._judged.holder.changes.all()
        return [held for held in all_held if held.path in self.shown and is_conflict(held)]

    def _conflict_at(self, path: str) -> Held | None:
        return next((held for held in self._conflicts() if held.path == path), None)

    # The supervisor's calls. `CallHandler` says what their results mean.

    def may_concern(self, folder: str, name: str) -> bool:
        if "worktrees/" in folder or name == "index.lock":
            return True
        if (self._has_stand_ins and name.endswith(".lock")) or name.startswith(_INDEX_OF_STASH):
            return True
        return name in self._names or name.endswith(".sample")  # they lie among the hooks

    def remove(self, path: str, pid: int, *, is_folder: bool) -> bool | None:
        path = _with_real_folder(path)
        is_index_lock = name_of(path) == "index.lock"
        if is_index_lock and pid == self._refused_git:
            with contextlib.suppress(OSError), self._acting(must_poll=True):
                self._roll_back(parent_of(path), pid)
        if "/worktrees/" in path:
            self._refuse_pruning(path, pid)
        marks = self._judged.marks
        if is_index_lock and marks and pid == marks.stand_ins.patcher:
            marks.stand_ins.patcher = None  # its patch has failed, so the stand-ins come back
            with self._acting(must_poll=True):
                marks.update_locked(parent_of(path), self.shown)
        is_brought = marks is not None and path in marks.brought
        if not self._is_in_the_way(path) and not is_brought:
            return None
        with self._acting():
            if not self._may_remove(path) or (look_at(path).kind == "folder") != is_folder:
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
        source, target = _with_real_folder(source), _with_real_folder(target)
        is_lock = source == f"{target}.lock"
        if is_lock and self._has_stand_ins:
            # `git commit -a` moves the branch before it puts its index in place.
            with self._acting():
                self._refuse_commit_of_stand_in(pid)
        if is_lock and name_of(target) == "index":
            # Git has written the work tree by now, and no other git has seen this index.
            with self._acting(must_poll=True):
                self._refuse_partial_checkout(parent_of(target), pid)
                self._mark_next_index(parent_of(target), pid)
        elif name_of(source).startswith(_INDEX_OF_STASH):
            with self._acting():
                self._refuse_partial_stash(parent_of(source), name_of(source), pid)
                if marks := self._judged.marks:
                    marks.mend_stash(parent_of(source), name_of(source), self.shown)
        elif name_of(source) in self._names and (marks := self._judged.marks):
            with self._acting():
                if stand_ins := marks.moved_with(source):
                    if flags and look_at(target).exists:
                        return None
                    if not self._move_as_brought(source, target, stand_ins, marks):
                        raise self._refusal_for_stand_in(stand_ins[0], "rename", pid)
                    return True
                self._judged.will_move(source, target)
        return self._rename_past_mounts(source, target, flags, pid)

    def _rename_past_mounts(self, source: str, target: str, flags: int, pid: int) -> bool | None:
        """Perform a rename that a mount would block. A new config is judged here in any case."""
        is_blocked = (
            self._is_in_the_way(source)
            or self._is_in_the_way(target)
            or self._pin_above(source) != self._pin_above(target)
        )
        if not is_blocked and name_of(target) not in CONFIG_NAMES:
            return None
        with self._acting():
            if not self._may_remove(source) or (flags and look_at(target).exists):
                return None
            items = self._judged.items_at(target)
            if items and self._may_change(target):
                if _is_misled_about_modes(source, target, pid):
                    _unlink(source)
                    return True
                return self._replace(source, items[0], is_blocked)
            if not is_blocked or not self._may_remove(target):
                return None
            return None if self._is_under_mount(parent_of(target)) else self._move(source, target)

    def open_to_write(self, path: str, flags: int) -> int | None:
        if not self._mounted:
            return None
        path = _with_real_folder(path)
        if not self._is_under_mount(path):
            return None
        from cerco.core.linux.guard import in_place_writes

        with self._acting():
            items, version = self._judged.items_at(path), DiskTree().version(path)
            if not (items and version and version.kind == "file" and self._may_change(path)):
                return None
            if os.lstat(path).st_uid != os.geteuid() or not version.mode & stat.S_IWUSR:
                return None
            may_unmount = (
                path in self._mounted
                and self._may_remove(path)
                and in_place_writes.may_lose_its_mount(path)
            )
            if path in self.shown:
                if self._conflict_at(path):
                    return None  # its mount is writable
                # Only a command's own version may go, and only for one that is written whole.
                marks = self._judged.marks
                is_whole = flags & os.O_TRUNC or flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY
                if not (may_unmount and is_whole) or (marks and path in marks.brought):
                    self._report([self._judged.holder.refuse_edit(items[0])])
                    raise OSError(errno.EROFS, "a version of it is held")
            if may_unmount:
                with _writable_folder(parent_of(path)):
                    self._release(path)
                    self._judged.holder.give_own_inode(path, version)
                return GO_ON
            self.judge_copies(is_final=False)
            self._copies = self._copies or in_place_writes.HookCopies(self._judged)
            return self._copies.open(items[0], version, flags)

    def has_mode(self, path: str, mode: int) -> bool:
        if not self._mounted or not self._is_under_mount(path := _with_real_folder(path)):
            return False
        is_judged = path in self._judged.known and self._may_change(path)
        return is_judged and os.lstat(path).st_mode == stat.S_IFREG | mode

    def note_removal(self, pid: int, named: str) -> None:
        self._removals.append((pid, named))

    def note_refused(self, pid: int) -> None:
        if git_command_of(pid)[0] in _CHECKING_OUT:
            self._refused_git = pid

    # Keeping git from recording what is true only inside the sandbox.

    def _refusal(
        self, operation: str, path: str, rule: str, *, fix: str, reason: str, program: str | None
    ) -> PermissionError:
        """Report a denial, and return the error that refuses the call."""
        self._report([Denial("file", operation, path, rule, True, 1, program, fix, reason)])
        return PermissionError(errno.EPERM, reason)

    def _refuse_pruning(self, path: str, pid: int) -> None:
        """Keep git from forgetting a worktree that is hidden, or that it could not delete."""
        if git_command_of(pid)[:2] not in (["worktree", "prune"], ["worktree", "remove"]):
            return
        for folder in ancestors(path):
            if name_of(parent_of(folder)) == "worktrees" and (found := pointer_to(folder, Disk())):
                top = parent_of(found)
                rule = self.rules.governing(top).name
                fix = f"--write {shell_word(top)}"
                reason = "that worktree is still there, outside the sandbox's reach"
                raise self._refusal("delete", top, rule, fix=fix, reason=reason, program="git")

    def _mark_next_index(self, git_folder: str, pid: int) -> None:
        if marks := self._judged.marks:
            from cerco.core.linux.guard.staged_stand_ins import lost_from_next_index

            if path := lost_from_next_index(marks, self.shown, git_folder, pid):
                raise self._refusal_for_stand_in(path, "write", pid)
            marks.update_next(git_folder, self.shown, pid)
            # Any program can call itself `git am`, so it gets no more than a removal would.
            patched = marks.shown_before_patch(git_folder, self.shown, pid)
            if in_the_way := list(filter(self._may_remove, patched)):
                self._uncover(in_the_way)
                self._judged.uncovered.update(in_the_way)
                marks.update_next(git_folder, self.shown, pid)
            self._follow_stand_ins(marks)

    def _refuse_commit_of_stand_in(self, pid: int) -> None:
        from cerco.core.linux.guard.staged_stand_ins import committed_stand_in, staged_conflict

        marks = self._judged.marks
        if marks and (path := staged_conflict(marks)):
            reason = "its conflict is held, and the markers on the disk are no resolution"
            fix = "take one side with `git checkout --ours` or `--theirs`, or resolve it outside"
            raise self._refusal("write", path, "protected", fix=fix, reason=reason, program="git")
        if marks and (path := committed_stand_in(marks, self.shown, pid)):
            raise self._refusal_for_stand_in(path, "write", pid)

    def _refusal_for_stand_in(self, path: str, operation: str, pid: int) -> PermissionError:
        from cerco.core.linux.notices import program_of

        reason = "the version that git brought is held, and this would take its stand-in for it"
        fix = self._judged.holder.advice_for_stand_in(path)
        program = program_of(pid)
        return self._refusal(operation, path, "protected", fix=fix, reason=reason, program=program)

    def _refuse_partial_checkout(self, git_folder: str, pid: int) -> None:
        if top := self._partly_fixed_top(git_folder):
            from cerco.core.linux.guard import partial_checkout

            undone, self.undone = self.undone, set()
            before = partial_checkout.snapshot_of(git_folder)
            new = partial_checkout.read_index(git_folder, "index.lock")
            for path in partial_checkout.unwritten_files(
                top, git_folder, before, new, self._may_change, undone
            ):
                self.note_refused(pid)  # git now removes its lock
                raise self._refusal_for_fixed(path, top)

    def _roll_back(self, git_folder: str, pid: int) -> None:
        """Call as a git that was refused a write gives up its lock on the index."""
        from cerco.core.linux.guard.partial_checkout import files_to_roll_back

        self._refused_git = None
        if top := self._partly_fixed_top(git_folder):
            removed = {f"{top}/{named}" for caller, named in self._removals if caller == pid}
            touched = self._judged.sites.finder.touched
            for path, version in files_to_roll_back(top, git_folder, touched, removed):
                if self.can_write(path):
                    _roll_back_file(path, version)

    def _refuse_partial_stash(self, git_folder: str, index: str, pid: int) -> None:
        if top := self._partly_fixed_top(git_folder):
            from cerco.core.linux.guard import partial_checkout

            for path in partial_checkout.to_be_stashed(top, git_folder, index, pid):
                if not self._may_change(path):
                    raise self._refusal_for_fixed(path, top)

    def _partly_fixed_top(self, git_folder: str) -> str | None:
        """This git folder's work tree, if commands cannot change all of it."""
        disk, judged = Disk(), set(self._judged.baseline.judged)
        for top in self._judged.judged_scope.tops:
            inner = (rule for rule in self.rules if is_within(rule.path, top))
            if self._may_change(top) and all(r.level == "write" or r.path in judged for r in inner):
                continue
            if git_folder_of(top, disk) == git_folder:
                return top
        return None

    def _refusal_for_fixed(self, path: str, top: str) -> PermissionError:
        rule = self.rules.governing(path).name
        fix = f"run Cerco in {top}" if rule == "repository" else f"--write {path}"
        reason = "git must change it to finish"
        return self._refusal("write", path, rule, fix=fix, reason=reason, program="git")

    # Acting on the files, from the host.

    def _replace(self, source: str, item: Item, is_blocked: bool) -> bool | None:
        """Rename `source` over a judged file, if its content passes."""
        target, version = item.path, DiskTree().version(source)
        if version is None:
            return None
        conflict = self._conflict_at(target)
        if conflict and version.kind == "file":
            with _writable_folder(parent_of(source)) as folder:
                _overwrite(conflict.kept, version)
                os.unlink(name_of(source), dir_fd=folder)
            return True
        if self._judged.keeps_inside(item, version):
            _unlink(source)
            return True
        if item.role in ("index", "todo"):  # these are judged once the command has ended
            return self._move(source, target) if is_blocked else None
        verdict, denials = self._judged.offer(target, version)
        if verdict.reason:
            self._report(denials)
            raise PermissionError(errno.EPERM, verdict.reason)
        if not is_blocked:
            return None  # it is judged again once it is there
        was_shown = target in self.shown
        can_overwrite = version.kind == "file" and not was_shown
        if can_overwrite and self._is_under_mount(target) and not self._is_under_mount(source):
            with _writable_folder(parent_of(source)) as folder:
                self._judged.will_replace(target, version)
                _overwrite(target, version)
                os.unlink(name_of(source), dir_fd=folder)
            return True
        is_moved = self._move(source, target) if self._may_remove(target) else None
        if was_shown:  # or git would go on taking the file for unchanged
            self.update_marks()
        return is_moved

    def _move(self, source: str, target: str) -> bool | None:
        if _grant_above(source, self.rules) != _grant_above(target, self.rules):
            return None  # two grants are two mounts for a reason
        with _writable_folder(parent_of(source)) as old, _writable_folder(parent_of(target)) as new:
            tree = DiskTree()
            carried = {
                target + path[len(source) :]: tree.version(path)
                for path in self._mounted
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

    def _move_as_brought(self, source: str, target: str, paths: list[str], marks: Marks) -> bool:
        """Rename stand-ins, and give each the version that git brought. Under its new name that is
        a file like any that a command writes, and is judged only if the host would run it."""
        from cerco.core.held import install, version_of

        judged = self._judged
        versions = {h.path: version_of(h) for h in judged.holder.changes.all() if h.path in paths}
        if not self._may_remove(target) or self._is_under_mount(target) or judged.items_at(target):
            return False
        if not (self._may_remove(source) and all(versions.values()) and self._move(source, target)):
            return False
        for path, version in versions.items():
            assert version is not None
            moved = target + path[len(source) :]
            install(moved, version)
            judged.will_replace(path, None)
            judged.holder.changes.drop(path)
            marks.clear(path, moved)
        self.update_marks()
        return True

    def _release(self, top: str) -> None:
        """Note that the mounts at and below this path are gone, or are about to go."""
        judged = self._judged
        for path in [path for path in self._mounted if is_within(path, top)]:
            judged.baseline.expected.pop(path, None)
            judged.released.add(path)
            self._mounted.discard(path)
            if path in self.shown:  # git has moved on from that version
                del self.shown[path]
                judged.holder.changes.drop(path)
            judged.will_replace(path, None)
        self._write_journal()

    # What the mounts and the policy allow.

    def _is_in_the_way(self, path: str) -> bool:
        return path in self._pinned or self._is_under_mount(path)

    def _is_under_mount(self, path: str) -> bool:
        return not self._mounted.isdisjoint((path, *ancestors(path)))

    def _pin_above(self, path: str) -> str | None:
        return next((each for each in ancestors(path) if each in self._pinned), None)

    def _may_change(self, path: str) -> bool:
        """Whether only the judge stands between the sandbox and this path."""
        rule = self.rules.governing(path)
        return rule.level == "write" or rule.path in self._judged.baseline.judged

    def can_write(self, path: str) -> bool:
        """Whether a command can change it for good, with no help from the supervisor."""
        return self._may_change(path) and not self._is_under_mount(path)

    def _may_remove(self, path: str) -> bool:
        """Whether neither it nor anything in it is fixed, anchored or the root of a grant."""
        judged, exact = self._judged, self.rules.at(path)
        if not self._may_change(path) or (exact and exact.level == "write"):
            return False
        own_hooks = (f"{parent_of(each)}/hooks" for each in judged.anchored)
        if path in self._mounted and path in own_hooks:
            return False
        inner = (rule.path for rule in self.rules if is_within(rule.path, path))
        if not all(each in judged.baseline.judged for each in inner):
            return False
        return not any(is_within(each, path) for each in judged.anchored)


def _is_misled_about_modes(source: str, target: str, pid: int) -> bool:
    """`git init` tries chmod on the config. Where that is protected it would switch off
    `core.filemode`, for the host too."""
    if name_of(target) != "config" or git_command_of(pid)[0] != "init":
        return False
    before = gitconfig.parse_leniently(DiskTree().read(target) or b"")
    after = gitconfig.parse_leniently(DiskTree().read(source) or b"")
    return _NO_MODES in after and _NO_MODES._replace(value="true") in before


def _with_real_folder(path: str) -> str:
    """Follow the links in the path's folder, but not one at its last name."""
    folder, name = parent_of(path), name_of(path)
    return f"{Disk().resolve(folder + '/').path}/{name}" if name not in (".", "..") else "/"


def _grant_above(path: str, rules: RuleTable) -> str:
    found = (rules.at(each) for each in ancestors(path))
    return next((rule.path for rule in found if rule and rule.level == "write"), "")


def _writable_folder(path: str) -> Descriptor:
    """Open a folder to change it for a command. Root's privileges must not be lent to it."""
    folder = open_folder(path)
    status = os.fstat(folder.fd)
    groups = (os.getegid(), *os.getgroups())
    shift = 6 if status.st_uid == os.geteuid() else 3 if status.st_gid in groups else 0
    is_others_sticky = shift != 6 and status.st_mode & stat.S_ISVTX
    if os.geteuid() == 0 and (status.st_mode >> shift & 3 != 3 or is_others_sticky):
        os.close(folder.fd)
        raise PermissionError(errno.EACCES, "Permission denied")
    return folder


def _unlink(path: str) -> None:
    with _writable_folder(parent_of(path)) as folder:
        os.unlink(name_of(path), dir_fd=folder)


def _roll_back_file(path: str, version: Version | None) -> None:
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
    """Write in place, or the mount would fall off. Blank lines pad the text until it is cut."""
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
