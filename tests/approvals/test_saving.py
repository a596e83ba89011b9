"""Approving for good while the sandbox that asked is running."""

import json

import pytest

from desk import PATIENCE, wait_until


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("has_policy", "asked"),
    [(True, "write ../other"), (True, "connect svc.test"), (False, "connect svc.test")],
)
def test_saving_leaves_the_sandbox_running_and_its_policy_protected(desk, need, has_policy, asked):
    need("bwrap")
    desk.backend = "bubblewrap"
    if has_policy:
        desk.write("cerco.toml", "version = 1\n")
        assert desk.cerco("trust").returncode == 0
    script = f"cerco request {asked} --why needed; read line; echo spoilt >> cerco.toml; echo alive"
    asking = desk.background(script, "--ask")
    assert wait_until(lambda: json.loads(desk.cerco("requests", "--json").stdout))
    (request,) = json.loads(desk.cerco("requests", "--json").stdout)
    assert "It applies now" in desk.cerco("approve", request["id"], "--save").stdout
    saved = (desk.ws / "cerco.toml").read_text()
    stdout, stderr = asking.communicate("\n", 20)
    assert (asking.returncode, stdout.split()[-1]) == (0, "alive"), stderr
    assert (desk.ws / "cerco.toml").read_text() == saved
    assert desk.cerco("explain", *asked.split()).returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("has_policy", [True, False])
def test_each_of_several_saves_applies_at_once_and_the_next_run_has_them_all(
    desk, need, has_policy
):
    need("bwrap")
    desk.backend = "bubblewrap"
    if has_policy:
        desk.write("cerco.toml", "version = 1\n")
        assert desk.cerco("trust").returncode == 0
    folders = [desk.write(desk.home / "code" / name / "file").parent for name in "abc"]
    script = "for n in a b c; do cerco request write ../$n --why needed; touch ../$n/$0; done"
    asking = desk.background(script.replace("$0", "first"))
    for _ in folders:
        assert wait_until(lambda: json.loads(desk.cerco("requests", "--json").stdout))
        (request,) = json.loads(desk.cerco("requests", "--json").stdout)
        assert "It applies now" in desk.cerco("approve", request["id"], "--save").stdout
    assert "held" not in asking.communicate("", PATIENCE)[1]
    assert "checkout" not in desk.sh(script.replace("$0", "second")).stderr
    assert all((each / name).exists() for each in folders for name in ("first", "second"))
