"""The store stays within its limits, keeps its format, and notices damage."""

import base64
import json
import os
import zlib
from pathlib import Path

import pytest

from cerco.changes import ledger
from cerco.changes.errors import ChangesError
from cerco.changes.handles import Changes
from cerco.changes.upkeep import prune, size_of
from changes.trees import picture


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
    review = own_site.keeping(checkpoint=False, review=True)
    Path(review.overlay[0], "staged").write_text("work")
    review.finish()
    live = own_site.keeping()
    own_site.run("rm file")
    with ledger.working_on(store := own_site.store, "prune"):
        assert prune(store, 0, 1, thoroughly=True) == 1
    live.changes().undo()
    review.changes().apply()
    assert sorted(os.listdir(own_site.ws)) == ["file", "staged"]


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
        own_site.keeping()


def test_a_store_of_version_1_still_opens(own_site):
    """It holds a finished run, and the checkpoint of one that was killed."""
    for name, content in json.loads(Path(__file__).with_name("store-v1.json").read_text()).items():
        path = Path(own_site.store.folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.decompress(base64.b64decode(content)))
    own_site.ws.chmod(0o755)
    with ledger.working_on(store := own_site.store, "open"):
        runs = [ledger.conclude(store, store.runs()[0]), store.runs()[1]]
        histories = [Changes(store, run, ledger.edits_so_far(store, run)) for run in runs]
    for changes in histories:
        changes.undo()
    assert own_site.sh("cat folder/file; readlink link; wc -c < large") == "old\nfolder\n300000\n"
