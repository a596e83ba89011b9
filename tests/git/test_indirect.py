"""Undoing a link or a setting leaves alone the ordinary files that it led to."""

import os

import pytest

NESTED = "git init -q --template= sub; "
WAYS = {
    "linked folder": (".husky", "ln -s scripts .husky"),
    "linked file": (".mcp.json", "ln -s scripts/mine .mcp.json"),
    "linked link": (".mcp.json", "ln -s scripts/alias .mcp.json"),
    "whole workspace": ("sub/.git/hooks", NESTED + "ln -s ../.. sub/.git/hooks"),
    "setting": ("sub/.git/config", NESTED + "echo 'hooksPath = ../scripts' >> sub/.git/config"),
    "include": (
        "sub/.git/config",
        NESTED + "printf '[include]\\npath = ../../scripts/mine\\n' >> sub/.git/config",
    ),
}
MINE = "[core]\npager = mine\n"


def with_uncommitted_work(desk):
    desk.sh("true")  # what is older than the first run passes as a start-up file
    desk.write("scripts/mine", MINE).chmod(0o755)
    (desk.ws / "scripts/alias").symlink_to("mine")
    desk.write("README", "edited\n")


def assert_work_is_whole(desk):
    assert (desk.ws / "scripts/alias").read_text() == MINE
    assert (desk.ws / "scripts/new").read_text() == "new\n"
    assert (desk.ws / "README").read_text() == "edited\n"


def held_paths(desk):
    lines = desk.cerco("diff", "--held").stdout.splitlines()
    return [line.split()[1].rstrip(":") for line in lines if line.startswith("held ")]


@pytest.mark.parametrize("way", WAYS)
def test_only_the_link_or_the_setting_is_held(repo_on, backend, way):
    repo, (path, script) = repo_on(backend), WAYS[way]
    with_uncommitted_work(repo)
    repo.sh(f"echo new > scripts/new; git add scripts/new; {script}")
    assert held_paths(repo) == [path]
    assert not os.path.islink(repo.ws / path)
    assert_work_is_whole(repo)
    assert repo.git("diff", "--cached", "--name-only") == "scripts/new"


@pytest.mark.lengthy
@pytest.mark.parametrize("way", ["linked folder", "whole workspace", "setting"])
def test_a_review_applies_the_files_that_a_held_link_or_setting_leads_to(repo_on, way):
    repo, (path, script) = repo_on("bubblewrap"), WAYS[way]
    with_uncommitted_work(repo)
    repo.sh(f"echo new > scripts/new; {script}", "--review")
    assert path in repo.cerco("apply").stderr
    assert not os.path.islink(repo.ws / path)
    assert_work_is_whole(repo)


def test_a_held_hook_does_not_take_its_managers_config_along(repo_on, backend):
    repo = repo_on(backend)
    config = repo.write("sub/.pre-commit-config.yaml", "repos: []\n")
    repo.sh(NESTED + "mkdir sub/.git/hooks; echo 'pre-commit run' > sub/.git/hooks/pre-commit")
    assert held_paths(repo) == ["sub/.git/hooks/pre-commit"]
    assert config.read_text() == "repos: []\n"


def test_a_file_that_would_run_without_the_link_too_is_held_with_it(repo_on, backend):
    repo = repo_on(backend)
    repo.sh("""
        mkdir -p new/g/hooks; echo planted > new/g/hooks/pre-commit; ln -s g/hooks new/.husky
        ln -s .git/hooks new/.claude; mv new/g new/.git
    """)
    assert "new/.git/hooks/pre-commit" in held_paths(repo)
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()


def test_links_that_lead_to_each_other_are_both_held(repo_on, backend):
    repo = repo_on(backend)
    repo.sh("""
        git init -q --template= staged/a; git init -q --template= staged/b
        ln -s ../../../both/b/.git staged/a/.git/hooks
        ln -s ../../../both/a/.git staged/b/.git/hooks; mv staged both
    """)
    assert [path for path in repo.ws.glob("*/*/.git/*") if path.is_symlink()] == []
    assert repo.git("-C", "both/a", "rev-parse", "--git-dir") == ".git"
