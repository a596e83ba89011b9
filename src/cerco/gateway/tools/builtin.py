"""The built-in tools. Those for files are commands in the sandbox, so one policy rules both."""

import errno
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cerco import Result
from cerco.api import file_commands
from cerco.core.host.text import quoted
from cerco.gateway.config.agent import Effect
from cerco.gateway.files import File, too_large
from cerco.gateway.layers.execution import Lease
from cerco.gateway.layers.workspace import AgentMemory
from cerco.gateway.refusal import Json, Refusal


class ToolContext(NamedTuple):
    """The sandbox, the memory and the limits that a built-in tool may use."""

    lease: Lease | None
    memory: AgentMemory
    offer: Callable[[File], Json]  # to the person
    largest_file: int

    @property
    def sandbox(self) -> Lease:
        assert self.lease is not None
        return self.lease


class BuiltInTool(NamedTuple):
    description: str
    effect: Effect
    perform: Callable[[ToolContext, Json], Awaitable[Json]]
    needs_sandbox: bool = True


def describe_result(result: Result[bytes]) -> Json:
    return {
        "exit_code": result.returncode,
        "stdout": result.stdout.decode(errors="replace"),
        "stderr": result.stderr.decode(errors="replace"),
        "truncated": result.truncated,
        "limit_hit": result.limit_hit,
    }


async def _run(context: ToolContext, arguments: Json) -> Json:
    stdin = arguments["stdin"].encode() if "stdin" in arguments else None
    return describe_result(await context.sandbox.run(arguments["argv"], stdin))


async def _read_file(context: ToolContext, arguments: Json) -> Json:
    most = context.sandbox.largest_output
    data = await _read(context.sandbox, arguments["path"], most + 1)
    return {"content": data[:most].decode(errors="replace"), "truncated": len(data) > most}


async def _send_file(context: ToolContext, arguments: Json) -> Json:
    data = await _read(context.sandbox, arguments["path"], context.largest_file + 1)
    if len(data) > context.largest_file:
        raise too_large(context.largest_file)
    return context.offer(File(arguments["path"], data))


async def _read(lease: Lease, path: str, count: int) -> bytes:
    headroom = max(0, count - lease.largest_output) + file_commands.HEADER_BYTES
    result = await lease.run(file_commands.reading(path, 0, count), headroom=headroom)
    if failure := file_commands.failure_of(result):
        if failure.number == errno.ENOENT and not path.startswith("/") and ".." not in path:
            raise Refusal("execution", "not_found", f"the sandbox has no file {quoted(path)}.", 404)
        raise _file_refusal("read", path, failure.words)
    return file_commands.read_from(result)[1]


async def _write_file(context: ToolContext, arguments: Json) -> Json:
    path, content = arguments["path"], arguments["content"].encode()
    result = await context.sandbox.run(file_commands.writing(path, content), content)
    if any(each.is_from_guard for each in result.denials):
        raise _file_refusal("write", path, "the name is protected")
    if failure := file_commands.failure_of(result):
        raise _file_refusal("write", path, failure.words)
    return {"bytes": len(content)}


def _file_refusal(verb: str, path: str, cause: str) -> Refusal:
    reason = f"the sandbox cannot {verb} {quoted(path)} ({cause}). See the agent's policy.toml."
    return Refusal("execution", "file_refused", reason)


async def _read_memory(context: ToolContext, arguments: Json) -> Json:
    notes = context.memory.notes().items()
    return {"notes": {key: text for key, text in notes if arguments.get("key", key) == key}}


async def _write_memory(context: ToolContext, arguments: Json) -> Json:
    context.memory.write(arguments["key"], arguments["text"])
    return {"key": arguments["key"]}


BUILT_INS = {
    "run": BuiltInTool(
        "Run a program in this session's sandbox. No shell reads argv.", "write", _run
    ),
    "read_file": BuiltInTool(
        "Read a text file. A path is relative to this session's folder; yours are in files/.",
        "read",
        _read_file,
    ),
    "write_file": BuiltInTool("Write a text file in this session's folder.", "write", _write_file),
    "send_file": BuiltInTool(
        "Send a file or a picture to the person, with your reply. Give its path.",
        "write",
        _send_file,
    ),
    "read_memory": BuiltInTool(
        "Read the notes kept from earlier conversations: one by its key, or all.",
        "read",
        _read_memory,
        needs_sandbox=False,
    ),
    "write_memory": BuiltInTool(
        "Keep a note for later conversations. Empty text deletes it.",
        "write",
        _write_memory,
        needs_sandbox=False,
    ),
}
