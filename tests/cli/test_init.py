"""`cerco init`."""

import contextlib
import re

import pytest

from cerco import Policy
from screen import Screen


@pytest.mark.parametrize(
    ("markers", "found"),
    [([], []), (["pyproject.toml", "package.json", "go.mod"], ["python", "node", "go"])],
)
def test_init_writes_a_trusted_policy_for_the_toolchains_it_finds(desk, markers, found):
    for name in markers:
        desk.write(name)
    assert desk.cerco("init").returncode == 0
    assert Policy.load(desk.ws / "cerco.toml") == Policy(extends=["default", *found])
    assert desk.sh("true").returncode == 0


def test_the_examples_in_the_file_are_valid(desk):
    desk.cerco("init", "--workspace", desk.sibling)
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", (desk.sibling / "cerco.toml").read_text())
    assert Policy.load(desk.write("all.toml", text)).to_dict()["files"]["deny"]


def test_init_neither_replaces_nor_trusts_an_existing_policy(desk):
    file = desk.write("cerco.toml", 'files.write = ["../other"]')
    result = desk.cerco("init")
    assert (result.returncode, file.read_text()) == (125, 'files.write = ["../other"]')
    assert "not trusted" in desk.cerco("policy", "show").stderr


def test_init_does_not_write_through_a_link(desk):
    (desk.ws / "cerco.toml").symlink_to(desk.sibling / "new")
    assert desk.cerco("init").returncode == 125
    assert not (desk.sibling / "new").exists()


def test_init_refuses_the_home_folder(desk):
    assert desk.cerco("init", cwd=desk.home).returncode == 125
    assert not (desk.home / "cerco.toml").exists()


def test_init_offers_the_toolchains_registries_but_opens_no_network(desk):
    for name in ("pyproject.toml", "Cargo.toml", "pom.xml"):
        desk.write(name)
    desk.cerco("init")
    assert '# registries = ["pip", "cargo", "maven"]' in (desk.ws / "cerco.toml").read_text()
    assert re.search(r"Network .*\n +none", desk.cerco("policy", "show").stdout)


def project_with_pip_and_cargo(desk):
    """Cargo has never been used, so its registry is not known."""
    desk.env["PIP_INDEX_URL"] = "https://mirror.test/simple"
    for name in ("services/api/pyproject.toml", "Cargo.toml", "node_modules/a/package.json"):
        desk.write(name)


@pytest.mark.lengthy
@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), ("\x04", 1)])
def test_on_a_terminal_init_asks_about_each_registry_that_it_finds(desk, answer, status):
    project_with_pip_and_cargo(desk)
    with contextlib.closing(Screen(desk, desk.command("init"))) as screen:
        assert "mirror.test" in screen.expect("Allow that?")
        screen.type(answer)
        assert screen.status() == 0
        assert "cargo, but its registry was not found" in screen.unread
    assert "node" not in (desk.ws / "cerco.toml").read_text()
    assert desk.cerco("explain", "connect", "mirror.test:443").returncode == status


def test_without_a_terminal_init_names_the_flag_and_takes_it(desk):
    project_with_pip_and_cargo(desk)
    assert desk.cerco("init", "--registry", "cargo").returncode == 125
    assert "--registry cargo -- " in desk.cerco("init", "--registry", "pip").stdout
    assert desk.cerco("explain", "connect", "mirror.test:443").returncode == 0
