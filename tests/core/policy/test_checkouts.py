"""A workspace that is a subfolder or a linked worktree of a repository."""

import os

import pytest

from cerco import Policy, TrustError


@pytest.fixture
def repo(lab):
    lab.make_repository()
    lab.write("app/src/main.py")
    lab.git("add", "app")
    lab.git("commit", "-qm", "app")
    lab.top = lab.ws
    return lab


def test_from_a_subfolder_the_repository_is_readable_and_its_git_data_writable(repo):
    repo.ws /= "app/src"
    strict = Policy(extends=["strict"])
    expected = {
        "main.py": "write",
        "../../README": "read",
        "../../.git/index": "write",
        "../../.git/config": "read",
        "../../.git/hooks/pre-commit": "read",
        repo.sibling / "notes.txt": "deny",
    }
    assert {path: repo.access(path, strict) for path in expected} == expected
    assert repo.access("../../.git/index", strict, read=["."]) == "read"


def test_a_scratch_folder_gets_nothing_of_the_repository_that_it_lies_in(repo):
    repo.ws = repo.write("sessions/one/file").parent
    strict = Policy(extends=["strict"])
    assert [repo.access(repo.top / name, strict) for name in ("README", ".git/index")] == [
        "deny",
        "deny",
    ]
    os.chdir(repo.ws)
    assert repo.access(repo.top / ".git/index", strict) == "write"


def test_a_repository_of_dotfiles_does_not_open_the_home_folder(lab):
    lab.git("init", "-q", str(lab.home))
    lab.write(lab.home / "cerco.toml", '[files]\nwrite = ["code"]')
    assert lab.access(lab.home / ".git/index") != "write"
    assert lab.load().sources == ("the command line",)


def test_every_policy_up_to_the_top_applies_with_paths_from_its_own_folder(repo):
    repo.write("cerco.toml", '[files]\ndeny = ["app/src/key", "secrets"]')
    repo.write("app/cerco.toml", '[files]\ndeny = ["src/other"]')
    repo.write("app/src/cerco.toml", "version = 1")
    repo.write("../cerco.toml", '[files]\ndeny = ["project/README"]')
    repo.ws /= "app/src"
    paths = ("key", "other", "../../secrets", "secrets", "../../README")
    assert [repo.access(path) for path in paths] == ["deny", "deny", "deny", "write", "read"]


def test_a_policy_above_the_workspace_needs_the_trust_of_its_own_folder(repo):
    repo.write("cerco.toml", '[files]\nwrite = ["../other"]')
    repo.ws /= "app"
    with pytest.raises(TrustError, match=r"\.\./cerco.toml is not trusted"):
        repo.load()
    repo.ws = repo.top
    repo.trust()
    repo.ws /= "app"
    assert repo.access(repo.sibling / "new") == "write"
    (repo.top / "cerco.toml").unlink()
    with pytest.raises(TrustError, match="is gone"):
        repo.load()


def test_a_nested_repository_keeps_the_outer_ones_denies_but_not_its_grants(repo):
    repo.write("cerco.toml", '[files]\nwrite = ["../other"]\ndeny = ["app/key"]')
    repo.trust()
    repo.git("init", "-q", "app")
    repo.ws /= "app"
    assert repo.access("key") == "deny"
    assert repo.access(repo.sibling / "new") != "write"


def test_work_trees_share_trust_in_the_same_content(repo):
    repo.write("cerco.toml", '[files]\nwrite = ["../other", ".mcp.json"]')
    repo.git("add", "cerco.toml")
    repo.git("commit", "-qm", "policy")
    repo.git("worktree", "add", "-q", "../tree")
    repo.trust()
    repo.ws = repo.top.with_name("tree")
    assert [repo.access(path) for path in (repo.sibling / "new", ".mcp.json")] == ["write"] * 2
    repo.write("cerco.toml", '[files]\nwrite = ["../third"]')
    with pytest.raises(TrustError, match="not trusted"):
        repo.load()
    repo.trust()
    repo.ws = repo.top
    repo.write("cerco.toml", '[files]\nwrite = ["../third"]')
    assert repo.access("../third/new") == "write"


def test_a_forged_worktree_entry_borrows_no_trust(repo):
    policy = '[files]\nwrite = ["../third"]'
    repo.ws = repo.sibling
    repo.git("init", "-q")
    repo.write("cerco.toml", policy)
    repo.trust()
    repo.ws = repo.top
    repo.write("cerco.toml", policy)
    repo.write(".git/worktrees/x/gitdir", f"{repo.sibling}/.git\n")
    with pytest.raises(TrustError, match="not trusted"):
        repo.load()
