"""An OpenAI-compatible chat endpoint. What it answers is a proposal, never an authorisation."""

import re
from collections.abc import Iterable
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Struct

from cerco.gateway import jsontext
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Model
from cerco.gateway.layers.tool import Tool
from cerco.gateway.outbound import Outbound, Request
from cerco.gateway.refusal import Json, Refusal

_MOST_CALLS = 16  # in one step
# Reasoning models' endpoints refuse a tool's result unless these come back with its call.
_ECHOED = ("reasoning_content", "reasoning_details", "extra_content")


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # text by the specification, but not everywhere


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message


class _Completion(Struct):
    choices: list[_Choice]


def proposed_again(steps: list[Json], name: str, arguments: str) -> Json:
    """A step with just this call, and the reasoning with which the model first proposed it."""
    step = next((x for x in reversed(steps) if name in map(_name, x.get("tool_calls", ()))), {})
    first = step["tool_calls"][0] if step else {}  # it has the signature for them all
    call = _tool_call(None, name, arguments) | _echoed(first)
    return {"role": "assistant", "content": None, "tool_calls": [call], **_echoed(step)}


class ChatModel:
    def __init__(self, model: Model | None, secrets: Secrets, outbound: Outbound) -> None:
        self._model, self._secrets, self._outbound = model, secrets, outbound

    def require(self) -> Model:
        if self._model is None:
            reason = "no model is set. Add [model] to gateway.toml, or call the tools yourself."
            raise Refusal("external", "no_model", reason, 503)
        return self._model

    async def propose(self, messages: list[Json], tools: Iterable[Tool]) -> Json:
        """The next assistant message."""
        model = self.require()
        sent = [_well_formed(each) for each in messages]
        body: Json = {"model": model.name, "messages": self._secrets.redact(sent)}
        if offered := [_offer(tool) for tool in tools]:
            body["tools"] = offered
        headers = {"Authorization": f"Bearer {self._secrets[model.key]}"} if model.key else {}
        url = f"{model.url.rstrip('/')}/chat/completions"
        request = Request("the model", "POST", url, headers, body, model.timeout)
        reply = await self._outbound.read(request)
        answer = self._secrets.redact(reply.body)
        try:
            message = msgspec.convert(answer, _Completion).choices[0].message
        except (msgspec.ValidationError, IndexError):
            said = jsontext.canonical(answer)[:300]
            reason = f"the model answered {reply.status}, and not with a chat completion: {said}"
            raise Refusal("external", "bad_completion", reason, 502) from None
        if len(message.tool_calls or ()) > _MOST_CALLS:
            reason = f"the model proposed more than {_MOST_CALLS} calls at once; none was run."
            raise Refusal("session", "too_many_steps", reason, 502)
        if not message.tool_calls:
            return {"role": "assistant", "content": _text(message)}
        whole = answer["choices"][0]["message"]
        calls = [
            _tool_call(call.id, call.function.name, _written(call)) | _echoed(given)
            for call, given in zip(message.tool_calls, whole["tool_calls"], strict=True)
        ]
        content = _text(message) or None
        return {"role": "assistant", "content": content, "tool_calls": calls, **_echoed(whole)}


def _text(message: _Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content if part.type == "text")
    return message.content or message.refusal or ""


def _echoed(given: Json) -> Json:
    return {key: given[key] for key in _ECHOED if given.get(key) is not None}


def _tool_call(call_id: str | None, name: str, arguments: str) -> Json:
    call_id = call_id or token_hex(5)[:9]  # Mistral takes nine letters or digits, and nothing else
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _name(call: Json) -> str:
    return str(call["function"]["name"])


def _well_formed(message: Json) -> Json:
    """Endpoints refuse a history with a malformed call in it, even one that they proposed."""

    def mended(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        try:
            is_object = isinstance(jsontext.parse(arguments), dict)
        except ValueError:
            is_object = False
        name = re.sub(r"[^A-Za-z0-9_-]", "_", _name(call)[:64]) or "_"
        return call | {"function": {"name": name, "arguments": arguments if is_object else "{}"}}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [mended(call) for call in message["tool_calls"]]}


def _offer(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": {**function, "parameters": tool.schema.document}}


def _written(call: _ToolCall) -> str:
    arguments = call.function.arguments or {}
    return arguments if isinstance(arguments, str) else jsontext.canonical(arguments)
