"""The HTTP API."""

import secrets

from fastapi import APIRouter, Request, Response

from cerco.gateway.assembly import Gateway
from cerco.gateway.audit import Trail
from cerco.gateway.pipeline import Call
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.web import shapes
from cerco.gateway.web.door import Door, as_json
from cerco.gateway.web.shapes import documented

_PAGE = 100


def session_routes(gateway: Gateway, door: Door) -> APIRouter:
    router, pipeline = APIRouter(prefix="/v1/sessions", tags=["sessions"]), gateway.pipeline

    @router.post("/{id}/tools/{name}", **documented(body=Json))
    async def call_tool(request: Request, id: str, name: str) -> Response:
        """The body is the tool's arguments. With an Idempotency-Key, a write runs at most once."""
        async with door.bearer(request, "call", name) as trail:
            call = Call(id, name, await door.json(request), _idempotency_key(request))
            return as_json(await pipeline.call(trail, call))

    @router.post("", **documented(shapes.Session, shapes.NewSession))
    async def open_session(request: Request) -> Response:
        """A new session, or the open one of a named conversation. The route picks its agent."""
        async with door.bearer(request, "open") as trail:
            pipeline.route(trail)
            asked = shapes.read(await door.json(request), shapes.NewSession)
            session = pipeline.open(trail, asked.conversation or secrets.token_hex(8))
            return as_json(pipeline.sessions.describe(session))

    @router.get("/{id}", **documented(shapes.Session))
    async def show_session(request: Request, id: str) -> Response:
        async with door.bearer(request, "read", "session") as trail:
            return as_json(pipeline.sessions.describe(pipeline.enter(trail, id, live=False)[0]))

    @router.delete("/{id}", **documented(shapes.Session))
    async def end_session(request: Request, id: str) -> Response:
        """Stops its sandbox, and has its files deleted. Its history stays."""
        async with door.bearer(request, "end") as trail:
            session, _ = pipeline.enter(trail, id, live=False)
            pipeline.sessions.end(session)
            await pipeline.sandboxes.close(session.id)
            return as_json(pipeline.sessions.describe(session._replace(state="ended")))

    @router.get("/{id}/tools", **documented())
    async def list_tools(request: Request, id: str) -> Response:
        async with door.bearer(request, "read", "tools") as trail:
            tools = pipeline.toolboxes[pipeline.enter(trail, id)[0].agent].tools
            return as_json({"tools": [tool.describe() for tool in tools.values()]})

    @router.post("/{id}/messages", **documented(shapes.Message, shapes.NewMessage))
    async def send_message(request: Request, id: str) -> Response:
        """Runs a turn. With an Idempotency-Key, a repeated request gets the same turn."""
        async with door.bearer(request, "message") as trail:
            body = await door.json(request)
            session, workspace = pipeline.enter(trail, id)
            message = shapes.read(body, shapes.NewMessage)
            workspace.resources(message.resources)
            gateway.model.require()
            with gateway.database.transaction(synced=True):
                pipeline.sessions.touch(session)
                turn = gateway.inbox.accept(
                    session,
                    trail.caller.sender,
                    message.text,
                    resources=message.resources,
                    key=_idempotency_key(request),
                )
            trail.target = str(turn.id)
        gateway.runner.wake(session.id)
        if message.wait:
            turn = await gateway.runner.finished(turn)
        status = 202 if turn.state == "queued" else (turn.refusal or {}).get("status", 200)
        return as_json(turn.describe(), status)

    @router.get("/{id}/messages", **documented(shapes.Messages))
    async def list_messages(request: Request, id: str, before: str = "") -> Response:
        """The newest 100 turns, or those before one's ID, oldest first."""
        async with door.bearer(request, "read", "messages") as trail:
            session, _ = pipeline.enter(trail, id, live=False)
            turns = gateway.inbox.history(session.id, _PAGE, row_number(before))
            return as_json({"messages": [turn.describe() for turn in turns]})

    return router


def approver_routes(gateway: Gateway, door: Door) -> APIRouter:
    router, pipeline = APIRouter(prefix="/v1", tags=["approvers"]), gateway.pipeline

    def agents_of(trail: Trail) -> tuple[str, ...]:
        return pipeline.router.approved_by(trail.caller)

    @router.get("/approvals", **documented(shapes.Approvals))
    async def list_approvals(request: Request) -> Response:
        """The newest 1,000 requests that wait for this approver."""
        async with door.bearer(request, "read", "approvals") as trail:
            pending = pipeline.approvals.newest(agents_of(trail), pending=True, limit=1000)
            return as_json({"approvals": [each.describe() for each in pending]})

    @router.get("/approvals/{id}", **documented(shapes.Approval))
    async def show_approval(request: Request, id: str) -> Response:
        """For its requester too."""
        async with door.bearer(request, "read", "approval") as trail:
            account = gateway.config.settings.accounts.get(trail.caller.account)
            agents = account.approves if account else ()
            return as_json(pipeline.approvals.find(id, trail.caller, agents).describe())

    @router.post("/approvals/{id}/approve", **documented(shapes.Approval))
    async def approve(request: Request, id: str) -> Response:
        async with door.bearer(request, "approve", id) as trail:
            return as_json(gateway.decide(trail, id, is_approved=True).describe())

    @router.post("/approvals/{id}/reject", **documented(shapes.Approval))
    async def reject(request: Request, id: str) -> Response:
        async with door.bearer(request, "reject", id) as trail:
            return as_json(gateway.decide(trail, id, is_approved=False).describe())

    @router.get("/audit", **documented())
    async def list_audit(request: Request, session: str = "", before: str = "") -> Response:
        """The newest 100 entries, or those before one's ID, newest first."""
        async with door.bearer(request, "read", "audit") as trail:
            agents, last = agents_of(trail), row_number(before)
            entries = gateway.audit.newest(agents, session=session, before=last, limit=_PAGE)
            return as_json({"entries": entries})

    return router


def row_number(text: str) -> int | None:
    if text and not (text.isdecimal() and len(text) < 18):
        raise Refusal("session", "invalid_request", '"before" must be an entry\'s ID.', 422)
    return int(text) if text else None


def _idempotency_key(request: Request) -> str | None:
    return shapes.idempotency_key(request.headers.get("idempotency-key"))
