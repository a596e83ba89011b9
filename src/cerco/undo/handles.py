"""What `Sandbox.checkpoint` and `Sandbox.changes` return."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from cerco.core.host import fs
from cerco.core.host.text import native, quoted
from cerco.errors import ChangesError, UsageError
from cerco.undo import run_recording
from cerco.undo.compare import compare
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, folder_of, is_file, is_same, tree_named
from cerco.undo.locking import working_on
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

if TYPE_CHECKING:
    from cerco.undo.change import Change
    from cerco.undo.plan import Action

Path = str | os.PathLike[str]
Conflicts = Literal["stop", "skip", "overwrite"]


class Changes:
    """The paths that differ between two moments, as `Change`s. Later edits do not alter it.

    Each method takes paths, relative to the workspace, to act on only those and what is in them.
    A path that was edited since raises `ConflictError` and nothing changes, unless `conflicts` is
    "skip" or "overwrite".
    """

    def __init__(
        self,
        store: CheckpointStore,
        run: RunRecord,
        edits: Sequence[Edit],
        remarks: Sequence[str] = (),
        *,
        spares_yours: bool = False,
        since: int = 0,
    ) -> None:
        """With `spares_yours`, an undo leaves what is known to be the person's work.

        `since` is the time of the first moment, unless that is the run's start.
        """
        self._since = since or run.started - 1
        self.run = run.id
        self.remarks = tuple(remarks)  # after an apply or undo: what it left out, and why
        self._store, self._record, self._edits = store, run, Edits.of(edits)
        self._spares_yours = spares_yours and run.kind == "checkpoint"
        self._described: list[Change] | None = None

    def __len__(self) -> int:
        return len(self._edits)

    def __iter__(self) -> Iterator["Change"]:
        if self._described is None:
            self._described = list(one_by_one(self))
        return iter(self._described)

    def __repr__(self) -> str:
        return f"<Changes of {self.run}: {len(self)} paths>"

    def patch(self) -> bytes:
        """A patch for `git apply`, of all that git can express."""
        from cerco.undo.patch import patch_of

        boundary = run_recording.boundary_of(self._store, self._record)
        with contextlib.closing(self._store.another().objects) as objects:
            return b"".join(patch_of(zip(self._edits, self, strict=True), boundary, objects))

    def apply(self, *paths: Path, conflicts: Conflicts = "stop") -> "Changes":
        """Make the workspace as these changes leave it. Returns what that changed."""
        return self._install("apply", paths, conflicts)

    def undo(self, *paths: Path, conflicts: Conflicts = "stop") -> "Changes":
        """Make the workspace as it was before them. Returns what that changed."""
        return self._install("undo", paths, conflicts)

    def discard(self, *paths: Path) -> None:
        """Drop these changes: a review's are never applied, and any others are undone."""
        if self._record.kind != "review":
            self.undo(*paths)
            return
        from cerco.undo.actions import without
        from cerco.undo.audit import log_action
        from cerco.undo.plan import select

        backward = select(self._edits.backward(), self._relative(paths))
        store = self._store.another()
        with working_on(store, "discard the changes"):
            run = store.load(self.run)
            edits = run_recording.waiting(store, run, backward.backward())
            if run_recording.is_unread(store, run):
                from cerco.undo.overlay import take_out

                # Once a file is gone from the overlay, that shows the old one or else a deletion.
                files = [edit for edit in edits if is_file(edit.after)]
                ends = [*edits, *(edit._replace(after=None) for edit in files)]
                store.save(without(store, run, ends))
                take_out(store, run, files)
            else:
                store.save(without(store, run, edits))
            if edits:
                log_action(store, "discard", run.id, paths=len(edits))

    def _install(
        self, kind: Literal["apply", "undo"], paths: Sequence[Path], conflicts: Conflicts
    ) -> "Changes":
        from cerco.core.git.index_marks import stop_skipping_in
        from cerco.undo.actions import install, remarks

        if conflicts not in ("stop", "skip", "overwrite"):
            raise UsageError(
                f'conflicts is {quoted(str(conflicts))}. Choose "stop", "skip" or "overwrite".'
            )
        store = self._store.another()
        with working_on(store, f"{kind} the changes"):
            action = self._action(store, kind, paths, conflicts)
            record, plan = install(store, action)
            warnings = _on_discarded(store, action.run, plan.edits) if kind == "apply" else []
        if sys.platform == "linux":
            for edit in plan.edits:
                if edit.path.endswith(b"/index"):
                    stop_skipping_in(f"{store.workspace}/{os.fsdecode(folder_of(edit.path))}")
        return Changes(store, record, plan.edits, [*warnings, *remarks(plan)])

    def _action(
        self,
        store: CheckpointStore,
        kind: Literal["apply", "undo"],
        paths: Sequence[Path],
        conflicts: Conflicts,
    ) -> "Action":
        from cerco.undo.authors import PersonsChanges, find_persons_changes
        from cerco.undo.plan import Action, select
        from cerco.undo.protected import EditOrigin

        run = store.load(self.run) if self._edits else store.find(self.run) or self._record
        whole = self._wanted(store, run, kind)
        named = self._relative(paths)
        edits = select(whole, named)
        yours = PersonsChanges()
        if self._spares_yours and kind == "undo" and conflicts != "overwrite":
            found = find_persons_changes(store, run, self._edits)
            yours = PersonsChanges(found.paths - {*named}, found.repositories - {*named})
        origin = EditOrigin(
            is_original=kind == "undo" and self._record.is_original,
            vouched=run.vouched,
            whole=whole,
            is_review=kind == "apply" and run.kind == "review",
            named=named,
            notes_judged=run.notes_judged,
        )
        if run.kind != "review":  # it may have ended since these edits were read
            run = run._replace(ended=self._record.ended)
        return Action(kind, run, self._since, edits, origin, conflicts, yours)

    def _wanted(self, store: CheckpointStore, run: RunRecord, kind: str) -> Edits:
        if run.kind != "review":
            if kind == "undo":
                return self._edits.backward()
            return Edits(edit._replace(is_contested=False) for edit in self._edits)
        if kind == "apply":
            edits = run_recording.waiting(store, run, self._edits)
            if self._edits and not edits and not run.applied:
                raise ChangesError("these changes were discarded, so they cannot be applied.")
            return edits
        # With nothing left waiting, an undo can only mean all that was applied.
        mine = {edit.path for edit in self._edits}
        applied = [e for e in store.objects.edits(run.applied) if e.path in mine or not mine]
        return Edits(edit.reversed() for edit in applied if not is_same(edit.before, edit.after))

    def _relative(self, paths: Sequence[Path]) -> list[bytes]:
        return [relative_path(path, self._store.workspace) for path in paths]


