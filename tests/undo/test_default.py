"""With no flag, a run can be undone, and nobody has to think about it."""

import json
import os
import re
import signal
import time

import pytest

import cerco
from desk import is_locked, wait_until
from screen import Screen
from undo.trees import picture

WRECK = "rm -rf .git .env .gitignore * 2> /dev/null; echo junk > junk"


def work_in_progress(desk):
    """An unpushed commit, and staged, dirty, untracked and ignored files."""
    desk.make_repository()
    desk.write(".gitignore", ".env\nnode_modules/\n")
    desk.write("src/main.py", "committed\n")
    desk.git("add", ".")
    desk.git("commit", "-qm", "unpushed")
    desk.write("src/staged.py")
    desk.git("add", ".")
    for name in ("src/main.py", "untracked", ".env"):
        desk.write(name)
    return picture(desk.ws)


def on_a_terminal(desk, *arguments):
    screen = Screen(desk, desk.command(*arguments))
    try:
        assert screen.status() == 0
        return screen._read().splitlines()
    finally:
        screen.close()


@pytest.mark.lengthy
def test_a_wrecked_repository_comes_back_exactly(any_desk):
    original = work_in_progress(any_desk)
    any_desk.sh(WRECK)
    assert not (any_desk.ws / ".git/HEAD").exists()
    any_desk.sh("ls")
    assert any_desk.cerco("undo").returncode == 0
    assert picture(any_desk.ws) == original
    any_desk.git("fsck")


@pytest.mark.lengthy
def test_it_comes_back_after_cerco_was_killed(any_desk):
    original = work_in_progress(any_desk)
    process = any_desk.background(f"{WRECK}; echo done; exec flock junk sleep 30")
    assert process.stdout.readline() == "done\n"
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert wait_until(lambda: not is_locked(any_desk.ws / "junk"))
    assert any_desk.cerco("undo").returncode == 0
    assert picture(any_desk.ws) == original


def test_it_is_quiet(desk):
    assert on_a_terminal(desk, "run", "--", "true") == []
    assert desk.sh("touch piped").stderr == ""
    assert on_a_terminal(desk, "run", "--", "touch", "new", "Makefile") == [
        "cerco: changed: 2 added; the host may later run: Makefile. "
        "See `cerco diff`, or `cerco undo`"
    ]


@pytest.mark.lengthy
def test_runs_that_change_nothing_leave_no_record(desk):
    desk.sh("true")
    assert desk.cerco("undo").stdout == "Nothing to undo here: no run has changed anything.\n"
    assert json.loads(desk.cerco("diff", "--json").stdout)["changes"] == []
    desk.sh("rm README")
    desk.sh("true")
    desk.sh("true", "--checkpoint")
    assert [run["changes"] for run in json.loads(desk.cerco("runs", "--json").stdout)] == [0, 1]
    assert "deleted  README" in desk.cerco("diff", "--stat").stdout


def test_what_is_left_out_is_said_once(desk):
    work_in_progress(desk)
    desk.write("node_modules/left/index.js")
    assert "can be made again (node_modules). --checkpoint" in desk.sh("touch a").stderr
    desk.write("b")
    assert desk.sh("rm -r node_modules untracked").stderr == ""
    assert "gone, and to be made again: node_modules" in desk.cerco("undo").stderr
    assert (desk.ws / "untracked").exists()


@pytest.mark.lengthy
def test_the_flag_covers_everything(desk):
    work_in_progress(desk)
    desk.write("node_modules/left/index.js")
    original = picture(desk.ws)
    desk.sh("true")
    desk.sh(WRECK, "--checkpoint")
    desk.cerco("undo")
    assert picture(desk.ws) == original


@pytest.mark.lengthy
def test_it_can_be_turned_off_but_not_by_an_untrusted_policy(desk):
    desk.sh("touch a", "--no-checkpoint")
    desk.write("cerco.toml", "version = 1\n[changes]\ncheckpoint = false\n")
    refused = desk.cerco("run", "--", "true")
    assert (refused.returncode, "changes.checkpoint = false" in refused.stderr) == (125, True)
    assert "NO RUN CAN BE UNDONE" in desk.cerco("trust", "--yes").stdout
    desk.sh("touch b")
    assert "no run is recorded" in desk.cerco("undo").stderr
    desk.sh("touch c", "--checkpoint")
    assert "1 removed" in desk.cerco("undo").stdout


def test_the_library_has_it_too(here):
    cerco.run(["rm", "README"])
    assert here.cerco("undo").returncode == 0
    with cerco.Sandbox() as box:
        assert not box.changes()
        box.run(["rm", "README"])
    box.changes().undo()
    assert (here.ws / "README").read_text() == "hello\n"
    with cerco.Sandbox() as box:
        box.run(["true"])
    assert not box.changes()
    with cerco.Sandbox(checkpoint=False) as box, pytest.raises(cerco.UsageError):
        box.changes()


def test_changes_count_from_the_first_checkpoint_that_was_asked_for(here):
    here.write("pkg/__pycache__/a.pyc")
    with cerco.Sandbox() as box:
        box.run(["touch", "earlier"])
        box.checkpoint()
        box.run(["rm", "pkg/__pycache__/a.pyc"])
        assert [change.path for change in box.changes()] == ["pkg/__pycache__/a.pyc"]


def test_a_store_that_cannot_be_used_does_not_stop_the_run(desk):
    desk.sh("true")
    (record,) = desk.state.glob("changes/*/store.json")
    record.write_text('{"version": 99}')
    result = desk.sh("echo ran")
    assert (result.stdout, "this run cannot be undone" in result.stderr) == ("ran\n", True)
    assert desk.cerco("run", "--checkpoint", "--", "true").returncode == 125


def test_a_run_that_finds_and_leaves_all_unchanged_loads_no_scanner(desk):
    python, *rest = desk.command("run", "--", "true")
    time.sleep(0.03)
    desk.sh("true")
    imported = re.findall(r"cerco\.undo\.(\w+)", desk.host(python, "-Ximporttime", *rest).stderr)
    assert "scan_cache" in imported
    assert not {"scan", "objects", "run_recording", "retention"} & set(imported)


@pytest.mark.lengthy
def test_a_large_workspace_is_checked_in_two_halves_and_neither_is_missed(desk):
    for number in range(2400):
        desk.write(f"{number % 2}/file-with-a-long-name-{number}", "old")
    for folder in "01":
        time.sleep(0.03)
        desk.sh("true")
        assert os.path.getsize(*desk.state.glob("changes/*/memory")) > 100_000
        name = f"{folder}/file-with-a-long-name-{folder}"
        desk.sh(f"printf new > {name}")
        assert [c["path"] for c in json.loads(desk.cerco("diff", "--json").stdout)["changes"]] == [
            name
        ]
    desk.sh("true")
    desk.write(name, "own")
    desk.sh(f"rm {name}")
    desk.cerco("undo")
    assert (desk.ws / name).read_text() == "own"


def test_an_undo_from_inside_is_sent_outside(desk):
    desk.sh("echo new > file")
    assert "run this outside" in desk.sh("cerco undo").stderr
    assert (desk.ws / "file").exists()
    assert desk.cerco("undo").returncode == 0
    assert not (desk.ws / "file").exists()
