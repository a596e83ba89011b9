"""Stores the changes that the judge refused, so that the person can read them and let them in.

The agent's version lies in the run's quarantine, and a stand-in takes its place on the disk. Each
held path has a record of its own beside the private home, so that several sandboxes need no lock.
A later change replaces the first, but the settings held from a config add up.

A record follows its work tree when that is moved, and goes when that does. After a checkout or a
new clone whose index lacks its version, it is dormant and counts for nothing. It wakes if the index
has that version again, and is otherwise dropped after a week.
"""

import contextlib
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import git_folder_of
from cerco.core.held_history import LARGEST_RECORD, HeldHistory
from cerco.core.host import fs
from cerco.core.host.disk import Disk, real_path
from cerco.core.host.files import draft_name, open_folder, read_small, replace_file
from cerco.core.host.folders import digest, fingerprint, kept_folder_in, make_own_folder
from cerco.core.host.paths import is_within, name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.judge.git_history import blob_names, note_version
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.verdict import HELD_CONFLICT, LARGEST_JUDGED, Version, reason_against
from cerco.errors import CercoError, ChangesError

RECORD_VERSION = 1
_MOST_HELD = 1000
_MOST_TRIES = 20
# A marker is a file beside a record, with one of these endings. It holds a version's `mark`.
_READ = ".read"  # the person has been shown that version
_STAGED = ".staged"  # git has staged it, at the time of the marker
_TOLD = ".told"  # Cerco has said that a commit lacks it
_WORKSPACE = ".workspace"  # it was held in the folder whose `identity_of` follows the mark
_MARKERS = (_READ, _STAGED, _TOLD, _WORKSPACE)
_REPAIR_SECONDS = 2
_DORMANT_SECONDS = 7 * 24 * 3600
_MOST_SETTINGS = 100  # held from one config
_LISTS = ("path", "helper", "insteadof", "pushinsteadof")  # keys whose values add up


class Held(NamedTuple):
    """The record of one held change. Its fields are stored under these names."""

    path: str
    role: str
    reason: str
    kept: str  # where the agent's version is
    mark: str  # the `fingerprint_of` that version
    left: str | None  # the content of the stand-in, if there is one
    is_shown: bool = False  # whether commands see the agent's version
    is_new: bool = False  # the host had no such file, so what it has now is Cerco's own
    # The blob of an earlier held version that the index has, and for which `left` stands in too.
    staged_blob: str = ""
    away_mode: int = 0  # the `st_mode` of a stand-in that is off the disk for a moment

    @property
    def stand_in_that_is_away(self) -> Version | None:
        if not self.away_mode or self.left is None:
            return None
        kind = "link" if stat.S_ISLNK(self.away_mode) else "file"
        return Version(kind, os.fsencode(self.left), stat.S_IMODE(self.away_mode))


class _WorkTree(NamedTuple):
    """The git work tree that contains a held file, if that is not the workspace's own."""

    top: str
    identity: str
    git_folder: str


class HeldAfterUndo(NamedTuple):
    released: list[str]  # the paths at which nothing is held any more
    let_in: list[str]  # those that stay as they are, since the person has let the version in


def fingerprint_of(version: Version) -> str:
    return fingerprint(version.kind.encode() + version.content)