def _on_discarded(store: CheckpointStore, review: RunRecord, applied: Edits) -> list[str]:
    from cerco.undo.discarded import left_in_git

    # A held edit counts as discarded too, but stays in the review and has its own remark.
    remaining = store.objects.edits(review.edits)
    dropped = [e for e in store.objects.edits(review.discarded) if not remaining.at(e.path)]
    return left_in_git(store, dropped, applied, f"cerco undo {review.id}")


def one_by_one(changes: Changes) -> Iterator["Change"]:
    """Iterates over the changes without keeping them, for a list that may be long."""
    from cerco.undo.change import describe_each

    store, run = changes._store.another(), changes._record
    with contextlib.closing(store.objects) as objects:
        yield from describe_each(
            changes._edits, run_recording.boundary_of(store, run), objects, run
        )


def relative_path(path: Path, workspace: str) -> bytes:
    if not isinstance(path, str | os.PathLike) or not (text := native(os.fsdecode(path))):
        raise UsageError(f"{quoted(repr(path))} is not a path. Give each as its own argument.")
    relative = fs.path.relpath(fs.path.join(workspace, text), workspace)
    if f"{relative}/".startswith("../"):
        raise UsageError(f"{quoted(text)} is outside the workspace. Name a path inside it.")
    return b"" if relative == "." else os.fsencode(relative)


class Checkpoint:
    """A moment to which the workspace can return."""

    def __init__(self, store: CheckpointStore, run: RunRecord, tree: str) -> None:
        self.run = run.id
        self._store, self._tree, self._time = store, tree, time.time_ns()

    def __repr__(self) -> str:
        return f"<Checkpoint in {self.run}>"

    def changes(self) -> Changes:
        """From that moment until now, or until the sandbox closed."""
        store = self._store.another()
        with working_on(store, "look for changes"):
            run = store.load(self.run)
            ended = run.ended or time.time_ns()
            if run.state == "running":
                edits = run_recording.edits_since(store, run, self._tree)
            else:
                trees = tree_named(self._tree), tree_named(run.last_tree)
                edits = compare(store.objects, *trees, run).edits
            run_recording.retain_objects(store, run, edits)
            is_original = bool(edits) and run_recording.is_as_safe_as_the_start(
                store, run, self._tree
            )
        run = run._replace(is_original=is_original, ended=ended)
        return Changes(store, run, edits, since=self._time)

    def undo(self, *paths: Path, conflicts: Conflicts = "stop") -> Changes:
        """Return to that moment. Returns what that changed, which can be undone in turn."""
        return self.changes().undo(*paths, conflicts=conflicts)

    def discard(self, *paths: Path) -> None:
        """Drop the changes made since, as `undo` does."""
        self.changes().discard(*paths)

    def apply(self, *paths: Path, conflicts: Conflicts = "stop") -> Changes:
        """Keep the changes made since. Unless they were undone, they are in place already."""
        return self.changes().apply(*paths, conflicts=conflicts)
