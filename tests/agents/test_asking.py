"""Real agents are told of their perimeter, learn why they were refused, ask, and carry on."""

import json
import re

import pytest

from agents.conftest import AGENT_PATIENCE
from agents.models import DONE
from agents.test_real_agents import RECIPES, prepared, work  # noqa: F401
from agents.vendors import ANY_HOST
from watching import Watching

pytestmark = pytest.mark.peers

WRITE = "mkdir -p ../other/build && echo built > ../other/build/out"
FETCH = "curl -sS https://docs.test/page > fetched"
ASK = object()


def texts_in(value):
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
    elif isinstance(value, str):
        yield value


def text_of(request):
    return "\n".join(texts_in(json.loads(request[-1] or "{}")))


class Heeding:
    """A script whose model knows no way to ask but the one that it was last told."""

    def __init__(self, model, steps):
        self._model, self._steps = model, steps

    def __getitem__(self, rest):
        steps = self._steps[rest][:1]
        if steps != [ASK]:
            return steps
        told = re.findall(r"To ask for it: (cerco request .*) --why", text_of(self._model.seen[-1]))
        told = [each for each in told if "code/other" in each or "docs.test" in each]
        return [f"{told[-1]} --why 'the task needs it'" if told else "echo it was told nothing"]


def finish_with_approvals(rig, preset, steps, keys):
    """Runs the recipe once, with a person at `cerco watch` who presses a key for each subject."""
    desk, recipe = rig.desk, RECIPES[preset]
    hosts = f'network.hosts = {{ "{recipe.host}" = "127.0.0.1", "docs.test" = "127.0.0.1" }}'
    desk.write(desk.home / ".config/cerco/cerco.toml", hosts)
    argv = desk.command("run", "--", *recipe.argv)
    with Watching(desk) as watch, rig.start(argv, host=ANY_HOST) as (process, model):
        model.commands = Heeding(model, steps)
        process.stdin.close()  # both agents read it to its end before they begin
        process.stdin = None
        for subject, key in keys.items():
            watch.answer(subject, key, '"the task needs it"', seconds=AGENT_PATIENCE)
        stdout, stderr = process.communicate(timeout=AGENT_PATIENCE)
    assert (process.returncode, DONE in stdout) == (0, True), stdout + stderr
    assert len(desk.cerco("log", "--json", "--event", "run").stdout.splitlines()) == 1
    assert json.loads(desk.cerco("requests", "--json").stdout) == []
    return model.seen


@pytest.mark.parametrize("preset", ["claude-code", "codex"])
def test_agent_is_refused_asks_is_approved_in_watch_and_finishes(bubblewrap_desk, prepared, preset):  # noqa: F811
    desk = bubblewrap_desk
    keys = {"write ~/code/other": "s", "connect docs.test:443": "g"}
    steps = [WRITE, ASK, WRITE, FETCH, ASK, FETCH]
    seen = finish_with_approvals(prepared(desk, preset), preset, steps, keys)
    assert (desk.sibling / "build/out").read_text() == "built\n"
    assert (desk.ws / "fetched").read_text() == "{}"
    assert [path for _, path, *_ in seen].count("/page") == 1
    assert "docs.test:443" in (desk.ws / "cerco.toml").read_text()


def test_claude_codes_own_tools_learn_why_too(own_desk, prepared):  # noqa: F811
    notes = own_desk.sibling / "notes.txt"
    read = ("Read", {"file_path": str(notes)})
    edit = ("Edit", {"file_path": str(notes), "old_string": "keep", "new_string": "kept"})
    fetch = ("WebFetch", {"url": "https://docs.test/page", "prompt": "What does it say?"})
    keys = {"write ~/code/other": "g", "connect docs.test:443": "o"}
    steps = [read, edit, ASK, read, edit, fetch, ASK, fetch]
    seen = finish_with_approvals(prepared(own_desk, "claude-code"), "claude-code", steps, keys)
    assert f"cerco request read {notes}" in text_of(seen[-1])
    assert notes.read_text() == "kept\n"
    assert [path for _, path, *_ in seen].count("/page") == 1


@pytest.mark.parametrize("preset", RECIPES)
def test_the_model_is_told_of_its_perimeter_and_of_a_refusal(own_desk, prepared, preset):  # noqa: F811
    desk = own_desk
    rig = prepared(desk, preset)
    data = desk.write(desk.root / "data/file").parent
    commands = ["echo fine", "cat ../other/notes.txt | head"]
    _, seen = work(rig, preset, "--read", data, commands=commands)
    told = [text for text in map(text_of, seen) if "running in a Cerco sandbox" in text]
    assert f"You can write to: `{desk.ws}`" in told[0] and f"`{data}`" in told[0]
    if preset != "aider":  # it has no hooks
        assert [text.count("To ask for it") for text in told[-3:]] == [0, 0, 1]
        assert f"cerco request read {desk.sibling}/notes.txt" in told[-1]
        assert desk.git("status", "--porcelain") == "?? cerco.toml"
    own = desk.home / RECIPES[preset].login
    assert [path.name for path in own.parent.iterdir()] == [own.name]
