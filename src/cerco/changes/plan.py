"""Fitting recorded edits to the workspace as it is now. This only looks; `journal` acts."""

import os
import stat
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from cerco.changes.boundary import Boundary
from cerco.changes.entries import (
    LEFT_OUT,
    Edit,
    Entry,
    folder_of,
    folders_above,
    in_order,
    is_folder,
    is_same,
    joined,
)
from cerco.changes.errors import ConflictError
from cerco.changes.objects import Objects
from cerco.changes.progress import Progress
from cerco.changes.protected import held_back
from cerco.changes.reader import Reader
from cerco.changes.store import Store
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.text import quoted

Conflicts = Literal["stop", "skip", "overwrite"]
Stamp = tuple[int, int, int, int]


class Plan(NamedTuple):
    edits: list[Edit]  # each `before` is what is there now
    stamps: dict[bytes, Stamp]  # to notice an edit that comes after this look
    done: list[Edit]  # the workspace already is as these would leave it
    protected: list[bytes]
    occupied: list[bytes]  # folders that stay, for what they hold and Cerco must not touch
    conflicts: list[bytes]  # skipped
    milder: Sequence[bytes] = ()  # git configs that get only their inert settings


def stamp_of(status: os.stat_result) -> Stamp:
    """Without the change time, which a rename moves."""
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def select(edits: Sequence[Edit], paths: Iterable[bytes]) -> list[Edit]:
    """Those at or beneath the paths, with the new folders that they need. No path means all."""
    chosen: set[bytes] = set()
    for path in paths:
        found = [e for e in edits if not path or (e.path + b"/").startswith(path + b"/")]
        if not found:
            name = quoted(os.fsdecode(path) or ".")
            raise UsageError(f"there is no change at {name}. See `cerco diff --stat`.")
        above = set(folders_above(path))
        needed = (edit for edit in edits if edit.path in above and edit.makes_folder)
        chosen.update(edit.path for edit in (*found, *needed))
    return [edit for edit in edits if edit.path in chosen or not chosen]


def make_plan(
    store: Store, wanted: list[Edit], boundary: Boundary, conflicts: Conflicts, *, is_original: bool
) -> Plan:
    with Progress("checking", len(wanted)) as progress, store.cursor() as cursor:
        # What is overwritten must be kept, so that this too can be undone.
        objects = store.objects if conflicts == "overwrite" else None
        reader = Reader(cursor, objects, lambda size: progress.advance(0, size))
        fitting = _Fitting(reader, boundary, progress)
        if conflicts == "overwrite":
            wanted = fitting.with_whatever_is_in_the_way(wanted)
        protected = held_back(wanted, boundary, store.objects, is_original=is_original)
        milder = {path: content for path, content in protected.items() if content is not None}
        wanted = [_with_content(edit, milder.get(edit.path), store.objects) for edit in wanted]
        plan = fitting.fit(wanted, protected.keys() - milder.keys())._replace(milder=sorted(milder))
    if plan.conflicts and conflicts != "skip":
        raise ConflictError([os.fsdecode(path) or "." for path in plan.conflicts])
    return plan


def _with_content(edit: Edit, content: bytes | None, objects: Objects) -> Edit:
    if content is None or edit.after is None:
        return edit
    return edit._replace(after=edit.after._replace(size=len(content), digest=objects.put(content)))


class _Fitting:
    def __init__(self, reader: Reader, boundary: Boundary, progress: Progress) -> None:
        self._reader, self._boundary, self._progress = reader, boundary, progress
        self._seen: dict[bytes, Entry | None] = {}
        self._stamps: dict[bytes, Stamp] = {}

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
            if is_same(now := self._now(edit.path), edit.after):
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
