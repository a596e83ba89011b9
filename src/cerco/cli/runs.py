"""List this work tree's runs, newest first, with their restore points; or prune them."""

import argparse
from collections.abc import Iterator

from cerco.cli import past_runs, printing
from cerco.cli.parser import Parser
from cerco.core.host import fs
from cerco.core.host.paths import as_written
from cerco.core.policy.limits import shown_size
from cerco.errors import UsageError
from cerco.undo import points
from cerco.undo.locking import working_on
from cerco.undo.retention import prune, size_of
from cerco.undo.runs import DEFAULT_KEEP, DEFAULT_MAX_SIZE, RunRecord
from cerco.undo.store import CheckpointStore, every_store


def configure(parser: Parser) -> None:
    past_runs.add_workspace_or_work_tree(parser)
    parser.add_argument("--all", action="store_true", help="those of every workspace")
    parser.add_argument("--json", action="store_true", help="print them as a JSON list")
    parser.add_argument("--prune", action="store_true", help="first free the space that can be")
    parser.add_argument(
        "--keep", metavar="N", type=int, help="with --prune: keep N runs; 0 drops all that can go"
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.keep is not None and (arguments.keep < 0 or not arguments.prune):
        raise UsageError("--keep takes a number from 0 up, and goes with --prune.")
    host = past_runs.recovered_host()
    if arguments.all:
        stores = every_store(host.state_folder)
    elif arguments.prune:
        stores = [past_runs.store_of(arguments, host)]  # it deletes, so it keeps to one folder
    else:
        stores = past_runs.stores_of(arguments, host)
    found = []
    for store in filter(CheckpointStore.exists, stores):
        if arguments.prune:
            outcome = _prune(store, arguments.keep)
            if not arguments.json:
                printing.line(outcome)
        if runs := store.runs():
            found.append((store, runs))
    if arguments.json:
        every = [(run, store) for store, runs in found for run in runs]
        if not arguments.all:
            every.sort(key=lambda pair: pair[0].ended or pair[0].started, reverse=True)
        printing.as_json([_as_data(run, store) for run, store in every])
        return 0
    for store, runs in found:
        printing.line(f"{as_written(store.workspace)} ({shown_size(size_of(store))} stored)")
        printing.table(row for run in runs for row in _rows(run, store))
    if not found and not arguments.prune:
        printing.line("No run is recorded. One that changes nothing leaves no record.")
    return 0


def _prune(store: CheckpointStore, keep: int | None) -> str:
    with working_on(store, "prune"):
        size, runs = size_of(store), store.runs()
        if keep is None:
            keep = runs[0].keep if runs else DEFAULT_KEEP
            keep = keep if fs.path.isdir(store.workspace) else 0
        max_size = runs[0].max_size if runs else DEFAULT_MAX_SIZE
        dropped = prune(store, keep, max_size, thoroughly=True)
        freed = shown_size(max(0, size - size_of(store)))
    workspace = as_written(store.workspace)
    return f"Dropped {dropped} of {len(runs)} runs in {workspace}, and freed {freed}."


def _rows(run: RunRecord, store: CheckpointStore) -> Iterator[tuple[str, ...]]:
    yield run.id, run.kind, _status(run), run.short_command
    for point in reversed(points.points_of(store, run.id)):
        note = "by hand" if point.kind == points.BY_HAND and not run.is_by_hand else ""
        note = "files were deleted before this" if point.kind == points.AFTER_A_LOSS else note
        yield f"  {point.id}", "point", f"{past_runs.moment(point.time):%b %d %H:%M:%S}", note


def _status(run: RunRecord) -> str:
    if run.is_by_hand:
        return "by hand"
    if run.state == "running":
        return "running"
    if run.kind == "review" and not run.paths and (run.applied or run.discarded):
        return "applied" if run.applied else "discarded"
    count = f"{run.paths:,} {'waiting' if run.is_waiting else 'changed'}"
    if run.moved_refs:
        count += ", git's references moved"
    return f"{count}, cut short" if run.state == "interrupted" else count


def _as_data(run: RunRecord, store: CheckpointStore) -> dict[str, object]:
    started = past_runs.moment(run.started)
    return {
        "run": run.id,
        "workspace": as_written(store.workspace),
        "kind": run.kind,
        "state": run.state,
        "started": started.isoformat(timespec="seconds"),
        "command": run.command,
        "changes": None if run.state == "running" else run.paths,
        "waiting": run.kind == "review" and run.is_waiting,
        "points": [past_runs.point_as_data(point) for point in points.points_of(store, run.id)],
    }
