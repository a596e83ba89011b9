"""Drop the changes of a run under --review: all of them, or some paths. This is final."""

import argparse

from cerco.cli import held, past_runs, printing
from cerco.cli.parser import Parser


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
    return 0
