"""Put the changes of a run under --review into the workspace: all of them, or some paths.

If one of those paths was edited since the run began, nothing changes and the exit status is 1."""

import argparse

from cerco.cli import held, past_runs
from cerco.cli.parser import Parser
from cerco.errors import UsageError


def configure(parser: Parser) -> None:
    past_runs.add_run_and_paths(parser)
    past_runs.add_conflict_flags(parser)
    held.add_flag(parser, "let in")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.held:
        return held.ChosenHeldChanges(arguments).admit()
    chosen = past_runs.choose(arguments, "apply")
    run = chosen.run
    past_runs.require_review(run)
    if run.discarded and not run.applied and not chosen.edits:
        raise UsageError(f"the changes of {run.id} were discarded, so they cannot be applied.")
    status = past_runs.apply_or_undo(chosen, "apply", arguments.conflicts)
    past_runs.say_what_else_waits(chosen, "apply")
    return status
