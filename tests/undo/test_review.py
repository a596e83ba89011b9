"""A real overlay: the workspace waits, and an apply gives what a direct run would have."""

import os
import time
from subprocess import PIPE

import pytest
from hypothesis import given

import cerco
from cerco.undo import review_start
from desk import Desk
from undo import trees
from undo.trees import picture

PYTHON = "/usr/bin/python3"


@pytest.fixture
def reviewed(bubblewrap_desk):
    return bubblewrap_desk


@pytest.fixture
def box(here):
    with cerco.Sandbox(review=True) as box:
        yield box


def sh(box, script):
    return box.run(["sh", "-ec", script], check=True, text=True).stdout


def check_against_a_direct_run(account, tree, steps):
    def job(steps):
        return [PYTHON, "-ISc", f"{trees.EDITOR}\nedit({steps!r})"]

    with Desk(account) as direct, Desk(account) as staged:
        for desk in (direct, staged):
            assert desk.host(*job(tree)).returncode == 0
        original = picture(staged.ws)
        assert direct.cerco("run", "--", *job(steps)).returncode == 0
        assert staged.cerco("run", "--review", "--", *job(steps)).returncode == 0
        assert picture(staged.ws) == original
        assert staged.cerco("apply").returncode == 0
        assert picture(staged.ws) == picture(direct.ws)
        assert staged.cerco("undo").returncode == 0
        assert picture(staged.ws) == original


@pytest.mark.lengthy
@trees.seeded(15)
@given(tree=trees.trees(), steps=trees.steps())
def test_review_then_apply_gives_the_tree_of_a_direct_run(desk, tree, steps):
    account, found = desk.account, []
    for review in (False, True):
        with Desk(account) as desk, desk.as_this_process():
            trees.edit(desk.ws, tree)
            original = picture(desk.ws)
            with cerco.Sandbox(review=review) as box:
                box.run([PYTHON, "-ISc", f"{trees.EDITOR}\nedit({steps!r})"], check=True)
            if review:
                assert picture(desk.ws) == original
                box.changes().apply()
            found.append(picture(desk.ws))
    assert found[0] == found[1]


@pytest.mark.slow
@trees.seeded(30)
@given(tree=trees.trees(), steps=trees.steps())
def test_so_do_the_commands_for_each_user(account, tree, steps):
    check_against_a_direct_run(account, tree, steps)


def test_whiteouts_and_replaced_folders(reviewed):
    for name in ("gone/a/file", "again/old", "again/same", "again/sub/old", "moved/file", "flat/x"):
        reviewed.write(name, "old")
    reviewed.host("true")
    original = picture(reviewed.ws)
    script = """
        rm -r gone again flat README; mkdir -p again/sub README; printf old > again/same
        touch flat; mv moved there; chmod 0 again
    """
    result = reviewed.sh(script, "--review")
    assert (result.returncode, picture(reviewed.ws)) == (0, original)
    assert "waiting for review" in result.stderr
    assert reviewed.cerco("apply").returncode == 0
    left = "README again again/same again/sub flat there there/file"
    assert sorted(picture(reviewed.ws))[1:] == [b"./" + name for name in left.encode().split()]


def test_an_existing_folder_can_be_renamed_although_an_overlay_would_refuse(here):
    here.write("old/file")
    rename = [PYTHON, "-c", "import os; os.mkdir('a'); os.rename('a', 'b'); os.rename('old', 'c')"]
    with cerco.Sandbox(review=True) as box:
        assert box.run(rename).stderr == b""
    assert (here.ws / "old/file").exists()
    box.changes().apply()
    assert [(here.ws / each).exists() for each in ("old", "b", "c/file")] == [False, True, True]


