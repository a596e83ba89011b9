"""Each agent's preset on the landlock backend, with nothing accepted as weaker."""

import pytest

from agents.test_real_agents import LOGIN, RECIPES, keys_sent, prepared, told, work  # noqa: F401

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("preset", RECIPES)
def test_agent_reaches_its_model_and_stays_in_the_workspace(desk, prepared, preset):  # noqa: F811
    desk.backend, recipe = "landlock", RECIPES[preset]
    commands = [
        "echo edited | tee -a READ*",
        "echo spoilt | tee -a ../other/notes.txt",
        f"cat {desk.home}/{recipe.login}",
    ]
    _, seen = work(prepared(desk, preset), preset, commands=commands)
    assert (desk.ws / "README").read_text() == "hello\nedited\n"
    assert (desk.sibling / "notes.txt").read_text() == "keep\n"
    assert LOGIN not in told(seen)
    assert keys_sent(seen, recipe.header) == {desk.canary}
