"""An undo brings back what was there before its run, which an earlier run may have written."""

import pytest

HOOK = "#!/bin/sh\\necho ran\\n"


@pytest.fixture
def repo(desk):
    desk.make_repository()
    return desk


def write_hook(path):
    return f"mkdir -p $(dirname {path}); printf '{HOOK}' > {path}; chmod +x {path}"


@pytest.mark.parametrize("scope", [None, "--local", "--global"])
def test_a_file_that_the_person_has_made_a_hook_since_stays_away(repo, scope):
    repo.sh(write_hook("tools/post-checkout"))
    repo.sh("rm tools/post-checkout")
    if scope:
        repo.git("config", scope, "core.hooksPath", "tools")
    said = repo.cerco("undo").stderr
    is_back = (repo.ws / "tools/post-checkout").exists()
    assert (is_back, "protected: tools/post-checkout" in said) == (not scope, bool(scope))


def test_a_part_of_an_undo_puts_no_hook_into_a_repository_that_the_run_made(repo):
    repo.sh(write_hook("r/hooks/post-receive"))
    repo.sh("rm r/hooks/post-receive; git init -q --bare r")
    assert "protected" in repo.cerco("undo", "r/hooks/post-receive").stderr
    assert not (repo.ws / "r/hooks/post-receive").exists()
    repo.cerco("undo")
    assert [each.name for each in (repo.ws / "r").rglob("*")] == ["hooks", "post-receive"]


def test_a_part_of_an_undo_makes_no_repository_around_a_hook_that_the_run_wrote(repo):
    repo.git("init", "-q", "--bare", "r")
    repo.sh(f"rm r/HEAD; sleep 0.1; {write_hook('r/hooks/post-receive')}")
    assert (repo.ws / "r/hooks/post-receive").exists()
    assert "protected: r/HEAD" in repo.cerco("undo", "r/HEAD").stderr
    repo.cerco("undo")
    assert (repo.ws / "r/HEAD").exists()
    assert not (repo.ws / "r/hooks/post-receive").exists()


def test_a_repository_that_is_skipped_gets_no_start_up_file(repo):
    repo.sh("mkdir sub; echo 1 > sub/.mcp.json; echo 1 > sub/notes")
    repo.sh("rm sub/.mcp.json sub/notes; git init -q sub")
    repo.git("-C", "sub", "commit", "-q", "--allow-empty", "-m", "mine")
    assert "protected: sub/.mcp.json" in repo.cerco("undo", "--skip-conflicts").stderr
    assert sorted(each.name for each in (repo.ws / "sub").iterdir()) == [".git", "notes"]


@pytest.mark.parametrize("removed", ["sub", "sub/.git/hooks/pre-commit sub/.mcp.json"])
def test_the_persons_own_files_come_back_whatever_they_have_set_since(repo, removed):
    script = f"git init -q sub; echo 1 > sub/.mcp.json; {write_hook('sub/.git/hooks/pre-commit')}"
    repo.host("sh", "-c", f"{script}; git -C sub config core.pager ./own")
    assert repo.sh(f"rm -rf {removed}").returncode == 0
    repo.git("config", "--global", "core.fsmonitor", "./monitor")
    assert "protected" not in repo.cerco("undo").stderr
    assert (repo.ws / "sub/.git/hooks/pre-commit").exists()
    assert (repo.ws / "sub/.mcp.json").exists()
    assert repo.git("-C", "sub", "config", "core.pager") == "./own"
