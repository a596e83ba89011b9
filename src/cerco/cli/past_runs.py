"""What `diff`, `undo`, `apply` and `discard` share: choosing a past run, and acting on it."""

import argparse
import datetime
import re
import time
from typing import NamedTuple

from cerco.api.session import finish_crashed_runs
from cerco.cli import default_run, printing
from cerco.cli.default_run import PastRun
from cerco.cli.parser import Parser
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable, quoted, say, shell_word
from cerco.core.policy.loader.workspace import current_folder, is_current_folder, resolve_workspace
from cerco.errors import UsageError
from cerco.undo import notices, outside_refs, points, run_recording
from cerco.undo.audit import log_action
from cerco.undo.change import Change, is_git_data, tally
from cerco.undo.edits import Edits
from cerco.undo.errors import ConflictError, OtherBranchError
from cerco.undo.handles import Changes, Conflicts, one_by_one
from cerco.undo.locking import working_on
from cerco.undo.remakeable import is_in_git
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore, every_store

CONFLICT = 1

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_POINT_ID = re.compile(r"[0-9a-f]{8}")
_VERBS_FOR_ANY_RUN = ("diff", "undo")  # the others act only on a review
_MOST_REMARKS = 50
# It stands in when every run has changed nothing, and so left no record.
_NO_BOUNDARY = {
    "levels": {"": "writable"},
    "git_roots": [],
    "exclude": [],
    "secret": [],
    "writable": [],
}
_NO_RUN = RunRecord("", "checkpoint", 0, _NO_BOUNDARY, 0, 0)


class ChosenRun(NamedTuple):
    store: CheckpointStore
    run: RunRecord
    edits: Edits  # for a review, those still waiting
    paths: list[str]
    point: points.Point | None = None  # if the edits lead from that until now

    @property
    def changes(self) -> Changes:
        # Whoever took a point by hand means all of the workspace as it was then.
        is_exact = self.point is not None and self.point.kind == points.BY_HAND
        since = self.point.time if self.point else 0
        return Changes(self.store, self.run, self.edits, spares_yours=not is_exact, since=since)

    @property
    def where(self) -> str:
        if self.point:
            return f"since {self.point.id}"
        return f"in {self.run.id}" if self.run.id else "here: no run has changed anything"


def add_run_and_paths(parser: Parser) -> None:
    parser.usage = f"{parser.prog} [OPTIONS] [RUN] [PATH...]"
    parser.add_argument(
        "words",
        metavar="RUN, PATH",
        nargs="*",
        help="a run from `cerco runs` (default: the last that changed something), "
        "and the paths to keep to",
    )
    add_workspace_or_work_tree(parser)


def add_workspace_or_work_tree(parser: Parser) -> None:
    meaning = "keep to the runs of this folder (default: those of the whole work tree)"
    parser.add_argument("--workspace", metavar="DIR", help=meaning)


def add_point(parser: Parser, meaning: str) -> None:
    parser.add_argument(
        "--to", metavar="POINT", help=f"{meaning} a restore point from `cerco runs`"
    )


def add_conflict_flags(parser: Parser) -> None:
    add_choice = parser.add_one_of()
    for flag, value, meaning in (
        ("--skip-conflicts", "skip", "leave what was edited since, and do the rest"),
        ("--force", "overwrite", "overwrite what was edited since; that too can be undone"),
    ):
        add_choice(flag, dest="conflicts", action="store_const", const=value, help=meaning)
    parser.set_defaults(conflicts="stop")


def recovered_host() -> Host:
    host = Host.current()
    finish_crashed_runs(host)
    return host


def workspace_of(arguments: argparse.Namespace, host: Host) -> str:
    named = "." if arguments.workspace is None else arguments.workspace
    return resolve_workspace(named, host, Disk())


def store_of(arguments: argparse.Namespace, host: Host) -> CheckpointStore:
    return CheckpointStore(host.state_folder, workspace_of(arguments, host))


def stores_of(arguments: argparse.Namespace, host: Host) -> list[CheckpointStore]:
    """Returns the workspace's store, and without --workspace the rest of the work tree's."""
    own = store_of(arguments, host)
    stores = [own] if own.exists() else []
    if arguments.workspace is None:
        stores += default_run.stores_of_work_tree(own.workspace, host)
    return stores


