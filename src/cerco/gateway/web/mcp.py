"""MCP over streamable HTTP, for people who bring their own agent.

The transport keeps no state, and each request is authenticated. Two clients with one token must not
share a session, so each needs a name: the `conversation` in its URL, or else the session ID that it
was given in its handshake. The newer protocol has no handshake and no such ID. A client that has no
name is therefore refused that protocol, upon which it falls back to the older one.
"""

import re
import secrets
import sys
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cerco import __version__
from cerco.gateway import jsontext
from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.database import StorageError
from cerco.gateway.pipeline import Call
from cerco.gateway.refusal import Refusal
from cerco.gateway.tools.upstream import KEY_META
from cerco.gateway.web import shapes
from cerco.gateway.web.request_checks import RequestChecks, as_json, parse_body, require_same_origin

Context = ServerRequestContext[Any, Any]
_ADMITTED = "cerco.admitted"
_ID_HEADER = "mcp-session-id"
_UNNAMED = "mcp"


class McpEndpoint:
    def __init__(self, gateway: Gateway, checks: RequestChecks) -> None:
        self._gateway, self._checks = gateway, checks
        server: Server[Any] = Server(
            "cerco-gateway", version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )
        self.transport = StreamableHTTPSessionManager(
            server,
            json_response=True,
            stateless=True,
            max_request_body_size=sys.maxsize,  # `__call__` has applied limits.body
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, pipeline = Request(scope, receive), self._gateway.pipeline
        async with self._checks.bearer(request, "mcp") as trail:
            trail.records_success = False
            require_same_origin(request)
            pipeline.route(trail)
            conversation = _conversation_of(request)
            body = await self._checks.body(request)
            message = parse_body(body)
            if request.method == "DELETE" and conversation.startswith(f"{_UNNAMED}/"):
                trail.action, trail.records_success = "end", True  # a restore looks for this
                await pipeline.end(pipeline.open(trail, conversation))
                await Response(None, 204)(scope, receive, send)
                return
        asked = message if isinstance(message, dict) else {}
        is_unnamed = conversation == _UNNAMED and "conversation" not in request.query_params
        version = request.headers.get("mcp-protocol-version")
        if is_unnamed and version and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            await _handshake_needed(asked.get("id"), version)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def send_named(event: Message) -> None:
            is_handshake = asked.get("method") == "initialize"
            if is_unnamed and is_handshake and event["type"] == "http.response.start":
                MutableHeaders(scope=event)[_ID_HEADER] = secrets.token_hex(16)
            await send(event)

        headers = [each for each in scope["headers"] if each[0] != _ID_HEADER.encode()]
        admitted = {**scope, "headers": headers, _ADMITTED: (trail.caller, conversation)}
        await self.transport.handle_request(admitted, replay, send_named)

    async def _list(
        self, context: Context, _: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        pipeline = self._gateway.pipeline
        caller, _conversation = _admitted(context)
        trail = Trail("read", "tools", caller, records_success=False)
        try:
            with pipeline.audit.following(trail):
                tools = pipeline.toolboxes[pipeline.route(trail)].tools.values()
        except Refusal as refusal:
            raise MCPError(types.INVALID_REQUEST, refusal.reason, refusal.body()) from None
        listed = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.schema.document,
                annotations=types.ToolAnnotations(read_only_hint=tool.effect == "read"),
            )
            for tool in tools
        ]
        return types.ListToolsResult(tools=listed)

    async def _call(
        self, context: Context, asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        pipeline = self._gateway.pipeline
        caller, conversation = _admitted(context)
        is_refused = False
        try:
            with pipeline.audit.following(Trail("call", asked.name, caller)) as trail:
                session = pipeline.open(trail, conversation)
                key = shapes.idempotency_key((asked.meta or {}).get(KEY_META))
                arguments = asked.arguments or {}
                if key is None:  # then only its arguments tell a repeat
                    arguments = jsontext.with_whole_numbers(arguments)
                call = Call(session.id, asked.name, arguments, key)
                tool = pipeline.toolboxes[session.agent].tools.get(asked.name)
                if tool and tool.is_outward_write and conversation.startswith(f"{_UNNAMED}/"):
                    # A client that connects again has a new session, and may repeat its write.
                    lasting = pipeline.sessions.open(
                        caller, session.agent, _UNNAMED, is_group=False
                    )
                    call = call._replace(journal=lasting.id)
                result = await pipeline.call(trail, call)
        except Refusal as refusal:
            result, is_refused = pipeline.current.secrets.redact(refusal.body()), True
        except StorageError as error:
            result, is_refused = error.refusal().body(), True
        return types.CallToolResult(
            content=[types.TextContent(text=jsontext.canonical(result))],
            structured_content=result,
            is_error=is_refused or result.get("is_error") is True,
        )


def _conversation_of(request: Request) -> str:
    if (named := request.query_params.get("conversation")) is not None:
        return shapes.read({"conversation": named}, shapes.NewSession).conversation or ""
    given = request.headers.get(_ID_HEADER, "")
    return f"{_UNNAMED}/{given}" if re.fullmatch("[0-9a-f]{32}", given) else _UNNAMED


def _handshake_needed(request_id: Any, version: str) -> Response:
    error = {
        "code": types.UNSUPPORTED_PROTOCOL_VERSION,
        "message": "To use this version of MCP, add ?conversation=NAME to the gateway's URL.",
        "data": {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version},
    }
    return as_json({"jsonrpc": "2.0", "id": request_id, "error": error}, 400)


def _admitted(context: Context) -> Any:
    """The caller and the conversation."""
    request: Any = context.request
    return request.scope[_ADMITTED]
