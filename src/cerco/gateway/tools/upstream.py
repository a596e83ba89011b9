"""Upstream MCP servers. A local one runs in a sandbox of one session's, and ends with it.

A remote one is connected to anew for each call, so that no two sessions ever share its state.
"""

import asyncio
import contextlib
import logging
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import anyio
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from cerco import AsyncProcess, CercoError
from cerco.gateway.config.agent import McpServerSettings
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.folder import AgentConfig
from cerco.gateway.config.pins import Pin
from cerco.gateway.layers.execution import Lease
from cerco.gateway.layers.external import Connections
from cerco.gateway.outbound import Outbound
from cerco.gateway.refusal import Json, Layer, Refusal, outcome_unknown
from cerco.gateway.tools.command import with_files
from cerco.gateway.tools.stdio import stdio_transport

KEY_META = "cerco/idempotency-key"
_UNTIL_CLOSED = "365d"  # in place of the policy's timeout, which is meant for one command
_MOST_PAGES = 100
_LAST_WORDS = 1000

log = logging.getLogger(__name__)

Mode = Literal["legacy", "auto"]
# The handshake comes first, because servers on the SDK's 1.9 and older die of the newer probe.
_MODES: tuple[Mode, ...] = ("legacy", "auto")


class LocalServer(NamedTuple):
    lease: Lease
    env: Mapping[str, str]


class RemoteServer(NamedTuple):
    url: str
    headers: Mapping[str, str]
    largest_reply: int


class UpstreamServer(NamedTuple):
    name: str
    server: McpServerSettings
    way: LocalServer | RemoteServer

    @property
    def layer(self) -> Layer:
        return "execution" if isinstance(self.way, LocalServer) else "external"

    @property
    def label(self) -> str:
        return f'the MCP server "{self.name}"'


class _Connection:
    """A server's client. The SDK's client must be entered and left by one task."""

    def __init__(self, open_transport: Callable[[], Any], timeout: float) -> None:
        self.client: asyncio.Future[Client | None] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep(open_transport, timeout))

    async def _keep(self, open_transport: Callable[[], Any], timeout: float) -> None:
        deadline = asyncio.get_running_loop().time() + timeout
        try:
            for mode in _MODES:
                # Whatever the server does, its callers get a refusal, and the next a new server.
                with contextlib.suppress(Exception):
                    client = Client(
                        open_transport(), mode=mode, validate_tool_results=False, cache=None
                    )
                    async with asyncio.timeout_at(deadline) as limit, client:
                        limit.reschedule(None)
                        self.client.set_result(client)
                        await self.ended.wait()
                        limit.reschedule(asyncio.get_running_loop().time() + 5)
                if self.client.done():
                    break
        finally:
            self.ended.set()
            if not self.client.done():
                self.client.set_result(None)


