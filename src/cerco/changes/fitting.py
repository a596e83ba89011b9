"""Fitting recorded edits to the workspace as it is now."""

import os
import stat
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cerco.changes.boundary import Boundary
from cerco.changes.entries import (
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
)
from cerco.changes.git_index import staged_by
from cerco.changes.objects import Objects
from cerco.changes.progress import Progress
from cerco.changes.reader import Reader
from cerco.changes.repositories import Repositories, loses_an_object
from cerco.host import fs

Stamp = tuple[int, int, int, int]


class Plan(NamedTuple):
    edits: list[Edit]  # each `before` is what is there now
    stamps: dict[bytes, Stamp]  # to notice an edit that comes after this look
    done: list[Edit]  # the workspace already is as these would leave it
    protected: list[bytes]
    occupied: list[bytes]  # folders that stay, for what they hold and Cerco must not touch
    conflicts: list[bytes]  # skipped
    milder: Sequence[bytes] = ()  # git configs that get only their inert settings
    spared: Sequence[bytes] = ()  # git objects that stay, as later work may need them
    untouched: Sequence[bytes] = ()  # git folders that are skipped whole
    doubted: Sequence[bytes] = ()  # conflicts that may be the only copy of what was left out
    vouched: Sequence[str] = ()  # marks of the person's protected versions that this overwrites


def stamp_of(status: os.stat_result) -> Stamp:
    """Without the change time, which a rename moves."""
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


class Fitting:
    def __init__(self, reader: Reader, boundary: Boundary, progress: Progress) -> None:
        self._reader, self._boundary, self._progress = reader, boundary, progress
        self._seen: dict[bytes, Entry | None] = {}
        self._stamps: dict[bytes, Stamp] = {}
        self._refreshes: set[bytes] = set()  # indexes whose edits would stage nothing new

    def _now(self, path: bytes) -> Entry | None:
        if path not in self._seen:
            if self._boundary.is_left_out(path):
                self._seen[path] = LEFT_OUT
            else:
                self._seen[path], status = self._reader.observe(path)
                if status:
                    self._stamps[path] = stamp_of(status)
        return self._seen[path]

    def _inside(self, folder: bytes) -> list[bytes]:
        return [joined(folder, name) for name in self._reader.cursor.names(folder)]

    def past_a_refresh(self, edit: Edit, git: Repositories, objects: Objects) -> Edit:
        """An edit of git's index, as if no `git status` had rewritten that."""
        path = edit.path
        if not path.endswith(b"/index") or edit.is_contested or git.home_of(path) is None:
            return edit
        if not is_file(now := self._now(path)) or is_same(now, edit.before):
            return edit
        # This version may be replaced, so it is kept.
        now, status = Reader(self._reader.cursor, objects, lambda size: None).observe(path)
        if status is None or (staged := staged_by(edit.before, objects)) is None:
            return edit
        self._seen[path], self._stamps[path] = now, stamp_of(status)
        present, wanted = staged_by(now, objects), staged_by(edit.after, objects)
        if present == staged:
            return edit._replace(before=now)
        if wanted is not None and wanted in (present, staged):
            self._refreshes.add(path)
        return edit

    def moved_on(
        self, wanted: list[Edit], whole: Sequence[Edit], git: Repositories, since: int
    ) -> set[bytes]:
        """The git folders that would lose objects, and hold more than these edits account for."""
        homes = {edit.path: git.home_of(edit.path) for edit in whole}
        losing = {
            home
            for edit in wanted
            if (home := homes.get(edit.path)) is not None and loses_an_object(edit, home, ())
        }
        chosen = {edit.path for edit in wanted}
        found = {home for path, home in homes.items() if path not in chosen}
        found.update(
            homes[path]
            for path, before, after, is_contested in wanted
            if homes.get(path) in losing and not is_same(now := self._now(path), after)
            if is_contested or not is_same(now, before)
        )
        return {
            home
            for home in losing
            if home in found or not chosen.issuperset(git.written_since(home, since))
        }

    def without_torn_repositories(self, plan: Plan, wanted: list[Edit], git: Repositories) -> Plan:
        """Half of the changes to a git folder would corrupt it."""
        torn = {home for path in plan.conflicts if (home := git.home_of(path)) is not None}
        if not torn:
            return plan

        def elsewhere(paths: Iterable[bytes]) -> list[bytes]:
            return [path for path in paths if git.home_of(path) not in torn]

        rest = [edit for edit in wanted if git.home_of(edit.path) not in torn]
        smaller = self.fit(rest, set(elsewhere(plan.protected)))
        return smaller._replace(
            conflicts=sorted({*plan.conflicts, *smaller.conflicts}),
            milder=elsewhere(plan.milder),
            spared=elsewhere(plan.spared),
            untouched=sorted(torn),
        )

    def with_whatever_is_in_the_way(self, wanted: list[Edit]) -> list[Edit]:
        """The same ends from the present state, with missing folders and new files seen to."""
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
        return in_order(edit for edit in edits if edit.before != LEFT_OUT or edit.after)

    def fit(self, wanted: list[Edit], protected: set[bytes]) -> Plan:
        edits: dict[bytes, Edit] = {}
        occupied: set[bytes] = set()
        done, conflicts = [], set()
        for edit in wanted:
            self._progress.advance()
            if edit.path in protected:
                continue
            if is_same(now := self._now(edit.path), edit.after) or edit.path in self._refreshes:
                done.append(edit)
            elif edit.is_contested or now == LEFT_OUT or not is_same(now, edit.before):
                conflicts.add(edit.path)
            else:
                edits[edit.path] = Edit(edit.path, now, edit.after)
        for edit in [edit for edit in reversed(edits.values()) if edit.removes_folder]:
            staying = [path for path in self._inside(edit.path) if path not in edits]
            strangers = {
                path
                for path in staying
                if path not in protected and path not in occupied and self._now(path) != LEFT_OUT
            }
            if staying:
                del edits[edit.path]
                conflicts |= strangers
                (conflicts if strangers or edit.after else occupied).add(edit.path)
        for edit in list(edits.values()):
            above = folder_of(edit.path)
            if edit.after and not is_folder(
                edits[above].after if above in edits else self._now(above)
            ):
                del edits[edit.path]
                conflicts.add(edit.path)
        return Plan(
            list(edits.values()),
            self._stamps,
            done,
            sorted(protected),
            sorted(occupied),
            sorted(conflicts),
        )
