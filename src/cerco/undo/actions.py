"""Applying, undoing and discarding edits, and the records that this leaves."""

import contextlib
import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from cerco.core.host import fs
from cerco.core.host.text import printable
from cerco.errors import ChangesError
from cerco.undo import holding, journal
from cerco.undo.audit import log_action
from cerco.undo.branches import heads_of
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, folders_above, in_order, is_folder, is_same
from cerco.undo.errors import shown
from cerco.undo.git_index import refresh_indexes
from cerco.undo.markers import Marker
from cerco.undo.plan import Action, make_plan
from cerco.undo.planner import EditPlan
from cerco.undo.protected import EditOrigin
from cerco.undo.retention import fit
from cerco.undo.run_recording import waiting
from cerco.undo.runs import RunRecord, new_id
from cerco.undo.store import CheckpointStore


def install(store: CheckpointStore, action: Action) -> tuple[RunRecord, EditPlan]:
    """Plans an apply or undo and carries it out. Its record is saved only if it has any edits."""
    record = _new_record(action)
    marker = Marker(store, record.id)
    try:
        plan = make_plan(store, action)
        if store.objects.elsewhere:
            for edit in plan.edits:
                for side in edit.sides:
                    store.objects.adopt(side)
        record = record._replace(
            edits=store.objects.put_edits(plan.edits),
            paths=len(plan.edits),
            vouched=tuple(sorted({*action.origin.vouched, *plan.vouched})),
            heads=heads_of(store.workspace, plan.edits, record.started),
        )
        if record.review:
            plan = _carry_out_for_review(store, action, record, plan)
        else:
            plan = _carry_out_for_direct_run(store, action, record, plan)
    finally:
        marker.release(is_done=not fs.listdir(f"{store.folder}/journal"))
    if plan.edits:
        fields = {"record": record.id, "paths": record.paths, "conflicts": action.conflicts}
        log_action(store, action.kind, action.run.id, **fields)
    with contextlib.suppress(OSError, ChangesError):  # the work is done, and this can wait
        fit(store, action.run.max_size)
    return record, plan


def _new_record(action: Action) -> RunRecord:
    kind, run = action.kind, action.run
    is_review = run.kind == "review"
    return RunRecord(
        new_id(),
        kind,
        time.time_ns(),
        run.boundary,
        run.keep,
        run.max_size,
        command=f"cerco {kind} {run.id}",
        source=run.id,
        review=run.id if is_review else run.review,
        installs=(kind == "apply") == (is_review or run.installs),
    )


def _carry_out_for_review(
    store: CheckpointStore, action: Action, record: RunRecord, plan: EditPlan
) -> EditPlan:
    """What is held, and the review's own record, change in one step with the files."""
    review = store.find(record.review)
    steps = _held_steps(store, action, record, plan)
    held = _with_folders(holding.relative(store, step.path) for step in steps)
    others = [_settled(store, review, record, action.edits, plan, held)] if review else []
    store.objects.seal()
    holding.note(store, record, steps)
    holding.note_versions(store, plan.replaced)
    if plan.edits:
        journal.carry_out(store, plan, record, *others)
    elif others:
        holding.take_steps(store, record)
        store.save(*others)
    if record.installs:
        holding.retire_policies(store, plan.replaced)
        refresh_indexes(store, plan.edits)
    ended = (step.path for step in steps if step.before and not step.after)
    return plan._replace(released=[holding.relative(store, path) for path in ended])


def _carry_out_for_direct_run(
    store: CheckpointStore, action: Action, record: RunRecord, plan: EditPlan
) -> EditPlan:
    """The files change first, and what is held then follows them."""
    run = action.run
    store.objects.seal()
    staged = holding.in_index(store)
    if plan.edits:
        journal.carry_out(store, plan, record)
    until = run.known_until if run.state != "running" or run.ended else record.started
    is_covered = partial(_covers, action.origin, plan)
    done = holding.follow_files(store, record, (action.since, until), is_covered, staged)
    holding.hold_at_once(store, record, plan.holds)
    return plan._replace(
        released=[holding.relative(store, path) for path in done.released],
        yours=[*plan.yours, *(holding.relative(store, path) for path in done.let_in)],
    )


def _held_steps(
    store: CheckpointStore, action: Action, record: RunRecord, plan: EditPlan
) -> list[holding.HeldStep]:
    origin = action.origin
    if origin.is_review:
        steps = holding.steps_to_hold(store, record, plan.holds)
        return steps + holding.steps_to_release(store, record, plan, {each.path for each in steps})
    steps = holding.steps_to_follow(store, record, action.run)
    return [step for step in steps if _covers(origin, plan, holding.relative(store, step.path))]


