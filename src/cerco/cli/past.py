"""Choosing a past run, for the commands that show its changes or act on them."""

import argparse
import re
from typing import NamedTuple

from cerco.changes import ledger
from cerco.changes.audit import log_action
from cerco.changes.change import tally
from cerco.changes.entries import Edit
from cerco.changes.errors import ConflictError
from cerco.changes.handles import Changes, Conflicts
from cerco.changes.runs import Run
from cerco.changes.store import Store, every_store
from cerco.cli import printing
from cerco.cli.parser import add_workspace
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import ancestors, is_within
from cerco.host.text import printable, quoted, say, shell_word
from cerco.policy.loader.workspace import current_folder, resolve_workspace
from cerco.sandbox.session import finish_crashed_runs

CONFLICT = 1

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_MOST_REMARKS = 50


class Chosen(NamedTuple):
    store: Store
    run: Run
    edits: list[Edit]  # for a review, those still waiting
    paths: list[str]

    @property
    def changes(self) -> Changes:
        return Changes(self.store, self.run, self.edits)


def add_run_and_paths(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [OPTIONS] [RUN] [PATH...]"
    parser.add_argument(
        "words",
        metavar="RUN, PATH",
        nargs="*",
        help="a run from `cerco runs` (default: the last), and the paths to keep to",
    )
    add_workspace(parser)


def add_conflict_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    for flag, value, meaning in (
        ("--skip-conflicts", "skip", "leave what was edited since, and do the rest"),
        ("--force", "overwrite", "overwrite what was edited since; that too can be undone"),
    ):
        group.add_argument(flag, dest="conflicts", action="store_const", const=value, help=meaning)
    parser.set_defaults(conflicts="stop")


def recovered_host() -> Host:
    host = Host.current()
    finish_crashed_runs(host)
    return host


def store_of(arguments: argparse.Namespace, host: Host) -> Store:
    return Store(host.state_folder, resolve_workspace(arguments.workspace, host, Disk()))


def choose(arguments: argparse.Namespace, verb: str) -> Chosen:
    host, words = recovered_host(), list(arguments.words)
    if words and _RUN_ID.fullmatch(words[0]):
        store, named = _store_with(words[0], host), words.pop(0)
    else:
        store, named = store_of(arguments, host), None
    if not store.exists():
        raise _no_runs(store)
    with ledger.working_on(store, "read the run's changes"):
        runs = store.runs()
        if named is None and words:
            named = next((run.id for run in runs if run.id.endswith(f"-{words[0]}")), None)
            words = words[bool(named) :]
        run = store.load(named) if named else _usual(runs, verb, store)
        if verb == "discard" and not words and ledger.drop_unread(store, run):
            log_action(store, "discard", run.id)
            return Chosen(store, run, [], [])
        if verb == "undo" and run.kind == "review":
            edits = store.objects.edits(run.applied)
        else:
            edits = ledger.edits_so_far(store, run)
        if run.state == "running":
            ledger.hold(store, run, edits)
    return Chosen(store, run, edits, [_absolute(word, store.workspace) for word in words])


def _store_with(run_id: str, host: Host) -> Store:
    for store in every_store(host.state_folder):
        if store.find(run_id) and store.exists():
            return store
    raise UsageError(f"there is no run {quoted(run_id)}. See `cerco runs --all`.")


def _usual(runs: list[Run], verb: str, store: Store) -> Run:
    if not runs:
        raise _no_runs(store)
    last = runs[0]
    source = next((run for run in runs if run.id == last.source), None)
    if source and source.state == "running" and source.kind == "checkpoint":
        last = source
    review = next((run for run in runs if run.id == last.review), None)
    if review and (verb in ("apply", "discard") or (verb == "diff" and review.is_waiting)):
        return review
    if verb in ("apply", "discard") and last.kind != "review":
        older = next((run for run in runs if run.kind == "review" and run.is_waiting), None)
        if older:
            raise UsageError(
                f"the last run, {last.id}, was not under --review, but an earlier review waits. "
                f"To see it: cerco diff {older.id}. To {verb} it: cerco {verb} {older.id}"
            )
    return last


def _no_runs(store: Store) -> UsageError:
    above = (Store(store.state_folder, folder) for folder in ancestors(store.workspace))
    other = next((each.workspace for each in above if each.exists()), None)
    advice = "Run a command with --checkpoint or --review first."
    if other:
        advice = f"Did you mean --workspace {shell_word(other)}?"
    return UsageError(f"no run is recorded for {printable(store.workspace)}. {advice}")


def _absolute(path: str, workspace: str) -> str:
    """Relative to the current folder, or from outside the workspace to that."""
    here = current_folder()
    return fs.path.join(here if is_within(here, workspace) else workspace, path) if path else ""


def require_review(run: Run) -> None:
    if run.kind != "review":
        raise UsageError(
            f"the run {run.id} was not under --review, so its changes are in the workspace "
            f"already. To take them back: cerco undo {run.id}"
        )


def install(chosen: Chosen, verb: str, conflicts: Conflicts) -> int:
    """Apply or undo, and say what came of it."""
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
    if made:
        done, counts = "Applied", tally(list(made))
        if verb == "undo":
            done, counts = "Undid", tally(list(made), ("restored", "reverted", "removed"))
        undo = f"cerco undo {made.run}" if chosen.run.state == "running" else "cerco undo"
        printing.line(f"{done} {chosen.run.id}: {counts}. To take that back: {undo}")
    else:
        printing.line(f"Nothing to {verb} in {chosen.run.id}.")
    return 0
