"""What is done with a store under its lock: looking at a run, ending it, applying and undoing."""

import contextlib
import time
from collections.abc import Iterator

from cerco.changes import markers
from cerco.changes.boundary import Boundary
from cerco.changes.compare import compare
from cerco.changes.entries import Edit, Entry, in_order, is_same
from cerco.changes.errors import ChangesError, explain
from cerco.changes.reader import last_edited
from cerco.changes.runs import Run, name_of_tree, tree_named
from cerco.changes.scan import scan
from cerco.changes.store import Store
from cerco.changes.upkeep import check_after_restart
from cerco.host import fs
from cerco.host.files import remove_tree
from cerco.host.text import printable

# How long after its last sign of life a change may still be a killed run's, in nanoseconds.
_GRACE = 1_000_000_000


@contextlib.contextmanager
def working_on(store: Store, task: str) -> Iterator[list[str]]:
    """Lock the store and finish what was cut short. Yields what to say about that."""
    try:
        with store.locked():
            check_after_restart(store)
            yield _recover(store)
    except OSError as error:
        raise ChangesError(f"cannot {task} {explain(error)}, and try again.") from None


def recover_workspace(state_folder: str, workspace: str) -> list[str]:
    """One workspace's trouble must not stop a command in another, so this raises nothing."""
    try:
        with working_on(Store(state_folder, workspace), "finish what was cut short") as lines:
            pass
    except ChangesError as error:
        lines = [str(error)]
    return [f"in {printable(workspace)}: {line}" for line in lines[:1]] + lines[1:]


def _recover(store: Store) -> list[str]:
    lines = []
    if fs.listdir(f"{store.folder}/journal"):
        from cerco.changes import journal

        lines += journal.recover(store)
    for run_id, ended in markers.abandoned(store).items():
        run = store.find(run_id)
        try:
            if run and run.state == "running" and conclude(store, run, ended).paths:
                lines.append(f"the run {run_id} was cut short. Its changes: cerco diff {run_id}")
            remove_tree(store.overlay(run_id))
            markers.clear(store, run_id)
        except OSError as error:
            # Pruning or discarding may be the way to make room, so this must not stop them.
            store.objects.close()
            lines.append(f"cannot record the changes of {run_id} {explain(error)} first.")
    return lines


def drop_unread(store: Store, run: Run) -> bool:
    """Discard a review that has ended, but whose changes there was no room to record."""
    if run.kind != "review" or run.state != "running" or run.id not in markers.abandoned(store):
        return False
    store.remove(f"runs/{run.id}.json")  # first, so that half an overlay is never read
    remove_tree(store.overlay(run.id))
    markers.clear(store, run.id)
    return True


def boundary_of(store: Store, run: Run) -> Boundary:
    return Boundary(store.workspace, run.boundary)


def present_tree(store: Store, run: Run, title: str = "looking for changes") -> Entry:
    """The workspace, while the run's sandbox may be at work."""
    return scan(store, boundary_of(store, run), title, busy_since=run.started).root


def edits_so_far(store: Store, run: Run) -> list[Edit]:
    """For a review, those that are neither applied nor discarded."""
    if run.state != "running":
        edits = store.objects.edits(run.edits)
    elif run.kind == "review":
        edits = _read_overlay(store, run)
    else:
        edits = compare(store.objects, tree_named(run.tree), present_tree(store, run), run)
    return waiting(store, run, edits)


def hold(store: Store, run: Run, edits: list[Edit]) -> None:
    """Keep what these edits refer to in the store, for as long as the run."""
    name = store.objects.put_edits(edits)
    if name not in ("", run.edits, *run.held_edits):
        store.save(run._replace(held_edits=(*run.held_edits, name)))


def waiting(store: Store, run: Run, edits: list[Edit]) -> list[Edit]:
    settled = [*store.objects.edits(run.discarded), *store.objects.edits(run.applied)]
    ends: dict[bytes, list[Entry | None]] = {}
    for edit in settled:
        ends.setdefault(edit.path, []).append(edit.after)
    return [e for e in edits if not any(is_same(e.after, end) for end in ends.get(e.path, ()))]


def _read_overlay(store: Store, run: Run) -> list[Edit]:
    from cerco.changes.overlay import read_overlay

    applied = {edit.path: edit for edit in store.objects.edits(run.applied)}
    return read_overlay(store, run, boundary_of(store, run), applied)


def conclude(store: Store, run: Run, ended: int | None = None) -> Run:
    """Record what a run changed, once its processes are gone. If it was killed, `ended` is when."""
    now = time.time_ns()  # before the look, which may miss what is written during it
    if run.kind == "review":
        edits = _read_overlay(store, run)
        read = {edit.path for edit in edits}
        edits += [each for each in store.objects.edits(run.applied) if each.path not in read]
    else:
        root = scan(store, boundary_of(store, run), "looking for changes", busy_since=None).root
        edits = compare(store.objects, tree_named(run.tree), root, run)
        if ended is not None:
            edits = _contest_later_than(ended + _GRACE, edits, store)
        if run.held_trees:
            run = run._replace(held_trees=(*run.held_trees, name_of_tree(root)))
    run = run._replace(
        state="finished" if ended is None else "interrupted",
        ended=ended or now,
        tree="",
        edits=store.objects.put_edits(in_order(edits)),
        paths=len(waiting(store, run, edits)),
    )
    # Once the overlay is removed, the store holds the only copy of a reviewed run's work.
    store.objects.seal(durably=run.kind == "review")
    store.save(run)
    remove_tree(store.overlay(run.id))
    return run


def _contest_later_than(ended: int, edits: list[Edit], store: Store) -> list[Edit]:
    if ended > time.time_ns():
        return edits
    with store.cursor() as cursor:
        statuses = [cursor.look(edit.path) for edit in edits]
    return [
        edit._replace(is_contested=True) if status and last_edited(status) > ended else edit
        for edit, status in zip(edits, statuses, strict=True)
    ]
