"""Where Cerco keeps its own files."""

import pytest

from cerco import SandboxError
from cerco.core.host.folders import INSIDE_VARIABLE, Host, make_own_folder


@pytest.mark.parametrize(
    ("value", "folder"),
    [("/state/", "/state"), ("relative", "/h/.local/state"), ("", "/h/.local/state")],
)
def test_only_an_absolute_xdg_folder_moves_the_state(value, folder):
    assert Host.current({"HOME": "/h/", "XDG_STATE_HOME": value}).state_folder == f"{folder}/cerco"


@pytest.mark.parametrize("environ", [{}, {"HOME": "."}, {INSIDE_VARIABLE: "1", "TMPDIR": "."}])
def test_the_state_never_depends_on_the_current_folder(environ):
    assert Host.current(environ).state_folder.startswith("/")


def test_each_workspace_has_its_own_cache():
    host = Host.current({"HOME": "/h"})
    assert host.private_cache("/a/w") != host.private_cache("/b/w")


def test_a_folder_that_cannot_be_made_names_the_variable_that_moves_it(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SandboxError, match="Set XDG_STATE_HOME"):
        make_own_folder(f"{tmp_path}/file/state", "XDG_STATE_HOME")
