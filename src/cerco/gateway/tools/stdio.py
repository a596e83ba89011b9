"""MCP's stdio transport, over a process in a sandbox."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from cerco import AsyncProcess
from cerco.gateway import jsontext


@contextlib.asynccontextmanager
async def stdio_transport(process: AsyncProcess, longest_line: int) -> AsyncIterator[Any]:
    """One JSON-RPC message on each line."""
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    with incoming, outgoing:
        async with anyio.create_task_group() as group:
            group.start_soon(_receive, process, to_client, longest_line)
            group.start_soon(_send, process, from_client)
            yield incoming, outgoing
            group.cancel_scope.cancel()


async def _receive(
    process: AsyncProcess, client: MemoryObjectSendStream[SessionMessage | Exception], longest: int
) -> None:
    rest = b""
    with client, contextlib.suppress(anyio.BrokenResourceError):
        while process.stdout and (chunk := await process.stdout.read(1 << 16)):
            *lines, rest = (rest + chunk).split(b"\n")
            if max(map(len, (*lines, rest))) > longest:
                break
            for line in lines:
                with contextlib.suppress(ValueError):  # servers print banners
                    parsed = jsontext.parse(line, any_number=True)
                    message = types.jsonrpc_message_adapter.validate_python(parsed, by_name=False)
                    await client.send(SessionMessage(message))
            await asyncio.sleep(0)  # a flood must not hold up other sessions
    process.kill()


async def _send(process: AsyncProcess, client: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with client, contextlib.suppress(OSError):
        async for each in client:
            if process.stdin:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                process.stdin.write(line.encode() + b"\n")
                await process.stdin.drain()