def choose(arguments: argparse.Namespace, verb: str) -> ChosenRun:
    """The first word may name a run, by its ID or the end of it, or a point. The rest are paths."""
    host = recovered_host()
    words, to = list(arguments.words), getattr(arguments, "to", None)
    if words and _RUN_ID.fullmatch(words[0]):
        own = _store_with(words[0], host)
        stores = [own]
    else:
        own, stores = store_of(arguments, host), stores_of(arguments, host)
    if not stores:
        raise _no_runs(own)
    history = default_run.history_of(stores)

    named = _run_named(words[0], history) if words else None
    if named:
        del words[0]
    elif to is None and words and verb in _VERBS_FOR_ANY_RUN and _point_named(words[0], history):
        to = words.pop(0)
    paths = [absolute(word, (named.store if named else own).workspace) for word in words]
    if to is not None:
        return _since_point(to, own, [named] if named else history, paths)

    if named:
        return _read(named, verb, paths)
    if verb in _VERBS_FOR_ANY_RUN:
        last = default_run.for_diff_or_undo(history, own.workspace, verb, paths)
    else:
        last = default_run.for_apply_or_discard(history, own.workspace, verb)
    if last is None:
        return ChosenRun(stores[0], _NO_RUN, Edits(), paths)
    _say_if_elsewhere(last, own)
    return _read(last, verb, paths)


def _read(past: PastRun, verb: str, paths: list[str]) -> ChosenRun:
    store = past.store
    with working_on(store, "read the run's changes"):
        run = store.load(past.run.id)  # it may have ended meanwhile
        if verb == "discard" and not paths and run_recording.drop_unread(store, run):
            log_action(store, "discard", run.id)
            return ChosenRun(store, run, Edits(), [])
        edits = default_run.edits_for(verb, store, run)
        if run.state == "running":
            run_recording.retain_objects(store, run, edits)
    return ChosenRun(store, run, edits, paths)


def _say_if_elsewhere(past: PastRun, own: CheckpointStore) -> None:
    if past.store.workspace != own.workspace:
        say(f"the run {past.run.id} was in {printable(past.store.workspace)}")


def say_what_else_waits(chosen: ChosenRun, verb: str) -> None:
    folder = chosen.store.workspace
    stores = [chosen.store, *default_run.stores_of_work_tree(folder, Host.current())]
    history = [PastRun(store, run) for store in stores for run in store.runs()]
    for line in default_run.waiting_reviews(history, folder, verb, but=chosen.run.id):
        say(line)


def say_what_moved_outside(chosen: ChosenRun) -> bool:
    """Names git's references that no undo can put back. Returns whether there are any."""
    is_here = is_current_folder(chosen.store.workspace)
    lines = outside_refs.ways_back(chosen.store, chosen.run, is_here=is_here)
    for line in lines:
        say(line)
    return bool(lines)


def _run_named(word: str, history: list[PastRun]) -> PastRun | None:
    return next((each for each in history if f"-{each.run.id}".endswith(f"-{word}")), None)


def _point_named(word: str, history: list[PastRun]) -> tuple[PastRun, points.Point] | None:
    if not _POINT_ID.fullmatch(word):
        return None
    every = (
        (each, point) for each in history for point in points.points_of(each.store, each.run.id)
    )
    return next((pair for pair in every if pair[1].id == word), None)


def _since_point(
    word: str, own: CheckpointStore, history: list[PastRun], paths: list[str]
) -> ChosenRun:
    if not (found := _point_named(word.strip().lower(), history)):
        raise UsageError(
            f"there is no point {quoted(word)} in {printable(own.workspace)}. Older points are "
            "thinned as a run goes on. See `cerco runs` for those that there are."
        )
    past, point = found
    _say_if_elsewhere(past, own)
    store = past.store
    with working_on(store, "read the run's changes"):
        run, now = store.load(past.run.id), time.time_ns()
        # A lock that git held just then would block it for good.
        edits = Edits(
            edit
            for edit in run_recording.edits_since(store, run, point.name)
            if edit.after or not (is_in_git(edit.path) and edit.path.endswith(b".lock"))
        )
        run_recording.retain_objects(store, run, edits)
        is_original = bool(edits) and run_recording.is_as_safe_as_the_start(store, run, point.name)
    return ChosenRun(store, run._replace(is_original=is_original, ended=now), edits, paths, point)


def point_as_data(point: points.Point) -> dict[str, str]:
    return {"id": point.id, "time": moment(point.time).isoformat(timespec="seconds")}


def moment(nanoseconds: int) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(nanoseconds / 1e9).astimezone()


