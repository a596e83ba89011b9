"""`cerco hook`, given what each agent gives its hooks."""

import json
import re

import pytest

FAILURE = "cat: ../other/notes.txt: No such file or directory"


def hook(desk, *events):
    """What it adds for each event, within one sandbox."""
    desk.write("events", "".join(json.dumps(event) + "\n" for event in events))
    script = """while read -r event; do printf %s "$event" | cerco hook | grep . || echo; done"""
    lines = desk.sh(f"{script} < events").stdout.splitlines()
    return [line and json.loads(line)["hookSpecificOutput"] for line in lines]


@pytest.mark.lengthy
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


def test_a_file_tool_that_names_no_path_is_explained_by_its_input(desk):
    error = f"File does not exist. Note: your current working directory is {desk.ws}."

    def call(tool, path):
        return {"tool_name": tool, "tool_input": {"file_path": str(path)}}

    failure = {"hook_event_name": "PostToolUseFailure", "error": error}
    rejected = {"tool_response": f"<tool_use_error>{error}</tool_use_error>"}
    batch = [
        call("Edit", desk.sibling / "notes.txt") | rejected,
        call("Read", desk.ws / "log") | {"tool_response": "cat: /hidden/file: No such file"},
        None,
    ]
    absent, read, edit = hook(
        desk,
        failure | call("Read", desk.ws / "absent"),
        failure | call("Read", desk.sibling / "notes.txt"),
        {"hook_event_name": "PostToolBatch", "tool_calls": batch},
    )
    asked = [re.findall("cerco request (.*) --why", e["additionalContext"]) for e in (read, edit)]
    assert (absent, asked) == ("", [[f"read {desk.sibling}/notes.txt"], [f"write {desk.sibling}"]])


def test_a_hidden_neighbour_is_asked_for_and_not_the_folder_of_all_projects(desk):
    error = f"EROFS: read-only file system, mkdir '{desk.sibling}'"
    (added,) = hook(desk, {"hook_event_name": "PostToolUseFailure", "error": error})
    assert f"cerco request write {desk.sibling} --why" in added["additionalContext"]


@pytest.mark.lengthy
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
