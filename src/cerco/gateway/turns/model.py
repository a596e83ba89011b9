"""An OpenAI-compatible chat endpoint. What it answers is a proposal, never an authorisation."""

from collections.abc import Iterable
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


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # text by the specification, but not everywhere


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message


class _Completion(Struct):
    choices: list[_Choice]


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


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
        body: Json = {"model": model.name, "messages": self._secrets.redact(messages)}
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
        proposal: Json = {"role": "assistant", "content": message.content or message.refusal or ""}
        if len(message.tool_calls or ()) > _MOST_CALLS:
            reason = f"the model proposed more than {_MOST_CALLS} calls at once; none was run."
            raise Refusal("session", "too_many_steps", reason, 502)
        if message.tool_calls:
            proposal["tool_calls"] = [
                tool_call(
                    call.id or f"call_{len(messages)}_{n}", call.function.name, _written(call)
                )
                for n, call in enumerate(message.tool_calls)
            ]
        return proposal


def _offer(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": {**function, "parameters": tool.schema.document}}


def _written(call: _ToolCall) -> str:
    arguments = call.function.arguments or {}
    return arguments if isinstance(arguments, str) else jsontext.canonical(arguments)