class HeldChanges:
    def __init__(self, state_folder: str, workspace: str, *, finds_moves: bool = True) -> None:
        """Without `finds_moves`, the caller knows the work trees, and calls `follow_moves`."""
        self._state, self._workspace, self._finds_moves = state_folder, workspace, finds_moves
        self.folder = f"{kept_folder_in(state_folder, workspace)}/held"
        self._history = HeldHistory(f"{self.folder}-history")

    def _file(self, path: str, ending: str = "") -> str:
        """Where the record of a held path is stored, or one of its markers."""
        return f"{self.folder}/{digest(path)}{ending}"

    def add_anew(self, held: Held) -> None:
        """Add a record without the markers of an earlier time that this version was held."""
        self.add(held)
        self._remove_file(held.path, _STAGED)
        self._remove_file(held.path, _TOLD)
        self._set_marker(held, _WORKSPACE, self._workspace_identity())

    def add(self, held: Held) -> None:
        name, records = digest(held.path), []
        with contextlib.suppress(FileNotFoundError):
            records = [each for each in fs.listdir(self.folder) if not each.endswith(_MARKERS)]
        if len(records) >= _MOST_HELD and name not in records:
            return
        # Git removes a work tree's `.git` first, and the record must still go with the rest.
        _, earlier_tree = self._record(name) or (None, None)
        tree = self._work_tree_of(held.path) or earlier_tree
        record = json.dumps({"version": RECORD_VERSION, **held._asdict(), "work_tree": tree})
        self._history.note(name, self._snapshot(name))
        self._write(name, record.encode())
        _copy_if_conflict(held)

    def _write(self, name: str, record: bytes, tries: int = _MOST_TRIES) -> None:
        """Another process may drop the last record meanwhile, and the empty folder with it."""
        try:
            make_own_folder(self.folder, "XDG_STATE_HOME")
            replace_file(f"{real_path(self.folder)}/{name}", record)
        except (FileNotFoundError, CercoError):
            if not tries:
                raise
            self._write(name, record, tries - 1)

    def _snapshot(self, name: str) -> bytes:
        """What the history keeps of a record: its fields, and whether its version is staged."""
        held, _ = self._record(name) or (None, None)
        return json.dumps([held._asdict(), self._is_staged(held)]).encode() if held else b""

    def _workspace_identity(self) -> str:
        from cerco.core.git.work_trees import identity_of

        return identity_of(self._workspace)

    def _work_tree_of(self, path: str) -> _WorkTree | None:
        from cerco.core.git.work_trees import identity_of, top_around

        if sys.platform == "linux" and (top := top_around(path, self._workspace)):
            return _WorkTree(top, identity_of(top), git_folder_of(top, Disk()) or "")
        return None

    def drop(self, path: str) -> None:
        if earlier := self._snapshot(digest(path)):
            self._history.note(digest(path), earlier)
        for ending in ("", *_MARKERS):
            self._remove_file(path, ending)
        with contextlib.suppress(OSError):
            fs.rmdir(self.folder)

    def note_as_read(self, held: Held) -> None:
        """Note what the person saw, so that an agent cannot swap it before they let it in."""
        with contextlib.suppress(OSError), open_folder(real_path(self.folder)) as folder:
            replace_file(digest(held.path) + _READ, held.mark.encode(), dir_fd=folder)

    def _differs_from_read(self, held: Held) -> bool:
        try:
            return read_small(self._file(held.path, _READ), 256) != held.mark.encode()
        except FileNotFoundError:
            return False

    def all(self) -> list[Held]:
        """The held changes, without the dormant ones."""
        if self._finds_moves:
            self.follow_moves()
        indexes = cache(_index_files)
        return sorted(held for held in self._records() if not self._is_dormant(held, indexes))

    def tie_to_index(self, held: Held) -> None:
        """Note that git has staged it, so that a checkout of another version makes it dormant."""
        if not self._is_staged(held):
            self._history.note(digest(held.path), self._snapshot(digest(held.path)))
            self._set_marker(held, _STAGED)

    def untie(self, held: Held) -> None:
        """Note that a command has taken it out of the index, and left the file."""
        self._remove_file(held.path, _STAGED)

    def note_as_told(self, held: Held) -> bool:
        """Note that Cerco has said that a commit lacks it. Returns False if it had done so."""
        is_news = self._marker(held, _TOLD) is None
        self._set_marker(held, _TOLD)
        return is_news

    def in_index(self) -> list[Held]:
        indexes = cache(_index_files)
        return [held for held in self._records() if _is_in_index(held, indexes)]

    def make_dormant_unless_in_index(self, staged: Iterable[Held]) -> None:
        """An undo has replaced the index, as a checkout would, but has left the stand-ins alone."""
        for held in set(staged).difference(self.in_index()):
            if self._is_staged(held):
                with contextlib.suppress(OSError):  # any file is now later than the staging
                    os.utime(self._file(held.path, _STAGED), ns=(0, 0))

    def return_to(
        self, target: int, source: int, is_chosen: Callable[[str], bool], moment: int
    ) -> HeldAfterUndo:
        """Bring the records in line with an undo that has just ended.

        It began at `moment`, and took the files from their state at `source` to that at `target`.
        All three are times.
        """
        history = self._history
        indexes = cache(_index_files)
        done = HeldAfterUndo([], [])
        at_source, at_target, at_moment = map(history.as_at, (source, target, moment))
        for name in history.changed(min(source, target), max(source, target)):
            # A running sandbox's guard may have dropped it since, on seeing the undo's files.
            before_undo = at_moment.get(name, self._snapshot(name))
            present, _ = _from_snapshot(before_undo)
            expected, _ = _from_snapshot(at_source.get(name, before_undo))
            wanted, was_staged = _from_snapshot(at_target.get(name, before_undo))
            if wanted and was_staged and not _is_in_index(wanted, indexes):
                wanted = None  # it was dormant then
            if not _is_same_change(present, expected):  # the person or a later run dealt with it
                if expected and not present and is_chosen(expected.path) and _was_let_in(expected):
                    done.let_in.append(expected.path)
            elif wanted and is_chosen(wanted.path):
                self.add_anew(_as_it_was(wanted))
                history.note_one_change(name, before_undo, moment)
            elif present and is_chosen(present.path):
                self.drop(present.path)
                history.note_one_change(name, before_undo, moment)
                done.released.append(present.path)
        return done

    def _is_dormant(self, held: Held, indexes: Callable[[str], bytes]) -> bool:
        """This also drops a record that is dormant and over a week old."""
        made_in = self._marker(held, _WORKSPACE) if held.is_shown else None
        is_left_over = made_in is not None and made_in != self._workspace_identity()
        if not (is_left_over or self._was_checked_out_anew(held)) or _is_in_index(held, indexes):
            return False
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(held.kept).st_ctime > _DORMANT_SECONDS:
                self.drop(held.path)
        return True

    def _was_checked_out_anew(self, held: Held) -> bool:
        """A switch or a hard reset writes the file, or removes it. Unstaging leaves it alone."""
        if not self._is_staged(held):
            return False
        try:
            tied = os.lstat(self._file(held.path, _STAGED)).st_mtime_ns
            return os.lstat(held.path).st_mtime_ns > tied
        except OSError:
            return True

    def _is_over(self, held: Held, *, is_guard: bool) -> bool:
        """Whether git, or the person, has put something else in the stand-in's place for good."""
        if held.left is None or held.away_mode:
            return False
        try:
            written = os.lstat(held.path).st_mtime
            if held.role == "todo":  # the merge or rebase has gone on
                return written > os.lstat(self._file(held.path)).st_mtime
        except OSError:
            return held.role == "todo"
        present = DiskTree().version(held.path)
        if present is None or os.fsdecode(present.content) == held.left:
            return False
        is_conflict = os.fsencode(held.left) == HELD_CONFLICT
        if not is_conflict and not self._is_staged(held):
            return False  # git does not have the held version
        # A command's edit of a stand-in is about to be put back by its guard.
        is_settled = is_guard or is_conflict or time.time() - written > _REPAIR_SECONDS
        return is_settled or fingerprint_of(present) == held.mark

    def _is_staged(self, held: Held) -> bool:
        return self._marker(held, _STAGED) is not None

    def _marker(self, held: Held, ending: str) -> str | None:
        """What follows the mark in a marker, or None if there is none for this very version."""
        with contextlib.suppress(OSError):
            text = os.fsdecode(read_small(self._file(held.path, ending), 256))
            mark, _, note = text.partition(" ")
            return note if mark == held.mark else None
        return None

    def _set_marker(self, held: Held, ending: str, note: str = "") -> None:
        with contextlib.suppress(OSError), open_folder(real_path(self.folder)) as folder:
            replace_file(digest(held.path) + ending, f"{held.mark} {note}".encode(), dir_fd=folder)

    def _remove_file(self, path: str, ending: str) -> None:
        with contextlib.suppress(OSError):
            fs.unlink(self._file(path, ending))

    def _records(self) -> dict[Held, _WorkTree | None]:
        """Read all records, and drop those whose version is gone from the quarantine."""
        try:
            names = fs.listdir(self.folder)
        except FileNotFoundError:
            return {}
        found = dict(filter(None, (self._record(name) for name in names if "." not in name)))
        for held in [each for each in found if not fs.path.lexists(each.kept)]:
            self.drop(held.path)
            del found[held]
        return found

    def _record(self, name: str) -> tuple[Held, _WorkTree | None] | None:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(read_small(f"{self.folder}/{name}", LARGEST_RECORD))
            if record["version"] == RECORD_VERSION:
                fields = record.keys() & Held._fields  # earlier releases wrote fewer
                tree = record.get("work_tree")
                return Held(**{each: record[each] for each in fields}), tree and _WorkTree(*tree)
        return None

    def follow_moves(self, tops: Iterable[str] | None = None, *, may_drop: bool = True) -> None:
        """Move each record after its work tree. With `may_drop`, drop those that are out of date.

        `tops` has every work tree of the workspace. Without it they are searched for.
        """
        if sys.platform != "linux":
            return
        from cerco.core.git import work_trees

        @cache
        def tops_by_identity() -> dict[str, str]:
            found = work_trees.tops_in(self._workspace) if tops is None else tops
            return {work_trees.identity_of(each): each for each in found}

        for held, tree in self._records().items():
            if tree is None or work_trees.is_in_place(tree.top, tree.identity):
                if may_drop and self._is_over(held, is_guard=tops is not None):
                    self._forget(held.path)
                continue
            place = held.path[len(tree.top) :]
            top = work_trees.top_named_by(tree.git_folder) if tree.git_folder else None
            # Git gives a new worktree the git folder's name that a removed one had.
            if top is None or not _has_stand_in(held, top + place):
                top = tops_by_identity().get(tree.identity) if tree.identity else None
            if top and top != tree.top and is_within(top, self._workspace):
                self._move(held, top + place)
            elif may_drop and (work_trees.is_gone(tree.top) or top not in (None, tree.top)):
                self._give_up(held, tree)
            elif may_drop:
                self.add(held)  # its folder was made anew, as from a backup

    def _move(self, held: Held, path: str) -> None:
        if not fs.path.exists(self._file(path)):  # a record that is there already is the later one
            self.add(held._replace(path=path))
            for ending in _MARKERS:
                with contextlib.suppress(OSError):
                    fs.rename(self._file(held.path, ending), self._file(path, ending))
        self.drop(held.path)

    def _give_up(self, held: Held, tree: _WorkTree) -> None:
        """Drop a record whose work tree is gone, or has left the workspace with its stand-in."""
        from cerco.core.git.index_marks import unmark_entry

        self.drop(held.path)
        if tree.git_folder:
            unmark_entry(tree.git_folder, os.fsencode(held.path[len(tree.top) + 1 :]))

    def admit(self, held: Held) -> None:
        """Let a change in. Raises ChangesError if that would overwrite a change of the person's."""
        wanted, shown = version_of(held), printable(held.path)
        if wanted is None:
            raise ChangesError(
                f"the held version of {shown} is no plain file of up to 4 MiB, or has changed. If "
                f"you want it, copy it from {printable(held.kept)}."
            )
        if self._differs_from_read(held):
            raise ChangesError(f"{shown} was changed after you read it. Run `cerco diff` again.")
        present = DiskTree().version(held.path)
        if present and present.kind == wanted.kind == "file" and held.role in ("config", "include"):
            wanted = wanted._replace(content=_merged_config(held, present.content, wanted.content))
        elif present and os.fsdecode(present.content) != held.left and present[:2] != wanted[:2]:
            raise ChangesError(
                f"{shown} has changed since this was held. Compare it with {printable(held.kept)}, "
                "or drop that with `cerco discard --held`."
            )
        note_version(self._state, held.path, wanted)  # first, or a running guard would hold it
        install(held.path, wanted)
        self._forget(held.path)

    def dismiss(self, path: str) -> bool:
        """Drop a change at the person's word. Returns whether git still has the version."""
        held, _ = self._record(digest(path)) or (None, None)
        is_in_git = held is not None and self._is_staged(held)
        if held:
            if held.is_new:  # or the next `git commit -a` would take the blank for the file
                remove_stand_in(held)
            elif (stand_in := held.stand_in_that_is_away) and not fs.path.lexists(path):
                install(path, stand_in)
        self._forget(path)
        return is_in_git

    def _forget(self, path: str) -> None:
        """Drop a record, and let git see the file as it is."""
        self.drop(path)
        if sys.platform == "linux":
            from cerco.core.git.index_marks import unmark

            unmark(path)


