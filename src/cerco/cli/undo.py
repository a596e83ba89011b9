"""Take back what a run, an apply or an undo changed: all of it, or some paths.

If one of those paths was edited since, nothing changes and the exit status is 1. An undo is a
run of its own, so a second `cerco undo` takes it back; what it overwrote is kept for a week."""

import argparse

from cerco.cli import past_runs
from cerco.cli.parser import Parser
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    past_runs.add_run_and_paths(parser)
    past_runs.add_point(parser, "go back to")
    past_runs.add_conflict_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    chosen = past_runs.choose(arguments, "undo")
    if chosen.run.kind == "review" and chosen.run.is_waiting and not chosen.edits:
        raise UsageError(
            f"the run {chosen.run.id} was under --review, and none of its changes is applied. "
            f"To drop them: cerco discard {chosen.run.id}"
        )
    return past_runs.apply_or_undo(chosen, "undo", arguments.conflicts)
