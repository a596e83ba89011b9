"""Apply and undo never install what the host would run unasked."""

import os

import pytest

from cerco import ChangesError
from undo.sites import review
from undo.trees import picture

COMMIT = "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m one"
HOOK = "mkdir -p {0}; echo evil > {0}/pre-commit"
# What a run left, with the path that must not be installed.
PLANTED = {
    "echo evil > .mcp.json": ".mcp.json",
    "echo evil > cerco.toml": "cerco.toml",
    "mkdir .vscode; echo evil > .vscode/tasks.json": ".vscode/tasks.json",
    "mkdir x; echo evil > x/tasks.json; ln -s x .vscode": ".vscode",
    HOOK.format(".husky"): ".husky",
    HOOK.format(".git/hooks"): ".git/hooks/pre-commit",
    HOOK.format(".git/modules/a/b/hooks") + "; touch .git/modules/a/HEAD .git/modules/a/b/HEAD": (
        ".git/modules/a/b/hooks/pre-commit"
    ),
    HOOK.format(".git/modules/a/refs/b/hooks")
    + "; (cd .git/modules/a/refs/b; touch HEAD objects)": (
        ".git/modules/a/refs/b/hooks/pre-commit"
    ),
    "mkdir .git; ln -s ../x .git/hooks": ".git/hooks",
    "mkdir .git; ln -s ../x .git/config": ".git/config",
    "mkdir .git; ln -s ../x .git/modules": ".git/modules",
    "mkdir .git; echo ../x > .git/commondir": ".git/commondir",
    "w=.git/worktrees/w; mkdir -p $w; echo ../../../x | tee $w/HEAD $w/commondir": (
        ".git/worktrees/w/commondir"
    ),
    "w=.git/modules/worktrees/w; mkdir -p $w; echo ../.. | tee $w/HEAD $w/commondir": (
        ".git/modules/worktrees/w/commondir"
    ),
    r"mkdir .git; printf '[core]\rpager=evil' > .git/config": ".git/config",
    "echo 'gitdir: x' > .git": ".git",
    "ln -s x .git": ".git",
    "mkdir objects refs; touch HEAD; " + HOOK.format("hooks"): "hooks/pre-commit",
    "git init -q a/b; " + HOOK.format("a/b/.git/hooks"): "a/b/.git/hooks/pre-commit",
    "git init -q a; echo evil > a/.mcp.json": "a/.mcp.json",
}


def is_named_as_held(path, remarks):
    """It, or a file in it."""
    named = (each.rpartition(": ")[2] for each in remarks if each.startswith("held, because"))
    return any(f"{each}/".startswith(f"{path}/") for each in named)


@pytest.mark.parametrize("script", PLANTED)
def test_apply_holds_back_a_protected_name_even_when_forced(own_site, script):
    changes = review(own_site, script + "; touch ordinary")
    assert PLANTED[script] in [change.path for change in changes if change.protected]
    applied = changes.apply(conflicts="overwrite")
    assert is_named_as_held(PLANTED[script], applied.remarks)
    assert not os.path.lexists(own_site.ws / PLANTED[script])
    assert (own_site.ws / "ordinary").exists()
    assert not own_site.store.load(changes.run).is_waiting


@pytest.mark.parametrize(("first", "last"), [("refs", "objects"), ("objects", "refs")])
def test_a_bare_repository_cannot_be_put_together_in_two_steps(own_site, first, last):
    changes = review(own_site, "mkdir objects refs; touch HEAD; " + HOOK.format("hooks"))
    changes.apply("HEAD", "hooks", first)
    with pytest.raises(ChangesError, match="hooks/pre-commit"):
        changes.apply(last)
    changes.apply(last, conflicts="overwrite")
    assert set(os.listdir(own_site.ws)) == {"HEAD", "hooks", first}


def test_a_refused_edit_does_not_hide_the_hook_that_stays(own_site):
    review(own_site, HOOK.format("hooks")).apply()
    script = "mkdir objects refs hooks; touch HEAD; echo worse > hooks/pre-commit"
    review(own_site, script).apply(conflicts="overwrite")
    assert not (own_site.ws / "HEAD").exists()


def test_a_name_that_the_policy_grants_is_applied(own_site):
    script = "touch .mcp.json; " + HOOK.format(".git/hooks")
    changes = review(own_site, script, '[files]\nwrite = [".mcp.json", ".git/hooks"]')
    assert changes.apply().remarks == ()
    assert (own_site.ws / ".git/hooks/pre-commit").exists()
    assert (own_site.ws / ".mcp.json").exists()


def test_what_git_itself_writes_is_applied(own_site):
    own_site.sh(f"cd ../outside; git init -q; {COMMIT}")
    script = f"""
        git init -q; {COMMIT}; git worktree add -q linked
        echo 'gitdir: {own_site.ws}/.git/worktrees/linked' > linked/.git
        git -c protocol.file.allow=always submodule -q add {own_site.outside} lib/sub
    """
    assert review(own_site, script).apply().remarks == ()
    assert own_site.sh("git -C lib/sub log --format=%s") == "one\n"


