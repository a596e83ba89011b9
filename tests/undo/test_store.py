"""The store stays within its limits, keeps its format, and notices damage."""

import base64
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest

from cerco.errors import ChangesError
from cerco.undo import retention, run_recording
from cerco.undo.handles import Changes
from cerco.undo.locking import working_on
from cerco.undo.retention import prune, size_of
from undo.sites import review
from undo.trees import picture


def test_only_the_newest_runs_are_kept(own_site):
    runs = [own_site.run(f"touch {name}", "[changes]\nkeep = 2") for name in "abc"]
    assert [run.id for run in own_site.store.runs()] == [runs[2].run, runs[1].run]
    with pytest.raises(ChangesError, match="has been pruned"):
        runs[0].undo()


@pytest.mark.parametrize("size", [220_000, 400_000])
def test_the_size_limit_drops_old_runs_and_spares_what_the_rest_need(own_site, size):
    own_site.write("constant", os.urandom(size))
    for _ in range(8):
        before = picture(own_site.ws)
        changes = own_site.run(
            lambda: own_site.write("data", os.urandom(size)), f'[changes]\nmax_size = "{size * 5}B"'
        )
        assert size_of(own_site.store) < size * 5.2
    assert 2 <= len(own_site.store.runs()) < 8
    changes.undo()
    assert picture(own_site.ws) == before
    own_site.run("rm constant").undo()
    assert picture(own_site.ws) == before


def test_pruning_spares_a_waiting_review_and_a_live_run(own_site):
    own_site.write("file")
    waiting = review(own_site, "echo work > staged")
    live = own_site.tracker()
    own_site.run("rm file")
    with working_on(store := own_site.store, "prune"):
        assert prune(store, 0, 1, thoroughly=True) == 1
    live.changes().undo()
    waiting.apply()
    assert sorted(os.listdir(own_site.ws)) == ["file", "staged"]


def test_undoing_path_by_path_does_not_prune_the_run(own_site):
    names = [own_site.write(f"f{number}", str(number)).name for number in range(25)]
    original = picture(own_site.ws)
    changes = own_site.run("rm f*")
    for name in names:
        changes.undo(name)
    assert picture(own_site.ws) == original


def test_runs_that_change_nothing_push_out_only_each_other(own_site):
    own_site.write("file")
    runs = [own_site.run(script, "[changes]\nkeep = 2") for script in ("rm file", "touch other")]
    for _ in range(4):
        own_site.run("true", "[changes]\nkeep = 2")
    assert len(own_site.store.runs()) == 4
    assert runs[0].undo()


def test_a_run_beyond_the_size_limit_and_what_its_undo_took_are_kept_for_a_week(
    own_site, monkeypatch
):
    policy = '[changes]\nkeep = 1\nmax_size = "1MiB"'
    path = own_site.write("edited")
    changes = own_site.run("head -c 3000000 /dev/urandom > large; echo mine > edited", policy)
    undone = [changes.undo(name) for name in ("edited", "large")]
    for name in "abc":
        own_site.run(f"touch {name}", policy)
    undone[0].undo()
    assert path.read_text() == "mine\n"
    monkeypatch.setattr(retention, "WEEK", 0)
    with working_on(store := own_site.store, "prune"):
        prune(store, 1, 1 << 20, thoroughly=True)
    assert size_of(store) < 100_000


def test_the_store_of_a_deleted_workspace_goes_by_itself(own_site):
    own_site.run("touch file")
    first, own_site.ws = own_site.store, own_site.outside
    shutil.rmtree(first.workspace)
    os.utime(f"{first.state_folder}/changes/swept", (0, 0))
    own_site.run("true")
    assert (os.path.exists(first.folder), own_site.store.exists()) == (False, True)


@pytest.mark.parametrize("holds", ["a run", "an undo", "a review"])
def test_a_workspace_that_may_be_back_loses_only_its_copy(own_site, monkeypatch, holds):
    own_site.write("unchanged", os.urandom(200_000))
    changes = review(own_site, "touch file") if holds == "a review" else own_site.run("touch file")
    changes = changes.undo() if holds == "an undo" else changes
    store, temporary = own_site.store, [] if holds == "a run" else [str(own_site.root)]
    away = own_site.ws.rename(own_site.root / "away")
    retention.sweep(store.state_folder, temporary)
    assert size_of(store) < 100_000
    away.rename(own_site.ws)
    assert changes.patch()
    own_site.ws.rename(away)
    monkeypatch.setattr(retention, "WEEK", 0)
    retention.sweep(store.state_folder, temporary)
    assert store.exists() == (holds == "a review")


def damage(site, content):
    for path in Path(site.store.folder).glob("[pl]a*/*"):
        path.write_bytes(path.read_bytes().replace(content, bytes(len(content))))


@pytest.mark.parametrize("size", [100, 400_000])
def test_damaged_content_is_never_installed(own_site, size):
    own_site.write("file", content := os.urandom(size))
    changes = own_site.run("rm file; touch other")
    damage(own_site, content)
    with pytest.raises(ChangesError, match="missing or damaged"):
        changes.undo()
    assert os.listdir(own_site.ws) == ["other"]


@pytest.mark.parametrize("size", [100, 400_000])
def test_after_a_restart_what_a_power_cut_lost_is_recorded_again(own_site, size):
    own_site.write("file", content := os.urandom(size))
    own_site.run("true")
    boot = Path(own_site.store.folder, "boot")
    boot.write_text("an earlier one")
    os.utime(boot, (0, 0))
    damage(own_site, content)
    own_site.run("rm file").undo()
    assert (own_site.ws / "file").read_bytes() == content


def test_a_newer_format_is_refused(own_site):
    own_site.run("true")
    Path(own_site.store.folder, "store.json").write_text('{"version": 3}')
    with pytest.raises(ChangesError, match=r"have format 3.*Upgrade Cerco"):
        own_site.tracker()


def unpack(site, fixture):
    for name, content in json.loads(Path(__file__).with_name(fixture).read_text()).items():
        path = Path(site.store.folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.decompress(base64.b64decode(content)))
    site.ws.chmod(0o755)


def test_a_history_of_version_1_can_be_pruned_applied_and_undone(own_site):
    """It holds a waiting review, a partial undo, and a run that a program took a checkpoint in."""
    unpack(own_site, "store-v1-history.json")
    edited = own_site.write("edited", "third\n", 0o644)
    own_site.write("removed", "kept\n", 0o644)
    os.setxattr(edited, "user.note", b"of which version 1 knew nothing")
    own_site.run("touch newer")
    with working_on(store := own_site.store, "open"):
        assert prune(store, 20, 1 << 30, thoroughly=True) == 0
        waiting, undo, run = (
            Changes(store, run, run_recording.edits_so_far(store, run)) for run in store.runs()[1:]
        )
    waiting.apply()
    undo.undo()
    assert not (own_site.ws / "removed").exists()
    run.undo()
    assert own_site.sh("cat edited removed waiting") == "first\nkept\nreviewed\n"
    assert os.listxattr(edited) == ["user.note"]
    assert json.loads(store.read("store.json"))["version"] == 2


def test_a_store_of_version_1_still_opens(own_site):
    """It holds a finished run, and the checkpoint of one that was killed."""
    unpack(own_site, "store-v1.json")
    with working_on(store := own_site.store, "open"):
        runs = [run_recording.conclude(store, store.runs()[0]), store.runs()[1]]
        histories = [Changes(store, run, run_recording.edits_so_far(store, run)) for run in runs]
    for changes in histories:
        changes.undo()
    assert own_site.sh("cat folder/file; readlink link; wc -c < large") == "old\nfolder\n300000\n"
