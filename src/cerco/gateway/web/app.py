"""The FastAPI application."""

import contextlib
import re
from collections.abc import AsyncIterator
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cerco import __version__
from cerco.gateway.assembly import Gateway
from cerco.gateway.config.values import is_loopback
from cerco.gateway.database import StorageError
from cerco.gateway.refusal import Refusal
from cerco.gateway.web import api, api_operators, console, pages, shapes
from cerco.gateway.web.mcp import McpEndpoint
from cerco.gateway.web.request_checks import NO_SNIFFING, RequestChecks, as_json, refusal_headers
from cerco.gateway.web.sign_in import SignInPages, area_of
from cerco.gateway.web.webhooks import webhook_routes

_PAGES = ("/console", "/chat", "/login")
_FORWARDING = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_TOOL_CALL = re.compile(r"/v1/sessions/([^/]+)/tools/([^/]+)")


def build_app(gateway: Gateway) -> ASGIApp:
    checks = RequestChecks(gateway)
    mcp, sign_in = McpEndpoint(gateway, checks), SignInPages(gateway, checks)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with mcp.transport.run():
            yield

    app = FastAPI(
        title="Cerco gateway",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # these two pages load scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(api.session_routes(gateway, checks))
    app.include_router(api_operators.operator_routes(gateway, checks))
    app.include_router(webhook_routes(gateway, checks))
    app.include_router(_monitoring_routes(gateway, checks))
    app.include_router(_page_routes(gateway, checks))
    app.include_router(sign_in.routes())
    app.include_router(console.Console(gateway, checks).routes())
    app.router.routes.append(Route("/mcp", mcp))

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        refusal.reason = gateway.current.secrets.redact(refusal.reason)
        if request.url.path.startswith(_PAGES):
            return _refused_page(gateway, sign_in, request, refusal)
        return as_json(refusal.body(), refusal.status, refusal_headers(refusal))

    @app.exception_handler(StorageError)
    async def unwritable(request: Request, error: StorageError) -> Response:
        return await refused(request, error.refusal())

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        reason = "there is no such path, or not with this method. See /openapi.json."
        body = Refusal("route", "no_endpoint", reason).body()
        return as_json(body, error.status_code, dict(error.headers or {}))

    components = app.openapi().setdefault("components", {})
    components["schemas"] = shapes.COMPONENTS
    components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}

    async def with_tool_calls_first(scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's middleware and routing would be a sixth of a tool call's cost."""
        found = _TOOL_CALL.fullmatch(scope["path"]) if scope.get("method") == "POST" else None
        if found is None:
            await app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            response = await api.tool_call(gateway, checks, request, found[1], found[2])
        except Refusal as refusal:
            response = await refused(request, refusal)
        except StorageError as error:
            response = await unwritable(request, error)
        await response(scope, receive, send)

    return with_tool_calls_first


def _monitoring_routes(gateway: Gateway, checks: RequestChecks) -> APIRouter:
    router = APIRouter(tags=["health"])

    @router.get("/healthz")
    async def health() -> Response:
        """503, with the names of the checks that fail, if the gateway cannot do its work."""
        if failing := gateway.health.failing():
            return as_json({"ok": False, "failing": failing}, 503)
        return as_json({"ok": True})

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus. From anywhere but this host itself, it needs an approver's token."""
        if not _is_local(request):
            async with checks.bearer(request, "read", "metrics") as trail:
                gateway.pipeline.router.approved_by(trail.caller)
        gateway.health.measure()
        content = generate_latest(gateway.metrics.registry)
        return Response(content, 200, NO_SNIFFING, CONTENT_TYPE_LATEST)

    return router


def _page_routes(gateway: Gateway, checks: RequestChecks) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.get("/assets/{name}")(pages.asset)

    @router.get("/")
    async def front() -> Response:
        return pages.redirect(console.ROOT)

    @router.get("/chat")
    async def chat(request: Request) -> Response:
        """Its script uses the API, with the login's cookie."""
        with checks.signed_in(request, "read", "chat") as (trail, login):
            agent, current = gateway.pipeline.route(trail), gateway.current
            say = current.config.wording(agent)
            return pages.page(
                "chat",
                area="/chat",
                tenant=current.settings.tenant,
                login=login,
                agent=agent,
                language=say.language,
                say=say,
                largest_file=current.limits.file_size,
            )

    return router


def _is_local(request: Request) -> bool:
    """A proxy on this host connects from loopback too, but for a public name."""
    is_forwarded = any(header in request.headers for header in _FORWARDING)
    peer, name = request.client.host if request.client else "", request.url.hostname or ""
    return is_loopback(peer) and is_loopback(name) and not is_forwarded


def _refused_page(
    gateway: Gateway, sign_in: SignInPages, request: Request, refusal: Refusal
) -> Response:
    path, area = request.url.path, area_of(request.url.path)
    if path.startswith("/login") or path.endswith("/login"):
        return sign_in.page(request, sign_in.goal_of(request), refusal.reason, refusal.status)
    if refusal.status == 401 or refusal.code == "no_account":
        if request.method == "POST" and not path.endswith("/logout"):
            problem = "Your sign-in had ended, so nothing was decided or changed. Sign in again."
            return sign_in.page(request, path, problem, 401)
        onward = f"?{urlencode({'next': path})}" if path.count("/") > 2 else ""
        return pages.redirect(f"{area}/login{onward}")
    tenant = gateway.current.settings.tenant
    return pages.page("refused", refusal.status, tenant=tenant, area=area, refusal=refusal)
