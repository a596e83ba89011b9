"""Upstream MCP servers: each runs in a session's sandbox, and ends with it."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import Client, MCPError, types
from mcp.shared.message import SessionMessage

from cerco.gateway import jsontext
from cerco.gateway.config.agent import Mcp, Server
from cerco.gateway.layers.execution import Lease
from cerco.gateway.refusal import Json, Refusal, outcome_unknown
from cerco.gateway.tools.command import with_files
from cerco.sandbox.aio import AsyncProcess

_UNTIL_CLOSED = "365d"  # in place of the policy's timeout, which is meant for one command


class _Running:
    """One server's process and client. The SDK's client must be entered and left by one task."""

    def __init__(self, lease: Lease, server: Server, files: Path) -> None:
        self.client: asyncio.Future[Client | None] = asyncio.get_running_loop().create_future()
        self.is_usable = True
        self._process: AsyncProcess | None = None
        self._keeper = asyncio.create_task(self._keep(lease, server, files))

    def stop(self) -> None:
        self.is_usable = False
        if self._process and self._process.stdin:
            self._process.kill()
            self._process.stdin.close()

    async def _keep(self, lease: Lease, server: Server, files: Path) -> None:
        try:
            # Whatever the server does, its callers get a refusal, and the next one a new server.
            with contextlib.suppress(Exception):
                self._process = process = await lease.sandbox.popen(
                    with_files(server.argv, files),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    timeout=_UNTIL_CLOSED,
                )
                transport = _transport(process, lease.largest_output)
                client = Client(transport, validate_tool_results=False, cache=None)
                async with asyncio.timeout(server.timeout) as starting, client:
                    starting.reschedule(None)
                    self.client.set_result(client)
                    await process.wait()
        finally:
            self.stop()
            if not self.client.done():
                self.client.set_result(None)


class Upstreams:
    def __init__(self) -> None:
        self._running: dict[tuple[Lease, str], _Running] = {}

    async def call(
        self, lease: Lease, server: Server, files: Path, name: str, tool: Mcp, arguments: Json
    ) -> Json:
        label = f'the MCP server "{tool.server}"'
        running = self._find((lease, tool.server), server, files)
        if (client := await asyncio.shield(running.client)) is None:
            reason = f"{label} did not start. Try its argv with the tool run."
            raise Refusal("execution", "server_unavailable", reason, 502)
        try:
            async with asyncio.timeout(server.timeout):
                return _describe(await client.call_tool(tool.tool or name, arguments))
        except TimeoutError:
            running.stop()
            cause = f"{label} did not answer within {server.timeout:g} s"
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                running.stop()
            cause = f"{label} failed ({error.message[:300]})"
        except (ValueError, RuntimeError):
            cause = f"{label} gave an answer that is not a tool's result"
        if tool.effect == "write":
            raise outcome_unknown("execution", cause)
        raise Refusal("execution", "server_failed", f"{cause}.", 502)

    def _find(self, key: tuple[Lease, str], server: Server, files: Path) -> _Running:
        if key not in self._running or not self._running[key].is_usable:
            self._running = {k: each for k, each in self._running.items() if each.is_usable}
            self._running[key] = _Running(key[0], server, files)
        return self._running[key]


def _describe(result: types.CallToolResult) -> Json:
    content = [x.model_dump(mode="json", by_alias=True, exclude_none=True) for x in result.content]
    return {
        "content": content,
        "structured": result.structured_content,
        "is_error": result.is_error,
    }


@contextlib.asynccontextmanager
async def _transport(process: AsyncProcess, longest_line: int) -> AsyncIterator[Any]:
    """MCP's stdio transport: one JSON-RPC message on each line."""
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
