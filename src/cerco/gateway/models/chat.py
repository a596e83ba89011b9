"""Chat Completions, which nearly every provider and local server speaks."""

from typing import Any

import msgspec
import openai
from msgspec import Struct

from cerco.gateway import jsontext
from cerco.gateway.models.exchange import (
    NO_KEY,
    Ending,
    ModelAnswer,
    ModelCall,
    Prompt,
    data_url,
    echoed,
    mended,
    step_of,
    tool_call,
)
from cerco.gateway.refusal import Json
from cerco.gateway.usage import TokenCounts

SdkError = openai.OpenAIError
_ENDINGS: dict[str | None, Ending] = {
    "length": "cut_off",
    "content_filter": "refused",
    "error": "failed",
    "insufficient_system_resource": "failed",
}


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
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Completion(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def client_for(asked: ModelCall) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(
        api_key=NO_KEY,
        base_url=asked.url,
        http_client=asked.http,
        max_retries=0,
        timeout=asked.timeout,
    )


async def send(asked: ModelCall, prompt: Prompt) -> Any:
    messages = [{"role": "system", "content": prompt.system}]
    messages += [_message(each, asked.model) for each in prompt.messages]
    if asked.quirks.needs_reasoning or any("reasoning_content" in each for each in messages):
        # DeepSeek wants the field on every answer, also on one that came without reasoning.
        for each in messages:
            if each["role"] == "assistant":
                each.setdefault("reasoning_content", "")
    request: Json = {"model": asked.model, "messages": messages}
    if prompt.tools:
        request["tools"] = [{"type": "function", "function": tool} for tool in prompt.tools]
    request["extra_body"] = asked.parameters
    completions = client_for(asked).chat.completions
    if asked.on_text:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    raw = await completions.with_raw_response.create(**request)
    if not raw.headers.get("content-type", "").startswith("text/event-stream"):
        return jsontext.parse(await raw.http_response.aread(), any_number=True)
    stream: Any = raw.parse()
    async with stream:
        return await _gather(stream, asked)


def read(body: Any) -> ModelAnswer:
    completion = msgspec.convert(body, _Completion)
    choice, whole = completion.choices[0], body["choices"][0]["message"]
    message = choice.message
    calls = [
        tool_call(call.id, call.function.name, call.function.arguments or {}) | echoed(given)
        for call, given in zip(message.tool_calls or (), whole.get("tool_calls") or (), strict=True)
    ]
    if isinstance(message.content, list):
        text = "".join(part.text for part in message.content if part.type == "text")
    else:
        text = message.content or message.refusal or ""
    tokens = None
    if (usage := completion.usage) and usage.prompt_tokens:
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        tokens = TokenCounts(usage.prompt_tokens, usage.completion_tokens or 0, cached)
    ending = _ENDINGS.get(choice.finish_reason, "complete")
    return ModelAnswer(step_of(text, calls) | echoed(whole), ending, tokens)


def _message(step: Json, model: str) -> Json:
    if step["role"] == "tool":
        return step
    if step["role"] == "user":
        if not step.get("pictures"):
            return {"role": "user", "content": step["content"]}
        parts = [{"type": "image_url", "image_url": {"url": data_url(x)}} for x in step["pictures"]]
        return {"role": "user", "content": [{"type": "text", "text": step["content"]}, *parts]}
    is_own = step.get("model") in (None, model)  # another model would refuse its reasoning
    calls = [
        tool_call(call["id"], *mended(call)) | (echoed(call) if is_own else {})
        for call in step.get("tool_calls", ())
    ]
    return step_of(step["content"] or "", calls) | (echoed(step) if is_own else {})


async def _gather(stream: Any, asked: ModelCall) -> Json:
    """The completion that a stream's chunks add up to."""
    message: Json = {}
    calls: dict[Any, Json] = {}
    ending = usage = None
    async for received in stream:
        chunk = received.to_dict(warnings=False)
        usage = chunk.get("usage") or usage
        for choice in (chunk.get("choices") or ())[:1]:
            ending, delta = choice.get("finish_reason") or ending, choice.get("delta") or {}
            for part in delta.pop("tool_calls", None) or ():
                call = calls.setdefault(part.get("index", len(calls)), {"function": {}})
                function = part.pop("function", None) or {}
                _extend(call["function"], {"arguments": function.pop("arguments", None)})
                call["function"] |= {key: value for key, value in function.items() if value}
                call |= {key: value for key, value in part.items() if value}
            _extend(message, delta)
            if asked.on_text and isinstance(delta.get("content"), str):
                asked.on_text(delta["content"])
    # A stream that breaks off between two chunks has no reason for its end.
    choice = {"message": message | {"tool_calls": list(calls.values())}}
    return {"choices": [choice | {"finish_reason": ending or "error"}], "usage": usage}


def _extend(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, str | list) and type(whole.get(key)) is type(value):
            whole[key] += value
        elif value is not None:
            whole[key] = value
