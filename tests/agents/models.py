"""A scripted model in each vendor's dialect: it asks for some commands, then says DONE."""

import json

from servers import Handler

DONE = "All-done-here"


class Model(Handler):
    """`server.commands` is the script. A request's place in it is the number of its results."""

    def answer(self):
        self.server.routes[self.path.partition("?")[0]] = Model.reply
        super().answer()

    do_GET = do_POST = answer

    def reply(self):
        path, request = self.path.partition("?")[0], json.loads(self.body or "{}")
        is_wrapped = path.startswith("/v1internal:")  # Google's service for subscribers
        request = request.get("request", {}) if is_wrapped else request
        whole, dialect = (
            next((value for end, value in table.items() if path.endswith(end)), None)
            for table in (_ASIDES, _DIALECTS)
        )
        if whole and not request.get("stream"):
            whole = {"response": whole} if is_wrapped else whole
            self.send(json.dumps(whole).encode(), **{"Content-Type": "application/json"})
        elif dialect:
            events = dialect(request, self.server.commands)
            events = (_framed({"response": each} if is_wrapped else each) for each in events)
            self.send("".join(events).encode(), **{"Content-Type": "text/event-stream"})
        else:
            self.send(b"{}", 404)


def _framed(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _next(commands, results):
    return next(iter(commands[results:]), None)


def _anthropic(request, commands):
    """A command may also be a tool's name and its input."""
    contents = [each["content"] for each in request["messages"]]
    blocks = [block for each in contents if isinstance(each, list) for block in each]
    step = sum(block["type"] == "tool_result" for block in blocks)
    command = _next(commands, step) if request.get("tools") else None
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
    if command:
        shell = next(each["name"] for each in request["tools"] if each["name"].lower() == "bash")
        tool, given = (shell, {"command": command}) if isinstance(command, str) else command
        block = {"type": "tool_use", "id": f"toolu_{step}", "name": tool, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(given)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "content": []}
    end = {"stop_reason": "tool_use" if command else "end_turn"}
    yield {
        "type": "message_start",
        "message": message | {"model": request["model"], "usage": usage},
    }
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": end, "usage": usage}
    yield {"type": "message_stop"}


def _openai_responses(request, commands):
    step = sum(each.get("type") == "function_call_output" for each in request["input"])
    text = {"type": "output_text", "text": DONE}
    item = {"type": "message", "role": "assistant", "content": [text]}
    if command := _next(commands, step):
        item = {"type": "function_call", "call_id": f"call_{step}", "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": command, "yield_time_ms": 30_000})
    yield {"type": "response.created", "response": {"id": f"resp_{step}"}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": f"resp_{step}"}}


def _gemini(request, commands):
    step = sum("functionResponse" in part for each in request["contents"] for part in each["parts"])
    part = {"text": DONE}
    if request.get("tools") and (command := _next(commands, step)):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}}
    yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


def _openai_chat(request, commands):
    """Aider has no tools. It applies edits, runs its test command, and reports a failure."""
    has_edited = any("```sh\n" in str(each["content"]) for each in request["messages"])
    script = "\n".join([*commands, "exit 1"])
    text = DONE if has_edited else f"check.sh\n```sh\n{script}\n```\n"
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": request["model"]}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


_DIALECTS = {
    "/v1/messages": _anthropic,
    "/responses": _openai_responses,
    ":streamGenerateContent": _gemini,
    "/chat/completions": _openai_chat,
}
# Asked without streaming: whether Claude Code may fetch from a site, Aider's commit message, and
# Gemini CLI's choice of a model.
_CHOICE = json.dumps({"complexity_reasoning": "It is short.", "complexity_score": 1})
_ASIDES = {
    "/api/web/domain_info": {"can_fetch": True},
    "/chat/completions": {"choices": [{"message": {"role": "assistant", "content": "Edit"}}]},
    ":generateContent": {"candidates": [{"content": {"parts": [{"text": _CHOICE}]}}]},
}
