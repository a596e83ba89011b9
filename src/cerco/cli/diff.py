"""Show what a run changed, or under --review what waits to be applied.

On a terminal the output is for reading. Anywhere else it is a patch for `git apply`."""

import argparse
import os
import stat
import sys

from cerco.cli import held, past_runs, printing
from cerco.cli.diff_view import DiffView
from cerco.cli.parser import Parser
from cerco.core.host.folders import Host
from cerco.core.host.text import printable, say
from cerco.undo import run_recording
from cerco.undo.authors import find_persons_changes
from cerco.undo.change import Change, describe, implied_folders, is_git_data, kind_of
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry
from cerco.undo.errors import listed
from cerco.undo.handles import relative_path
from cerco.undo.locking import working_on
from cerco.undo.objects import Objects
from cerco.undo.patch import is_in_patch, patch_of
from cerco.undo.plan import select
from cerco.undo.remakeable import is_in_git


def configure(parser: Parser) -> None:
    past_runs.add_run_and_paths(parser)
    past_runs.add_point(parser, "compare the workspace as it is now with")
    held.add_flag(parser, "show only")
    add_form = parser.add_one_of()
    for form, meaning in (
        ("stat", "one line for each path"),
        ("json", "every path, as JSON"),
        ("patch", "a patch for `git apply`; the default when piped"),
    ):
        add_form(f"--{form}", dest="form", action="store_const", const=form, help=meaning)
    parser.add_argument(
        "--color",
        metavar="WHEN",
        choices=("auto", "always", "never"),
        default="auto",
        help="auto (default), never, or always, which gives a pager the form for reading",
    )


def execute(arguments: argparse.Namespace) -> int:
    waiting = held.ChosenHeldChanges(arguments)
    in_full = arguments.form != "stat"
    has_runs = bool(past_runs.stores_of(arguments, Host.current()))
    is_alone = arguments.held or bool(waiting.held and not has_runs)
    if not is_alone:
        _show_run(arguments, waiting.as_data())
    elif arguments.form == "json":
        printing.as_json({"version": 1, "changes": [], "held": waiting.as_data()})
    elif not waiting.held:
        say("nothing is held")
    if arguments.form != "json":
        is_for_reading = os.isatty(1) or arguments.color == "always" or not in_full
        waiting.show(in_full=in_full, is_output=arguments.held or is_for_reading)
    return 0


def _show_run(arguments: argparse.Namespace, waiting: list[dict[str, object]]) -> None:
    chosen = past_runs.choose(arguments, "diff")
    store, run, edits, paths, point = chosen
    edits = select(edits, [relative_path(path, store.workspace) for path in paths])
    boundary, objects = run_recording.boundary_of(store, run), store.objects
    changes = describe(edits, boundary, objects, run)
    pairs = list(zip(edits, changes, strict=True))
    is_terminal = os.isatty(1)
    may_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    is_coloured = arguments.color == "always" or (arguments.color == "auto" and may_colour)
    view = DiffView(boundary, objects, is_coloured=is_coloured, shows_git=bool(paths))
    if arguments.form == "json":
        listed = [_as_data(edit, change, view, objects) for edit, change in pairs]
        facts = {"run": run.id or None, "kind": run.kind, "workspace": store.workspace}
        printing.as_json({"version": 1, **facts, "changes": listed, "held": waiting})
    elif not edits and (point or not run.id):
        say(f"nothing has changed since {point.id}" if point else "no run has changed anything")
    elif not edits:
        say(f"{run.id} {'has no change waiting' if run.kind == 'review' else 'changed no file'}")
    elif arguments.form == "stat":
        view.summary(run, pairs)
    elif arguments.form is None and (is_terminal or is_coloured):
        view.in_full(run, pairs)
    else:
        for chunk in patch_of(pairs, boundary, objects):
            sys.stdout.buffer.write(_harmless(chunk) if is_terminal else chunk)
        sys.stdout.flush()
        _say_the_rest(changes, [c for edit, c in pairs if not is_in_patch(edit, c, boundary)])
    if run.kind == "checkpoint" and edits and not point:
        _say_which_are_yours(chosen, edits)
    if not paths:
        past_runs.say_what_moved_outside(chosen)
    if run.kind == "review":
        past_runs.say_what_else_waits(chosen, "apply")


def _say_which_are_yours(chosen: past_runs.ChosenRun, edits: Edits) -> None:
    """They stay in the diff, which must hide nothing that differs."""
    with working_on(chosen.store, "read the run's changes"):
        yours = find_persons_changes(chosen.store, chosen.run, edits)
    files = {path for path in yours.paths if not is_in_git(path)}
    if names := [os.fsdecode(path) for path in sorted(files | yours.repositories)]:
        say(f"not the run's work, as you changed it while no command ran: {listed(names)}")


def _harmless(chunk: bytes) -> bytes:
    lines = chunk.decode("utf-8", "surrogateescape").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines).encode()


def _say_the_rest(changes: list[Change], omitted: list[Change]) -> None:
    """Tells on stderr of the warnings and the changes that a patch cannot hold."""
    for change in changes:
        if change.warning:
            say(f"the host may later run {printable(change.path)}: {change.warning}")
        if change.protected:
            say(f"protected, so apply and undo hold it back: {printable(change.path)}")
    implied = implied_folders(changes)
    names = [change.path for change in omitted if change.path not in implied]
    in_git = {change.path for change in omitted if is_git_data(change)}
    names = [name for name in names if name not in in_git]
    if in_git:
        names.append("git's data")
    if names:
        say(f"not in the patch (see --stat): {listed(names)}")


def _as_data(edit: Edit, change: Change, view: DiffView, objects: Objects) -> dict[str, object]:
    def side(entry: Entry | None) -> dict[str, object] | None:
        if entry is None:
            return None
        facts: dict[str, object] = {"kind": kind_of(entry), "mode": f"{entry.mode & 0o7777:04o}"}
        if stat.S_ISREG(entry.mode):
            facts["size"] = entry.size
        elif stat.S_ISLNK(entry.mode):
            facts["target"] = os.fsdecode(objects.get(entry.digest))
        return facts

    counts = view.line_counts(edit)
    lines = counts and {"added": counts[0], "removed": counts[1]}
    return {
        **change._asdict(),
        "before": side(edit.before),
        "after": side(edit.after),
        "lines": lines,
    }
