"""Take a restore point of the workspace now, for `cerco undo --to POINT`.

Like a run's checkpoint, it leaves out what can be made again and what is too large."""

import argparse
import sys

from cerco.api.change_tracker import new_run
from cerco.cli import past_runs, printing
from cerco.cli.parser import Parser, add_policy_file, add_workspace
from cerco.core.host.disk import Disk
from cerco.core.host.text import say
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.errors import UsageError
from cerco.undo import notices, points, retention, run_recording
from cerco.undo.entries import name_of_tree
from cerco.undo.locking import working_on
from cerco.undo.runs import RunRecord, new_id
from cerco.undo.scan import ScanOptions
from cerco.undo.store import CheckpointStore


def configure(parser: Parser) -> None:
    add_workspace(parser)
    add_policy_file(parser)
    parser.add_argument("--all", action="store_true", help="leave nothing out for its size or kind")
    parser.add_argument("--json", action="store_true", help="print the point as JSON")


def execute(arguments: argparse.Namespace) -> int:
    host = past_runs.recovered_host()
    if host.is_sandboxed:
        raise UsageError(
            "a point taken inside a sandbox would be lost with it. Run `cerco checkpoint` outside."
        )
    store = past_runs.store_of(arguments, host)
    perimeter = load_perimeter(store.workspace, arguments.policy, None, host, Disk())
    own = new_run(perimeter, new_id())._replace(
        command="cerco checkpoint", is_by_hand=True, is_original=True, has_budget=True
    )
    with working_on(store, "take a checkpoint"):
        # Only a live run's own start can tell which hooks and settings are the person's.
        live = (run for run in store.runs() if (run.kind, run.state) == ("checkpoint", "running"))
        run = next(live, own)
        if run is own and sys.platform == "linux":
            from cerco.core.linux.guard.sites import note_what_would_run

            note_what_would_run(perimeter)
            run = own._replace(notes_judged=True)
        point = _take(store, run, is_whole=arguments.all)
    if arguments.json:
        printing.as_json({"version": 1, "run": run.id, **past_runs.point_as_data(point)})
    else:
        printing.line(f"Took the point {point.id}. To go back: cerco undo --to {point.id}")
    return 0


def _take(store: CheckpointStore, run: RunRecord, *, is_whole: bool) -> points.Point:
    busy_since = None if run.is_by_hand else run.started
    scan_options = ScanOptions(
        "taking a checkpoint", busy_since, run.max_size if is_whole else None
    )
    looking = run._replace(has_budget=run.has_budget and not is_whole)
    root, left_out = run_recording.scan_workspace(store, looking, scan_options)
    tree = name_of_tree(root)
    if run.is_by_hand:
        store.save(run._replace(state="finished", ended=run.started, tree=tree, last_tree=tree))
    point = points.add(store, run.id, points.BY_HAND, tree)
    for line in notices.once(store, left_out, "--all"):
        say(line)
    retention.prune(store, max(run.keep, 1), run.max_size)
    return point
