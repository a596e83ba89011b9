"""The protocol: listing the tools, checking a call's arguments, and shaping its result."""

import asyncio
import base64
import itertools
from typing import Any

import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from cerco import CercoError, __version__
from cerco.core.host.text import did_you_mean, printable, quoted
from cerco.mcp.box import Box
from cerco.mcp.denials import in_words
from cerco.mcp.shapes import Answer, Failed, Picture
from cerco.mcp.tools import TOOLS, McpTool, instructions

Context = ServerRequestContext[Any, Any]
_PROGRESS_SECONDS = 5


def server_for(box: Box) -> Server[Any]:
    listed = [tool.listed(name) for name, tool in TOOLS.items()]

    async def list_tools(_: Context, __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call(context: Context, asked: types.CallToolRequestParams) -> types.CallToolResult:
        if (tool := TOOLS.get(asked.name)) is None:
            hint = did_you_mean(asked.name, list(TOOLS))
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {quoted(asked.name)}. {hint}")
        progress = asyncio.create_task(_report_progress(context))
        try:
            answer = await _perform(tool, box, asked.arguments or {})
        finally:
            progress.cancel()
        answer.notes += box.take_notices()
        return _result_of(answer)

    return Server(
        "cerco",
        version=__version__,
        instructions=instructions(box),
        on_list_tools=list_tools,
        on_call_tool=call,
    )


async def serve(box: Box) -> None:
    """Serves MCP on stdin and stdout, until stdin ends."""
    server = server_for(box)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def _perform(tool: McpTool, box: Box, given: dict[str, Any]) -> Answer:
    names = list(tool.takes.__struct_fields__)
    if (unknown := next((name for name in given if name not in names), None)) is not None:
        return Failed(f"there is no argument {quoted(unknown)}. {did_you_mean(unknown, names)}")
    try:
        # Some models' APIs send null for each argument that is left out. To JSON Schema, 1.0 is 1.
        present = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None
        }
        arguments = msgspec.convert(present, tool.takes)
    except msgspec.ValidationError as error:
        return Failed(f"the arguments do not fit the tool's schema: {printable(str(error)[:300])}.")
    try:
        return await tool.perform(box, arguments)
    except CercoError as error:
        return Failed(printable(str(error)))
    except OSError as error:
        return Failed(f"the system refused: {error.strerror}.")


async def _report_progress(context: Context) -> None:
    """Some clients give a call more time for as long as they hear of it."""
    for seconds in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
        await asyncio.sleep(_PROGRESS_SECONDS)
        await context.session.report_progress(seconds, message=f"{seconds} s so far")


def _result_of(answer: Answer) -> types.CallToolResult:
    """Cerco's words have a block of their own, so that a file's content stays exact."""
    remarks = "\n".join(
        f"[cerco] {each}" for each in (*map(in_words, answer.denials), *answer.notes)
    )
    blocks: list[types.ContentBlock] = []
    if isinstance(answer, Picture):
        data = base64.b64encode(answer.data).decode()
        blocks.append(types.ImageContent(data=data, mime_type=answer.media_type))
    blocks += [types.TextContent(text=text) for text in (answer.text(), remarks) if text]
    return types.CallToolResult(
        content=blocks,
        structured_content=msgspec.to_builtins(answer),
        is_error=answer.is_error,
    )
