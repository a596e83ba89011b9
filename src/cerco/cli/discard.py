"""Drop the changes of a run under --review: all of them, or some paths. This is final."""

import argparse

from cerco.cli import held, past_runs, printing
from cerco.cli.parser import Parser
from cerco.core.host.text import say
from cerco.undo import run_recording
from cerco.undo.discarded import left_in_git
from cerco.undo.locking import working_on


def configure(parser: Parser) -> None:
    past_runs.add_run_and_paths(parser)
    held.add_flag(parser, "drop")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.held:
        return held.ChosenHeldChanges(arguments).drop()
    chosen = past_runs.choose(arguments, "discard")
    past_runs.require_review(chosen.run)
    if chosen.edits or chosen.paths:
        chosen.changes.discard(*chosen.paths)
    if not chosen.edits and not chosen.run.is_waiting:
        printing.line(f"Nothing to discard in {chosen.run.id}.")
    else:
        which = "those changes" if chosen.paths else "the changes"
        printing.line(f"Discarded {which} of {chosen.run.id}.")
    if chosen.edits:
        _say_what_git_still_holds(chosen)
    if not chosen.paths:
        past_runs.say_what_moved_outside(chosen)
    past_runs.say_what_else_waits(chosen, "discard")
    return 0


def _say_what_git_still_holds(chosen: past_runs.ChosenRun) -> None:
    store = chosen.store
    with working_on(store, "read the run's changes"):
        run = store.find(chosen.run.id) or chosen.run
        waiting = run_recording.waiting(store, run, chosen.edits)
        dropped = [edit for edit in chosen.edits if not waiting.at(edit.path)]
        applied = store.objects.edits(run.applied)
        lines = left_in_git(store, dropped, waiting, f"cerco discard {run.id}")
        lines += left_in_git(store, dropped, applied, f"cerco undo {run.id}")
    for line in lines:
        say(line)
