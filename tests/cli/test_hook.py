"""`cerco hook`, given what each agent gives its hooks."""

import json

import pytest

FAILURE = "cat: ../other/notes.txt: No such file or directory"


def hook(desk, *events):
    """What it adds for each event, within one sandbox."""
    desk.write("events", "".join(json.dumps(event) + "\n" for event in events))
    script = """while read -r event; do printf %s "$event" | cerco hook | grep . || echo; done"""
    lines = desk.sh(f"{script} < events").stdout.splitlines()
    return [line and json.loads(line)["hookSpecificOutput"] for line in lines]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("PostToolUseFailure", {"error": FAILURE + "\n" * 50}),
        ("PostToolUse", {"tool_response": {"stdout": "", "stderr": FAILURE}}),
        ("PostToolUse", {"tool_response": FAILURE}),
        ("AfterTool", {"tool_response": {"llmContent": f"Output: {FAILURE}\nExit Code: 1"}}),
    ],
)
def test_a_refusal_is_added_once(desk, name, fields):
    event = {"hook_event_name": name, "cwd": str(desk.ws), **fields}
    first, second = hook(desk, event, event)
    assert (first["hookEventName"], second) == (name, "")
    assert f"cerco request read {desk.sibling}/notes.txt" in first["additionalContext"]


def test_ordinary_output_adds_nothing(desk):
    responses = [
        "fine",
        FAILURE + "\nmore" * 50,
        None,
        7,
        {"stdout": ["x"]},
        "cat: gone: not found",
    ]
    events = [{"hook_event_name": "PostToolUse", "tool_response": each} for each in responses]
    assert hook(desk, *events) == [""] * len(events)


@pytest.mark.parametrize("given", ["", "[]", "{}", "[" * 100_000], ids=len)
def test_what_is_no_event_gets_a_clear_error(desk, given):
    result = desk.cerco("hook", input=given)
    assert (result.returncode, "run `cerco why`" in result.stderr) == (125, True)
