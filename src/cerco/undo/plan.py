"""Decides which recorded edits an apply or undo makes. It changes nothing; `journal` does that.

`_Planning.run` has the steps in order. `planner` answers what the workspace holds now, and
`protected` what must not be written.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from cerco.core.host.text import quoted
from cerco.errors import ChangesError, UsageError
from cerco.undo.authors import PersonsChanges
from cerco.undo.boundary import Boundary
from cerco.undo.branches import switched_since
from cerco.undo.cursor import TreeCursor
from cerco.undo.edits import Edits
from cerco.undo.entries import LEFT_OUT, Edit, Entry, folders_above, is_same
from cerco.undo.errors import ConflictError, OtherBranchError, shown
from cerco.undo.objects import Objects
from cerco.undo.planner import EditPlan, Planner
from cerco.undo.progress import ProgressBar
from cerco.undo.protected import EditJudge, EditOrigin, HeldBack, fingerprint_of_entry, held_back
from cerco.undo.reader import Reader
from cerco.undo.refusals import Refusals
from cerco.undo.repositories import Repositories, loses_an_object
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore


class Action(NamedTuple):
    """An apply or an undo, as it was asked for."""

    kind: Literal["apply", "undo"]
    run: RunRecord  # from which the edits stem
    since: int  # they stem from the part of it after this time
    edits: Edits
    origin: EditOrigin
    conflicts: Literal["stop", "skip", "overwrite"]
    yours: PersonsChanges


def select(edits: Sequence[Edit], paths: Iterable[bytes]) -> Edits:
    """Keeps the edits at or beneath the paths, and the new folders above. No path means all."""
    named = dict.fromkeys(paths)
    if not named:
        return Edits.of(edits)
    above = {folder for path in named for folder in folders_above(path)}
    found: set[bytes] = set()

    def is_chosen(edit: Edit) -> bool:
        covering = named.keys() & (edit.path, *folders_above(edit.path))
        found.update(covering)
        return bool(covering) or (edit.path in above and edit.makes_folder)

    chosen = Edits(filter(is_chosen, edits))
    for path in named:
        if path not in found:
            name = quoted(os.fsdecode(path) or ".")
            raise UsageError(f"there is no change at {name}. See `cerco diff --stat`.")
    return chosen


def make_plan(store: CheckpointStore, action: Action) -> EditPlan:
    with ProgressBar("checking", len(action.edits)) as progress, store.cursor() as cursor:
        plan = _Planning(store, action, cursor, progress).run()
    if plan.conflicts and action.conflicts != "skip":
        paths = [os.fsdecode(path) or "." for path in plan.conflicts]
        raise ConflictError(paths, bool(plan.doubted))
    return plan


class _Planning:
    """Each step narrows, widens or rewrites `_wanted`, the edits that are still to be made."""

    def __init__(
        self, store: CheckpointStore, action: Action, cursor: TreeCursor, progress: ProgressBar
    ) -> None:
        self._store, self._action, self._wanted = store, action, action.edits
        self._is_forced = action.conflicts == "overwrite"
        # Only in other runs does a contested edit mean that the person wrote there.
        self._doubts_copies = action.run.kind == "checkpoint" and action.run.state != "interrupted"
        self._boundary = Boundary(store.workspace, action.run.boundary)
        # What is overwritten must be kept, so that this too can be undone.
        reader = Reader(cursor, store.objects if self._is_forced else None, progress.add_bytes)
        self._planner = Planner(reader, self._boundary, action.run, progress)
        self._git = Repositories(action.origin.whole, self._boundary, cursor)
        self._protected: HeldBack = {}
        self._vouched: list[str] = []

    def run(self) -> EditPlan:
        run, origin = self._action.run, self._action.origin
        kept = self._leave_persons_changes()
        self._require_the_same_branch()
        recorded = self._wanted
        in_use = self._planner.repositories_in_use(
            recorded, origin.whole, self._git, run.known_until
        )
        if self._is_forced:
            self._wanted = self._planner.with_whatever_is_in_the_way(recorded)
        elif run.kind == "checkpoint":
            self._wanted = self._planner.with_what_can_be_made_again(recorded, self._store.objects)
        spared = self._spare_objects(in_use)
        refusals = self._ask_the_judge(recorded)
        if self._is_forced:
            self._vouch_for_displaced(recorded)
        self._substitute(refusals)
        plan = self._fit(kept, spared, refusals)._replace(vouched=self._vouched)
        if run.kind == "review" or run.review:
            plan = _with_refusals(plan, refusals)
        else:
            plan = plan._replace(holds=refusals.holds)
        return self._with_reasons(plan, kept)

    def _leave_persons_changes(self) -> set[bytes]:
        """Drops their edits, and returns their paths. A `git status` counts as no change."""
        yours, edits = self._action.yours, self._wanted
        kept = {edit.path for edit in edits if yours.covers(edit.path)} if any(yours) else set()
        planner, git, objects = self._planner, self._git, self._store.objects
        self._wanted = Edits(
            planner.past_a_round_trip(planner.past_a_refresh(edit, git, objects), git, objects)
            for edit in edits
            if edit.path not in kept
        )
        return kept

    def _require_the_same_branch(self) -> None:
        """Overwriting cannot settle a conflict that comes from a switch of branch."""
        if self._action.conflicts == "skip":
            return  # a git folder with a conflict is then left whole
        for folder, head in switched_since(self._store.workspace, self._action.run).items():
            if not self._wanted.at(folder + b"/index"):
                continue
            in_folder = (edit for edit in self._wanted if edit.path.startswith(folder + b"/"))
            if edited := [os.fsdecode(e.path) for e in in_folder if self._planner.is_edited(e)]:
                git_folder = f"{self._store.workspace}/{os.fsdecode(folder)}"
                raise OtherBranchError(edited, git_folder, head)

    def _spare_objects(self, in_use: set[bytes]) -> set[bytes]:
        """Leaves git's objects in the repositories that are in use, and returns their paths."""
        if not in_use:
            return set()
        removed = {edit.path for edit in self._wanted if edit.removes_folder}
        spared = set()
        for edit in self._wanted:
            git_folder = self._git.git_folder_of(edit.path)
            if (
                git_folder is not None
                and git_folder in in_use
                and loses_an_object(edit, git_folder, removed)
            ):
                spared.add(edit.path)
        self._wanted = Edits(edit for edit in self._wanted if edit.path not in spared)
        return spared

    def _ask_the_judge(self, recorded: Edits) -> Refusals:
        origin = self._action.origin
        edit_judge = EditJudge(self._wanted, self._boundary, self._store.objects, origin)
        self._protected = edit_judge.held_back()
        if edit_judge.woken and not self._is_forced:
            raise ChangesError(
                "nothing was applied. The changes would have git or an editor act on files that an "
                f"earlier command may have left: {', '.join(map(shown, edit_judge.woken[:10]))}. "
                "Read them, and then remove them or pass --force, which leaves out the changes "
                "that would wake a hook or a config."
            )
        self._vouched += edit_judge.passed
        refusals = Refusals(self._store, edit_judge)
        if origin.is_review:
            refusals.plan(self._protected, lambda path: self._planner.is_edited(recorded.at(path)))
        elif origin.is_original:
            refusals.plan_for_undo()
        return refusals

    def _vouch_for_displaced(self, recorded: Edits) -> None:
        """The person's protected versions that are overwritten must be able to come back."""
        of_the_run = {
            e.path: e.before for e in recorded if self._doubts_copies or not e.is_contested
        }
        displaced = _displaced(self._wanted, of_the_run, self._boundary, self._store.objects)
        for path, fingerprint in displaced.items():
            if self._action.run.state == "running":
                self._protected[path] = None  # a command may have written it
            elif self._protected.get(path, b"") is not None:
                self._vouched.append(fingerprint)

    def _substitute(self, refusals: Refusals) -> None:
        """Gives a refused edit the milder config or the stand-in that it has, if any."""
        protected, objects = self._protected, self._store.objects
        if any(content is not None for content in protected.values()):
            self._wanted = Edits(
                _with_content(e, protected.get(e.path), objects) for e in self._wanted
            )
        if refusals.stand_ins:
            self._wanted = Edits(map(refusals.with_stand_in, self._wanted))

    def _fit(self, kept: set[bytes], spared: set[bytes], refusals: Refusals) -> EditPlan:
        milder = {path for path, content in self._protected.items() if content is not None}
        staying = (self._protected.keys() - milder) | kept
        skips = self._action.conflicts == "skip"
        while True:
            plan = self._planner.fit(self._wanted, staying)
            plan = plan._replace(milder=sorted(milder), spared=sorted(spared))
            if skips:
                plan = self._planner.without_torn_repositories(plan, self._wanted, self._git)
            if not (plan.occupied or (plan.conflicts and skips)):
                return plan
            # The judge took every edit for made. A `.git` that stays may make a repository of a
            # folder that was to be a plain one.
            late = held_back(plan.edits, self._boundary, self._store.objects, self._action.origin)
            more = late.keys() - refusals.stand_ins.keys() - staying
            if not more:
                return plan
            staying |= more

    def _with_reasons(self, plan: EditPlan, kept: set[bytes]) -> EditPlan:
        """Tells the person's paths from the protected ones, and doubted conflicts from the rest."""
        repositories = self._action.yours.repositories
        files = sorted(path for path in kept if repositories.isdisjoint(folders_above(path)))
        plan = plan._replace(
            protected=[path for path in plan.protected if path not in kept],
            yours=files + sorted(repositories - kept) if kept else [],
        )
        if self._doubts_copies and plan.conflicts:
            contested = {edit.path for edit in self._wanted if edit.is_contested}
            plan = plan._replace(doubted=[path for path in plan.conflicts if path in contested])
        return plan


