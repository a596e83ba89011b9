"""The tools, and what a model is told about them."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mcp import types

from cerco.core.host.text import printable
from cerco.mcp import access, files, running, shapes
from cerco.mcp.box import Box


class McpTool(NamedTuple):
    title: str
    description: str
    takes: type[shapes.Arguments]
    gives: type[shapes.Answer]
    perform: Callable[[Box, Any], Awaitable[shapes.Answer]]
    is_read_only: bool = False
    is_destructive: bool = False
    is_idempotent: bool = True
    is_open_world: bool = False

    def listed(self, name: str) -> types.Tool:
        return types.Tool(
            name=name,
            title=self.title,
            description=self.description,
            input_schema=shapes.schema_of(self.takes),
            output_schema=shapes.schema_of(self.gives),
            annotations=types.ToolAnnotations(
                read_only_hint=self.is_read_only,
                destructive_hint=self.is_destructive,
                idempotent_hint=self.is_idempotent,
                open_world_hint=self.is_open_world,
            ),
        )


TOOLS = {
    "run": McpTool(
        "Run a command",
        "Run a command in the sandbox, with no terminal. Returns its exit code, its output and "
        "what the policy denied. Each call has a new shell, but files and background processes "
        "last. Start a server as `server >log 2>&1 &`: output after a call returns is dropped. "
        f"Of each stream, the first {running.HEAD_BYTES} and last {running.TAIL_BYTES} bytes are "
        "kept. A timeout ends the command and all that it started.",
        shapes.Run,
        shapes.Ran,
        running.run,
        is_destructive=True,
        is_idempotent=False,
        is_open_world=True,  # the policy, or an approval, may allow hosts
    ),
    "read_file": McpTool(
        "Read a file",
        "Read part or all of a file, as the sandbox sees it. While next_offset is not null, "
        "there is more. A PNG, JPEG, GIF or WebP file comes as a picture. For any other that is "
        "not UTF-8 text, use the base64 encoding.",
        shapes.ReadFile,
        shapes.Read,
        files.read_file,
        is_read_only=True,
    ),
    "write_file": McpTool(
        "Write a file",
        "Create or replace a file in the sandbox, with any folders that it needs. "
        "If that fails, the file stays as it was.",
        shapes.WriteFile,
        shapes.Written,
        files.write_file,
        is_destructive=True,
    ),
    "edit_file": McpTool(
        "Edit a file",
        "Replace exact text in a UTF-8 file in the sandbox. Give enough of it to be unique. "
        "If that fails, the file stays as it was.",
        shapes.EditFile,
        shapes.Edited,
        files.edit_file,
        is_destructive=True,
        is_idempotent=False,
    ),
    "explain": McpTool(
        "Explain an access",
        "Say whether the policy allows an access, and by which rule, without trying it.",
        shapes.Explain,
        shapes.Explained,
        access.explain,
        is_read_only=True,
    ),
    "request_access": McpTool(
        "Ask for more access",
        "Ask a person for access that the policy denies: pass operation, target and why. Only the "
        "person can grant it, so tell them the command in the reply. Then pass the request's id, "
        "and wait, to learn the answer. Try the access again once granted is true.",
        shapes.RequestAccess,
        shapes.Requested,
        access.request_access,
    ),
}


def instructions(box: Box) -> str:
    control = box.control
    perimeter = control.perimeter
    timeout = (
        f"at most {perimeter.timeout:g} s"
        if perimeter.timeout
        else f"{running.DEFAULT_TIMEOUT} s, unless you pass a timeout"
    )
    lines = [
        "These tools work inside one sandbox, under a policy that the user set and the operating "
        "system enforces. No argument changes the policy or turns the sandbox off.",
        f"The workspace is {printable(perimeter.workspace)}. Commands start there, in "
        f"{running.shell_for(perimeter)}, and get {timeout}.",
        "Unless the policy says otherwise, only the workspace and temporary files are writable, "
        "credentials are hidden, and there is no network.",
        "A result lists what was denied. Programs often try things that they can do without, so "
        "use request_access only for what the task needs. Do not try to work around a denial.",
    ]
    if not box.enforces("tmp"):
        folder = printable(control.temporary_folder)
        lines.append(f"/tmp is not writable here. Use $TMPDIR, which is now {folder}.")
    if not box.enforces("loopback"):
        lines.append("This sandbox has no loopback of its own, so a TCP server may not start.")
    if "file" not in control.observed:
        lines.append("A file that seems to be missing may be hidden. Use explain to check a path.")
    return "\n".join(lines)
