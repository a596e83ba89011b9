"""Records a run in its store, under the store's lock: its changes, restore points and end."""

import os
import time
from collections.abc import Sequence

from cerco.core.host import fs
from cerco.core.host.files import remove_tree
from cerco.undo import markers, points
from cerco.undo.boundary import Boundary
from cerco.undo.budget import CheckpointBudget
from cerco.undo.compare import compare
from cerco.undo.edits import Edits
from cerco.undo.entries import (
    REMAKEABLE,
    TOO_LARGE,
    Edit,
    Entry,
    basename,
    folder_of,
    in_order,
    is_same,
    name_of_tree,
    tree_named,
)
from cerco.undo.errors import NO_ROOM
from cerco.undo.idle import OPEN_ENDED, idle_periods
from cerco.undo.reader import last_edited
from cerco.undo.remakeable import is_in_git, is_only_a_cache
from cerco.undo.runs import GRACE, RunRecord
from cerco.undo.scan import ScanOptions, ScanResult, scan
from cerco.undo.scan_cache import CachedFolder, load_scan_cache
from cerco.undo.store import RESERVE, CheckpointStore

_MOST_NAMED = 20
_A_LOSS = 20  # files deleted between two points


def is_unread(store: CheckpointStore, run: RunRecord) -> bool:
    """Whether it is a review that has ended, but whose changes there was no room to record."""
    return run.kind == "review" and run.state == "running" and run.id in markers.abandoned(store)


def drop_unread(store: CheckpointStore, run: RunRecord) -> bool:
    if not is_unread(store, run):
        return False
    store.forget(run.id)  # first, so that half an overlay is never read
    remove_tree(store.overlay(run.id))
    markers.clear(store, run.id)
    return True


def boundary_of(store: CheckpointStore, run: RunRecord) -> Boundary:
    return Boundary(store.workspace, run.boundary)


def scan_workspace(
    store: CheckpointStore, run: RunRecord, options: ScanOptions, base: str = ""
) -> ScanResult:
    """Scans the workspace, to compare it with the tree `base`, or else with the run's first."""
    boundary, base = boundary_of(store, run), base or run.tree
    if run.has_budget:
        budget = CheckpointBudget(store, boundary, run.max_size, tree_named(base) if base else None)
        options = options._replace(budget=budget)
    return scan(store, boundary, options)


def edits_since(store: CheckpointStore, run: RunRecord, tree: str) -> Edits:
    """Returns the edits that lead from one of the run's trees to the workspace as it is now."""
    options = ScanOptions("looking for changes", run.started)
    now = scan_workspace(store, run, options, tree).root
    return compare(store.objects, tree_named(tree), now, run).edits


def edits_so_far(store: CheckpointStore, run: RunRecord) -> Edits:
    """Returns the run's edits, without those of a review that are applied or discarded."""
    if run.state != "running":
        edits = store.objects.edits(run.edits)
    elif run.kind == "review":
        edits = _read_overlay_somehow(store, run)
    else:
        edits = edits_since(store, run, run.tree)
    if run.state == "running" and only_refresh_indexes(store, run, edits):
        return Edits()
    return waiting(store, run, edits)


def retain_objects(store: CheckpointStore, run: RunRecord, edits: Sequence[Edit]) -> None:
    """Keep what these edits refer to in the store, for as long as the run."""
    if store.objects.elsewhere or (run.state != "running" and not run.last_tree):
        return  # there is no room, or the record holds them itself
    if (name := store.objects.put_edits(edits)) not in ("", run.edits):
        points.add(store, run.id, points.HELD_EDITS, name)


def has_worked_since(store: CheckpointStore, run: RunRecord, moment: int) -> bool:
    """Whether a live run had a process after this moment, and the workspace has changed since."""
    start, end = (idle_periods(store, run.id) or [(0, 0)])[-1]
    if end == OPEN_ENDED and start < moment:
        return False
    scan_workspace(store, run, ScanOptions("looking for changes", run.started))
    cache = load_scan_cache(store)
    times = (CachedFolder._make(folder).ctime or OPEN_ENDED for folder in cache.folders.values())
    return max(cache.newest, *times) > moment


def waiting(store: CheckpointStore, run: RunRecord, edits: Sequence[Edit]) -> Edits:
    settled = [*store.objects.edits(run.discarded), *store.objects.edits(run.applied)]
    if not settled:
        return Edits.of(edits)
    ends: dict[bytes, list[Entry | None]] = {}
    for edit in settled:
        ends.setdefault(edit.path, []).append(edit.after)
    return Edits(e for e in edits if not any(is_same(e.after, end) for end in ends.get(e.path, ())))


def _read_overlay(store: CheckpointStore, run: RunRecord, *, stores: bool = True) -> list[Edit]:
    from cerco.undo.overlay import read_overlay

    return read_overlay(store, run, stores=stores)


def _read_overlay_somehow(store: CheckpointStore, run: RunRecord) -> Edits:
    """If the agent has filled the disk, its files are read where they are, and not copied."""
    if not is_unread(store, run):
        try:
            edits = _read_overlay(store, run)
            store.objects.seal()
            return Edits(edits)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        store.objects.close()
        store.remove(f"overlays/{run.id}/{RESERVE}")
    return Edits(_read_overlay(store, run, stores=False))