def _is_same_change(one: Held | None, other: Held | None) -> bool:
    if one is None or other is None:
        return one is other
    # A conflict that has only been edited keeps its file, and goes with the merge that made it.
    return one.mark == other.mark or one.kept == other.kept


def _from_snapshot(snapshot: bytes) -> tuple[Held | None, bool]:
    with contextlib.suppress(ValueError, TypeError):
        fields, is_staged = json.loads(snapshot)
        return Held(**fields), is_staged
    return None, False


def _copy_if_conflict(held: Held) -> None:
    """Commands edit a conflict where it is kept, and an undo must be able to go back on that."""
    if held.left == HELD_CONFLICT.decode() and (version := version_of(held)):
        with contextlib.suppress(OSError):
            install(_copy_of(held), version)


def _copy_of(held: Held) -> str:
    return f"{parent_of(held.kept)}/conflict-{held.mark}"


def _as_it_was(held: Held) -> Held:
    """Give an edited conflict its earlier text, in a new file, as the old one may be mounted."""
    if version_of(held) or not (version := version_of(held._replace(kept=_copy_of(held)))):
        return held
    kept = f"{parent_of(held.kept)}/{os.urandom(6).hex()}-{name_of(held.path)[:100]}"
    install(kept, version)
    return held._replace(kept=kept)


