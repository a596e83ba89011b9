"""What became of a write, and how a person is told.

A model can fail after a payment, or claim one that was declined. So the gateway keeps its own
record of each write, and adds a receipt to the reply.
"""

from typing import Literal

from cerco.gateway import jsontext, safe_text
from cerco.gateway.config.agent import Declared
from cerco.gateway.config.folder import Config
from cerco.gateway.config.wording import PLACEHOLDER, Wording
from cerco.gateway.refusal import Json, Refusal

# "declined" is a service's no. "failed" is a program's error, which may have come halfway.
Outcome = Literal["done", "declined", "failed", "unknown", "not_run"]
_LONGEST_VALUE = 80
_LONGEST_DETAIL = 300


def of_result(result: Json) -> tuple[Outcome, str]:
    """Gives the outcome that a tool's result shows, and a detail for operators."""
    if result.get("status", 0) >= 400:
        said = f"{result['status']} {jsontext.canonical(result['body'])}"
        return "declined", said[:_LONGEST_DETAIL]
    if result.get("limit_hit"):
        return "unknown", f"it was stopped at the {result['limit_hit']} limit"
    if result.get("exit_code"):
        return "failed", f"exit code {result['exit_code']}: {result['stderr'][-_LONGEST_DETAIL:]}"
    if result.get("is_error"):
        return "failed", jsontext.canonical(result["content"])[:_LONGEST_DETAIL]
    return "done", str(result.get("status", ""))


def of_error(error: BaseException) -> tuple[Outcome, str]:
    if not isinstance(error, Refusal):
        return "unknown", "it was cut short"
    if error.may_have_run or error.code in ("outcome_unknown", "in_progress"):
        return "unknown", error.reason
    was_declined = error.layer == "external" and error.code in ("unauthorized", "forbidden")
    return "declined" if was_declined else "not_run", error.reason


def receipt(config: Config, agent: str, action: Json, say: Wording) -> str:
    """Words an action as one line: its tool, its arguments, its outcome and any reason."""
    line = say(action["outcome"], action=_label(config, agent, action["tool"], action["arguments"]))
    return f"{line} {say('reason', reason=action['reason'])}" if action.get("reason") else line


def _label(config: Config, agent: str, name: str, arguments: Json) -> str:
    tool = config.agents[agent].settings.tools.get(name) if agent in config.agents else None
    template = tool.receipt if isinstance(tool, Declared) else None
    if template and all(blank in arguments for blank in PLACEHOLDER.findall(template)):
        return PLACEHOLDER.sub(lambda found: _short(arguments[found[1]]), template)
    listed = ", ".join(f"{_short(key)}: {_short(value)}" for key, value in arguments.items())
    return f"{name} ({listed})" if listed else name


def _short(value: object) -> str:
    """Shortens an argument to one line, so that it cannot pass for another receipt."""
    text = safe_text.one_line(value)
    if isinstance(value, str):
        text = text[1:-1]
    return safe_text.isolated(
        text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
    )
