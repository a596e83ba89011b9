"""Keeping the records of held versions, and git's marks, in step with a review's edits.

An apply adds records, its undo puts back the ones that were there before, and undoing that adds
them again. So each notes its steps in a list, which lies beside the versions in the review's
quarantine. They are noted before the workspace changes, and taken as the journal's last act, so
that a kill cannot leave a colleague's commit in place without its marks.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from cerco.core.held import (
    Held,
    HeldAfterUndo,
    HeldChanges,
    fingerprint_of,
    install,
    with_earlier_settings,
)
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import make_own_folder
from cerco.core.host.paths import is_within
from cerco.core.judge import git_history
from cerco.undo.planner import EditPlan
from cerco.undo.refusals import Hold, Replacement
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

if TYPE_CHECKING or sys.platform == "linux":  # no other system has reviews
    from cerco.core.linux.guard.histories import is_in_work_tree
    from cerco.core.linux.guard.holding import Holder
    from cerco.core.linux.guard.marks import Marks
    from cerco.core.linux.guard.repair import name_in_quarantine

_LIST = "steps-1.json"  # the number is the version of the format
_LARGEST_LIST = 1 << 30


class HeldStep(NamedTuple):
    """A change of what is held at one path."""

    record: str  # the apply or undo that makes it
    path: str
    before: Held | None
    after: Held | None


def steps_to_hold(
    store: CheckpointStore, record: RunRecord, holds: Iterable[Hold]
) -> list[HeldStep]:
    """Puts the versions in quarantine, and returns the steps that will record them as held."""
    if sys.platform != "linux":
        return []
    quarantine, present = _quarantine(store, record), _present(store)
    steps = []
    for _, item, version, reason, left, is_from_git, is_new in holds:
        earlier = present.get(item.path)
        if earlier and left and item.role in ("config", "include") and not is_from_git:
            version, reason = with_earlier_settings(earlier, left, version) or (version, reason)
        kept = f"{quarantine}/{name_in_quarantine(quarantine, item.path)}"
        install(kept, version)
        git_history.note_held(store.state_folder, item, version)
        text = os.fsdecode(left.content) if left else None
        is_file = left is not None and left.kind == version.kind == "file"
        is_shown = left is not None and (
            is_from_git or (is_file and is_in_work_tree(item) and bool(record.review))
        )
        is_new = is_new or bool(earlier and earlier.is_new and earlier.left == text)
        held = Held(
            item.path, item.role, reason, kept, fingerprint_of(version), text, is_shown, is_new
        )
        steps.append(HeldStep(record.id, item.path, earlier, held))
    return steps


def steps_to_release(
    store: CheckpointStore, record: RunRecord, plan: EditPlan, held_anew: Collection[str]
) -> list[HeldStep]:
    """A review that has replaced or removed a version that it was shown has moved on from it."""
    shown = (each for each in _present(store).values() if each.is_shown)
    by_path = {relative(store, each.path): each for each in shown if each.path not in held_anew}
    edited = (edit.path for edit in chain(plan.edits, plan.done)) if by_path else ()
    gone = (by_path[path] for path in edited if path in by_path)
    return [HeldStep(record.id, each.path, each, None) for each in gone]


def hold_at_once(store: CheckpointStore, record: RunRecord, holds: Sequence[Hold]) -> None:
    """Holds the versions without a list of steps, which only a review has."""
    for step in steps_to_hold(store, record, holds) if holds else ():
        if step.after:
            HeldChanges(store.state_folder, store.workspace).add_anew(step.after)


def steps_to_follow(store: CheckpointStore, record: RunRecord, source: RunRecord) -> list[HeldStep]:
    """Returns steps that repeat those of `source`, or for an undo take them back."""
    noted = [
        step
        for step in _noted(store, record)
        if source.kind == "review" or step.record == source.id
    ]
    if record.kind == "undo":
        noted = [
            HeldStep(each.record, each.path, each.after, each.before) for each in reversed(noted)
        ]
    present = _present(store)
    ends = {step.path: present.get(step.path) for step in noted}
    for step in noted:
        if ends[step.path] == step.before:  # or the person, or a later run, has dealt with it
            ends[step.path] = step.after
    return [HeldStep(record.id, path, present.get(path), end) for path, end in ends.items()]


def note(store: CheckpointStore, record: RunRecord, steps: Sequence[HeldStep]) -> None:
    if steps:
        folder = _quarantine(store, record)
        make_own_folder(folder, "XDG_STATE_HOME")
        replace_file(f"{folder}/{_LIST}", json.dumps([*_noted(store, record), *steps]).encode())


def take_steps(store: CheckpointStore, record: RunRecord) -> None:
    """Call once the record's edits are made. It can be repeated."""
    if sys.platform != "linux" or not record.review:
        return
    changes = HeldChanges(store.state_folder, store.workspace)
    gone = []
    for step in _noted(store, record):
        if step.record != record.id or step.before == step.after:
            continue
        if step.after:
            changes.add(step.after)
        else:
            changes.drop(step.path)
            gone.append(step.path)
    if record.installs:
        # As after a command's `git reset`, what the index has lost is a change that is not staged.
        for held in set(changes.all()).difference(changes.in_index()):
            changes.untie(held)
    _mark_anew(store, record, changes, gone)


