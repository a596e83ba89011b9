"""The survey and the sweep, on the scratch drive S: that `scripts/test-wine` makes.

Wine keeps no entry of Cerco's on a file. It does keep Everyone's, as the file's mode, so here that
SID stands for one to be swept.
"""

import ctypes
import os
from pathlib import Path

import pytest

from cerco.backends.windows import acl, setup, walk, world_writable
from cerco.backends.windows.entries import EVERYONE, MODIFY, AccessEntry, restricting_sid, seal_for
from cerco.backends.windows.leftover_sids import LeftoverSids, sweep_drive
from cerco.backends.windows.sharing import Claim
from cerco.backends.windows.state import is_gone
from cerco.backends.windows.win32 import permissions
from cerco.core.host.files import remove_tree
from cerco.core.policy.rules import Rule, RuleTable
from cerco.errors import BackendError
from cerco.windows_host import winpaths

pytestmark = pytest.mark.skipif(
    not hasattr(ctypes.windll.ntdll, "wine_get_version"), reason="it needs Wine's scratch drive"
)

TOP, SID = "/S:/work", restricting_sid("test")
NAMES = ("a", "a/deep", "a/deep/é 1", "a/f", "a b", "a b/f", "z")
PATHS = [f"{TOP}/{name}" for name in NAMES]
# A link, made with the drive, to a folder that lies outside it.
BEYOND = winpaths.internal(os.path.realpath("S:/link"))


@pytest.fixture
def drive():
    for name in ("a/deep/é 1", "a/f", "a b/f", "z"):
        Path("S:/work", name).parent.mkdir(parents=True, exist_ok=True)
        Path("S:/work", name).touch()
    for path in (*PATHS, BEYOND):
        open_to_everyone(path)
    yield
    remove_tree(TOP)


def open_to_everyone(path, mask=0x1200A9):
    entry = AccessEntry(path, EVERYONE, "allow", mask, False)
    permissions.edit(path, lambda old: acl.with_entry(old, entry), spreads=False)


def still_named():
    everyone = acl.sid_bytes(EVERYONE)
    return [path for path in (*PATHS, BEYOND) if everyone in permissions.read(path)]


def test_a_walk_goes_on_from_any_place_and_enters_no_link(drive):
    whole = list(walk.DriveWalk("/S:", print, with_files=True))
    assert whole == ["/S:", "/S:/link", TOP, *PATHS]
    for at, path in enumerate(whole):
        assert list(walk.DriveWalk("/S:", print, with_files=True, after=path)) == whole[at + 1 :]
    assert list(walk.DriveWalk("/S:", print, with_files=True, after=f"{TOP}/a/gone")) == PATHS[4:]


def test_the_survey_journals_a_seal_for_an_open_folder_at_any_depth(drive, store, monkeypatch):
    monkeypatch.setattr(walk, "SECONDS_BETWEEN_WORDS", 0)
    deep, said = "S:/work/a/deep" + "/er" * 8, []
    os.makedirs(deep)
    for path in (deep := winpaths.internal(deep), f"{TOP}/a", BEYOND):
        open_to_everyone(path, MODIFY)
    with store.journal() as journal:
        world_writable.seal_drive("/S:", journal, said.append)
        assert journal.changes == {seal_for(f"{TOP}/a"): True, seal_for(deep): True}
    assert {"  closed: S:\\work\\a", "  3 folders so far"} <= {*said}
    assert said[-1] == "Looked at 13 folders on S:\\."


def test_a_seal_that_the_launch_puts_back_does_not_stop_the_next_run(drive, store):
    open_to_everyone(TOP, MODIFY)
    assert world_writable.left_open([TOP], store) == [TOP]
    with store.journal() as journal:
        journal.make([seal_for(TOP)])
        journal.suspend([seal_for(TOP)])
        lease = store.lease("one", Claim(TOP, RuleTable([Rule("/", "write", "default")]), ()))
    with lease:
        assert world_writable.left_open([TOP], store) == [TOP]
    assert world_writable.left_open([TOP, "/S:"], store) == ["/S:"]


def test_a_start_that_must_wait_says_so(store, profile):
    local = winpaths.internal(str(profile.local))
    code = f"""if True:
        from cerco.backends.windows import state
        state.local_data, state._TRIES_IN_SILENCE = lambda: {local!r}, 1
        with state.WindowsState().journal(): print("in")"""
    with store.journal():
        waiter = profile.start("-c", code)
        said = waiter.stderr.readline()
    assert ("waiting for another" in said, waiter.communicate()) == (True, ("in\n", ""))


def test_a_sweep_that_is_killed_goes_on_where_it_was(drive, profile):
    traces = LeftoverSids(str(profile.local))
    traces.add([AccessEntry(TOP, SID, "allow", MODIFY, True)])
    code = f"""if True:
        import os
        from cerco.backends.windows import leftover_sids, walk
        walk.SECONDS_BETWEEN_WORDS = 0
        die = lambda words: words == "  6 files so far" and os._exit(9)
        sids = leftover_sids.LeftoverSids({str(profile.local)!r})
        leftover_sids.sweep_drive("/S:", sids, {EVERYONE!r}.__eq__, die)"""
    assert profile.python("-c", code).returncode == 9
    assert (still_named(), traces.drives()) == ([*PATHS[3:], BEYOND], ["/S:"])
    said = []
    sweep_drive("/S:", traces, EVERYONE.__eq__, said.append)
    assert (still_named(), traces.drives()) == ([BEYOND], [])
    assert said[-1] == "Looked at 4 files on S:\\, and cleared 4."


def test_remove_sweeps_the_drive_of_a_workspace_that_was_moved(drive, store):
    with store.journal() as journal:
        assert journal.make([AccessEntry(f"{TOP}/a", SID, "allow", MODIFY, True)]) == {}
        os.rename("S:/work/a", "S:/work/moved")
        journal.forget(is_gone)
        assert (journal.changes, journal.leftover_sids.sids("/S:")) == ({}, {SID})
    said = []
    setup.remove(said.append)
    setup.remove(said.append)
    assert said[1:] == ["Looked at 10 files on S:\\, and cleared 0.", "There is nothing to remove."]


def test_a_drive_that_is_unplugged_stays_on_record(store):
    with store.journal() as journal:
        journal.make([AccessEntry("/Q:/work", SID, "allow", MODIFY, True)])
    for _ in range(2):
        setup.remove((said := []).append)
        assert said[-1] == "Q:\\ may hold entries, but is not there. Run this when it is."


def test_a_forged_trace_does_not_take_a_persons_entries_away(drive, store):
    own = setup.tokens.user_sid()
    with store.journal() as journal:
        journal.leftover_sids.add(
            [AccessEntry(TOP, sid, "allow", MODIFY, True) for sid in (own, EVERYONE)]
        )
    setup.remove((said := []).append)
    assert (said[-1].endswith("cleared 0."), len(still_named())) == (True, len(PATHS) + 1)


def test_a_look_up_that_fails_is_not_taken_for_nobody(monkeypatch):
    assert (setup._is_somebodys(setup.tokens.user_sid()), setup._is_somebodys(SID)) == (True, False)
    monkeypatch.setattr(setup.users, "_LONGEST", 1)  # too little room, so the real call fails
    with pytest.raises(BackendError, match="cannot tell whether"):
        setup._is_somebodys(setup.tokens.user_sid())
