"""One sandbox's checkpoints or overlay, from before it starts until its changes are recorded.

Nearly every run has a checkpoint, and most find the workspace as the last one left it and leave it
so. Such a run only compares the workspace with the store's scan cache, before and after. The code
that scans, compares and prunes is imported where it turns out to be needed.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import is_within
from cerco.core.host.text import shell_word
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import CercoError, ChangesError, UsageError
from cerco.undo.boundary import describe_boundary, scope_of
from cerco.undo.locking import PATIENCE, working_on
from cerco.undo.markers import Marker
from cerco.undo.point_timer import PointTimer
from cerco.undo.runs import DEFAULT_KEEP, DEFAULT_MAX_SIZE, RunRecord
from cerco.undo.scan_cache import TICK, ScanCache, load_scan_cache
from cerco.undo.store import CheckpointStore

if TYPE_CHECKING:
    from cerco.undo.handles import Changes, Checkpoint
    from cerco.undo.idle import IdlePeriods
    from cerco.undo.parallel_check import ParallelCheck

_LONGEST_COMMAND = 500


def new_run(perimeter: Perimeter, run_id: str, *, review: bool = False) -> RunRecord:
    settings = perimeter.changes
    return RunRecord(
        run_id,
        "review" if review else "checkpoint",
        time.time_ns(),
        describe_boundary(perimeter, () if review else settings.exclude),
        DEFAULT_KEEP if settings.keep is None else settings.keep,
        DEFAULT_MAX_SIZE if settings.max_size is None else settings.max_size,
        state="running",
    )


class ChangeTracker:
    def __init__(
        self,
        host: Host,
        perimeter: Perimeter,
        run_id: str,
        *,
        checkpoint: bool | None,
        review: bool,
        started: int | None = None,
        has_run: bool = True,
        has_guard: bool = False,
        parallel_check: ParallelCheck | None = None,
    ) -> None:
        """A `checkpoint` of None is the default one, which has a budget and never fails.

        With neither it nor `review`, nothing is recorded until `checkpoint` is called. `started` is
        then `time.time_ns()` from when the sandbox started, and `has_run` says whether it may have
        run a command since.
        """
        self.overlay: tuple[str, str, str] | None = None
        self.notices: list[str] = []
        self.idleness: IdlePeriods | None = None
        self._host, self._perimeter, self._parallel_check = host, perimeter, parallel_check
        self._store = CheckpointStore(host.state_folder, perimeter.workspace)
        self._marker: Marker | None = None
        self._point_timer: PointTimer | None = None
        self._is_over = self._is_first = False
        is_default = checkpoint is None and not review
        run = new_run(perimeter, run_id, review=review)
        self._run = run._replace(
            started=started or run.started,
            is_original=not review and (checkpoint is not False or not has_run),
            is_default=is_default,
            has_budget=is_default,
            notes_judged=has_guard,
        )
        # A file that changed after this may have been written through a mapping since.
        self._busy_since = self._run.started
        self._last_point = self._last_mark = ""
        self._first_mark: Checkpoint | None = None
        if checkpoint is False and not review:
            return
        try:
            with self._working("prepare the review" if review else "take a checkpoint") as store:
                self._begin(store)
        except CercoError as error:
            if not is_default:
                raise
            self.notices.append(f"this run cannot be undone: {error}")

    @contextlib.contextmanager
    def _working(self, task: str) -> Iterator[CheckpointStore]:
        store = self._store.another()
        with working_on(store, task, PATIENCE if self._run.has_budget else None):
            yield store

    def _begin(self, store: CheckpointStore) -> None:
        marker = Marker(store, self._run.id)
        self._is_first = store.is_new
        try:
            if self._run.kind == "review":
                from cerco.undo import notices, review_start

                self.overlay = review_start.make_overlay(store, self._run)
                self.notices += notices.in_full(self._run, self._perimeter, {})
            else:
                tree = self._last_point = self._first_tree(store)
                # Another thread may have started a command meanwhile.
                is_original = self._run.is_original and not self._run.command
                self._run = self._run._replace(tree=tree, is_original=is_original)
            if self._has_git_outside:
                from cerco.undo import outside_refs

                outside_refs.note_start(store, self._run)
            store.save(self._run)
        except BaseException:
            marker.release(is_done=False)
            raise
        self._marker = marker
        if self._run.kind == "checkpoint":
            marker.keep_beating()
            self._point_timer = PointTimer(self.take_point)

    @property
    def _has_git_outside(self) -> bool:
        workspace = self._perimeter.workspace
        return not all(is_within(root, workspace) for root in self._perimeter.git_roots)

    def _first_tree(self, store: CheckpointStore) -> str:
        run = self._run
        if run.has_budget and self._is_current(cache := load_scan_cache(store)):
            return cache.tree
        from cerco.undo import notices, run_recording
        from cerco.undo.entries import name_of_tree
        from cerco.undo.scan import ScanOptions

        busy_since = None if run.is_original else run.started
        scan_options = ScanOptions(
            "taking a checkpoint", busy_since, None if run.has_budget else run.max_size
        )
        root, left_out = run_recording.scan_workspace(store, run, scan_options)
        if run.has_budget:
            self.notices += notices.once(store, left_out)
        else:
            self.notices += notices.in_full(run, self._perimeter, left_out)
        return name_of_tree(root)

    def _is_current(self, cache: ScanCache) -> bool:
        if cache.scope != scope_of(self._run.boundary, has_budget=self._run.has_budget):
            return False
        if self._parallel_check:
            return self._parallel_check.is_current(cache)
        return cache.is_current(self._store.workspace)

    def watch_for_idleness(self) -> None:
        """Call before the first command, and then tell `idleness` of each."""
        if self._point_timer and self._marker:
            from cerco.undo.idle import IdlePeriods

            with contextlib.suppress(OSError):
                self.idleness = IdlePeriods(self._store, self._run.id)
                self._marker.on_beat = self.idleness.publish

    def describe(self, words: Sequence[str]) -> None:
        """Names the run after its first command. Later calls cost nothing."""
        if self._run.command:
            return
        command = " ".join(shell_word(word[:_LONGEST_COMMAND]) for word in words[:_LONGEST_COMMAND])
        self._run = self._run._replace(command=command[:_LONGEST_COMMAND])
        if self._marker and not self._is_over:
            with contextlib.suppress(OSError):
                self._store.name_command(self._run)

    def take_point(self) -> None:
        """Takes a restore point, if the workspace has changed since the last one."""
        store = self._store.another()
        cache = load_scan_cache(store)
        if cache.tree == self._last_point and cache.scope and cache.is_current(store.workspace):
            return
        from cerco.undo import retention, run_recording

        with working_on(store, "take a restore point", patience=1):
            if not self._is_over:
                self._last_point = run_recording.take_point(store, self._run, self._last_point)
                retention.fit(store, self._run.max_size)

    def pause(self) -> None:
        """Call this before the process is stopped."""
        if self._point_timer:
            self._point_timer.pause()

    def resume(self) -> None:
        if self._point_timer:
            self._point_timer.resume()

    def checkpoint(self) -> Checkpoint:
        """Takes a checkpoint with no budget. From here on, the run has no budget either."""
        from cerco.undo import packing, points
        from cerco.undo.handles import Checkpoint

        if self._run.kind == "review":
            raise UsageError(
                "a sandbox under review has no checkpoints, as its workspace does not change. "
                "Use changes(), or start it with checkpoint=True instead."
            )
        if self._is_over:
            raise UsageError("the sandbox has closed. Take a checkpoint before it does.")
        with working_on(store := self._store.another(), "take a checkpoint"):
            if self._marker is None:
                self._run = self._run._replace(has_budget=False)
                self._begin(store)
                tree = self._run.tree
            else:
                tree = self._whole_tree(store)
            if tree != self._last_mark:
                points.add(store, self._run.id, points.BY_HAND, tree)
                packing.merge_small_packs(store)
            self._last_point = self._last_mark = tree
            mark = Checkpoint(self._store, self._run, tree)
            self._first_mark = self._first_mark or mark
        return mark

    def _whole_tree(self, store: CheckpointStore) -> str:
        from cerco.undo import notices, run_recording
        from cerco.undo.entries import name_of_tree
        from cerco.undo.scan import ScanOptions

        had_budget, idleness = self._run.has_budget, self.idleness
        start = time.time_ns()
        idle_since = idleness.since if idleness else None
        most = self._run.max_size if had_budget else None
        scan_options = ScanOptions("taking a checkpoint", self._busy_since, most)
        root, left_out = run_recording.scan_workspace(
            store, self._run._replace(has_budget=False), scan_options
        )
        if idleness and idle_since is not None and idleness.since == idle_since:
            self._busy_since = start
        if had_budget:
            self._run = self._run._replace(has_budget=False)
            store.save(self._run)
            self.notices += notices.in_full(self._run, self._perimeter, left_out)
        return name_of_tree(root)

    def changes(self) -> Changes:
        from cerco.undo import run_recording
        from cerco.undo.handles import Changes

        if self._marker is None:
            raise UsageError(
                "nothing is recorded to compare with. Start the sandbox with checkpoint=True or "
                "review=True, or call checkpoint() first."
            )
        if self.idleness:
            self.idleness.publish()
        if self._run.is_default and self._first_mark:
            return self._first_mark.changes()
        if self._run.state != "running" and self._run.is_empty:
            return Changes(self._store, self._run, ())  # its record may not have been kept
        with working_on(store := self._store.another(), "look for changes"):
            run = store.load(self._run.id)
            edits = run_recording.edits_so_far(store, run)
            run_recording.retain_objects(store, run, edits)
        return Changes(store, run, edits, spares_yours=True)

    def finish(self, *, tells: bool = True) -> list[str]:
        """Records the run's changes, and returns lines about them. A failure is one of those."""
        if not self._end() or self._marker is None:
            return []
        try:
            with self._working("record the run's changes") as store:
                lines = self._record(store, self._marker, tells)
        except ChangesError as error:
            return [str(error), f"nothing is lost: `cerco diff {self._run.id}` tries again"]
        finally:
            self._marker.release(is_done=False)
        if self._store.is_sweep_due(is_first=self._is_first):
            from cerco.undo.retention import sweep

            with contextlib.suppress(OSError):
                sweep(self._store.state_folder, _temporary_folders(self._host))
        return lines

    def _record(self, store: CheckpointStore, marker: Marker, tells: bool) -> list[str]:
        if self._run.is_default and self._has_left_no_trace(store):
            self._run = self._run._replace(state="finished", ended=time.time_ns(), tree="")
            store.close_record(self._run)
            marker.release(is_done=True)
            return []
        from cerco.undo import notices, retention, run_recording

        run = store.load(self._run.id)._replace(command=self._run.command)
        self._run = run = run_recording.conclude(store, run, busy_since=self._busy_since)
        marker.release(is_done=True)
        lines = notices.after(store, run, is_terminal=os.isatty(2)) if tells else []
        with contextlib.suppress(OSError):
            retention.prune(store, max(run.keep, 1), run.max_size)
        return lines

    def _has_left_no_trace(self, store: CheckpointStore) -> bool:
        if fs.path.exists(store.log(self._run.id, "points")):
            return False
        if self._has_git_outside:
            from cerco.undo import outside_refs

            if outside_refs.with_moves(store, self._run).moved_refs:
                return False
        cache = load_scan_cache(store)
        is_as_it_was = cache.tree == self._run.tree and cache.newest < self._busy_since - TICK
        return is_as_it_was and self._is_current(cache)

    def abandon(self) -> None:
        """Forgets the run, because its sandbox has failed to start."""
        if self._end() and self._marker:
            with contextlib.suppress(OSError):
                self._store.forget(self._run.id)
                remove_tree(self._store.overlay(self._run.id))
            self._marker.release(is_done=True)

    def _end(self) -> bool:
        """Stops the background work. Returns False if it was stopped already."""
        was_over, self._is_over = self._is_over, True
        if self._point_timer:
            self._point_timer.stop()
        if self.idleness:
            self.idleness.close()
        return not was_over


def _temporary_folders(host: Host) -> list[str]:
    named = (host.environ.get(name) for name in ("TMPDIR", "TEMP"))
    return [real_path(folder) for folder in ("/tmp", "/var/tmp", *filter(None, named))]
