"""Runs, points, the person's edits, undos, pruning and kills in any order lose nothing promised.

The limits are as tight as they can be. What is promised is the state before the last run that
changed something, whatever an undo overwrote, and every point that is still listed.
"""

import contextlib
import os

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from cerco.undo import points, retention, run_recording
from cerco.undo.errors import ConflictError
from cerco.undo.handles import Changes
from cerco.undo.locking import working_on
from cerco.undo.recovery import finish_interrupted
from undo import trees
from undo.test_crashes import CHANGE, die, in_child
from undo.trees import picture

# A point in the background passes over a folder that is closed to its owner, so none is.
MODES = (0o755, 0o700, 0o555, 0o2750)
STEPS = trees.steps(modes=MODES)
KILLED_AT = st.none() | st.integers(0, 40)
PICK = st.integers(0, 50)
EVENTS = st.one_of(
    st.tuples(st.just("run"), st.lists(STEPS, max_size=3), KILLED_AT),
    st.tuples(st.just("host_edit"), STEPS),
    st.tuples(st.just("undo"), PICK, st.none() | PICK, st.booleans(), KILLED_AT),
    st.tuples(st.just("go_back"), PICK, KILLED_AT),
    st.tuples(st.just("prune"), KILLED_AT),
)


class History:
    def __init__(self, site, is_tight):
        self.site, self.is_tight = site, is_tight
        self.last_run = {}  # at most one run's ID, with the versions from before it
        self.overwritten = {}  # the same for every undo
        self.pictures = {}  # by a point's ID

    def perform(self, action, killed_at):
        if killed_at is None:
            action()
        else:
            in_child(action, CHANGE, killed_at, die)
        finish_interrupted(self.site.host)

    def run(self, stages, killed_at):
        site, before = self.site, picture(self.site.ws)
        tracker = site.tracker("[changes]\nkeep = 1", checkpoint=None)
        if self.is_tight:
            # Only now, or the checkpoint would leave out what there is no room for.
            tracker._run = tracker._run._replace(max_size=1, has_budget=False)
            site.store.save(tracker._run)
        run_id = tracker.changes().run
        for number, steps in enumerate(stages):
            if number:
                tracker.take_point()
                for point in points.points_of(site.store, run_id):
                    self.pictures.setdefault(point.id, picture(site.ws))
            trees.edit(site.ws, steps)
        if killed_at is None:
            tracker.finish()
        else:
            in_child(tracker.finish, CHANGE, killed_at, die)
            site.lose(tracker)
            finish_interrupted(site.host)
        if lost := replaced(before, picture(site.ws)):
            self.last_run = {run_id: lost}

    def host_edit(self, steps):
        trees.edit(self.site.ws, steps)

    def undo(self, pick, path, is_forced, killed_at):
        runs = [run for run in self.site.store.runs() if run.paths]
        if runs:
            changes = self.changes_of(runs[pick % len(runs)].id)
            names = [change.path for change in changes]
            paths = [] if path is None else [names[path % len(names)]]
            self.act(changes, paths, "overwrite" if is_forced else "skip", killed_at)

    def go_back(self, pick, killed_at):
        if listed := self.points():
            self.act(self.since(*listed[pick % len(listed)]), [], "stop", killed_at)

    def act(self, changes, paths, conflicts, killed_at):
        def undo():
            with contextlib.suppress(ConflictError):
                changes.undo(*paths, conflicts=conflicts)

        before = picture(self.site.ws)
        self.perform(undo, killed_at)
        if lost := replaced(before, picture(self.site.ws)):
            newest = self.site.store.runs()[0]
            assert newest.kind == "undo"
            assert newest.id not in self.overwritten
            self.overwritten[newest.id] = lost

    def prune(self, killed_at):
        def prune():
            with working_on(store := self.site.store, "prune"):
                retention.prune(store, 1, 1, thoroughly=True)

        self.perform(prune, killed_at)

    def changes_of(self, run_id):
        with working_on(store := self.site.store, "look"):
            run = store.load(run_id)
            return Changes(store, run, run_recording.edits_so_far(store, run))

    def points(self):
        store = self.site.store
        return [(run, each) for run in store.runs() for each in points.points_of(store, run.id)]

    def since(self, run, point):
        with working_on(store := self.site.store, "look"):
            edits = run_recording.edits_since(store, run, point.name)
            run_recording.retain_objects(store, run, edits)
        return Changes(store, run, edits)

    def check(self):
        """Bring each promised version back for real."""
        site = self.site
        for run_id, versions in (self.overwritten | self.last_run).items():
            self.changes_of(run_id).undo(conflicts="overwrite")
            now = picture(site.ws)
            assert {path: now.get(path) for path in versions} == versions
        for run, point in self.points():
            if site.store.find(run.id):
                self.since(run, point).undo()
                assert picture(site.ws) == self.pictures[point.id]


def replaced(before, after):
    """For each path that differs, what it was. That may be nothing."""
    paths = before.keys() | after.keys()
    return {path: before.get(path) for path in paths if before.get(path) != after.get(path)}


@pytest.mark.lengthy
@settings(trees.seeded(20), phases=[Phase.generate])  # shrinking a history would take minutes
@given(
    tree=trees.trees(modes=MODES),
    is_tight=st.booleans(),
    events=st.lists(EVENTS, min_size=6, max_size=16),
)
def test_no_promised_version_is_ever_gone(new_site, tree, is_tight, events):
    with new_site() as site:
        trees.edit(site.ws, tree)
        history = History(site, is_tight)
        history.run([[("create", 0, b"first", "file", b"x", 0)], []], None)
        for name, *arguments in events:
            getattr(history, name)(*arguments)
        history.check()
        assert os.listdir(f"{site.store.folder}/journal") == []
