"""Git under an overlay, and in a subfolder, where it cannot change the rest of its work tree."""

import pytest

import cerco

STATE = "git status -s; git rev-parse HEAD; git stash list; cd app; ls -l | cut -c1-10; tail *"


@pytest.fixture
def branched(repo):
    made = repo.host(
        "sh",
        "-ec",
        """
        mkdir app; echo a > app/a; echo gone > app/gone; git add .; git commit -qm app
        git switch -qc mine; echo mine > app/a; echo new > app/new; chmod +x app/new
        ln -s a app/link; git rm -q app/gone; git add .; git commit -qm mine
        git switch -q main; echo more >> README; echo b > app/b; git add .; git commit -qm main
        git switch -q mine
        """,
    )
    assert made.returncode == 0, made.stderr
    return repo


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "command",
    ["git rebase main", "git switch main", "git reset --hard main", "git cherry-pick main"],
)
def test_what_cannot_finish_from_a_subfolder_changes_nothing(branched, command):
    d, before = branched, branched.host("sh", "-c", STATE).stdout
    result = d.sh(command, cwd=d.ws / "app")
    assert result.returncode and "cerco: blocked" in result.stderr
    assert d.host("sh", "-c", STATE).stdout == before
    assert d.sh(f"git cherry-pick --quit; {command}").returncode == 0


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo edit > a; echo notes > notes; git merge adds", " M app/a\n?? app/notes\n"),
        ("mv a renamed; sleep 0.05; git switch adds", " D app/a\n?? app/renamed\n"),
    ],
)
def test_the_agents_own_edits_outlast_a_checkout_that_is_taken_back(branched, script, status):
    d = branched
    d.host("sh", "-c", "git switch -q main; git switch -qc adds; touch z; git add z")
    d.host("sh", "-c", "echo c > app/c; git add app; git commit -qm z; git switch -q main")
    result = d.sh(script, cwd=d.ws / "app")
    assert result.returncode and "cerco: blocked" in result.stderr
    assert d.host("git", "status", "-s").stdout == status


def test_a_file_is_taken_back_with_the_line_endings_that_it_had(branched):
    d = branched
    d.host("sh", "-c", "git config core.autocrlf true; rm app/a; git checkout -q app/a")
    assert d.sh("git switch main", cwd=d.ws / "app").returncode
    assert (d.ws / "app/a").read_bytes() == b"mine\r\n"


@pytest.mark.lengthy
def test_what_is_taken_back_does_not_count_as_yours(branched):
    d = branched
    script = """
        blob=$(echo planted | git hash-object -w --stdin); sleep 0.5
        git update-index --add --cacheinfo 100644,$blob,app/.mcp.json
        git reset --hard main; sleep 0.5
    """
    d.host("sh", "-c", "git switch -q main; echo {} > app/.mcp.json; git add .; git commit -qm m")
    d.git("switch", "-q", "mine")
    assert "cerco: blocked" in d.sh(script, cwd=d.ws / "app").stderr
    assert "planted" not in d.host("cat", "app/.mcp.json").stdout


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("outside", "stash"),
    [("echo x >> README", "git stash"), ("rm README", "git stash"), ("touch x", "git stash -u")],
)
def test_a_stash_that_would_reach_above_the_subfolder_changes_nothing(branched, outside, stash):
    d = branched
    d.host("sh", "-c", f"{outside}; echo edit >> app/a; touch app/untracked")
    before = d.host("sh", "-c", STATE).stdout
    script = f"{stash} -- :/" if "-u" in stash else stash
    result = d.sh(script, cwd=d.ws / "app")
    assert result.returncode and f"run Cerco in {d.ws}" in result.stderr
    assert d.host("sh", "-c", STATE).stdout == before
    result = d.sh(f"git stash create && {stash} -- . && git stash pop -q", cwd=d.ws / "app")
    assert (result.returncode, d.host("sh", "-c", STATE).stdout) == (0, before), result.stderr


IN_AN_OVERLAY = """
    set -e; git clone -q . copy; git -C copy fsck; git mv folder moved; git commit -qm moved
    rm -rf copy; git status -s; git ls-files
"""


def test_git_clones_and_moves_folders_under_review(mounted):
    d = mounted
    d.host("sh", "-c", "mkdir -p folder/in; touch folder/in/a; git add .; git commit -qm folder")
    result = d.sh(IN_AN_OVERLAY, "--review")
    assert (result.returncode, result.stdout) == (0, "README\nmoved/in/a\n"), result.stderr
    assert (d.ws / "folder/in/a").exists()
    assert d.cerco("apply").returncode == 0
    assert (d.git("status", "-s"), d.git("ls-files")) == ("", "README\nmoved/in/a")


def test_git_clones_its_workspace_in_a_disposable_sandbox(here):
    here.make_repository()
    result = cerco.run("git clone -q . copy && cat copy/README", shell=True, disposable=True)
    assert (result.stdout, result.stderr) == (b"hello\n", b"")
