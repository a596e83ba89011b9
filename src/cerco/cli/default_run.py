"""Which run `diff`, `undo`, `apply` and `discard` mean when none is named.

Runs are recorded per folder, but a person thinks of the work tree. So the runs of all its folders
are put in one order, and the newest that left something to act on is the last run.

`diff` and `undo` take that run, as a wrong undo can be taken back. `apply` and `discard` never
reach past a review or into another folder: an older review may be waiting because the person does
not want it, and a discard is final. They name it instead.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cerco.core.git.checkouts import tops_above
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.errors import UsageError
from cerco.undo import outside_refs, run_recording
from cerco.undo.authors import without_persons_changes
from cerco.undo.edits import Edits
from cerco.undo.entries import is_same
from cerco.undo.handles import relative_path
from cerco.undo.idle import OPEN_ENDED, idle_periods
from cerco.undo.locking import working_on
from cerco.undo.plan import select
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore, every_store

_MOST_NAMED = 5


class PastRun(NamedTuple):
    store: CheckpointStore
    run: RunRecord

    @property
    def is_live_checkpoint(self) -> bool:
        return self.run.kind == "checkpoint" and self.run.state == "running"


def stores_of_work_tree(folder: str, host: Host) -> list[CheckpointStore]:
    """Returns the stores of the work tree's other folders, without its nested repositories."""
    disk = Disk()
    top = tops_above(folder, host, disk)[:1]
    return [
        store
        for store in (every_store(host.state_folder, skips_unreadable=True) if top else ())
        if store.workspace != folder and is_within(store.workspace, top[0])
        if fs.path.isdir(store.workspace) and tops_above(store.workspace, host, disk)[:1] == top
    ]


def history_of(stores: Sequence[CheckpointStore]) -> list[PastRun]:
    """Returns their runs, newest first."""
    history = []
    for store in stores:
        with working_on(store, "read the run's changes"):
            history += [PastRun(store, run) for run in store.runs()]
    return sorted(history, key=lambda each: each.run.ended or each.run.started, reverse=True)


def for_diff_or_undo(
    history: list[PastRun], folder: str, verb: str, paths: Sequence[str]
) -> PastRun | None:
    """`folder` is where the person is, and `paths` are absolute."""
    history = [each for each in history if _holds(each.store, paths)] or history
    last = _last_of(history)
    if last is None:
        return next((each for each in history if each.store.workspace == folder or paths), None)
    _refuse_to_reach_outside(history, last, folder, verb)
    review = _find(history, last.run.review)
    if verb == "diff" and review and review.run.is_waiting:
        last = review
    if not paths:
        return last
    # After an undo of one path, another path means the same run. A newer run was passed over if it
    # has only the person's own edits, which naming them takes back.
    choices = [last, *_sources_of(history, last), *history[: history.index(last)]]
    return next((each for each in choices if _has_changed(each, verb, paths)), last)


def for_apply_or_discard(history: list[PastRun], folder: str, verb: str) -> PastRun | None:
    """The result is no review if the last run was none and no review waits."""
    last = _last_of(history, or_review=True) or next(iter(history), None)
    if last is None:
        return None
    last = _find(history, last.run.review) or last
    if last.run.kind != "review":
        reason = f"the last run, {last.run.id}, was not under --review"
    elif last.store.workspace != folder:
        reason = f"the last review, {last.run.id}, was in another folder"
    elif last.run.is_waiting:
        return last
    elif last.run.discarded and not last.run.applied:
        reason = f"the changes of {last.run.id} were discarded"
    else:
        reason = f"the last review, {last.run.id}, has nothing to {verb}"
    if waiting := waiting_reviews(history, folder, verb):
        raise UsageError("\n".join([f"{reason}, so nothing was done.", *waiting]))
    return last


