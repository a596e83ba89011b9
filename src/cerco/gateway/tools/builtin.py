"""The built-in tools. Those for files are commands in the sandbox, so one policy rules both."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from cerco.gateway.config.agent import Effect
from cerco.gateway.layers.execution import Lease
from cerco.gateway.layers.workspace import Memory
from cerco.gateway.refusal import Json, Refusal
from cerco.host.text import quoted
from cerco.sandbox.result import Result

# The path is "$1", so it is never parsed. A FIFO would block until the timeout, and is refused.
_ONLY_REGULAR = '[ -f "$1" ] || [ ! -e "$1" ] || { echo "Not a regular file" >&2; exit 1; }; '
_READ = _ONLY_REGULAR + 'exec /usr/bin/env LC_ALL=C head -c "$2" -- "$1"'
_WRITE = _ONLY_REGULAR + '[ -d "${1%/*}/" ] || /bin/mkdir -p -- "${1%/*}" && exec /bin/cat > "$1"'


class BuiltInTool(NamedTuple):
    description: str
    effect: Effect
    perform: Callable[[Any, Json], Awaitable[Json]]  # on a Lease, or else on a Memory
    needs_sandbox: bool = True


def describe_result(result: Result[bytes]) -> Json:
    return {
        "exit_code": result.returncode,
        "stdout": result.stdout.decode(errors="replace"),
        "stderr": result.stderr.decode(errors="replace"),
        "truncated": result.truncated,
        "limit_hit": result.limit_hit,
    }


async def _run(lease: Lease, arguments: Json) -> Json:
    stdin = arguments["stdin"].encode() if "stdin" in arguments else None
    return describe_result(await lease.run(arguments["argv"], stdin))


async def _read_file(lease: Lease, arguments: Json) -> Json:
    result = await _on_file(lease, _READ, arguments["path"], None)
    return {"content": result.stdout.decode(errors="replace"), "truncated": result.truncated}


async def _write_file(lease: Lease, arguments: Json) -> Json:
    content = arguments["content"].encode()
    await _on_file(lease, _WRITE, arguments["path"], content)
    return {"bytes": len(content)}


async def _on_file(lease: Lease, script: str, path: str, content: bytes | None) -> Result[bytes]:
    spelled = path if path.startswith("/") else f"./{path}"
    argv = ["/bin/sh", "-c", script, "sh", spelled, str(lease.largest_output + 1)]
    result = await lease.run(argv, content)
    is_undone = content is not None and any(each.kind == "file" for each in result.denials)
    if result.returncode == 0 and not is_undone:
        return result
    said = result.stderr.decode(errors="replace").strip().rpartition(": ")[2][:200]
    cause = "the name is protected" if is_undone else result.limit_hit or said
    verb, is_own = "read" if content is None else "write", spelled[0] == "." and ".." not in path
    if content is None and is_own and cause.startswith("No such file"):
        raise Refusal("execution", "not_found", f"the sandbox has no file {quoted(path)}.", 404)
    reason = f"the sandbox cannot {verb} {quoted(path)} ({cause}). See the agent's policy.toml."
    raise Refusal("execution", "file_refused", reason)


async def _read_memory(memory: Memory, arguments: Json) -> Json:
    notes = memory.notes().items()
    return {"notes": {key: text for key, text in notes if arguments.get("key", key) == key}}


async def _write_memory(memory: Memory, arguments: Json) -> Json:
    memory.write(arguments["key"], arguments["text"])
    return {"key": arguments["key"]}


BUILT_INS = {
    "run": BuiltInTool(
        "Run a program in this session's sandbox. No shell reads argv.",
        "write",
        _run,
    ),
    "read_file": BuiltInTool(
        "Read a text file. A path is relative to this session's folder; yours are in files/.",
        "read",
        _read_file,
    ),
    "write_file": BuiltInTool(
        "Write a text file in this session's folder.",
        "write",
        _write_file,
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
