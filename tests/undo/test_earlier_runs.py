"""An undo brings back what was there before its run, which an earlier run may have written."""

import pytest

pytestmark = pytest.mark.lengthy

HOOK = "#!/bin/sh\\necho ran\\n"


@pytest.fixture
def repo(desk):
    desk.make_repository()
    return desk


def write_hook(path):
    return f"mkdir -p $(dirname {path}); printf '{HOOK}' > {path}; chmod +x {path}"


@pytest.mark.parametrize(
    "install",
    [
        "",
        "git config core.hooksPath tools",
        "git config --global core.hooksPath tools",
        "git config -f .git/extra core.hooksPath tools",
        "ln -s ../../tools/post-checkout .git/hooks/",
    ],
)
def test_a_file_that_the_person_has_made_a_hook_since_is_held(repo, install):
    repo.host("sh", "-c", "touch .git/extra; git config include.path extra")
    repo.sh(write_hook("tools/post-checkout"))
    repo.sh("rm tools/post-checkout; git remote add other https://example.com/r")
    repo.host("sh", "-c", install)
    said = repo.cerco("undo", "tools").stderr
    is_back = (hook := repo.ws / "tools/post-checkout").exists()
    assert (is_back, "held" in said) == (not install, bool(install))
    repo.cerco("apply", "--held")
    assert hook.exists()


def test_the_persons_uncommitted_hook_in_a_worktree_comes_back(repo):
    setup = "git add -A; git commit -qm h; git config core.hooksPath h; git worktree add -q wt"
    repo.host("sh", "-c", f"{write_hook('h/pre-push')}; {setup}; echo '# own' >> wt/h/pre-push")
    repo.sh("rm -rf wt")
    repo.git("remote", "add", "other", "https://example.com/r")
    repo.cerco("undo")
    assert (repo.ws / "wt/h/pre-push").read_text().endswith("# own\n")


def test_a_part_of_an_undo_puts_no_hook_into_a_repository_that_the_run_made(repo):
    repo.sh(write_hook("r/hooks/post-receive"))
    repo.sh("rm r/hooks/post-receive; git init -q --bare r")
    assert "held" in repo.cerco("undo", "r/hooks/post-receive").stderr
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


def test_a_redo_brings_back_the_persons_hook_in_a_nested_repository(repo):
    repo.host("sh", "-c", f"git init -q sub; {write_hook('sub/.git/hooks/pre-commit')}")
    repo.sh("rm -rf sub")
    assert not any("protected" in repo.cerco("undo").stderr for _ in range(3))
    assert (repo.ws / "sub/.git/hooks/pre-commit").exists()


def test_a_point_that_no_sandbox_has_seen_brings_back_the_persons_hooks(repo):
    repo.host("sh", "-c", f"git config core.hooksPath h; {write_hook('h/pre-commit')}")
    point = repo.cerco("checkpoint").stdout.split()[-1]
    repo.git("clean", "-fdxq")
    assert "held" not in repo.cerco("undo", "--to", point).stderr
    assert (repo.ws / "h/pre-commit").exists()


def test_a_point_by_hand_holds_a_file_that_the_person_has_made_a_hook_since(repo):
    own = ("sub/.git/hooks/pre-commit", "bare.git/hooks/update", "sub/.mcp.json", "cerco.toml")
    repo.sh(write_hook("tools/post-checkout"))
    hooks = "; ".join(map(write_hook, own[:3]))
    repo.host("sh", "-c", f"git init -q sub; git init -q --bare bare.git; {hooks}")
    repo.write("cerco.toml", "version = 1\n")
    point = repo.cerco("checkpoint").stdout.split()[-1]
    repo.host("rm", "-r", "tools", "sub", "bare.git", "cerco.toml")
    repo.git("config", "--global", "core.hooksPath", "tools")
    assert "run this file: tools/post-checkout" in repo.cerco("undo", "--to", point).stderr
    assert [name for name in (*own, "tools/post-checkout") if (repo.ws / name).exists()] == [*own]
