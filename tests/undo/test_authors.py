"""What the person edits during a run is kept where that can be told, and named where it cannot."""

import re
import time

import cerco


def between_commands(action, *arguments):
    """File times lag by a tick, so an edit right beside a command could be that command's."""
    time.sleep(0.03)
    action(*arguments)
    time.sleep(0.03)


def test_an_edit_between_commands_is_kept(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        box.run(["sh", "-c", "mkdir new; echo agent | tee new/theirs README"])
        between_commands(here.write, "new/mine", "mine")
        box.run(["touch", "later"])
        between_commands(here.write, "also-mine", "mine")
        assert "you changed it while no command ran: also-mine" in here.cerco("undo").stderr
        box.run(["touch", "last"])
    box.changes().undo()
    files = {str(path.relative_to(here.ws)) for path in here.ws.rglob("*")}
    assert files == {"README", "also-mine", "new", "new/mine"}
    assert (here.ws / "README").read_text() == "hello\n"
    assert [change.path for change in box.changes().undo("also-mine")] == ["also-mine"]
    box.changes().undo(conflicts="overwrite")
    assert [path.name for path in here.ws.iterdir()] == ["README"]


def test_a_background_process_or_a_false_time_does_not_pass_for_the_person(here):
    with cerco.Sandbox() as box:
        between_commands(here.write, "mine")
        box.run(["touch", "-r", "mine", "disguised"])
        box.run(["sh", "-c", "(sleep 0.1; touch late) > /dev/null 2>&1 &"])
        while not (here.ws / "late").exists():
            time.sleep(0.01)
    assert [change.path for change in box.changes().undo()] == ["disguised", "late"]


def test_the_persons_commit_is_kept_but_a_git_status_holds_nothing_back(here):
    here.make_repository()
    commit = ["sh", "-ec", "echo agent > file; git add file; git commit -qm agent"]
    with cerco.Sandbox() as box:
        box.run(commit, check=True)
        between_commands(here.host, "sh", "-c", "touch -d 2001-01-01 README; git status")
    box.changes().undo()
    assert (here.git("log", "--format=%s"), here.git("status", "--short")) == ("first", "")
    with cerco.Sandbox() as box:
        box.run(commit, check=True)
        between_commands(here.git, "commit", "--allow-empty", "-qm", "mine")
    assert box.changes().undo().remarks == (
        "kept, because you changed it while no command ran: .git",
    )
    assert here.git("log", "--format=%s").split() == ["mine", "agent", "first"]
    here.git("fsck")


def test_an_edit_beside_a_running_command_is_named_and_can_be_had_back(desk):
    process = desk.background("touch theirs; read go")
    desk.write("README", "mine")
    process.communicate("\n")
    told = desk.cerco("undo").stderr
    assert "any edits of yours to them in that time:\n  README\n  theirs\n" in told
    desk.cerco(*re.search(r"cerco (undo \S+) PATH", told)[1].split(), "README")
    assert [path.read_text() for path in desk.ws.iterdir()] == ["mine"]


def test_going_back_to_a_timed_point_keeps_what_the_person_wrote_after_the_run(here):
    with cerco.Sandbox() as box:
        box.run(["touch", "work"])
        box._session.tracker.take_point()
        box.run(["rm", "work"])
    point = re.search(r"^ +(\w{8}) ", here.cerco("runs").stdout, re.MULTILINE)[1]
    between_commands(here.write, "mine")
    here.sh("touch theirs")
    here.cerco("undo", "--to", point)
    assert sorted(path.name for path in here.ws.iterdir()) == ["README", "mine", "work"]


def test_the_last_run_is_the_one_that_worked_last(here):
    with cerco.Sandbox() as box:
        box.run(["touch", "early"])
        between_commands(here.sh, "touch other")
        assert "(sh -c" in here.cerco("diff", "--stat").stdout
        box.run(["rm", "README"])
        assert box.run_id in here.cerco("diff", "--stat").stdout