def _store_with(run_id: str, host: Host) -> CheckpointStore:
    for store in every_store(host.state_folder):
        if store.find(run_id) and store.exists():
            return store
    raise UsageError(f"there is no run {quoted(run_id)}. See `cerco runs --all`.")


def _no_runs(store: CheckpointStore) -> UsageError:
    above = [CheckpointStore(store.state_folder, folder) for folder in ancestors(store.workspace)]
    every = every_store(store.state_folder, skips_unreadable=True)
    below = [each for each in every if is_within(each.workspace, store.workspace)]
    other = next((each.workspace for each in (*above, *below) if each.exists()), None)
    advice = "Each is, unless --no-checkpoint or the policy says otherwise."
    if Host.current().is_sandboxed:
        advice = "A sandbox cannot reach its own checkpoints, so run this outside."
    elif other:
        advice = f"Did you mean --workspace {shell_word(other)}?"
    return UsageError(f"no run is recorded for {printable(store.workspace)}. {advice}")


def absolute(path: str, workspace: str) -> str:
    """A path starts at the current folder, or at the workspace if that folder is outside it."""
    here = current_folder()
    return fs.path.join(here if is_within(here, workspace) else workspace, path) if path else ""


def require_review(run: RunRecord) -> None:
    if not run.id:
        raise UsageError("no review is waiting. Run a command with --review first.")
    if run.kind != "review":
        raise UsageError(
            f"the run {run.id} was not under --review, so its changes are in the workspace "
            f"already. To take them back: cerco undo {run.id}"
        )


def apply_or_undo(chosen: ChosenRun, verb: str, conflicts: Conflicts) -> int:
    """Makes the changes, says what came of them, and returns the exit status."""
    if not chosen.run.id:
        printing.line(f"Nothing to {verb} {chosen.where}.")
        return 0
    act = chosen.changes.apply if verb == "apply" else chosen.changes.undo
    try:
        made = act(*chosen.paths, conflicts=conflicts)
    except OtherBranchError as error:
        say(str(error))
        say("to leave git's data as it is and change only the files: --skip-conflicts")
        return CONFLICT
    except ConflictError as error:
        say(str(error))
        say("to leave those and do the rest: --skip-conflicts. To overwrite them: --force")
        return CONFLICT
    for remark in made.remarks[:_MOST_REMARKS]:
        say(remark)
    if len(made.remarks) > _MOST_REMARKS:
        say(f"and {len(made.remarks) - _MOST_REMARKS:,} more were left")
    if verb == "undo" and not chosen.paths:
        for line in notices.beyond_undoing(chosen.run):
            say(line)
        if say_what_moved_outside(chosen) and not made:
            printing.line(f"No file to undo {chosen.where}. For earlier runs, see `cerco runs`.")
            return CONFLICT
    if not made:
        printing.line(f"Nothing to {verb} {chosen.where}.")
        return 0
    if verb == "apply":
        done = f"Applied {chosen.run.id}: {tally(one_by_one(made))}"
    else:
        what = f"Went back to {chosen.point.id}" if chosen.point else f"Undid {chosen.run.id}"
        done = f"{what}: {_name_what_went(made, chosen)}"
    is_the_default = chosen.run.state != "running" and is_current_folder(chosen.store.workspace)
    undo = "cerco undo" if is_the_default else f"cerco undo {made.run}"
    printing.line(f"{done}. To take that back: {undo}")
    return 0


def _name_what_went(made: Changes, chosen: ChosenRun) -> str:
    """Lists what an undo took back, as it may have been the person's work. Returns the counts."""
    overwritten: list[str] = []
    restored: list[str] = []

    def noting(change: Change) -> Change:
        if change.kind != "folder" and not is_git_data(change):
            (restored if change.status == "added" else overwritten).append(change.path)
        return change

    def say_list(heading: str, paths: list[str]) -> None:
        names = [printable(path) for path in paths[:_MOST_REMARKS]]
        if len(paths) > len(names):
            names.append(f"and {len(paths) - len(names):,} more: cerco diff --stat {made.run}")
        say("\n  ".join([heading, *names]))

    counts = tally(map(noting, one_by_one(made)), ("restored", "reverted", "removed"))
    if chosen.run.kind != "checkpoint" or chosen.paths:
        return counts
    if restored and chosen.point:
        say_list("brought back, even if it was you who deleted them since:", restored)
    if overwritten:
        say_list("taken back, with any edits of yours to them in that time:", overwritten)
        say(f"to get one again: cerco undo {made.run} PATH")
    return counts
