"""One sandbox's checkpoints or overlay, from before it starts until its changes are recorded."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence

from cerco.changes import ledger
from cerco.changes.boundary import HIDDEN, describe_boundary
from cerco.changes.errors import VANISHED, ChangesError, listed, shown
from cerco.changes.handles import Changes, Checkpoint
from cerco.changes.markers import Marker
from cerco.changes.runs import DEFAULT_KEEP, DEFAULT_MAX_SIZE, Run, name_of_tree
from cerco.changes.scan import scan
from cerco.changes.store import Store
from cerco.changes.upkeep import prune
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.files import remove_tree
from cerco.host.folders import Host
from cerco.host.paths import is_within
from cerco.host.text import printable, shell_word
from cerco.policy.perimeter import Perimeter

_LONGEST_COMMAND = 500


class Keeping:
    def __init__(
        self,
        host: Host,
        perimeter: Perimeter,
        run_id: str,
        *,
        checkpoint: bool,
        review: bool,
        started: int | None = None,
        has_run: bool = True,
    ) -> None:
        """With neither flag, nothing is recorded until `checkpoint` is called.

        `started` is `time.time_ns()` from when the sandbox started, if that was earlier.
        `has_run` says whether it may have run a command since.
        """
        if checkpoint and review:
            raise UsageError("a run cannot have both a checkpoint and a review. Choose one.")
        self.overlay: tuple[str, str] | None = None
        self.notices: list[str] = []
        self._store, self._perimeter = Store(host.state_folder, perimeter.workspace), perimeter
        self._marker: Marker | None = None
        self._is_over = False
        settings = perimeter.changes
        self._run = Run(
            run_id,
            "review" if review else "checkpoint",
            started or time.time_ns(),
            describe_boundary(perimeter, () if review else settings.exclude),
            DEFAULT_KEEP if settings.keep is None else settings.keep,
            DEFAULT_MAX_SIZE if settings.max_size is None else settings.max_size,
            state="running",
            is_original=checkpoint or not (review or has_run),
        )
        if checkpoint or review:
            with self._working("prepare the review" if review else "take a checkpoint") as store:
                self._begin(store)

    @contextlib.contextmanager
    def _working(self, task: str) -> Iterator[Store]:
        store = self._store.another()
        with ledger.working_on(store, task):
            yield store

    def _begin(self, store: Store) -> Run:
        run, marker = self._run, Marker(store, self._run.id)
        try:
            if run.kind == "review":
                from cerco.changes.outset import note_outset

                self.overlay = self._make_overlay(store.overlay(run.id))
                note_outset(store, run.id, ledger.boundary_of(store, run))
            else:
                run = run._replace(tree=self._first_tree(store))
                # Another thread may have started a command meanwhile.
                run = run._replace(is_original=run.is_original and not self._run.command)
            store.save(run)
        except BaseException:
            marker.release(is_done=False)
            raise
        self._marker = marker
        if run.kind == "checkpoint":
            marker.keep_beating()
        self.notices += self._uncovered()
        return run

    def _make_overlay(self, folder: str) -> tuple[str, str]:
        upper, work = f"{folder}/upper", f"{folder}/work"
        for path in (folder, upper, work):
            fs.mkdir(path, 0o700)
        # The overlay's root shows the upper folder's mode and group.
        status = fs.stat(self._store.workspace)
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                os.chown(upper, -1, status.st_gid)
        fs.chmod(upper, stat.S_IMODE(status.st_mode))
        return upper, work

    def _first_tree(self, store: Store) -> str:
        run, busy_since = self._run, None if self._run.is_original else self._run.started
        boundary = ledger.boundary_of(store, run)
        root, unreadable = scan(
            store, boundary, "taking a checkpoint", busy_since=busy_since, most=run.max_size
        )
        hidden = [
            shown(path)
            for path, level in boundary.levels.items()
            if level == HIDDEN and fs.path.lexists(f"{store.workspace}/{os.fsdecode(path)}")
        ]
        if exclude := self._perimeter.changes.exclude:
            names = ", ".join(map(printable, exclude))
            self.notices.append(f"not in the checkpoint, as the policy excludes them: {names}")
        for reason, paths in (
            ("the policy hides them", hidden),
            ("they cannot be read", [shown(path) for path in unreadable]),
        ):
            if paths:
                self.notices.append(f"not in the checkpoint, as {reason}: {listed(paths)}")
        return name_of_tree(root)

    def _uncovered(self) -> list[str]:
        perimeter = self._perimeter
        outside = [
            perimeter.short(rule.path)
            for rule in perimeter.rules
            if rule.level == "write" and not is_within(rule.path, perimeter.workspace)
        ]
        fate = "take effect at once" if self._run.kind == "review" else "cannot be undone"
        return [f"writes outside the workspace {fate}: {listed(outside)}"] if outside else []

    def describe(self, words: Sequence[str]) -> None:
        """Only the first call counts, and later ones cost nothing."""
        if self._run.command:
            return
        command = " ".join(shell_word(word[:_LONGEST_COMMAND]) for word in words[:_LONGEST_COMMAND])
        self._run = self._run._replace(command=command[:_LONGEST_COMMAND])
        if self._marker and not self._is_over:
            with contextlib.suppress(ChangesError), self._working("name the run") as store:
                store.save(store.load(self._run.id)._replace(command=self._run.command))

    def checkpoint(self) -> Checkpoint:
        if self._run.kind == "review":
            raise UsageError(
                "a sandbox under review has no checkpoints, as its workspace does not change. "
                "Use changes(), or start it with checkpoint=True instead."
            )
        if self._is_over:
            raise UsageError("the sandbox has closed. Take a checkpoint before it does.")
        with self._working("take a checkpoint") as store:
            if self._marker is None:
                run = self._begin(store)
                tree = run.tree
            else:
                run = store.load(self._run.id)
                tree = name_of_tree(ledger.present_tree(store, run, "taking a checkpoint"))
            original = run.tree if run.is_original else ""
            held = tuple(dict.fromkeys(filter(None, (*run.held_trees, original, tree))))
            if held != run.held_trees:
                store.save(run._replace(held_trees=held))
        return Checkpoint(self._store, run.id, tree, original)

    def changes(self) -> Changes:
        if self._marker is None:
            raise UsageError(
                "nothing is recorded to compare with. Start the sandbox with checkpoint=True or "
                "review=True, or call checkpoint() first."
            )
        with self._working("look for changes") as store:
            run = store.load(self._run.id)
            edits = ledger.edits_so_far(store, run)
            ledger.hold(store, run, edits)
        return Changes(store, run, edits)

    def finish(self) -> list[str]:
        """Raises nothing: what cannot be recorded now, the next command records."""
        was_over, self._is_over = self._is_over, True
        if was_over or self._marker is None:
            return []
        try:
            with self._working("record the run's changes") as store:
                run = ledger.conclude(store, store.load(self._run.id))
                self._marker.release(is_done=True)
                edits = ledger.edits_so_far(store, run)
                lines = _summary(Changes(store, run, edits), run)
                if run.kind == "checkpoint" and any(edit.is_contested for edit in edits):
                    lines.insert(0, f"{VANISHED}. An undo cannot bring that back")
                with contextlib.suppress(OSError):
                    prune(store, max(run.keep, 1), run.max_size)
        except ChangesError as error:
            return [str(error), f"nothing is lost: `cerco diff {self._run.id}` tries again"]
        finally:
            self._marker.release(is_done=False)
        return lines

    def abandon(self) -> None:
        was_over, self._is_over = self._is_over, True
        if self._marker and not was_over:
            with contextlib.suppress(OSError):
                self._store.remove(f"runs/{self._run.id}.json")
                remove_tree(self._store.overlay(self._run.id))
            self._marker.release(is_done=True)


def _summary(changes: Changes, run: Run) -> list[str]:
    if not changes:
        return ["no change is waiting" if run.kind == "review" else "no file was changed"]
    from cerco.changes.change import tally

    risky = [change.path for change in changes if change.warning]
    warning = [f"the host may later run: {listed(risky)}"] if risky else []
    if run.kind == "review":
        advice = "See `cerco diff`, then `cerco apply` or `cerco discard`"
        return [*warning, f"waiting for review: {tally(list(changes))}. {advice}"]
    return [*warning, f"changed: {tally(list(changes))}. See `cerco diff`, or `cerco undo`"]