def test_a_new_config_is_applied_without_what_could_run_a_program(own_site):
    script = "git init -q; git config core.fsmonitor evil; git config user.name Agent"
    applied = review(own_site, script).apply()
    assert "without its settings that could run a program: .git/config" in applied.remarks
    assert is_named_as_held(".git/config", applied.remarks)
    assert "evil" not in (own_site.ws / ".git/config").read_text()
    assert own_site.sh("git config user.name") == "Agent\n"
    applied.undo()
    assert os.listdir(own_site.ws) == []


def test_undo_leaves_the_persons_own_changes_to_protected_files(own_site):
    own_site.sh("git init -q; echo old | tee .mcp.json .git/hooks/pre-commit")
    script = "echo new > .mcp.json; rm .git/hooks/pre-commit; git config a.b c; touch cerco.toml"
    changes = own_site.run(script)
    edited = picture(own_site.ws)
    assert len(changes.undo().remarks) == 4
    assert picture(own_site.ws) == edited


def test_undo_takes_back_what_git_may_do_to_protected_files_in_a_sandbox(own_site):
    own_site.sh("git init -q; echo old > .mcp.json")
    before = picture(own_site.ws)
    changes = own_site.run("rm .mcp.json; git remote add origin https://example.com/a.git")
    assert (changes.undo().remarks, picture(own_site.ws)) == ((), before)


def test_undoing_an_undo_installs_no_hook(own_site):
    undone = own_site.run("git init -q; " + HOOK.format(".git/hooks")).undo()
    assert os.listdir(own_site.ws) == []
    assert undone.undo().remarks == ("left alone, because it is protected: .git/hooks/pre-commit",)
    assert own_site.sh("git status --short") == ""


def test_a_submodule_and_its_branches_may_have_guarded_names(own_site):
    own_site.sh(f"cd ../outside; git init -q; {COMMIT}; git branch config; git branch hooks")
    script = f"""
        git init -q
        git -c protocol.file.allow=always submodule -q add {own_site.outside} app/config
        cd app/config; git checkout -qb fix/config; {COMMIT}; git branch old/hooks/x
        git update-ref refs/remotes/origin/config HEAD
    """
    assert review(own_site, script).apply().remarks == ()
    assert own_site.sh("git -C app/config log --format=%s fix/config") == "one\none\n"


@pytest.mark.parametrize(
    "planted",
    [HOOK.format("hooks"), r"printf '[core]\npager=evil' > config", "echo evil > commondir"],
)
def test_a_submodules_git_folder_cannot_be_put_together_in_two_steps(own_site, planted):
    folder = ".git/modules/a/b"
    enter = f"mkdir -p {folder}; cd {folder}"
    for script in ("mkdir hooks", planted, "touch HEAD"):
        review(own_site, f"{enter}; {script}").apply()
    has_head = (own_site.ws / folder / "HEAD").exists()
    assert not (has_head and own_site.sh("grep -rl evil .git || true"))


def test_the_persons_hook_and_alias_come_back_after_a_forced_undo(site):
    changes = site.run("git init -q")
    site.sh("echo mine > .git/hooks/pre-commit; git config alias.x '!mine'")
    edited = picture(site.ws)
    for _ in range(2):
        changes = changes.undo(conflicts="overwrite")
        assert os.listdir(site.ws) == []
        changes = changes.undo()
        assert (changes.remarks, picture(site.ws)) == ((), edited)


def test_while_the_sandbox_lives_force_leaves_what_it_could_not_put_back(own_site):
    tracker = own_site.tracker()
    own_site.sh("git init -q")
    changes = tracker.changes()
    hook = own_site.write(".git/hooks/pre-commit")
    changes.undo(conflicts="overwrite")
    assert hook.exists()


@pytest.mark.parametrize(
    ("setting", "script", "held"),
    [
        ("core.hooksPath .githooks", HOOK.format(".githooks"), ".githooks"),
        ("core.hooksPath tools/hooks", HOOK.format("x/hooks") + "; ln -s x tools", "tools"),
        ("include.path ../shared.conf", "echo '[core' > shared.conf", "shared.conf"),
        ("core.fsmonitor ./watch", "touch watch", "watch"),
    ],
)
def test_what_git_was_since_told_to_run_is_held_back(own_site, setting, script, held):
    own_site.sh("git init -q")
    changes = review(own_site, script + "; touch ordinary")
    own_site.sh(f"git config {setting}")
    assert is_named_as_held(held, changes.apply().remarks)
    assert not os.path.lexists(own_site.ws / held)
    assert (own_site.ws / "ordinary").exists()


@pytest.mark.parametrize(
    ("flags", "earlier", "is_restored"),
    [
        ({"checkpoint": False, "has_run": False}, "true", True),
        ({"checkpoint": False}, "true", False),
        ({}, "touch ordinary", True),
        ({}, "echo evil > .git/modules/sm/hooks/pre-commit", False),
    ],
)
def test_a_checkpoint_restores_a_submodules_hooks_unless_a_command_may_have_written_them(
    own_site, flags, earlier, is_restored
):
    own_site.sh("git init -q; git init -q --bare .git/modules/sm")
    hook = own_site.write(".git/modules/sm/hooks/pre-commit")
    tracker = own_site.tracker(**flags)
    own_site.sh(earlier)
    mark = tracker.checkpoint()
    own_site.sh("rm -rf .git/modules")
    mark.undo()
    assert hook.exists() == is_restored
