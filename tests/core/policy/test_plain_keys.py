"""A key that is only declared reaches every part of Cerco, and no backend ignores it."""

import json
import os
import shutil

import pytest

from cerco.backends import registry

DECLARATION = '    example: Annotated[str | None, Key("An example.")]\n'
POLICY = '[process]\nexample = "seven"\n'


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


@pytest.fixture
def extended(desk):
    """A desk whose Cerco is a copy, in which `process.example` is declared."""
    original = os.path.dirname(desk.account.launcher)
    shutil.copytree(f"{original}/cerco", copy := desk.root / "copy/cerco")
    edit(copy / "core/policy/keys.py", "    deny_exec: ", f"{DECLARATION}    deny_exec: ")
    with open(desk.account.launcher) as launcher:
        text = launcher.read().replace(original, str(copy.parent))
    desk.account = desk.account._replace(launcher=str(desk.write(copy.parent / "launch.py", text)))
    desk.write(desk.home / "p.toml", POLICY)
    return desk


def shown(desk, *flags):
    result = desk.cerco("policy", "show", "--json", "--policy", desk.home / "p.toml", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.lengthy
def test_it_needs_trust_and_is_shown_wherever_a_policy_is(extended):
    d = extended
    d.write("cerco.toml", POLICY)
    assert 'process.example "seven"' in d.cerco("run", "--", "true").stderr
    assert "process.example seven" in " ".join(d.cerco("trust", "--yes").stdout.split())
    assert "process.example seven" in " ".join(d.cerco("policy", "show").stdout.split())
    assert shown(d)["process.example"] == "seven"
    assert "process.example" in d.cerco("policy", "export", "--to", "mxc").stderr


@pytest.mark.lengthy
def test_a_run_is_refused_until_the_backend_says_that_it_enforces_the_key(extended):
    d, flags = extended, ("--policy", extended.home / "p.toml")
    levels = {
        shown(d, "--backend", name)["coverage"]["process.example"]["level"]
        for name in registry.ALL_NAMES
    }
    assert levels == {"none"}
    assert "--accept-weaker process.example" in d.cerco("run", *flags, "--", "true").stderr
    assert d.sh("true", *flags, "--accept-weaker", "process.example").returncode == 0
    claim = '    gaps = {\n        "process.example": ENFORCED,\n'
    edit(d.root / "copy/cerco/core/linux/gaps.py", "    gaps = {\n", claim)
    assert d.sh("true", *flags).returncode == 0
    assert shown(d, "--backend", "microvm")["coverage"]["process.example"]["level"] == "none"
    assert "process.example" not in d.cerco("policy", "show", "--backend", "landlock").stdout