def test_apply_and_discard_by_path(desk):
    desk.write("old/one")
    desk.write("old/two")
    desk.sh("mkdir -p new/deep; touch new/deep/a new/deep/b c; rm -r old", "--review")
    assert desk.cerco("apply", "new/deep/a").returncode == 0
    assert desk.cerco("discard", "c", "old/two").returncode == 0
    assert desk.cerco("diff", "--stat").stdout.split()[:4] == [
        *("added", "new/deep/b", "deleted", "old/one")
    ]
    assert desk.cerco("apply", "--workspace", "..", ".", cwd=desk.ws / "new").returncode == 0
    assert (desk.ws / "old/one").exists()
    assert desk.cerco("apply").returncode == 0
    left = "README new new/deep new/deep/a new/deep/b old old/two"
    assert sorted(picture(desk.ws))[1:] == [b"./" + name for name in left.encode().split()]
    assert "applied" in desk.cerco("runs").stdout


def test_discarded_changes_are_gone_and_no_older_review_takes_their_place(desk):
    desk.sh("touch older", "--review")
    desk.sh("touch newer", "--review")
    assert "cerco discard" in desk.cerco("undo").stderr
    assert desk.cerco("discard").returncode == 0
    result = desk.cerco("apply")
    assert (result.returncode, "were discarded" in result.stderr) == (125, True)
    assert os.listdir(desk.ws) == ["README"]


def test_an_apply_that_was_undone_waits_again(desk):
    desk.sh("echo new > README", "--review")
    for command, text in (("apply", "new\n"), ("undo", "hello\n"), ("apply", "new\n")):
        assert desk.cerco(command).returncode == 0
        assert (desk.ws / "README").read_text() == text


@pytest.mark.parametrize("when", ["during", "after"])
def test_what_the_person_edited_since_the_run_began_is_a_conflict(here, when):
    here.write("folder/file")
    with cerco.Sandbox(review=True) as box:
        sh(box, "echo agent > README; rm -r folder; touch new")
        if when == "after":
            box.close()
        time.sleep(0.02)
        here.write("README", "mine")
        here.write("folder/mine")
    edited = picture(here.ws)
    with pytest.raises(cerco.ConflictError) as raised:
        box.changes().apply()
    assert raised.value.paths == ("README", "folder", "folder/mine")
    assert picture(here.ws) == edited


def test_changes_can_be_applied_and_discarded_while_the_sandbox_lives(box, here):
    sh(box, "mkdir new; echo one | tee new/a new/b README")
    first = box.changes()
    sh(box, "echo two > new/a")
    first.apply()
    assert (here.ws / "new/a").read_text() == "one\n"
    sh(box, "rm new/b; touch unwanted")
    box.changes().discard("unwanted")
    box.close()
    assert [(c.path, c.status) for c in box.changes()] == [
        *(("new/a", "modified"), ("new/b", "deleted"))
    ]
    box.changes().apply()
    assert sorted(picture(here.ws)) == [b".", b"./README", b"./new", b"./new/a"]
    assert (here.ws / "new/a").read_text() == "two\n"


def test_a_review_has_no_checkpoints(box):
    with pytest.raises(cerco.UsageError, match="checkpoint=True"):
        box.checkpoint()


def test_a_commit_waits_too_and_a_protected_name_never_arrives(reviewed):
    reviewed.make_repository()
    script = "touch file .mcp.json; git add file; git commit -qm second; echo x > .git/commondir"
    assert reviewed.sh(script, "--review").returncode == 0
    assert reviewed.git("log", "--format=%s") == "first"
    result = reviewed.cerco("apply")
    assert "on opening the folder: .mcp.json" in result.stderr
    assert "cannot check: .git/commondir" in result.stderr
    assert reviewed.git("log", "--format=%s") == "second\nfirst"
    assert reviewed.git("status", "--short") == ""


def test_review_is_refused_where_it_cannot_hold_and_points_to_checkpoints(desk):
    def assert_refused(*flags):
        result = desk.cerco("run", "--review", *flags, "--", "touch", "ran")
        assert (result.returncode, "--checkpoint" in result.stderr) == (125, True)
        assert not (desk.ws / "ran").exists()
        assert desk.cerco("runs", "--json").stdout == "[]\n"

    desk.write("docs/drafts/file")
    assert_refused("--backend", "landlock")
    assert_refused("--read", "docs", "--write", "docs/drafts")


