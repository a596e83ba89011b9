"""Which folders may be a workspace, and what git adds to one."""

import pytest

from cerco import CercoError, Policy, PolicyError, UsageError


@pytest.fixture
def repo(lab):
    lab.make_repository()
    return lab


@pytest.mark.parametrize(
    "folder",
    ["/", ".", "..", "link", "missing", "code/project/README", "/proc", "/dev", ".ssh", ".aws/sub"],
)
def test_refused_workspaces(lab, folder):
    (lab.home / "link").symlink_to(lab.home)
    lab.write(lab.home / ".ssh/key")
    lab.write(lab.home / ".aws/sub/key")
    lab.ws = lab.home / folder
    with pytest.raises((UsageError, PolicyError), match="workspace"):
        lab.load()


def test_cercos_state_cannot_be_a_workspace(lab):
    lab.ws = lab.write(lab.state / "trust/x").parent
    with pytest.raises(CercoError, match="state"):
        lab.load()


def test_a_workspace_in_a_credential_store_needs_a_grant_of_the_store(lab):
    lab.ws = lab.write(lab.home / ".aws/tools/README").parent
    with pytest.raises(PolicyError, match="holds credentials"):
        lab.load(Policy(files={"deny": ["~/.aws"]}))
    assert lab.access("README", write=["~/.aws"]) == "write"


def test_a_linked_worktree_can_write_its_git_data_but_not_what_git_runs(repo):
    main = repo.ws
    repo.git("worktree", "add", "-q", "../tree")
    repo.ws = main.with_name("tree")
    expected = {
        main / ".git/objects/ab": "write",
        main / ".git/worktrees/tree/index": "write",
        main / ".git/hooks/pre-commit": "read",
        main / ".git/config": "read",
        main / ".git/worktrees/tree/commondir": "read",
        main / ".git/worktrees/tree/config.worktree": "read",
        main / "README": "deny",
        ".git": "read",
    }
    assert {path: repo.access(path) for path in expected} == expected


@pytest.mark.parametrize("forgery", ["repository", "worktree", "link", "own back-pointer"])
def test_a_forged_pointer_grants_nothing(repo, forgery):
    data = repo.ws / ".git"
    repo.git("worktree", "add", "-q", "../tree")
    repo.ws = repo.sibling
    if forgery == "link":
        (repo.ws / ".git").symlink_to("../tree/.git")
    elif forgery == "own back-pointer":
        repo.write(".git", "gitdir: worktrees/x\n")
        repo.write("worktrees/x/gitdir", f"{repo.ws}/.git\n")
        repo.write("worktrees/x/commondir", f"{data}\n")
    else:
        repo.write(".git", f"gitdir: {data}{'/worktrees/tree' * (forgery == 'worktree')}\n")
    assert repo.access(data / "objects/ab") == "deny"


@pytest.mark.parametrize("content", [b"", b"gitdir: ", b"gitdir: \0", b"\xff" * 20_000], ids=len)
def test_a_broken_pointer_does_not_stop_a_run(lab, content):
    lab.write(".git", content)
    assert lab.access(".git") == "read"


@pytest.mark.parametrize(
    ("config", "protected"),
    [
        ("[core]\nhooksPath = tools/hooks", "tools/hooks/pre-commit"),
        ("[core]\rhooksPath = tools/hooks", "tools/hooks/pre-commit"),
        ("[core]\nhooksPath = .", "pre-commit"),
        ("[core]\nfsmonitor = tools/watch", "tools/watch"),
        ("[include]\npath = ../shared.cfg", "shared.cfg"),
        ("[include]\npath = ../shared.cfg", "included-hooks/pre-push"),
        ('[includeIf "onbranch:x"]\npath = ../absent.cfg', "absent.cfg"),
    ],
)
def test_what_the_config_points_at_is_read_only(lab, config, protected):
    lab.write("shared.cfg", "[core]\nhooksPath = included-hooks\n[include]\npath = shared.cfg")
    lab.write(".git/config", "")
    assert lab.access(protected) == "write"
    lab.write(".git/config", config.encode())
    assert (lab.access(protected), lab.access("README")) == ("read", "write")


def test_hooks_named_by_the_users_git_config_are_read_only(lab):
    lab.write(lab.home / ".gitconfig", "[core]\nhooksPath = .githooks")
    assert lab.access(".githooks/pre-commit") == "read"


@pytest.mark.parametrize("source", ["user", "repository", "submodule"])
def test_each_checkout_is_judged_by_the_settings_that_git_applies_to_it(lab, source):
    module = ".git/modules/lib"
    for tree, data in (("side", ".git/worktrees/side"), ("lib-side", f"{module}/worktrees/side")):
        lab.write(f"{data}/HEAD")
        lab.write(f"{data}/gitdir", f"{lab.ws}/{tree}/.git")
        lab.write(f"{tree}/.git", f"gitdir: {lab.ws}/{data}")
    lab.write(f"{module}/HEAD")
    lab.write(f"{module}/config", "[core]\nworktree = ../../../lib\n")
    lab.write("lib/.git", f"gitdir: ../{module}")
    config, protected = {
        "user": (lab.home / ".gitconfig", ["side", "lib", "lib-side"]),
        "repository": (lab.ws / ".git/config", ["side"]),
        "submodule": (lab.ws / module / "config", ["lib", "lib-side"]),
    }[source]
    with config.open("a") as file:
        file.write("[core]\nhooksPath = hooks\nfsmonitor = tools/watch\n")
    for name in ("hooks/pre-commit", "tools/watch"):
        trees = ("side", "lib", "lib-side")
        assert [tree for tree in trees if lab.access(f"{tree}/{name}") == "read"] == protected


def test_the_target_of_a_linked_hook_is_read_only(repo):
    (repo.ws / ".git/hooks").mkdir(exist_ok=True)
    (repo.ws / ".git/hooks/pre-commit").symlink_to("../../lint.sh")
    assert repo.access("lint.sh") == "read"


def test_a_submodules_pointer_hooks_and_config_are_read_only(lab):
    data = ".git/modules/libs/one"
    lab.write(f"{data}/HEAD")
    lab.write(f"{data}/config", "[core]\nworktree = ../../../../libs/one")
    lab.write("libs/one/.git", f"gitdir: ../../{data}")
    paths = (f"{data}/config", f"{data}/hooks/x", "libs/one/.git", f"{data}/index")
    assert [lab.access(path) for path in paths] == ["read", "read", "read", "write"]
    outer, lab.ws = lab.ws, lab.ws / "libs/one"
    assert [lab.access(outer / path) for path in paths] == ["read", "read", "read", "write"]
    assert lab.access(outer / ".git/index") == "deny"
