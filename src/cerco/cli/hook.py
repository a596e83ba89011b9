"""From inside a sandbox, add what has just been refused to the result of an agent's tool.

The agent presets set this up as a hook. It reads the JSON that Claude Code, Codex and Gemini CLI
give a hook after a tool has run, and prints nothing unless there is something new to tell."""

import argparse
import json
import os
import re
import sys
from typing import Any

from cerco.cli.parser import Parser
from cerco.cli.why import explanation
from cerco.errors import UsageError
from cerco.requests.grant import Operation

# A command that has not failed outright may have printed anything, such as a log or source code.
# Its own complaint, if it has one, is at the end.
_LAST_LINES = 8
_REJECTION = re.compile(r"(?s)<tool_use_error>(.*)</tool_use_error>")


def configure(parser: Parser) -> None:
    parser.usage = "cerco hook < EVENT.json"


def execute(arguments: argparse.Namespace) -> int:
    event = _read_event()
    if isinstance(folder := event.get("cwd"), str) and os.path.isdir(folder):
        os.chdir(folder)  # relative paths in the output start there
    calls = _calls_in(event)
    missed = list(filter(None, map(_missed_by, calls)))
    if words := explanation("\n".join(map(_output_of, calls)), only_new=True, missed=missed):
        output = {"hookEventName": event["hook_event_name"], "additionalContext": words}
        print(json.dumps({"hookSpecificOutput": output}))
    return 0


def _read_event() -> dict[str, Any]:
    try:
        event = None if os.isatty(0) else json.loads(sys.stdin.buffer.read())
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict) or "hook_event_name" not in event:
        raise UsageError(
            "`cerco hook` is for an agent's hooks, and reads their JSON from stdin. To see what "
            "was refused, run `cerco why`."
        )
    return event


def _calls_in(event: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a batch of Claude Code's, only the rejected calls count: no other hook hears of them."""
    if not isinstance(batch := event.get("tool_calls"), list):
        return [event]
    return [
        call | {"tool_response": None, "error": rejection[1]}
        for call in batch
        if isinstance(call, dict)
        and (rejection := _REJECTION.fullmatch(str(call.get("tool_response"))))
    ]


def _output_of(event: dict[str, Any]) -> str:
    response = event.get("tool_response")
    fields = ("stdout", "stderr", "llmContent")
    parts = [response.get(name) for name in fields] if isinstance(response, dict) else [response]
    ends = ["\n".join(part.splitlines()[-_LAST_LINES:]) for part in parts if isinstance(part, str)]
    error = event.get("error")
    return "\n".join([*ends, error] if isinstance(error, str) else ends)


def _missed_by(call: dict[str, Any]) -> tuple[Operation, str] | None:
    """Claude Code's file tools say "File does not exist", and not which."""
    given = call.get("tool_input")
    path = given.get("file_path") or given.get("notebook_path") if isinstance(given, dict) else None
    if not isinstance(path, str) or not path.isprintable() or os.path.lexists(path):
        return None
    if "does not exist" not in _output_of(call):
        return None
    return ("read" if call.get("tool_name") == "Read" else "write"), path
