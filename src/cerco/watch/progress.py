"""What the running sandboxes have changed so far, found as `cerco diff` finds it."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from cerco.core.held import HeldChanges
from cerco.errors import CercoError
from cerco.undo import run_recording
from cerco.undo.change import Change, describe, is_git_data, tally, unimplied
from cerco.undo.locking import working_on
from cerco.undo.point_timer import SHARE_OF_A_CORE
from cerco.undo.scan_cache import load_scan_cache
from cerco.undo.store import CheckpointStore
from cerco.watch.sandboxes import WatchedSandbox

_LEAST_SECONDS_APART = 2
_LOCK_SECONDS = 0.2
_MOST_LISTED = 50


class ChangesSoFar(NamedTuple):
    summary: str = ""  # such as "2 added, 1 deleted"
    changes: tuple[Change, ...] = ()  # the first few, with those that carry a warning ahead
    held: tuple[str, ...] = ()  # paths
    is_review: bool = False


class ChangeFollower:
    """A look can take seconds in a large workspace, so it is for a thread of its own."""

    def __init__(self, state_folder: str) -> None:
        self._state = state_folder
        self.found: dict[str, ChangesSoFar] = {}  # by run
        self._due: dict[str, float] = {}
        self._trees: dict[str, str] = {}  # the workspace as it was at the last look

    def follow(self, sandboxes: Sequence[WatchedSandbox]) -> None:
        for run in self._due.keys() - {each.run for each in sandboxes}:
            for table in (self.found, self._due, self._trees):
                table.pop(run, None)
        for sandbox in sandboxes:
            if sandbox.workspace and time.monotonic() >= self._due.get(sandbox.run, 0):
                start = time.thread_time()
                # If the store is busy or the run has just ended, what is shown stays as it is.
                with contextlib.suppress(CercoError, OSError):
                    self.found[sandbox.run] = self._look(sandbox)
                pause = max(_LEAST_SECONDS_APART, (time.thread_time() - start) / SHARE_OF_A_CORE)
                self._due[sandbox.run] = time.monotonic() + pause

    def _look(self, sandbox: WatchedSandbox) -> ChangesSoFar:
        held = tuple(each.path for each in HeldChanges(self._state, sandbox.workspace).all())
        store = CheckpointStore(self._state, sandbox.workspace)
        if (run := store.find(sandbox.run)) is None:
            return ChangesSoFar("not recorded", held=held)
        memory, is_review = load_scan_cache(store), run.kind == "review"
        is_known = not is_review and memory.tree == self._trees.get(run.id, run.tree)
        if is_known and memory.scope and memory.is_current(store.workspace):
            return self.found.get(run.id, ChangesSoFar())._replace(held=held)
        with working_on(store, "look for changes", _LOCK_SECONDS):
            run = store.load(run.id)
            edits = run_recording.edits_so_far(store, run)
            changes = describe(edits, run_recording.boundary_of(store, run), store.objects, run)
            self._trees[run.id] = load_scan_cache(store).tree
        listed = itertools.filterfalse(is_git_data, unimplied(changes))
        first = sorted(listed, key=lambda change: not change.warning)[:_MOST_LISTED]
        return ChangesSoFar(tally(changes), tuple(first), held, is_review)
