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
from cerco.core.judge.verdict import HELD_CONFLICT, Version
from cerco.core.linux.git_command import git_command_of
from cerco.core.linux.guard.holding import BLANKS, is_blank, is_conflict
from cerco.core.linux.guard.stand_ins import StandIns

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Git reads a file that is as new as the index, to the second, whatever the entry says.
_OLDER_BY_NS = 2_000_000_000
_LOCK_SECONDS = 1
_INDEX_OF_COMMIT = "next-index-"

Change = Callable[[IndexEntry], None]


class Marks:
    def __init__(
        self, changes: HeldChanges, denied: Sequence[str], is_writable: Callable[[str], bool]
    ) -> None:
        self._changes, self._is_writable = changes, is_writable
        self.stand_ins = StandIns(changes)
        self.known_at: Callable[[str], Version | None] = lambda _: None  # to the guard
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
        self._unseen_by_git: list[tuple[Held, str]] = []  # each with its git folder
        disk = Disk()
        for path in denied:
            for folder, name in index_marks.indexes_of(path, disk):
                self._denied.setdefault(folder, set()).add(name)

    def update(self, shown: Collection[str]) -> None:
        """Where git has the lock, its next index gets them."""
        editors = self._editors(shown, is_open=True)
        done = [folder for folder, editor in editors.items() if index_marks.edit(folder, editor)]
        self._withdraw_blanks(done)

    def update_next(self, git_folder: str, shown: Collection[str], pid: int = 0) -> None:
        """`pid` is the process that has written it."""
        if pid == self.stand_ins.patcher:
            self.stand_ins.patcher = None
            self.stand_ins.put_back()
        if editor := self._editors(shown, is_open=True).get(git_folder):
            index_marks.edit_next(git_folder, editor)
            self._untie_what_is_unstaged(git_folder)
            unseen = {name: held for name, (held, _) in self._unseen(git_folder, shown).items()}
            self.stand_ins.make_way(pid, git_folder, unseen)

    def _untie_what_is_unstaged(self, git_folder: str) -> None:
        """After a command's `git reset`, the held version is a change that is not staged."""
        index, disk = index_marks.whole_index(git_folder, "index.lock"), Disk()
        for held in self._changes.all():
            is_here = git_folder in dict(index_marks.indexes_of(held.path, disk))
            version = version_of(held) if is_here else None
            if version and not any(blob in index for blob in blob_names(version)):
                self._changes.untie(held)

    def update_locked(self, git_folder: str, shown: Collection[str]) -> None:
        """The present index, while a git that is giving up its lock waits for the supervisor."""
        if editor := self._editors(shown, is_open=True).get(git_folder):
            index_marks.edit_next(git_folder, editor, "index")

    def not_committed(self, since: int) -> list[str]:
        """Once for each, the held versions that `git commit` has passed over after that time.

        It writes its message's file even if it then finds nothing to commit.
        """
        paths = []
        for held, git_folder in self._unseen_by_git:
            if (held.path, held.mark) in self._in_index:
                continue
            with contextlib.suppress(OSError):
                tried = os.lstat(f"{git_folder}/COMMIT_EDITMSG").st_ctime_ns
                is_later = tried > since and tried >= os.lstat(held.kept).st_ctime_ns
                if is_later and self._changes.note_as_told(held):
                    paths.append(held.path)
        return paths

    def _withdraw_blanks(self, git_folders: Collection[str]) -> None:
        """The indexes in these folders have just been read."""
        disk = Disk()
        for held, _ in self._unseen_by_git:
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
            for name, (held, version) in self._unseen(git_folder, shown).items()
        }
        if changes:
            index_marks.edit_next(git_folder, changes.get, index)

    def staged_conflict(self) -> str | None:
        """A path at which a next index has the stand-in for a conflict."""
        from cerco.core.linux.guard.partial_checkout import read_index

        blobs = blob_names(Version("file", HELD_CONFLICT))
        for folder, path in self.conflicts.items():
            old, new = read_index(folder), read_index(folder, "index.lock")
            if any(new.count(blob) > old.count(blob) for blob in blobs):
                return path
        return None

    def committed_stand_in(self, pid: int, shown: Collection[str]) -> str | None:
        """A path at which `git commit PATH` would change a file to its stand-in. It reads the files
        anew, into an index of its own that is never renamed, so the commit can only be refused."""
        if git_command_of(pid)[0] != "commit":
            return None
        from cerco.core.linux.guard.partial_checkout import committed, read_index, snapshot_of

        for folder in set(self.brought.values()):
            unseen = self._unseen(folder, shown)
            own = (each for each in Disk().names(folder) if each.startswith(_INDEX_OF_COMMIT))
            for index in own if unseen else ():
                now, new = snapshot_of(folder), read_index(folder, index)
                for name, staged, later in index_marks.differences(folder, now.index_file, new):
                    if name in unseen and later and later.has_status:
                        kept = (staged and staged.blob, committed(folder, now.head, name))
                        if later.blob not in kept:
                            return unseen[name][0].path
        return None

    def dropped_by(self, pid: int, git_folder: str, shown: Collection[str]) -> str | None:
        """A path whose held version this process is about to lose from the index, or to
        add with a blank in its place."""
        if blank := self._added_blank(pid, git_folder, shown):
            return blank
        if not (unseen := self._unseen(git_folder, shown)):
            return None
        from cerco.core.linux.guard.staged_stand_ins import dropped_by

        blobs = {name: blob_names(version) for name, (_, version) in unseen.items()}
        lost = dropped_by(pid, git_folder, blobs)
        return unseen[lost][0].path if lost else None

    def _added_blank(self, pid: int, git_folder: str, shown: Collection[str]) -> str | None:
        """Git can come between a blank's arrival and its withdrawal."""
        blanks = [each for each in self._changes.all() if is_blank(each) and each.path not in shown]
        if not blanks or git_command_of(pid)[0] not in ("add", "stage", "update-index"):
            return None
        from cerco.core.linux.guard.partial_checkout import read_index

        old, new = read_index(git_folder), read_index(git_folder, "index.lock")
        for held in blanks:
            blobs = blob_names(Version("file", os.fsencode(held.left or "")))
            names = dict(index_marks.indexes_of(held.path, Disk()))
            if git_folder in names and any(blob in new for blob in blobs):
                for name, earlier, later in index_marks.differences(git_folder, old, new):
                    is_added = later and later.blob in blobs - {earlier and earlier.blob}
                    if name == names[git_folder] and is_added:
                        return held.path
        return None

    def _unseen(self, git_folder: str, shown: Collection[str]) -> dict[bytes, tuple[Held, Version]]:
        """By its name in that index, each held version for which commands see the stand-in."""
        disk = Disk()
        return {
            name: (held, version)
            for held in self._changes.all()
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
        by_name: dict[str, dict[bytes, Change]] = {folder: {} for folder in self._denied}
        disk, all_held = Disk(), self._changes.all()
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
        self._listed, self._unseen_by_git = set(), []
        for held in all_held:
            if "/.git/" not in f"{held.path}/" and (version := version_of(held)):
                indexes = list(index_marks.indexes_of(held.path, disk))
                if indexes and held.path not in shown and not is_conflict(held):
                    self._unseen_by_git.append((held, indexes[0][0]))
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
            self._changes.tie_to_index(held)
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
            self._changes.add(held._replace(staged_blob=blob))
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
    is_away = present is None and held.away_mode != 0
    return is_away or (present and os.fsdecode(present.content)) == held.left


def _each(changes: list[Change], entry: IndexEntry) -> None:
    for change in changes:
        change(entry)


def _status(seen: str, held: Held, git_folder: str) -> os.stat_result | None:
    """A stand-in is made older than the index first."""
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
