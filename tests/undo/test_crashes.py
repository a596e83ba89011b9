"""A kill or a full disk at each call that changes anything ends in the old tree or the new one."""

import errno
import functools
import itertools
import os
import signal

import pytest

from cerco.errors import ChangesError
from cerco.undo import UNFINISHED, system
from cerco.undo.recovery import finish_interrupted
from undo.trees import picture

ORIGINAL = """
    mkdir -p shut/inner becomes-file; echo old | tee edited deleted shut/inner/file becomes-folder
    ln -s edited link; touch becomes-file/file; chmod 0 shut/inner/file; chmod 500 shut/inner shut
"""
AGENT = """
    chmod -R u+rwx shut; rm -r shut/inner deleted becomes-*; echo new | tee edited becomes-file
    mkdir becomes-folder; touch becomes-folder/file; chmod 0 becomes-folder; chmod 100 shut
    ln -sfn deleted link; chmod 555 .
"""
NEED_SPACE = ("write", "pwrite", "mkdir", "rename", "symlink", "link", "rename_new")
CHANGE = (*NEED_SPACE, "unlink", "rmdir", "chmod", "fchmod", "utime")
SURVIVED, FAILED, UNREACHED = 10, 11, 12


def in_child(action, names, number, fault):
    """Run `action` in a new process, with `fault` before every such call from the nth on."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status, calls = 1, itertools.count()

    def call(real, *arguments, **options):
        if next(calls) >= number:
            fault()
        return real(*arguments, **options)

    try:
        for name in names:
            module = system if name == "rename_new" else os
            setattr(module, name, functools.partial(call, getattr(module, name)))
        action()
        status = SURVIVED if next(calls) > number else UNREACHED
    except ChangesError:
        status = FAILED
    finally:
        os._exit(status)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def assert_nothing_is_left(site):
    assert os.listdir(f"{site.host.state_folder}/{UNFINISHED}") == []
    assert os.listdir(f"{site.store.folder}/journal") == []


@pytest.fixture
def scene(site):
    site.sh(ORIGINAL)
    original = picture(site.ws)
    changes = site.run(AGENT)
    return changes, picture(site.ws), original


@pytest.mark.lengthy
@pytest.mark.parametrize(("names", "fault"), [(CHANGE, die), (NEED_SPACE, fill_disk)])
def test_a_fault_at_each_step_ends_in_the_old_tree_or_the_new(site, scene, names, fault):
    changes, old, new = scene
    seen = set()
    for number in itertools.count():
        last = site.store.runs()[0]
        status = in_child(changes.undo, names, number, fault)
        assert status in (-signal.SIGKILL, SURVIVED, FAILED, UNREACHED)
        was_torn = picture(site.ws) not in (old, new)
        finish_interrupted(site.host)
        now = picture(site.ws)
        assert now in (old, new), number
        assert (site.store.runs()[0] != last) == (now == new), "the record goes with the tree"
        assert_nothing_is_left(site)
        seen.add((was_torn, now == new))
        if status == UNREACHED:
            break
        if now == new:
            changes.apply()
            keep_only(site, changes.run)
    assert seen >= {(False, False), (True, False), (False, True)}


@pytest.mark.lengthy
@pytest.mark.parametrize(("names", "fault"), [(CHANGE, die), (NEED_SPACE, fill_disk)])
def test_a_review_waits_for_just_as_long_as_its_apply_has_not_happened(own_site, names, fault):
    own_site.write("edited", "old")
    tracker = own_site.tracker(checkpoint=False, review=True)
    own_site.sh(f"cd {tracker.overlay[0]}; mkdir new; echo new | tee edited new/file")
    old, new = picture(own_site.ws), picture(tracker.overlay[0])
    tracker.finish()
    changes = tracker.changes()
    for number in itertools.count():
        status = in_child(changes.apply, names, number, fault)
        finish_interrupted(own_site.host)
        is_waiting = own_site.store.load(changes.run).is_waiting
        assert picture(own_site.ws) == (old if is_waiting else new), number
        if status == UNREACHED:
            break
        changes.undo()
    assert not is_waiting


def keep_only(site, run_id):
    for run in site.store.runs():
        if run.id != run_id:
            site.store.remove(f"runs/{run.id}.json")


def stop_before_done(changes):
    rename = os.rename

    def undo():
        os.rename = lambda old, new, **o: die() if new.endswith("/done") else rename(old, new, **o)
        changes.undo()

    assert in_child(undo, (), 0, None) == -signal.SIGKILL


@pytest.mark.slow
def test_a_kill_at_each_step_of_the_recovery_is_recovered_from(site, scene):
    changes, old, _ = scene
    for number in itertools.count():
        stop_before_done(changes)
        status = in_child(lambda: finish_interrupted(site.host), CHANGE, number, die)
        finish_interrupted(site.host)
        assert picture(site.ws) == old, number
        assert_nothing_is_left(site)
        if status == UNREACHED:
            break
    assert number > 20


def test_recovery_keeps_and_names_what_the_person_edited_after_the_kill(site, scene):
    changes, old, _ = scene
    stop_before_done(changes)
    site.write("edited", "mine")
    lines = finish_interrupted(site.host)
    assert lines[0].endswith("has been taken back")
    assert lines[1:] == ["  left as it is now: edited"]
    assert picture(site.ws) == old | {b"./edited": ("0o100644", b"mine")}


@pytest.mark.lengthy
def test_a_kill_at_each_step_of_a_checkpoint_leaves_the_workspace_as_it_was(site):
    site.sh(ORIGINAL + "chmod 0 shut/inner shut")
    original = picture(site.ws)
    for number in itertools.count():
        status = in_child(lambda: site.tracker().finish(), CHANGE, number, die)
        finish_interrupted(site.host)
        assert picture(site.ws) == original, number
        if status == UNREACHED:
            break
    assert_nothing_is_left(site)
    site.run("chmod -R u+rwx shut; rm -r shut").undo()
    assert picture(site.ws) == original


def test_a_run_whose_end_met_a_full_disk_is_recorded_by_the_next_command(own_site, monkeypatch):
    tracker = own_site.tracker()
    own_site.write("new")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda *_: fill_disk())
        assert "No space left on device). Free some space" in tracker.finish()[0]
        assert "cannot record the changes" in finish_interrupted(own_site.host)[0]
    assert "was cut short" in finish_interrupted(own_site.host)[0]
    tracker.changes().undo()
    assert os.listdir(own_site.ws) == []


def test_a_live_run_is_not_taken_for_an_interrupted_one(own_site):
    own_site.tracker()
    assert finish_interrupted(own_site.host) == []
    assert own_site.store.runs()[0].state == "running"
