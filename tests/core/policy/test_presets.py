"""What presets show, and which variables get in."""

import pytest

from cerco import Policy
from cerco.core.policy.presets import TOOLCHAINS


def test_default_is_implied_and_brings_every_toolchain(lab):
    assert lab.load().presets == lab.load(extends=["go"]).presets == ("default", *TOOLCHAINS)


def test_strict_in_any_source_beats_default(lab):
    lab.user_config('extends = ["strict"]')
    assert lab.load(Policy(extends=["default"])).presets == ("strict",)


@pytest.mark.parametrize(
    ("path", "access"),
    [
        ("README", "write"),
        ("/usr/bin/env", "read"),
        ("/etc/shadow", "deny"),
        ("../other/notes.txt", "deny"),
        ("/var/log", "deny"),
    ],
)
def test_strict_reads_only_system_folders_and_the_workspace(lab, path, access):
    assert lab.access(path, extends=["strict"]) == access


@pytest.mark.parametrize(
    ("preset", "file"),
    [
        ("python", ".pyenv/shims/python"),
        ("python", ".cache/pypoetry/virtualenvs/x"),
        ("node", ".nvm/nvm.sh"),
        ("rust", ".cargo/bin/cargo"),
        ("go", "go/pkg/mod/x"),
        ("java", ".m2/repository/x"),
    ],
)
def test_a_toolchain_is_readable_under_strict_only_when_named(lab, preset, file):
    path = lab.write(lab.home / file)

    def is_readable(**flags):
        return lab.decide(lab.load(**flags), "read", path).allowed

    assert not is_readable(extends=["strict"])
    assert lab.access(path, extends=["strict", preset]) == "read"
    assert not is_readable(extends=["strict", preset], deny=["~"])


def test_a_toolchain_does_not_bring_its_tokens(lab):
    path = lab.write(lab.home / ".cargo/credentials.toml")
    assert lab.access(path, extends=["strict", "rust"]) == "deny"


def test_a_toolchain_variable_cannot_open_the_home_folder(lab):
    lab.env["VIRTUAL_ENV"] = str(lab.home)
    assert lab.access(lab.sibling, extends=["strict", "python"]) == "deny"


def test_a_toolchain_behind_a_link_in_the_workspace_is_not_shown(lab):
    (lab.ws / ".venv").symlink_to(lab.sibling)
    lab.env["VIRTUAL_ENV"] = str(lab.ws / ".venv")
    assert lab.access(lab.sibling, extends=["strict", "python"]) == "deny"


def test_git_config_is_left_to_the_judge_with_or_without_its_preset(lab):
    lab.write(".git/HEAD", "ref: refs/heads/main\n")
    for extends in ([], ["git-config"]):
        assert f"{lab.ws}/.git/config" in lab.load(extends=extends).judged
        assert lab.access(".git/config", extends=extends) == "read"


def test_stores_are_hidden_in_the_usual_place_and_where_xdg_moves_them(lab):
    lab.env["XDG_CONFIG_HOME"] = str(lab.sibling)
    assert lab.access("../other/gh/hosts.yml") == lab.access("~/.config/gh/hosts.yml") == "deny"


def test_only_listed_variables_get_in(lab):
    lab.env |= dict.fromkeys(["API_TOKEN", "SSH_AUTH_SOCK", "DISPLAY", "CI", "LC_TIME"], "x")
    assert set(lab.load().env) == {"HOME", "PATH", "LANG", "LC_TIME"}
    assert set(lab.load(env_pass=["CI", "UNSET"]).env) == {"HOME", "PATH", "LANG", "LC_TIME", "CI"}


def test_a_wildcard_passes_a_prefix(lab):
    lab.env |= {"APP_A": "1", "MY_APP_B": "2"}
    assert {"APP_A", "MY_APP_B"} & set(lab.load(env_pass=["APP_*"]).env) == {"APP_A"}


def test_a_wildcard_does_not_bring_folders_that_cannot_be_written(lab):
    lab.env |= {"TMPDIR": "/host", "GOCACHE": "/host"}
    assert "/host" not in lab.load(env_pass=["*"]).env.values()


def test_set_beats_pass(lab):
    lab.env["CI"] = "host"
    assert lab.load(env_pass=["CI"], env_set={"CI": "set"}).env["CI"] == "set"


def test_strict_passes_a_toolchains_variables_only_when_named(lab):
    lab.env["RUSTFLAGS"] = "-g"
    assert "RUSTFLAGS" not in lab.load(extends=["strict"]).env
    assert "RUSTFLAGS" in lab.load(extends=["strict", "rust"]).env
