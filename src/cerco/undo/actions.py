"""Applying, undoing and discarding edits, and the records that this leaves."""

import contextlib
import time
from collections.abc import Sequence
from typing import Literal

from cerco.core.host import fs
from cerco.errors import ChangesError
from cerco.undo import journal
from cerco.undo.audit import log_action
from cerco.undo.authors import Yours
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, in_order, is_same
from cerco.undo.errors import shown
from cerco.undo.ledger import waiting
from cerco.undo.markers import Marker
from cerco.undo.plan import Conflicts, make_plan
from cerco.undo.planner import Plan
from cerco.undo.protected import Origin
from cerco.undo.runs import Run, new_id
from cerco.undo.store import Store
from cerco.undo.upkeep import fit


def install(
    store: Store,
    run: Run,
    kind: Literal["apply", "undo"],
    edits: Edits,
    conflicts: Conflicts,
    origin: Origin,
    yours: Yours,
) -> tuple[Run, Plan]:
    """Make edits that stem from `run`. The record that is returned is saved only if it has any."""
    is_review = run.kind == "review"
    record = Run(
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
    marker = Marker(store, record.id)
    try:
        plan = make_plan(store, run, edits, origin, conflicts, yours)
        for edit in plan.edits if store.objects.elsewhere else ():
            for side in filter(None, edit[1:3]):
                store.objects.adopt(side)
        record = record._replace(
            edits=store.objects.put_edits(plan.edits),
            paths=len(plan.edits),
            vouched=tuple(sorted({*origin.vouched, *plan.vouched})),
        )
        review = store.find(record.review) if record.review else None
        others = [_settled(store, review, record, edits, plan)] if review else []
        store.objects.seal()
        if plan.edits:
            journal.carry_out(store, plan, record, *others)
        elif others:
            store.save(*others)
    finally:
        marker.release(is_done=not fs.listdir(f"{store.folder}/journal"))
    if plan.edits:
        log_action(store, kind, run.id, record=record.id, paths=record.paths, conflicts=conflicts)
    with contextlib.suppress(OSError, ChangesError):  # the work is done, and this can wait
        fit(store, run.max_size)
    return record, plan


def _settled(store: Store, review: Run, record: Run, wanted: Edits, plan: Plan) -> Run:
    applied = {edit.path: edit for edit in store.objects.edits(review.applied)}
    for edit in (*plan.edits, *(each._replace(before=each.after) for each in plan.done)):
        earlier = applied.pop(edit.path, edit)
        if record.installs:
            applied[edit.path] = Edit(edit.path, earlier.before, edit.after)
    review = review._replace(applied=store.objects.put_edits(in_order(applied.values())))
    impossible = {*plan.protected, *plan.occupied, *plan.milder, *plan.spared}
    impossible.difference_update(plan.conflicts)
    dropped = [edit for edit in wanted if edit.path in impossible and record.installs]
    return without(store, review, dropped)


def without(store: Store, review: Run, edits: Sequence[Edit]) -> Run:
    """The review with these edits discarded."""
    objects = store.objects
    discarded = {edit.path: edit for edit in (*objects.edits(review.discarded), *edits)}
    review = review._replace(discarded=objects.put_edits(in_order(discarded.values())))
    kept = [
        edit
        for edit in objects.edits(review.edits)
        if edit.path not in discarded or not is_same(edit.after, discarded[edit.path].after)
    ]
    return review._replace(edits=objects.put_edits(kept), paths=len(waiting(store, review, kept)))


def remarks(plan: Plan) -> list[str]:
    """What was wanted and not done."""
    doubted = set(plan.doubted)
    edited = (path for path in plan.conflicts if path not in doubted)
    objects = ["kept git's objects, because other work in the repository may need them"]
    return [
        *(f"kept, because you changed it while no command ran: {shown(p)}" for p in plan.yours),
        *(f"skipped whole, because git needs all or none: {shown(p)}" for p in plan.untouched),
        *(objects if plan.spared else ()),
        *(f"left alone, because it is protected: {shown(path)}" for path in plan.protected),
        *(f"without its settings that could run a program: {shown(path)}" for path in plan.milder),
        *(f"kept, because it holds what is left alone: {shown(path)}" for path in plan.occupied),
        *(f"skipped, because it was edited since: {shown(path)}" for path in edited),
        *(
            f"kept, as it may be all that is left of an excluded path: {shown(p)}"
            for p in plan.doubted
        ),
    ]
