"""MCP over streamable HTTP, for people who bring their own agent.

The transport keeps no state. Each request is authenticated, and names its conversation in the URL.
"""

from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from cerco.gateway import jsontext
from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.pipeline import Call
from cerco.gateway.refusal import Refusal
from cerco.gateway.web import shapes
from cerco.gateway.web.door import Door, parse_body, require_same_origin
from cerco.version import __version__

Context = ServerRequestContext[Any, Any]
_ADMITTED = "cerco.admitted"


class McpEndpoint:
    def __init__(self, gateway: Gateway, door: Door) -> None:
        self._gateway, self._door = gateway, door
        server: Server[Any] = Server(
            "cerco-gateway", version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )
        self.transport = StreamableHTTPSessionManager(
            server,
            json_response=True,
            stateless=True,
            max_request_body_size=gateway.limits.body,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with self._door.bearer(request, "mcp") as trail:
            trail.records_success = False
            require_same_origin(request)
            self._gateway.pipeline.route(trail)
            named = request.query_params.get("conversation", "mcp")
            conversation = shapes.read({"conversation": named}, shapes.NewSession).conversation
            parse_body(body := await self._door.body(request))
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        admitted = {**scope, _ADMITTED: (trail.caller, conversation)}
        await self.transport.handle_request(admitted, replay, send)

    async def _list(
        self, context: Context, _: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        pipeline, (caller, _conversation) = self._gateway.pipeline, _admitted(context)
        try:
            with pipeline.audit.following(
                Trail("read", "tools", caller, records_success=False)
            ) as trail:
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
        pipeline, (caller, conversation) = self._gateway.pipeline, _admitted(context)
        is_refused = False
        try:
            with pipeline.audit.following(Trail("call", asked.name, caller)) as trail:
                session = pipeline.open(trail, conversation)
                key = shapes.idempotency_key((asked.meta or {}).get("cerco/idempotency-key"))
                call = Call(session.id, asked.name, asked.arguments or {}, key)
                result = await pipeline.call(trail, call)
        except Refusal as refusal:
            result, is_refused = pipeline.secrets.redact(refusal.body()), True
        return types.CallToolResult(
            content=[types.TextContent(text=jsontext.canonical(result))],
            structured_content=result,
            is_error=is_refused or result.get("is_error") is True,
        )


def _admitted(context: Context) -> Any:
    """The caller and the conversation."""
    request: Any = context.request
    return request.scope[_ADMITTED]