def _covers(origin: EditOrigin, plan: EditPlan, path: bytes) -> bool:
    """Tells whether what is held at this path is to follow the files."""
    is_named = not origin.named or any(p in origin.named for p in (path, *folders_above(path)))
    # A git folder that is skipped keeps its index, which needs its marks.
    is_skipped = path in plan.conflicts or bool(plan.untouched and not plan.edits.at(path))
    return is_named and not is_skipped


def _with_folders(paths: Iterable[bytes]) -> set[bytes]:
    return {each for path in paths for each in (path, *folders_above(path))}


def _settled(
    store: CheckpointStore,
    review: RunRecord,
    record: RunRecord,
    wanted: Edits,
    plan: EditPlan,
    held: Collection[bytes],
) -> RunRecord:
    """Returns the review's record as it will be once the plan is carried out.

    `held` are the paths at which this holds a version or ceases to, with their folders.
    """
    applied = {edit.path: edit for edit in store.objects.edits(review.applied)}
    for edit in (*plan.edits, *(each._replace(before=each.after) for each in plan.done)):
        earlier = applied.pop(edit.path, edit)
        if record.installs:
            applied[edit.path] = Edit(edit.path, earlier.before, edit.after)
    review = review._replace(applied=store.objects.put_edits(in_order(applied.values())))
    impossible = {*plan.protected, *plan.occupied, *plan.milder, *plan.spared}
    impossible.difference_update(plan.conflicts)
    dropped = [edit for edit in wanted if edit.path in impossible and record.installs]
    # A held edit counts as discarded, but stays in the review. After an undo it waits again, or the
    # next apply would bring git's index without it.
    discarded = {edit.path: edit for edit in store.objects.edits(review.discarded)}
    if not record.installs:
        discarded = {path: edit for path, edit in discarded.items() if path not in held}
    elif held:
        own = wanted if record.source == review.id else store.objects.edits(review.edits)
        edits = (edit for edit in own if edit.path in held)
        discarded |= {e.path: e for e in edits if not is_folder(e.after) or e.path not in applied}
    review = review._replace(discarded=store.objects.put_edits(in_order(discarded.values())))
    return without(store, review, [edit for edit in dropped if edit.path not in held])


def without(store: CheckpointStore, review: RunRecord, edits: Sequence[Edit]) -> RunRecord:
    """Returns the review's record with these edits discarded."""
    objects = store.objects
    discarded = {edit.path: edit for edit in (*objects.edits(review.discarded), *edits)}
    review = review._replace(discarded=objects.put_edits(in_order(discarded.values())))
    ends = {edit.path: edit.after for edit in edits}
    kept = [
        edit
        for edit in objects.edits(review.edits)
        if edit.path not in ends or not is_same(edit.after, ends[edit.path])
    ]
    return review._replace(edits=objects.put_edits(kept), paths=len(waiting(store, review, kept)))


def remarks(plan: EditPlan) -> list[str]:
    """Returns lines that tell the person what was asked for and not done, and why."""
    doubted = set(plan.doubted)
    edited = (path for path in plan.conflicts if path not in doubted)
    objects = ["kept git's objects, because other work in the repository may need them"]
    held = _with_folders(hold.path for hold in plan.holds)
    protected = (path for path in plan.protected if path not in held)
    advice = ["to read what is held: cerco diff --held. To let it in: cerco apply --held"]
    return [
        *(f"held, because {printable(each.reason)}: {shown(each.path)}" for each in plan.holds),
        *(advice if held else ()),
        *(f"no longer held: {shown(path)}" for path in plan.released),
        *(f"kept, because you changed it while no command ran: {shown(p)}" for p in plan.yours),
        *(f"skipped whole, because git needs all or none: {shown(p)}" for p in plan.untouched),
        *(objects if plan.spared else ()),
        *(f"left alone, because it is protected: {shown(path)}" for path in protected),
        *(f"without its settings that could run a program: {shown(path)}" for path in plan.milder),
        *(f"kept, because it holds what is left alone: {shown(path)}" for path in plan.occupied),
        *(f"skipped, because it was edited since: {shown(path)}" for path in edited),
        *(
            f"kept, as it may be all that is left of an excluded path: {shown(p)}"
            for p in plan.doubted
        ),
    ]
