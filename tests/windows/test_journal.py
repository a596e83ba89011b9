"""The journal's own logic, killed at each step. Files in a folder stand for the changes."""

import itertools
import json
import os
from pathlib import Path

import pytest

from cerco.backends.windows.entries import MODIFY, AccessEntry
from cerco.backends.windows.journal import NamedChange, SetupJournal
from cerco.core.host.folders import digest
from cerco.errors import SandboxError

CHANGES = [
    NamedChange("account", "cerco-0123456789ab"),
    NamedChange("firewall", "cerco-0123456789ab"),
    AccessEntry("/C:/Users/ana/é", "S-1-5-21-1-2-3-4", "allow", MODIFY, True),
]


class TwoSteps:
    """Like an ACL entry, a change shows on its folder before it has reached what is beneath."""

    def __init__(self, folder, stuck=None):
        self.folder, self.stuck, self.made = folder / "machine", stuck, []
        self.folder.mkdir(exist_ok=True)
        self.step = lambda: None

    def parts(self, change):
        if change == self.stuck:
            raise OSError(0, "refused")
        return [self.folder / f"{digest(repr(change))}.{part}" for part in ("top", "beneath")]

    def has(self, change):
        return self.parts(change)[0].exists()

    def make(self, change):
        self.made.append(change)
        for part in self.parts(change):
            self.step()
            part.touch()

    def undo(self, change):
        for part in self.parts(change):
            self.step()
            part.unlink(missing_ok=True)

    def count(self):
        return len(os.listdir(self.folder))


def opened(folder, stuck=None):
    machine = TwoSteps(folder, stuck)
    return SetupJournal(str(folder / "journal.json"), machine), machine


def dies_at(step, folder, action):
    """Whether the process died, with no chance to tidy, before `action` was through."""
    if (pid := os.fork()) == 0:
        try:
            journal, machine = opened(folder)
            steps, rename = itertools.count(), os.rename
            machine.step = lambda: next(steps) == step and os._exit(9)
            os.rename = lambda *names, **_: (machine.step(), rename(*names), machine.step())
            getattr(journal, action)(CHANGES)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("interrupted", ["make", "undo"])
@pytest.mark.parametrize("then", ["make", "undo"])
def test_after_a_crash_at_any_step_the_machine_ends_whole_or_clean(tmp_path, interrupted, then):
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        if interrupted == "undo":
            opened(folder)[0].make(CHANGES)
        has_died = dies_at(step, folder, interrupted)
        journal, machine = opened(folder)
        assert getattr(journal, then)(CHANGES if then == "make" else list(journal.changes)) == {}
        assert machine.count() == (2 * len(CHANGES) if then == "make" else 0)
        assert opened(folder)[0].changes == (dict.fromkeys(CHANGES, True) if then == "make" else {})
        if not has_died:
            break
    assert step == 2 * len(CHANGES) + 4


def test_a_change_is_made_once_and_again_only_if_it_is_lost(tmp_path):
    opened(tmp_path)[0].make(CHANGES)
    journal, machine = opened(tmp_path)
    machine.parts(CHANGES[2])[0].unlink()
    journal.make(CHANGES)
    assert machine.made == CHANGES[2:]


def test_a_sid_that_leaves_the_journal_is_kept_for_a_sweep_from_the_start(tmp_path):
    journal, moved = opened(tmp_path)[0], CHANGES[2]._replace(path="/D:/a", sid="S-1-5-21-5-6-7-8")
    journal.make([*CHANGES, moved])
    journal.forget(moved.__eq__)
    journal.undo(CHANGES)
    traces = opened(tmp_path)[0].leftover_sids
    assert {root: traces.sids(root) for root in traces.drives()} == {
        "/C:": {CHANGES[2].sid},
        "/D:": {moved.sid},
    }
    traces.note_swept_to("/D:", "/D:/m\udc80")
    assert traces.swept_to("/D:") == "/D:/m\udc80"
    traces.add([moved])
    traces.forget("/C:")
    assert (traces.swept_to("/D:"), traces.drives()) == ("", ["/D:"])


def test_what_cannot_be_undone_stays_on_record(tmp_path):
    opened(tmp_path)[0].make(CHANGES)
    assert list(opened(tmp_path, CHANGES[1])[0].undo(CHANGES)) == [CHANGES[1]]
    assert opened(tmp_path)[0].changes == {CHANGES[1]: False}


def test_nothing_is_changed_if_the_journal_cannot_be_written(tmp_path):
    journal, machine = opened(tmp_path)
    (tmp_path / "journal.json.new").mkdir()
    with pytest.raises(OSError, match="journal"):
        journal.make(CHANGES)
    assert machine.count() == 0


def test_journal_is_not_written_through_a_link(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "journal.json.new").hardlink_to(tmp_path / "precious")
    opened(tmp_path)[0].make(CHANGES)
    assert (tmp_path / "precious").read_text() == "kept"
    assert list(opened(tmp_path)[0].changes) == CHANGES


def with_entry(**fields):
    row = {"kind": "entry", **CHANGES[2]._asdict(), "state": "whole", **fields}
    return {"version": 1, "changes": [row]}


def test_version_1_is_still_read(tmp_path):
    journal = SetupJournal(str(Path(__file__).with_name("journal-v1.json")), TwoSteps(tmp_path))
    assert journal.changes == dict(zip(CHANGES, [True, True, False], strict=True))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"version": 2, "changes": "anything"}, "newer Cerco"),
        ([], "damaged"),
        (
            {"version": 1, "changes": [{"kind": "account", "name": "ana", "state": "whole"}]},
            "damaged",
        ),
        ({"version": 1, "changes": [{"kind": "entry", "path": "/C:"}]}, "damaged"),
        (with_entry(sid="S-1-5-32-544"), "damaged"),
        (with_entry(sid="S-1-5-21-1-2-3-9999999999"), "damaged"),
        (with_entry(mask=0x1F01FF), "damaged"),
    ],
)
def test_a_journal_that_cannot_be_trusted_is_refused(tmp_path, content, words):
    (tmp_path / "journal.json").write_text(json.dumps(content))
    with pytest.raises(SandboxError, match=words):
        opened(tmp_path)