def take_point(store: CheckpointStore, run: RunRecord, previous: str) -> str:
    """Takes a restore point if anything differs from `previous`. Returns the present tree."""
    root = scan_workspace(store, run, ScanOptions("")).root
    edits = compare(store.objects, tree_named(previous), root, run).edits
    if not edits:
        return name_of_tree(root)
    deleted = [edit.path for edit in edits if edit.after is None]
    is_loss = sum(not is_in_git(path) for path in deleted) >= _A_LOSS or any(
        path.endswith((b"/HEAD", b".pack")) or b"/refs/heads/" in path for path in deleted
    )
    point = points.add(
        store, run.id, points.AFTER_A_LOSS if is_loss else points.TIMED, name_of_tree(root)
    )
    points.thin(store, run.id)
    return point.name


def is_as_safe_as_the_start(store: CheckpointStore, run: RunRecord, tree: str) -> bool:
    """Whether the commands before one of its points left nothing that an apply would hold back."""
    from cerco.undo.protected import EditOrigin, held_back

    if not run.is_original:
        return False
    earlier = compare(store.objects, tree_named(run.tree), tree_named(tree), run).edits
    return not held_back(earlier, boundary_of(store, run), store.objects, EditOrigin())


def conclude(
    store: CheckpointStore, run: RunRecord, ended: int | None = None, busy_since: int | None = None
) -> RunRecord:
    """Record what a run changed, once its processes are gone. If it was killed, `ended` is when."""
    now = time.time_ns()  # before the look, which may miss what is written during it
    if run.kind == "review":
        store.remove(f"overlays/{run.id}/{RESERVE}")
        read = {edit.path: edit for edit in _read_overlay(store, run)}
        applied = (each for each in store.objects.edits(run.applied) if each.path not in read)
        edits = Edits(in_order([*read.values(), *applied]))
    else:
        run, edits = _compare_with_the_start(store, run, busy_since or run.started)
        if ended is not None:
            edits = _contest_later_than(ended + GRACE, edits, store)
    if only_refresh_indexes(store, run, edits):
        edits = Edits()
    run = _with_state_of_git(
        store, run, edits, run.started if run.kind == "review" else ended or now
    )
    run = run._replace(
        state="finished" if ended is None else "interrupted",
        ended=ended or now,
        edits=store.objects.put_edits(edits),
        paths=len(waiting(store, run, edits)),
    )
    # Once the overlay is removed, the store holds the only copy of a reviewed run's work.
    store.objects.seal(durably=run.kind == "review")
    store.close_record(run)
    remove_tree(store.overlay(run.id))
    return run


def _with_state_of_git(
    store: CheckpointStore, run: RunRecord, edits: Edits, until: int
) -> RunRecord:
    """Notes what an apply or undo must know about git, and cannot tell from the edits."""
    if any(edit.path.endswith(b"/index") for edit in edits):
        from cerco.undo.branches import heads_of

        run = run._replace(heads=heads_of(store.workspace, edits, until))
    if fs.path.exists(store.log(run.id, "refs")):
        from cerco.undo.outside_refs import with_moves

        run = with_moves(store, run)
    return run


def only_refresh_indexes(store: CheckpointStore, run: RunRecord, edits: Edits) -> bool:
    """Whether the edits are only those of a `git status`, which count as no change."""
    if not edits or not all(_is_index(e) or _is_shared_index(e, edits) for e in edits):
        return False
    from cerco.undo.git_index import staged_by

    tops = [store.workspace]
    if run.kind == "review":
        from cerco.undo.review_start import upper_of

        tops.append(upper_of(store, run))  # a new shared part is only there
    for edit in filter(_is_index, edits):
        folders = [f"{top}/{os.fsdecode(folder_of(edit.path))}" for top in tops]
        before = staged_by(edit.before, store.objects, folders)
        if before is None or before != staged_by(edit.after, store.objects, folders):
            return False
    return True


def _is_index(edit: Edit) -> bool:
    return edit.path.endswith(b"/index") and is_in_git(edit.path)


def _is_shared_index(edit: Edit, edits: Edits) -> bool:
    """As it writes a split index, git may add a shared part. Removing one may ruin the index."""
    is_shared = basename(edit.path).startswith(b"sharedindex.") and edit.before is None
    index = edits.at(folder_of(edit.path) + b"/index") if is_shared else None
    return index is not None and _is_index(index)


def _compare_with_the_start(
    store: CheckpointStore, run: RunRecord, busy_since: int
) -> tuple[RunRecord, Edits]:
    root = scan_workspace(store, run, ScanOptions("looking for changes", busy_since)).root
    edits, gone, unrecorded = compare(store.objects, tree_named(run.tree), root, run)
    lost = [path for path, entry in gone.items() if entry == TOO_LARGE]
    remade = [p for p, entry in gone.items() if entry == REMAKEABLE and not is_only_a_cache(p)]
    has_points = bool(points.points_of(store, run.id))
    run = run._replace(
        tree=run.tree if has_points else "",
        last_tree=name_of_tree(root) if has_points else "",
        lost=_some_of(lost),
        to_remake=_some_of(remade),
        unrecorded=_some_of(unrecorded),
    )
    return run, edits


def _some_of(paths: list[bytes]) -> tuple[str, ...]:
    return tuple(map(os.fsdecode, paths[:_MOST_NAMED]))


def _contest_later_than(ended: int, edits: Edits, store: CheckpointStore) -> Edits:
    if ended > time.time_ns():
        return edits
    with store.cursor() as cursor:
        statuses = ((edit, cursor.look(edit.path)) for edit in edits)
        return Edits(
            edit._replace(is_contested=True) if status and last_edited(status) > ended else edit
            for edit, status in statuses
        )