def test_hidden_files_stay_hidden_and_in_place(desk):
    desk.write("config/secret")
    desk.write("config/plain", "plain")
    result = desk.sh("cat config/secret; rm -rf config", "--review", "--deny", "config/secret")
    assert desk.canary not in result.stdout + desk.cerco("diff").stdout
    assert desk.cerco("apply").returncode == 0
    assert os.listdir(desk.ws / "config") == ["secret"]


@pytest.mark.lengthy
@pytest.mark.parametrize(("flag", "command"), [("--review", "apply"), ("--checkpoint", "undo")])
def test_a_named_sandboxs_changes_can_be_acted_on_while_it_runs(desk, flag, command):
    assert desk.cerco("start", "box", flag).returncode == 0
    try:
        desk.cerco("exec", "box", "--", "touch", "new")
        assert "added    new" in desk.cerco("diff", "--stat").stdout
        assert (desk.ws / "new").exists() == (command == "undo")
        assert desk.cerco(command).returncode == 0
        assert (desk.ws / "new").exists() == (command == "apply")
        desk.cerco("exec", "box", "--", "touch", "later")
        assert "added    later" in desk.cerco("diff", "--stat").stdout
    finally:
        desk.cerco("stop", "box")
    assert desk.cerco(command).returncode == 0
    assert (desk.ws / "later").exists() == (command == "apply")


@pytest.mark.parametrize("folders", [review_start.MOST_FOLDERS, 0], ids=["listed", "unlisted"])
def test_what_the_person_moved_or_removed_meanwhile_is_a_conflict(here, monkeypatch, folders):
    monkeypatch.setattr(review_start, "MOST_FOLDERS", folders)
    for name in ("conf/deep/x", "conf.new/deep/x", "build/o", "../notes/n", "gone", "calm/x"):
        here.write(name, name)
    time.sleep(0.02)
    with cerco.Sandbox(review=True) as box:
        sh(box, "echo agent | tee -a conf/deep/x gone calm/x new; rm -r build")
        for old, new in (("conf", "conf.old"), ("conf.new", "conf"), ("../notes", "build/notes")):
            os.rename(here.ws / old, here.ws / new)
        os.unlink(here.ws / "gone")
    made = box.changes().apply(conflicts="skip")
    assert {change.path for change in made} - {"build/o"} == {"calm/x", "new"}


def test_a_new_file_beside_the_agents_is_no_conflict(here):
    here.write("src/x")
    time.sleep(0.02)
    with cerco.Sandbox(review=True) as box:
        sh(box, "echo agent >> src/x; mv README src/README")
        here.write("mine")
        here.write("src/mine")
    assert len(box.changes().apply()) == 3


@pytest.mark.slow
def test_git_status_and_a_new_branch_survive_a_reviewed_commit_and_gc(here):
    here.make_repository()
    loose = here.git("commit-tree", "-m", "mine", "HEAD^{tree}")
    time.sleep(0.02)
    with cerco.Sandbox(review=True) as box:
        sh(box, "touch new; git add new; git commit -qm second; git gc -q --prune=now")
        os.utime(here.ws / "README", (1, 1))
        here.git("status")
        here.git("branch", "keep", loose)
    box.changes().apply()
    assert here.git("log", "--format=%s") == "second\nfirst"
    assert here.git("log", "--format=%s", "keep") == "mine"


def test_a_hook_that_the_person_adds_during_a_review_stays(here):
    here.make_repository()
    here.git("config", "core.hooksPath", "tools/hooks")
    with cerco.Sandbox(review=True) as box:
        command = box.popen(
            ["sh", "-c", "sleep 0.1; echo waiting; read go"], stdin=PIPE, stdout=PIPE
        )
        assert command.stdout.readline() == b"waiting\n"
        hook = here.write("tools/hooks/pre-push")
        command.communicate(b"go\n", 30)
        box.run(["true"], check=True)
    assert hook.exists()
