"""What an undo, an apply or a discard does and says about branches and commits."""

import re

import pytest

COMMIT = "echo agent >> README; git commit -qam agent"


@pytest.mark.parametrize(
    ("more", "words"),
    [("", "still in what the run committed"), ("git rm -q --cached leak", "may still hold it")],
)
def test_a_discarded_file_that_the_run_committed_is_named(project, more, words):
    project.sh(f"echo TOKEN > leak; git add -A; {COMMIT}; {more}", "--review")
    for result in (project.cerco("discard", "leak"), project.cerco("apply")):
        assert re.search(f"{words}.*: leak\n", result.stderr)
    project.cerco(*re.search("cerco (undo .*)", result.stderr)[1].split())
    assert project.git("log", "--format=%s") == "source\nfirst"
    assert project.git("status", "--short") == "M README"


def test_a_discard_says_nothing_of_git_if_the_run_stored_nothing_there(project):
    project.sh("touch leak kept; git status", "--review")
    assert project.cerco("discard", "leak").stderr + project.cerco("apply").stderr == ""


@pytest.mark.parametrize(
    ("verb", "flags", "log"), [("undo", (), "feat"), ("apply", ("--review",), "agent")]
)
def test_the_index_of_one_branch_never_lands_on_another(project, verb, flags, log):
    project.host("sh", "-c", "git checkout -qb feat; touch f; git add f; git commit -qm feat")
    project.sh(COMMIT, *flags)
    project.git("checkout", "-q", "main")
    for force in ((), ("--force",)):
        refused = project.cerco(verb, *force)
        assert (refused.returncode, "git switch feat\n" in refused.stderr) == (1, True)
        assert project.git("status", "--short") == ""
    project.git("switch", "-q", "feat")
    assert project.cerco(verb).returncode == 0
    assert (project.git("log", "-1", "--format=%s"), project.git("status", "--short")) == (log, "")
    project.git("fsck")


def state_of(desk, folder):
    script = "git show-ref --heads --tags; git symbolic-ref HEAD; git log -g --format=%H stash"
    return desk.host("sh", "-c", f"{script}; git status --short", cwd=folder).stdout


@pytest.mark.parametrize("place", ["src", "../linked"])
@pytest.mark.parametrize(
    "script",
    [
        "git branch -D feat; git tag -d v1; git stash drop",
        "git reset -q --hard HEAD~1",
        "git symbolic-ref refs/heads/feat refs/heads/nowhere",
        "git worktree add -q /tmp/w feat && git -C /tmp/w reset -q --hard HEAD~1",
        "git checkout -qb new; touch x; git add x; git commit -qm x",
    ],
)
def test_undo_gives_the_commands_for_references_outside(project, place, script):
    setup = """
        echo more >> src/app.py; git commit -qam more; git branch feat; git tag v1
        git pack-refs --all; echo x >> README; git stash -q; git worktree add -q ../linked
    """
    project.host("sh", "-ec", setup)
    folder = project.ws / place
    original = state_of(project, folder)
    assert project.sh(script, cwd=folder).returncode == 0
    told = project.cerco("undo", cwd=folder).stderr
    assert state_of(project, folder) != original
    for command in re.findall(r"^  .*: (git .*)", told, re.MULTILINE):
        assert project.host("sh", "-c", command, cwd=folder).returncode == 0
    assert state_of(project, folder) == original


def test_a_run_that_only_moved_a_reference_is_the_default_until_that_is_back(project):
    src = project.ws / "src"
    project.sh("touch bad", cwd=src)
    project.sh("git branch new", cwd=src)
    assert project.cerco("undo", cwd=src).returncode == 1
    project.git("branch", "-D", "new")
    assert project.cerco("undo", cwd=src).returncode == 0
    assert not (src / "bad").exists()


def test_the_person_is_warned_if_a_branch_has_moved_again(project):
    src = project.ws / "src"
    project.sh("git commit -q --allow-empty -m agent", cwd=src)
    assert "moved again" not in project.cerco("undo", cwd=src).stderr
    project.git("commit", "-q", "--allow-empty", "-m", "mine")
    assert "moved again" in project.cerco("undo", cwd=src).stderr


def test_a_commit_in_another_work_tree_is_not_the_runs(project):
    project.git("worktree", "add", "-q", "../linked")
    process = project.background("read go", cwd=project.ws / "../linked")
    work = "git switch -qc mine; git commit -q --allow-empty -m mine; git switch -q main"
    project.host("sh", "-ec", work)
    process.communicate("\n")
    assert project.cerco("runs", "--all", "--json").stdout.strip() == "[]"


def test_a_review_says_that_git_changes_at_once_only_where_it_does(project):
    project.git("worktree", "add", "-q", "../linked")
    for place, is_writable in (("src", False), ("../linked", True)):
        result = project.sh("git branch new", "--review", cwd=project.ws / place)
        assert (result.returncode == 0, "at once" in result.stderr) == (is_writable, is_writable)


def test_the_way_back_to_a_nested_repositorys_branch_names_that_repository(project):
    project.git("clone", "-q", ".", "lib")
    project.sh(f"cd lib; {COMMIT}")
    project.git("-C", "lib", "switch", "-qc", "other")
    project.host("sh", "-ec", re.search("first: (git .*)", project.cerco("undo").stderr)[1])
    assert project.cerco("undo").returncode == 0
    assert project.git("-C", "lib", "log", "-1", "--format=%s") == "source"


def test_a_run_that_ruins_a_split_index_can_be_undone(project):
    project.git("config", "core.splitIndex", "true")
    project.git("update-index", "--split-index")
    project.host("sh", "-c", "touch -d '1 hour ago' README src/*; git status; touch README")
    project.sh("touch wanted")
    project.sh("git status; rm .git/sharedindex.*")
    project.cerco("undo")
    assert project.git("status", "--short") == "?? wanted"


def test_an_undo_may_remove_the_current_folder(project):
    project.sh("mkdir new; touch new/file")
    result = project.cerco("undo", cwd=project.ws / "new")
    assert (result.returncode, (project.ws / "new").exists()) == (0, False), result.stderr