def waiting_reviews(history: list[PastRun], folder: str, verb: str, but: str = "") -> list[str]:
    """Returns a line for each review that waits, with the commands for it."""
    waiting = [
        each
        for each in history
        if each.run.kind == "review" and each.run.is_waiting and each.run.id != but
    ]
    lines = []
    for store, run in waiting[:_MOST_NAMED]:
        place = "" if store.workspace == folder else f" in {printable(store.workspace)}"
        command = f" ({printable(run.short_command)})" if run.command else ""
        lines.append(
            f"another review waits{place}{command}. "
            f"To see it: cerco diff {run.id}. To {verb} it: cerco {verb} {run.id}"
        )
    if len(waiting) > _MOST_NAMED:
        lines.append(f"and {len(waiting) - _MOST_NAMED} more: see `cerco runs`")
    return lines


def _last_of(history: list[PastRun], *, or_review: bool = False) -> PastRun | None:
    """Returns the run that worked last, of those that left something to act on."""
    for number, newest in enumerate(history):
        if not (or_review and newest.run.kind == "review") and not _has_left_something(newest):
            continue
        # A live sandbox is listed by its start, but may have gone on after a later run.
        overtaking = (
            each
            for each in history[number + 1 :]
            if each.is_live_checkpoint and not newest.is_live_checkpoint
            if _goes_on_after(each, newest.run) and _has_left_something(each)
        )
        return next(overtaking, newest)
    return None


def _goes_on_after(live: PastRun, run: RunRecord) -> bool:
    if run.source == live.run.id:
        return True  # what an undo left of a live run is still that run's
    # An apply or undo has no recorded end, so its own writes would pass for the sandbox's.
    if run.source and not _has_had_a_command_since(live, run.started):
        return False
    with working_on(live.store, "read the run's changes"):
        return run_recording.has_worked_since(live.store, live.run, run.ended or run.started)


def _has_had_a_command_since(live: PastRun, moment: int) -> bool:
    return any(moment < end < OPEN_ENDED for _, end in idle_periods(live.store, live.run.id))


def _has_left_something(past: PastRun) -> bool:
    store, run = past
    if run.source:
        return True  # an apply or undo is recorded only if it changed something
    if run.state != "running" and run.has_changed_nothing:
        return False
    with working_on(store, "read the run's changes"):
        if outside_refs.still_moved(store, run):
            return True
        edits = run_recording.edits_so_far(store, run)
        if run.kind == "review":
            applied = store.objects.edits(run.applied)
            return bool(edits) or any(not is_same(e.before, e.after) for e in applied)
        own = without_persons_changes(store, run, edits)
        return bool(own) and not run_recording.only_refresh_indexes(store, run, own)


def _refuse_to_reach_outside(history: list[PastRun], last: PastRun, folder: str, verb: str) -> None:
    """Somebody in a folder with runs of its own may not know of a later one above or beside it."""
    if is_within(last.store.workspace, folder):
        return
    own = _last_of([each for each in history if each.store.workspace == folder])
    if own:
        raise UsageError(
            f"the last run of this work tree was in {printable(last.store.workspace)}, so name the "
            f"one that you mean. That one: cerco {verb} {last.run.id}. "
            f"The last in this folder: cerco {verb} {own.run.id}"
        )


def _find(history: list[PastRun], run_id: str) -> PastRun | None:
    return next((each for each in history if each.run.id == run_id), None)


def _sources_of(history: list[PastRun], action: PastRun) -> Iterator[PastRun]:
    source = _find(history, action.run.source)
    while source:
        yield source
        source = _find(history, source.run.source)


def _holds(store: CheckpointStore, paths: Sequence[str]) -> bool:
    try:
        for path in paths:
            relative_path(path, store.workspace)
    except UsageError:
        return False
    return True


def _has_changed(past: PastRun, verb: str, paths: Sequence[str]) -> bool:
    store, run = past
    with working_on(store, "read the run's changes"):
        edits = edits_for(verb, store, run)
    try:
        select(edits, [relative_path(path, store.workspace) for path in paths])
    except UsageError:
        return False
    return True


def edits_for(verb: str, store: CheckpointStore, run: RunRecord) -> Edits:
    """Returns the edits that the command acts on. The store must be locked."""
    if verb == "undo" and run.kind == "review":
        return store.objects.edits(run.applied)
    return run_recording.edits_so_far(store, run)
