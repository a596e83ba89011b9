"""What a person is told about a checkpoint, before the run and after it."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from cerco.core.host import fs
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.undo.boundary import HIDDEN
from cerco.undo.entries import LEFT_OUT, REMAKEABLE, TOO_LARGE, Entry
from cerco.undo.errors import VANISHED, listed
from cerco.undo.remakeable import is_only_a_cache
from cerco.undo.runs import RunRecord
from cerco.undo.store import CheckpointStore

_MOST_REMEMBERED = 1000


def in_full(run: RunRecord, perimeter: Perimeter, left_out: Mapping[bytes, Entry]) -> list[str]:
    """Lists all that is not covered, for somebody who asked for the checkpoint or the review."""
    lines = []
    if run.kind == "checkpoint":
        if exclude := perimeter.changes.exclude:
            names = ", ".join(map(printable, exclude))
            lines.append(f"not in the checkpoint, as the policy excludes them: {names}")
        hidden = [
            path
            for path, level in run.boundary["levels"].items()
            if level == HIDDEN and fs.path.lexists(f"{perimeter.workspace}/{path}")
        ]
        if hidden:
            lines.append(f"not in the checkpoint, as the policy hides them: {listed(hidden)}")
        if closed := _those(left_out, LEFT_OUT):
            lines.append(f"not in the checkpoint, as they cannot be read: {listed(closed)}")
    # A review of a subfolder gets the repository's git data read-only.
    has_read_only_git = run.kind == "review" and not fs.path.lexists(f"{perimeter.workspace}/.git")
    outside = [
        perimeter.short(rule.path)
        for rule in perimeter.rules
        if rule.level == "write" and not is_within(rule.path, perimeter.workspace)
        if not (has_read_only_git and rule.name == "git")
    ]
    fate = "take effect at once" if run.kind == "review" else "cannot be undone"
    return lines + ([f"writes outside the workspace {fate}: {listed(outside)}"] if outside else [])


def once(
    store: CheckpointStore, left_out: Mapping[bytes, Entry], flag: str = "--checkpoint"
) -> list[str]:
    """One line on what the budget left out, unless that has been said of this workspace."""
    made = [path for path in _those(left_out, REMAKEABLE) if not is_only_a_cache(os.fsencode(path))]
    large, closed = _those(left_out, TOO_LARGE), _those(left_out, LEFT_OUT)
    # That folders are made again is one fact, however many of them there come to be.
    untold = set(_untold(store, [*large, *closed, *(["/"] if made else [])]))
    parts = [f"can be made again ({listed(made)})"] if "/" in untold else []
    if large := [path for path in large if path in untold]:
        parts.append(f"is too large ({listed(large)})")
    advice = f". {flag} covers all that it can read" if parts else ""
    if closed := [path for path in closed if path in untold]:
        parts.append(f"cannot be read ({listed(closed)})")
    return [f"undo leaves out what {' and what '.join(parts)}{advice}"] if parts else []


def _untold(store: CheckpointStore, facts: list[str]) -> list[str]:
    told: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        told = os.fsdecode(store.read("told")).split("\0") if facts else []
    known = set(told)
    untold = [fact for fact in facts if fact not in known]
    if untold:
        kept = [*told[-_MOST_REMEMBERED:], *facts]
        store.write("told", os.fsencode("\0".join(dict.fromkeys(kept))))
    return untold


def _those(left_out: Mapping[bytes, Entry], kind: Entry) -> list[str]:
    return [os.fsdecode(path) for path, entry in left_out.items() if entry == kind]


def beyond_undoing(run: RunRecord) -> list[str]:
    """What an undo of this run cannot put right."""
    return [
        f"{what}: {listed(paths)}"
        for what, paths in (
            ("gone, and too large to have been recorded", run.lost),
            ("gone, and to be made again", run.to_remake),
            ("left as it is, being too large to record", run.unrecorded),
        )
        if paths
    ]


def after(store: CheckpointStore, run: RunRecord, *, is_terminal: bool) -> list[str]:
    """The store must be locked. A default checkpoint's summary goes only to a terminal."""
    lines = beyond_undoing(run._replace(to_remake=(), unrecorded=()))
    lines += once(store, dict.fromkeys(map(os.fsencode, run.unrecorded), TOO_LARGE))
    if run.paths and (is_terminal or not run.is_default):
        return lines + _summary(store, run)
    return lines + ([] if run.is_default else [nothing_changed(run)])


def nothing_changed(run: RunRecord) -> str:
    return "no change is waiting" if run.kind == "review" else "no file was changed"


def _summary(store: CheckpointStore, run: RunRecord) -> list[str]:
    from cerco.undo import run_recording
    from cerco.undo.change import Change, describe_each, tally

    edits, risky = run_recording.edits_so_far(store, run), []

    def noting_risks(change: Change) -> Change:
        if change.warning:
            risky.append(change.path)
        return change

    changes = describe_each(edits, run_recording.boundary_of(store, run), store.objects, run)
    counts = tally(map(noting_risks, changes))
    warnings: Sequence[str] = [f"the host may later run: {listed(risky)}"] if risky else []
    if run.kind == "review":
        advice = "See `cerco diff`, then `cerco apply` or `cerco discard`"
        return [*warnings, f"waiting for review: {counts}. {advice}"]
    if run.is_default:
        counts, warnings = "; ".join([counts, *warnings]), []
    if any(edit.is_contested for edit in edits):
        warnings = [f"{VANISHED}. An undo cannot bring that back", *warnings]
    return [*warnings, f"changed: {counts}. See `cerco diff`, or `cerco undo`"]