def _was_let_in(held: Held) -> bool:
    present = DiskTree().version(held.path)
    return present is not None and fingerprint_of(present) == held.mark


def _is_in_index(held: Held, indexes: Callable[[str], bytes]) -> bool:
    from cerco.core.git.index_marks import indexes_of

    blobs = blob_names(version) if (version := version_of(held)) else set()
    folders = (folder for folder, _ in indexes_of(held.path, Disk()))
    return any(blob in indexes(folder) for folder in folders for blob in blobs)


def _index_files(git_folder: str) -> bytes:
    """The content of its index, with the next one if git is writing that."""
    from cerco.core.git.index_marks import whole_index

    # In this order, the rename of one to the other cannot hide both.
    return b"".join(whole_index(git_folder, name) for name in ("index.lock", "index"))


def _has_stand_in(held: Held, path: str) -> bool:
    present = DiskTree().version(path)
    return present is not None and os.fsdecode(present.content) == held.left


def remove_stand_in(held: Held) -> bool:
    """Returns False if something else is there, or the stand-in cannot be removed."""
    with contextlib.suppress(OSError), open_folder(parent_of(held.path)) as folder:
        if _has_stand_in(held, held.path):
            fs.unlink(name_of(held.path), dir_fd=folder)
            return True
    return False


