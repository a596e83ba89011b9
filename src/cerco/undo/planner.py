"""Compares recorded edits with the workspace as it is now, to find those that can be made."""

import heapq
import os
import stat
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from cerco.core.host import fs
from cerco.undo import budget
from cerco.undo.boundary import Boundary
from cerco.undo.branches import is_round_trip
from cerco.undo.edits import Edits
from cerco.undo.entries import (
    LEFT_OUT,
    Edit,
    Entry,
    folder_of,
    folders_above,
    in_order,
    is_file,
    is_folder,
    is_same,
    joined,
    order_of,
)
from cerco.undo.git_index import is_only_marked, staged_by
from cerco.undo.objects import Objects
from cerco.undo.progress import ProgressBar
from cerco.undo.reader import Reader
from cerco.undo.refusals import Hold, Replacement
from cerco.undo.remakeable import Remakeable
from cerco.undo.repositories import Repositories, loses_an_object
from cerco.undo.runs import RunRecord

_MOST_REMEMBERED = 10_000
_LARGEST_LOG = 64 << 20


class EditPlan(NamedTuple):
    """The edits that an apply or undo makes, and the paths that it leaves, by the reason."""

    edits: Edits  # each `before` is what is there now
    stamps: Sequence[int]  # one for each edit, to notice a change that comes after this look
    done: Sequence[Edit]  # the workspace already is as these would leave it
    protected: list[bytes]
    occupied: list[bytes]  # folders that stay, for what they hold and Cerco must not touch
    conflicts: list[bytes]  # skipped
    milder: Sequence[bytes] = ()  # git configs that get only their inert settings
    spared: Sequence[bytes] = ()  # git objects that stay, as later work may need them
    untouched: Sequence[bytes] = ()  # git folders that are skipped whole
    doubted: Sequence[bytes] = ()  # conflicts that may be the only copy of what was left out
    yours: Sequence[bytes] = ()  # kept, as the person changed them
    vouched: Sequence[str] = ()  # the person's protected versions that this overwrites
    holds: Sequence[Hold] = ()  # a review's versions that are held for the person
    released: Sequence[bytes] = ()  # paths at which this ends the holding of a version
    replaced: Sequence[Replacement] = ()  # judged files that a review's edits replace


def stable_stamp(status: os.stat_result) -> int:
    """Identifies a version of a file without its change time, which a rename moves."""
    return hash((status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns))


def _with_known_attributes(after: Entry | None, now: Entry | None) -> Entry | None:
    """Format 1 recorded no attributes, so such a file keeps those that it has now."""
    if now and after and after.attributes is None and is_file(now) and is_file(after):
        return after._replace(attributes=now.attributes)
    return after


