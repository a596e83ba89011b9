"""OpenAI's Responses API. Nothing is stored there: reasoning comes back encrypted instead."""

from typing import Any

import msgspec
import openai
from msgspec import Struct

from cerco.gateway import jsontext
from cerco.gateway.models.chat import client_for
from cerco.gateway.models.exchange import (
    Ending,
    ModelAnswer,
    ModelCall,
    Prompt,
    data_url,
    mended,
    native_items,
    step_of,
    tool_call,
)
from cerco.gateway.refusal import Json
from cerco.gateway.usage import TokenCounts

SdkError = openai.OpenAIError
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Part(Struct):
    text: str = ""
    refusal: str = ""


class _Item(Struct):
    type: str
    content: list[_Part] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    encrypted_content: str | None = None


class _Cause(Struct):
    reason: str | None = None
    code: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int
    output_tokens: int
    input_tokens_details: _Details | None = None


class _Response(Struct):
    output: list[_Item]
    status: str = "completed"
    incomplete_details: _Cause | None = None
    error: _Cause | None = None
    usage: _Usage | None = None


async def send(asked: ModelCall, prompt: Prompt) -> Any:
    request: Json = {
        "model": asked.model,
        "instructions": prompt.system,
        "input": [item for step in prompt.messages for item in _items(step, asked.model)],
        "store": False,
        "extra_body": asked.parameters,
    }
    if not asked.quirks.refuses_encrypted_reasoning:
        request["include"] = ["reasoning.encrypted_content"]
    if prompt.tools:
        # Strict mode, the default here, would make every optional argument a required one.
        request["tools"] = [{"type": "function", **tool, "strict": False} for tool in prompt.tools]
    if asked.on_text:
        request["stream"] = True
    raw = await client_for(asked).responses.with_raw_response.create(**request)
    if not raw.headers.get("content-type", "").startswith("text/event-stream"):
        return jsontext.parse(await raw.http_response.aread(), any_number=True)
    stream: Any = raw.parse()
    async with stream:
        async for event in stream:
            if event.type == "response.output_text.delta" and asked.on_text:
                asked.on_text(event.delta)
            elif event.type in _LAST_EVENTS:
                return event.to_dict(warnings=False)["response"]
            elif event.type == "error":
                return {"output": [], "status": "failed", "error": {"code": event.code}}
    return {"output": [], "status": "failed"}


def read(body: Any) -> ModelAnswer:
    response = msgspec.convert(body, _Response)
    items = response.output
    parts = [part for item in items if item.type == "message" for part in item.content or ()]
    calls = [tool_call(x.call_id, x.name, x.arguments) for x in items if x.type == "function_call"]
    step = step_of("".join(part.text or part.refusal for part in parts), calls)
    reasoning = [item for item in items if item.type == "reasoning"]
    if reasoning and all(item.encrypted_content for item in reasoning):
        step["native"] = {"responses": body["output"]}
    tokens = None
    if usage := response.usage:
        cached = (usage.input_tokens_details or _Details()).cached_tokens or 0
        tokens = TokenCounts(usage.input_tokens, usage.output_tokens, cached)
    return ModelAnswer(step, _ending(response), tokens)


def _ending(response: _Response) -> Ending:
    if response.status == "incomplete":
        reason = (response.incomplete_details or _Cause()).reason
        return "refused" if reason == "content_filter" else "cut_off"
    if response.error and response.error.code == "context_length_exceeded":
        return "overflow"
    return "complete" if response.status == "completed" else "failed"


def _items(step: Json, model: str) -> list[Json]:
    if step["role"] == "tool":
        output = {"call_id": step["tool_call_id"], "output": step["content"]}
        return [{"type": "function_call_output", **output}]
    if step.get("pictures"):
        parts = [{"type": "input_image", "image_url": data_url(x)} for x in step["pictures"]]
        text = {"type": "input_text", "text": step["content"]}
        return [{"role": "user", "content": [text, *parts]}]
    if items := native_items(step, "responses", model):
        return items
    # The API can do without the type, but llama.cpp's server cannot.
    message = {"type": "message", "role": step["role"], "content": step["content"]}
    items = [message] if step["content"] else []
    for call in step.get("tool_calls", ()):
        name, arguments = mended(call)
        function = {"call_id": call["id"], "name": name, "arguments": arguments}
        items.append({"type": "function_call", **function})
    return items
