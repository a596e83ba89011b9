"""Deciding which recorded edits an apply or undo makes. This only looks; `journal` acts."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal

from cerco.core.host.text import quoted
from cerco.errors import ChangesError, UsageError
from cerco.undo.authors import PersonsChanges
from cerco.undo.boundary import Boundary
from cerco.undo.edits import Edits
from cerco.undo.entries import LEFT_OUT, Edit, Entry, folders_above, is_same
from cerco.undo.errors import ConflictError, shown
from cerco.undo.objects import Objects
from cerco.undo.planner import EditPlan, Planner
from cerco.undo.progress import ProgressBar
from cerco.undo.protected import EditJudge, EditOrigin, fingerprint_of_entry, held_back
from cerco.undo.reader import Reader
from cerco.undo.refusals import Refusals
from cerco.undo.repositories import Repositories, loses_an_object
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

Conflicts = Literal["stop", "skip", "overwrite"]


def select(edits: Sequence[Edit], paths: Iterable[bytes]) -> Edits:
    """Those at or beneath the paths, with the new folders that they need. No path means all."""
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


def make_plan(
    store: CheckpointStore,
    run: RunRecord,
    wanted: Edits,
    origin: EditOrigin,
    conflicts: Conflicts,
    yours: PersonsChanges,
) -> EditPlan:
    boundary = Boundary(store.workspace, run.boundary)
    # Only in other runs does a contested edit mean that the person wrote there.
    doubts_copies = run.kind == "checkpoint" and run.state != "interrupted"
    with ProgressBar("checking", len(wanted)) as progress, store.cursor() as cursor:
        # What is overwritten must be kept, so that this too can be undone.
        objects = store.objects if conflicts == "overwrite" else None
        reader = Reader(cursor, objects, lambda size: progress.advance(0, size))
        planner = Planner(reader, boundary, run, progress)
        git = Repositories(origin.whole, boundary, cursor)
        kept = {edit.path for edit in wanted if yours.covers(edit.path)} if any(yours) else set()
        wanted = Edits(
            planner.past_a_refresh(e, git, store.objects) for e in wanted if e.path not in kept
        )
        in_use = planner.moved_on(wanted, origin.whole, git, run.known_until)
        # The versions that stem from the run. Any other is the person's.
        theirs, recorded = {}, wanted
        if conflicts == "overwrite":
            theirs = {e.path: e.before for e in wanted if doubts_copies or not e.is_contested}
            wanted = planner.with_whatever_is_in_the_way(wanted)
        elif run.kind == "checkpoint":
            wanted = planner.with_what_can_be_made_again(wanted, store.objects)
        if spared := _needed_objects(wanted, git, in_use):
            wanted = Edits(edit for edit in wanted if edit.path not in spared)
        edit_judge = EditJudge(wanted, boundary, store.objects, origin)
        protected, refusals = edit_judge.held_back(), Refusals(store, edit_judge)
        if edit_judge.woken and conflicts != "overwrite":
            raise ChangesError(
                "nothing was applied. The changes would have git or an editor act on files that an "
                f"earlier command may have left: {', '.join(map(shown, edit_judge.woken[:10]))}. "
                "Read them, and then remove them or pass --force, which leaves out the changes "
                "that would wake a hook or a config."
            )
        if origin.is_review:
            refusals.plan(protected, lambda path: planner.is_edited(recorded.at(path)))
        elif origin.is_original:
            refusals.plan_for_undo()
        displaced = {}
        if conflicts == "overwrite":
            displaced = _displaced(wanted, theirs, boundary, store.objects)
        if run.state == "running":  # its commands may have written those, so none is vouched for
            protected.update(dict.fromkeys(displaced))
        milder = {path: content for path, content in protected.items() if content is not None}
        if milder:
            wanted = Edits(_with_content(e, milder.get(e.path), store.objects) for e in wanted)
        if refusals.stand_ins:
            wanted = Edits(map(refusals.with_stand_in, wanted))
        overwritten = (m for path, m in displaced.items() if protected.get(path, b"") is not None)
        vouched, staying = (
            [*edit_judge.passed, *overwritten],
            (protected.keys() - milder.keys()) | kept,
        )
        while True:
            plan = planner.fit(wanted, staying)._replace(
                milder=sorted(milder), spared=sorted(spared)
            )
            if conflicts == "skip":
                plan = planner.without_torn_repositories(plan, wanted, git)
            if not (plan.occupied or (plan.conflicts and conflicts == "skip")):
                break
            # The judge took every edit for made. A `.git` that stays may make a repository of a
            # folder that was to be a plain one.
            late = held_back(plan.edits, boundary, store.objects, origin)
            if not (more := late.keys() - refusals.stand_ins.keys() - staying):
                break
            staying |= more
        plan = plan._replace(vouched=vouched)
        if run.kind == "review" or run.review:
            plan = _with_refusals(plan, refusals)
        else:
            plan = plan._replace(holds=refusals.holds)
    plan = plan._replace(
        protected=[path for path in plan.protected if path not in kept],
        yours=sorted(path for path in kept if not yours.repositories & {*folders_above(path)})
        + sorted(home for home in yours.repositories if kept and home not in kept),
    )
    if doubts_copies and plan.conflicts:
        contested = {edit.path for edit in wanted if edit.is_contested}
        plan = plan._replace(doubted=[path for path in plan.conflicts if path in contested])
    if plan.conflicts and conflicts != "skip":
        paths = [os.fsdecode(path) or "." for path in plan.conflicts]
        raise ConflictError(paths, bool(plan.doubted))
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


def _needed_objects(wanted: Edits, git: Repositories, in_use: set[bytes]) -> set[bytes]:
    if not in_use:
        return set()
    removed = {edit.path for edit in wanted if edit.removes_folder}
    homes = ((edit, git.home_of(edit.path)) for edit in wanted)
    return {
        edit.path
        for edit, home in homes
        if home is not None and home in in_use and loses_an_object(edit, home, removed)
    }


def _displaced(
    forced: Edits, theirs: dict[bytes, Entry | None], boundary: Boundary, objects: Objects
) -> dict[bytes, str]:
    """The marks of what the person put in the way, where an undo would hold it back."""
    foreign = {
        path: before
        for path, before, after, _ in forced
        if before and before != LEFT_OUT and not is_same(before, after)
        if not is_same(before, theirs.get(path))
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