class Planner:
    def __init__(
        self, reader: Reader, boundary: Boundary, run: RunRecord, progress: ProgressBar
    ) -> None:
        self._has_budget, self._unrecorded = run.has_budget, set(map(os.fsencode, run.unrecorded))
        self._reader, self._boundary, self._progress = reader, boundary, progress
        self._seen: dict[bytes, tuple[Entry | None, int]] = {}  # each with its stamp
        self._refreshes: set[bytes] = set()  # indexes whose edits would stage nothing new

    def _now(self, path: bytes) -> Entry | None:
        return self._look(path)[0]

    def _look(self, path: bytes) -> tuple[Entry | None, int]:
        if self._boundary.is_left_out(path):
            return LEFT_OUT, 0
        if path not in self._seen:
            if len(self._seen) > _MOST_REMEMBERED:
                self._seen.clear()
            entry, status = self._reader.observe(path)
            self._seen[path] = entry, stable_stamp(status) if status else 0
        return self._seen[path]

    def _is_left_out(self, path: bytes) -> bool:
        status = self._reader.cursor.look(path) if self._has_budget else None
        is_large = path in self._unrecorded or (status and status.st_size > budget.LARGEST_FILE)
        return bool(is_large) or self._now(path) == LEFT_OUT

    def is_edited(self, edit: Edit | None) -> bool:
        """Whether the person has changed its path since it was recorded."""
        if edit is None:
            return False
        return edit.is_contested or not is_same(self._now(edit.path), edit.before)

    def _inside(self, folder: bytes) -> list[bytes]:
        return [joined(folder, name) for name in self._reader.cursor.names(folder)]

    def past_a_refresh(self, edit: Edit, git: Repositories, objects: Objects) -> Edit:
        """Adjusts an edit of git's index, so that a `git status` since then is no conflict."""
        path = edit.path
        if not path.endswith(b"/index") or edit.is_contested or git.git_folder_of(path) is None:
            return edit
        if not is_file(now := self._now(path)) or is_same(now, edit.before):
            return edit
        # This version may be replaced, so it is kept.
        now, status = Reader(self._reader.cursor, objects, lambda size: None).observe(path)
        folder = f"{self._boundary.workspace}/{os.fsdecode(folder_of(path))}"
        if status is None or (staged := staged_by(edit.before, objects, [folder])) is None:
            return edit
        self._seen[path] = now, stable_stamp(status)
        present, wanted = (staged_by(side, objects, [folder]) for side in (now, edit.after))
        if present == staged or (present and is_only_marked(folder, edit.before, now, objects)):
            return edit._replace(before=now)
        if wanted is not None and wanted in (present, staged):
            self._refreshes.add(path)
        return edit

    def past_a_round_trip(self, edit: Edit, git: Repositories, objects: Objects) -> Edit:
        """Adjusts an edit of HEAD's reflog, so that a switch away and back is no conflict."""
        path, before = edit.path, edit.before
        if not path.endswith(b"/logs/HEAD") or edit.is_contested or git.git_folder_of(path) is None:
            return edit
        if not (before and is_file(before)) or not self.is_edited(edit):
            return edit
        now, status = Reader(self._reader.cursor, objects, lambda size: None).observe(path)
        if not (now and status and is_file(now)) or not before.size < now.size <= _LARGEST_LOG:
            return edit
        if not is_round_trip(*(b"".join(objects.chunks(side)) for side in (before, now))):
            return edit
        self._seen[path] = now, stable_stamp(status)
        return edit._replace(before=now)

    def repositories_in_use(
        self, wanted: Sequence[Edit], whole: Sequence[Edit], git: Repositories, since: int
    ) -> set[bytes]:
        """Returns the git folders that would lose objects which other work may still need."""
        folders = {e.path: each for e in whole if (each := git.git_folder_of(e.path)) is not None}
        in_git = [edit for edit in wanted if edit.path in folders] if folders else []
        chosen = {edit.path for edit in in_git}
        losing = {folders[e.path] for e in in_git if loses_an_object(e, folders[e.path], ())}
        with_other_work = {folder for path, folder in folders.items() if path not in chosen}
        for edit in in_git:
            is_due = folders[edit.path] in losing and not is_same(self._now(edit.path), edit.after)
            if is_due and self.is_edited(edit):
                with_other_work.add(folders[edit.path])
        return {
            folder
            for folder in losing
            if folder in with_other_work or not chosen.issuperset(git.written_since(folder, since))
        }

    def without_torn_repositories(
        self, plan: EditPlan, wanted: Sequence[Edit], git: Repositories
    ) -> EditPlan:
        """Skips all of a git folder that has a conflict, as half its edits would corrupt it."""
        torn = {
            git_folder
            for path in plan.conflicts
            if (git_folder := git.git_folder_of(path)) is not None
        }
        if not torn:
            return plan

        def elsewhere(paths: Iterable[bytes]) -> list[bytes]:
            return [path for path in paths if git.git_folder_of(path) not in torn]

        rest = Edits(edit for edit in wanted if git.git_folder_of(edit.path) not in torn)
        smaller = self.fit(rest, set(elsewhere(plan.protected)))
        return smaller._replace(
            conflicts=sorted({*plan.conflicts, *smaller.conflicts}),
            milder=elsewhere(plan.milder),
            spared=elsewhere(plan.spared),
            untouched=sorted(torn),
        )

    def with_what_can_be_made_again(self, wanted: Edits, objects: Objects) -> Edits:
        """A folder that goes takes its caches and build folders along, which are then recorded."""
        remakeable, cursor = Remakeable(self._boundary.workspace), self._reader.cursor
        pending = [
            path
            for edit in wanted
            if edit.removes_folder and is_folder(self._now(edit.path))
            for path in self._inside(edit.path)
            if not wanted.at(path) and is_folder(self._now(path))
            if remakeable.covers(path, cursor.names(path))
        ]
        if not pending:
            return wanted
        storing = Reader(cursor, objects, self._progress.add_bytes)

        def removals() -> Iterator[Edit]:
            pending.sort(key=order_of, reverse=True)
            while pending:
                path = pending.pop()
                now = None if self._boundary.is_left_out(path) else storing.observe(path)[0]
                if now and now != LEFT_OUT:
                    yield Edit(path, now, None)
                    pending.extend(reversed(self._inside(path)) if is_folder(now) else ())

        return Edits(heapq.merge(wanted, removals(), key=lambda edit: order_of(edit.path)))

    def with_whatever_is_in_the_way(self, wanted: Sequence[Edit]) -> Edits:
        """Rewrites the edits to start from what is there now, whatever must be made or removed."""
        ends = {edit.path: edit.after for edit in wanted}
        for edit in wanted:
            for folder in folders_above(edit.path) if edit.after else ():
                if folder in ends or is_folder(self._now(folder)):
                    break
                ends[folder] = Entry(stat.S_IFDIR | 0o755, uid=fs.geteuid(), gid=fs.getegid())
        pending = list(reversed(ends))
        while pending:
            path = pending.pop()
            if not is_folder(ends[path]) and is_folder(self._now(path)):
                added = [each for each in self._inside(path) if each not in ends]
                ends.update(dict.fromkeys(added))
                pending += added
        edits = (Edit(path, self._now(path), after) for path, after in ends.items())
        return Edits(in_order(edit for edit in edits if edit.before != LEFT_OUT or edit.after))

    def fit(self, wanted: Sequence[Edit], protected: set[bytes]) -> EditPlan:
        """Sorts the edits into possible, done and conflicting. The `protected` paths stay."""
        stamps = array("q")
        conflicts: set[bytes] = set()
        done = bytearray(len(wanted))

        def possible() -> Iterator[Edit]:
            for number, (path, before, after, is_contested) in enumerate(wanted):
                self._progress.advance()
                if path in protected:
                    continue
                now, stamp = self._look(path)
                if is_same(now, after) or path in self._refreshes:
                    done[number] = True
                elif is_contested or now == LEFT_OUT or not is_same(now, before):
                    conflicts.add(path)
                else:
                    stamps.append(stamp)
                    yield Edit(path, now, _with_known_attributes(after, now))

        edits = Edits(possible())
        dropped, occupied = self._blocked(edits, protected, conflicts)
        if dropped:
            pairs = zip(edits, stamps, strict=True)
            stamps = array("q", (stamp for edit, stamp in pairs if edit.path not in dropped))
            edits = Edits(edit for edit in edits if edit.path not in dropped)
        return EditPlan(
            edits,
            stamps,
            Edits(compress(wanted, done)) if any(done) else (),
            sorted(protected),
            sorted(occupied),
            sorted(conflicts),
        )

    def _blocked(
        self, edits: Edits, protected: set[bytes], conflicts: set[bytes]
    ) -> tuple[set[bytes], set[bytes]]:
        """Returns the paths that their folders rule out, and those of them that are no conflict."""
        dropped: set[bytes] = set()
        occupied: set[bytes] = set()
        for edit in reversed(edits):
            inside = self._inside(edit.path) if edit.removes_folder else ()
            staying = [path for path in inside if path in dropped or not edits.at(path)]
            strangers = {
                path
                for path in staying
                if path not in protected and path not in occupied and not self._is_left_out(path)
            }
            if staying:
                dropped.add(edit.path)
                conflicts |= strangers
                (conflicts if strangers or edit.after else occupied).add(edit.path)
        will_be_a_folder: dict[bytes, bool] = {}
        for path, before, after, _ in edits:
            above = folder_of(path)
            if after and path not in dropped:
                if above not in will_be_a_folder:
                    will_be_a_folder[above] = is_folder(self._now(above))
                if not will_be_a_folder[above]:
                    dropped.add(path)
                    conflicts.add(path)
            if is_folder(before) or is_folder(after):
                will_be_a_folder[path] = is_folder(before if path in dropped else after)
        return dropped, occupied
