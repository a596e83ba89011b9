"""Anthropic's Messages API."""

from typing import Any

import anthropic
import msgspec
from msgspec import Struct

from cerco.gateway import jsontext
from cerco.gateway.models.exchange import (
    NO_KEY,
    Ending,
    ModelAnswer,
    ModelCall,
    Prompt,
    mended,
    native_items,
    step_of,
    tool_call,
)
from cerco.gateway.refusal import Json
from cerco.gateway.usage import TokenCounts

SdkError = anthropic.AnthropicError
_MAX_TOKENS = 8192  # the API has no default
_ENDINGS: dict[str | None, Ending] = {
    "max_tokens": "cut_off",
    "refusal": "refused",
    "model_context_window_exceeded": "overflow",
    None: "failed",
}
_THOUGHTS = ("thinking", "redacted_thinking")


class _Block(Struct):
    type: str
    text: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(Struct):
    content: list[_Block]
    stop_reason: str | None = None
    usage: _Usage | None = None


async def send(asked: ModelCall, prompt: Prompt) -> Any:
    client = anthropic.AsyncAnthropic(
        api_key=NO_KEY,
        base_url=asked.url.rstrip("/").removesuffix("/v1"),
        http_client=asked.http,
        max_retries=0,
        timeout=asked.timeout,
    )
    request: Json = {
        "model": asked.model,
        "max_tokens": _MAX_TOKENS,
        "messages": _messages(prompt.messages, asked),
        "extra_body": asked.parameters,
    }
    if prompt.system.strip():
        request["system"] = prompt.system
    if prompt.tools:
        request["tools"] = [_tool(tool) for tool in prompt.tools]
    if asked.on_text is None:
        raw = await client.messages.with_raw_response.create(**request)
        return jsontext.parse(await raw.http_response.aread(), any_number=True)
    async with client.messages.stream(**request) as stream:
        async for text in stream.text_stream:
            asked.on_text(text)
        return (await stream.get_final_message()).to_dict(exclude_none=True, warnings=False)


def read(body: Any) -> ModelAnswer:
    message = msgspec.convert(body, _Message)
    blocks = message.content
    calls = [tool_call(x.id, x.name, x.input) for x in blocks if x.type == "tool_use"]
    step = step_of("".join(block.text for block in blocks if block.type == "text"), calls)
    if any(block.type in _THOUGHTS for block in blocks):
        step["native"] = {"anthropic": body["content"]}
    tokens = None
    if usage := message.usage:
        cached = usage.cache_read_input_tokens or 0
        read = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        tokens = TokenCounts(read, usage.output_tokens, cached)
    return ModelAnswer(step, _ENDINGS.get(message.stop_reason, "complete"), tokens)


def _tool(tool: Json) -> Json:
    """The API refuses these keywords at a schema's top. The gateway still enforces them."""
    schema = {k: v for k, v in tool["parameters"].items() if k not in ("oneOf", "anyOf", "allOf")}
    return {"name": tool["name"], "description": tool["description"], "input_schema": schema}


def _messages(steps: list[Json], asked: ModelCall) -> list[Json]:
    """Roles must alternate, and every call needs an ID that no other has."""
    messages: list[Json] = []
    unanswered: list[Json] = []
    thinks = asked.parameters.get("thinking", {"type": "disabled"}) != {"type": "disabled"}
    is_told = False
    for number, step in enumerate(steps):
        role, blocks = "user", []
        if step["role"] == "user":
            blocks = [*map(_picture, step.get("pictures", ())), _text(step["content"])]
        elif step["role"] == "tool":
            call = unanswered.pop(0)
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": step["content"]}
            told = f"[{call['name']} {jsontext.canonical(call['input'])} gave: {step['content']}]"
            blocks = [_text(told) if is_told else result]
        else:
            own = native_items(step, "anthropic", asked.model)
            role, blocks = "assistant", own or _blocks(step, number)
            unanswered = [block for block in blocks if block["type"] == "tool_use"]
            # With thinking on, a turn's first call must come with signed thoughts. An approved
            # call, or another model's, has none, so the model is told of it in words.
            is_first = steps[number - 1]["role"] == "user" or is_told
            is_told = thinks and is_first and not own and bool(unanswered)
            blocks = [] if is_told else blocks
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": list(blocks)})
    return messages


def _blocks(step: Json, number: int) -> list[Json]:
    blocks = [_text(step["content"])] if (step["content"] or "").strip() else []
    for index, call in enumerate(step.get("tool_calls", ())):
        name, arguments = mended(call)
        use = {"id": f"call_{number}_{index}", "name": name, "input": jsontext.parse(arguments)}
        blocks.append({"type": "tool_use", **use})
    return blocks


def _text(text: str) -> Json:
    return {"type": "text", "text": text if text.strip() else "[empty]"}


def _picture(picture: Json) -> Json:
    source = {"type": "base64", "media_type": picture["type"], "data": picture["data"]}
    return {"type": "image", "source": source}