def version_of(held: Held) -> Version | None:
    """The agent's version, or None if the quarantine no longer has what was judged."""
    version = DiskTree(is_contested=False).version(held.kept)
    is_usable = version and version.kind != "other" and fingerprint_of(version) == held.mark
    return version if is_usable else None


def with_earlier_settings(
    earlier: Held, left: Version, wanted: Version
) -> tuple[Version, str] | None:
    """A config that also has the settings that are held already, and the reason against them all.

    `left` is what the host has now. None if there is nothing to add.
    """
    if wanted.kind != "file" or (old := version_of(earlier)) is None:
        return None
    try:
        text = os.fsdecode(wanted.content)
        new = gitconfig.parse(text)
        present = set(gitconfig.parse(os.fsdecode(left.content)))
        settled = {*new, *present, *gitconfig.parse(earlier.left or "")}
        set_anew = {each.name for each in new if each not in present and each.key not in _LISTS}
        waiting = [
            each
            for each in gitconfig.parse(os.fsdecode(old.content))
            if each not in settled and each.name not in set_anew
        ][-_MOST_SETTINGS:]
        content = os.fsencode(gitconfig.rewrite(text, (), waiting))
    except ValueError:
        return None
    if not waiting or len(content) > LARGEST_JUDGED:
        return None
    reason = reason_against([*waiting, *present.symmetric_difference(new)])
    return wanted._replace(content=content), reason


def install(path: str, version: Version) -> None:
    """Put a version at a path, in one step and through no link."""
    with open_folder(parent_of(path), create=True) as folder:
        if version.kind == "file":
            replace_file(name_of(path), version.content, dir_fd=folder, mode=version.mode & 0o777)
            return
        if sys.platform == "win32":
            raise ChangesError(
                f"{printable(path)} is a link, which Cerco does not make on Windows."
            )
        draft = draft_name()
        os.symlink(os.fsdecode(version.content), draft, dir_fd=folder)
        fs.rename(draft, name_of(path), src_dir_fd=folder, dst_dir_fd=folder)


def _merged_config(held: Held, present: bytes, wanted: bytes) -> bytes:
    """Apply a config's held change to its `present` text, which git may have added to since."""
    if os.fsdecode(present) == held.left:
        return wanted
    try:
        left, new = gitconfig.parse(held.left or ""), gitconfig.parse(os.fsdecode(wanted))
        text = os.fsdecode(present)
        added = [each for each in new if each not in (*left, *gitconfig.parse(text))]
        return os.fsencode(gitconfig.rewrite(text, set(left).difference(new), added))
    except ValueError as error:
        raise ChangesError(
            f"cannot merge {printable(held.kept)} into {printable(held.path)}: {error}."
        ) from None
