"""What goes to a model and what comes back, in one form for every API.

A message has the shape of Chat Completions, which is also how a turn's steps are stored. Beyond
that, a user's message may have `pictures`, and a model's has the `model` that wrote it. If its API
wants signed or encrypted reasoning back, that is kept as it came, in `native`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, Literal, NamedTuple

import httpx2

from cerco.gateway import jsontext
from cerco.gateway.refusal import Json
from cerco.gateway.usage import TokenCounts

# The key is added after the SDK. This stand-in keeps the SDK from looking for one of its own.
NO_KEY = "-"
# Reasoning models' endpoints refuse a history unless these come back with their message.
ECHOED = ("reasoning_content", "reasoning_details", "extra_content")

Ending = Literal["complete", "cut_off", "refused", "overflow", "failed"]


class Prompt(NamedTuple):
    system: str
    messages: list[Json]
    tools: Sequence[Json] = ()  # each with a name, a description and parameters


class ModelAnswer(NamedTuple):
    step: Json
    ending: Ending
    tokens: TokenCounts | None


@dataclass
class Quirks:
    """What an endpoint has turned out to need, by its own error messages."""

    needs_responses: bool = False
    needs_reasoning: bool = False
    refuses_encrypted_reasoning: bool = False


@dataclass(frozen=True)
class ModelCall:
    http: httpx2.AsyncClient
    url: str
    model: str
    timeout: float
    parameters: Json
    quirks: Quirks
    on_text: Callable[[str], None] | None  # given each new piece, if the answer is to be streamed


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    call_id = call_id or token_hex(5)[:9]  # Mistral takes nine letters or digits, and nothing else
    written = arguments if isinstance(arguments, str) else jsontext.canonical(arguments or {})
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


def step_of(text: str, calls: list[Json]) -> Json:
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": text or None, "tool_calls": calls}


def echoed(given: Json) -> Json:
    return {key: given[key] for key in ECHOED if given.get(key) is not None}


def mended(call: Json) -> tuple[str, str]:
    """Gives a well-formed name and arguments. Endpoints refuse others, even if they wrote them."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    try:
        is_object = isinstance(jsontext.parse(arguments), dict)
    except ValueError:
        is_object = False
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "_", arguments if is_object else "{}"


def native_items(step: Json, api: str, model: str) -> list[Json] | None:
    """Gives a step as its API returned it, but only for the model that wrote it."""
    native, calls = step.get("native", {}), step.get("tool_calls", ())
    is_whole = all(mended(x) == (x["function"]["name"], x["function"]["arguments"]) for x in calls)
    return native.get(api) if step.get("model") == model and is_whole else None


def data_url(picture: Json) -> str:
    return f"data:{picture['type']};base64,{picture['data']}"


def proposed_again(steps: list[Json], name: str, arguments: str) -> Json:
    """A step with just this call, and the reasoning with which the model first proposed it."""

    def has_call(step: Json) -> bool:
        return any(call["function"]["name"] == name for call in step.get("tool_calls", ()))

    step = next(filter(has_call, reversed(steps)), {})
    first = step["tool_calls"][0] if step else {}  # it has the signature for them all
    call = tool_call(None, name, arguments) | echoed(first)
    return step_of("", [call]) | echoed(step) | {"model": step.get("model")}