def in_index(store: CheckpointStore) -> list[Held]:
    if sys.platform != "linux":
        return []
    return HeldChanges(store.state_folder, store.workspace).in_index()


def follow_files(
    store: CheckpointStore,
    record: RunRecord,
    period: tuple[int, int],
    is_chosen: Callable[[bytes], bool],
    staged: Iterable[Held],
) -> HeldAfterUndo:
    """Updates what is held, once `record` has undone or redone a direct run's edits of `period`.

    Later sandboxes must find what was held then. `staged` is what was `in_index` before `record`.
    """
    if sys.platform != "linux":
        return HeldAfterUndo([], [])
    changes = HeldChanges(store.state_folder, store.workspace)
    target, source = period if record.kind == "undo" else period[::-1]
    done = changes.return_to(
        target, source, lambda path: is_chosen(relative(store, path)), record.started
    )
    changes.make_dormant_unless_in_index(staged)
    _mark_anew(store, record, changes, done.released)
    return done


def _mark_anew(
    store: CheckpointStore, record: RunRecord, changes: HeldChanges, gone: Iterable[str]
) -> None:
    """An index that has just been put in place also lacks the marks of what was held earlier."""
    if sys.platform == "linux":
        roots = [store.workspace, *record.boundary["writable"]]
        holder = Holder(store.state_folder, store.workspace, "")
        for held in changes.in_index():
            holder.blank_again(held)
        marks = Marks(changes, (), lambda path: any(is_within(path, root) for root in roots))
        marks.clear(*gone)
        marks.release()


def relative(store: CheckpointStore, path: str) -> bytes:
    return os.fsencode(path.removeprefix(f"{store.workspace}/"))


def note_versions(store: CheckpointStore, replaced: Iterable[Replacement]) -> None:
    """Call before they are gone: a stash may then be the only place that has them."""
    for _, item, old, _ in replaced:
        if old and old.kind != "other":
            git_history.note_version(store.state_folder, item.path, old)


def retire_policies(store: CheckpointStore, replaced: Iterable[Replacement]) -> None:
    """The person's policy stays in force when a checkout has taken it away, as in a direct run."""
    if sys.platform != "linux":
        return
    for _, item, old, new in replaced:
        if item.role == "policy":
            Holder(store.state_folder, store.workspace, "").retire(item, old, new)


def _quarantine(store: CheckpointStore, record: RunRecord) -> str:
    return f"{store.state_folder}/quarantine/{record.review or record.id}"


def _present(store: CheckpointStore) -> dict[str, Held]:
    return {held.path: held for held in HeldChanges(store.state_folder, store.workspace).all()}


def _noted(store: CheckpointStore, record: RunRecord) -> Iterator[HeldStep]:
    """The person may empty the quarantine, and what was held is then forgotten too."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        content = read_small(f"{_quarantine(store, record)}/{_LIST}", _LARGEST_LIST)
        for name, path, before, after in json.loads(content):
            yield HeldStep(name, path, before and Held(*before), after and Held(*after))