def _with_refusals(plan: EditPlan, refusals: Refusals) -> EditPlan:
    """What is skipped goes on waiting in the review, and so is not held."""
    skipped = {*plan.conflicts, *plan.untouched}
    holds = [
        hold
        for hold in refusals.holds
        if skipped.isdisjoint((hold.path, *folders_above(hold.path)))
    ]
    replaced = [each for each in refusals.replacements() if plan.edits.at(each.path)]
    return plan._replace(holds=holds, replaced=replaced)


def _displaced(
    forced: Edits, of_the_run: dict[bytes, Entry | None], boundary: Boundary, objects: Objects
) -> dict[bytes, str]:
    """Returns fingerprints of what the person put in the way, where an undo would hold it back."""
    foreign = {
        path: before
        for path, before, after, _ in forced
        if before and before != LEFT_OUT and not is_same(before, after)
        if not is_same(before, of_the_run.get(path))
    }
    back = [edit.reversed() for edit in forced if foreign and edit.before != LEFT_OUT]
    held = held_back(back, boundary, objects, EditOrigin())
    return {
        path: fingerprint_of_entry(path, entry) for path, entry in foreign.items() if path in held
    }


def _with_content(edit: Edit, content: bytes | None, objects: Objects) -> Edit:
    if content is None or edit.after is None:
        return edit
    return edit._replace(after=edit.after._replace(size=len(content), digest=objects.put(content)))
