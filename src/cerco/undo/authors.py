"""Which of a run's changes are the person's own, so that an undo leaves them.

The kernel does not note who wrote a file. But a file that was written while the sandbox had no
process, and not touched since, is not the sandbox's work. Both of its times must say so: a program
can set the modification time, and an earlier undo moves only the change time.
"""

import re
import stat
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from cerco.undo.boundary import Boundary
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, folders_above
from cerco.undo.git_index import restaged_by
from cerco.undo.idle import OPEN_ENDED, idle_periods
from cerco.undo.repositories import Repositories
from cerco.undo.runs import GRACE, RunRecord
from cerco.undo.scan_cache import TICK
from cerco.undo.store import CheckpointStore

# Within a git folder, what moves when somebody commits, stashes or switches branches.
_HISTORY = re.compile(rb"(^|/)(HEAD|refs/(heads/.*|tags/.*|stash))\Z")


class PersonsChanges(NamedTuple):
    paths: frozenset[bytes] = frozenset()
    repositories: frozenset[bytes] = frozenset()  # git folders that stay whole

    def covers(self, path: bytes) -> bool:
        if path in self.paths or path in self.repositories:
            return True
        return bool(self.repositories) and not self.repositories.isdisjoint(folders_above(path))


def find_persons_changes(
    store: CheckpointStore, run: RunRecord, edits: Sequence[Edit]
) -> PersonsChanges:
    """`edits` lead from an earlier state to a later one."""
    periods = _quiet_periods(store, run)
    starts = [start for start, _ in periods]

    def is_quiet(moment: int) -> bool:
        index = bisect_left(starts, moment)
        # A file system that keeps only whole seconds cannot place a change.
        return bool(index and moment < periods[index - 1][1] and moment % 1_000_000_000)

    if not periods:
        return PersonsChanges()
    paths, repositories = set(), set()
    with store.cursor() as cursor:
        git = Repositories(edits, Boundary(store.workspace, run.boundary), cursor)
        for path, _, after, is_contested in edits:
            if is_contested or not after or stat.S_ISDIR(after.mode) or not is_quiet(after.mtime):
                continue
            try:
                status = cursor.look(path)
            except PermissionError:
                continue
            if not status or not is_quiet(status.st_ctime_ns):
                continue
            git_folder = git.git_folder_of(path)
            if git_folder is not None and _HISTORY.search(path) and b"/remotes/" not in path:
                repositories.add(git_folder)
            elif git_folder is None or not path.endswith(b"/index"):  # `git status` rewrites that
                paths.add(path)
    return PersonsChanges(frozenset(paths), frozenset(repositories))


def without_persons_changes(store: CheckpointStore, run: RunRecord, edits: Edits) -> Edits:
    """Returns the edits that may be the run's own work."""
    periods = idle_periods(store, run.id)
    if not periods:
        return edits
    if not run.command and len(periods) == 1 and periods[0][1] == OPEN_ENDED:
        return Edits()  # the sandbox has run nothing, so even a deletion is not its work
    yours = find_persons_changes(store, run, edits)
    holding = {
        folder for path in yours.paths | yours.repositories for folder in folders_above(path)
    }

    def is_the_persons(edit: Edit) -> bool:
        if yours.covers(edit.path) or (edit.makes_folder and edit.path in holding):
            return True
        if not yours.paths or not (b"/" + edit.path).endswith(b"/.git/index"):
            return False
        # The index's times say nothing, so it goes by whose files were staged.
        top = edit.path.removesuffix(b".git/index")
        staged = {top + name for name in restaged_by(edit, store)}
        return bool(staged) and staged <= yours.paths

    return Edits(edit for edit in edits if not is_the_persons(edit))


def _quiet_periods(store: CheckpointStore, run: RunRecord) -> list[tuple[int, int]]:
    """Returns the run's idle periods, and those after it in which no later run was under way."""
    periods = idle_periods(store, run.id)
    if run.state == "running":
        return periods
    start = run.ended + (GRACE if run.state == "interrupted" else 0)
    if periods and periods[-1][1] == OPEN_ENDED:
        start = periods.pop()[0]
    later = (r for r in store.runs() if r.kind == "checkpoint" and r.started > run.ended)
    for other in sorted(later, key=lambda each: each.started):
        periods.append((start, other.started - TICK))
        start = max(start, other.ended or OPEN_ENDED)
    return [(first, last) for first, last in (*periods, (start, OPEN_ENDED)) if first < last]