class Upstreams:
    def __init__(
        self, current: CurrentConfig, connections: Connections, outbound: Outbound
    ) -> None:
        self._current, self._connections, self._outbound = current, connections, outbound
        self._local: dict[Lease, _Connection] = {}

    def named(self, agent: AgentConfig, name: str, lease: Lease | None) -> UpstreamServer:
        server, current = agent.settings.servers[name], self._current
        if lease is not None:
            env = current.secrets.values_of(server.secrets)
            return UpstreamServer(name, server, LocalServer(lease, env))
        connection, headers = self._connections.granted(server.connection or "", agent.name)
        remote = RemoteServer(connection.url, headers, current.limits.output)
        return UpstreamServer(name, server, remote)

    async def call(
        self,
        upstream: UpstreamServer,
        tool: str,
        arguments: Json,
        pin: Pin | None,
        key: str | None,
    ) -> Json:
        """`key` is given for a write."""
        async with self._client(upstream) as client:
            if pin is not None:
                async with self._guard(upstream, is_write=False):
                    offered = await _offered(client)
                if offered.get(tool) != pin:
                    reason = (
                        f"{upstream.label} has changed or dropped this tool since it was pinned, "
                        "so it was not called. Review that with `cerco gateway pin`."
                    )
                    raise Refusal("tool", "tool_changed", reason, 409)
            meta: Any = {KEY_META: key} if key else None
            async with self._guard(upstream, is_write=key is not None):
                return _describe(await client.call_tool(tool, arguments, meta=meta))

    async def offered(self, upstream: UpstreamServer) -> dict[str, Pin]:
        async with self._client(upstream) as client, self._guard(upstream, is_write=False):
            return await _offered(client)

    @contextlib.asynccontextmanager
    async def _client(self, upstream: UpstreamServer) -> AsyncIterator[Client]:
        way, timeout = upstream.way, upstream.server.timeout
        if isinstance(way, RemoteServer):
            connection = _Connection(lambda: self._over_http(way), timeout)
        else:
            self._local = {k: each for k, each in self._local.items() if not each.ended.is_set()}
            if way.lease not in self._local:
                opener = partial(self._over_stdio, upstream.server, way)
                self._local[way.lease] = _Connection(opener, timeout)
            connection = self._local[way.lease]
        try:
            if (client := await asyncio.shield(connection.client)) is None:
                advice = (
                    "Check its connection." if isinstance(way, RemoteServer) else "See the log."
                )
                reason = f"{upstream.label} did not start or answer, so nothing ran. {advice}"
                raise Refusal(upstream.layer, "server_unavailable", reason, 502)
            yield client
        finally:
            if isinstance(way, RemoteServer):
                connection.ended.set()

    @contextlib.asynccontextmanager
    async def _guard(self, upstream: UpstreamServer, *, is_write: bool) -> AsyncIterator[None]:
        timeout, is_lost = upstream.server.timeout, True
        try:
            async with asyncio.timeout(timeout):
                yield
                return
        except TimeoutError:
            cause = f"{upstream.label} did not answer within {timeout:g} s"
        except MCPError as error:
            is_lost = error.code == types.CONNECTION_CLOSED
            cause = f"{upstream.label} failed ({error.message[:300]})"
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            cause = f"{upstream.label} broke off"
        except (ValueError, RuntimeError):
            is_lost, cause = False, f"{upstream.label} gave an answer that is not a tool's result"
        if is_lost and isinstance(upstream.way, LocalServer) and upstream.way.lease in self._local:
            self._local.pop(upstream.way.lease).ended.set()
        if is_write:
            raise outcome_unknown(upstream.layer, cause)
        raise Refusal(upstream.layer, "server_failed", f"{cause}.", 502)

    @contextlib.asynccontextmanager
    async def _over_http(self, way: RemoteServer) -> AsyncIterator[Any]:
        http = self._outbound.client(
            way.largest_reply, is_write=True, prepare=lambda x: x.headers.update(way.headers)
        )
        async with http, streamable_http_client(way.url, http_client=http) as streams:
            yield streams

    @contextlib.asynccontextmanager
    async def _over_stdio(self, server: McpServerSettings, way: LocalServer) -> AsyncIterator[Any]:
        lease = way.lease
        connection = self._local[lease]
        process = await lease.sandbox.popen(
            with_files(server.argv or (), lease.workspace.agent.files),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=_UNTIL_CLOSED,
            cwd=lease.workspace.folder,
            env=way.env,
        )
        watcher = asyncio.create_task(_end_with(process, connection))
        last_words = asyncio.create_task(_end_of_stderr(process))
        try:
            async with stdio_transport(process, lease.largest_output) as streams:
                yield streams
        finally:
            watcher.cancel()
            process.kill()
            if process.stdin:
                process.stdin.close()
            # They are all that tells an operator why a server does not start.
            if not connection.client.done():
                await asyncio.wait([last_words], timeout=2)
                if last_words.done() and (words := last_words.result()):
                    log.warning(
                        "an MCP server of %s ended with: %s", lease.workspace.agent.name, words
                    )
            last_words.cancel()


async def _end_with(process: AsyncProcess, connection: _Connection) -> None:
    with contextlib.suppress(CercoError):
        await process.wait()
    await asyncio.shield(connection.client)
    connection.ended.set()


async def _end_of_stderr(process: AsyncProcess) -> str:
    last = b""
    with contextlib.suppress(CercoError, OSError):
        while process.stderr and (chunk := await process.stderr.read(1 << 16)):
            last = (last + chunk)[-_LAST_WORDS:]
            await asyncio.sleep(0)  # a flood must not hold up other sessions
    return last.decode(errors="replace").strip()


async def _offered(client: Client) -> dict[str, Pin]:
    found, cursor = dict[str, Pin](), None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        found |= {tool.name: Pin(tool.description or "", tool.input_schema) for tool in page.tools}
        if not (cursor := page.next_cursor):
            break
    return found


def _describe(result: types.CallToolResult) -> Json:
    content = [x.model_dump(mode="json", by_alias=True, exclude_none=True) for x in result.content]
    return {
        "content": content,
        "structured": result.structured_content,
        "is_error": result.is_error,
    }
