"""The sweep for new protected names. It uses nothing of Windows, so real git can be tried here."""

import os

import pytest

from cerco.backends.windows.new_protected_files import NewProtectedFiles
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter


@pytest.fixture
def watch(desk):
    def begin():
        newcomers = NewProtectedFiles(
            load_perimeter(str(desk.ws), None, None, Host.current(desk.env), Disk()), "run"
        )
        return lambda: sorted(
            os.path.relpath(d.target, desk.ws) for d in newcomers.sweep() if d.blocked
        )

    return begin


def test_new_repository_is_kept_without_what_would_run(desk, watch):
    sweep = watch()
    desk.make_repository()
    desk.git("worktree", "add", "-q", "second")
    assert sweep() == []
    desk.write(".git/hooks/pre-commit")
    desk.write(".git/commondir", "../..")
    desk.write(".git/config", "[core]\nfsmonitor = run-me\n")
    assert sweep() == [".git/commondir", ".git/config", ".git/hooks/pre-commit"]
    assert sweep() == []
    assert len(os.listdir(desk.state / "quarantine/run")) == 3


def test_existing_repository_is_left_to_its_acls(desk, watch):
    desk.make_repository()
    desk.git("config", "core.editor", "vim")
    desk.write(".git/hooks/pre-commit")
    sweep = watch()
    desk.write(".git/config.worktree", "[core]\npager = run-me\n")
    assert sweep() == [".git/config.worktree"]


def test_a_link_is_removed_and_not_followed(desk, watch):
    sweep, outside = watch(), desk.write(desk.sibling / "tasks.json")
    (desk.ws / ".vscode").symlink_to(desk.sibling)
    desk.write(".git", "gitdir: elsewhere")
    assert sweep() == [".git", ".vscode"]
    assert outside.exists()
