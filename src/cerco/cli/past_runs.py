"""What `diff`, `undo`, `apply` and `discard` share: choosing a past run, and acting on it."""

import argparse
import datetime
import re
import time
from typing import NamedTuple

from cerco.api.session import finish_crashed_runs
from cerco.cli import printing
from cerco.cli.parser import Parser, add_workspace
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable, quoted, say, shell_word
from cerco.core.policy.loader.workspace import current_folder, resolve_workspace
from cerco.errors import UsageError
from cerco.undo import notices, points, run_recording
from cerco.undo.audit import log_action
from cerco.undo.change import Change, is_git_data, tally
from cerco.undo.edits import Edits
from cerco.undo.errors import ConflictError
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
    add_workspace(parser)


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


def store_of(arguments: argparse.Namespace, host: Host) -> CheckpointStore:
    return CheckpointStore(host.state_folder, resolve_workspace(arguments.workspace, host, Disk()))


def choose(arguments: argparse.Namespace, verb: str) -> ChosenRun:
    """The first word may name a run, by its ID or the end of it, or a point. The rest are paths."""
    host = recovered_host()
    words = list(arguments.words)
    named = words.pop(0) if words and _RUN_ID.fullmatch(words[0]) else None
    store = _store_with(named, host) if named else store_of(arguments, host)
    if not store.exists():
        raise _no_runs(store)
    with working_on(store, "read the run's changes"):
        runs = store.runs()
        to = getattr(arguments, "to", None)
        if named is None and words:
            named = next((run.id for run in runs if run.id.endswith(f"-{words[0]}")), None)
            if named:
                del words[0]
        if named is None and to is None and words and verb in _VERBS_FOR_ANY_RUN:
            to = words.pop(0) if _point_named(words[0], store, runs) else None
        paths = [absolute(word, store.workspace) for word in words]
        if to is not None:
            return _since_point(to, store, [store.load(named)] if named else runs, paths)
        run, edits = (store.load(named), None) if named else _default_run(runs, verb, store)
        if run is None:
            return ChosenRun(store, _NO_RUN, Edits(), paths)
        if verb == "discard" and not words and run_recording.drop_unread(store, run):
            log_action(store, "discard", run.id)
            return ChosenRun(store, run, Edits(), [])
        if verb == "undo" and run.kind == "review":
            edits = store.objects.edits(run.applied)
        elif edits is None:
            edits = run_recording.edits_so_far(store, run)
        if run.state == "running":
            run_recording.retain_objects(store, run, edits)
    return ChosenRun(store, run, edits, paths)


def _point_named(
    word: str, store: CheckpointStore, runs: list[RunRecord]
) -> tuple[RunRecord, points.Point] | None:
    if not _POINT_ID.fullmatch(word):
        return None
    every = ((run, point) for run in runs for point in points.points_of(store, run.id))
    return next((pair for pair in every if pair[1].id == word), None)


def _since_point(
    word: str, store: CheckpointStore, runs: list[RunRecord], paths: list[str]
) -> ChosenRun:
    if not (found := _point_named(word.strip().lower(), store, runs)):
        raise UsageError(
            f"there is no point {quoted(word)} in {printable(store.workspace)}. Older points are "
            "thinned as a run goes on. See `cerco runs` for those that there are."
        )
    run, point = found
    now = time.time_ns()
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


def _default_run(
    runs: list[RunRecord], verb: str, store: CheckpointStore
) -> tuple[RunRecord | None, Edits | None]:
    """Returns the last run that changed something, and its edits if they had to be read."""
    live = [run for run in runs if (run.kind, run.state) == ("checkpoint", "running")]
    ended = next((run for run in runs if run not in live and not run.has_changed_nothing), None)
    if ended and not ended.source:
        # A sandbox that began before that run may have gone on after it.
        runs = [
            *(run for run in live if run_recording.has_worked_since(store, run, ended.ended)),
            *runs,
        ]
    for last in runs:
        source = next((run for run in runs if run.id == last.source), None)
        if source and source.state == "running" and source.kind == "checkpoint":
            if edits := run_recording.edits_so_far(store, source):
                return source, edits
            break
        if last.state == "running" and last.kind == "checkpoint":
            if edits := run_recording.edits_so_far(store, last):
                _refuse_to_guess(runs, last, verb)
                return last, edits
        elif (
            last.state == "running"
            or not last.has_changed_nothing
            or (last.kind == "review" and verb not in _VERBS_FOR_ANY_RUN)
        ):
            break
    else:
        return (runs[0] if runs else None), None
    review = next((run for run in runs if run.id == last.review), None)
    if review and (verb not in _VERBS_FOR_ANY_RUN or (verb == "diff" and review.is_waiting)):
        return review, None
    _refuse_to_guess(runs, last, verb)
    return last, None


def _refuse_to_guess(runs: list[RunRecord], last: RunRecord, verb: str) -> None:
    older = next((run for run in runs if run.kind == "review" and run.is_waiting), None)
    if older and verb not in _VERBS_FOR_ANY_RUN and last.kind != "review":
        raise UsageError(
            f"the last run, {last.id}, was not under --review, but an earlier review waits. "
            f"To see it: cerco diff {older.id}. To {verb} it: cerco {verb} {older.id}"
        )


def _no_runs(store: CheckpointStore) -> UsageError:
    above = (CheckpointStore(store.state_folder, folder) for folder in ancestors(store.workspace))
    other = next((each.workspace for each in above if each.exists()), None)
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
    if not made:
        printing.line(f"Nothing to {verb} {chosen.where}.")
        return 0
    if verb == "apply":
        done = f"Applied {chosen.run.id}: {tally(one_by_one(made))}"
    else:
        what = f"Went back to {chosen.point.id}" if chosen.point else f"Undid {chosen.run.id}"
        done = f"{what}: {_name_what_went(made, chosen)}"
    undo = f"cerco undo {made.run}" if chosen.run.state == "running" else "cerco undo"
    printing.line(f"{done}. To take that back: {undo}")
    return 0


def _name_what_went(made: Changes, chosen: ChosenRun) -> str:
    """Lists what an undo took back, as it may have been the person's work. Returns the counts."""
    names, count = [], 0

    def noting(change: Change) -> Change:
        nonlocal count
        if change.status != "added" and change.kind != "folder" and not is_git_data(change):
            count += 1
            if count <= _MOST_REMARKS:
                names.append(printable(change.path))
        return change

    counts = tally(map(noting, one_by_one(made)), ("restored", "reverted", "removed"))
    if count > len(names):
        names.append(f"and {count - len(names):,} more: cerco diff --stat {made.run}")
    if names and chosen.run.kind == "checkpoint" and not chosen.paths:
        heading = "taken back, with any edits of yours to them in that time:"
        say("\n  ".join([heading, *names]))
        say(f"to get one again: cerco undo {made.run} PATH")
    return counts
