"""A sandbox says when it has changed where a push goes."""

import pytest

import cerco

OTHER = "https://other.test/a.git"


@pytest.mark.parametrize(
    ("script", "is_told"),
    [
        (f"git remote set-url origin {OTHER}", True),
        (f"git remote set-url --push origin {OTHER}", True),
        (f"git remote add fork {OTHER}; git config remote.pushDefault fork", True),
        (f"git config branch.main.pushRemote {OTHER}", True),
        (f"git remote set-url origin {OTHER}; git remote add fork {OTHER}", True),
        ("git remote set-url origin $(git remote get-url spare)", True),
        (f"git remote add fork {OTHER}", False),
        ("git remote rename origin mine; git config branch.main.remote mine", False),
    ],
)
def test_a_new_destination_is_named(desk, script, is_told):
    desk.make_repository()
    desk.git("remote", "add", "origin", "https://example.com/a.git")
    if "spare" in script:
        desk.git("remote", "add", "spare", OTHER)
    result = desk.sh(script)
    assert (result.returncode, f"pointed git at {OTHER}" in result.stderr) == (0, is_told)
    assert result.stderr.count("\n") == is_told


def test_a_program_is_told_too(here, capfd):
    here.make_repository()
    here.git("remote", "add", "origin", "https://example.com/a.git")
    with cerco.Sandbox(workspace=here.ws) as box:
        box.run(["git", "remote", "set-url", "origin", OTHER], check=True)
    assert capfd.readouterr().err.count(f"pointed git at {OTHER}") == 1
