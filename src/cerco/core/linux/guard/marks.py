"""Keeping git from committing what Cerco has done to a tracked file.

- A version that git brought, as by a pull, may be held. The index has it, and the disk has a
  stand-in. Git would take that for a change, and `commit -a` would revert the version. So the entry
  gets the `stat` data of the file that commands see, and while a sandbox is open it is flagged
  assume-unchanged too, for the side that sees another. Afterwards it has the stand-in's data and no
  flag, so that an edit by the person shows.
- A held version may be in no index, as after `git apply`. A commit then lacks it, which is told.
  The stand-in must not be committed in its place: an entry that has an earlier held version keeps
  its mark, and a blank that has no entry is withdrawn.
- A file that the policy denies cannot be read. While a sandbox is open it is flagged skip-worktree.

The supervisor has each new index marked before git renames it into place, so the next git command
never finds a stand-in without its mark.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from cerco.core.git import index_marks
from cerco.core.git.index_marks import IndexEntry
from cerco.core.held import Held, HeldChanges, version_of
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.core.judge.git_history import blob_names
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.holding import BLANKS, is_blank, is_conflict
from cerco.core.linux.guard.stand_ins import StandIns, next_to_be_patched

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Git reads a file that is as new as the index, to the second, whatever the entry says.
_OLDER_BY_NS = 2_000_000_000
_LOCK_SECONDS = 1

Change = Callable[[IndexEntry], None]


class Marks:
    def __init__(
        self, changes: HeldChanges, denied: Sequence[str], is_writable: Callable[[str], bool]
    ) -> None:
        self.changes, self._is_writable = changes, is_writable
        self.stand_ins = StandIns(changes)
        # The version that the guard knows at a path, if there is a guard.
        self.known_at: Callable[[str], Version | None] = lambda _: None
        # The paths at which an index has a held version, each with that index's git folder.
        self.brought: dict[str, str] = {}
        self._denied: dict[str, set[bytes]] = {}  # names, by git folder
        # The paths that have the stand-in for a conflict where commands see it, by git folder.
        self.conflicts: dict[str, str] = {}
        self._skipped: set[tuple[str, bytes]] = set()
        self._cleared: set[str] = set()
        self._listed: set[str] = set()  # the held paths that an index has an entry for
        # For each path, the last held version that an index had: its blob, and the stand-in.
        self._staged: dict[str, tuple[str, str | None]] = {}
        self._in_index: set[tuple[str, str]] = set()  # the path and mark of each such version
        # The held versions that no git can see, each with its git folder.
        self._passed_over: list[tuple[Held, str]] = []
        disk = Disk()
        for path in denied:
            for folder, name in index_marks.indexes_of(path, disk):
                self._denied.setdefault(folder, set()).add(name)

    def update(self, shown: Collection[str]) -> None:
        """Mark each index. One that git has locked is left to `update_next`."""
        editors = self._editors(shown, is_open=True)
        done = [folder for folder, editor in editors.items() if index_marks.edit(folder, editor)]
        self._withdraw_blanks(done)

    def update_next(self, git_folder: str, shown: Collection[str], pid: int) -> None:
        """Mark the index that process `pid` has written and is about to rename into place."""
        if pid == self.stand_ins.patcher:
            self.stand_ins.patcher = None
            self.stand_ins.put_back()
        if editor := self._editors(shown, is_open=True).get(git_folder):
            index_marks.edit_next(git_folder, editor)
            self._untie_what_is_unstaged(git_folder)
            unshown = {name: held for name, (held, _) in self.unshown(git_folder, shown).items()}
            self.stand_ins.make_way(pid, git_folder, unshown)

    def shown_before_patch(self, git_folder: str, shown: Collection[str], pid: int) -> list[str]:
        """The shown paths that must make way for `git am`. Call it after `update_next`."""
        if not shown:
            return []
        brought = {name: held for name, (held, _) in self.unshown(git_folder, ()).items()}
        patched = next_to_be_patched(pid, git_folder, brought)
        return [held.path for held in patched if held.path in shown]

    def _untie_what_is_unstaged(self, git_folder: str) -> None:
        """After a command's `git reset`, the held version is a change that is not staged."""
        index, disk = index_marks.whole_index(git_folder, "index.lock"), Disk()
        for held in self.changes.all():
            is_here = git_folder in dict(index_marks.indexes_of(held.path, disk))
            version = version_of(held) if is_here else None
            if version and not any(blob in index for blob in blob_names(version)):
                self.changes.untie(held)

    def update_locked(self, git_folder: str, shown: Collection[str]) -> None:
        """Mark the present index, while a git that gives up its lock waits for the supervisor."""
        if editor := self._editors(shown, is_open=True).get(git_folder):
            index_marks.edit_next(git_folder, editor, "index")

    def not_committed(self, since: int) -> list[str]:
        """Once for each, the held versions that `git commit` has passed over after that time.

        It writes its message's file even if it then finds nothing to commit.
        """
        paths = []
        for held, git_folder in self._passed_over:
            if (held.path, held.mark) in self._in_index:
                continue
            with contextlib.suppress(OSError):
                tried = os.lstat(f"{git_folder}/COMMIT_EDITMSG").st_ctime_ns
                is_later = tried > since and tried >= os.lstat(held.kept).st_ctime_ns
                if is_later and self.changes.note_as_told(held):
                    paths.append(held.path)
        return paths

    def _withdraw_blanks(self, git_folders: Collection[str]) -> None:
        """Remove each blank that no index lists, if all its indexes are among those just read."""
        disk = Disk()
        for held, _ in self._passed_over:
            if is_blank(held) and held.path not in self._listed:
                folders = [folder for folder, _ in index_marks.indexes_of(held.path, disk)]
                if all(each in git_folders for each in folders):
                    self.stand_ins.withdraw_blank(held)

    def mend_stash(self, git_folder: str, index: str, shown: Collection[str]) -> None:
        """`git stash` reads each changed file anew, into an index of its own. Where it has read a
        stand-in, the stash must have the held version."""

        def mend(stand_in: Version, version: Version, entry: IndexEntry) -> None:
            if entry.has_status and entry.blob in blob_names(stand_in):
                (entry.blob,) = (b for b in blob_names(version) if len(b) == len(entry.blob))

        changes = {
            name: partial(mend, Version(version.kind, os.fsencode(held.left or "")), version)
            for name, (held, version) in self.unshown(git_folder, shown).items()
        }
        if changes:
            index_marks.edit_next(git_folder, changes.get, index)

    def unshown(self, git_folder: str, shown: Collection[str]) -> dict[bytes, tuple[Held, Version]]:
        """By its name in that index, each held version for which commands see the stand-in."""
        disk = Disk()
        return {
            name: (held, version)
            for held in self.changes.all()
            if self.brought.get(held.path) == git_folder and held.path not in shown
            if _has_stand_in(held) and (version := version_of(held))
            for folder, name in index_marks.indexes_of(held.path, disk)
            if folder == git_folder
        }

    def moved_with(self, source: str) -> list[str]:
        """The stand-ins that would become other files of their work tree, were this renamed."""
        inner = {path: folder for path, folder in self.brought.items() if is_within(path, source)}
        around = dict(index_marks.indexes_of(source, Disk())) if inner else {}
        return [path for path, git_folder in inner.items() if git_folder in around]

    def clear(self, *paths: str) -> None:
        """From now on, take the mark from these entries unless a version is held there again."""
        self._cleared.update(paths)

    def release(self) -> None:
        """Call once the workspace's last sandbox has ended."""
        deadline = time.monotonic() + _LOCK_SECONDS
        self.stand_ins.put_back()
        editors = self._editors((), is_open=False)
        for folder, editor in list(editors.items()):
            while not index_marks.edit(folder, editor):
                if time.monotonic() >= deadline:
                    del editors[folder]
                    break
                time.sleep(0.02)
        self._withdraw_blanks(editors)

    def _editors(self, shown: Collection[str], *, is_open: bool) -> dict[str, index_marks.Editor]:
        """For each git folder, what to do to its index. `is_open`: a sandbox is still open."""
        by_name: dict[str, dict[bytes, Change]] = {folder: {} for folder in self._denied}
        disk, all_held = Disk(), self.changes.all()
        paths = {held.path for held in all_held}
        self._cleared.update(self.brought.keys() - paths)  # however they have ceased to be held
        self.brought = {path: folder for path, folder in self.brought.items() if path in paths}
        self.conflicts = {
            folder: held.path
            for held in all_held
            if is_conflict(held) and held.path not in shown
            for folder, _ in index_marks.indexes_of(held.path, disk)
        }
        for path in self._cleared:
            for folder, name in index_marks.indexes_of(path, disk):
                by_name.setdefault(folder, {})[name] = index_marks.clear_mark
        self._listed = set()
        self._passed_over = []
        for held in all_held:
            if "/.git/" not in f"{held.path}/" and (version := version_of(held)):
                indexes = list(index_marks.indexes_of(held.path, disk))
                if indexes and held.path not in shown and not is_conflict(held):
                    self._passed_over.append((held, indexes[0][0]))
                for folder, name in indexes:
                    seen = held.kept if held.path in shown else held.path
                    change = partial(self._mark, held, version, seen, folder, is_open)
                    by_name.setdefault(folder, {})[name] = change
        return {
            folder: partial(self._change_for, folder, changes, is_open)
            for folder, changes in by_name.items()
            if self._is_writable(folder)
        }

    def _change_for(
        self, folder: str, changes: dict[bytes, Change], is_open: bool, name: bytes
    ) -> Change | None:
        """What to do to the entry of this name. A split index has entries without a name."""
        denied, step = self._denied.get(folder), name
        while denied and step:
            if step in denied:
                return partial(self._skip, folder, is_open)
            step = step.rpartition(b"/")[0]
        return changes.get(name) if name else partial(_each, list(changes.values()))

    def _mark(
        self, held: Held, version: Version, seen: str, folder: str, is_open: bool, entry: IndexEntry
    ) -> None:
        is_ours = entry.blob in blob_names(version) and (entry.is_merged or bool(entry.name))
        if is_ours or entry.name:
            self._listed.add(held.path)
        # A copy of a work tree has a stand-in, which is held in turn, and a mark that must stay.
        if not is_ours and (not entry.name or version.content in BLANKS):
            return
        if held.staged_blob:
            self._staged.setdefault(held.path, (held.staged_blob, held.left))
        if is_ours:
            self._in_index.add((held.path, held.mark))
            self.changes.tie_to_index(held)
            self._staged[held.path] = (entry.blob.hex(), held.left)
        else:
            self._in_index.discard((held.path, held.mark))
        needs_mark = is_ours or (self._would_revert(held, entry) and seen == held.path)
        if needs_mark and _has_stand_in(held):
            self.brought[held.path] = folder
            entry.resolve()  # after `git checkout --theirs`, `git add` would stage the stand-in
            entry.take_for_clean(_status(seen, held, folder), whatever_is_there=is_open)
            return
        if needs_mark and is_open and self._has_unjudged_edit(held):
            return  # the guard must still know it for a stand-in, to put it back
        self.brought.pop(held.path, None)
        if entry.is_marked:
            entry.compare_again()

    def _has_unjudged_edit(self, held: Held) -> bool:
        known = self.known_at(held.path) if held.path in self.brought else None
        was_stand_in = known is not None and os.fsdecode(known.content) == held.left
        return was_stand_in and os.path.lexists(held.path)

    def _would_revert(self, held: Held, entry: IndexEntry) -> bool:
        """Whether the entry has another version, for which the disk has only the stand-in too."""
        if not entry.is_merged or held.left is None or is_conflict(held):
            return False
        if is_blank(held):
            return entry.blob not in blob_names(Version("file", os.fsencode(held.left)))
        blob = entry.blob.hex()
        if held.staged_blob != blob and self._staged.get(held.path) == (blob, held.left):
            self.changes.add(held._replace(staged_blob=blob))
            return True
        return held.staged_blob == blob

    def _skip(self, folder: str, is_open: bool, entry: IndexEntry) -> None:
        """A flag that the person has set is theirs. A checkout keeps a flag, but not its mark."""
        is_ours = entry.is_marked or (folder, entry.name) in self._skipped
        if is_open and entry.is_merged and (is_ours or not entry.is_skipped):
            self._skipped.add((folder, entry.name))
            entry.skip()
        elif is_ours:
            entry.stop_skipping()


def _has_stand_in(held: Held) -> bool:
    present = DiskTree().version(held.path)
    if present is None:
        return held.away_mode != 0 or held.left is None
    return os.fsdecode(present.content) == held.left


def _each(changes: list[Change], entry: IndexEntry) -> None:
    for change in changes:
        change(entry)


def _status(seen: str, held: Held, git_folder: str) -> os.stat_result | None:
    """The `stat` data for a mark. A stand-in is first made older than the index."""
    with contextlib.suppress(OSError), open_folder(parent_of(seen)) as folder:
        name, written = name_of(seen), time.time_ns()
        with contextlib.suppress(OSError):
            written = os.lstat(f"{git_folder}/index").st_mtime_ns
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if seen == held.path and status.st_mtime_ns > written - _OLDER_BY_NS:
            times = (status.st_atime_ns, written - _OLDER_BY_NS)
            os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    return None
