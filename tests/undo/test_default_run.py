"""Which run a plain `undo`, `diff`, `apply` or `discard` takes, in a real repository."""

import json
import re
import time

import pytest

BAD = "echo bad >> src/app.py"


@pytest.fixture
def dev(project):
    """Starts a named sandbox when called."""

    def start(*flags):
        assert project.cerco("start", "dev", *flags).returncode == 0
        time.sleep(0.05)  # file times lag by a tick

    yield start
    project.cerco("stop", "dev")


def changed(desk):
    return desk.git("diff", "--name-only").split()


def advice(result, verb):
    """The words of the first command that a message gives for one run."""
    return re.search(rf"cerco ({verb} \d\S+\w)", result.stderr)[1].split()


def test_undo_passes_over_a_discarded_review(project):
    project.sh(BAD)
    project.sh("echo x >> README", "--review")
    project.cerco("discard")
    assert "+bad" in project.cerco("diff").stdout
    project.cerco("undo")
    assert changed(project) == []


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("has_run", [False, True])
def test_undo_passes_over_a_sandbox_with_only_the_persons_edits(project, dev, is_stopped, has_run):
    project.sh(BAD)
    dev()
    if has_run:
        project.cerco("exec", "dev", "--", "true")
        time.sleep(0.05)
    else:
        (project.ws / "src/util.py").unlink()
    project.write("README", "mine")
    project.write("notes/new", "mine")
    project.git("add", "notes")
    time.sleep(0.05)
    if is_stopped:
        project.cerco("stop", "dev")
    assert "mine" not in project.cerco("diff").stdout
    project.cerco("undo")
    assert changed(project) == (["README"] if has_run else ["README", "src/util.py"])
    project.cerco("undo")
    assert "src/app.py" in changed(project)


def test_the_persons_edit_is_told_apart_and_can_be_named(project, dev):
    project.sh(BAD)
    dev()
    project.write("README", "mine")
    project.cerco("undo", "README")
    assert changed(project) == ["src/app.py"]
    project.cerco("exec", "dev", "--", "touch", "theirs")
    time.sleep(0.05)
    project.write("src/util.py", "mine")
    assert "while no command ran: src/util.py" in project.cerco("diff").stderr


def test_a_sandbox_that_goes_on_after_an_undo_is_the_last_run(project, dev):
    dev()
    project.sh(BAD)
    project.cerco("undo")
    project.cerco("exec", "dev", "--", "touch", "later")
    project.cerco("undo")
    assert project.git("status", "--short") == ""


@pytest.mark.parametrize("flags", [(), ("--review",)])
def test_undo_passes_over_a_live_sandbox_that_only_refreshed_the_index(project, dev, flags):
    project.sh(BAD)
    project.host("touch", "-d", "yesterday", "src/util.py")
    dev(*flags)
    project.cerco("exec", "dev", "--", "git", "status")
    project.cerco("undo")
    assert changed(project) == []


@pytest.mark.parametrize("flags", [(), ("--review",)])
@pytest.mark.parametrize("percent", ["0", "100"], ids=["new shared part", "same shared part"])
def test_a_refresh_of_a_split_index_is_no_change(project, flags, percent):
    project.git("config", "core.splitIndex", "true")
    project.git("config", "core.untrackedCache", "true")
    project.git("config", "splitIndex.maxPercentChange", percent)
    project.git("update-index", "--split-index")
    project.sh(f"{BAD}; git add src")
    project.host("touch", "-d", "yesterday", "README", "src/util.py")
    project.sh("git status", *flags)
    assert project.cerco("undo").returncode == 0
    assert project.git("status", "--short") == ""


def test_an_undo_of_another_path_goes_on_with_the_same_run(project):
    project.sh("echo bad | tee -a README src/app.py src/util.py")
    for path in ("README", "src/app.py"):
        assert project.cerco("undo", path).returncode == 0
    assert changed(project) == ["src/util.py"]
    project.cerco("undo", "src/app.py")
    assert changed(project) == ["src/app.py", "src/util.py"]


@pytest.mark.parametrize("verb", ["apply", "discard"])
def test_a_review_behind_an_empty_one_is_named_and_left(project, verb):
    project.sh(BAD, "--review")
    project.sh("git status", "--review")
    refused = project.cerco(verb)
    assert (refused.returncode, changed(project)) == (125, [])
    project.cerco("apply", advice(refused, verb)[1])
    assert changed(project) == ["src/app.py"]
    assert project.cerco(verb).returncode == 0


@pytest.mark.parametrize("verb", ["apply", "discard"])
def test_an_older_review_is_named_afterwards_and_never_taken(project, verb):
    project.sh(BAD, "--review")
    project.sh("touch junk", "--review")
    first, second = project.cerco(verb), project.cerco(verb)
    assert (first.returncode, second.returncode, changed(project)) == (0, 125, [])
    assert advice(first, verb) == advice(second, verb)
    assert "+bad" in project.cerco(*advice(first, "diff")).stdout


def test_undo_takes_the_newest_run_of_the_work_tree(project):
    project.sh("echo a >> README")
    project.sh("echo b >> app.py", cwd=project.ws / "src")
    runs = json.loads(project.cerco("runs", "--json").stdout)
    assert [run["workspace"] for run in runs] == [f"{project.ws}/src", str(project.ws)]
    assert "+b" in project.cerco("diff", runs[0]["run"][-8:]).stdout
    assert "+b" in project.cerco("diff", "src/app.py").stdout
    assert "+a" in project.cerco("diff", "README").stdout
    assert "+a" in project.cerco("diff", "--workspace", ".").stdout
    assert f"was in {project.ws}/src" in project.cerco("undo").stderr
    assert changed(project) == ["README"]
    assert "outside the workspace" in project.cerco("undo", "../elsewhere").stderr


def test_a_run_above_is_taken_unless_this_folder_has_its_own(project):
    src = project.ws / "src"
    project.sh("echo a >> README")
    assert project.cerco("undo", cwd=src).returncode == 0
    project.sh("echo b >> app.py", cwd=src)
    project.sh("echo a >> README")
    refused = project.cerco("undo", cwd=src)
    assert (refused.returncode, changed(project)) == (125, ["README", "src/app.py"])
    project.cerco(*advice(refused, "undo"), cwd=src)
    assert changed(project) == ["src/app.py"]


def test_a_review_in_another_folder_is_named_and_left(project):
    project.sh("echo a >> README", "--review")
    project.sh("echo b >> app.py", "--review", cwd=project.ws / "src")
    refused = project.cerco("apply")
    assert (refused.returncode, changed(project)) == (125, [])
    project.cerco(*advice(refused, "apply"))
    assert changed(project) == ["src/app.py"]


def test_the_runs_of_another_work_tree_are_never_taken(project):
    project.git("init", "-q", "nested")
    project.sh("touch above", cwd=project.ws.parent)
    project.sh("touch below", cwd=project.ws / "nested")
    assert "no run is recorded" in project.cerco("undo").stderr


def test_going_back_to_a_point_names_the_files_that_it_brings_back(project):
    point = project.cerco("checkpoint").stdout.split()[-1]
    (project.ws / "README").unlink()
    assert "deleted them since:\n  README\n" in project.cerco("undo", "--to", point).stderr
