"""The HTTP API of sessions: their tools, messages and files."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from cerco.gateway import jsontext
from cerco.gateway.assembly import Gateway
from cerco.gateway.files import File, too_large
from cerco.gateway.listing import whole_number
from cerco.gateway.pipeline import Call
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.turns.inbox import Turn
from cerco.gateway.web import shapes
from cerco.gateway.web.request_checks import NO_SNIFFING, RequestChecks, as_json
from cerco.gateway.web.shapes import documented

_PAGE = 100
_STREAM_SECONDS = 60  # then the caller connects again, and so proves who it is again
_DRAFT_INTERVAL = 0.05


async def tool_call(
    gateway: Gateway, checks: RequestChecks, request: Request, id: str, name: str
) -> Response:
    async with checks.bearer(request, "call", name) as trail:
        call = Call(id, name, await checks.json(request), _idempotency_key(request))
        return as_json(await gateway.pipeline.call(trail, call))


def session_routes(gateway: Gateway, checks: RequestChecks) -> APIRouter:
    router, pipeline = APIRouter(prefix="/v1/sessions", tags=["sessions"]), gateway.pipeline

    @router.post("", **documented(shapes.Session, shapes.NewSession))
    async def open_session(request: Request) -> Response:
        """A new session, or the open one of a named conversation. The route picks its agent."""
        async with checks.bearer(request, "open") as trail:
            pipeline.route(trail)
            asked = shapes.read(await checks.json(request), shapes.NewSession)
            session = pipeline.open(trail, asked.conversation or secrets.token_hex(8))
            return as_json(pipeline.sessions.describe(session))

    @router.get("/{id}", **documented(shapes.Session))
    async def show_session(request: Request, id: str) -> Response:
        async with checks.bearer(request, "read", "session") as trail:
            return as_json(pipeline.sessions.describe(pipeline.enter(trail, id, live=False)[0]))

    @router.delete("/{id}", **documented(shapes.Session))
    async def end_session(request: Request, id: str) -> Response:
        """Stops its sandbox, and has its files deleted. Its history stays."""
        async with checks.bearer(request, "end") as trail:
            session, _ = pipeline.enter(trail, id, live=False)
            await pipeline.end(session)
            return as_json(pipeline.sessions.describe(session._replace(state="ended")))

    @router.get("/{id}/tools", **documented())
    async def list_tools(request: Request, id: str) -> Response:
        async with checks.bearer(request, "read", "tools") as trail:
            tools = pipeline.toolboxes[pipeline.enter(trail, id)[0].agent].tools
            return as_json({"tools": [tool.describe() for tool in tools.values()]})

    @router.post("/{id}/tools/{name}", **documented(body=Json))
    async def call_tool(request: Request, id: str, name: str) -> Response:
        """The body is the tool's arguments. With an Idempotency-Key, a write runs at most once."""
        return await tool_call(gateway, checks, request, id, name)

    @router.post("/{id}/messages", **documented(shapes.Message, shapes.NewMessage))
    async def send_message(request: Request, id: str) -> Response:
        """Runs a turn. With an Idempotency-Key, a repeated request gets the same turn."""
        async with checks.bearer(request, "message") as trail:
            body = await checks.json(request)
            session, workspace = pipeline.enter(trail, id)
            message = shapes.read(body, shapes.NewMessage)
            workspace.resources(message.resources)
            if not message.text and not message.files:
                raise Refusal(
                    "session", "invalid_request", 'a message needs "text" or "files".', 422
                )
            attachments = [
                {"name": pipeline.files.received(workspace, path).name, "path": path}
                for path in message.files
            ]
            gateway.models.of(session.agent)
            with gateway.database.transaction(synced=True):
                pipeline.sessions.touch(session)
                turn = gateway.inbox.accept(
                    session,
                    trail.caller.sender,
                    message.text,
                    resources=message.resources,
                    attachments=attachments,
                    key=_idempotency_key(request),
                )
            trail.target = str(turn.id)
        gateway.runner.start(turn)
        if message.wait:
            turn = await gateway.runner.finished(turn)
        status = 202 if turn.state == "queued" else (turn.refusal or {}).get("status", 200)
        return as_json(_described(gateway, turn), status)

    @router.get("/{id}/messages", **documented(shapes.Messages))
    async def list_messages(request: Request, id: str, before: str = "") -> Response:
        """The newest 100 turns, or those before one's ID, oldest first."""
        async with checks.bearer(request, "read", "messages") as trail:
            session, _ = pipeline.enter(trail, id, live=False)
            turns = gateway.inbox.history(session.id, _PAGE, whole_number(before, "before"))
            return as_json({"messages": [_described(gateway, turn) for turn in turns]})

    @router.get("/{id}/events", **documented())
    async def follow(request: Request, id: str) -> Response:
        """Server-sent events, for a minute: each `turn` as it changes, and the model's `draft`."""
        async with checks.bearer(request, "read", "events") as trail:
            session, _ = pipeline.enter(trail, id, live=False)
        return StreamingResponse(
            _events(gateway, session.id), 200, NO_SNIFFING, "text/event-stream"
        )

    @router.post("/{id}/files", **documented())
    async def upload(request: Request, id: str, name: str = "") -> Response:
        """The body is the file. Gives its `path` in the session's folder, for a message."""
        async with checks.bearer(request, "upload", name) as trail:
            pipeline.enter(trail, id)
            largest = gateway.current.limits.file_size
            try:
                file = File(name, await checks.body(request, largest))
            except Refusal as refusal:
                raise too_large(largest) if refusal.status == 413 else refusal from None
            _, workspace = pipeline.enter(trail, id)  # it may have ended during the upload
            trail.result = {"path": pipeline.files.receive(workspace, file)}
            return as_json(trail.result)

    @router.get("/{id}/files/{file}", **documented())
    async def download(request: Request, id: str, file: str) -> Response:
        """One that the agent sent, by its ID. It lasts as long as the session."""
        async with checks.bearer(request, "read", "file") as trail:
            sent = pipeline.files.offered(pipeline.enter(trail, id, live=False)[0].id, file)
        # An agent's HTML must never run as one of the gateway's pages.
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(sent.name)}",
            "Content-Security-Policy": "sandbox; default-src 'none'",
        }
        media_type = sent.picture_type or "application/octet-stream"
        return Response(sent.content, 200, NO_SNIFFING | headers, media_type)

    return router


def _described(gateway: Gateway, turn: Turn) -> Json:
    return turn.describe() | {"files": gateway.pipeline.files.offered_in(turn.session, turn.id)}


async def _events(gateway: Gateway, session: str) -> AsyncIterator[str]:
    def event(kind: str, data: Json) -> str:
        return f"event: {kind}\ndata: {jsontext.canonical(data)}\n\n"

    deadline = time.monotonic() + _STREAM_SECONDS
    with gateway.runner.watching(session) as watcher:
        for turn in gateway.inbox.history(session, _PAGE):
            yield event("turn", _described(gateway, turn))
        yield event("ready", {})
        while time.monotonic() < deadline and not gateway.is_stopping:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await watcher.changed.wait()
            watcher.changed.clear()
            changed, watcher.turns = watcher.turns, set()
            draft, watcher.draft = watcher.draft, None
            if draft:
                text = gateway.current.secrets.redact_unfinished(draft[1])
                yield event("draft", {"id": draft[0], "text": text})
            for number in sorted(changed):
                yield event("turn", _described(gateway, gateway.inbox.get(number)))
            await asyncio.sleep(_DRAFT_INTERVAL)


def _idempotency_key(request: Request) -> str | None:
    return shapes.idempotency_key(request.headers.get("idempotency-key"))
